"""Estimates with intervals, and how they are printed."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.special import stdtr, stdtrit

ALPHA = 0.05
RESAMPLES = 2000
ROUNDING = 1e-6
UNLUCKY = 0.1
"""The share of a search's worst outcomes that is left out of its variance."""
WITHIN_REACH = 0.8
"""More seeds are advised only if the errors that they cannot shrink are under this share."""
FEWEST_TRIALS = 8
"""With fewer trials, percentile intervals are far too narrow."""

Floats = NDArray[np.float64]


@dataclass(frozen=True)
class Mean:
    """A mean over seeds. What cannot be known from `count` values is NaN."""

    value: float
    error: float
    count: int
    sampling_error: float = math.nan
    """The standard error from the finite set of rows, which more seeds do not shrink."""
    sampling_degrees: float = math.inf
    whole_error: float = 0.0
    """The error over seeds before the part that the rows explain was taken out of `error`."""
    searches: tuple[tuple[float, float], ...] = ()
    """The variance that the luck of each search adds, with its degrees of freedom."""
    bounds: tuple[float, float] = (-math.inf, math.inf)
    """The values that the metric can take. No interval passes them."""
    limits: tuple[float, float] | None = None
    """The 95% interval from the rows, if it is not one of so many standard errors each way."""

    @property
    def _parts(self) -> list[tuple[float, float]]:
        parts = (self.error**2, self.count - 1), (self.sampling_error**2, self.sampling_degrees)
        return [part for part in (*parts, *self.searches) if not math.isnan(part[0])]

    @property
    def total_error(self) -> float:
        is_known = not (math.isnan(self.error) and math.isnan(self.sampling_error))
        return math.sqrt(sum(variance for variance, _ in self._parts)) if is_known else math.nan

    @property
    def _degrees(self) -> float:
        """Welch and Satterthwaite's degrees of freedom for the sum of the variances.

        `error` is a difference, and so is no surer than the whole from which it was taken.
        """
        total, parts = self.total_error**2, self._parts
        if self.count > 1 and self.whole_error > self.error:
            parts[0] = self.whole_error**2, parts[0][1]
        parts = [(part, degrees) for part, degrees in parts if part]
        if not (parts and total):
            return math.inf
        shares = sum((part / total) ** 2 / degrees for part, degrees in parts)
        return max(1 / max(shares, 1e-9), min(degrees for _, degrees in parts))

    def margin(self, alpha: float = ALPHA) -> float:
        """Return half the width of the t interval, from whichever errors are known."""
        # The last digits of a quantile differ between SciPy releases.
        return round(float(stdtrit(min(self._degrees, 1e9), 1 - alpha / 2)), 5) * self.total_error

    def interval(self, alpha: float = ALPHA) -> tuple[float, float]:
        widths = [self.margin(alpha)] * 2
        if self.limits is not None:
            others = replace(self, sampling_error=math.nan).margin(alpha)
            others = 0 if math.isnan(others) else others
            widths = [math.hypot(limit - self.value, others) for limit in self.limits]
        low, high = self.value - widths[0], self.value + widths[1]
        least, greatest = self.bounds
        if math.isnan(low) or not least - ROUNDING <= self.value <= greatest + ROUNDING:
            # A task's own metric may bear a standard name and have another scale, such as percent.
            return low, high
        return max(low, least), min(high, greatest)

    def seeds_to_reach(self, error: float) -> int | None:
        """Return how many seeds would bring the total error down to this, if seeds alone can."""
        fixed = replace(self, error=0).total_error
        if self.count < 2 or fixed >= WITHIN_REACH * error:
            return None
        return math.ceil(self.count * self.error**2 / (error**2 - fixed**2))

    def mirrored(self) -> "Mean":
        return replace(self, value=-self.value, bounds=(-self.bounds[1], -self.bounds[0]))

    @property
    def p_value(self) -> float:
        """The two-sided t test against 0. On differences by seed, it is the paired test."""
        if self.count < 2 or self.value == 0:
            return 1.0
        if self.total_error == 0:
            return 0.0
        return 2 * float(stdtr(self._degrees, -abs(self.value) / self.total_error))


def mean(values: Iterable[float]) -> Mean:
    """Average the values that are defined."""
    # These sums are exact, so the digits on a page do not depend on the processor.
    defined = [float(value) for value in values if math.isfinite(value)]
    count = len(defined)
    average = math.fsum(defined) / count if count else math.nan
    squares = math.fsum((value - average) ** 2 for value in defined)
    return Mean(average, math.sqrt(squares / (count - 1) / count) if count > 1 else math.nan, count)


def crossed_mean(values: Floats, searches: Iterable[tuple[float, float]] = ()) -> Mean:
    """Average values [seeds, 1 + blocks]: on all rows, and then without each block of rows.

    Seeds and rows are crossed, so their interaction is in the variance over seeds and also in the
    jackknife's. It is counted once, with the rows.
    """
    values = values[np.isfinite(values[:, 0])]
    found = replace(mean(values[:, 0]), searches=tuple(searches))
    changes = values[:, 1:] - values[:, :1]
    if not changes.size or not np.isfinite(changes).all():
        return found
    seeds, blocks = changes.shape
    rows = (blocks - 1) * float(changes.mean(0).var())
    shared = (blocks - 1) * float((changes - changes.mean(0)).var(1).mean()) / max(seeds - 1, 1)
    error = math.sqrt(max(found.error**2 - shared, 0)) if seeds > 1 else math.nan
    # With few entities some blocks are empty, and change nothing.
    degrees = max(int(changes.any(0).sum()) - 1, 1)
    return replace(
        found,
        error=error,
        sampling_error=math.sqrt(rows),
        sampling_degrees=degrees,
        whole_error=found.error,
    )


