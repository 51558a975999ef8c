"""Figures 1-3, 5 and 6. Each function gives None where the answers do not suffice for its figure."""

import math
from typing import Any

import numpy as np

from extras.blind import sheet, stats, tables
from extras.blind.questions import by_benchmark
from extras.blind.study import Study, having, open_questions, scores, similarities
from extras.blind.tables import Table

STYLE: Any = {"text.parse_math": False, "font.size": 9}  # a "$" in a name is no formula
PEOPLE, NEUTRAL = "tab:red", "0.45"


def panels(count: int, width: float, height: float) -> tuple[Any, Any]:
    from matplotlib.figure import Figure  # not pyplot, which would look for a screen

    figure = Figure(figsize=(count * width, height), layout="constrained")
    return figure, figure.subplots(1, count, squeeze=False)[0]


def colours(names: list[str]) -> dict[str, Any]:
    """Red is the people's in every figure, and grey the true answers'."""
    from matplotlib import colormaps

    shades = [colormaps["tab20"](i + light) for light in (0, 1) for i in (0, 2, 4, 8, 10, 12, 16, 18)]
    fixed = {name: PEOPLE for name in names if name.startswith("People (N=")} | {"True answers": NEUTRAL}
    return {name: shades[i % len(shades)] for i, name in enumerate(n for n in names if n not in fixed)} | fixed


def legend(figure: Any, entries: dict[str, Any]) -> None:
    figure.legend(
        entries.values(), entries.keys(), loc="outside lower center", ncols=min(len(entries), 3), frameon=False
    )


def answer_bars(shares: list[Table]) -> Any:
    """Figure 1."""
    if not shares:
        return None
    (figure, axes), entries = panels(len(shares), 5.5, 4), {}
    colour = colours(list(dict.fromkeys(row["who"] for table in shares for row in table.rows)))
    for ax, table in zip(axes, reversed(shares)):
        bins, width = list(table.rows[0])[1:], 0.8 / len(table.rows)
        for i, row in enumerate(table.rows):
            x = np.arange(len(bins)) - 0.4 + (i + 0.5) * width
            entries[row["who"]] = ax.bar(x, [row[name] for name in bins], width, color=colour[row["who"]])
        ax.set(title=table.title, ylabel="% of answers", xticks=range(len(bins)), xticklabels=bins)
    legend(figure, entries)
    return figure


def regime_squares(regimes: Table) -> Any:
    """Figure 2."""
    if not (benchmarks := list(dict.fromkeys(row["benchmark"] for row in regimes.rows))):
        return None
    figure, axes = panels(len(benchmarks), 4.6, 3.8)
    for ax, benchmark in zip(axes, benchmarks):
        gains = np.full((2, 2), math.nan)
        for row in (row for row in regimes.rows if row["benchmark"] == benchmark):
            human, model = stats.REGIMES[row["regime"]]
            gains[human, model] = row["gain"]
            text = f"{row['regime']}\n{tables.cell(row['gain'], 1)}\nn = {row['questions']}"
            ax.text(model, human, text, ha="center", va="center", color="white" if abs(row["gain"]) > 60 else "black")
        image = ax.imshow(gains, cmap="RdBu", vmin=-100, vmax=100)
        ax.set(title=benchmark, xlabel="VLMs, blind", ylabel="People, blind", xticks=[0, 1], yticks=[0, 1])
        ax.set(xticklabels=["wrong", "right"], yticklabels=["wrong", "right"])
    figure.colorbar(image, ax=axes, label="multimodal gain, points")
    return figure


