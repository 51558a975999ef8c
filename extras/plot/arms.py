"""Sort runs into arms, the runs that differ only in their seed, and name each arm from its settings."""

import os
from pathlib import Path
from typing import NamedTuple

import train
from extras.plot.held_out import check_same_pairs, is_number, read_held_out
from score import InputError, read_json

# What alters a run by rounding at most. The data counts by its hash.
FREE = train.FREE | {"ranks", "format", "versions"}


class Run(NamedTuple):
    folder: Path
    settings: dict
    entries: list[dict]


def read_run(folder: Path) -> Run:
    entries, settings = read_held_out(folder), read_json(folder / "settings.json")
    if missing := [key for key in ("beta", "seed") if not is_number(settings.get(key))]:
        raise InputError(f"{folder / 'settings.json'}: '{missing[0]}' is missing or no number")
    return Run(folder, settings, entries)


def recipe(run: Run) -> dict:
    return {key: value for key, value in run.settings.items() if key not in FREE and key != "seed"}


def label(run: Run, others: list[Run]) -> str:
    """The method and beta, then each setting in which the arms differ. `others` has a run of every other arm."""

    def differing(key: str) -> list[Run]:
        return [other for other in others if other.settings.get(key) != run.settings.get(key)]

    def name(one: Run, key: str) -> str:
        return os.path.basename(str(one.settings.get(key)))

    parts = ["DPO" if run.settings.get("plain_dpo") else "DA-DPO", f"beta {run.settings['beta']:g}"]
    named_by = {"data_hash": "data", "weights": "model", "image_settings": "max_tiles", "model": "model"}
    for key, value in recipe(run).items():
        if key in ("plain_dpo", "beta") or not differing(key):
            continue
        # A name says more than a hash or a whole path, as long as it tells the arms apart.
        if key in named_by and all(name(other, named_by[key]) != name(run, named_by[key]) for other in differing(key)):
            key, value = named_by[key], name(run, named_by[key])
        parts.append(f"{key} {value:.12g}" if isinstance(value, float) else f"{key} {value}")
    return ", ".join(dict.fromkeys(parts))


def check_seeds(arm: list[Run]) -> None:
    seen: dict[int, Path] = {}
    for run in arm:
        if (seed := run.settings["seed"]) in seen:
            raise InputError(f"{seen[seed]} and {run.folder} are the same run, with seed {seed}; give only one")
        seen[seed] = run.folder
        if odd := {e["step"] for e in run.entries} ^ {e["step"] for e in arm[0].entries}:
            raise InputError(
                f"{arm[0].folder} and {run.folder} are seeds of one arm, but only one has held-out-{min(odd)}.json; "
                "let both finish, with the same --eval-every"
            )


def read_arms(folders: list[Path]) -> list[tuple[str, list[Run]]]:
    """(label, its runs) for each arm, in the order given."""
    runs = [read_run(folder) for folder in folders]
    check_same_pairs({run.folder: run.entries[0] for run in runs})
    recipes = [recipe(run) for run in runs]
    firsts = [run for i, run in enumerate(runs) if recipes.index(recipes[i]) == i]
    arms = [[run for run in runs if recipe(run) == recipe(first)] for first in firsts]
    for arm in arms:
        check_seeds(arm)
    return [(label(arm[0], [first for first in firsts if first is not arm[0]]), arm) for arm in arms]
