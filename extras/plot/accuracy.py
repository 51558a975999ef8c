"""Figure 4 and Table 9: each scorer's accuracy by a column."""

import argparse
from collections import defaultdict

import torch
from matplotlib.figure import Figure
from torch import Tensor

import dadpo
from extras.ablate import GAPS, columns
from extras.accuracy import read_column
from extras.plot.canvas import BLUE, GREY, ORANGE
from extras.plot.held_out import is_number
from extras.plot.scored import ranges, read_rows
from extras.plot.text import shorten


def group(values: list, most: int) -> list[tuple[str, list[int]]]:
    """(name, rows) of at most `most` groups. Where there are more values, numbers form ranges and rare names pool."""
    members = defaultdict(list)
    for i, value in enumerate(values):
        members[str(value)].append(i)
    numeric = all(map(is_number, values))
    if len(members) <= most:
        return sorted(members.items(), key=lambda item: values[item[1][0]] if numeric else item[0])
    if numeric:
        numbers = torch.tensor(values, dtype=torch.float64)
        parts = [(numbers[rows].aminmax(), rows.tolist()) for rows in ranges(numbers, most)]
        return [(f"{low:g} to {high:g}" if low < high else f"{low:g}", rows) for (low, high), rows in parts]
    largest = sorted(members.items(), key=lambda item: -len(item[1]))
    rest = [i for _, rows in largest[most - 1 :] for i in rows]
    return [*largest[: most - 1], (f"{len(largest) - most + 1:,} other values", rest)]


def wilson(share: Tensor, count: Tensor, z: float = 1.96) -> tuple[Tensor, Tensor]:
    """The ends of a 95% interval. Unlike share +- 2 errors, it has a width where a small group is all right."""
    middle, half = share + z**2 / (2 * count), z * (share * (1 - share) / count + z**2 / (4 * count**2)).sqrt()
    return (middle - half) / (1 + z**2 / count), (middle + half) / (1 + z**2 / count)


def draw(args: argparse.Namespace) -> Figure:
    records = read_rows(args.data)
    groups = [*group(read_column(records, args.by), args.groups), ("overall", list(range(len(records))))]
    gaps = columns(records, *GAPS.values())  # (2, N)
    shares = torch.stack([dadpo.scorer_accuracy(gaps[:, rows]) for _, rows in groups])  # (groups, 2)
    counts = torch.tensor([len(rows) for _, rows in groups], dtype=torch.float64)
    names = [shorten(name, 40) or "(empty)" for name, _ in groups]
    print(f"{shorten(args.by, 40):40}   pairs    CLIP     VLM")
    for name, count, both in zip(names, counts, shares):
        print("{:40}{:8.0f}{:8.4f}{:8.4f}".format(name, count, *both))

    figure = Figure(figsize=(9, 1.5 + 0.45 * len(groups)))
    axes, places = figure.subplots(), torch.arange(len(groups)).double()
    places[-1] += 0.4  # "overall" stands apart
    for share, name, colour, shift in zip(shares.T, ["CLIP", "VLM"], [BLUE, ORANGE], [-0.19, 0.19]):
        y, (low, high) = (places + shift).numpy(), wilson(share, counts)
        axes.barh(y, share.numpy(), height=0.36, color=colour, label=name)
        axes.hlines(y, low.numpy(), high.numpy(), color="black", linewidth=0.8)
        for place, value, end in zip(y, share, high.tolist()):
            axes.text(end + 0.01, place, f"{value:.2f}", va="center", fontsize=8)
    axes.axvline(0.5, color=GREY, linestyle=":", linewidth=1)
    axes.set_yticks(places.numpy(), [f"{name}  ({count:,.0f})" for name, count in zip(names, counts)])
    axes.set(xlim=(0, 1.08), ylim=(places[-1].item() + 0.6, -0.6))
    axes.set_xlabel("share of pairs with a gap above 0, and its 95% interval")
    axes.grid(axis="y", visible=False)
    figure.suptitle(f"Each scorer's accuracy by {shorten(args.by, 40)} (pairs)")
    figure.legend(loc="outside lower center", ncols=2)
    return figure
