"""The blind condition: a black image in the photo's place, encoded once, and the instruction to guess."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from PIL import Image

import score

SIDE = 448  # the paper gives no size
# Appendix B's request in our own words. --instruction takes any other.
INSTRUCTION = (
    "You cannot see the picture. Think of a typical one that fits the question, and give the likeliest answer."
)


def instructed(prompt: str, instruction: str) -> str:
    return f"{prompt}\n{instruction}" if instruction else prompt


def write_image(folder: Path) -> str:
    """As a file, so that it takes the same way into a model as any photo."""
    if score.rank_and_world()[0] == 0:
        Image.new("RGB", (SIDE, SIDE)).save(folder / "black.png")
    score.barrier()
    return str(folder / "black.png")


@contextmanager
def encoded_once(model: Any) -> Iterator[None]:
    """Within this block, pixels that the vision tower and the projector have seen do not go through them again.

    Both must stay frozen. It is for one image: an entry is kept for each number of rows that a batch has.
    """
    encode = model.base_model.get_image_features
    seen: dict[torch.Size, tuple] = {}

    def remembered(pixel_values: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        shape = pixel_values.shape
        if shape not in seen or not torch.equal(seen[shape][0], pixel_values):
            seen[shape] = pixel_values, encode(pixel_values, *args, **kwargs)
        return seen[shape][1]

    model.base_model.get_image_features = remembered
    try:
        yield
    finally:
        model.base_model.get_image_features = encode
