"""Reading evaluation folders, and resampling their images.

Every metric is a function of counts that are summed over the images. So a resample needs no
answers: it only weighs each image's counts by how often the image was drawn.
"""

from collections import Counter
from pathlib import Path
from typing import NamedTuple

import numpy as np

from extras.common.metrics import HEADLINES, all_metrics
from vlmkit import files, outputs
from vlmkit.errors import InputError

RESAMPLES = 2000
LEVEL = 95.0
# Counts that qualify the scores. They are in the metrics only when above 0, and go into notes.
QUALIFIERS = "unreadable", "never_given", "left_out"


class Evaluation(NamedTuple):
    folder: Path
    benchmark: str
    settings: dict
    metrics: dict  # with "no_score" and its reason where most answers could not be read
    is_subset: bool
    asked: dict[str, str]  # by image, a hash of the questions about it
    counts: dict[str, dict]  # by image


def is_evaluation(folder: Path) -> bool:
    return outputs.read_settings(folder).get("written_by") == "eval"


def read(folder: Path) -> Evaluation:
    needed = outputs.SETTINGS, "counts.jsonl", "metrics.json"
    if not all((folder / name).is_file() for name in needed) or not is_evaluation(folder):
        advice = "give the --out of eval.py or extras.benchmarks"
        raise InputError(f"{folder} is no finished evaluation folder; {advice}")
    settings = outputs.read_settings(folder)
    benchmark = files.require(folder / outputs.SETTINGS, settings, "benchmark")
    if benchmark not in HEADLINES:
        raise InputError(f"{folder}: no benchmark is called {benchmark}")

    asked, counts = {}, {}
    for where, fields in files.read_records(folder / "counts.jsonl"):
        image = files.require(where, fields, "image")
        asked[image] = files.require(where, fields, "asked")
        counts[image] = files.require(where, fields, "counts", kind=dict)
        for key in counts[image]:
            files.require(where, counts[image], key, kind=int | float)
        if "unjudged" in counts[image]:
            raise InputError(f"{folder} has not been judged yet")
    if len(counts) < 2:
        cause = "so all resamples are alike and any difference would seem real"
        raise InputError(f"{folder} has one image, {cause}")

    total: Counter = Counter()
    for of_image in counts.values():
        total.update(of_image)
    is_subset = bool(files.read_json(folder / "metrics.json").get("subset"))
    metrics = all_metrics(benchmark, total)
    is_doubtful = "unreadable" not in total and total["unparsed"] > total["questions"] / 2
    if is_doubtful and "no_score" not in metrics:
        cause = "most answers are unparsed, and its counts do not say if they could be read"
        raise InputError(f"{folder}: {cause}; run its evaluation again, which keeps the answers")
    return Evaluation(folder, benchmark, settings, metrics, is_subset, asked, counts)


def evaluations_in(folder: Path) -> list[Path]:
    if is_evaluation(folder):
        return [folder]
    return list(filter(is_evaluation, sorted(folder.glob("*/"))))


def read_all(folders: list[Path]) -> list[Evaluation]:
    """Each folder is an evaluation, or has evaluations directly in it."""
    found = []
    for folder in folders:
        found += evaluations_in(folder) or [folder]  # `read` says what is wrong with it

    for folder, count in Counter(folder.resolve() for folder in found).items():
        if count > 1:
            raise InputError(f"{folder} is named twice")
    given = [read(folder) for folder in found]
    for same_benchmark in by_benchmark(given).values():
        check_same_questions(same_benchmark)
    return given


def by_benchmark(given: list[Evaluation]) -> dict[str, list[Evaluation]]:
    groups: dict[str, list[Evaluation]] = {}
    for evaluation in given:
        groups.setdefault(evaluation.benchmark, []).append(evaluation)
    return groups


