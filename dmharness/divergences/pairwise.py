"""The sums over pairs of points, which take nearly all the time, and the choice of backend."""

from functools import cache
from importlib.util import find_spec
from typing import Protocol

import numpy as np
import torch

from dmharness.divergences.arrays import Array, zeros
from dmharness.divergences.clouds import Clouds
from dmharness.divergences.pairwise_numba import NumbaPairs
from dmharness.divergences.pairwise_torch import TorchPairs


class Pairs(Protocol):
    """Reductions of the cost C between pooled points: |u - v|² / 2 for p = 2, |u - v| for p = 1.

    Below, i is any point, `side(i)` its cloud, and j runs over the points of cloud s.

    The laxity l [R] is 1 / reach^p, the ease with which mass appears or vanishes; 0 is balanced.
    """

    def diameters(self) -> Array:
        """[R]: the diagonal of the bounding box of each replica's points that have weight."""

    def update(self, potentials: Array, temperature: Array, moves: Array) -> None:
        """Move the table `potentials`, in place, part of the way to its softmin.

        At temperature t [R], that is -t log Σ_j w_j exp((potentials[side(i), j] - C_ij) / t),
        over 1 + t l.
        An entry goes the share of the way that `moves` [R, 2, 2] has at [s, side(i)].
        """

    def softmin(
        self, potentials: Array, temperature: Array, moves: Array, gradient: bool
    ) -> tuple[Array, Array]:
        """The table of softmins. With `gradient`, also [R, N, d]: w_i times the gradient in point
        i, with every j held still, of its entry about the other cloud less that about its own.
        Each of the two is taken before the division, and scaled by exp(-l entry). `moves`
        holds 0 or 1; an entry with 0 stays as it is, and has no gradient."""

    def gaussian_sums(self, bandwidths: Array, rows: Array, factors: Array) -> tuple[Array, Array]:
        """The table Σ_j w_j k_ij, where k is the mean over `bandwidths` [R, B] of exp(-C / b²).

        With `rows` [N], pairs that have equal ones are left out. With `factors` [R, 2, 2], also
        [R, N, d]: w_i times the gradient in point i, with every j held still, of
        Σ_s factors[s, side(i)] table[s, i].
        """


def pairs_of(clouds: Clouds, p: int = 2, floor: float = 0.0, laxity: Array = None) -> Pairs:
    """The backend for the clouds' device. For p = 1, distances under `floor` count as `floor`."""
    if laxity is None:
        laxity = zeros(clouds.weights, len(clouds.weights))
    if clouds.xp is np:
        return NumbaPairs(clouds, p, floor, laxity)
    return _torch_backend(clouds.device, clouds.precision)(clouds, p, floor, laxity)


@cache
def _torch_backend(device: torch.device, precision: torch.dtype) -> type[TorchPairs]:
    if device.type == "cuda" and precision == torch.float32 and find_spec("triton"):
        from dmharness.divergences import pairwise_triton

        if pairwise_triton.works(device):
            return pairwise_triton.TritonPairs
    return TorchPairs
