"""Read a scored file, and the statistics that several pictures take from it. No image is needed."""

from pathlib import Path

import torch
from torch import Tensor

import dadpo
import score
from extras.ablate import GAPS, Records, columns, rank_normalize
from extras.plot.held_out import is_number
from score import InputError


def read_rows(data: Path) -> Records:
    if not (records := list(score.read_records(data))):
        raise InputError(f"{data}: no pairs")
    return records


def read_beta_hat(records: Records) -> tuple[Tensor, str]:
    """beta_hat (N,) as train.py would set it for these rows, and where it comes from."""
    if any("beta_hat" in row for _, row in records):
        bad = [where for where, row in records if not (is_number(row.get("beta_hat")) and row["beta_hat"] >= 0)]
        rule = "'beta_hat' must be a number of at least 0 on every row, or be on none"
        score.refuse_rows([f"{where}: {rule}" for where in bad])
        return torch.tensor([row["beta_hat"] for _, row in records], dtype=torch.float64), "the file's own"
    try:
        return dadpo.difficulty_weights(columns(records, *GAPS.values())), "Eq. 11"
    except ValueError as error:
        raise InputError(f"{records[0][0]} and on: {error}") from error


def correlation(x: Tensor, y: Tensor) -> str:
    if x.min() == x.max() or y.min() == y.max():
        return "no correlation: one side is constant"
    both = torch.stack([x, y])
    return f"Pearson {torch.corrcoef(both)[0, 1]:.3f}, Spearman {torch.corrcoef(rank_normalize(both))[0, 1]:.3f}"


def ranges(values: Tensor, count: int) -> list[Tensor]:
    """Indices of at most `count` ranges of about equal size, lowest first. Equal values stay together."""
    bucket = (rank_normalize(values[None])[0] * count).long().clamp_max(count - 1)
    return [(bucket == b).nonzero()[:, 0] for b in bucket.unique()]
