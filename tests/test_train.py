"""train.py: the reference, the update under every split, resuming, and agreement with TRL and PEFT."""

import json
import math
import shutil
import socket
import subprocess
import sys
import time

import pytest
import tiny
import torch
from helpers import (
    ROOT,
    adapter,
    add_random_adapter,
    call,
    command_line,
    launch,
    load,
    plain_inputs,
    read_pairs,
    read_rows,
    relative_error,
    shared_logprobs,
    write_rows,
)
from PIL import Image

import dadpo
import score
import train
from score import InputError

LN2 = math.log(2)
RECIPE = {"batch_size": 3, "epochs": 2, "lr": 1e-3, "lora_rank": 4, "lora_alpha": 8}  # steps of 3, 3 and 1 pairs


def fit(data, out, **flags):
    call(train.main, data=data, out=out, **RECIPE | flags)
    return read_rows(out / "log.jsonl")


def column(log, key):
    return [entry[key] for entry in log]


def assert_same_run(ours, theirs):
    for key in "loss", "grad_norm", "margin":
        logs = (column(read_rows(run / "log.jsonl"), key) for run in (ours, theirs))
        assert next(logs) == pytest.approx(next(logs), abs=1e-3, rel=1e-3)
    learnt = ({name: w for name, w in adapter(run).items() if "lora_B" in name} for run in (ours, theirs))
    assert relative_error(*learnt) < 2e-3


@pytest.fixture(scope="module")
def baseline(scored, tmp_path_factory):
    out = tmp_path_factory.mktemp("baseline")
    fit(scored, out)
    return out


@pytest.fixture
def forwards(monkeypatch):
    """Whether each forward pass after the start-up check kept gradients: False is the reference."""
    modes, logprobs = [], score.response_logprobs
    monkeypatch.setattr(score, "check_model", lambda model, encoder, items: encoder)
    monkeypatch.setattr(score, "response_logprobs", lambda *a: modes.append(torch.is_grad_enabled()) or logprobs(*a))
    return modes


@pytest.mark.parametrize("family", tiny.FAMILIES + tiny.OTHERS)
def test_every_family_scores_and_trains(family, models, clip, pairs, tmp_path):
    call(score.main, data=pairs, model=models(family), clip=clip, out=tmp_path / "scored.jsonl")
    log = fit(tmp_path / "scored.jsonl", tmp_path / "run", batch_size=7, epochs=3)
    assert log[0]["loss"] == pytest.approx(LN2, abs=1e-3)
    assert log[-1]["loss"] < 0.6 and log[-1]["accuracy"] > 0.8
    assert column(log, "live_reference") == [0, 0, 0]


def test_the_stored_reference_runs_no_forward_and_equals_the_live_one(scored, tmp_path, forwards):
    stored = fit(scored, tmp_path / "stored")
    assert forwards == [True] * 6
    live = fit(scored, tmp_path / "live", live_reference=True)
    assert forwards[6:] == [False, True] * 6
    assert stored[0]["loss"] == pytest.approx(LN2, abs=1e-4) and live[0]["loss"] == pytest.approx(LN2, abs=1e-6)
    assert_same_run(tmp_path / "stored", tmp_path / "live")


@pytest.mark.parametrize("change", ["weights", "max_tiles", "dtype", "template", "max_length", "text", "image"])
def test_a_stale_reference_is_not_used(change, models, clip, pairs, tmp_path):
    model = shutil.copytree(models("smolvlm"), tmp_path / "model")
    images, data, flags = shutil.copytree(pairs.parent, tmp_path / "images"), tmp_path / "scored.jsonl", {}
    write_rows(images / "one.jsonl", read_rows(pairs)[:1])
    call(score.main, data=images / "one.jsonl", model=model, clip=clip, out=data)
    (row,) = read_rows(data)
    if change == "weights":  # under the same name
        loaded, _ = load(str(model))
        loaded.lm_head.weight[5, 5] += 1
        loaded.save_pretrained(model)
    elif change == "template":
        (model / "chat_template.jinja").write_text("Hi " + (model / "chat_template.jinja").read_text())
    elif change == "text":
        write_rows(data, [row | {"rejected": "A tram."}])
    elif change == "image":
        Image.open(images / "0.png").rotate(180).save(images / "0.png")
    else:
        flags = {change: {"max_tiles": 1, "dtype": "bfloat16", "max_length": row["prompt_tokens"] + 6}[change]}
    (entry,) = fit(data, tmp_path / "run", epochs=1, **flags)
    assert entry["live_reference"] == 1
    assert entry["loss"] == pytest.approx(LN2, abs=1e-6)


