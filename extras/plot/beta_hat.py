"""beta_hat's distribution, and how far it follows length: Eqs. 7-8 sum log-probs, which favours short responses."""

import argparse

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import Tensor

import score
from extras.ablate import Records, columns
from extras.plot.canvas import BLUE, RED, cloud
from extras.plot.scored import correlation, ranges, read_beta_hat, read_rows


def length_difference(records: Records) -> tuple[Tensor, str]:
    """Chosen minus rejected (N,), and its unit. A pair file with weights of its own has no token counts."""
    if any("chosen_tokens" in row for _, row in records):
        chosen, rejected = columns(records, "chosen_tokens", "rejected_tokens")
        return chosen - rejected, "tokens"
    bad = [(where, key) for where, row in records for key in ("chosen", "rejected") if type(row.get(key)) is not str]
    score.refuse_rows([f"{where}: no '{key}_tokens' and no text in '{key}'" for where, key in bad])
    return torch.tensor([len(row["chosen"]) - len(row["rejected"]) for _, row in records]).double(), "characters"


def draw(args: argparse.Namespace) -> Figure:
    records = read_rows(args.data)
    (beta_hat, source), (longer, unit) = read_beta_hat(records), length_difference(records)
    spread, relation = np.percentile(beta_hat.numpy(), [0, 25, 50, 75, 100]), correlation(longer, beta_hat)
    trend = np.array([[longer[rows].mean(), beta_hat[rows].mean()] for rows in ranges(longer, 10)])
    print(f"{len(records)} pairs; beta_hat: {source}")
    print("mean {:.3f}  min {:.3f}  quartiles {:.3f} {:.3f} {:.3f}  max {:.3f}".format(beta_hat.mean(), *spread))
    print(f"against chosen minus rejected {unit}: {relation}")

    figure = Figure(figsize=(11, 4.4))
    counts, lengths = figure.subplots(1, 2)
    span = min(1, spread[0]), max(2, spread[-1])  # a file's own weights may leave [1, 2]
    counts.hist(beta_hat.numpy(), bins=50 if len(records) > 2000 else 20, range=span, color=BLUE, edgecolor="white")
    counts.axvline(beta_hat.mean().item(), color=RED)
    counts.set(xlabel="beta_hat, from hard to easy", ylabel="pairs")
    counts.set_title(f"beta_hat of {len(records):,} pairs ({source})\nthe line is the mean, {beta_hat.mean():.3f}")
    counts.locator_params(axis="y", integer=True)
    cloud(lengths, longer, beta_hat)
    lengths.plot(*trend.T, color=RED, marker="o", markersize=4)
    lengths.set(xlabel=f"chosen − rejected length ({unit})", ylabel="beta_hat")
    lengths.locator_params(axis="x", integer=True, min_n_ticks=1)
    lengths.set_title(f"Against length; the line joins the deciles' means\n{relation}")
    return figure
