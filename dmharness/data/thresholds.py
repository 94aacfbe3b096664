"""The values of a numeric column at which the label jumps."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

MOST_CANDIDATES = 1024
MIN_ROWS_BESIDE_JUMP = 5
MIN_BITS_PER_JUMP = 3.0
"""What a threshold must tell about the labels of all rows together."""


def thresholds(values: NDArray[np.float64], labels: NDArray[Any], most: int) -> list[float]:
    """Those of a decision tree on this column alone, in ascending order.

    The tree sees a weighted row for each bin of values and class. That is far quicker than every
    row, and it spares the values the tree's rounding to float32.
    """
    real = labels.dtype.kind == "f"
    labelled = ~np.isnan(labels) if real else labels >= 0
    values, labels = values[labelled], labels[labelled]
    if not most or len(values) <= 2 * MIN_ROWS_BESIDE_JUMP:
        return []
    from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

    known, counts = np.unique(values, return_counts=True)
    if len(known) > MOST_CANDIDATES:
        # By the middle of its run of rows, so that a common value has a bin to itself.
        quantiles = (counts.cumsum() - counts / 2) * MOST_CANDIDATES // len(values)
        firsts = np.flatnonzero(np.diff(quantiles)) + 1
    else:
        firsts = np.arange(1, len(known))
    candidates = known[firsts - 1] / 2 + known[firsts] / 2
    bins = np.searchsorted(known[firsts], values, side="right")

    limits = {
        "max_leaf_nodes": most + 1,
        "min_weight_fraction_leaf": (MIN_ROWS_BESIDE_JUMP - 0.5) / len(values),
        "random_state": 0,
    }
    gain = MIN_BITS_PER_JUMP / len(values)
    if real:
        weights = np.bincount(bins)
        standardised = (labels - labels.mean()) / (labels.std() or 1)
        bins, targets = np.arange(len(weights)), np.bincount(bins, standardised) / weights
        # For Gaussian labels, a small fall in the variance is worth 1 / (2 ln 2) as many bits.
        tree = DecisionTreeRegressor(min_impurity_decrease=2 * math.log(2) * gain, **limits)
    else:
        classes = int(labels.max()) + 1
        pairs, weights = np.unique(bins * classes + labels, return_counts=True)
        bins, targets = np.divmod(pairs, classes)
        tree = DecisionTreeClassifier(criterion="entropy", min_impurity_decrease=gain, **limits)
    nodes = tree.fit(bins[:, None], targets, sample_weight=weights).tree_
    return sorted(candidates[nodes.threshold[nodes.feature >= 0].astype(int)].tolist())
