"""A fitted estimator, and the form in which it reads rows."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dmharness.contracts.estimator import Estimator
from dmharness.contracts.task import Predictions, Split
from dmharness.metrics import floored_log
from dmharness.preprocessing.lazy import Inputs

ROWS_PER_BLOCK = 1 << 14


@dataclass(frozen=True)
class Estimated:
    estimator: Estimator
    state: Any
    """What its `fit` returned."""
    classes: int
    reads_columns: bool

    @staticmethod
    def of(estimator: Estimator, train: Split, validation: Split, classes: int) -> "Estimated":
        plain = estimator.reads_columns and train.plain_columns is not None
        given = (
            replace(s, inputs=_flat(_source(s, plain)), columns=s.columns if plain else None)
            for s in (train, validation)
        )
        train, validation = given
        return Estimated(estimator, estimator.fit(train, validation, classes), classes, plain)

    def predict(self, split: Split) -> Predictions:
        inputs, name = _source(split, self.reads_columns), self.estimator.name
        logits = np.empty((len(inputs), self.classes))
        for start in range(0, len(inputs), ROWS_PER_BLOCK):
            rows = slice(start, start + ROWS_PER_BLOCK)
            given = self.estimator.predict_proba(self.state, _flat(inputs[rows]))
            probs = checked(given, logits[rows].shape, f"predict_proba of '{name}'")
            if probs.min() < 0 or np.abs(probs.sum(1) - 1).max() > 1e-3:
                raise ValueError(f"'{name}' gave rows that are not probabilities")
            logits[rows] = floored_log(probs)
        # An estimator has no latent, so a task that asks for one gets the logits.
        latent = logits.astype(np.float32)
        return Predictions(split.inputs, logits, latent, split.labels, split.groups)


def _source(split: Split, plain: bool) -> Inputs:
    return split.columns.values if plain and split.columns else split.inputs


def _flat(inputs: Inputs) -> NDArray[np.float32]:
    # It is a copy, because libraries may work in place and other rows share the inputs.
    return np.array(np.asarray(inputs), np.float32, order="C").reshape(len(inputs), -1)


def checked(values: Any, shape: tuple[int, ...], source: str) -> NDArray[np.float64]:
    """Return a plugin's output as an array. Raises ValueError if it is not what was asked for."""
    array = np.asarray(values, dtype=np.float64)
    if array.shape != shape:
        raise ValueError(f"{source} gave the shape {list(array.shape)}, and not {list(shape)}")
    if not np.isfinite(array).all():
        raise ValueError(f"{source} gave NaN or infinite values")
    return array
