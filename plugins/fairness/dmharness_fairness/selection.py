"""The order of preference among classifiers, given a requirement on the DP ratio."""

import math

CONSTANT = -2.0


def score(accuracy: float, dp_ratio: float, constant_accuracy: float, min_dp_ratio: float) -> float:
    """Accuracy if the requirement is met, else the shortfall, which is negative.

    A classifier that is no better than a constant comes last, however fair it is.
    """
    if math.isnan(dp_ratio) or accuracy <= constant_accuracy:
        return CONSTANT
    return accuracy if dp_ratio >= min_dp_ratio else dp_ratio - min_dp_ratio


def meets(selection_score: float) -> bool:
    return selection_score >= 0
