"""Training more than LoRA (extras.finetune, extras.projector), and merging an adapter."""

import subprocess
import sys
import time

import pytest
import tiny
import torch
from helpers import (
    ROOT,
    adapter,
    call,
    command_line,
    launch,
    load,
    plain_inputs,
    plain_logprobs,
    read_pairs,
    read_rows,
    relative_error,
    shared_logprobs,
)
from transformers import AutoProcessor

import dadpo
import score
import train
from extras import ask, merge, projector

RECIPE = {"batch_size": 3, "epochs": 2, "lr": 1e-4}


def update(run, base):
    """What training added to each weight."""
    before = load(base)[0].state_dict()
    return {name: weight - before[name] for name, weight in load(str(run))[0].state_dict().items()}


def test_sharded_fine_tuning_gives_the_update_of_a_plain_loop(scored, models, tmp_path):
    base, flags = models("onevision"), RECIPE | {"data": scored}
    launch("-m", "extras.finetune", model=base, out=tmp_path / "one", **flags)
    launch("-m", "extras.finetune", ranks=2, model=base, out=tmp_path / "two", checkpoint_activations=True, **flags)

    (model, encoder), pairs = load(base), read_pairs(scored)
    before = {name: weight.clone() for name, weight in model.state_dict().items()}
    reference = plain_logprobs(model, encoder, pairs)
    beta_hat = dadpo.difficulty_weights(torch.tensor([[r["clip_gap"], r["mllm_gap"]] for r in read_rows(scored)]).T)
    weights = [weight.requires_grad_() for name, weight in model.named_parameters() if "vision_tower" not in name]
    optimizer, norms = torch.optim.AdamW(weights, weight_decay=0), []
    for step, rows in enumerate(train.plan_steps(list(range(7)), 3, 2, seed=42), start=1):
        logp = plain_logprobs(model, encoder, [pairs[i] for i in rows])
        dadpo.dadpo_loss(logp, reference[rows], beta_hat[rows], 0.2).mean().backward()
        norms.append(torch.nn.utils.clip_grad_norm_(weights, 1.0).item())
        optimizer.param_groups[0]["lr"] = 1e-4 * train.warmup_cosine(step, 6, 0.03)
        optimizer.step()
        optimizer.zero_grad()
    plain = {name: weight - before[name] for name, weight in model.state_dict().items()}
    for run in tmp_path / "one", tmp_path / "two":
        assert [entry["grad_norm"] for entry in read_rows(run / "log.jsonl")] == pytest.approx(norms, rel=1e-2)
        ours = update(run, base)
        assert relative_error(ours, plain) < 1e-2
        assert all(change.any() != ("vision_tower" in name) for name, change in ours.items())


def test_fine_tuning_in_bfloat16_keeps_small_updates_and_resumes_exactly(scored, models, tmp_path):
    flags = {
        "data": scored,
        "model": models("smolvlm"),
        "dtype": "bfloat16",
        "batch_size": 2,
        "epochs": 6,
        "save_every": 3,
    }
    launch("-m", "extras.finetune", ranks=2, out=tmp_path / "whole", **flags)
    weight = load(str(tmp_path / "whole"))[0].get_decoder().layers[0].mlp.up_proj.weight
    change = weight - load(models("smolvlm"), "bfloat16")[0].get_decoder().layers[0].mlp.up_proj.weight.float()
    assert 1e-7 < change.abs().median() < 1e-5  # bfloat16 has no such steps at this size of weight

    out = tmp_path / "stopped"
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    process = subprocess.Popen([*torchrun, *command_line("-m", "extras.finetune", out=out, **flags)], cwd=ROOT)
    while process.poll() is None and not any(int(path.name[11:]) > 4 for path in out.glob("checkpoint-*")):
        time.sleep(0.002)
    process.terminate()
    process.wait()
    assert "ranks was 2, is 1" in launch("-m", "extras.finetune", out=out, check=False, **flags).stderr
    assert "resuming after step" in launch("-m", "extras.finetune", ranks=2, out=out, **flags).stdout
    assert relative_error(*(load(str(run))[0].state_dict() for run in (out, tmp_path / "whole"))) == 0


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_the_projector_trains_and_the_reference_does_not_drift(family, models, scored, pairs, tmp_path):
    from peft import PeftModel

    call(projector.main, data=scored, model=models(family), out=tmp_path, lora_rank=4, **RECIPE)
    model, encoder = load(models(family))
    inputs = plain_inputs(encoder.processor, pairs.parent / "0.png", "Describe this image.")
    start, frozen = model(**inputs).logits, model.state_dict()
    copies = {name.removeprefix("base_model.model."): w for name, w in adapter(tmp_path).items() if "lora_" not in name}
    assert copies and not any(torch.equal(weight, frozen[name]) for name, weight in copies.items())
    train.load_adapter(model, tmp_path)
    with train.lora_disabled(model):
        assert torch.equal(model(**inputs).logits, start)
    theirs = PeftModel.from_pretrained(load(models(family))[0], tmp_path)
    torch.testing.assert_close(model(**inputs).logits, theirs(**inputs).logits, atol=1e-3, rtol=0)


