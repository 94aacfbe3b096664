"""Demographic parity: its sampling error, and the thresholds that enforce it directly."""

import math

import numpy as np
from numpy.typing import NDArray

from dmharness import metrics
from dmharness.contracts.task import Predictions

RATE_GRID = np.linspace(0, 1, 501)


def decisions(predictions: Predictions) -> NDArray[np.int64]:
    return np.asarray(predictions.logits.argmax(1))


def ratio_and_error(predictions: Predictions) -> tuple[float, float]:
    """The DP ratio, and its standard error by the delta method."""
    decided, groups = decisions(predictions), predictions.groups
    ratio = metrics.dp_ratio(decided, groups)
    if math.isnan(ratio):
        return ratio, math.nan
    rows = np.bincount(groups)
    rates = np.bincount(groups, weights=decided) / rows
    variances = rates * (1 - rates) / rows
    low, high = np.argsort(rates)[[0, -1]]
    return ratio, float(np.sqrt(variances[low] + ratio**2 * variances[high]) / rates[high])


def with_group_thresholds(validation: Predictions, test: Predictions, ratio: float) -> Predictions:
    """`test` with a threshold for each group, the most accurate on validation at that DP ratio."""
    margins = np.diff(validation.logits)[:, 0]
    thresholds, rates, gains = [], [], []
    for group in range(validation.groups.max() + 1):
        rows = np.flatnonzero(validation.groups == group)
        rows = rows[np.argsort(-margins[rows])]
        accepted = np.rint(RATE_GRID * len(rows)).astype(np.int64)
        thresholds.append(np.append(margins[rows], -np.inf)[accepted])
        rates.append(accepted / len(rows))
        gains.append(np.append(0, np.cumsum(2 * validation.labels[rows] - 1))[accepted])
    # [groups, ceilings, thresholds]: a group's rate lies between `ratio` times a ceiling and it.
    realised, ceilings = np.array(rates)[:, None, :], RATE_GRID[:, None]
    allowed = (ratio * ceilings <= realised) & (realised <= ceilings)
    candidates = np.where(allowed, np.array(gains)[:, None, :], -np.inf)
    best = candidates[:, candidates.max(2).sum(0).argmax()].argmax(1)
    chosen = np.array(thresholds)[np.arange(len(best)), best]
    accept = np.diff(test.logits)[:, 0] > chosen[test.groups]
    return test.with_logits(np.eye(2)[accept.astype(np.int64)])
