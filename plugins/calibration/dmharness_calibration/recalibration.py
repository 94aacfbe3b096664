"""The calibration task on the scores of a model that the user already has."""

from typing import ClassVar

import numpy as np

from dmharness import Column, Metrics, Predictions, Problem
from dmharness.metrics import floored_log

from .forecasts import NLL, POSITIVE_ECE, Probabilities
from .options import Condition
from .task import Calibration

NLL_ALLOWANCE = 0.01
SMALLEST_NLL = 1e-6
PRICE_OF_NLL = 5.0
"""In tuning, each 1% of NLL past the limit counts as this many points of calibration error. One
fold's NLL is too noisy for a hard limit, which is applied to all folds together."""


class Recalibration(Calibration):
    """Calibrate the scores of a model that the user already has.

    The best likelihood can leave them badly calibrated, so rows are judged by their calibration
    error. A bound on the NLL rules out the constant forecast, which would otherwise win.
    """

    columns = (Probabilities.error, NLL, Probabilities.sharpness)
    # A temperature serves the NLL, and would undo what was gained in calibration.
    scales: ClassVar[bool] = False
    rivals = ("given-scores", "given-scores+temperature")
    defaults: ClassVar = {
        "model": {"family": "recalibrator", "latent": 8, "dropout": 0.0},
        "train": {"steps": 400, "weight_decay": 0.01},
    }

    class Options(Calibration.Options):
        condition: Condition = "top_label"
        """What is conditioned on when the forecast label is compared with the true one."""

    def columns_for(self, problem: Problem | None) -> tuple[Column, ...]:
        if problem is None:
            return self.columns
        shown = super().columns_for(problem)
        return tuple(dict.fromkeys([_ranking_error(problem.classes), *shown]))

    def selection_rule(self) -> str:
        return (
            "the lowest validation calibration error, by a smooth fit to all trials, with an NLL "
            f"at most {NLL_ALLOWANCE:.0%} above that of the given scores with one temperature"
        )

    def score(self, validation: Predictions) -> float:
        kind, error = Probabilities(), _ranking_error(validation.logits.shape[1])
        excess = kind.nll(validation) / _nll_limits(validation)[0] - 1
        return -kind.errors(validation, "inputs")[error.name] - PRICE_OF_NLL * max(excess, 0)

    def metrics(self, validation: Predictions, test: Predictions) -> Metrics:
        limits = _nll_limits(validation, test)
        names = "validation_nll_limit", "nll_limit"
        return super().metrics(validation, test) | dict(zip(names, limits, strict=True))


def _ranking_error(classes: int) -> Column:
    return POSITIVE_ECE if classes == 2 else Probabilities.error


def _as_given(rows: Predictions) -> Predictions:
    """Return the rows as `given-scores` predicts them. Their inputs are the given logits."""
    probs = rows.with_logits(np.asarray(rows.inputs, np.float64)).probs
    return rows.with_logits(floored_log(probs))


def _nll_limits(validation: Predictions, *others: Predictions) -> list[float]:
    """Return the most NLL that is allowed on each split."""
    kind = Probabilities()
    given = [*map(_as_given, (validation, *others))]
    temperature = kind.temperature(given[0])
    scaled = (kind.nll(kind.scaled(rows, temperature)) for rows in given)
    return [(1 + NLL_ALLOWANCE) * max(nll, SMALLEST_NLL) for nll in scaled]
