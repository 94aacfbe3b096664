"""Metrics of class probabilities."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dmharness.metrics.inputs import Floats, Integers, class_indices, finite

# Wide enough for a softmax that was rounded to half precision.
PROBABILITY_TOLERANCE = 1e-2
SMALLEST_PROBABILITY = 1e-12
TEMPERATURE_BOUNDS = (1e-2, 1e2)
# The rate of a Laplace prior on log T: the nats of total NLL that a factor of e must gain. Its
# corner at T = 1 ignores weak evidence, and its constant slope is soon outweighed by more rows.
TEMPERATURE_PRIOR_RATE = 3.0


class Reliability(NamedTuple):
    """One entry for each confidence bin. An empty bin's confidence and accuracy are NaN."""

    count: Integers  # type: ignore[assignment]  # shadows tuple.count
    confidence: Floats
    accuracy: Floats


def accuracy(probs: ArrayLike, labels: ArrayLike) -> float:
    """The share of rows whose most probable class is the label. `probs` is [n, classes]."""
    forecast, truth = _forecast(probs, labels)
    return float(np.mean(forecast.argmax(1) == truth))


def nll(probs: ArrayLike, labels: ArrayLike) -> float:
    """The mean negative log probability of the label, in nats. A zero counts as 1e-12."""
    forecast, truth = _forecast(probs, labels)
    of_label = forecast[np.arange(len(truth)), truth]
    return float(np.mean(-np.log(np.maximum(of_label, SMALLEST_PROBABILITY))))


def brier(probs: ArrayLike, labels: ArrayLike) -> float:
    """The mean squared distance to the one-hot label, summed over classes: from 0 to 2."""
    forecast, truth = _forecast(probs, labels)
    one_hot = truth[:, None] == np.arange(forecast.shape[1])
    return float(np.square(forecast - one_hot).sum(1).mean())


def reliability(probs: ArrayLike, labels: ArrayLike, bins: int = 15) -> Reliability:
    """Top-label confidence and accuracy in equal bins [low, high); the last also holds 1."""
    forecast, truth = _forecast(probs, labels)
    return _binned(forecast.max(1), forecast.argmax(1) == truth, bins)


def ece(probs: ArrayLike, labels: ArrayLike, bins: int = 15) -> float:
    """Top-label expected calibration error: the mean gap between confidence and accuracy."""
    return _mean_gap(reliability(probs, labels, bins))


def top_label_ece(probs: ArrayLike, labels: ArrayLike, bins: int = 15) -> float:
    """`ece` with bins of its own for each predicted class, so that their errors cannot cancel."""
    forecast, truth = _forecast(probs, labels)
    top, confidence = forecast.argmax(1), forecast.max(1)
    members = (top == predicted for predicted in np.unique(top))
    gaps = (
        rows.mean() * _mean_gap(_binned(confidence[rows], (top == truth)[rows], bins))
        for rows in members
    )
    return float(sum(gaps))


def classwise_ece(probs: ArrayLike, labels: ArrayLike, bins: int = 15) -> float:
    """The mean over classes of the gap between a class's probability and its frequency."""
    forecast, truth = _forecast(probs, labels)
    tables = (_binned(column, truth == index, bins) for index, column in enumerate(forecast.T))
    return float(np.mean([_mean_gap(table) for table in tables]))


def fit_temperature(logits: ArrayLike, labels: ArrayLike) -> float:
    """Return the most probable T for softmax(logits / T), between 0.01 and 100.

    It minimises the total NLL plus 3 |log T|. The NLL alone would send T to 0 on a few rows that
    happen to hold no error, and the first error on new rows would then cost without limit.
    """
    from scipy.optimize import minimize_scalar  # slow to import, and only needed here

    scores, truth = _scores_and_labels("logits", logits, labels)
    scores = scores - scores.max(1, keepdims=True)
    total_of_labels = scores[np.arange(len(truth)), truth].sum()

    def loss(log_temperature: float) -> float:
        sharpness = np.exp(-log_temperature)
        total = np.log(np.exp(scores * sharpness).sum(1)).sum() - total_of_labels * sharpness
        return float(total + TEMPERATURE_PRIOR_RATE * abs(log_temperature))

    # The NLL is convex in 1 / T, so its slope at T = 1 tells on which side the best T lies.
    odds = np.exp(scores)
    overconfident = ((odds * scores).sum(1) / odds.sum(1)).sum() > total_of_labels
    lowest, highest = np.log(TEMPERATURE_BOUNDS)
    side = (0, highest) if overconfident else (lowest, 0)
    best = minimize_scalar(loss, bounds=side, method="bounded")
    return float(np.exp(best.x)) if best.fun < loss(0) else 1.0


def _binned(confidence: Floats, happened: NDArray[np.bool_], bins: int) -> Reliability:
    if not isinstance(bins, int | np.integer) or bins < 1:
        raise ValueError(f"bins must be a positive integer, got {bins}")
    index = np.minimum((confidence * bins).astype(np.intp), bins - 1)
    count = np.bincount(index, minlength=bins)
    divisor = np.where(count > 0, count, np.nan)
    return Reliability(
        count,
        np.bincount(index, confidence, bins) / divisor,
        np.bincount(index, happened, bins) / divisor,
    )


def _mean_gap(table: Reliability) -> float:
    gaps = np.abs(table.confidence - table.accuracy)
    return float(np.nansum(table.count * gaps) / table.count.sum())


def _forecast(probs: ArrayLike, labels: ArrayLike) -> tuple[Floats, Integers]:
    forecast, truth = _scores_and_labels("probs", probs, labels)
    if max(-forecast.min(), np.abs(forecast.sum(1) - 1).max()) > PROBABILITY_TOLERANCE:
        raise ValueError("probs must be non-negative and sum to 1 in each row; softmax any logits")
    return forecast.clip(0, 1), truth


def _scores_and_labels(name: str, scores: ArrayLike, labels: ArrayLike) -> tuple[Floats, Integers]:
    table = finite(name, scores)
    if table.ndim != 2 or table.size == 0:
        raise ValueError(f"{name} must have shape [n, classes] with n > 0, got {table.shape}")
    return table, class_indices("labels", labels, *table.shape)