def test_another_model_than_the_scorer_trains_with_a_live_reference(scored, models, tmp_path, capsys):
    log = fit(scored, tmp_path, model=models("onevision"))
    assert log[0]["loss"] == pytest.approx(LN2, abs=1e-6)
    assert "reference: live (scored with other weights" in capsys.readouterr().out


def test_a_stored_reference_far_from_the_model_stops_the_run(scored, tmp_path):
    rows = [row | {"logp_chosen": row["logp_chosen"] - 30} for row in read_rows(scored)]
    with pytest.raises(InputError, match="more than rounding"):
        fit(write_rows(tmp_path / "edited.jsonl", rows), tmp_path / "run")


def test_bfloat16_trains_float32_adapters(pairs, models, clip, tmp_path):
    call(score.main, data=pairs, model=models("llava15"), clip=clip, out=tmp_path / "s.jsonl", dtype="bfloat16")
    log = fit(tmp_path / "s.jsonl", tmp_path / "run", dtype="bfloat16", batch_size=7, epochs=4)
    assert log[0]["live_reference"] == 0 and log[0]["loss"] == pytest.approx(LN2, abs=0.05)
    assert log[-1]["loss"] < 0.5
    assert {weight.dtype for weight in adapter(tmp_path / "run").values()} == {torch.float32}


@pytest.mark.parametrize("flags", [{"micro_batch_size": 1}, {"checkpoint_activations": True}, {"workers": 1}], ids=str)
def test_these_flags_do_not_change_the_update(flags, scored, baseline, tmp_path):
    fit(scored, tmp_path, **flags)
    assert_same_run(tmp_path, baseline)


def test_two_ranks_give_the_update_of_one(scored, baseline, tmp_path):
    launch("train.py", ranks=2, data=scored, out=tmp_path, micro_batch_size=1, **RECIPE)  # a step of 1 pair included
    assert_same_run(tmp_path, baseline)


def test_two_nodes_give_the_update_of_one(scored, baseline, tmp_path):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--master-addr=127.0.0.1"]
    script = command_line(f"--master-port={port}", "train.py", data=scored, out=tmp_path, **RECIPE)
    nodes = [subprocess.Popen([*torchrun, f"--node-rank={node}", *script], cwd=ROOT) for node in (0, 1)]
    assert [node.wait(timeout=300) for node in nodes] == [0, 0]
    assert_same_run(tmp_path, baseline)


def test_activation_checkpointing_keeps_fewer_activations(models, pairs):
    def kept(checkpointed):
        model, encoder = load(models("llava15"))
        add_random_adapter(model)
        train.tune_layers(model, checkpointed, compiled=False)
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.numel()) or x, lambda x: x):
            shared_logprobs(model, encoder, read_pairs(pairs))
        return sum(sizes)

    assert kept(True) < 0.55 * kept(False)  # of the two layers, the last keeps its activations


def test_dropout_in_the_config_stays_off(models, scored, tmp_path):
    model = shutil.copytree(models("llava15"), tmp_path / "model")
    config = json.loads((model / "config.json").read_text())
    config["text_config"]["attention_dropout"] = 0.5
    (model / "config.json").write_text(json.dumps(config))
    log = fit(scored, tmp_path / "run", model=model, checkpoint_activations=True, epochs=1)
    assert log[0]["loss"] == pytest.approx(LN2, abs=1e-6)


