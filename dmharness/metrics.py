"""Metrics of predictions: class probabilities, Gaussian forecasts, and disparity between groups.

They take arrays, lists or tensors. Where there are `weights`, each row counts in proportion to
its own. Importing this module does not import torch.
"""

import math
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from functools import cache
from itertools import combinations, pairwise
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

Floats = NDArray[np.float64]
Integers = NDArray[np.intp]
Expected = Iterable[Hashable] | None
Weights = ArrayLike | None

# This allows for a softmax that was rounded to half precision.
PROBABILITY_TOLERANCE = 1e-2
SMALLEST_PROBABILITY = 1e-12
TEMPERATURE_BOUNDS = (1e-2, 1e2)
# log T has a Laplace prior of this rate, so a factor of e must gain this many nats of total NLL.
# Its corner at T = 1 ignores weak evidence, and its constant slope is soon outweighed by more rows.
TEMPERATURE_PRIOR_RATE = 3.0
QUANTILE_LEVELS = np.arange(1, 100) / 100
FEW_GROUPS = 10
CONFIDENCE = 0.9
"""A requirement is met if it holds on fresh rows with this confidence."""
ASSURANCE = NormalDist().inv_cdf(CONFIDENCE)


# Class probabilities [n, classes]


class Reliability(NamedTuple):
    """One entry for each confidence bin. An empty bin's confidence and accuracy are NaN."""

    count: NDArray[Any]  # type: ignore[assignment]  # shadows tuple.count
    confidence: Floats
    accuracy: Floats


def accuracy(probs: ArrayLike, labels: ArrayLike, *, weights: Weights = None) -> float:
    """The share of rows whose most probable class is the label. `probs` is [n, classes]."""
    forecast, truth = _forecast(probs, labels)
    return _mean(forecast.argmax(1) == truth, weights)


