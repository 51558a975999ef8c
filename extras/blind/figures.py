"""Figures 1-6. Each function gives None where the answers do not suffice for it."""

import math
import textwrap
from collections.abc import Iterable

import numpy as np
lazy from matplotlib import colormaps
lazy from matplotlib.axes import Axes
lazy from matplotlib.figure import Figure
lazy from matplotlib.typing import ColorType

from extras.blind import layout, sheet, stats
from extras.blind.examples import Change, caption
from extras.blind.layout import Table
from extras.blind.lineage import Alignment
from extras.blind.patterns import TRUE_ANSWERS
from extras.blind.questions import by_benchmark
from extras.blind.study import Study, measured, open_questions, scores, sides, similarities

STYLE: dict = {"text.parse_math": False, "font.size": 9}  # a "$" in a name is no formula
PEOPLE = "tab:red"
NEUTRAL = "0.45"
# Matplotlib's tab20 without its reds and greys: the dark shades, and then the light ones.
MODEL_SHADES = 0, 2, 4, 8, 10, 12, 16, 18, 1, 3, 5, 9, 11, 13, 17, 19


def panels(count: int, width: float, height: float) -> tuple[Figure, list[Axes]]:
    # Not through pyplot, which would look for a screen.
    figure = Figure(figsize=(count * width, height), layout="constrained")
    return figure, list(figure.subplots(1, count, squeeze=False)[0])


def colours(names: Iterable[str]) -> dict[str, ColorType]:
    """Red is the people's in every figure, and grey the true answers'."""
    colour: dict[str, ColorType] = {}
    models = 0
    for name in dict.fromkeys(names):
        if name.startswith("People (N="):
            colour[name] = PEOPLE
        elif name == TRUE_ANSWERS:
            colour[name] = NEUTRAL
        else:
            colour[name] = colormaps["tab20"](MODEL_SHADES[models % len(MODEL_SHADES)])
            models += 1
    return colour


def add_legend(figure: Figure, artists: dict) -> None:
    """Labels are given outright, since Matplotlib would hide one that starts with "_"."""
    figure.legend(
        list(artists.values()),
        list(artists),
        loc="outside lower center",
        ncols=min(len(artists), 3),
        frameon=False,
    )


def answer_bars(shares: list[Table]) -> Figure | None:
    """Figure 1."""
    if not shares:
        return None
    names = []
    for table in shares:
        names += [row["who"] for row in table.rows]
    colour = colours(names)

    figure, axes = panels(len(shares), 5.5, 4)
    artists = {}
    for ax, table in zip(axes, reversed(shares)):  # yes/no first, as in the paper
        bins = [title for title in table.rows[0] if title != "who"]
        width = 0.8 / len(table.rows)
        for number, row in enumerate(table.rows):
            x = np.arange(len(bins)) - 0.4 + (number + 0.5) * width
            heights = [row[title] for title in bins]
            artists[row["who"]] = ax.bar(x, heights, width, color=colour[row["who"]])
        ax.set(title=table.title, ylabel="% of answers", xticks=range(len(bins)), xticklabels=bins)
    add_legend(figure, artists)
    return figure


def regime_squares(regimes: Table) -> Figure | None:
    """Figure 2."""
    rows_of: dict[str, list[dict]] = {}
    for row in regimes.rows:
        rows_of.setdefault(row["benchmark"], []).append(row)
    if not rows_of:
        return None

    figure, axes = panels(len(rows_of), 4.6, 3.8)
    for ax, (benchmark, rows) in zip(axes, rows_of.items()):
        gains = np.zeros((2, 2))
        for row in rows:
            regime = stats.REGIMES[row["regime"]]
            x, y = int(regime.models_right), int(regime.people_right)
            gains[y, x] = row["gain"]
            text = f"{row['regime']}\n{layout.cell(row['gain'], 1)}\nn = {row['questions']}"
            ink = "white" if abs(row["gain"]) > 60 else "black"
            ax.text(x, y, text, ha="center", va="center", color=ink)
        image = ax.imshow(gains, cmap="RdBu", vmin=-100, vmax=100)
        ax.set(title=benchmark, xlabel="VLMs, blind", ylabel="People, blind")
        ax.set_xticks([0, 1], ["wrong", "right"])
        ax.set_yticks([0, 1], ["wrong", "right"])
    figure.colorbar(image, ax=axes, label="multimodal gain, points")
    return figure


def colour_and_marker(alignment: Alignment | None) -> tuple[str, str]:
    if alignment is None:
        return "tab:green", "o"
    colour = "tab:orange" if alignment.raters else "tab:blue"
    return colour, "s" if alignment.objective == "sft" else "D"


