"""The sums over pairs of points, which take nearly all the time, and the choice of backend."""

from typing import Protocol

import numpy as np

from dmharness.divergences.arrays import Array
from dmharness.divergences.clouds import Clouds
from dmharness.divergences.pairwise_numba import NumbaPairs
from dmharness.divergences.pairwise_torch import TorchPairs


class Pairs(Protocol):
    """Reductions of the cost C between pooled points: |u - v|² / 2 for p = 2, |u - v| for p = 1.

    Below, i is any point, `side(i)` its cloud, and j runs over the points of cloud s.
    """

    def diameters(self) -> Array:
        """[R]: the diagonal of each replica's bounding box."""

    def update(self, potentials: Array, temperature: Array, moves: Array) -> None:
        """Move the table `potentials`, in place, part of the way to its softmin.

        At temperature t [R], that is -t log Σ_j w_j exp((potentials[side(i), j] - C_ij) / t).
        An entry goes the share of the way that `moves` [R, 2, 2] has at [s, side(i)].
        """

    def softmin(self, potentials: Array, temperature: Array, gradient: bool) -> tuple[Array, Array]:
        """The table of softmins. With `gradient`, also [R, N, d]: w_i times the gradient in point
        i, with every j held still, of its entry about the other cloud less that about its own."""

    def gaussian_sums(self, bandwidths: Array, rows: Array, factors: Array) -> tuple[Array, Array]:
        """The table Σ_j w_j k_ij, where k is the mean over `bandwidths` [R, B] of exp(-C / b²).

        With `rows` [N], pairs that have equal ones are left out. With `factors` [R, 2, 2], also
        [R, N, d]: w_i times the gradient in point i, with every j held still, of
        Σ_s factors[s, side(i)] table[s, i].
        """


def pairs_of(clouds: Clouds, p: int = 2, floor: float = 0.0) -> Pairs:
    """The backend for the clouds' device. For p = 1, distances under `floor` count as `floor`."""
    backend = NumbaPairs if clouds.xp is np else TorchPairs
    return backend(clouds, p, floor)
