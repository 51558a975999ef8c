"""train.py --hold-out: the split, and the rewards of Section 3 against a plain computation."""

import json

import pytest
import torch
from helpers import adapter, call, launch, load, plain_logprobs, read_pairs, read_rows, relative_error, write_rows

import dadpo
import train
from extras import finetune
from score import InputError

RECIPE = {"batch_size": 2, "epochs": 3, "lr": 1e-3, "hold_out": 0.6, "eval_every": 2}
LORA = {"lora_rank": 4, "lora_alpha": 8}


def held_out(run):
    entries = (json.loads(path.read_text()) for path in run.glob("held-out-*.json"))
    return sorted(entries, key=lambda entry: entry["step"])


def log_ratios(run):
    pairs = [entry["pairs"] for entry in held_out(run)]
    return torch.tensor([p["logp"] for p in pairs]) - torch.tensor([p["ref_logp"] for p in pairs])


@pytest.fixture(scope="module")
def run(scored, tmp_path_factory):
    out = tmp_path_factory.mktemp("held")
    call(train.main, data=scored, out=out, **RECIPE | LORA)
    return out


def test_held_out_images_never_reach_training(run, scored, tmp_path):
    unseen = set(held_out(run)[0]["pairs"]["image"])
    kept = [row for row in read_rows(scored) if str(scored.parent / row["image"]) not in unseen]
    assert len(unseen) == 3 and len(kept) + len(held_out(run)[0]["pairs"]["image"]) == 7
    recipe = {key: RECIPE[key] for key in ("batch_size", "epochs", "lr")}
    call(train.main, data=write_rows(tmp_path / "kept.jsonl", kept), out=tmp_path / "run", **recipe | LORA)
    assert relative_error(adapter(run), adapter(tmp_path / "run")) == 0  # so beta_hat did not see them either


def test_rewards_by_quartile_match_a_plain_computation(run, scored, models):
    last = held_out(run)[-1]
    assert last["step"] == len(read_rows(run / "log.jsonl")) and held_out(run)[0]["step"] == 2
    both = sorted(zip(read_pairs(scored), read_rows(scored)), key=lambda pair: pair[0].image)
    pairs, rows = zip(*[(pair, row) for pair, row in both if pair.image in last["pairs"]["image"]])
    model, encoder = load(models("llava15"))
    before = plain_logprobs(model, encoder, pairs)
    train.load_adapter(model, run)
    reward = 0.2 * (plain_logprobs(model, encoder, pairs).detach() - before)
    assert reward.abs().max() > 1e-3
    gaps = torch.tensor([[row["clip_gap"], row["mllm_gap"]] for row in rows]).T
    for proxy, ease in {"clip": gaps[0], "vlm": gaps[1], "fused": dadpo.difficulty_weights(gaps)}.items():
        groups = [reward[dadpo.quartiles(ease) == q] for q in range(4)]
        assert last[proxy]["reward_chosen"] == pytest.approx([g[:, 0].mean().item() for g in groups], abs=1e-4)
        assert last[proxy]["margin"] == pytest.approx([(g[:, 0] - g[:, 1]).mean().item() for g in groups], abs=1e-4)


def test_two_ranks_hold_out_the_same(run, scored, tmp_path):
    launch("train.py", ranks=2, data=scored, out=tmp_path, **RECIPE | LORA)
    assert torch.allclose(log_ratios(tmp_path), log_ratios(run), atol=1e-3)


def test_full_fine_tuning_holds_out_too(run, scored, tmp_path):
    launch("-m", finetune.__name__, ranks=2, data=scored, out=tmp_path, **RECIPE)
    assert held_out(tmp_path)[-1]["pairs"]["fused"] == held_out(run)[-1]["pairs"]["fused"]
    assert log_ratios(tmp_path).abs().max() > 1e-3


def test_dpo_at_three_tenths_ties_with_dadpo_at_two_tenths_and_equal_weights(scored, tmp_path):
    data = write_rows(tmp_path / "equal.jsonl", [row | {"beta_hat": 1.5} for row in read_rows(scored)])
    call(train.main, data=data, out=tmp_path / "dadpo", beta=0.2, **RECIPE | LORA)
    call(train.main, data=data, out=tmp_path / "dpo", beta=0.3, plain_dpo=True, **RECIPE | LORA)
    areas = []
    for entries in held_out(tmp_path / "dadpo"), held_out(tmp_path / "dpo"):
        means, steps = torch.tensor([e["fused"]["margin"] for e in entries]), torch.tensor([e["step"] for e in entries])
        areas.append(dadpo.area_under_gap(means, steps).item())
    assert abs(areas[0]) > 1e-4 and areas[0] / 0.2 == pytest.approx(areas[1] / 0.3, rel=1e-2)


def test_a_split_without_quartiles_or_gaps_is_refused(scored, pairs, tmp_path):
    for share in 0.01, 1:
        with pytest.raises(InputError, match="--hold-out"):
            call(train.main, data=scored, out=tmp_path, hold_out=share)
    with pytest.raises(InputError, match=r"line \d: not scored"):
        call(train.main, data=pairs, out=tmp_path, hold_out=0.6, plain_dpo=True)
