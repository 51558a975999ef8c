"""The study's statistics, on arrays of scores. Shapes: R raters (or models), Q questions.

In a score array NaN is a question that was not answered. In a result it is a figure that does not exist, and it
spreads to every figure made from it: nothing here skips one.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

LEVEL = 0.95
REGIMES = {"shared wrong": (0, 0), "human only": (1, 0), "shared correct": (1, 1), "model only": (0, 1)}


class Estimate(NamedTuple):
    value: float
    low: float = math.nan
    high: float = math.nan


def consensus(scores: np.ndarray) -> np.ndarray:
    """(R, Q) -> (Q,) the mean over those who answered. Rounded, or the order of a sum would decide tied ranks."""
    answered = ~np.isnan(scores)
    with np.errstate(invalid="ignore"):
        return (np.where(answered, scores, 0).sum(axis=0) / answered.sum(axis=0)).round(9)


def spearman(x: np.ndarray, y: np.ndarray) -> float:
    """Over the questions that both answered. NaN if either has the same score on all of them."""
    from scipy.stats import spearmanr

    both = ~np.isnan(x) & ~np.isnan(y)
    return float(spearmanr(x[both], y[both]).statistic) if varies(x[both]) and varies(y[both]) else math.nan


def varies(scores: np.ndarray) -> bool:
    return len(set(scores[~np.isnan(scores)])) > 1


def with_the_others(scores: np.ndarray) -> np.ndarray:
    """(R, Q) -> (R,) each rater's correlation with the mean of the other raters."""
    return np.array([spearman(own, consensus(np.delete(scores, r, axis=0))) for r, own in enumerate(scores)])


def jackknife(statistic: Callable[[np.ndarray], float], raters: np.ndarray) -> Estimate:
    """A correlation computed from (R, ...), with the interval that leaving out each rater in turn gives.

    The paper names no distribution. We take Student's t with R - 1 degrees of freedom, since R is small.
    """
    from scipy.stats import t

    value, n = float(statistic(raters)), len(raters)
    if n < 2:
        return Estimate(value)
    left_out = np.array([statistic(np.delete(raters, r, axis=0)) for r in range(n)])  # (R,)
    reach = t.ppf((1 + LEVEL) / 2, n - 1) * np.sqrt((n - 1) * left_out.var())
    return Estimate(value, *np.clip([value - reach, value + reach], -1, 1).tolist())


def human_agreement(scores: np.ndarray) -> Estimate:
    """The mean of `with_the_others` over the raters whose scores vary. The caller must name those whose do not.

    They still count in the others' mean. A rater who is left out of the jackknife leaves that mean too.
    """

    def mean(scores: np.ndarray) -> float:
        rho = with_the_others(scores)[[varies(own) for own in scores]]
        return rho.mean() if len(rho) else math.nan

    return jackknife(mean, scores)


def model_agreement(model: np.ndarray, scores: np.ndarray) -> Estimate:
    """A model's scores (Q,) against the consensus of the raters (R, Q)."""
    return jackknife(lambda raters: spearman(model, consensus(raters)), scores)


def agreement_matrix(scores: np.ndarray) -> np.ndarray:
    """Figure 6: (R, Q) -> (R, R)."""
    return np.array([[spearman(x, y) for y in scores] for x in scores])


def regime_gains(human: np.ndarray, blind: np.ndarray, sighted: np.ndarray) -> dict[str, tuple[int, float]]:
    """Figure 2: mean scores (Q,) each -> each regime's (questions, gain). A mean of exactly 50% counts as correct."""
    gains = {}
    for name, (human_right, model_right) in REGIMES.items():
        inside = ((human >= 0.5) == human_right) & ((blind >= 0.5) == model_right)  # (Q,)
        gains[name] = int(inside.sum()), float((sighted - blind)[inside].mean()) if inside.any() else math.nan
    return gains


def clustered_mean(values: np.ndarray, clusters: Sequence[str]) -> Estimate:
    """The mean of (Q,), with a t interval that treats clusters, such as the questions on one photo, as independent."""
    from scipy.stats import t

    names, cluster = np.unique(clusters, return_inverse=True)
    value, n = float(values.mean()), len(names)
    if n < 2:
        return Estimate(value)
    residuals = np.bincount(cluster, weights=values - value)  # (n,)
    reach = float(t.ppf((1 + LEVEL) / 2, n - 1) * np.sqrt(n / (n - 1) * (residuals**2).sum()) / len(values))
    return Estimate(value, value - reach, value + reach)
