"""Figure 2: held-out reward by quartile, and the area under the gap. Shapes: S seeds, P points in time."""

import argparse
import itertools
from typing import Any

import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from torch import Tensor

import dadpo
from extras.plot.arms import Run, read_arms
from extras.plot.canvas import COLOURS
from extras.plot.held_out import PROXIES, REWARDS
from extras.plot.text import wrap

QUARTILES = {"hardest quarter": "#2d1160", "second": "#8c2981", "third": "#de4968", "easiest quarter": "#f9a242"}
MEANINGS = {"margin": "reward margin", "chosen": "chosen reward"}


def curves(arm: list[Run], proxy: str, reward: str) -> tuple[Tensor, Tensor, Tensor]:
    """Steps (P,), rewards by quartile (S, P, 4) and the area so far (S, P), in log-ratio units."""
    steps = torch.tensor([0] + [entry["step"] for entry in arm[0].entries])
    start = [[0.0] * 4]  # before the first step the policy is the reference
    seeds = [start + [[x / e["beta"] for x in e[proxy][REWARDS[reward]]] for e in run.entries] for run in arm]
    means = torch.tensor(seeds, dtype=torch.float64)
    areas = [dadpo.area_under_gap(means[:, :p], steps[:p]) for p in range(1, len(steps) + 1)]
    return steps, means, torch.stack(areas, dim=1)


def band(axes: Axes, steps: Tensor, values: Tensor, **look: Any) -> None:
    """values (S, P) as their mean, within one sample standard deviation."""
    mean = values.mean(dim=0).numpy()
    axes.plot(steps.numpy(), mean, marker="o" if len(steps) <= 12 else None, markersize=3, **look)
    if len(values) > 1:
        std = values.std(dim=0).numpy()
        axes.fill_between(steps.numpy(), mean - std, mean + std, color=look["color"], alpha=0.17, linewidth=0)


def report(arms: list[tuple[str, list[Run]]], reward: str) -> None:
    print(f"{MEANINGS[reward]} / beta on {len(arms[0][1][0].entries[0]['pairs']['image'])} held-out pairs")
    for label, arm in arms:
        seeds = ", ".join(str(run.settings["seed"]) for run in arm)
        print(f"{label}: seed(s) {seeds}, at step {arm[0].entries[-1]['step']}")
        print("  proxy    hardest    second     third   easiest   area under the gap")
        for proxy, name in PROXIES.items():
            _, means, areas = curves(arm, proxy, reward)
            last = "".join(f"{x:10.4g}" for x in means[:, -1].mean(dim=0))
            spread = f" +- {areas[:, -1].std():.3g}" if len(arm) > 1 else ""
            print(f"  {name:6}{last}   {areas[:, -1].mean():.5g}{spread}")


def draw_quartiles(axes: Axes, steps: Tensor, means: Tensor) -> None:
    for quartile, (name, colour) in enumerate(QUARTILES.items()):
        band(axes, steps, means[..., quartile], color=colour, label=name)
    axes.tick_params(axis="x", labelsize=9)
    axes.xaxis.set_major_locator(MaxNLocator(3, integer=True, steps=[1, 2, 5, 10]))


def draw(args: argparse.Namespace) -> Figure:
    arms = read_arms(args.runs)
    report(arms, args.reward)
    count = len(arms)
    titles = ["\n".join(wrap(part, max(15, 36 // count), 3) for part in label.split(", ")) for label, _ in arms]
    figure = Figure(figsize=(max(12, 1 + 4 * count), 7.5 + 0.3 * max(title.count("\n") for title in titles)))
    # Twelve bands in one panel cannot be read, so a proxy's arms stand side by side, on one scale.
    grid = figure.add_gridspec(3, 3 * count, height_ratios=[0.07, 1, 1])
    tops: list[Axes] = []
    bottoms: list[Axes] = []
    for column, (proxy, name) in enumerate(PROXIES.items()):
        span = slice(column * count, (column + 1) * count)
        heading = figure.add_subplot(grid[0, span], xticks=[], yticks=[], facecolor="#eeeeee")
        heading.spines[:].set_visible(False)
        heading.text(0.5, 0.45, f"Difficulty by the {name} score", ha="center", va="center", fontweight="bold")
        bottom = figure.add_subplot(grid[2, span], sharey=bottoms[0] if bottoms else None, label=f"area {proxy}")
        bottom.set_xlabel("step")
        bottom.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
        bottoms.append(bottom)
        looks = itertools.cycle(itertools.product(["-", "--", ":"], COLOURS))
        for i, ((label, arm), (dashes, colour)) in enumerate(zip(arms, looks)):
            steps, means, areas = curves(arm, proxy, args.reward)
            first = tops[0] if tops else None
            top = figure.add_subplot(grid[1, span.start + i], sharex=first, sharey=first, label=f"{proxy} {label}")
            top.set_title(titles[i], color=colour, fontsize=10)
            top.tick_params(labelleft=i == 0, left=i == 0)
            tops.append(top)
            draw_quartiles(top, steps, means)
            seeds = f"{len(arm)} seeds" if len(arm) > 1 else "1 seed"
            band(bottom, steps, areas, color=colour, linestyle=dashes, label=f"{wrap(label, 60, 3)} ({seeds})")
    tops[0].set_ylabel(f"held-out {MEANINGS[args.reward]} / beta\n(log-ratio, nats)")
    bottoms[0].set_ylabel("area under the gap, easiest − hardest\n(nats × steps)")
    figure.legend(handles=tops[0].lines, loc="outside upper center", ncols=4)
    note = "bands: one standard deviation over seeds" if any(len(arm) > 1 for _, arm in arms) else None
    columns = 3 if max(len(label) for label, _ in arms) < 36 else 2
    figure.legend(handles=bottoms[0].lines, loc="outside lower center", ncols=columns, title=note)
    return figure
