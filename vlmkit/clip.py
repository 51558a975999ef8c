"""Loading an open_clip model, and giving it a response to read."""

import os
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import torch
from PIL import Image
from torch import Tensor
lazy import open_clip

from vlmkit import identity
from vlmkit.errors import InputError

if TYPE_CHECKING:  # not `lazy`, since a NamedTuple imports its fields' types at once
    from open_clip import CLIP, SimpleTokenizer

MAX_CHARACTERS = 5000  # CLIP reads far less than this, and its tokenizer is slow on a long word


class Clip(NamedTuple):
    model: CLIP
    transform: Callable[[Image.Image], Tensor]
    tokenizer: SimpleTokenizer
    settings: dict  # what identifies it


def published_preprocessing(architecture: str) -> dict:
    """open_clip would give a bare weights file OpenAI's crop and colours, even a SigLIP's."""
    options: dict = {}
    for tag in open_clip.list_pretrained_tags_by_model(architecture):
        config = open_clip.get_pretrained_cfg(architecture, tag)
        for key in "mean", "std", "interpolation", "resize_mode":
            if options.setdefault(f"image_{key}", config[key]) != config[key]:
                raise InputError(
                    f"published {architecture} models differ in how they prepare images, and a "
                    "weights file does not say; put it in a folder with its "
                    "open_clip_config.json, and give --clip local-dir:FOLDER"
                )
    return options


def load_clip(name: str, pretrained: str, device: torch.device) -> Clip:
    """`pretrained` is a tag or a weights file. hf-hub: and local-dir: names bring their own."""
    from_file = os.path.isfile(pretrained)
    options = published_preprocessing(name.replace("/", "-")) if from_file else {}
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "QuickGELU mismatch")  # it would go on, with wrong cosines
        try:
            model, transform = open_clip.create_model_from_pretrained(
                name, None if ":" in name else pretrained, device=device, **options
            )
            tokenizer = open_clip.get_tokenizer(name)
        except UserWarning as error:
            remedy = f"Add '-quickgelu' to --clip {name}, or take it off."
            raise InputError(f"{error} {remedy}") from error
        except (RuntimeError, ValueError) as error:
            flags = f"--clip {name} with --clip-pretrained {pretrained}"
            raise InputError(f"cannot load {flags}: {error}") from error

    settings = {"clip": name, "clip_pretrained": pretrained}
    if from_file or name.startswith("local-dir:"):  # unlike a tag's, these weights can be replaced
        weights = identity.tensor_hashes(model)
        settings["clip_weights"] = identity.fingerprint(weights, model.visual.preprocess_cfg)
    return Clip(model.eval(), transform, tokenizer, settings)


def tokenize(tokenizer: SimpleTokenizer, response: str) -> tuple[Tensor, bool]:
    """The start of a response (77,), as in Section 5.1, and whether more of it was cut off."""
    text = " ".join(response.split())[:MAX_CHARACTERS]
    text = text.replace("_of_text>", "_of_text >")  # so that a literal <end_of_text> stays text
    tokens = tokenizer([text])[0]
    return tokens, len(tokenizer.encode(text, add_special_tokens=True)) > len(tokens)
