"""Group distributionally robust optimisation: Algorithm 1 of Sagawa et al. (2020)."""

from collections.abc import Sequence
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

import dmharness
from dmharness import Search, Setup, Step

from .bases import GroupLoss


class GroupDRO(GroupLoss):
    """Minimises the task loss of the group that fares worst."""

    name = "group-dro"
    replaces_task_loss = True

    class Options(dmharness.Options):
        step_size: Annotated[float, Field(ge=0), Search(1e-3, 1.0)] = 0.01
        """The step of exponentiated gradient ascent on the groups' weights."""

    def __init__(self, options: Sequence[Options], setup: Setup) -> None:
        super().__init__(options, setup)
        self.step_size = setup.per_replica([each.step_size for each in options])[:, None]
        self.log_weights = self.step_size.new_zeros(len(options), setup.groups)

    def loss(self, step: Step) -> Tensor:
        losses, shares = self.risks(step)
        if not self.training:
            # The weights move, so early stopping tracks what they converge to.
            return losses.masked_fill(shares == 0, -torch.inf).amax(1)
        self.log_weights += self.step_size * losses.detach()
        return (self.log_weights.masked_fill(shares == 0, -torch.inf).softmax(1) * losses).sum(1)
