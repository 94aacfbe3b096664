"""The groups' rates, and the columns of results.csv that fairness adds."""

import math
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from dmharness import Metrics, Predictions
from dmharness.metrics import Rates

from .selection import Floats, Requirement, as_text, shrunk

Integers = NDArray[np.int64]

LEAST_SHARE_OF_ERRORS = 0.05
MOST_PAIRS = 5000
RATES_OF = {
    "dp_ratio": Rates.parity,
    "dp_gap": Rates.parity,
    "odds_gap": Rates.odds,
    "opportunity_gap": Rates.opportunity,
}


class Tally:
    """Counts decisions by label and group, in effective rows.

    Weights and entities make a rate less certain than its number of rows suggests. So each group's
    counts are scaled until their binomial variance is that of its selection rate over its units.
    """

    def __init__(self, rows: Predictions, decided: Integers) -> None:
        classes, groups = rows.logits.shape[1], int(rows.groups.max()) + 1
        self._shape, self._weights = (classes, classes, groups), rows.weights
        self._cells = rows.labels * classes * groups + rows.groups
        self._scale = _effective_shares(rows, decided == np.bincount(decided).argmax())

    def __call__(self, decided: NDArray[np.int64 | np.bool_]) -> Floats:
        """Return the counts [label, decision, group]."""
        cells = self._cells + decided * self._shape[2]
        counts = np.bincount(cells, self._weights, math.prod(self._shape))
        return np.asarray(counts.reshape(self._shape) * self._scale)


def _effective_shares(rows: Predictions, outcomes: NDArray[np.bool_]) -> Floats:
    """Return, for each group, the effective rows that one unit of weight is worth."""
    groups, sizes = rows.groups, np.bincount(rows.groups)
    has_entities = rows.units is not None and np.bincount(rows.units).max() > 1
    if rows.weights is None and not has_entities:
        return np.ones(len(sizes))
    weights = np.ones(len(groups)) if rows.weights is None else rows.weights
    units = rows.units if has_entities and rows.units is not None else np.arange(len(groups))
    totals = np.bincount(groups, weights).clip(1e-300)
    rates = np.bincount(groups, weights * outcomes) / totals
    pairs, members = np.unique(units * len(sizes) + groups, return_inverse=True)
    owners = pairs % len(sizes)
    clusters = np.bincount(owners)
    residuals = np.bincount(members, weights * (outcomes - rates[groups])) / totals[owners]
    variances = np.bincount(owners, residuals**2) * clusters / (clusters - 1).clip(1)
    # With one unit, or a rate of 0 or 1, the units are taken to be alike within.
    alike = 1 / np.bincount(owners, (np.bincount(members, weights) / totals[owners]) ** 2).clip(
        1e-12
    )
    known = variances > 1e-15
    effective = np.where(known, rates * (1 - rates) / np.where(known, variances, 1), alike)
    return np.asarray(np.minimum(effective, sizes) / totals)


def counts_of(rows: Predictions) -> Floats:
    decided = rows.decisions
    return Tally(rows, decided)(decided)


def constant_score(rows: Predictions) -> tuple[float, float]:
    """Return the metric of the best constant decision, and what it takes to beat that.

    The allowance is two standard errors of an accuracy, but at most a small share of the way to a
    perfect score. On a few hundred rows, no classifier at all might clear two standard errors.
    """
    classes, decision = rows.logits.shape[1], replace(rows.decision, offsets=())

    def value(decided: Integers) -> float:
        return decision.value(rows.with_logits(np.eye(classes).take(decided, 0)))

    sign, counts = decision.column.sign, np.bincount(rows.labels)
    candidates = range(2) if classes == 2 else [counts.argmax()]
    # Nothing beats a perfect recall, so there it is the other constant that must be beaten.
    pick = min if decision.rewards_a_constant else max
    best = sign * pick(sign * value(np.full_like(rows.labels, each)) for each in candidates)
    commonest = int(counts.max())
    error = math.sqrt(commonest / max(len(rows.labels) - commonest, 1) / len(rows.labels))
    return best, best + (value(rows.labels) - best) * min(2 * error, LEAST_SHARE_OF_ERRORS)


def disparities(rows: Predictions, required: Requirement) -> Metrics:
    """Return each disparity with its standard error, and the counts behind the required one."""
    counts, name = counts_of(rows), required.column.name

    def measured(column: str, rates: Rates) -> tuple[float, float]:
        return rates.ratio() if column == "dp_ratio" else rates.gap()

    columns: Metrics = {}
    for column, rates_of in RATES_OF.items():
        columns[column], columns[f"{column}_error"] = measured(column, rates_of(counts))
    if len(counts) == 2:
        columns["dp_ratio_negative"] = Rates.parity(counts[:, ::-1]).ratio()[0]
    rates = RATES_OF[name](counts)
    return columns | {f"{name}_shrunk": measured(name, shrunk(rates))[0], "counts": as_text(rates)}


def pairs_excesses(counts: Floats, required: Requirement, folds: int) -> list[tuple[float, float]]:
    """Return how far each pair of groups passes its aim, and how far it would at equal rates."""
    rates = RATES_OF[required.column.name](counts)
    if not rates.rows.all() or rates.rows.size * rates.rows.shape[1] > MOST_PAIRS:
        return []
    equal = Rates(
        rates.rows * rates.hits.sum(1, keepdims=True) / rates.rows.sum(1, keepdims=True), rates.rows
    )
    found = (required.excesses(each, folds)[0].clip(max=1).ravel() for each in (rates, equal))
    return list(zip(*found, strict=True))


def least_excess(counts: Floats, required: Requirement, folds: int) -> tuple[float, float]:
    """Return how far the worst pair of groups passes its aim, and the standard error of that."""
    rates = RATES_OF[required.column.name](counts)
    if not rates.rows.all():
        return math.nan, math.nan
    excesses, errors = required.excesses(rates, folds)
    worst = excesses.argmin()
    return min(float(excesses.flat[worst]), required.tolerance), float(errors.flat[worst])
