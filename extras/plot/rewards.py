"""Figure 2: held-out reward by quartile, and the area under the gap.

Shapes: S seeds, P points in time.
"""

from pathlib import Path
from typing import NamedTuple

import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor

import dadpo
from extras.common import variants
from extras.common.variants import Variant
from extras.plot import canvas
from extras.plot.held_out import PROXIES, REWARDS, check_same_pairs, has_quartiles, read_held_out
from extras.plot.text import wrap
from vlmkit import tables
from vlmkit.errors import InputError

QUARTILES = {
    "hardest quarter": "#2d1160",
    "second": "#8c2981",
    "third": "#de4968",
    "easiest quarter": "#f9a242",
}
MEANINGS = {"margin": "reward margin", "chosen": "chosen reward"}

Entries = dict[Path, list[dict]]  # each run's held-out files


class Curves(NamedTuple):
    """Of one variant under one proxy of difficulty, in log-ratio units."""

    steps: Tensor  # (P,)
    means: Tensor  # (S, P, 4) by quartile
    areas: Tensor  # (S, P) so far


def steps_of(entries: list[dict]) -> list[int]:
    return [entry["step"] for entry in entries]


def read_variants(folders: list[Path]) -> tuple[list[Variant], Entries]:
    """Refuses runs that do not compare."""
    entries, first_entries = {}, {}
    for folder in folders:
        entries[folder] = read_held_out(folder)
        first_entries[folder] = entries[folder][0]
        if not has_quartiles(first_entries[folder]):
            cause = "they need four held-out pairs with gaps; `curves` draws the rest"
            raise InputError(f"{folder} has no quartiles of difficulty: {cause}")
    check_same_pairs(first_entries)

    found = variants.group([variants.read_run(folder) for folder in folders])
    for variant in found:
        variants.check_seeds(variant)
        first = variant.runs[0].folder
        for run in variant.runs:
            in_only_one = set(steps_of(entries[first])) ^ set(steps_of(entries[run.folder]))
            if in_only_one:
                step = min(in_only_one)
                cause = f"are seeds of one variant, but only one has held-out-{step}.json"
                advice = "let both finish, with the same --eval-every"
                raise InputError(f"{first} and {run.folder} {cause}; {advice}")
    return found, entries


def curves(variant: Variant, entries: Entries, proxy: str, reward: str) -> Curves:
    steps = torch.tensor([0, *steps_of(entries[variant.runs[0].folder])])

    # Before the first step the policy is the reference, so the first point stays at 0.
    means = torch.zeros(len(variant.runs), len(steps), 4, dtype=torch.float64)
    for seed, run in enumerate(variant.runs):
        for point, entry in enumerate(entries[run.folder], start=1):
            means[seed, point] = means.new_tensor(entry[proxy][REWARDS[reward]]) / entry["beta"]

    areas = []
    for end in range(1, len(steps) + 1):
        areas.append(dadpo.area_under_gap(means[:, :end], steps[:end]))  # (S,) up to that point
    return Curves(steps, means, torch.stack(areas, dim=1))


def print_last_values(variant: Variant, entries: Entries, reward: str) -> None:
    rows = [["proxy", "hardest", "second", "third", "easiest", "area under the gap"]]
    for proxy, name in PROXIES.items():
        steps, means, areas = curves(variant, entries, proxy, reward)
        area = f"{areas[:, -1].mean():.5g}"
        if len(variant.runs) > 1:
            area += f" +- {areas[:, -1].std():.5g}"
        last_means = means[:, -1].mean(dim=0)  # (4,) over the seeds
        cells = [f"{mean:.4g}" for mean in last_means]
        rows.append([name, *cells, area])
    seeds = ", ".join(str(run.seed) for run in variant.runs)
    print(f"\n{variant.label}: seed(s) {seeds}, at step {steps[-1]}\n{tables.text(rows)}")


