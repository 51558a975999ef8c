"""Copying works: dadpo.py as a file, and the LoRA and shared-row functions as text."""

import ast
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from helpers import load, plain_inputs, plain_logprobs, read_pairs

import dadpo
import score
import train

ONLY_TORCH = """
import sys

for name in "numpy PIL safetensors tqdm transformers open_clip torchvision score train eval extras".split():
    sys.modules[name] = None  # importing it fails
import torch

import dadpo

gaps = torch.tensor([[0.03, 0.03, -0.01, -0.01], [5.0, 2.0, 2.0, -1.0]])
beta_hat, logp = dadpo.difficulty_weights(gaps), torch.zeros(4, 2, requires_grad=True)
dadpo.dadpo_loss(logp, torch.zeros(4, 2), beta_hat, 0.2).sum().backward()
assert torch.allclose(logp.grad[:, 1], 0.1 * beta_hat)
means = dadpo.quartile_means(torch.stack([gaps[1], gaps[1]]), dadpo.quartiles(beta_hat))
print(dadpo.area_under_gap(means, torch.tensor([0, 2])).item(), dadpo.__file__)
"""


def test_dadpo_py_works_alone_where_only_torch_can_be_imported(tmp_path):
    copy = shutil.copy(dadpo.__file__, tmp_path)
    result = subprocess.run([sys.executable, "-E", "-c", ONLY_TORCH], cwd=tmp_path, capture_output=True, text=True)
    assert result.stdout.strip() == f"12.0 {copy}", result.stderr


def paste(module, *wanted):
    """Run the source of `wanted`, of the neighbours that they name, and of the imports that those need.

    An import of ours is not among them, nor is a global variable: a function that needs one fails.
    """
    text, imports, definitions = Path(module.__file__).read_text("utf-8"), {}, {}
    for node in ast.parse(text).body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            definitions[node.name] = node
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else []:
            if getattr(node, "module", alias.name).partition(".")[0] in {"torch", *sys.stdlib_module_names}:
                imports[alias.asname or alias.name] = node
    needed = list(wanted)
    for name in needed:
        if name in definitions:
            needed += {node.id for node in ast.walk(definitions[name]) if isinstance(node, ast.Name)} - set(needed)
    namespace = {"__name__": "pasted"}
    exec("\n".join(ast.unparse(node) for name, node in (imports | definitions).items() if name in needed), namespace)
    return SimpleNamespace(**namespace)


def test_the_lora_functions_run_where_they_are_pasted(models, pairs):
    lora = paste(train, "inject_lora", "lora_disabled", "adapter_weights")
    (model, encoder), (merged, _) = load(models("llava15")), load(models("llava15"))
    inputs = plain_inputs(encoder.processor, pairs.parent / "0.png", "Describe this image.")
    base = model(**inputs).logits
    lora.inject_lora(model, 4, 8)
    torch.testing.assert_close(model(**inputs).logits, base)

    torch.manual_seed(0)
    for weight in lora.adapter_weights(model).values():
        torch.nn.init.normal_(weight, std=0.05)
    for name, layer in model.named_modules():
        if isinstance(layer, lora.LoRA):
            merged.get_submodule(name).weight.add_(8 / 4 * (layer.lora_B.weight @ layer.lora_A.weight).detach())
    torch.testing.assert_close(model(**inputs).logits, merged(**inputs).logits, atol=1e-4, rtol=0)
    assert (merged(**inputs).logits - base).abs().max() > 0.1
    with lora.lora_disabled(model):
        assert torch.equal(model(**inputs).logits, base)


@pytest.mark.parametrize("family", ["llava15", "qwen2_5_vl"])
def test_the_shared_row_functions_run_where_they_are_pasted(family, models, pairs):
    row = paste(score, "Turn", "collate", "response_logprobs")
    model, encoder = load(models(family))
    turns = [row.Turn(*turn) for both in score.encode_items(encoder, read_pairs(pairs))[0] for turn in both]
    batch = row.collate(turns)
    assert len(batch.inputs["input_ids"]) == 6  # for fourteen responses
    plain = plain_logprobs(model, encoder, read_pairs(pairs)).flatten()
    torch.testing.assert_close(row.response_logprobs(model, batch).double(), plain, atol=1e-3, rtol=0)


def test_a_copy_needs_no_eval_py_and_an_edit_to_it_is_noticed(tmp_path, monkeypatch):
    monkeypatch.setattr(score, "__file__", shutil.copy(score.__file__, tmp_path))
    monkeypatch.setattr(sys, "argv", [shutil.copy(train.__file__, tmp_path / "my_train.py")])
    before = score.code_hash()
    (tmp_path / "my_train.py").write_text("edited")
    assert score.code_hash() != before


@pytest.mark.parametrize("training", [False, True])
def test_the_last_mlp_skips_the_image_unless_a_trainer_may_run_it_again(training, models, pairs):
    model, encoder = load(models("llava15"))
    batch, lengths = score.collate(score.encode_items(encoder, read_pairs(pairs))[0][0]), []
    projection = model.train(training).get_decoder().layers[-1].mlp.up_proj
    projection.register_forward_hook(lambda _, inputs, output: lengths.append(output.shape[1]))
    trimmed, plain = (score.response_logprobs(model, batch, trim=trim) for trim in (True, False))
    torch.testing.assert_close(trimmed, plain, atol=1e-4, rtol=0)
    assert lengths[1] - lengths[0] == (0 if training else batch.last.min())
