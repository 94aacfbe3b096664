"""Adversarial matching (Ganin et al. 2016): a critic learns to tell the groups apart.

With G groups weighted equally, the critic's cross-entropy CE gives a lower bound:

    log G - CE <= JSD

The model descends -log(1 - critic's probability of the true group) instead of -CE, whose
gradient vanishes just when the critic is winning.
"""

import math
from collections.abc import Sequence
from typing import Annotated

import torch
from pydantic import Field, PositiveInt
from torch import Tensor

from dmharness import hookimpl
from dmharness.contracts.method import Cloud, Method, Setup
from dmharness.contracts.options import Search
from dmharness.training.layers import perceptron


class Adversarial(Method):
    """A group classifier, and the non-saturating loss against it."""

    name = "adversarial"

    class Options(Method.Options):
        weight: Annotated[float, Field(ge=0), Search(0.03, 10.0)] = 1.0
        hidden: tuple[PositiveInt, ...] = (64, 64)

    def __init__(self, options: Sequence[Options], setup: Setup) -> None:
        super().__init__(options, setup)
        widths = [setup.dimension, *options[0].hidden, setup.groups]
        self.critic: torch.nn.Module = perceptron(widths, setup.randomness)
        # Clouds have a norm of about 1, while the initial weights expect that of each coordinate.
        self.gain = math.sqrt(setup.dimension)

    def _log_probabilities(self, clouds: Sequence[Cloud]) -> Sequence[Tensor]:
        """For each cloud [R, groups, n], what the critic makes of its points."""
        logits = self.critic(self.gain * torch.cat([cloud.points for cloud in clouds], 1))
        sizes = [cloud.points.shape[1] for cloud in clouds]
        return torch.split(logits.mT.log_softmax(1), sizes, dim=2)

    def critic_loss(self, clouds: Sequence[Cloud]) -> Tensor:
        guesses = self._log_probabilities(clouds)
        own = [cloud.mean(guesses[group][:, group]) for group, cloud in enumerate(clouds)]
        return -torch.stack(own).mean(0)

    def penalty(self, clouds: Sequence[Cloud]) -> Tensor:
        mistaken = [
            clouds[group].mean(torch.cat([guess[:, :group], guess[:, group + 1 :]], 1).logsumexp(1))
            for group, guess in enumerate(self._log_probabilities(clouds))
        ]
        return -torch.stack(mistaken).mean(0)

    def divergence(self, clouds: Sequence[Cloud]) -> Tensor:
        # A critic that does worse than chance has been outrun; that is no sign of a better match.
        return (math.log(len(clouds)) - self.critic_loss(clouds)).clamp(min=0)


@hookimpl
def dmharness_methods() -> list[type[Method]]:
    return [Adversarial]
