"""Consistency between neighbours, as in attracting and dispersing (Yang et al. 2022)."""

from collections.abc import Sequence
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional

import dmharness
from dmharness import Search, Setup, Step

from .bases import TargetLoss

SLOTS = 2048
"""The size of the memory bank. Rows whose numbers differ by a multiple of it share a slot."""


class NeighbourConsistency(TargetLoss):
    """Pulls a target prediction towards its neighbours', and away from the rest of the batch."""

    name = "neighbour-consistency"

    class Options(dmharness.Options):
        weight: Annotated[float, Field(ge=0), Search(0.02, 0.5)] = 0.1
        decay: Annotated[float, Field(ge=0), Search(0.0, 2.0, log=False)] = 1.0
        """The push is multiplied by (1 + 10 progress) to the power of minus this."""
        neighbours: Annotated[int, Field(ge=1, lt=SLOTS)] = 5

    def __init__(self, options: Sequence[Options], setup: Setup) -> None:
        super().__init__(options, setup)
        self.decay = setup.per_replica([each.decay for each in options])
        self.count = options[0].neighbours
        self.latents = self.decay.new_zeros(len(options), SLOTS, setup.dimension)
        self.probs = self.decay.new_zeros(len(options), SLOTS, setup.classes)

    def term(self, logits: Tensor, step: Step) -> Tensor:
        probs = logits.softmax(2)
        pull = (probs * self._neighbours_votes(probs, step)).sum(2)
        push = (probs * (probs.sum(1, keepdim=True) - probs)).sum(2)
        return push.mean(1) * (1 + 10 * step.progress) ** -self.decay - pull.mean(1)

    @torch.no_grad()
    def _neighbours_votes(self, probs: Tensor, step: Step) -> Tensor:
        """Return the sum [R, m, classes] of the remembered predictions of each row's neighbours."""
        latents = functional.normalize(step.latent.index_select(1, step.unlabelled), dim=2)
        slots = step.rows.index_select(1, step.unlabelled)[:, :, None] % SLOTS
        if self.training:
            # Rows that share a slot all write the first one's values, or a GPU would pick any.
            first = (slots == slots.mT).byte().argmax(2, keepdim=True)
            for bank, values in ((self.latents, latents), (self.probs, probs)):
                bank.scatter_(1, slots.expand_as(values), values.take_along_dim(first, 1))
        # Empty slots, and a training row's own, are put below every cosine.
        empty = (self.probs.sum(2) == 0)[:, None]
        cosines = torch.baddbmm(-4.0 * empty, latents, self.latents.mT)
        if self.training:
            cosines.scatter_(2, slots, -5.0)
        nearest = cosines.topk(self.count, sorted=False).indices.flatten(1)[:, :, None]
        votes = self.probs.take_along_dim(nearest, 1)
        return votes.view(*probs.shape[:2], self.count, -1).sum(2)