def floored_log(probs: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return log-probabilities that stay finite where a probability is 0."""
    return np.asarray(np.log(np.maximum(probs, SMALLEST_PROBABILITY)))


def nll(probs: ArrayLike, labels: ArrayLike, *, weights: Weights = None) -> float:
    """The mean negative log probability of the label, in nats. A zero counts as 1e-12."""
    forecast, truth = _forecast(probs, labels)
    of_label = forecast[np.arange(len(truth)), truth]
    return _mean(-floored_log(of_label), weights)


def brier(probs: ArrayLike, labels: ArrayLike, *, weights: Weights = None) -> float:
    """The mean squared distance to the one-hot label, summed over classes: from 0 to 2."""
    forecast, truth = _forecast(probs, labels)
    one_hot = truth[:, None] == np.arange(forecast.shape[1])
    return _mean(np.square(forecast - one_hot).sum(1), weights)


def auc(probs: ArrayLike, labels: ArrayLike, *, weights: Weights = None) -> float:
    """The area under the ROC curve. Of more classes than two, it is the mean of each against the
    rest, over those that occur. It is NaN if only one does."""
    forecast, truth = _forecast(probs, labels)
    mass, areas = _relative(weights, len(truth)), []
    for positive in _positive(forecast.shape[1]):
        ranks = np.unique(forecast[:, positive], return_inverse=True)[1]
        hits, misses = (np.bincount(ranks, mass * ((truth == positive) == x)) for x in (1, 0))
        if pairs := hits.sum() * misses.sum():
            areas.append((hits * (misses.cumsum() - misses / 2)).sum() / pairs)
    return float(np.mean(areas)) if areas else math.nan


def reliability(
    probs: ArrayLike, labels: ArrayLike, bins: int = 15, *, weights: Weights = None
) -> Reliability:
    """Top-label confidence and accuracy in equal bins [low, high); the last also holds 1."""
    forecast, truth = _forecast(probs, labels)
    return _binned(forecast.max(1), forecast.argmax(1) == truth, bins, weights)


def ece(probs: ArrayLike, labels: ArrayLike, bins: int = 15, *, weights: Weights = None) -> float:
    """Top-label expected calibration error: the mean gap between confidence and accuracy."""
    return _mean_gap(reliability(probs, labels, bins, weights=weights))


def top_label_ece(
    probs: ArrayLike, labels: ArrayLike, bins: int = 15, *, weights: Weights = None
) -> float:
    """The ECE with separate bins for each predicted class, so that their errors cannot cancel."""
    forecast, truth = _forecast(probs, labels)
    top, confidence, mass = forecast.argmax(1), forecast.max(1), _relative(weights, len(truth))
    members = (top == predicted for predicted in np.unique(top[mass > 0]))
    gaps = (
        mass[rows].sum()
        * _mean_gap(_binned(confidence[rows], (top == truth)[rows], bins, mass[rows]))
        for rows in members
    )
    return float(sum(gaps) / len(truth))


def classwise_ece(
    probs: ArrayLike, labels: ArrayLike, bins: int = 15, *, weights: Weights = None
) -> float:
    """The mean over classes of the gap between a class's probability and its frequency.

    Of two classes, it is the calibration error of the positive one.
    """
    forecast, truth = _forecast(probs, labels)
    classes = _positive(forecast.shape[1])
    tables = (_binned(forecast[:, index], truth == index, bins, weights) for index in classes)
    return float(np.mean([_mean_gap(table) for table in tables]))


def fit_temperature(logits: ArrayLike, labels: ArrayLike, *, weights: Weights = None) -> float:
    """Return the most probable T for softmax(logits / T), between 0.01 and 100.

    It minimises the total NLL plus 3 |log T|. The NLL alone would send T to 0 on a few rows that
    happen to hold no error, and the first error on new rows would then cost without limit.
    """
    from scipy.optimize import minimize_scalar  # It is slow to import, and only needed here.

    given, truth = _scores_and_labels("logits", logits, labels)
    mass, scores = _relative(weights, len(truth)), np.ascontiguousarray(given.T)
    scores = scores - scores.max(0)
    total_of_labels = mass @ scores[truth, np.arange(len(truth))]

    def loss(log_temperature: float) -> float:
        sharpness = np.exp(-log_temperature)
        total = mass @ np.log(np.exp(scores * sharpness).sum(0)) - total_of_labels * sharpness
        return float(total + TEMPERATURE_PRIOR_RATE * abs(log_temperature))

    # The NLL is convex in 1 / T, so its slope at T = 1 tells on which side the best T lies.
    odds = np.exp(scores)
    overconfident = mass @ ((odds * scores).sum(0) / odds.sum(0)) > total_of_labels
    lowest, highest = np.log(TEMPERATURE_BOUNDS)
    side = (0, highest) if overconfident else (lowest, 0)
    best = minimize_scalar(loss, bounds=side, method="bounded")
    return float(np.exp(best.x)) if best.fun < loss(0) else 1.0


def fit_platt(
    logits: ArrayLike, labels: ArrayLike, *, weights: Weights = None
) -> tuple[float, float]:
    """Return the slope and the intercept that recalibrate the log odds of two classes.

    A standard normal prior on the log of the slope and on the intercept keeps the map increasing,
    and finite where the rows are separable.
    """
    from scipy.optimize import minimize
    from scipy.special import expit

    scores, truth = _scores_and_labels("logits", logits, labels)
    if scores.shape[1] != 2:
        raise ValueError(f"logits must have shape [n, 2], got {scores.shape}")
    margins, mass = scores[:, 1] - scores[:, 0], _relative(weights, len(truth))

    def loss(point: Floats) -> tuple[float, Floats]:
        scaled = np.exp(point[0]) * margins
        odds = scaled + point[1]
        errors = mass * (expit(odds) - truth)
        total = mass @ (np.logaddexp(0, odds) - truth * odds) + point @ point / 2
        return total / len(truth), (np.array([errors @ scaled, errors.sum()]) + point) / len(truth)

    bounds = [np.log(TEMPERATURE_BOUNDS), (None, None)]
    log_slope, intercept = minimize(loss, np.zeros(2), jac=True, bounds=bounds, tol=1e-10).x
    return math.exp(log_slope), float(intercept)


def _relative(weights: Weights, rows: int) -> Floats:
    """Return the weights scaled to a mean of 1."""
    if weights is None:
        return np.ones(rows)
    mass = _finite("weights", weights)
    if mass.shape != (rows,) or mass.min() < 0 or not mass.any():
        raise ValueError(f"weights must hold {rows} numbers, none negative and not all zero")
    return np.asarray(mass / mass.mean())


def _mean(values: NDArray[Any], weights: Weights) -> float:
    return float(np.mean(values if weights is None else values * _relative(weights, len(values))))


def _binned(
    confidence: Floats, happened: NDArray[np.bool_], bins: int, weights: Weights
) -> Reliability:
    if not isinstance(bins, int | np.integer) or bins < 1:
        raise ValueError(f"bins must be a positive integer, got {bins}")
    index = np.minimum((confidence * bins).astype(np.intp), bins - 1)
    mass = _relative(weights, len(index))
    count = np.bincount(index, None if weights is None else mass, bins)
    divisor = np.where(count > 0, count, np.nan)
    return Reliability(
        count,
        np.bincount(index, mass * confidence, bins) / divisor,
        np.bincount(index, mass * happened, bins) / divisor,
    )


def _mean_gap(table: Reliability) -> float:
    gaps = np.abs(table.confidence - table.accuracy)
    return float(np.nansum(table.count * gaps) / table.count.sum())


def _forecast(probs: ArrayLike, labels: ArrayLike) -> tuple[Floats, Integers]:
    forecast, truth = _scores_and_labels("probs", probs, labels)
    if (
        max(-forecast.min(), np.abs(forecast @ np.ones(forecast.shape[1]) - 1).max())
        > PROBABILITY_TOLERANCE
    ):
        raise ValueError("probs must be non-negative and sum to 1 in each row; softmax any logits")
    return forecast.clip(0, 1), truth


def _scores_and_labels(name: str, scores: ArrayLike, labels: ArrayLike) -> tuple[Floats, Integers]:
    table = _finite(name, scores)
    if table.ndim != 2 or table.size == 0:
        raise ValueError(f"{name} must have shape [n, classes] with n > 0, got {table.shape}")
    return table, _class_indices("labels", labels, *table.shape)


# Gaussian forecasts, as a mean and a standard deviation for each row


def rmse(means: ArrayLike, labels: ArrayLike, *, weights: Weights = None) -> float:
    return math.sqrt(_mean(np.square(_errors(means, labels)), weights))


def gaussian_nll(
    means: ArrayLike, deviations: ArrayLike, labels: ArrayLike, *, weights: Weights = None
) -> float:
    """The mean negative log density of the labels, in nats. It depends on their unit."""
    squares = np.square(_z_scores(means, deviations, labels))
    spreads = np.log(_finite("deviations", deviations))
    return _mean(squares / 2 + spreads, weights) + math.log(2 * math.pi) / 2


def quantile_coverage(
    means: ArrayLike,
    deviations: ArrayLike,
    labels: ArrayLike,
    levels: ArrayLike = QUANTILE_LEVELS,
    *,
    weights: Weights = None,
) -> Floats:
    """For each level, the share of labels at or under that quantile of their forecast."""
    errors = _z_scores(means, deviations, labels)
    order = errors.argsort()
    shares = np.append(0, _relative(weights, len(errors))[order].cumsum()) / len(errors)
    quantiles = [NormalDist().inv_cdf(level) for level in _finite("levels", levels)]
    return np.asarray(shares[np.searchsorted(errors[order], quantiles, side="right")])


def quantile_error(
    means: ArrayLike, deviations: ArrayLike, labels: ArrayLike, *, weights: Weights = None
) -> float:
    """Quantile calibration error: the mean gap between level and coverage, at 1% to 99%."""
    coverage = quantile_coverage(means, deviations, labels, weights=weights)
    return float(np.abs(coverage - QUANTILE_LEVELS).mean())


def fit_deviation_scale(
    means: ArrayLike, deviations: ArrayLike, labels: ArrayLike, *, weights: Weights = None
) -> float:
    """Return the most probable factor on the deviations, between 0.01 and 100.

    It has the prior of `fit_temperature`, so it minimises the total NLL plus 3 |log factor|.
    """
    squares = np.square(_z_scores(means, deviations, labels))
    # Exact forecasts would gain without limit from a factor of 0, which no prior of constant slope
    # could outweigh. So the rows together count as at least one deviation of error.
    count, total = len(squares), max(len(squares) * _mean(squares, weights), 1.0)
    excess = total - count
    if abs(excess) <= TEMPERATURE_PRIOR_RATE:
        return 1.0
    variance = total / (count + math.copysign(TEMPERATURE_PRIOR_RATE, excess))
    return float(np.clip(math.sqrt(variance), *TEMPERATURE_BOUNDS))


def _z_scores(means: ArrayLike, deviations: ArrayLike, labels: ArrayLike) -> Floats:
    errors, spread = _errors(means, labels), _finite("deviations", deviations)
    if spread.shape != errors.shape or spread.min() <= 0:
        raise ValueError(f"deviations must hold one positive number for each of {len(errors)} rows")
    return errors / spread


def _errors(means: ArrayLike, labels: ArrayLike) -> Floats:
    centre, truth = _finite("means", means), _finite("labels", labels)
    if centre.ndim != 1 or centre.size == 0 or truth.shape != centre.shape:
        shapes = f"{centre.shape} and {truth.shape}"
        raise ValueError(f"means and labels must both have shape [n] with n > 0, got {shapes}")
    return truth - centre


# Disparity between groups. Predictions and labels are class indices. Of two classes, the second is
# the positive one. Of more, each is positive in turn, and the worst comparison counts.


@dataclass(frozen=True)
class Rates:
    """Rates [comparisons, groups] that should be equal along each row, as `hits` out of `rows`."""

    hits: NDArray[Any]
    rows: NDArray[Any]

    @staticmethod
    def parity(counts: NDArray[Any]) -> "Rates":
        """Take the selection rates from counts [label, prediction, group]."""
        hits = counts.sum(0)[_positive(len(counts))]
        return Rates(hits, np.broadcast_to(counts.sum((0, 1)), hits.shape))

    @staticmethod
    def opportunity(counts: NDArray[Any]) -> "Rates":
        """Take the true positive rates from counts [label, prediction, group]."""
        positive = _positive(len(counts))
        return Rates(counts[positive, positive], counts.sum(1)[positive])

    @staticmethod
    def odds(counts: NDArray[Any]) -> "Rates":
        """Take each true class's selection rates from counts [label, prediction, group]."""
        positive = _positive(len(counts))
        rows = np.repeat(counts.sum(1), len(positive), axis=0)
        return Rates(counts[:, positive].reshape(rows.shape), rows)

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
    """Count how often each group gets a positive prediction: its selection rate."""
    return Rates.parity(_counts(predictions, None, groups, classes, expected_groups))


def opportunity_rates(
    predictions: ArrayLike, labels: ArrayLike, groups: ArrayLike, classes: int = 2
) -> Rates:
    """Count the hits and rows of each group's true positive rate."""
    return Rates.opportunity(_counts(predictions, labels, groups, classes))


def odds_rates(
    predictions: ArrayLike, labels: ArrayLike, groups: ArrayLike, classes: int = 2
) -> Rates:
    """Count how often each group gets a positive prediction, for each true class."""
    return Rates.odds(_counts(predictions, labels, groups, classes))


def dp_ratio(
    predictions: ArrayLike, groups: ArrayLike, *, classes: int = 2, expected_groups: Expected = None
) -> float:
    """The demographic parity ratio: the lowest rate of positive predictions over the highest.

    It is NaN if no prediction is positive, there is only one group, or an expected one is absent.
    """
    return parity_rates(predictions, groups, classes, expected_groups).ratio()[0]


def dp_gap(
    predictions: ArrayLike, groups: ArrayLike, *, classes: int = 2, expected_groups: Expected = None
) -> float:
    """The demographic parity difference: the highest rate of positive predictions less the lowest.

    It is NaN if there is only one group, or an expected group is absent.
    """
    return parity_rates(predictions, groups, classes, expected_groups).gap()[0]


def equal_opportunity_gap(
    predictions: ArrayLike, labels: ArrayLike, groups: ArrayLike, *, classes: int = 2
) -> float:
    """The widest difference in true positive rate, or NaN if a group has no positive row."""
    return opportunity_rates(predictions, labels, groups, classes).gap()[0]


def equalized_odds_gap(
    predictions: ArrayLike, labels: ArrayLike, groups: ArrayLike, *, classes: int = 2
) -> float:
    """The widest difference in true or in false positive rate, or NaN if a group lacks a class."""
    return odds_rates(predictions, labels, groups, classes).gap()[0]


def _positive(classes: int) -> Integers:
    return np.arange(1 if classes == 2 else 0, classes)


def _counts(
    predictions: ArrayLike,
    labels: ArrayLike | None,
    groups: ArrayLike,
    classes: int,
    expected_groups: Expected = None,
) -> Integers:
    """Count the rows by [label, prediction, group]. Without labels, every row has label 0."""
    decided = _finite("predictions", predictions)
    if decided.ndim != 1 or not np.isin(decided, np.arange(classes)).all():
        choices = "0 or 1 unless `classes` is given" if classes == 2 else f"0 to {classes - 1}"
        raise ValueError(f"predictions must hold one decision for each row: {choices}")
    cells = decided.astype(np.intp)
    if labels is not None:
        cells += classes * _class_indices("labels", labels, len(cells), classes)
    members = group_members(groups, len(cells))
    for group in () if expected_groups is None else expected_groups:
        members.setdefault(_as_array(group).item(), cells[:0])
    counts = np.zeros((classes**2, len(members)), dtype=np.intp)
    for group, rows in enumerate(members.values()):
        counts[:, group] = np.bincount(cells[rows], minlength=classes**2)
    return counts.reshape(classes, classes, len(members))


@cache
def compared_pairs(groups: int, cycles: int = 2) -> tuple[tuple[int, int], ...]:
    """Return the pairs of groups to average a divergence over: all, or for many groups a sample.

    The sample joins the neighbours in at least `cycles` shuffled cycles through all the groups. So
    it grows only linearly, every group counts equally, and no group can differ unnoticed. Training
    needs two cycles: along a single one, the groups could drift far apart in small steps.
    """
    if groups <= FEW_GROUPS:
        return tuple(combinations(range(groups), 2))
    random = np.random.default_rng(0)
    count = max(cycles, math.comb(FEW_GROUPS, 2) // groups)
    orders = [random.permutation(groups).tolist() for _ in range(count)]
    return tuple(pair for order in orders for pair in pairwise([*order, order[0]]))


def group_members(groups: ArrayLike, rows: int) -> dict[Hashable, Integers]:
    """The row numbers of each group, in order of first appearance. Labels may be of any kind."""
    labels = _as_array(groups)
    if labels.shape != (rows,):
        raise ValueError(f"groups must hold one label for each of {rows} rows, got {labels.shape}")
    members: dict[Hashable, list[int]] = {}
    for row, label in enumerate(labels.tolist()):
        members.setdefault(label, []).append(row)
    if any(isinstance(label, float) and np.isnan(label) for label in members):
        raise ValueError("groups holds NaN")
    return {label: np.array(numbers) for label, numbers in members.items()}


def _class_indices(name: str, values: ArrayLike, rows: int, classes: int) -> Integers:
    indices = _finite(name, values)
    if indices.shape != (rows,):
        raise ValueError(f"{name} must hold one class for each of {rows} rows, got {indices.shape}")
    if (indices % 1).any() or indices.min(initial=0) < 0 or indices.max(initial=0) >= classes:
        raise ValueError(f"{name} must be whole numbers from 0 to {classes - 1}")
    return indices.astype(np.intp)


def _finite(name: str, values: ArrayLike) -> Floats:
    numbers = _as_array(values).astype(np.float64)
    if not np.isfinite(numbers).all():
        raise ValueError(f"{name} holds NaN or infinite values")
    return numbers


def _as_array(values: Any) -> NDArray[Any]:
    if hasattr(values, "detach"):
        values = values.detach().cpu()
        # numpy has no bfloat16.
        values = (values.double() if values.is_floating_point() else values).numpy()
    return np.asarray(values)
