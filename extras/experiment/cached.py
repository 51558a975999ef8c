"""Run one of the real scripts with each photo's frozen image features computed once, and kept on disk.

    python -m extras.experiment.cached FOLDER train --data scored.jsonl ...

The experiment shows every photo to a dozen models that share one vision tower, and in SmolVLM that tower is two thirds
of a forward pass. FOLDER belongs to one model and one precision.
"""

import hashlib
import importlib
import os
import sys
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from safetensors.torch import load_file
from torch import Tensor

import score
import train


def cache_features(model: Any, folder: Path) -> None:
    from transformers.modeling_outputs import BaseModelOutputWithPooling

    if model.config.model_type not in ("idefics3", "smolvlm", "llava"):  # the others mix images along the first axis
        return
    compute = model.base_model.get_image_features

    def features(pixel_values: Tensor, pixel_attention_mask: Tensor | None = None, **options: Any) -> Any:
        found = []
        for i, pixels in enumerate(pixel_values.split(1)):
            masks = [] if pixel_attention_mask is None else [pixel_attention_mask[i : i + 1]]
            path = folder / hashlib.sha256(pixels.float().cpu().numpy().tobytes()).hexdigest()
            if not path.exists():
                own = path.with_suffix(f".{os.getpid()}")  # another job may be at the same photo
                train.save_weights({"features": compute(pixels, *masks, **options).pooler_output[0].contiguous()}, own)
                own.replace(path)
            found.append(load_file(path)["features"].to(pixels.device))
        return BaseModelOutputWithPooling(pooler_output=found)

    model.base_model.get_image_features = features


def main(folder: str, script: str, *argv: str) -> None:
    load_model = score.load_model

    def load_cached(args: Any, device: torch.device) -> tuple[Any, score.Encoder]:
        model, encoder = load_model(args, device)
        cache_features(model, Path(folder))
        return model, encoder

    with patch.object(score, "load_model", load_cached):
        importlib.import_module(script).main(list(argv))


if __name__ == "__main__":
    score.run(partial(main, *sys.argv[1:]))
