"""Table 1's rows, from evaluation folders: each base model, then the variants trained from it.

An evaluation's settings name its model and adapter, and the adapter's own settings have its recipe.
"""

import os
from pathlib import Path
from typing import NamedTuple

from tqdm import tqdm

from extras.common import evaluations, results, variants
from extras.common.evaluations import Evaluation
from extras.common.metrics import HEADLINES
from extras.common.results import Column, Row, Scores
from extras.common.variants import Run
from vlmkit import adapters, identity, outputs, scored
from vlmkit.errors import InputError

# In the order of the paper's Table 1.
HALLUCINATION = {
    "amber": "AMBER",
    "objhal": "ObjHal",
    "chair": "CHAIR",
    "mmhal": "MMHal",
    "pope": "POPE",
}
COMPREHENSIVE = {
    "llava-bench": "LLaVA-W",
    "gqa": "GQA",
    "seed": "SEED",
    "mme": "MME",
    "vqav2": "VQAv2",
    "mmstar": "MMStar",
}
METRIC_NAMES = {
    "chair": "CHAIR",
    "chair_s": "CHAIRs",
    "chair_i": "CHAIRi",
    "f1": "F1",
    "hallucination_rate": "HalRate",
    "accuracy": "Acc",
    "perception": "Percep",
    "cognition": "Cogn",
}
LOWER_IS_BETTER = {"chair", "chair_s", "chair_i", "hal", "cog", "hallucination_rate"}


class Model(NamedTuple):
    """What gave the answers of some evaluations."""

    name: str
    base: dict  # settings that identify the weights it started from; none for a file of answers
    is_trained: bool
    run: Run | None  # if its recipe is known
    evaluations: dict[str, Evaluation]  # by benchmark


class Entry(NamedTuple):
    """A row before its scores are resampled."""

    label: str
    seeds: list[Model]
    base: Entry | None


class Lineup(NamedTuple):
    rows: list[Row]
    columns: list[Column]
    notes: list[str]


# ---- Who answered ----


def name_from_path(evaluation: Evaluation) -> str:
    """results/7b/pope and results/7b-pope are both results/7b."""
    path = evaluation.folder.as_posix()
    return path.removesuffix(evaluation.benchmark).rstrip("/-_") or path


def adapter_run(settings: dict) -> Run | None:
    """The run behind the adapter that these settings name, if it still holds that adapter."""
    folder = Path(settings["adapter"])
    if outputs.read_settings(folder).get("written_by") != "train":
        return None
    if not (folder / adapters.WEIGHTS).is_file():
        return None
    if adapters.adapter_hash(folder) != settings["adapter_hash"]:
        return None
    return variants.read_run(folder)


def model_of(evaluation: Evaluation) -> Model:
    settings = evaluation.settings
    name = name_from_path(evaluation)
    if "weights" not in settings:
        return Model(name, {}, False, None, {})
    if settings.get("adapter_hash"):
        return Model(name, settings, True, adapter_run(settings), {})

    folder = Path(settings["model"])
    made = outputs.read_settings(folder)
    if made.get("written_by") == "merge":
        return Model(name, made, True, adapter_run(made), {})
    if made.get("written_by") == "train":  # fully fine-tuned
        return Model(name, made, True, variants.read_run(folder), {})
    return Model(name, settings, False, None, {})


def find_models(given: list[Evaluation]) -> list[Model]:
    models: dict[str, Model] = {}
    for evaluation in given:
        key = name_from_path(evaluation)
        if "weights" in evaluation.settings:
            deciding = "weights", "adapter_hash"
            key = identity.fingerprint([evaluation.settings.get(name) for name in deciding])
        if key not in models:
            models[key] = model_of(evaluation)

        earlier = models[key].evaluations.setdefault(evaluation.benchmark, evaluation)
        if earlier is not evaluation:
            cause = f"are one model's results on {evaluation.benchmark}"
            raise InputError(f"{earlier.folder} and {evaluation.folder} {cause}; give only one")
    return list(models.values())


# ---- The rows ----


def check_same_benchmarks(seeds: list[Model]) -> None:
    """Otherwise a row's columns would be means over different seeds."""
    first, *others = seeds
    for other in others:
        odd = sorted(first.evaluations.keys() ^ other.evaluations.keys())
        if odd:
            cause = f"are seeds of one variant, but only one was evaluated on {odd[0]}"
            raise InputError(f"{first.name} and {other.name} {cause}; give it for all or for none")