def test_each_pair_keeps_its_own_beta_hat(scored, baseline, tmp_path, capsys):
    rows = read_rows(scored)
    beta_hat = dadpo.difficulty_weights(torch.tensor([[row["clip_gap"], row["mllm_gap"]] for row in rows]).T).tolist()
    own = [row | {"beta_hat": b, "clip_gap": None} for row, b in zip(rows, beta_hat)]
    fit(write_rows(tmp_path / "own.jsonl", own), tmp_path / "own")
    assert "beta_hat: the file's own" in capsys.readouterr().out
    assert_same_run(tmp_path / "own", baseline)

    # At the first step, pair i pulls on the margin with beta * beta_hat_i / 2.
    (entry,) = fit(scored, tmp_path / "one", batch_size=7, epochs=1, micro_batch_size=2, seed=5)
    model, encoder = load(rows[0]["scoring"]["model"])
    torch.manual_seed(5)
    train.inject_lora(model, 4, 8)
    logp = shared_logprobs(model, encoder, read_pairs(scored))
    (0.1 * torch.tensor(beta_hat) * (logp[:, 0] - logp[:, 1])).mean().backward()
    norm = torch.cat([w.grad.flatten() for w in train.adapter_weights(model).values()]).norm()
    assert entry["grad_norm"] == pytest.approx(norm.item(), rel=1e-3)


def test_plain_dpo_at_03_is_dadpo_at_02_with_beta_hat_15(scored, tmp_path):
    plain = fit(scored, tmp_path / "plain", plain_dpo=True, beta=0.3)
    even = fit(write_rows(tmp_path / "e.jsonl", [r | {"beta_hat": 1.5} for r in read_rows(scored)]), tmp_path / "even")
    assert column(plain, "loss") == pytest.approx(column(even, "loss"), abs=1e-4)
    assert plain[-1]["margin"] / 0.3 == pytest.approx(even[-1]["margin"] / 0.2, rel=1e-3)  # logged without beta_hat


@pytest.mark.parametrize(
    "change, cause",
    [
        ({"mllm_gap": None}, "not scored.*score.py"),
        ({"clip_gap": math.nan}, "not scored"),
        ({"beta_hat": 1.0}, "on every row"),
        ({"scoring": {"clip": "other"}}, "gaps do not compare"),
        ({"image": "gone.png"}, "missing image"),
    ],
)
def test_a_bad_row_is_named_before_the_model_loads(change, cause, scored, tmp_path):
    first, second, *_ = read_rows(scored)
    data = write_rows(tmp_path / "bad.jsonl", [first, second | change])
    with pytest.raises(InputError, match=f"bad.jsonl, line 2: .*{cause}"):
        fit(data, tmp_path / "run", model="no-such-model", images=scored.parent)


def test_a_non_finite_gradient_never_reaches_the_weights(scored, tmp_path, monkeypatch):
    loss = dadpo.dadpo_loss
    monkeypatch.setattr(dadpo, "dadpo_loss", lambda *args: loss(*args) * math.nan)
    with pytest.raises(InputError, match=r"(?s)not finite.*scored.jsonl, line \d"):
        fit(scored, tmp_path, save_every=1)
    assert not list(tmp_path.rglob("*.safetensors"))


def test_schedule():
    shares = [train.warmup_cosine(step, 6, 1 / 3) for step in range(1, 7)]
    assert shares == pytest.approx([0.5, 1, 1, 0.8536, 0.5, 0.1464], abs=1e-4)
    assert train.warmup_cosine(1, 1, 0.03) == train.warmup_cosine(1, 5, 0) == 1


def test_a_run_killed_in_its_second_epoch_resumes_exactly(scored, tmp_path):
    flags = RECIPE | {"data": scored, "batch_size": 1, "epochs": 6, "save_every": 3}
    launch("train.py", out=tmp_path / "whole", **flags)
    out, log = tmp_path / "killed", tmp_path / "killed" / "log.jsonl"
    process = subprocess.Popen([sys.executable, *command_line("train.py", out=out, **flags)], cwd=ROOT)
    while process.poll() is None and not (log.exists() and log.read_text().count("\n") >= 10):
        time.sleep(0.002)
    process.kill()
    process.wait()
    assert not (out / train.ADAPTER).exists()
    model, _ = load(read_rows(scored)[0]["scoring"]["model"])
    train.load_adapter(model, max(out.glob("checkpoint-*"), key=lambda path: path.stat().st_mtime))  # a whole adapter

    with pytest.raises(InputError, match="lr was 0.001, is 0.002"):
        fit(out=out, **flags | {"lr": 2e-3})
    with pytest.raises(InputError, match="data_hash was"):
        fit(out=out, **flags | {"data": write_rows(tmp_path / "fewer.jsonl", read_rows(scored)[1:])})
    assert "resuming after step" in launch("train.py", out=out, **flags).stdout
    assert relative_error(adapter(out), adapter(tmp_path / "whole")) == 0
    assert column(read_rows(log), "loss") == column(read_rows(tmp_path / "whole" / "log.jsonl"), "loss")
    assert not list(out.glob("*checkpoint*"))


