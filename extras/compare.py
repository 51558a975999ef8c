"""Set evaluation folders side by side, and say whether their differences are more than the luck of the images.

    python -m extras.compare runs/base/pope runs/dpo/pope runs/dadpo/pope

Intervals are percentile bootstraps over images, since the questions about one image are not independent. Every run gets
the same resamples, so a difference's interval is paired. It does not cover the luck of a training seed or of a judge.
"""

import argparse
import itertools
import json
from collections import Counter
from pathlib import Path

import numpy as np

import eval as evaluation
import score
from eval import Benchmark
from extras.benchmarks.__main__ import BENCHMARKS
from score import InputError, field, read_json


def read_runs(folders: list[Path]) -> tuple[str, list[list[dict]]]:
    """(the benchmark, each run's counts for each image, in one order)."""
    names, asked, runs = [], [], []
    for folder in folders:
        if not all((folder / name).is_file() for name in ("settings.json", "counts.jsonl", "metrics.json")):
            raise InputError(
                f"{folder} is no finished evaluation folder; give the --out of eval.py or extras.benchmarks"
            )
        names.append(field(folder / "settings.json", read_json(folder / "settings.json"), "benchmark"))
        rows = {field(*row, "image"): row for row in score.read_records(folder / "counts.jsonl")}
        asked.append({image: field(*row, "asked") for image, row in rows.items()})
        runs.append([field(*rows[image], "counts", kind=dict) for image in sorted(rows)])
        for where, row in rows.values():
            for key in row["counts"]:
                field(where, row["counts"], key, kind=int | float)
        if names[-1] != names[0]:
            raise InputError(f"{folders[0]} is {names[0]}, and {folder} is {names[-1]}")
        if odd := sorted({image for image, _ in asked[0].items() ^ asked[-1].items()}):
            raise InputError(
                f"{folders[0]} and {folder} differ in their questions on {len(odd)} images, such as {odd[0]}"
            )
        if any("unjudged" in counts for counts in runs[-1]):
            raise InputError(f"{folder} has not been judged yet")
    if len(runs[0]) < 2:
        raise InputError(f"{folders[0]} has one image, so all resamples are alike and any difference would seem real")
    return names[0], runs


def flatten(metrics: dict) -> dict[str, float]:
    """The numbers alone; one inside a group is named GROUP/NAME."""
    flat = {key: value for key, value in metrics.items() if isinstance(value, int | float)}
    groups = {key: value for key, value in metrics.items() if isinstance(value, dict)}
    return flat | {f"{key}/{name}": value for key, group in groups.items() for name, value in flatten(group).items()}


def bootstrap(benchmark: Benchmark, images: list[dict], resamples: int, seed: int) -> dict[str, np.ndarray]:
    """Each metric (1 + resamples,): on the images as they are, then on each resample; NaN where that lacks a group."""
    keys = sorted({key for counts in images for key in counts})
    table = np.array([[counts.get(key, 0) for key in keys] for counts in images], dtype=np.float64)  # (images, keys)
    rng, n = np.random.default_rng(seed), len(images)
    draws = (np.bincount(rng.integers(n, size=n), minlength=n) for _ in range(resamples))
    samples = []
    for weights in itertools.chain([np.ones(n)], draws):
        total = Counter({key: value for key, value in zip(keys, (weights @ table).tolist()) if value})
        samples.append(flatten(evaluation.all_metrics(benchmark, total)))
    return {name: np.array([sample.get(name, np.nan) for sample in samples]) for name in samples[0]}


def interval(values: np.ndarray, level: float) -> dict[str, float]:
    low, high = np.nanpercentile(values[1:], [50 - level / 2, 50 + level / 2]).tolist()
    return {"value": float(values[0]), "low": low, "high": high}


