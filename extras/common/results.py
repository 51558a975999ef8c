"""A table of results: a row for each variant, with its changes and their paired intervals.

Shapes: S seeds, R resamples. Samples are as `evaluations.bootstrap` gives them.
"""

import textwrap
from typing import NamedTuple

import numpy as np

from extras.common.evaluations import interval
from vlmkit import tables

FORMATS = ("text", "markdown", "latex")
NOT_EVALUATED = "-"
NO_FIGURE = "n/a"


class Column(NamedTuple):
    group: str  # such as a benchmark
    name: str
    better: int = 0  # +1 if higher is better, -1 if lower is
    decimals: int = 1

    @property
    def heading(self) -> str:
        arrows = {1: " ↑", 0: "", -1: " ↓"}
        return self.name + arrows[self.better]

    @property
    def title(self) -> str:
        return f"{self.group} {self.name}".strip()


Scores = dict[Column, np.ndarray | None]  # None: it was evaluated, but gave no figure


class Row(NamedTuple):
    label: str
    seeds: int
    scores: Scores  # (S, 1 + R) each
    bases: list[Row]  # what its changes are taken from


def make_row(label: str, seeds: list[Scores], bases: list[Row]) -> Row:
    """From each seed's samples (1 + R,).

    If one seed has no figure, the row has none: a mean of the others would hide the failure.
    """
    scores: Scores = {}
    for column in seeds[0]:
        samples = [seed.get(column) for seed in seeds]
        figures = [each for each in samples if each is not None]
        scores[column] = np.stack(figures) if len(figures) == len(seeds) else None
    return Row(label, len(seeds), scores, bases)


def mean(row: Row, column: Column) -> np.ndarray | None:
    """(1 + R,) over the seeds."""
    samples = row.scores.get(column)
    return None if samples is None else samples.mean(axis=0)


def change(row: Row, base: Row, column: Column) -> np.ndarray | None:
    """(1 + R,)"""
    ours, theirs = mean(row, column), mean(base, column)
    return None if ours is None or theirs is None else ours - theirs


# ---- The cells ----


def score_lines(row: Row, columns: list[Column]) -> list[list[str]]:
    means = [row.label]
    spreads = [f"  sd of {row.seeds} seeds"]
    for column in columns:
        samples = row.scores.get(column)
        if samples is None:
            means.append(NO_FIGURE if column in row.scores else NOT_EVALUATED)
            spreads.append("")
            continue
        by_seed = samples[:, 0]  # (S,)
        # The space in the format keeps the digits above those of a signed change.
        means.append(f"{by_seed.mean(): .{column.decimals}f}")
        if row.seeds > 1:
            spreads.append(f"{by_seed.std(ddof=1): .{column.decimals}f}")
    return [means, spreads] if row.seeds > 1 else [means]


def change_lines(
    row: Row, base: Row, label: str, columns: list[Column], level: float
) -> list[list[str]]:
    lines = [[f"  {label}"], [f"  {level:g}% low"], [f"  {level:g}% high"]]
    for column in columns:
        samples = change(row, base, column)
        cells = ["", "", ""]
        if samples is not None:
            found = interval(samples, level)
            cells = [f"{value:+z.{column.decimals}f}" for value in found]
            if found.excludes_zero:
                cells[0] += "*"
        for line, cell in zip(lines, cells):
            line.append(cell)
    return lines


def blocks(rows: list[Row], columns: list[Column], level: float) -> list[list[list[str]]]:
    """The lines of each row."""
    found = []
    head = None  # the last row that has no base itself
    for row in rows:
        if not row.bases:
            head = row
        lines = score_lines(row, columns)
        for base in row.bases:
            is_plain = base is head and len(row.bases) == 1
            label = "change" if is_plain else f"change from {base.label.removeprefix('+ ')}"
            lines += change_lines(row, base, label, columns, level)
        found.append(lines)
    return found


def two_line_header(columns: list[Column]) -> list[list[str]]:
    """A group is named above its first column."""
    groups = [""]
    previous = None
    for column in columns:
        groups.append("" if column.group == previous else column.group)
        previous = column.group
    return [groups, ["", *(column.heading for column in columns)]]


def legend(level: float, resamples: int) -> list[str]:
    return [
        f"Changes have paired {level:g}% intervals, from {resamples} resamples of the images.",
        "A star marks an interval that excludes 0. No interval covers the luck of the seeds.",
    ]


def table(
    rows: list[Row], columns: list[Column], level: float, notes: list[str], format_name: str
) -> str:
    """In one of FORMATS, with the notes below it."""
    header = two_line_header(columns)
    lines: list[list[str]] = []
    first_lines = []
    for block in blocks(rows, columns, level):
        first_lines.append(len(header) + len(lines))
        lines += block

    if format_name == "latex":
        comments = textwrap.indent("\n".join(notes), "% ")
        return f"{tables.latex(header + lines, first_lines)}\n{comments}".rstrip()
    if format_name == "markdown":
        one_line = ["", *(f"{column.group} {column.heading}".strip() for column in columns)]
        paragraph = " ".join(map(tables.markdown_text, notes))
        return f"{tables.markdown([one_line, *lines])}\n\n{paragraph}".rstrip()
    return "\n".join([tables.text(header + lines), "", *notes]).rstrip()


# ---- The same as JSON ----


def describe(by_seed: np.ndarray, level: float) -> dict:
    """Samples (S, 1 + R) -> their mean's interval, and each seed's own value."""
    samples = by_seed.mean(axis=0)
    usable = int(np.isfinite(samples[1:]).sum())
    return interval(samples, level)._asdict() | {
        "seeds": by_seed[:, 0].tolist(),
        "resamples": usable,
    }


def describe_scores(row: Row, level: float) -> dict[str, dict | None]:
    described = {}
    for column, samples in row.scores.items():
        described[column.title] = None if samples is None else describe(samples, level)
    return described


def describe_changes(row: Row, base: Row, level: float) -> dict[str, dict]:
    """Each seed is set against the base's mean."""
    described = {}
    for column, samples in row.scores.items():
        theirs = mean(base, column)
        if samples is not None and theirs is not None:
            described[column.title] = describe(samples - theirs, level)
    return described