def test_a_finished_run_is_only_replaced_when_told(scored, baseline, tmp_path):
    out = shutil.copytree(baseline, tmp_path / "run")
    (out / "notes.txt").write_text("mine")
    assert fit(scored, out) == read_rows(baseline / "log.jsonl")
    with pytest.raises(InputError, match="beta was 0.2, is 0.1"):
        fit(scored, out, beta=0.1)
    assert len(fit(scored, out, epochs=1, overwrite=True)) == 3
    assert (out / "notes.txt").read_text() == "mine"
    settings = json.loads((out / "settings.json").read_text())
    assert settings["epochs"] == 1 and settings["versions"]["torch"] in torch.__version__


def test_what_is_not_ours_in_a_run_folder_is_left_alone(scored, tmp_path):
    (tmp_path / "checkpoint-2-best").mkdir()
    (tmp_path / "checkpoint-2.tar").touch()
    (tmp_path / "settings.json").write_text('{"benchmark": "pope"}')
    with pytest.raises(InputError, match="another run"):
        fit(scored, tmp_path)
    fit(scored, tmp_path, save_every=1, overwrite=True)
    assert {path.name for path in tmp_path.glob("checkpoint*")} == {"checkpoint-2-best", "checkpoint-2.tar"}


def test_bare_train_follows_score_with_the_papers_defaults(pairs, models, clip, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    call(score.main, data=pairs, model=models("smolvlm"), clip=clip, max_tiles=1)
    train.main([])
    settings = json.loads((tmp_path / "runs/dadpo/settings.json").read_text())
    paper = {"beta": 0.2, "lora_rank": 32, "lora_alpha": 256, "lr": 2e-6, "batch_size": 32, "epochs": 1, "warmup": 0.03}
    assert (paper | {"max_tiles": 1}).items() <= settings.items()
    assert read_rows(tmp_path / "runs/dadpo/log.jsonl")[0]["live_reference"] == 0


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_peft_loads_the_adapter_and_gives_our_logits(family, scored, models, pairs, tmp_path):
    from peft import PeftModel

    fit(scored, tmp_path, model=models(family), epochs=1)
    ours, encoder = load(models(family))
    inputs = plain_inputs(encoder.processor, pairs.parent / "0.png", "Describe this image.")
    base = ours(**inputs).logits
    train.load_adapter(ours, tmp_path)
    theirs = PeftModel.from_pretrained(load(models(family))[0], tmp_path)
    assert sum("lora_" in name for name, _ in theirs.named_parameters()) == len(adapter(tmp_path)) == 2 * 7 * 2
    torch.testing.assert_close(ours(**inputs).logits, theirs(**inputs).logits, atol=1e-4, rtol=0)
    assert (ours(**inputs).logits - base).abs().max() > 0.05
    with train.lora_disabled(ours):
        assert torch.equal(ours(**inputs).logits, base)


@pytest.mark.parametrize("start", [True, "gaussian", "orthogonal", "mica", "nora", "pissa", "olora", "alora"])
def test_pefts_own_adapters_give_its_logits_or_are_refused(start, models, tmp_path):
    from peft import LoraConfig, PeftModel, get_peft_model

    options = {"init_lora_weights": start}
    if start == "alora":
        options = {"alora_invocation_tokens": [330], "task_type": "CAUSAL_LM"}
    config = LoraConfig(r=4, lora_alpha=8, target_modules=r".*language_model.*_proj", **options)
    trained, ours = get_peft_model(load(models("llava15"))[0], config), load(models("llava15"))[0]
    for name, weight in trained.named_parameters():
        if "lora_" in name:
            torch.nn.init.normal_(weight, std=0.05)
    trained.save_pretrained(tmp_path)
    if start in ("pissa", "olora", "alora"):
        with pytest.raises(InputError, match=f"{start}.*only plain LoRA"):
            train.load_adapter(ours, tmp_path)
        return
    train.load_adapter(ours, tmp_path)
    theirs, ids = PeftModel.from_pretrained(load(models("llava15"))[0], tmp_path), torch.tensor([[1, 300, 330, 340]])
    torch.testing.assert_close(ours(input_ids=ids).logits, theirs(input_ids=ids).logits, atol=1e-4, rtol=0)


def test_an_adapter_knows_its_base_weights_in_any_precision(scored, models, tmp_path, capsys):
    base = str(shutil.copytree(models("llava15"), tmp_path / "base"))
    fit(scored, tmp_path / "run", model=base, epochs=1)
    for model in load(base, dtype="bfloat16")[0], load(models("llava15"))[0]:  # and under another name
        train.load_adapter(model, tmp_path / "run")
    assert "note" not in capsys.readouterr().out

    other = load(models("llava15"))[0]
    other.get_decoder().layers[1].mlp.down_proj.weight.mul_(1.1)
    for folder in base, tmp_path / "elsewhere":
        other.save_pretrained(shutil.copytree(models("llava15"), folder, dirs_exist_ok=True))
    with pytest.raises(InputError, match="base has changed since .*run was trained on it"):
        train.load_adapter(load(base)[0], tmp_path / "run")
    train.load_adapter(load(str(tmp_path / "elsewhere"))[0], tmp_path / "run")  # only an explicit --model gets here
    assert "elsewhere has other weights" in capsys.readouterr().out


def test_an_adapter_given_as_a_model_is_named_as_one(baseline):
    with pytest.raises(InputError, match="is an adapter: evaluate it as --adapter"):
        load(str(baseline))


def test_an_adapter_for_another_model_is_refused(baseline, models):
    with pytest.raises(InputError, match="does not fit"):
        train.load_adapter(load(models("smolvlm"))[0], baseline)


def test_loss_and_gradients_match_trl(models, pairs, tmp_path):
    from peft import PeftModel

    from extras.speed.trl_side import make_trainer

    model, encoder = load(models("llava15"))
    config = add_random_adapter(model)
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    train.save_weights(train.adapter_weights(model), tmp_path / train.ADAPTER)
    some = read_pairs(pairs)[:4]
    examples = [train.Example(*pair, None, 0, 0, 0, 0, beta_hat=1) for pair in some]
    means = train.accumulate(train.Policy(model), model, train.prepare_step(encoder, None, 3, examples), beta=0.2)

    trainer = make_trainer(load(models("llava15"))[0], encoder, some, config, tmp_path, beta=0.2)
    assert isinstance(trainer.model, PeftModel)
    theirs = {name.replace(".default", ""): p for name, p in trainer.model.named_parameters() if p.requires_grad}
    train.load_weights(theirs, tmp_path / train.ADAPTER)
    batch = trainer.data_collator(list(trainer.train_dataset))
    turns = [both[side] for side in (0, 1) for both in score.encode_items(encoder, some)[0]]
    for ids, mask, turn in zip(batch["input_ids"], batch["attention_mask"], turns, strict=True):
        assert ids[mask.bool()].tolist() == turn.prompt + turn.response
    loss = trainer.compute_loss(trainer.model.train(), batch)
    loss.backward()
    assert abs(loss.item() - LN2) > 0.01
    assert means["loss"].item() == pytest.approx(loss.item(), abs=1e-4)
    gradients = ({name: p.grad for name, p in weights.items()} for weights in (train.adapter_weights(model), theirs))
    assert relative_error(*gradients) < 1e-3


@pytest.mark.parametrize("edited", [False, True])
def test_an_interrupted_overwrite_resumes_unless_the_code_has_changed(edited, scored, tmp_path, monkeypatch, capsys):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(train, "warmup_cosine", lambda step, *_: 1 / (3 - step))
        fit(scored, tmp_path, save_every=2, overwrite=True)
    if edited:
        monkeypatch.setattr(score, "code_hash", lambda: "other")
    fit(scored, tmp_path, save_every=2, overwrite=True, micro_batch_size=1)  # as after running out of memory
    assert ("resuming after step 2" in capsys.readouterr().out) != edited
