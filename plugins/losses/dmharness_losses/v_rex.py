"""Variance risk extrapolation (Krueger et al. 2021)."""

from typing import Annotated

from pydantic import Field
from torch import Tensor

import dmharness
from dmharness import Search, Step

from .bases import GroupLoss


class VREx(GroupLoss):
    """Penalises the variance of the sources' task losses."""

    name = "v-rex"
    suits = ("adaptation", "generalisation")

    class Options(dmharness.Options):
        weight: Annotated[float, Field(ge=0), Search(0.1, 100.0)] = 10.0

    def loss(self, step: Step) -> Tensor:
        risks, shares = self.risks(step)
        equal = (shares > 0) / (shares > 0).sum(1, keepdim=True)
        gaps = risks - (equal * risks).sum(1, keepdim=True)
        return step.task_loss + step.weight * (equal * gaps.square()).sum(1)
