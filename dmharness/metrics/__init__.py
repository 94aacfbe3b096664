"""Task metrics on arrays, lists or tensors. Importing this package does not import torch."""

from dmharness.metrics.classification import (
    Reliability,
    accuracy,
    brier,
    classwise_ece,
    ece,
    fit_temperature,
    nll,
    reliability,
    top_label_ece,
)
from dmharness.metrics.disparity import (
    Rates,
    dp_gap,
    dp_ratio,
    equal_opportunity_gap,
    equalized_odds_gap,
    odds_rates,
    opportunity_rates,
    parity_rates,
)
from dmharness.metrics.inputs import group_members
from dmharness.metrics.regression import (
    fit_deviation_scale,
    gaussian_nll,
    quantile_coverage,
    quantile_error,
    rmse,
)

__all__ = [
    "Rates",
    "Reliability",
    "accuracy",
    "brier",
    "classwise_ece",
    "dp_gap",
    "dp_ratio",
    "ece",
    "equal_opportunity_gap",
    "equalized_odds_gap",
    "fit_deviation_scale",
    "fit_temperature",
    "gaussian_nll",
    "group_members",
    "nll",
    "odds_rates",
    "opportunity_rates",
    "parity_rates",
    "quantile_coverage",
    "quantile_error",
    "reliability",
    "rmse",
    "top_label_ece",
]
