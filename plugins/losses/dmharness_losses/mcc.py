"""Minimum class confusion (Jin et al. 2020)."""

from collections.abc import Sequence
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

import dmharness
from dmharness import Search, Setup, Step

from .bases import TargetLoss, entropy


class MinimumClassConfusion(TargetLoss):
    """Penalises pairs of classes that the same target rows are given to."""

    name = "mcc"

    class Options(dmharness.Options):
        weight: Annotated[float, Field(ge=0), Search(0.1, 3.0)] = 1.0
        temperature: Annotated[float, Field(gt=0), Search(1.5, 4.0)] = 2.5
        """It divides the logits, so that a confident row still shows its second choice."""

    def __init__(self, options: Sequence[Options], setup: Setup) -> None:
        super().__init__(options, setup)
        self.temperature = setup.per_replica([each.temperature for each in options])[:, None, None]

    def term(self, logits: Tensor, step: Step) -> Tensor:
        log_probs = (logits / self.temperature).log_softmax(2)
        certainty = 1 + torch.exp(-entropy(log_probs.detach()))[:, :, None]
        # A class's row of the confusion matrix, once normalised, is a mean of the predictions in
        # which each counts by its certainty and by its probability of that class. Only the diagonal
        # is needed, and a softmax cannot divide by 0 where no row is given the class.
        shares = (certainty.log() + log_probs).softmax(1)
        return 1 - (shares * log_probs.exp()).sum(1).mean(1)