def compare(folders: list[Path], resamples: int = 2000, level: float = 95, seed: int = 0) -> dict:
    """{"runs": {folder: {metric: interval}}, "differences": {"B - A": {metric: interval}}}, and what was compared."""
    name, runs = read_runs(folders)
    if (benchmark := (evaluation.BENCHMARKS | BENCHMARKS).get(name)) is None:
        raise InputError(f"{folders[0]}: no benchmark is called {name}")
    samples = {str(folder): bootstrap(benchmark, run, resamples, seed) for folder, run in zip(folders, runs)}
    metrics = [metric for metric in samples[str(folders[0])] if all(metric in run for run in samples.values())]
    result: dict = {"benchmark": name, "images": len(runs[0]), "resamples": resamples, "level": level, "seed": seed}
    result["runs"] = {folder: {m: interval(run[m], level) for m in metrics} for folder, run in samples.items()}
    result["differences"] = {
        f"{b} - {a}": {m: interval(samples[b][m] - samples[a][m], level) for m in metrics}
        for a, b in itertools.combinations(samples, 2)
    }
    return result


def format_table(result: dict, groups: bool) -> str:
    """A row for each metric. Folders get letters, since their names would not fit above the columns."""
    letters = [chr(ord("A") + i) for i in range(len(result["runs"]))]
    rows = [["", *letters, *(f"{b} - {a}" for a, b in itertools.combinations(letters, 2))]]
    for metric in next(iter(result["runs"].values())):
        if groups or "/" not in metric:
            cells = ["{value:.2f} [{low:.2f}, {high:.2f}]".format(**run[metric]) for run in result["runs"].values()]
            for gap in (difference[metric] for difference in result["differences"].values()):
                real = gap["low"] > 0 or gap["high"] < 0
                cells.append("{value:+.2f} [{low:+.2f}, {high:+.2f}]".format(**gap) + " *" * real)
            rows.append([metric, *cells])
    widths = [max(map(len, column)) for column in zip(*rows)]
    lines = ["{benchmark}: {level:g}% intervals from {resamples} resamples of {images} images".format(**result)]
    lines += [f"{letter}  {folder}" for letter, folder in zip(letters, result["runs"])] + [""]
    lines += ["   ".join(cell.ljust(width) for cell, width in zip(row, widths)).rstrip() for row in rows]
    return "\n".join(lines + ["* the paired interval excludes 0"] * bool(result["differences"]))


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("folders", type=Path, nargs="+", metavar="RUN_EVAL_DIR", help="evaluations of one benchmark")
    add("--groups", action="store_true", help="also print the scores of splits, tasks and categories")
    add("--resamples", type=score.positive, default=2000, help="default: %(default)s")
    add("--level", type=float, default=95, help="the intervals' coverage in percent (%(default)s)")
    add("--seed", type=int, default=0, help="for the resamples (%(default)s)")
    add("--out", type=Path, help="also write every interval to this JSON file")
    args = parser.parse_args(argv)
    if not 50 <= args.level < 100 or args.seed < 0:
        parser.error("--level is in percent, from 50 to under 100, and --seed is not negative")
    if len({folder.resolve() for folder in args.folders}) < len(args.folders):
        parser.error("a folder is named twice")

    result = compare(args.folders, args.resamples, args.level, args.seed)
    print(format_table(result, args.groups))
    metrics = [read_json(folder / "metrics.json") for folder in args.folders]
    # A file of answers does not say how it was made.
    answered = [settings for settings in map(score.read_settings, args.folders) if not settings.get("answers")]
    for key, runs in {"judge": metrics, "rules": metrics, "max_tiles": answered, "max_new_tokens": answered}.items():
        if len(values := {str(run.get(key)) for run in runs}) > 1:
            print(f"note: the runs differ in their {key} ({', '.join(sorted(values))}), which alone changes a score")
    if any(run.get("subset") for run in metrics):
        print("note: these are scores on a subset")
    if args.out:
        score.write_whole(args.out, [json.dumps(result, indent=2) + "\n"])


if __name__ == "__main__":
    score.run(main)