def trained_entries(models: list[Model], base: Entry | None) -> list[Entry]:
    prefix = "+ " if base else ""
    by_folder = {model.run.folder: model for model in models if model.run}
    entries = []
    for variant in variants.group([model.run for model in models if model.run]):
        variants.check_seeds(variant)
        seeds = [by_folder[run.folder] for run in variant.runs]
        check_same_benchmarks(seeds)
        entries.append(Entry(prefix + variant.label, seeds, base))
    for model in models:
        if model.run is None:
            entries.append(Entry(prefix + model.name, [model], base))
    return entries


def base_of(model: Model, bases: list[Model]) -> Model | None:
    """The very weights that it started from, or else those in another precision."""
    same_precision_first = sorted(bases, key=lambda base: base.base["dtype"] != model.base["dtype"])
    for base in same_precision_first:
        if scored.same_weights(model.base, base.base):
            return base
    return None


def arrange(models: list[Model]) -> list[Entry]:
    bases = [model for model in models if model.base and not model.is_trained]
    trained = [model for model in models if model.is_trained]
    names = [os.path.basename(base.base["model"]) for base in bases]

    entries = []
    for base, name in zip(bases, names):
        head = Entry(name if names.count(name) == 1 else base.name, [base], None)
        its_runs = [model for model in trained if base_of(model, bases) is base]
        entries += [head, *trained_entries(its_runs, head)]
    entries += trained_entries([model for model in trained if not base_of(model, bases)], None)

    for model in models:
        if not model.base:  # a file of answers names no model, so the first row stands in
            entries.append(Entry(model.name, [model], entries[0] if entries else None))
    return entries


def rebase(entries: list[Entry], folder: Path) -> list[Entry]:
    """With the row that was evaluated in this folder as the base of all the others."""
    chosen = []
    for entry in entries:
        evaluated = []
        for model in entry.seeds:
            evaluated += [each.folder.resolve() for each in model.evaluations.values()]
        if any(folder.resolve() in (path, path.parent) for path in evaluated):
            chosen.append(entry)
    if len(chosen) != 1:
        raise InputError(f"--base {folder} must be a given folder, with one variant's evaluations")
    return [entry._replace(base=None if entry is chosen[0] else chosen[0]) for entry in entries]


# ---- The scores ----


def column(benchmark: str, key: str) -> Column:
    group = (HALLUCINATION | COMPREHENSIVE).get(benchmark, benchmark)
    name = METRIC_NAMES.get(key, key.capitalize())
    better = -1 if key in LOWER_IS_BETTER else 1
    return Column(group, name, better, decimals=2 if benchmark == "mmhal" else 1)


def resample(model: Model, resamples: int, seed: int) -> Scores:
    scores: Scores = {}
    for benchmark, evaluation in model.evaluations.items():
        samples = evaluations.bootstrap(evaluation, resamples, seed)
        for key in HEADLINES[benchmark]:
            if key in samples or "no_score" in evaluation.metrics:  # else it was not asked for
                scores[column(benchmark, key)] = samples.get(key)
    return scores


def notes_on(entries: list[Entry]) -> list[str]:
    lines = []
    for entry in entries:
        model = entry.seeds[0]
        if model.is_trained and model.run is None:
            cause = "its adapter is another trainer's, or has moved or changed since"
            lines.append(f"{model.name} has no known recipe and stands alone: {cause}.")
    has_runs = any(entry.seeds[0].is_trained for entry in entries)
    if has_runs and not any(entry.base for entry in entries):
        lines.append("To see changes, add the base model's evaluations, or give --base.")
    return lines


def line_up(given: list[Evaluation], base: Path | None, resamples: int, seed: int) -> Lineup:
    entries = arrange(find_models(given))
    if base:
        entries = rebase(entries, base)

    rows = []
    for entry in tqdm(entries, "resampling", delay=2, leave=False):
        seeds = [resample(model, resamples, seed) for model in entry.seeds]
        rows.append(results.make_row(entry.label, seeds, bases=[]))
    for entry, row in zip(entries, rows):
        for other, other_row in zip(entries, rows):
            if entry.base and entry.base.seeds is other.seeds:
                row.bases.append(other_row)

    columns = []
    for benchmark in HALLUCINATION | COMPREHENSIVE | HEADLINES:
        for key in HEADLINES.get(benchmark, ()):
            if any(column(benchmark, key) in row.scores for row in rows):
                columns.append(column(benchmark, key))
    return Lineup(rows, columns, evaluations.notes(given) + notes_on(entries))
