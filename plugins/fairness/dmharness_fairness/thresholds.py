"""A threshold for each group: the reference that enforces a requirement directly."""

from collections.abc import Sequence
from itertools import product

import numpy as np
from numpy.typing import NDArray

from dmharness.contracts.task import Predictions

from .selection import Requirement

RATE_GRID = np.linspace(0, 1, 501)
STRIDE_FOR_TWO_CONDITIONS = 5
"""The ceilings of two conditions multiply out, so only every fifth is tried."""


def with_group_thresholds(
    validation: Predictions,
    test: Predictions,
    requirement: Requirement,
    conditions: Sequence[NDArray[np.bool_]],
) -> Predictions:
    """`test` decided by the thresholds that are most accurate on validation, among those that
    meet the requirement within the validation rows of each condition."""
    margins = np.diff(validation.logits)[:, 0]
    grid = RATE_GRID[:: STRIDE_FOR_TWO_CONDITIONS if len(conditions) > 1 else 1]
    # [choices, conditions, 1]: every group's rate must lie between a ceiling and its floor.
    ceilings = np.array(list(product(grid, repeat=len(conditions))))[:, :, None]
    floors = requirement.bound * ceilings if requirement.sign > 0 else ceilings - requirement.bound

    thresholds, gains = [], []
    for group in range(validation.groups.max() + 1):
        rows = np.flatnonzero(validation.groups == group)
        rows = rows[np.argsort(-margins[rows])]
        cuts = np.append(margins[rows], -np.inf)[np.rint(RATE_GRID * len(rows)).astype(np.int64)]
        # Rows with equal margins are accepted or refused together.
        accepted = np.searchsorted(-margins[rows], -cuts)
        rates = np.array(
            [_running(own[rows])[accepted] / max(own[rows].sum(), 1) for own in conditions]
        )
        allowed = ((floors <= rates) & (rates <= ceilings)).all(1)
        candidates = np.where(allowed, _running(2 * validation.labels[rows] - 1)[accepted], -np.inf)
        thresholds.append(cuts[candidates.argmax(1)])
        gains.append(candidates.max(1))
    chosen = np.array(thresholds)[:, np.sum(gains, 0).argmax()]
    accept = np.diff(test.logits)[:, 0] > chosen[test.groups]
    return test.with_logits(np.eye(2)[accept.astype(np.int64)])


def _running(values: NDArray[np.int64] | NDArray[np.bool_]) -> NDArray[np.int64]:
    """The sum of the first 0, 1, 2, ... values."""
    return np.append(0, np.cumsum(values))
