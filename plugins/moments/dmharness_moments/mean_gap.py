"""The distance between means: the DiffDP of the Fair Fairness Benchmark (Han et al. 2024).

    |E x - E y|

On two class probabilities that is √2 times the gap in the mean probability of one class.
"""

from typing import Annotated

from pydantic import Field
from torch import Tensor

from dmharness.contracts.method import Cloud, Method
from dmharness.contracts.options import Search

from .summary import MomentMethod


class MeanGap(MomentMethod):
    """The Euclidean distance between the groups' means."""

    name = "mean-gap"

    class Options(Method.Options):
        weight: Annotated[float, Field(ge=0), Search(0.02, 5.0)] = 0.5

    def moments(self, cloud: Cloud) -> Tensor:
        return cloud.mean(cloud.points)[:, None]
