"""Central moment discrepancy (Zellinger et al. 2017).

    |E x - E y| / span + Σ_k |c_k(x) - c_k(y)| / span^k

where c_k holds the k-th central moment of each coordinate, for k from 2 to `order`.
"""

from collections.abc import Sequence
from typing import Annotated

import torch
from pydantic import Field, PositiveInt
from torch import Tensor

from dmharness.contracts.method import Cloud, Method, Setup
from dmharness.contracts.options import Search

from .summary import MomentMethod


class CMD(MomentMethod):
    """The distances between the groups' central moments, coordinate by coordinate."""

    name = "cmd"

    class Options(Method.Options):
        weight: Annotated[float, Field(ge=0), Search(0.02, 8.0)] = 1.0
        order: PositiveInt = 5
        span: Annotated[float, Field(gt=0)] = 1.0
        """The length of the interval in which a coordinate is taken to lie."""

    def __init__(self, options: Sequence[Options], setup: Setup) -> None:
        super().__init__(options, setup)
        self.order = options[0].order
        spans = setup.per_replica([replica.span for replica in options])
        self.scales = torch.stack([spans**-power for power in range(1, self.order + 1)], 1)

    def moments(self, cloud: Cloud) -> Tensor:
        moments = [cloud.mean(cloud.points)]
        power = centred = cloud.points - moments[0][:, None]
        for _ in range(1, self.order):
            power = power * centred
            moments.append(cloud.mean(power))
        return torch.stack(moments, 1) * self.scales[:, :, None]
