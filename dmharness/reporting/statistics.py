"""Intervals and tests: Student's t over seeds, and a bootstrap over tuning trials."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from statistics import fmean, stdev
from typing import TypeVar

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.special import stdtr, stdtrit

ALPHA = 0.05
RESAMPLES = 2000
FEWEST_TRIALS = 8
"""With fewer, percentile intervals are far too narrow."""

Floats = NDArray[np.float64]
Key = TypeVar("Key")


@dataclass(frozen=True)
class Mean:
    """A mean over seeds. What cannot be known from `count` values is NaN."""

    value: float
    error: float
    count: int

    def margin(self, alpha: float = ALPHA) -> float:
        # The quantile's last digits differ between SciPy releases.
        return round(float(stdtrit(self.count - 1, 1 - alpha / 2)), 5) * self.error

    def interval(self, alpha: float = ALPHA) -> tuple[float, float]:
        return self.value - self.margin(alpha), self.value + self.margin(alpha)

    @property
    def p_value(self) -> float:
        """Two-sided, against a mean of 0. On differences by seed this is the paired t test."""
        if self.count < 2 or self.value == 0:
            return 1.0
        if self.error == 0:
            return 0.0
        return 2 * float(stdtr(self.count - 1, -abs(self.value) / self.error))


def mean(values: Iterable[float]) -> Mean:
    """The mean of the values that are defined."""
    # These sums are exact, so the digits on a page do not depend on the processor.
    defined = [float(value) for value in values if math.isfinite(value)]
    count = len(defined)
    error = stdev(defined) / math.sqrt(count) if count > 1 else math.nan
    return Mean(fmean(defined) if defined else math.nan, error, count)


def holm(p_values: Mapping[Key, float]) -> set[Key]:
    """The tests that are significant after Holm's step-down correction."""
    significant: set[Key] = set()
    for key in sorted(p_values, key=p_values.__getitem__):
        if p_values[key] > ALPHA / (len(p_values) - len(significant)):
            break
        significant.add(key)
    return significant


@dataclass(frozen=True, eq=False)
class Resampled:
    """A statistic of tuning trials, and its value in each bootstrap resample."""

    value: float
    draws: Floats

    def interval(self, alpha: float = ALPHA) -> tuple[float, float]:
        defined = self.draws[np.isfinite(self.draws)]
        if len(defined) < RESAMPLES / 2:
            return math.nan, math.nan
        low, high = np.quantile(defined, [alpha / 2, 1 - alpha / 2])
        return float(low), float(high)


Estimate = Mean | Resampled


def spearman(trials: pd.DataFrame, x: str, y: str) -> Resampled:
    """The rank correlation of two columns over the trials in which both are defined."""
    trials = trials.dropna(subset=[x, y])
    if len(trials) < 3:
        return _resampled(np.array([math.nan]), 0)
    counts = _counts(trials)
    a, b = (_centred_ranks(trials[name].to_numpy(float), counts) for name in (x, y))
    spread = np.sqrt((counts * a * a).sum(1) * (counts * b * b).sum(1))
    with np.errstate(invalid="ignore"):
        return _resampled((counts * a * b).sum(1) / spread, len(trials))


def contrast(
    trials: pd.DataFrame, column: str, first: "pd.Series[bool]", second: "pd.Series[bool]"
) -> Resampled:
    """The mean of a column over the `first` trials, less its mean over the `second`."""
    counts, values = _counts(trials), trials[column].to_numpy(float)
    with np.errstate(invalid="ignore"):
        a, b = (
            (counts[:, rows] * values[rows]).sum(1) / counts[:, rows].sum(1)
            for rows in (first.to_numpy(), second.to_numpy())
        )
    return _resampled(a - b, min(first.sum(), second.sum()))


def _resampled(values: Floats, trials: int) -> Resampled:
    return Resampled(float(values[0]), values[1:] if trials >= FEWEST_TRIALS else values[:0])


def _counts(trials: pd.DataFrame) -> Floats:
    return _counts_by_search(tuple(pd.factorize(trials["method"])[0].tolist()))


@lru_cache(maxsize=8)
def _counts_by_search(searches: tuple[int, ...]) -> Floats:
    """How often each trial is drawn, [1 + RESAMPLES, trials]. Row 0 is the sample itself.

    A tuner proposes each trial from the earlier ones of its search, so trials are not independent.
    Whole searches are therefore drawn first, and then trials within each.
    """
    members = [np.flatnonzero(np.equal(searches, search)) for search in sorted(set(searches))]
    # Unlike Generator, RandomState promises the same stream in every NumPy release.
    random = np.random.RandomState(0)
    counts = np.zeros((RESAMPLES, len(searches)))
    for drawn in random.randint(len(members), size=(len(members), RESAMPLES)):
        for search, columns in enumerate(members):
            rows = np.flatnonzero(drawn == search)
            picks = random.randint(len(columns), size=(len(rows), len(columns)))
            np.add.at(counts, (rows[:, None], columns[picks]), 1)
    return np.vstack([np.ones(len(searches)), counts])


def _centred_ranks(values: Floats, counts: Floats) -> Floats:
    """The mid-rank of each value within each resample, less the mean rank."""
    order = np.argsort(values)
    distinct, starts = np.unique(values[order], return_index=True)
    ties = np.add.reduceat(counts[:, order], starts, axis=1)
    ranks = ties.cumsum(1) - ties / 2 - counts.sum(1, keepdims=True) / 2
    return np.asarray(ranks[:, np.searchsorted(distinct, values)])
