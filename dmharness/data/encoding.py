"""Features as float32 inputs, by an encoding fitted on training rows alone."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from dmharness.contracts.data import Rows
from dmharness.errors import DataError

Encoder = Callable[[Any], NDArray[np.float32]]

RAMPS = 6
JUMPS = 26
MIN_ROWS_BESIDE_JUMP = 5
MIN_BITS_PER_JUMP = 3.0
"""What a threshold must tell about the labels of all training rows together."""


def _numbers(column: "pd.Series[Any]") -> NDArray[np.float64]:
    values = np.asarray(column.astype(np.float64))
    if np.isinf(values).any():
        raise DataError(f"the column '{column.name}' has infinite values")
    return values


def _piecewise_linear(
    training: "pd.Series[Any]", labels: NDArray[np.int64], distinct_values: int
) -> Encoder:
    """Ramps between quantiles (Gorishniy et al. 2022) carry a column's trend. Steps at the
    thresholds of a decision tree carry its jumps, such as single amounts of a capital gain."""
    from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

    ramps, jumps = (min(count, distinct_values - 1) for count in (RAMPS, JUMPS))
    known, ranks = np.unique(_numbers(training), return_inverse=True)
    edges = np.unique(np.quantile(known[ranks], np.linspace(0, 1, ramps + 1)))
    # The tree sees ranks, because it rounds its input to float32.
    real = labels.dtype.kind == "f"
    labels = (labels - labels.mean()) / (labels.std() or 1) if real else labels
    tree = (DecisionTreeRegressor if real else DecisionTreeClassifier)(
        criterion="squared_error" if real else "entropy",
        max_leaf_nodes=max(jumps + 1, 2),
        min_samples_leaf=MIN_ROWS_BESIDE_JUMP,
        min_impurity_decrease=MIN_BITS_PER_JUMP / len(ranks),
        random_state=0,
    ).fit(ranks[:, None], labels)
    cuts = np.sort(tree.tree_.threshold[tree.tree_.feature >= 0])
    thresholds = np.interp(cuts, np.arange(len(known)), known)

    def encode(column: "pd.Series[Any]") -> NDArray[np.float32]:
        values, rows = np.unique(_numbers(column), return_inverse=True)
        codes = np.zeros((len(values), ramps + jumps), dtype=np.float32)
        codes[:, : len(edges) - 1] = ((values[:, None] - edges[:-1]) / np.diff(edges)).clip(0, 1)
        codes[:, ramps : ramps + len(thresholds)] = values[:, None] > thresholds
        return codes[rows]

    return encode


def _imputed(
    training: "pd.Series[Any]", labels: NDArray[np.int64], distinct_values: int
) -> Encoder:
    median = float(training.median()) if training.notna().any() else 0.0
    encode = _piecewise_linear(training.astype(np.float64).fillna(median), labels, distinct_values)
    return lambda column: np.c_[encode(column.astype(np.float64).fillna(median)), column.isna()]


def _one_hot(training: "pd.Series[Any]", distinct_values: int) -> Encoder:
    """A category that training never saw is all zeros."""
    categories = pd.Index(sorted(training.unique(), key=str))
    units = np.eye(distinct_values + 1, distinct_values, dtype=np.float32)
    return lambda column: units[categories.get_indexer(pd.Index(column))]


def fit_encoder(rows: Rows, training: NDArray[np.bool_]) -> Encoder:
    """Tables become centred ramps, steps and indicators. Arrays are standardised as a whole.

    Rows outside `training` only size the encoding, by adding inputs that are always 0: the seeds
    of a stack split the rows differently, yet must agree on the width.
    """
    features = rows.features
    if not isinstance(features, pd.DataFrame):
        fitted = features[training]
        mean, deviation = float(fitted.mean()), float(fitted.std()) or 1.0
        return lambda array: np.asarray((array - mean) / deviation, dtype=np.float32)

    columns = {}
    for name, column in features.items():
        distinct = column.nunique(dropna=False)
        if column.dtype.kind in "iuf":
            numeric = _imputed if column.hasnans else _piecewise_linear
            columns[name] = numeric(column[training], rows.labels[training], distinct)
        else:
            columns[name] = _one_hot(column[training], distinct)

    def uncentred(frame: pd.DataFrame) -> NDArray[np.float32]:
        return np.hstack([encode(frame[name]) for name, encode in columns.items()])

    centre = uncentred(features[training]).mean(0, dtype=np.float64).astype(np.float32)
    return lambda frame: uncentred(frame) - centre
