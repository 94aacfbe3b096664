"""Post-processors that recalibrate any row: temperature, Platt and isotonic scaling."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import logit

from dmharness import Circumstances, PostProcessor, Predictions, Task, metrics

from .forecasts import Floats, kind_of


class Temperature(PostProcessor):
    """Divides the logits, or multiplies a regression's deviation, by one fitted number."""

    name = "temperature"
    suits = ("calibration",)

    def fit(self, held_out: Predictions, task: Task) -> dict[str, float]:
        return {"temperature": kind_of(held_out.labels).temperature(held_out)}

    def apply(self, fitted: dict[str, float], rows: Predictions) -> ArrayLike:
        return kind_of(rows.labels).scaled(rows, fitted["temperature"]).logits


class _OfLogOdds(PostProcessor):
    suits = ("calibration",)

    @classmethod
    def unsuited(cls, table: Circumstances) -> str:
        return "" if table.classes == 2 else "needs two classes"


class Platt(_OfLogOdds):
    """Gives the log odds a fitted slope and intercept."""

    name = "platt"

    def fit(self, held_out: Predictions, task: Task) -> dict[str, float]:
        line = metrics.fit_platt(held_out.logits, held_out.labels, weights=held_out.weights)
        return dict(zip(("slope", "intercept"), line, strict=True))

    def apply(self, fitted: dict[str, float], rows: Predictions) -> ArrayLike:
        return np.outer(fitted["slope"] * _log_odds(rows) + fitted["intercept"], [0, 1])


class Isotonic(_OfLogOdds):
    """Maps the log odds to the frequencies of an isotonic regression."""

    name = "isotonic"

    def fit(self, held_out: Predictions, task: Task) -> dict[str, Any]:
        from sklearn.isotonic import IsotonicRegression

        # The ends of the curve are often 0 and 1, at which a single error would cost without limit.
        edge = 1 / (len(held_out.labels) + 2)
        curve = IsotonicRegression(y_min=edge, y_max=1 - edge)
        curve.fit(_log_odds(held_out), held_out.labels, held_out.weights)
        return {"log_odds": curve.X_thresholds_, "frequencies": curve.y_thresholds_}

    def apply(self, fitted: dict[str, Any], rows: Predictions) -> ArrayLike:
        frequencies = np.interp(_log_odds(rows), fitted["log_odds"], fitted["frequencies"])
        return np.outer(logit(frequencies), [0, 1])


def _log_odds(rows: Predictions) -> Floats:
    return np.asarray(rows.logits[:, 1] - rows.logits[:, 0])
