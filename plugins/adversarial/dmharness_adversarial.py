"""Adversarial matching (Ganin et al. 2016): a critic learns to tell the groups apart.

With G groups weighted equally, the critic's cross-entropy CE gives a lower bound:

    log G - CE <= JSD

The model descends -log(1 - critic's probability of the true group) instead of -CE, whose
gradient vanishes just when the critic is winning. The critic also pays for its slope (Mescheder
et al. 2018); without that, it and the model chase each other in circles at high weights.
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

SLOPE_POINTS = 64
"""From each cloud. They stand in random order, and the penalty needs no precision."""


class Adversarial(Method):
    """A group classifier, and the non-saturating loss against it."""

    name = "adversarial"
    replayable = True

    class Options(Method.Options):
        weight: Annotated[float, Field(ge=0), Search(0.05, 100.0)] = 0.5
        hidden: tuple[PositiveInt, ...] = (64, 64)
        slope_penalty: Annotated[float, Field(ge=0)] = 0.02

    def __init__(self, options: Sequence[Options], setup: Setup) -> None:
        super().__init__(options, setup)
        widths = [setup.dimension, *options[0].hidden, setup.groups]
        self.critic: torch.nn.Module = perceptron(widths, setup.randomness, leak=0.2)
        self.slope_penalty = setup.per_replica([replica.slope_penalty for replica in options])
        # Clouds have a norm of about 1, while the initial weights expect that of each coordinate.
        self.gain, self.dtype = math.sqrt(setup.dimension), setup.dtype

    def _inputs(self, points: Sequence[Tensor]) -> Tensor:
        return self.gain * torch.cat([part.to(self.dtype) for part in points], 1)

    def _log_probabilities(self, clouds: Sequence[Cloud]) -> Sequence[Tensor]:
        """For each cloud [R, groups, n], what the critic makes of its points."""
        logits = self.critic(self._inputs([cloud.points for cloud in clouds])).float()
        sizes = [cloud.points.shape[1] for cloud in clouds]
        return torch.split(logits.mT.log_softmax(1), sizes, dim=2)

    def lower_bound(self, clouds: Sequence[Cloud]) -> Tensor:
        """On the JSD [R], in nats, if the critic was not trained on these points."""
        guesses = self._log_probabilities(clouds)
        own = [cloud.mean(guesses[group][:, group]) for group, cloud in enumerate(clouds)]
        return math.log(len(clouds)) + torch.stack(own).mean(0)

    def critic_loss(self, clouds: Sequence[Cloud]) -> Tensor:
        parts = [cloud.points[:, :SLOPE_POINTS] for cloud in clouds]
        points = self._inputs(parts).requires_grad_()
        logits = torch.split(self.critic(points), [part.shape[1] for part in parts], dim=1)
        # With two groups this is the log odds of each point's own group.
        margins = [2 * (part[:, :, own] - part.mean(2)).sum() for own, part in enumerate(logits)]
        (slopes,) = torch.autograd.grad(margins, points, create_graph=True)
        return self.slope_penalty * slopes.float().square().sum(2).mean(1) - self.lower_bound(
            clouds
        )

    def penalty(self, clouds: Sequence[Cloud]) -> Tensor:
        mistaken = [
            clouds[group].mean(torch.cat([guess[:, :group], guess[:, group + 1 :]], 1).logsumexp(1))
            for group, guess in enumerate(self._log_probabilities(clouds))
        ]
        return -torch.stack(mistaken).mean(0)

    def divergence(self, clouds: Sequence[Cloud]) -> Tensor:
        # A critic that does worse than chance has been outrun; that is no sign of a better match.
        return self.lower_bound(clouds).abs()


@hookimpl
def dmharness_methods() -> list[type[Method]]:
    return [Adversarial]
