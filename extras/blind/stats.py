"""The study's statistics, on arrays of scores. Shapes: R raters (or models), Q questions.

In an array of scores, NaN is a question that was not answered. In a result it is a figure that is
not defined, and it spreads to every figure made from it: nothing here skips one.
"""

import math
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from typing import NamedTuple

import numpy as np
lazy from scipy.stats import spearmanr
lazy from scipy.stats import t as students_t

LEVEL = 0.95


class Estimate(NamedTuple):
    value: float
    low: float = math.nan
    high: float = math.nan


class Regime(NamedTuple):
    people_right: bool
    models_right: bool


class Gain(NamedTuple):
    questions: int
    mean: float


REGIMES = {
    "shared wrong": Regime(people_right=False, models_right=False),
    "human only": Regime(people_right=True, models_right=False),
    "shared correct": Regime(people_right=True, models_right=True),
    "model only": Regime(people_right=False, models_right=True),
}


def percent(scores: np.ndarray) -> float:
    """The mean over the answers that were given."""
    given = scores[~np.isnan(scores)]
    return 100 * float(given.mean()) if len(given) else math.nan


def consensus(scores: np.ndarray) -> np.ndarray:
    """(R, Q) -> (Q,) the mean over those who answered."""
    answered = ~np.isnan(scores)  # (R, Q)
    with np.errstate(invalid="ignore"):
        mean = np.where(answered, scores, 0).sum(axis=0) / answered.sum(axis=0)
    return mean.round(9)  # or the order of a sum would decide tied ranks


def varies(scores: np.ndarray) -> bool:
    return len(set(scores[~np.isnan(scores)])) > 1


def spearman(x: np.ndarray, y: np.ndarray) -> float:
    """Over the questions that both answered. NaN if either has the same score on all of them."""
    both = ~np.isnan(x) & ~np.isnan(y)
    if not (varies(x[both]) and varies(y[both])):
        return math.nan
    return float(spearmanr(x[both], y[both]).statistic)


def with_the_others(scores: np.ndarray) -> np.ndarray:
    """(R, Q) -> (R,) each rater's correlation with the mean of the other raters."""
    rho = []
    for rater, own in enumerate(scores):
        others = np.delete(scores, rater, axis=0)  # (R - 1, Q)
        rho.append(spearman(own, consensus(others)))
    return np.array(rho)


def half_width(standard_error: float, draws: int) -> float:
    """The paper names no distribution. We take Student's t, since there are few raters."""
    return float(students_t.ppf((1 + LEVEL) / 2, draws - 1) * standard_error)


def jackknife(statistic: Callable[[np.ndarray], float], raters: np.ndarray) -> Estimate:
    """A correlation computed from (R, ...), with the interval from leaving out each rater."""
    value = float(statistic(raters))
    count = len(raters)
    if count < 2:
        return Estimate(value)
    left_out = np.array([statistic(np.delete(raters, r, axis=0)) for r in range(count)])  # (R,)
    reach = half_width(np.sqrt((count - 1) * left_out.var()), count)
    low, high = np.clip([value - reach, value + reach], -1, 1).tolist()
    return Estimate(value, low, high)


def human_agreement(scores: np.ndarray) -> Estimate:
    """The mean of `with_the_others` over the raters whose scores vary.

    The rest still count in the others' mean. A rater whom the jackknife leaves out does not.
    """

    def mean(scores: np.ndarray) -> float:
        has_correlation = [varies(own) for own in scores]  # (R,)
        rho = with_the_others(scores)[has_correlation]
        return rho.mean() if len(rho) else math.nan

    return jackknife(mean, scores)


def model_agreement(model: np.ndarray, scores: np.ndarray) -> Estimate:
    """A model's scores (Q,) against the consensus of the raters (R, Q)."""
    return jackknife(lambda raters: spearman(model, consensus(raters)), scores)


def agreement_matrix(scores: np.ndarray) -> np.ndarray:
    """Figure 6: (R, Q) -> (R, R)."""
    matrix = np.empty((len(scores), len(scores)))
    for row, column in np.ndindex(matrix.shape):
        matrix[row, column] = spearman(scores[row], scores[column])
    return matrix


def in_regime(regime: Regime, human: np.ndarray, blind: np.ndarray) -> np.ndarray:
    """Mean blind scores (Q,) of people and of models -> (Q,). Exactly 50% counts as right."""
    return ((human >= 0.5) == regime.people_right) & ((blind >= 0.5) == regime.models_right)


def regime_gains(human: np.ndarray, blind: np.ndarray, sighted: np.ndarray) -> dict[str, Gain]:
    """Figure 2, from mean scores (Q,) each."""
    gains = {}
    for name, regime in REGIMES.items():
        inside = (sighted - blind)[in_regime(regime, human, blind)]
        gains[name] = Gain(len(inside), float(inside.mean()) if len(inside) else math.nan)
    return gains


def clustered_mean(values: np.ndarray, clusters: Sequence[str]) -> Estimate:
    """The mean of (Q,). Its interval takes a cluster, such as a photo's questions, as one draw."""
    names, cluster_of = np.unique(clusters, return_inverse=True)
    value = float(values.mean())
    count = len(names)
    if count < 2 or not find_spec("scipy"):  # a run of hours must not fail for want of an interval
        return Estimate(value)
    residuals = np.bincount(cluster_of, weights=values - value)  # (clusters,)
    standard_error = np.sqrt(count / (count - 1) * (residuals**2).sum()) / len(values)
    reach = half_width(standard_error, count)
    return Estimate(value, value - reach, value + reach)
