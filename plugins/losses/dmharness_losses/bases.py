"""What the losses on a target's predictions share, and what the losses on groups share."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from dmharness import Circumstances, Method, Setup, Step


class TargetLoss(Method):
    """Adds to the task loss a weighted term on the rows that have no label."""

    suits = ("adaptation",)
    matches = False
    replayable = True

    @abstractmethod
    def term(self, logits: Tensor, step: Step) -> Tensor:
        """Return the term [R], given the logits [R, m, classes] of the unlabelled rows."""

    def loss(self, step: Step) -> Tensor:
        logits = step.logits.index_select(1, step.unlabelled)
        return step.task_loss + step.weight * self.term(logits, step)


class GroupLoss(Method):
    """A loss made from the mean task loss of each group that has labels."""

    matches = False
    replayable = True

    def __init__(self, options: Sequence[Any], setup: Setup) -> None:
        super().__init__(options, setup)
        self.groups = torch.arange(setup.groups, device=setup.randomness.device)

    def risks(self, step: Step) -> tuple[Tensor, Tensor]:
        """Return each group's mean loss and its share of the labelled rows, both [R, groups]."""
        members = (step.groups[:, None] == self.groups[:, None]) * step.row_weights
        shares = members.sum(2)
        return (members * step.losses[:, None]).sum(2) / shares.clamp(min=1e-12), shares

    @classmethod
    def unsuited(cls, table: Circumstances) -> str:
        return "needs two groups that have labels" if table.labelled_groups == 1 else ""


def entropy(log_probs: Tensor) -> Tensor:
    """Work from logarithms, which keeps the gradient finite where a probability rounds to 0."""
    return -(log_probs.exp() * log_probs).sum(-1)
