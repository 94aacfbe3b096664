"""Self-training on pseudo-labels (Lee 2013), with a threshold on their confidence."""

from collections.abc import Sequence
from typing import Annotated

from pydantic import Field
from torch import Tensor

import dmharness
from dmharness import Search, Setup, Step

from .bases import TargetLoss


class SelfTraining(TargetLoss):
    """Trains on the model's own confident predictions for the target, as if they were labels."""

    name = "self-training"

    class Options(dmharness.Options):
        weight: Annotated[float, Field(ge=0), Search(0.03, 1.0)] = 0.1
        threshold: Annotated[float, Field(ge=0, lt=1), Search(0.7, 0.99)] = 0.9
        """The probability that a prediction must exceed to become a label."""

    def __init__(self, options: Sequence[Options], setup: Setup) -> None:
        super().__init__(options, setup)
        self.threshold = setup.per_replica([each.threshold for each in options])[:, None]

    def term(self, logits: Tensor, step: Step) -> Tensor:
        log_confidence = logits.log_softmax(2).max(2).values
        return -(log_confidence * (log_confidence.exp() > self.threshold)).mean(1)
