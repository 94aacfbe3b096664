"""Metrics of Gaussian forecasts, each given as a mean and a standard deviation for every row."""

import math
from statistics import NormalDist

import numpy as np
from numpy.typing import ArrayLike

from dmharness.metrics.classification import TEMPERATURE_BOUNDS, TEMPERATURE_PRIOR_RATE
from dmharness.metrics.inputs import Floats, finite

LEVELS = np.arange(1, 100) / 100


def rmse(means: ArrayLike, labels: ArrayLike) -> float:
    """The root of the mean squared error."""
    return math.sqrt(np.square(_errors(means, labels)).mean())


def gaussian_nll(means: ArrayLike, deviations: ArrayLike, labels: ArrayLike) -> float:
    """The mean negative log density of the labels, in nats. It depends on their unit."""
    squares = np.square(_standard_errors(means, deviations, labels))
    spread = np.log(finite("deviations", deviations)).mean()
    return float(squares.mean() / 2 + spread + math.log(2 * math.pi) / 2)


def quantile_coverage(
    means: ArrayLike, deviations: ArrayLike, labels: ArrayLike, levels: ArrayLike = LEVELS
) -> Floats:
    """For each level, the share of labels at or under that quantile of their forecast."""
    errors = np.sort(_standard_errors(means, deviations, labels))
    quantiles = [NormalDist().inv_cdf(level) for level in finite("levels", levels)]
    return np.searchsorted(errors, quantiles, side="right") / len(errors)


def quantile_error(means: ArrayLike, deviations: ArrayLike, labels: ArrayLike) -> float:
    """Quantile calibration error: the mean gap between level and coverage, at 1% to 99%."""
    return float(np.abs(quantile_coverage(means, deviations, labels) - LEVELS).mean())


def fit_deviation_scale(means: ArrayLike, deviations: ArrayLike, labels: ArrayLike) -> float:
    """Return the most probable factor on the deviations, between 0.01 and 100.

    It has the prior of `fit_temperature`, so it minimises the total NLL plus 3 |log factor|.
    """
    squares = np.square(_standard_errors(means, deviations, labels))
    # Exact forecasts would gain without limit from a factor of 0, which no prior of constant slope
    # could outweigh. So the rows together count as at least one deviation of error.
    count, total = len(squares), max(float(squares.sum()), 1.0)
    excess = total - count
    if abs(excess) <= TEMPERATURE_PRIOR_RATE:
        return 1.0
    variance = total / (count + math.copysign(TEMPERATURE_PRIOR_RATE, excess))
    return float(np.clip(math.sqrt(variance), *TEMPERATURE_BOUNDS))


def _standard_errors(means: ArrayLike, deviations: ArrayLike, labels: ArrayLike) -> Floats:
    errors, spread = _errors(means, labels), finite("deviations", deviations)
    if spread.shape != errors.shape or spread.min() <= 0:
        raise ValueError(f"deviations must hold one positive number for each of {len(errors)} rows")
    return errors / spread


def _errors(means: ArrayLike, labels: ArrayLike) -> Floats:
    centre, truth = finite("means", means), finite("labels", labels)
    if centre.ndim != 1 or centre.size == 0 or truth.shape != centre.shape:
        shapes = f"{centre.shape} and {truth.shape}"
        raise ValueError(f"means and labels must both have shape [n] with n > 0, got {shapes}")
    return truth - centre
