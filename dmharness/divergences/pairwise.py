"""The sums over pairs of points, which take nearly all the time, and the choice of backend."""

from typing import Protocol

from torch import Tensor

from dmharness.divergences.clouds import Clouds
from dmharness.divergences.pairwise_numba import NumbaPairs
from dmharness.divergences.pairwise_torch import TorchPairs


class Pairs(Protocol):
    """Reductions of the cost C between pooled points: |u - v|² / 2 for p = 2, |u - v| for p = 1.

    Below, i is any point, `side(i)` its cloud, and j runs over the points of cloud s.
    """

    def update(self, potentials: Tensor, temperature: Tensor, active: Tensor, step: float) -> None:
        """Move the table `potentials`, in place, a share `step` of the way to its softmin.

        At temperature t [R], that is -t log Σ_j w_j exp((potentials[side(i), j] - C_ij) / t).
        An entry stays as it is where `active` [R, 2, 2] is false at [s, side(i)].
        """

    def softmin(
        self, potentials: Tensor, temperature: Tensor, gradient: bool
    ) -> tuple[Tensor, Tensor | None]:
        """The table of softmins. With `gradient`, also [R, N, d]: the gradient in point i, with
        every j held still, of its entry about the other cloud less its entry about its own."""

    def gaussian_sums(
        self, bandwidths: Tensor, rows: Tensor | None, factors: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """The table Σ_j w_j k_ij, where k is the mean over `bandwidths` [R, B] of exp(-C / b²).

        Pairs with equal `rows` [N] are left out. With `factors` [R, 2, 2], also [R, N, d]: the
        gradient in point i, with every j held still, of Σ_s factors[s, side(i)] table[s, i].
        """


def pairs_of(clouds: Clouds, p: int = 2, floor: float = 0.0) -> Pairs:
    """The backend for the clouds' device. For p = 1, distances under `floor` count as `floor`."""
    backend = NumbaPairs if clouds.points.is_cpu else TorchPairs
    return backend(clouds, p, floor)
