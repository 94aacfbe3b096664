"""How differently groups are decided on. Predictions and labels are class indices.

Of two classes the second is the positive one. Of more, each is positive in turn, and the worst
comparison counts.
"""

import math
from collections.abc import Hashable, Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dmharness.metrics.inputs import Floats, as_array, class_indices, finite, group_members

Expected = Iterable[Hashable] | None


@dataclass(frozen=True)
class Rates:
    """Rates [comparisons, groups] that should be equal along each row, as `hits` out of `rows`."""

    hits: NDArray[np.intp]
    rows: NDArray[np.intp]

    def gap(self) -> tuple[float, float]:
        """The widest difference between two groups, and its standard error."""
        (low, high), variances = self._extremes()
        if not len(low):
            return math.nan, math.nan
        worst = (high - low).argmax()
        return float(high[worst] - low[worst]), math.sqrt(variances[:, worst].sum())

    def ratio(self) -> tuple[float, float]:
        """The least ratio between two groups, and its standard error by the delta method."""
        (low, high), variances = self._extremes()
        if not high.any():
            return math.nan, math.nan
        ratios = low / np.where(high > 0, high, np.nan)
        worst = np.nanargmin(ratios)
        variance = variances[0, worst] + ratios[worst] ** 2 * variances[1, worst]
        return float(ratios[worst]), float(math.sqrt(variance) / high[worst])

    def _extremes(self) -> tuple[Floats, Floats]:
        """The lowest and highest rates [2, comparisons] and their variances, if defined."""
        if self.rows.shape[1] < 2 or not self.rows.all():
            return np.empty((2, 0)), np.empty((2, 0))
        rates = self.hits / self.rows
        ends = np.arange(len(rates)), rates.argsort(1).T[[0, -1]]
        return rates[ends], (rates * (1 - rates) / self.rows)[ends]


def parity_rates(
    predictions: ArrayLike, groups: ArrayLike, classes: int = 2, expected_groups: Expected = None
) -> Rates:
    """How often each group gets a positive prediction."""
    counts = _counts(predictions, None, groups, classes, expected_groups)[0]
    hits = counts[_positive(classes)]
    return Rates(hits, np.broadcast_to(counts.sum(0), hits.shape))


def opportunity_rates(
    predictions: ArrayLike, labels: ArrayLike, groups: ArrayLike, classes: int = 2
) -> Rates:
    """Each group's true positive rate."""
    counts, positive = _counts(predictions, labels, groups, classes), _positive(classes)
    return Rates(counts[positive, positive], counts.sum(1)[positive])


def odds_rates(
    predictions: ArrayLike, labels: ArrayLike, groups: ArrayLike, classes: int = 2
) -> Rates:
    """How often each group gets a positive prediction, for each true class."""
    counts, positive = _counts(predictions, labels, groups, classes), _positive(classes)
    rows = np.repeat(counts.sum(1), len(positive), axis=0)
    return Rates(counts[:, positive].reshape(rows.shape), rows)


def dp_ratio(
    predictions: ArrayLike, groups: ArrayLike, *, classes: int = 2, expected_groups: Expected = None
) -> float:
    """The lowest group's rate of positive predictions over the highest's.

    NaN if no prediction is positive, there is only one group, or an expected group is absent.
    """
    return parity_rates(predictions, groups, classes, expected_groups).ratio()[0]


def dp_gap(
    predictions: ArrayLike, groups: ArrayLike, *, classes: int = 2, expected_groups: Expected = None
) -> float:
    """The highest group's rate of positive predictions less the lowest's.

    NaN if there is only one group, or an expected group is absent.
    """
    return parity_rates(predictions, groups, classes, expected_groups).gap()[0]


def equal_opportunity_gap(
    predictions: ArrayLike, labels: ArrayLike, groups: ArrayLike, *, classes: int = 2
) -> float:
    """The widest difference in true positive rate. NaN if a group has no positive row."""
    return opportunity_rates(predictions, labels, groups, classes).gap()[0]


def equalized_odds_gap(
    predictions: ArrayLike, labels: ArrayLike, groups: ArrayLike, *, classes: int = 2
) -> float:
    """The widest difference in true or in false positive rate. NaN if a group lacks a class."""
    return odds_rates(predictions, labels, groups, classes).gap()[0]


def _positive(classes: int) -> NDArray[np.intp]:
    return np.arange(1 if classes == 2 else 0, classes)


def _counts(
    predictions: ArrayLike,
    labels: ArrayLike | None,
    groups: ArrayLike,
    classes: int,
    expected_groups: Expected = None,
) -> NDArray[np.intp]:
    """Rows [label, prediction, group]. Without labels, every row has the first."""
    decided = finite("predictions", predictions)
    if decided.ndim != 1 or not np.isin(decided, np.arange(classes)).all():
        choices = "0 or 1 unless `classes` is given" if classes == 2 else f"0 to {classes - 1}"
        raise ValueError(f"predictions must hold one decision for each row: {choices}")
    cells = decided.astype(np.intp)
    if labels is not None:
        cells += classes * class_indices("labels", labels, len(cells), classes)
    members = group_members(groups, len(cells))
    for group in () if expected_groups is None else expected_groups:
        members.setdefault(as_array(group).item(), cells[:0])
    counts = np.zeros((classes**2, len(members)), dtype=np.intp)
    for group, rows in enumerate(members.values()):
        counts[:, group] = np.bincount(cells[rows], minlength=classes**2)
    return counts.reshape(classes, classes, len(members))
