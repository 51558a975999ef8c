"""Read the held-out-STEP.json files of `train.py --hold-out`. This needs no matplotlib."""

import os
from pathlib import Path

from vlmkit import files, run_log
from vlmkit.errors import InputError

PROXIES = {"clip": "CLIP", "vlm": "VLM", "fused": "fused"}
REWARDS = {"margin": "margin", "chosen": "reward_chosen"}


def has_quartiles(entry: dict) -> bool:
    """Pairs without gaps have none."""
    return any(proxy in entry for proxy in PROXIES)


def are_numbers(values: object, count: int) -> bool:
    return isinstance(values, list) and len(values) == count and all(map(files.is_number, values))


def read_entry(path: Path, step: int) -> dict:
    entry = files.read_json(path)

    def listed(section: str, key: str) -> list:
        if not isinstance(entry.get(section), dict) or not isinstance(
            entry[section].get(key), list
        ):
            raise InputError(f"{path}: no list '{key}' under '{section}'")
        return entry[section][key]

    if entry.get("step") != step or step < 1:
        rule = "must be the number in the name, from 1"
        raise InputError(f"{path}: 'step' is {entry.get('step')}, but {rule}")
    if not files.is_number(entry.get("beta")) or entry["beta"] <= 0:
        raise InputError(f"{path}: 'beta' must be a number above 0")

    images = listed("pairs", "image")
    if not images or not all(isinstance(image, str) for image in images):
        raise InputError(f"{path}: 'image' under 'pairs' must list the held-out pairs' images")
    for key in "logp", "ref_logp":
        by_pair = listed("pairs", key)
        if len(by_pair) != len(images) or not all(are_numbers(both, 2) for both in by_pair):
            raise InputError(f"{path}: '{key}' under 'pairs' must have two finite numbers a pair")
    if not has_quartiles(entry):
        return entry

    for proxy in PROXIES:
        if len(listed("pairs", proxy)) != len(images):
            raise InputError(f"{path}: '{proxy}' under 'pairs' must have a quartile for each pair")
        for reward in REWARDS.values():
            means = listed(proxy, reward)
            if not are_numbers(means, 4):
                rule = f"must be four finite numbers, not {means}"
                raise InputError(f"{path}: '{reward}' under '{proxy}' {rule}")
    return entry


def image_names(entry: dict) -> list[str]:
    """Without the folder that they share, which may have moved."""
    # All get a root, since commonpath refuses a mix of relative and absolute paths.
    images = [Path("/", image) for image in entry["pairs"]["image"]]
    folder = os.path.commonpath(image.parent for image in images)
    return [str(image.relative_to(folder)) for image in images]


def check_same_pairs(entries: dict[Path, dict]) -> None:
    """The files hold no texts, so a pair is known by its image and its quartiles."""
    (first_path, first), *others = entries.items()
    for path, entry in others:
        fault = f"{path} held out other pairs than {first_path}"
        if image_names(entry) != image_names(first):
            raise InputError(f"{fault}; use the same pairs and --hold-out for both")
        for proxy in PROXIES:
            if entry["pairs"].get(proxy) != first["pairs"].get(proxy):
                cause = f"their '{proxy}' quartiles differ"
                raise InputError(f"{fault}, or they were scored otherwise: {cause}")


def read_held_out(run: Path) -> list[dict]:
    """A run's entries, checked and sorted by step. Step 0 is not among them."""
    if not run.is_dir():
        raise InputError(f"{run} is no run folder")
    entries = {}
    for step, name in run_log.held_out_files(run).items():
        entries[run / name] = read_entry(run / name, step)
    if not entries:
        raise InputError(f"{run} has no held-out-STEP.json; train with --hold-out 0.1")
    check_same_pairs(entries)
    return list(entries.values())
