"""Merge an adapter into its base model, for tools that cannot load adapters.

    python -m extras.merge --adapter RUN --out FOLDER

The result is float32. DPO moves a weight of 0.02 by about 5e-5, and bfloat16's step there is 1.2e-4, so load it in
float32. The command prints how much of the update float16 and bfloat16 would lose.
"""

import argparse
import os
import shutil
from pathlib import Path
from typing import Any

import torch

import eval as evaluation
import score
import train


@torch.no_grad()
def merge_adapter(model: Any) -> dict[torch.dtype, float]:
    """Fold the adapters into a float32 model. Returns the update's relative error if it were cast to 16 bits."""
    lost, size = {torch.float16: 0.0, torch.bfloat16: 0.0}, 0.0
    for name, module in list(model.named_modules()):
        if isinstance(module, train.LoRA):
            weight, update = module.base.weight, module.scale * module.lora_B.weight @ module.lora_A.weight
            for dtype in lost:
                kept = (weight + update).to(dtype).float() - weight.to(dtype).float()
                lost[dtype] += (kept - update).square().sum().item()
            size += update.square().sum().item()
            weight += update
            model.set_submodule(name, module.base)
        elif isinstance(module, train.FullCopy):
            model.set_submodule(name, module.trained)
    return {dtype: (error / size) ** 0.5 if size else 0.0 for dtype, error in lost.items()}


def save_model(model: Any, processor: Any, out: Path, state_dict: dict | None = None) -> None:
    """A folder that transformers loads. config.json arrives last, so a folder that has it is whole."""
    unfinished = out / "unfinished-model"
    shutil.rmtree(unfinished, ignore_errors=True)
    model.save_pretrained(unfinished, state_dict=state_dict)
    processor.save_pretrained(unfinished)
    for path in sorted(unfinished.iterdir(), key=lambda path: path.name == "config.json"):
        shutil.copymode(unfinished / "config.json", path)  # safetensors lets only the owner read its files
        os.replace(path, out / path.name)
    unfinished.rmdir()


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--adapter", type=Path, required=True, help="a run folder or checkpoint")
    parser.add_argument("--model", help="default: the one that the adapter was trained on")
    parser.add_argument("--out", type=Path, required=True, help="the new model's folder")
    parser.add_argument("--overwrite", action="store_true", help="replace another model at --out")
    parser.set_defaults(dtype="float32", max_tiles=None, max_length=None, max_new_tokens=None)
    args = parser.parse_args(argv)
    settings = evaluation.choose_model(args)
    if any(Path(path).resolve().is_relative_to(args.out.resolve()) for path in (args.adapter, args.model)):
        raise score.InputError("--out must hold neither the adapter nor the base model")
    train.check_folder(args.out, train.RUN_FILES, settings, args.overwrite)

    model, encoder = score.load_model(args, torch.device("cpu"))
    train.load_adapter(model, args.adapter)
    lost = merge_adapter(model)
    train.claim(args.out, train.RUN_FILES, settings, args.overwrite, notes={"adapter": args.adapter})
    save_model(model, encoder.processor, args.out)
    errors = ", ".join(f"{error:.1%} in {str(dtype).removeprefix('torch.')}" for dtype, error in lost.items())
    print(f"wrote {args.out} in float32; the update's error would be {errors}")


if __name__ == "__main__":
    score.run(main)
