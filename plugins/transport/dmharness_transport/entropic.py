"""What the methods built on the Sinkhorn divergence share."""

from collections.abc import Sequence
from typing import Annotated

from pydantic import Field
from torch import Tensor

from dmharness.contracts.method import Cloud, Method, PairwiseMethod, Setup
from dmharness.divergences import sinkhorn


class EntropicMethod(PairwiseMethod):
    """The debiased Sinkhorn divergence for the cost |x - y|² / 2. With no reach it is balanced."""

    replayable = True

    class Options(Method.Options):
        blur: Annotated[float, Field(gt=0)] = 0.05
        reach: Annotated[float, Field(gt=0)] | None = None

    def __init__(self, options: Sequence[Options], setup: Setup) -> None:
        super().__init__(options, setup)
        self.blur = setup.per_replica([replica.blur for replica in options])
        reaches = [replica.reach for replica in options if replica.reach is not None]
        self.reach = setup.per_replica(reaches) if reaches else None

    def between(self, first: Cloud, second: Cloud) -> Tensor:
        return sinkhorn(
            first.points,
            second.points,
            blur=self.blur,
            converge=False,
            reach=self.reach,
            x_weights=first.weights,
            y_weights=second.weights,
            check=False,
        )
