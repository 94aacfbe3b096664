"""Joint distribution optimal transport, as in DeepJDOT (Damodaran et al. 2018).

The Sinkhorn divergence between points joined with their class vectors, so that a move costs

    (|z - z'|² + label_scale² |c - c'|²) / 2

where c is one-hot if matching may use the row's label, and its prediction if not. The gradient
reaches those predictions, which learn the labels of the rows they are moved to. With a `reach`
the transport is unbalanced, as in JUMBOT (Fatras et al. 2021).
"""

from collections.abc import Sequence
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from dmharness.contracts.method import Cloud, Need, Setup
from dmharness.contracts.options import Search

from .entropic import EntropicMethod


class JDOT(EntropicMethod):
    """Entropic transport of points together with their labels or predictions."""

    name = "jdot"
    needs = frozenset({Need.CLASSES})

    class Options(EntropicMethod.Options):
        weight: Annotated[float, Field(ge=0), Search(0.05, 20.0)] = 0.6
        blur: Annotated[float, Field(gt=0), Search(0.05, 0.15)] = 0.07
        reach: Annotated[float, Field(gt=0)] | None = 1.3
        label_scale: Annotated[float, Field(ge=0), Search(0.25, 0.8)] = 0.5

    def __init__(self, options: Sequence[Options], setup: Setup) -> None:
        super().__init__(options, setup)
        scales = setup.per_replica([replica.label_scale for replica in options])
        self.label_scale = scales[:, None, None]

    def penalty(self, clouds: Sequence[Cloud]) -> Tensor:
        return super().penalty([self._joined(cloud) for cloud in clouds])

    def _joined(self, cloud: Cloud) -> Cloud:
        if cloud.beliefs is None:
            raise ValueError("'jdot' needs clouds with `beliefs`")
        return Cloud(torch.cat([cloud.points, self.label_scale * cloud.beliefs], 2), cloud.weights)
