"""The experiment's table: each arm's mean over its seeds, and paired intervals for the differences between arms.

An interval resamples the photos, the same ones for every arm. Three seeds are too few to resample, so each seed's own
difference stands beside it.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch

import dadpo
import eval as evaluation
from extras import compare
from extras.plot.held_out import read_held_out

RESAMPLES = 2000
MEASURED = {
    "chair": {"chair_s": "CHAIRs", "chair_i": "CHAIRi", "recall": "Object recall", "answer_words": "Words"},
    "pope": {"f1": "POPE-style F1", "yes_ratio": "Answers counted as yes", "unparsed": "Answers without yes or no"},
}


def benchmark_samples(run: Path) -> dict[str, np.ndarray]:
    """Each metric (1 + RESAMPLES,): on the test photos as they are, then on each resample."""
    samples: dict[str, np.ndarray] = {}
    for name, labels in MEASURED.items():
        _, (images,) = compare.read_runs([run / f"test-{name}"])
        metrics = compare.bootstrap(evaluation.BENCHMARKS[name], images, RESAMPLES, seed=0)
        samples |= {label: metrics[key] for key, label in labels.items()}
    return samples


def held_out_samples(run: Path) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
    """The same on the held-out pairs, resampled by photo -> (the run's, the base model's). Areas are in log-ratios."""
    entries = read_held_out(run)
    pairs, steps = entries[-1]["pairs"], torch.tensor([0, *(entry["step"] for entry in entries)])
    ref_logp = torch.tensor(pairs["ref_logp"])  # (N, 2)
    logp = torch.stack([ref_logp, *(torch.tensor(entry["pairs"]["logp"]) for entry in entries)])  # (P, N, 2)
    chosen, rejected = dadpo.rewards(logp, ref_logp, beta=1.0).unbind(dim=-1)  # (P, N) each
    quartiles = {proxy: torch.tensor(pairs[proxy]) for proxy in ("fused", "clip", "vlm")}
    photos = [np.flatnonzero(np.array(pairs["image"]) == image) for image in sorted(set(pairs["image"]))]
    ours: dict[str, list] = defaultdict(list)
    base: dict[str, list] = defaultdict(list)
    rng = np.random.default_rng(0)
    for draw in [range(len(photos)), *rng.integers(len(photos), size=(RESAMPLES, len(photos)))]:
        i = torch.from_numpy(np.concatenate([photos[photo] for photo in draw]))
        for samples, final in (ours, logp[-1, i]), (base, ref_logp[i]):
            samples["Held-out: chosen is likelier"].append(100 * (final[:, 0] > final[:, 1]).double().mean())
        ours["Held-out: chosen has the higher reward"].append(100 * (chosen > rejected)[-1, i].double().mean())
        for (name, reward), proxy in itertools.product(
            {"margin": chosen - rejected, "chosen": chosen}.items(), quartiles
        ):
            means = dadpo.quartile_means(reward[:, i], quartiles[proxy][i])  # NaN if a resample lacks a quartile
            ours[f"Area under the gap: {name}, {proxy}"].append(dadpo.area_under_gap(means, steps))
    first, second = ({name: torch.stack(x).numpy() for name, x in samples.items()} for samples in (ours, base))
    return first, second


def summarize(base: Path, arms: dict[str, list[Path]]) -> dict:
    """{"arms": {arm: {metric: interval and each seed's value}}, "differences": {"B - A": {metric: interval}}}."""
    first = next(iter(arms.values()))
    runs = {"Base": [benchmark_samples(base) | held_out_samples(first[0])[1]] * len(first)}
    runs |= {arm: [benchmark_samples(run) | held_out_samples(run)[0] for run in runs] for arm, runs in arms.items()}
    samples = {arm: {m: np.stack([run[m] for run in seeds]) for m in seeds[0]} for arm, seeds in runs.items()}

    def describe(values: np.ndarray) -> dict:  # (seeds, 1 + RESAMPLES)
        counted = {"seeds": values[:, 0].tolist(), "resamples": int(np.isfinite(values[0, 1:]).sum())}
        return compare.interval(values.mean(axis=0), 95) | counted

    return {
        "arms": {arm: {m: describe(values) for m, values in metrics.items()} for arm, metrics in samples.items()},
        "differences": {
            f"{b} - {a}": {m: describe(samples[b][m] - values) for m, values in samples[a].items()}
            for a, b in itertools.combinations(samples, 2)
        },
    }


def markdown(result: dict) -> str:
    """Three tables: the arms, each arm against the base model, and the last arm against its controls."""

    def table(columns: dict[str, dict], cell: Callable[[dict], str]) -> str:
        metrics = dict.fromkeys(metric for column in columns.values() for metric in column)
        rows = [[m, *(cell(column[m]) if m in column else "" for column in columns.values())] for m in metrics]
        return "".join(f"| {' | '.join(row)} |\n" for row in [["", *columns], ["---"] * (1 + len(columns)), *rows])

    def with_seeds(gap: dict) -> str:
        return f"{paired(gap)} ({', '.join(f'{value:+.1f}' for value in gap['seeds'])})"

    def mean(arm: dict) -> str:
        low, high = min(arm["seeds"]), max(arm["seeds"])
        return f"{arm['value']:.1f}" + f" ({low:.1f} to {high:.1f})" * (low < high)

    last, gaps = list(result["arms"])[-1], result["differences"]
    paired = "{value:+.1f} [{low:+.1f}, {high:+.1f}]".format_map
    base = {name: gap for name, gap in gaps.items() if name.endswith(" - Base")}
    controls = {name: gap for name, gap in gaps.items() if name.startswith(f"{last} - ") and name not in base}
    return "\n".join([table(result["arms"], mean), table(base, paired), table(controls, with_seeds)])