def test_with_the_projector_the_stored_reference_equals_the_live_one(scored, tmp_path):
    call(projector.main, data=scored, out=tmp_path / "stored", **RECIPE)
    call(projector.main, data=scored, out=tmp_path / "live", live_reference=True, **RECIPE)
    stored, live = ([entry["margin"] for entry in read_rows(tmp_path / n / "log.jsonl")] for n in ("stored", "live"))
    assert stored == pytest.approx(live, abs=1e-2)
    with pytest.raises(score.InputError, match="trains was lora and projector, is lora"):
        call(train.main, data=scored, out=tmp_path / "stored", **RECIPE)


def test_an_exported_llava_takes_messages_as_other_tools_send_them(scored, tmp_path):
    call(train.main, data=scored, out=tmp_path / "run")
    call(merge.main, adapter=tmp_path / "run", out=tmp_path / "merged")
    processor = AutoProcessor.from_pretrained(tmp_path / "merged")
    for content in "<image>\nWhat?", [{"type": "image"}, {"type": "text", "text": "What?"}]:
        text = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
        assert text == f"{score.LLAVA_SYSTEM} USER: <image>\nWhat? ASSISTANT:"


def test_a_merged_model_keeps_an_update_that_bfloat16_would_lose(scored, models, pairs, tmp_path, capsys):
    call(projector.main, data=scored, out=tmp_path / "run", epochs=3)  # at the paper's lr of 2e-6
    call(merge.main, adapter=tmp_path / "run", out=tmp_path / "merged")
    model, encoder = load(models("llava15"))
    base = shared_logprobs(model, encoder, read_pairs(pairs))
    train.load_adapter(model, tmp_path / "run")
    shift = shared_logprobs(model, encoder, read_pairs(pairs)) - base
    merged = shared_logprobs(*load(str(tmp_path / "merged")), read_pairs(pairs)) - base
    assert (merged - shift).norm() < 0.01 * shift.norm()
    assert float(capsys.readouterr().out.split("float16, ")[1].split("%")[0]) > 100
    with pytest.raises(score.InputError, match="bfloat16 would round"):
        call(ask.main, model=tmp_path / "merged", dtype="bfloat16", images=pairs.parent / "0.png", prompt="What?")
    with pytest.raises(score.InputError, match="bfloat16 would round"):
        call(train.main, data=scored, model=tmp_path / "merged", dtype="bfloat16", out=tmp_path / "second-round")
    assert len({path.stat().st_mode for path in (tmp_path / "merged").iterdir()}) == 1  # the weights are no secret
    with pytest.raises(score.InputError, match="neither"):
        call(merge.main, adapter=tmp_path / "run", out=models("llava15"), overwrite=True)
