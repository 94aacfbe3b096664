"""Information maximisation, the loss of SHOT (Liang et al. 2020) without its pseudo-labels."""

import math
from typing import Annotated

from pydantic import Field
from torch import Tensor

import dmharness
from dmharness import Search, Step

from .bases import TargetLoss, entropy


class InformationMaximisation(TargetLoss):
    """Makes each target prediction confident, and their mean spread over all classes."""

    name = "information-maximisation"

    class Options(dmharness.Options):
        weight: Annotated[float, Field(ge=0), Search(0.03, 1.0)] = 0.3

    def term(self, logits: Tensor, step: Step) -> Tensor:
        log_probs = logits.log_softmax(2)
        log_mean = log_probs.logsumexp(1) - math.log(logits.shape[1])
        return entropy(log_probs).mean(1) - entropy(log_mean)
