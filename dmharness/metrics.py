"""Task metrics on arrays, lists or tensors. Importing this module does not import torch."""

from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

Floats = NDArray[np.float64]
Integers = NDArray[np.intp]

# Wide enough for a softmax that was rounded to half precision.
PROBABILITY_TOLERANCE = 1e-2
SMALLEST_PROBABILITY = 1e-12
TEMPERATURE_BOUNDS = (1e-2, 1e2)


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
    if not isinstance(bins, int | np.integer) or bins < 1:
        raise ValueError(f"bins must be a positive integer, got {bins}")
    forecast, truth = _forecast(probs, labels)
    confidence = forecast.max(1)
    index = np.minimum((confidence * bins).astype(np.intp), bins - 1)
    count = np.bincount(index, minlength=bins)
    divisor = np.where(count > 0, count, np.nan)
    return Reliability(
        count,
        np.bincount(index, confidence, bins) / divisor,
        np.bincount(index, forecast.argmax(1) == truth, bins) / divisor,
    )


def ece(probs: ArrayLike, labels: ArrayLike, bins: int = 15) -> float:
    """Top-label expected calibration error: the mean gap between confidence and accuracy."""
    table = reliability(probs, labels, bins)
    gaps = np.abs(table.confidence - table.accuracy)
    return float(np.nansum(table.count * gaps) / table.count.sum())


def dp_ratio(
    predictions: ArrayLike, groups: ArrayLike, *, expected_groups: Iterable[Hashable] | None = None
) -> float:
    """The lowest group's rate of positive predictions over the highest's. Predictions are 0 or 1.

    NaN if no prediction is positive, there is only one group, or an expected group is absent.
    """
    lowest, highest = _extreme_rates(predictions, groups, expected_groups)
    return lowest / highest if highest > 0 else np.nan


def dp_gap(
    predictions: ArrayLike, groups: ArrayLike, *, expected_groups: Iterable[Hashable] | None = None
) -> float:
    """The highest group's rate of positive predictions less the lowest's. Predictions are 0 or 1.

    NaN if there is only one group, or an expected group is absent.
    """
    lowest, highest = _extreme_rates(predictions, groups, expected_groups)
    return highest - lowest


def fit_temperature(logits: ArrayLike, labels: ArrayLike) -> float:
    """The T between 0.01 and 100 for which softmax(logits / T) has the least NLL."""
    from scipy.optimize import minimize_scalar  # slow to import, and only needed here

    scores, truth = _scores_and_labels("logits", logits, labels)
    scores = scores - scores.max(1, keepdims=True)
    if not scores.any():
        return 1.0
    mean_of_label = scores[np.arange(len(truth)), truth].mean()

    def loss(log_temperature: float) -> float:
        sharpness = np.exp(-log_temperature)
        return float(np.log(np.exp(scores * sharpness).sum(1)).mean() - mean_of_label * sharpness)

    best = minimize_scalar(loss, bounds=np.log(TEMPERATURE_BOUNDS), method="bounded")
    return float(np.exp(best.x))


def group_members(groups: ArrayLike, rows: int) -> dict[Hashable, Integers]:
    """The row numbers of each group, in order of first appearance. Labels may be of any kind."""
    labels = _array(groups)
    if labels.shape != (rows,):
        raise ValueError(f"groups must hold one label for each of {rows} rows, got {labels.shape}")
    members: dict[Hashable, list[int]] = {}
    for row, label in enumerate(labels.tolist()):
        members.setdefault(label, []).append(row)
    if any(isinstance(label, float) and np.isnan(label) for label in members):
        raise ValueError("groups holds NaN")
    return {label: np.array(numbers) for label, numbers in members.items()}


def _extreme_rates(
    predictions: ArrayLike, groups: ArrayLike, expected_groups: Iterable[Hashable] | None
) -> tuple[float, float]:
    decisions = _finite("predictions", predictions)
    if decisions.ndim != 1 or not np.isin(decisions, (0, 1)).all():
        raise ValueError("predictions must hold one decision, 0 or 1, for each row")
    members = group_members(groups, len(decisions))
    expected = [] if expected_groups is None else [_array(one).item() for one in expected_groups]
    if len(members) < 2 or any(group not in members for group in expected):
        return np.nan, np.nan
    rates = [float(decisions[rows].mean()) for rows in members.values()]
    return min(rates), max(rates)


def _forecast(probs: ArrayLike, labels: ArrayLike) -> tuple[Floats, Integers]:
    forecast, truth = _scores_and_labels("probs", probs, labels)
    if max(-forecast.min(), np.abs(forecast.sum(1) - 1).max()) > PROBABILITY_TOLERANCE:
        raise ValueError("probs must be non-negative and sum to 1 in each row; softmax any logits")
    return forecast.clip(0, 1), truth


def _scores_and_labels(name: str, scores: ArrayLike, labels: ArrayLike) -> tuple[Floats, Integers]:
    table, truth = _finite(name, scores), _finite("labels", labels)
    if table.ndim != 2 or table.size == 0:
        raise ValueError(f"{name} must have shape [n, classes] with n > 0, got {table.shape}")
    rows, classes = table.shape
    if truth.shape != (rows,):
        raise ValueError(f"labels must hold one class for each of {rows} rows, got {truth.shape}")
    if not np.isin(truth, np.arange(classes)).all():
        raise ValueError(f"labels must be whole numbers from 0 to {classes - 1}")
    return table, truth.astype(np.intp)


def _finite(name: str, values: ArrayLike) -> Floats:
    numbers = _array(values).astype(np.float64)
    if not np.isfinite(numbers).all():
        raise ValueError(f"{name} holds NaN or infinite values")
    return numbers


def _array(values: Any) -> NDArray[Any]:
    if hasattr(values, "detach"):
        values = values.detach().cpu()
        # numpy has no bfloat16.
        values = (values.double() if values.is_floating_point() else values).numpy()
    return np.asarray(values)