def agreement_scatter(sighted: Study, agreement: Table) -> Figure | None:
    """Figure 3, on VQAv2. A marker's area grows with the model's size."""
    rho = {}
    for row in agreement.rows:
        if row["benchmark"] == "vqav2" and not math.isnan(row["rho"].value):
            rho[row["kind"], row["who"]] = row["rho"]
    items = by_benchmark(sighted.items).get("vqav2", [])
    runs = [run for run in measured(sighted.runs, items, "sighted") if (run.kind, run.name) in rho]
    if not runs:
        return None

    figure, (ax,) = panels(1, 7.5, 5.5)
    artists: dict = {}
    baselines = {"people": PEOPLE, "LLMs": NEUTRAL}
    for (kind, name), estimate in rho.items():
        if kind in baselines:
            colour = baselines[kind]
            artists[f"{kind}, {name}"] = ax.axvline(estimate.value, color=colour, linestyle="--")
            if not math.isnan(estimate.low):
                ax.axvspan(estimate.low, estimate.high, color=colour, alpha=0.12, linewidth=0)

    largest = max(run.settings.get("parameters", 1) for run in runs)
    for number, run in enumerate(runs, start=1):
        x = rho[run.kind, run.name].value
        y = stats.percent(scores(run, "sighted", items))
        area = 40 + 120 * run.settings.get("parameters", largest) / largest
        colour, marker = colour_and_marker(run.alignment)
        point = ax.scatter(x, y, area, colour, marker=marker, alpha=0.75, zorder=3)
        artists[f"{number} {run.name}"] = point
        ax.annotate(str(number), (x, y), xytext=(9, 4), textcoords="offset points")

    ax.set_xlabel("Spearman's ρ with people's blind scores")
    ax.set_ylabel(f"Accuracy with the image on {len(items)} VQAv2 questions, %")
    key = "Green: not aligned. Orange: people's answers. Blue: true answers. ■ SFT, ◆ JS"
    ax.set_title(key, fontsize=9)
    ax.margins(0.1)
    add_legend(figure, artists)
    return figure


def answer_changes(changes: list[Change]) -> Figure | None:
    """Figure 4: people's answers to a few questions, and the model's before and after."""
    first_of: dict[str, Change] = {}
    for change in changes:
        first_of.setdefault(change.item.id, change)
    shown = list(first_of.values())[:4]
    if not shown:
        return None

    figure, axes = panels(len(shown), 4, 3.2)
    for ax, change in zip(axes, shown):
        commonest = list(change.people)[:5]
        answers = list(dict.fromkeys([*commonest, change.before, change.after]))
        bars = ax.barh(
            range(len(answers)), [change.people.get(answer, 0) for answer in answers], color=PEOPLE
        )
        models = {change.before: f"before: {change.base}", change.after: f"after: {change.aligned}"}
        ax.bar_label(bars, [models.get(answer, "") for answer in answers], padding=4)
        ax.set_yticks(range(len(answers)), [answer[:20] for answer in answers])
        ax.invert_yaxis()
        ax.set_title(textwrap.fill(caption(change.item), 40), fontsize=9)
        ax.set(xlabel="% of people, blind", xlim=(0, 100))
    return figure


def similarity_curves(study: Study) -> Figure | None:
    """Figure 5."""
    cosines = {}
    for name, subjects in sides(study, open_questions(study.items)).items():
        values = similarities(study, subjects, study.condition)
        given = values[~np.isnan(values)]
        if len(given):
            cosines[name] = given.clip(-1, 1)  # rounding can pass 1, and so the last bin
    if not cosines:
        return None

    figure, (cumulative, histogram) = panels(2, 5, 4)
    colour = colours(cosines)
    lowest = min(values.min() for values in cosines.values())
    bins = np.linspace(min(0, lowest), 1, 21).tolist()
    artists = {}
    for name, values in cosines.items():
        artists[name] = cumulative.ecdf(values, color=colour[name])
        share = np.full(len(values), 100 / len(values))
        histogram.hist(values, bins, weights=share, histtype="step", color=colour[name], lw=1.5)
    label = "similarity of a blind answer to the true one"
    cumulative.set(xlabel=label, ylabel="share of answers at or below")
    histogram.set(xlabel=label, ylabel="% of answers")
    add_legend(figure, artists)
    return figure


def rater_matrix(matrices: list[Table]) -> Figure | None:
    """Figure 6. A pair with no correlation is grey."""
    if not matrices:
        return None
    most_rows = max(len(table.rows) for table in matrices)
    side = min(3.5 + 0.16 * most_rows, 20)
    figure, axes = panels(len(matrices), side + 0.6, side)
    for ax, table in zip(axes, matrices):
        numbers = range(1, len(table.rows) + 1)
        names = []
        matrix = []
        for number, row in zip(numbers, table.rows):
            # The font lacks most other scripts. The number is the rater's place in the tables.
            names.append(f"#{number}" if sheet.is_foreign(row["who"]) else row["who"][:30])
            matrix.append([row[str(column)] for column in numbers])
        image = ax.imshow(matrix, cmap="PuOr", vmin=-1, vmax=1)
        ax.set(title=table.title, facecolor="0.6")
        ax.set_xticks(range(len(names)), names, rotation=90)
        ax.set_yticks(range(len(names)), names)

        border = sum(row["kind"] == "person" for row in table.rows) - 0.5
        ax.axhline(border, color=PEOPLE)
        ax.axvline(border, color=PEOPLE)
    figure.colorbar(image, ax=axes, label="Spearman's ρ (grey: none)", shrink=0.7)
    return figure