def search_variance(scores: Floats, chances: Floats, noise: float) -> tuple[float, float]:
    """Return the variance that repeats of a search would give its result, and the degrees of that.

    `scores` are the trials' test results, of which higher is better, `chances` say how often a
    repeat would select each, and `noise` is the variance of one run at fixed settings.
    """
    known = np.isfinite(scores) & (chances > 0)
    order = np.argsort(scores[known], kind="stable")
    scores, chances = scores[known][order], chances[known][order] / chances[known].sum()
    if len(scores) < 2:
        return 0.0, math.inf
    # Resampling sometimes drops every good trial at once, which a real search would not.
    scores = scores.clip(scores[np.searchsorted(chances.cumsum(), UNLUCKY)])
    spread = float(chances @ np.square(scores - chances @ scores))
    return max(spread - noise * (1 - float(chances @ chances)), 0), max(len(scores) - 1, 4)


def holm[Key](p_values: Mapping[Key, float]) -> set[Key]:
    """Return the tests that are significant after Holm's step-down correction."""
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
    """Estimate the rank correlation of two columns over the trials in which both are defined."""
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
    """Estimate a column's mean over the `first` trials minus its mean over the `second`."""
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
    """Count how often each trial is drawn, as [1 + RESAMPLES, trials]. Row 0 is the sample."""
    methods = tuple(pd.factorize(trials["method"])[0].tolist())
    if "table" in trials and trials["table"].nunique() > 1:
        return _crossed_counts(methods, tuple(pd.factorize(trials["trial"])[0].tolist()))
    return _counts_by_search(methods)


@lru_cache(maxsize=8)
def _crossed_counts(methods: tuple[int, ...], numbers: tuple[int, ...]) -> Floats:
    """Draw the methods and the trials' numbers, each once for all the tables.

    The tables are a design, not a sample. Trials of one number share a seed in every search, and
    where matching has little effect they are nearly copies.
    """
    random = np.random.RandomState(0)
    counts = np.ones((RESAMPLES, len(methods)))
    for codes in (methods, numbers):
        levels = max(codes) + 1
        drawn = random.randint(levels, size=(RESAMPLES, levels, 1))
        counts *= (drawn == np.arange(levels)).sum(1)[:, list(codes)]
    return np.vstack([np.ones(len(methods)), counts])


@lru_cache(maxsize=8)
def _counts_by_search(searches: tuple[int, ...]) -> Floats:
    """Draw whole searches first, and then trials within each.

    A tuner proposes each trial from the earlier ones of its search, so trials are not independent.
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
    """Return the mid-rank of each value within each resample, minus the mean rank."""
    order = np.argsort(values)
    distinct, starts = np.unique(values[order], return_index=True)
    ties = np.add.reduceat(counts[:, order], starts, axis=1)
    ranks = ties.cumsum(1) - ties / 2 - counts.sum(1, keepdims=True) / 2
    return np.asarray(ranks[:, np.searchsorted(distinct, values)])


def number(value: float, sign: str = "", like: float | None = None) -> str:
    """Print a proportion with four decimals, a large value with fewer, a small one with more."""
    if math.isnan(value):
        return "undefined"
    size = abs(value if like is None else like)
    if size < 1e-12:
        decimals = 4
    elif size < 1:
        decimals = min(max(4, 1 - math.floor(math.log10(size))), 8)
    else:
        decimals = max(0, 3 - math.floor(math.log10(size)))
    return f"{value:{sign}z.{decimals}f}"


def roughly(count: float) -> str:
    """Print a count with two significant digits."""
    return f"{float(f'{count:.2g}'):,.0f}"


def with_margin(estimate: Mean, sign: str = "") -> str:
    """Print the mean with its 95% interval: as ± its half width, or its ends if it is lopsided."""
    low, high = estimate.interval()
    if math.isnan(margin := (high - low) / 2):
        return number(estimate.value, sign)
    size = max(abs(estimate.value), margin)
    if 1e-7 < margin < 5e-5 and size < 1:
        size = 10 * margin  # Otherwise the margin would be printed as zero.
    value = number(estimate.value, sign, size)
    if estimate.limits is None and math.isclose(margin, estimate.margin(), abs_tol=1e-12):
        return f"{value} ± {number(margin, like=size)}"
    return f"{value} ({number(low, sign, size)} to {number(high, sign, size)})"


def with_interval(estimate: Estimate, decimals: int) -> str:
    if math.isnan(estimate.value):
        return "undefined"
    value, low, high = (f"{x:z.{decimals}f}" for x in (estimate.value, *estimate.interval()))
    return f"{value} (no interval)" if low == "nan" else f"{value} [{low}, {high}]"
