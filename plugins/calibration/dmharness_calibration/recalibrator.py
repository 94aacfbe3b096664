"""What can be done to the scores of a model that the user already has: a small head, or nothing."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from pydantic import PositiveInt
from scipy.special import softmax
from torch import Tensor, nn

from dmharness import Circumstances, Estimator, Model, Setup, Split
from dmharness.contracts.model import Width
from dmharness.metrics import SMALLEST_PROBABILITY
from dmharness.training.layers import perceptron

KNOTS = (1.0, 2.0, 4.0, 8.0)
"""The map of two classes' log odds can bend at 0, and at these distances on either side."""
BEND = 0.25
"""A segment's own slope learns at this share of the pace of the slope that all share."""
LARGEST_LOG_SCALE = 8.0
LONGEST_GAP = -math.log(SMALLEST_PROBABILITY)


def _shifted(inputs: Tensor) -> Tensor:
    """Return the logits less their largest. Past LONGEST_GAP, a gap grows only by its logarithm.

    Naive Bayes gives gaps of hundreds, and a few such mistakes would decide the whole fit.
    """
    gaps = inputs.amax(2, keepdim=True) - inputs
    return -(gaps.clamp(max=LONGEST_GAP) + (gaps - LONGEST_GAP).relu().log1p())


def _needs_scores(table: Circumstances) -> str:
    return "needs `logits` or `probabilities`" if table.is_scores is False else ""


class Recalibrator(Model):
    """Gives each row two temperatures, or maps two classes' log odds monotonically."""

    name = "recalibrator"
    replayable = rowwise = True

    class Options(Model.Options):
        hidden: tuple[Width, ...] = (32,)
        """The widths of the hidden layers."""
        top: PositiveInt = 10
        """A row's temperatures depend on this many of its largest log-probabilities."""

        def keys_without_effect(self, table: Circumstances) -> dict[str, str]:
            cause = "two classes have one map for all rows"
            return {"model.top": cause, "model.hidden": cause} if table.classes == 2 else {}

    def __init__(self, options: Sequence[Options], setup: Setup) -> None:
        super().__init__(options, setup)
        self._binary, self._top = setup.classes == 2, min(options[0].top, setup.classes)
        widths = [1] if self._binary else [self._top, *options[0].hidden]
        self.trunk: nn.Module = perceptron(widths, setup.randomness, activate_last=True)
        edges = torch.tensor([0, *KNOTS, torch.inf], device=setup.randomness.device)
        self._starts, self._lengths = edges[:-1], edges.diff()
        self.head_width = 2 + 2 * len(self._starts) if self._binary else 2

    def forward(self, inputs: Tensor) -> Tensor:
        if self._binary:
            # The head then gives the same map to every row, which keeps it increasing.
            return torch.zeros_like(inputs[:, :, :1])
        surprisals = -_shifted(inputs).log_softmax(2).topk(self._top, dim=2).values
        hidden: Tensor = self.trunk(surprisals.log1p() - 1.5)
        return hidden

    def logits(self, inputs: Tensor, head: Tensor) -> Tensor:
        scales = head[:, :, :2].clamp(-LARGEST_LOG_SCALE, LARGEST_LOG_SCALE).exp()
        scale, shifted = scales[:, :, :1], _shifted(inputs)
        if not self._binary:
            # The lead has a temperature of its own. One for all would have to leave the confidence
            # wrong, to give the right class enough probability where it is far down the list.
            # The largest logit is exactly 0, so no rounding can let another overtake it.
            lead = shifted.maximum(shifted.topk(2, dim=2).values[:, :, 1:])
            return lead * scale + (shifted - lead) * scales[:, :, 1:]
        odds = shifted[:, :, 1:] - shifted[:, :, :1]
        above, below = (
            (side - self._starts).clamp(min=0).minimum(self._lengths) for side in (odds, -odds)
        )
        slopes = scale * (BEND * head[:, :, 2:]).exp()
        mapped = head[:, :, 1:2] + (slopes * torch.cat([above, -below], 2)).sum(2, keepdim=True)
        return torch.cat([torch.zeros_like(mapped), mapped], 2)

    @classmethod
    def unsuited(cls, table: Circumstances) -> str:
        return _needs_scores(table)


class GivenScores(Estimator):
    """The user's scores as they are, which a post-processor such as `temperature` may follow."""

    name = "given-scores"
    suits = ("calibration",)
    instant = True

    def fit(self, train: Split, validation: Split, classes: int) -> dict[str, Any]:
        return {}

    def predict_proba(self, fitted: Any, inputs: NDArray[np.float32]) -> ArrayLike:
        return np.asarray(softmax(inputs.astype(np.float64), axis=1))

    @classmethod
    def unsuited(cls, table: Circumstances) -> str:
        return _needs_scores(table)
