"""Consistency between two views of a row, as in the Pi model (Laine and Aila 2017)."""

from typing import Annotated

from pydantic import Field
from torch import Tensor

import dmharness
from dmharness import Search, Step

from .bases import TargetLoss


class Consistency(TargetLoss):
    """Asks for one prediction under two augmentations of a target row, or two draws of dropout."""

    name = "consistency"
    compares_views = True

    class Options(dmharness.Options):
        weight: Annotated[float, Field(ge=0), Search(0.05, 1.5)] = 0.3

    def term(self, logits: Tensor, step: Step) -> Tensor:
        again = step.second_view()[1].index_select(1, step.unlabelled)
        return (logits.softmax(2) - again.softmax(2)).square().sum(2).mean(1)
