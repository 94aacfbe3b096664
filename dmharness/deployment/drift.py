"""Saying which columns of new rows are unlike the rows that a model was trained on."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dmharness.data.encoders import Encoder, TableEncoder
from dmharness.data.own.names import quoted

LEAST_RISE = 0.01
STANDARD_ERRORS = 4.0
"""Every column of every prediction is tested, so chance must very rarely raise the alarm."""
MOST_ARRAY_COLUMNS = 20


class Drift:
    """Counts the values that are out of range, unseen or missing, block by block."""

    def __init__(self, encoder: Encoder) -> None:
        self._fitted, self._rows = encoder.arrays, 0
        self._counts = np.zeros((2, *encoder.arrays["missing_share"].shape))
        self._columns = encoder.columns if isinstance(encoder, TableEncoder) else None
        self._low = encoder.arrays["low"]
        if self._columns is not None:
            # A category without an indicator is read as -1.
            self._low = np.where([k is None for k in self._columns.values()], self._low, 0)

    def observe(self, values: NDArray[Any]) -> None:
        """`values` come from the encoder's reader."""
        self._rows += len(values)
        self._counts[0] += ((values < self._low) | (values > self._fitted["high"])).sum(0)
        self._counts[1] += np.isnan(values).sum(0)

    def findings(self) -> list[str]:
        """A phrase for each column in which such values are clearly commoner than in training."""
        if not self._counts.any():
            return []
        fitted, trained = self._fitted, float(self._fitted["rows"][0])
        shares = self._counts.reshape(2, -1) / self._rows
        usual = np.zeros_like(shares)
        usual[0], usual[1] = fitted.get("pooled_share", 0), fitted["missing_share"].ravel()
        # By chance, a new row is the lowest or the highest of all about this often.
        usual[0] += 2 / (trained + 1)
        if self._columns is None and (len(self._low) == 1 or len(self._low) > MOST_ARRAY_COLUMNS):
            whole = self._unusual(shares.mean(1), usual.mean(1), trained)
            if whole.any() or len(self._low) == 1:
                ends = self._low.min(), fitted["high"].max()
                return ["of all values, " + _phrase(shares.mean(1), whole, ends)] * int(whole.any())
        unusual = self._unusual(shares, usual, trained)
        columns = self._columns or dict.fromkeys(f"x{index}" for index in range(shares.shape[1]))
        return [
            f"in {quoted(name)}, "
            + _phrase(shares[:, at], unusual[:, at], (self._low[at], fitted["high"][at]), kept)
            for at, (name, kept) in enumerate(columns.items())
            if unusual[:, at].any()
        ]

    def _unusual(self, shares: NDArray[Any], usual: NDArray[Any], trained: float) -> NDArray[Any]:
        usual = usual.clip(0, 1)
        error = np.sqrt(usual * (1 - usual) * (1 / self._rows + 1 / trained))
        least = np.maximum(LEAST_RISE, np.minimum(usual, 1 - usual) / 4)
        return np.asarray(shares - usual > least + STANDARD_ERRORS * error)


def _phrase(
    shares: NDArray[Any],
    unusual: NDArray[Any],
    ends: tuple[float, float],
    categories: tuple[str, ...] | None = None,
) -> str:
    odd = "out of range" + (" ({:.6g} to {:.6g})".format(*ends) if math.isfinite(sum(ends)) else "")
    if categories is not None:
        odd = "unseen (categories that the model does not know)"
    found = zip(shares, (odd, "missing"), unusual, strict=True)
    return " and ".join(f"{share:.0%} are {what}" for share, what, flagged in found if flagged)
