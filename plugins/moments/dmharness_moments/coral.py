"""Correlation alignment (Sun and Saenko 2016), with the means as in DomainBed.

    |Cov x - Cov y|² + |E x - E y|²

Without the means, groups could meet it by moving apart: the latent is scaled as a whole, so the
gap between them would take up all its variance and leave both covariances at 0.
"""

from collections.abc import Sequence
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from dmharness.contracts.method import Cloud, Method, Setup
from dmharness.contracts.options import Search

from .summary import MomentMethod


class Coral(MomentMethod):
    """The squared distance between the groups' covariance matrices and means."""

    name = "coral"

    class Options(Method.Options):
        weight: Annotated[float, Field(ge=0), Search(0.05, 40.0)] = 5.0
        means: bool = True

    def __init__(self, options: Sequence[Options], setup: Setup) -> None:
        super().__init__(options, setup)
        self.means = options[0].means

    def moments(self, cloud: Cloud) -> Tensor:
        mean = cloud.mean(cloud.points)[:, None]
        # A fixed centre spares a backward pass through all the points. `drift` is 0, as is the
        # gradient of its square: it restores the centre's part in the second derivative.
        centred, drift = cloud.points - mean.detach(), mean - mean.detach()
        weights = 1 / centred.shape[1] if cloud.weights is None else cloud.weights[:, :, None]
        covariance = (centred.mT @ (centred * weights)).baddbmm(drift.mT, drift, alpha=-1)
        return torch.cat([covariance, mean], 1) if self.means else covariance

    def distance(self, gaps: Tensor) -> Tensor:
        return gaps.square().sum((-2, -1))
