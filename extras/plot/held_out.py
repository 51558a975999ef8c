"""Read the held-out-STEP.json files of `train.py --hold-out`. This needs no matplotlib."""

import math
import os
from pathlib import Path
from typing import Any

from score import InputError, read_json

PROXIES = {"clip": "CLIP", "vlm": "VLM", "fused": "fused"}
REWARDS = {"margin": "margin", "chosen": "reward_chosen"}


def is_number(value: Any) -> bool:
    return type(value) in (int, float) and math.isfinite(value)


def read_entry(path: Path) -> dict:
    entry = read_json(path)

    def listed(section: str, key: str) -> list:
        if not isinstance(entry.get(section), dict) or not isinstance(entry[section].get(key), list):
            raise InputError(f"{path}: no list '{key}' under '{section}'")
        return entry[section][key]

    if type(entry.get("step")) is not int or entry["step"] < 1 or path.name != f"held-out-{entry['step']}.json":
        raise InputError(f"{path}: 'step' is {entry.get('step')}, but must be the number in the name, from 1")
    if not is_number(entry.get("beta")) or entry["beta"] <= 0:
        raise InputError(f"{path}: 'beta' must be a number above 0")
    images = listed("pairs", "image")
    if not images or not all(isinstance(image, str) for image in images):
        raise InputError(f"{path}: 'image' under 'pairs' must list the held-out pairs' images")
    for proxy in PROXIES:
        if len(listed("pairs", proxy)) != len(images):
            raise InputError(f"{path}: '{proxy}' under 'pairs' must have a quartile for each pair")
        for reward in REWARDS.values():
            if len(means := listed(proxy, reward)) != 4 or not all(map(is_number, means)):
                raise InputError(f"{path}: '{reward}' under '{proxy}' must be four finite numbers, not {means}")
    return entry


def check_same_pairs(entries: dict[Path, dict]) -> None:
    """The files hold no texts, so a pair is known by its image and its quartiles. The image folder may have moved."""

    def images(entry: dict) -> list[str]:
        folder, _, _ = os.path.commonprefix(entry["pairs"]["image"]).rpartition("/")
        return [image.removeprefix(folder).lstrip("/") for image in entry["pairs"]["image"]]

    (first, reference), *others = entries.items()
    for path, entry in others:
        if images(entry) != images(reference):
            raise InputError(f"{path} held out other pairs than {first}; use the same pairs and --hold-out for both")
        if odd := [proxy for proxy in PROXIES if entry["pairs"][proxy] != reference["pairs"][proxy]]:
            cause = f"their '{odd[0]}' quartiles differ"
            raise InputError(f"{path} held out other pairs than {first}, or they were scored otherwise: {cause}")


def read_held_out(run: Path) -> list[dict]:
    """A run's entries as train.validate wrote them, checked and sorted by step. Step 0 is not among them."""
    if not run.is_dir():
        raise InputError(f"{run} is no run folder")
    entries = {path: read_entry(path) for path in sorted(run.glob("held-out-*.json"))}
    if not entries:
        raise InputError(f"{run} has no held-out-STEP.json; train with --hold-out 0.1")
    check_same_pairs(entries)
    return sorted(entries.values(), key=lambda entry: entry["step"])
