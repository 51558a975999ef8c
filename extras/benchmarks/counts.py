"""Counts that several benchmarks keep, and the metrics that come of them. A key is "KIND: NAME"."""

from collections import Counter

from eval import percent


def names(total: Counter, kind: str) -> list[str]:
    return sorted(key.removeprefix(f"{kind}: ") for key in total if key.startswith(f"{kind}: "))


def graded(right: float, **groups: str) -> dict[str, float]:
    """One answer, `right` between 0 and 1, counted overall and in one group of each kind."""
    counts = {"right": right}
    for kind, name in groups.items():
        counts |= {f"{kind}: {name}": 1, f"right {kind}: {name}": right}
    return counts


def accuracies(total: Counter, *kinds: str) -> dict:
    """In percent, from summed `graded` counts: over all questions, and for each group."""
    metrics: dict = {"accuracy": percent(total["right"], total["questions"])}
    for kind in kinds:
        if groups := names(total, kind):
            metrics[kind] = {name: percent(total[f"right {kind}: {name}"], total[f"{kind}: {name}"]) for name in groups}
    return metrics


def yes_no(parsed: str | None) -> dict[str, float]:
    """An answer to a yes/no question, as the benchmark's own rule reduced it."""
    return {"yes/no questions": 1, "yes": parsed == "yes", "unparsed": parsed not in ("yes", "no")}


def yes_no_metrics(total: Counter) -> dict:
    return {"yes_ratio": percent(total["yes"], total["yes/no questions"]), "unparsed": total["unparsed"]}