def check_same_questions(given: list[Evaluation]) -> None:
    first, *others = given
    for other in others:
        differing = []
        for image in sorted(first.asked.keys() | other.asked.keys()):
            if first.asked.get(image) != other.asked.get(image):
                differing.append(image)
        if differing:
            cause = f"differ in their questions on {len(differing)} images, such as {differing[0]}"
            raise InputError(f"{first.folder} and {other.folder} {cause}")


def notes(given: list[Evaluation]) -> list[str]:
    """What a reader of their figures must know."""
    lines = []
    for benchmark, group in by_benchmark(given).items():
        metrics, answered = [], []
        for evaluation in group:
            metrics.append(evaluation.metrics)
            if "weights" in evaluation.settings:  # a file of answers does not say how it was made
                answered.append(evaluation.settings)
        recorded_in = {
            "judge": metrics,
            "rules": metrics,
            "max_tiles": answered,
            "max_new_tokens": answered,
        }
        for key, records in recorded_in.items():
            values = sorted({str(record.get(key)) for record in records})
            if len(values) > 1:
                difference = f"the runs differ in their {key} ({', '.join(values)})"
                lines.append(f"On {benchmark} {difference}, which alone changes a score.")
        if any(evaluation.is_subset for evaluation in group):
            lines.append(f"The scores on {benchmark} are on a subset.")

    for evaluation in given:
        found = evaluation.metrics
        counted = []
        for key in QUALIFIERS:
            if key in found:
                counted.append(f"{found[key]:g} {key.replace('_', ' ')}")
        if "no_score" in found:
            lines.append(f"n/a: {evaluation.folder} has no score, since {found['no_score']}.")
        elif counted:
            lines.append(f"Answers in {evaluation.folder}: {', '.join(counted)}.")
    return lines


def flatten(metrics: dict) -> dict[str, float]:
    """The numbers alone. One inside a group is named GROUP/NAME."""
    flat, in_groups = {}, {}
    for key, value in metrics.items():
        if files.is_number(value):
            flat[key] = value
        elif isinstance(value, dict):
            for name, number in flatten(value).items():
                in_groups[f"{key}/{name}"] = number
    return flat | in_groups


def bootstrap(evaluation: Evaluation, resamples: int, seed: int) -> dict[str, np.ndarray]:
    """Each metric (1 + resamples,): on the images as they are, then on each resample.

    Evaluations of the same images get the same resamples, so their differences are paired. Where
    a resample leaves a metric undefined, as by drawing no question of a category, it is NaN.
    """
    images = [evaluation.counts[image] for image in sorted(evaluation.counts)]
    keys = sorted(set().union(*images))
    table = np.zeros((len(images), len(keys)))
    for row, counts in zip(table, images):
        row[:] = [counts.get(key, 0) for key in keys]

    def metrics_of(times_drawn: np.ndarray) -> dict[str, float]:
        sums = (times_drawn @ table).tolist()
        total: Counter = Counter()
        for key, value in zip(keys, sums):
            if value:
                total[key] = value
        return flatten(all_metrics(evaluation.benchmark, total))

    rng = np.random.default_rng(seed)
    samples = [metrics_of(np.ones(len(images)))]
    for _ in range(resamples):
        drawn = rng.integers(len(images), size=len(images))
        samples.append(metrics_of(np.bincount(drawn, minlength=len(images))))

    by_metric = {}
    for name in samples[0]:
        if name not in QUALIFIERS:
            by_metric[name] = np.array([sample.get(name, np.nan) for sample in samples])
    return by_metric


class Interval(NamedTuple):
    value: float
    low: float
    high: float

    @property
    def excludes_zero(self) -> bool:
        return self.low > 0 or self.high < 0


def interval(samples: np.ndarray, level: float) -> Interval:
    """A percentile interval from one of `bootstrap`'s arrays, or from a difference of two."""
    low, high = np.nanpercentile(samples[1:], [50 - level / 2, 50 + level / 2]).tolist()
    return Interval(float(samples[0]), low, high)
