"""The benchmark's models and data, made offline."""

import itertools
import random
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import eval as evaluation
import score
from extras import synthetic

# (language model, vision tower, CLIP's text tower), each as (width, layers). "cpu" keeps the 7B model's 576 image
# tokens and its proportions, and "tiny" only serves to try the command.
SHAPES = {
    "tiny": ((64, 2), (64, 2), (64, 1)),
    "cpu": ((768, 8), (192, 6), (128, 3)),
    "7b": ((4096, 32), (1024, 24), (768, 12)),
}


def write_models(folder: Path, shape: str, vocabulary: int, dtype: torch.dtype) -> tuple[str, str]:
    """A random LLaVA-1.5 and a CLIP in proportion -> (--model, --clip)."""
    (width, layers), (vision_width, vision_layers), (text_width, text_layers) = SHAPES[shape]
    text = {"hidden_size": width, "intermediate_size": width * 43 // 16 // 64 * 64, "num_hidden_layers": layers}
    text |= {"num_attention_heads": width // (128 if shape == "7b" else 64), "vocab_size": vocabulary}
    vision = {"hidden_size": vision_width, "intermediate_size": 4 * vision_width, "num_hidden_layers": vision_layers}
    vision["num_attention_heads"] = vision_width // 64
    synthetic.save_llava(folder / "llava", text, vision, dtype, "cuda" if torch.cuda.is_available() else "cpu")
    torch.cuda.empty_cache()  # the timed processes need the memory
    image = {"image_size": 336, "patch_size": 14, "layers": vision_layers, "width": vision_width}
    words = {"layers": text_layers, "width": text_width, "heads": text_width // 64}
    return str(folder / "llava"), f"local-dir:{synthetic.save_clip(folder / 'clip', image, words, text_width)}"


def write_photos(folder: Path, count: int) -> None:
    """640x480 JPEGs with about as many bytes as a COCO photo, since decoding is timed."""
    rng = np.random.default_rng(0)
    for i in range(count):
        coarse = Image.fromarray(rng.integers(0, 256, (120, 160, 3), dtype=np.uint8))
        coarse.resize((640, 480)).save(folder / f"{i}.jpg", quality=85)


def sentence(rng: random.Random, words: list[str], length: int) -> str:
    """Each word is one token. Lengths vary by a third, so that padding counts."""
    return " ".join(rng.choices(words, k=max(1, round(length * rng.uniform(2 / 3, 4 / 3)))))


def write_pairs(path: Path, images: int, answers: int, lengths: list[int]) -> None:
    """Every pair among `answers` responses to each image. They share no opening, which would favour our side.

    Better responses draw on other words than worse ones, so the loss moves, and two trainers can be compared by it.
    """
    rng, rows, half = random.Random(0), [], len(synthetic.WORDS) // 2
    for i in range(images):
        prompt = sentence(rng, list(synthetic.WORDS), 12)
        sides = [2 * rank // answers for rank in range(answers)]
        ranked = [sentence(rng, list(synthetic.WORDS[side * half :][:half]), lengths[side]) for side in sides]
        for chosen, rejected in itertools.combinations(ranked, 2):
            rows.append({"image": f"{i}.jpg", "prompt": prompt, "chosen": chosen, "rejected": rejected})
    score.write_whole(path, [evaluation.json_lines(rows)])


def write_pope(folder: Path, images: int) -> None:
    """18 questions an image. As in POPE, the splits repeat the three present objects and a few absent ones."""
    rng = random.Random(0)
    objects = [rng.sample(list(synthetic.WORDS), 10) for _ in range(images)]  # POPE has 10.3 distinct ones an image
    for split, absent in {"random": (3, 4, 5), "popular": (6, 7, 8), "adversarial": (7, 8, 9)}.items():
        asked = [(i, k) for i in range(images) for k in (0, 1, 2, *absent)]
        rows = (
            {"question_id": n, "image": f"{i}.jpg", "text": f"Is there a {objects[i][k]} in the image?"}
            | {"label": "yes" if k < 3 else "no"}
            for n, (i, k) in enumerate(asked, start=1)
        )
        score.write_whole(folder / f"coco_pope_{split}.json", [evaluation.json_lines(rows)])