def agreement_scatter(study: Study, agreement: Table) -> Any:
    """Figure 3, on VQAv2. A marker's area grows with the model's size."""
    items = by_benchmark(study.items).get("vqav2", [])
    rho = {(row["kind"], row["who"]): row["rho"] for row in agreement.rows if row["benchmark"] == "vqav2"}
    rho = {key: estimate for key, estimate in rho.items() if not math.isnan(estimate.value)}
    if not (runs := [run for run in having(study.runs, items, "sighted") if (run.kind, run.name) in rho]):
        return None
    (figure, (ax,)), entries = panels(1, 7.5, 5.5), {}
    for (kind, name), estimate in rho.items():
        if colour := {"people": PEOPLE, "LLMs": NEUTRAL}.get(kind):
            entries[f"{kind}, {name}"] = ax.axvline(estimate.value, color=colour, linestyle="--")
            if not math.isnan(estimate.low):
                ax.axvspan(estimate.low, estimate.high, color=colour, alpha=0.12, linewidth=0)
    largest = max(run.settings.get("parameters", 1) for run in runs)
    for number, run in enumerate(runs, start=1):
        trained = run.settings.get("alignment")
        colour = "tab:green" if not trained else "tab:orange" if trained["raters"] else "tab:blue"
        marker = {"sft": "s", "js": "D"}[trained["objective"]] if trained else "o"
        point = rho[run.kind, run.name].value, tables.percent(scores(run, "sighted", items))
        area = 40 + 120 * run.settings.get("parameters", largest) / largest
        entries[f"{number} {run.name}"] = ax.scatter(*point, area, colour, marker=marker, alpha=0.75, zorder=3)
        ax.annotate(str(number), point, xytext=(9, 4), textcoords="offset points")
    ax.set(xlabel="Spearman's ρ with people's blind scores", ylabel="VQAv2 accuracy with the image, %")
    ax.set_title("Green: not aligned. Orange: people's answers. Blue: true answers. ■ SFT, ◆ JS", fontsize=9)
    ax.margins(0.1)
    legend(figure, entries)
    return figure


def similarity_curves(study: Study) -> Any:
    """Figure 5."""
    if not (sides := tables.sides(study, open_questions(study.items))):
        return None
    (figure, (left, right)), entries, colour = panels(2, 5, 4), {}, colours([name for name, _ in sides])
    values = {name: np.concatenate([similarities(study, s, study.condition) for s in who]) for name, who in sides}
    values = {name: x[~np.isnan(x)].clip(-1, 1) for name, x in values.items()}  # rounding can pass 1, and the last bin
    bins = np.linspace(min(0, *(x.min() for x in values.values())), 1, 21)
    for name, x in values.items():
        entries[name] = left.ecdf(x, color=colour[name])
        right.hist(x, bins, weights=np.full(len(x), 100 / len(x)), histtype="step", color=colour[name], linewidth=1.5)
    left.set(xlabel="similarity of a blind answer to the true one", ylabel="share of answers at or below")
    right.set(xlabel="similarity of a blind answer to the true one", ylabel="% of answers")
    legend(figure, entries)
    return figure


def rater_matrix(matrices: list[Table]) -> Any:
    """Figure 6. A pair with no correlation is grey."""
    if not matrices:
        return None
    side = min(3.5 + 0.16 * max(len(table.rows) for table in matrices), 20)
    figure, axes = panels(len(matrices), side + 0.6, side)
    for ax, table in zip(axes, matrices):
        # The font lacks most other scripts; the number is the rater's place in the tables.
        names = [f"#{i}" if sheet.is_foreign(row["who"]) else row["who"][:30] for i, row in enumerate(table.rows, 1)]
        image = ax.imshow([list(row.values())[2:] for row in table.rows], cmap="PuOr", vmin=-1, vmax=1)
        ax.set(title=table.title, facecolor="0.6")
        ax.set_xticks(range(len(names)), names, rotation=90)
        ax.set_yticks(range(len(names)), names)
        for line in ax.axhline, ax.axvline:
            line(sum(row["kind"] == "person" for row in table.rows) - 0.5, color=PEOPLE)
    figure.colorbar(image, ax=axes, label="Spearman's ρ (grey: none)", shrink=0.7)
    return figure