def draw_band(
    axes: Axes, steps: Tensor, values: Tensor, label: str, colour: str, dashes: str = "-"
) -> None:
    """`values` (S, P) as their mean, within one sample standard deviation."""
    x, mean = steps.numpy(), values.mean(dim=0).numpy()
    marker = "o" if len(steps) <= 12 else None
    axes.plot(x, mean, marker=marker, markersize=3, color=colour, linestyle=dashes, label=label)
    if len(values) > 1:
        std = values.std(dim=0).numpy()
        axes.fill_between(x, mean - std, mean + std, color=colour, alpha=0.17, linewidth=0)


def draw_quartiles(axes: Axes, steps: Tensor, means: Tensor) -> None:
    for quartile, (name, colour) in enumerate(QUARTILES.items()):
        draw_band(axes, steps, means[..., quartile], name, colour)
    axes.tick_params(axis="x", labelsize=9)
    canvas.whole_steps(axes, 3)


def panel_title(label: str, panels: int) -> str:
    return "\n".join(wrap(part, max(15, 36 // panels), 3) for part in label.split(", "))


def draw(folders: list[Path], reward: str) -> Figure:
    found, entries = read_variants(folders)
    pair_count = len(entries[folders[0]][0]["pairs"]["image"])
    print(f"{MEANINGS[reward]} / beta on {pair_count} held-out pairs")
    for variant in found:
        print_last_values(variant, entries, reward)

    # Twelve bands in one panel cannot be read, so a proxy's variants stand side by side.
    count = len(found)
    titles = [panel_title(variant.label, count) for variant in found]
    title_lines = max(title.count("\n") for title in titles)
    figure = Figure(figsize=(max(12, 1 + 4 * count), 7.5 + 0.3 * title_lines))
    grid = figure.add_gridspec(3, 3 * count, height_ratios=[0.07, 1, 1])
    tops: list[Axes] = []
    bottoms: list[Axes] = []
    for column, (proxy, name) in enumerate(PROXIES.items()):
        span = slice(column * count, (column + 1) * count)
        heading = figure.add_subplot(grid[0, span], xticks=[], yticks=[], facecolor="#eeeeee")
        heading.spines[:].set_visible(False)
        words = f"Difficulty by the {name} score"
        heading.text(0.5, 0.45, words, ha="center", va="center", fontweight="bold")

        bottom = figure.add_subplot(grid[2, span], xlabel="step", label=f"area {proxy}")
        canvas.whole_steps(bottom, 6)
        bottoms.append(bottom)
        for number, variant in enumerate(found):
            steps, means, areas = curves(variant, entries, proxy, reward)
            colour, dashes = canvas.look(number)
            label = canvas.seeds_label(wrap(variant.label, 60, 3), len(variant.runs))
            draw_band(bottom, steps, areas, label, colour, dashes)

            top = figure.add_subplot(grid[1, span.start + number], label=f"{proxy} {variant.label}")
            top.set_title(titles[number], color=colour, fontsize=10)
            top.tick_params(labelleft=number == 0, left=number == 0)
            draw_quartiles(top, steps, means)
            tops.append(top)

    for top in tops[1:]:
        top.sharex(tops[0])
        top.sharey(tops[0])
    for bottom in bottoms[1:]:
        bottom.sharey(bottoms[0])
    tops[0].autoscale()
    bottoms[0].autoscale()
    tops[0].set_ylabel(f"held-out {MEANINGS[reward]} / beta\n(log-ratio, nats)")
    bottoms[0].set_ylabel("area under the gap, easiest − hardest\n(nats × steps)")

    figure.legend(handles=tops[0].lines, loc="outside upper center", ncols=4)
    note = "bands: one standard deviation over seeds" if len(folders) > count else None
    columns = 3 if max(len(variant.label) for variant in found) < 36 else 2
    figure.legend(handles=bottoms[0].lines, loc="outside lower center", ncols=columns, title=note)
    return figure
