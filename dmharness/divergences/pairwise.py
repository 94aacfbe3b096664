"""The sums over pairs of points, which take nearly all the time, and the choice of backend.

`TorchPairs` defines the sums, and runs on any device without reading a value back to the host.
`NumbaPairs` computes them faster on the CPU, and `TritonPairs` on a GPU.
"""

import warnings
from collections.abc import Callable, Iterator
from functools import cache, wraps
from importlib.util import find_spec
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from dmharness.divergences import arrays
from dmharness.divergences.clouds import Clouds

if TYPE_CHECKING:
    from dmharness.divergences.pairwise_numba import NumbaPairs

type Pairs = TorchPairs | NumbaPairs

BLOCK_BYTES = 2**28


class KernelError(Exception):
    """The numba kernels could not be imported or compiled."""


def with_torch_fallback[**P](divergence: Callable[P, Tensor]) -> Callable[P, Tensor]:
    """Run a divergence again in torch operations if the numba kernels fail, and keep to those."""

    @wraps(divergence)
    @np.errstate(all="ignore")  # Faults in unchecked input become NaN, as quietly as in torch.
    def run(*args: P.args, **kwargs: P.kwargs) -> Tensor:
        try:
            return divergence(*args, **kwargs)
        except KernelError as error:
            warnings.warn(f"numba cannot run, so divergences are slower: {error}", stacklevel=3)
            arrays.numpy_on_cpu = False
        return divergence(*args, **kwargs)

    return run


def pairs_of(
    clouds: Clouds, p: int = 2, floor: float = 0.0, inverse_rho: arrays.Array = None
) -> Pairs:
    """Choose the backend for the clouds. For p = 1, distances under `floor` count as `floor`."""
    if inverse_rho is None:
        inverse_rho = arrays.zeros(clouds.weights, len(clouds.weights))
    if clouds.xp is not np:
        return _torch_backend(clouds.device, clouds.precision)(clouds, p, floor, inverse_rho)
    try:
        from dmharness.divergences.pairwise_numba import NumbaPairs
    except Exception as error:  # The kernels use numba's internals, so any error is possible.
        raise KernelError(repr(error)) from error
    return NumbaPairs(clouds, p, floor, inverse_rho)


@cache
def _torch_backend(device: torch.device, precision: torch.dtype) -> type["TorchPairs"]:
    if device.type == "cuda" and precision == torch.float32 and find_spec("triton"):
        from dmharness.divergences import pairwise_triton

        if pairwise_triton.works(device):
            return pairwise_triton.TritonPairs
    return TorchPairs


class TorchPairs:
    """Reductions of the cost C between pooled points: |u - v|² / 2 for p = 2, |u - v| for p = 1.

    Below, i is any point, `side(i)` is its cloud, and j runs over the points of cloud s. The costs
    are kept if they fit in one block, and are otherwise computed anew in blocks.
    """

    def __init__(self, clouds: Clouds, p: int, floor: float, inverse_rho: Tensor) -> None:
        self.clouds, self.p, self.floor, self.inverse_rho = clouds, p, floor, inverse_rho
        # Distances come from inner products, which cancel badly far from the origin.
        self.points: Tensor = clouds.points - clouds.support.mean(1, keepdim=True)
        self.log_weights = clouds.weights.log()
        replicas, size, _ = self.points.shape
        self.block_rows = max(1, BLOCK_BYTES // (replicas * size * self.points.element_size()))
        self.stored = self._costs(slice(0, size)) if self.block_rows >= size else None

    def diameters(self) -> Tensor:
        """Return the diagonal [R] of the bounding box of each replica's points that have weight."""
        lowest, highest = self.clouds.support.aminmax(dim=1)
        diagonals: Tensor = torch.linalg.vector_norm(highest - lowest, dim=1)
        return diagonals

    def update(self, potentials: Tensor, temperature: Tensor, moves: Tensor) -> None:
        """Move the table `potentials`, in place, part of the way to its softmin.

        That is -ε log Σ_j w_j exp((potentials[side(i), j] - C_ij) / ε) / (1 + ε / rho), at the
        temperature ε [R]. An entry goes the share of the way in `moves[:, s, side(i)]`.
        """
        potentials.copy_(self.softmin(potentials, temperature, moves, gradient=False)[0])

    def softmin(
        self, potentials: Tensor, temperature: Tensor, moves: Tensor, gradient: bool
    ) -> tuple[Tensor, Tensor | None]:
        """Return the table that `update` would give, and on request the gradient [R, N, d].

        The gradient is w_i times that in point i, with every j held still, of its entry about the
        other cloud less its entry about its own. Each is taken before the division by 1 + ε / rho,
        and scaled by exp(-entry / rho). It needs `moves` of 0 or 1, and an entry with 0 has none.
        """
        table = torch.empty_like(potentials)
        pulls = torch.zeros_like(self.points) if gradient else None
        scale = (-temperature / (1 + temperature * self.inverse_rho))[:, None]
        for side, block, costs in self._blocks():
            slack = potentials[:, side, None, :] - costs
            logits = slack.div_(temperature[:, None, None]).add_(self.log_weights[:, None, :])
            for source, others in enumerate(self.clouds.sides):
                table[:, source, block] = scale * logits[..., others].logsumexp(-1)
                if pulls is not None:
                    shares = logits[..., others].softmax(-1)
                    if self.p == 1:
                        distances = costs[..., others]
                        shares = torch.where(distances <= self.floor, 0, shares / distances)
                    pull = self._pull(shares, block, others)
                    masses = torch.exp(-self.inverse_rho[:, None] * table[:, source, block])
                    pull *= (masses * moves[:, source, side, None])[..., None]
                    pulls[:, block] += -pull if source == side else pull
        return potentials.lerp(table, self.clouds.spread(moves)), pulls

    def gaussian_sums(
        self, bandwidths: Tensor, rows: Tensor | None, factors: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """Return the table Σ_j w_j k_ij, where k is the mean of exp(-C / b²) over b in [R, B].

        With `rows` [N], the pairs from one row are left out. With `factors` [R, 2, 2], also return
        w_i times the gradient in point i, with every j held still, of Σ_s factors[s, side(i)]
        table[s, i].
        """
        weights = self.clouds.weights
        table = weights.new_empty(weights.shape[0], 2, weights.shape[1])
        gradient = torch.zeros_like(self.points)
        rates = -bandwidths.pow(-2)
        for side, block, costs in self._blocks():
            kernel, slope = torch.zeros_like(costs), torch.zeros_like(costs)
            for rate in rates[:, :, None, None].unbind(1):
                term = (costs * rate).exp_()
                kernel += term
                if factors is not None:
                    slope.addcmul_(term, rate)
            shares = weights[:, None, :] / rates.shape[1]
            if rows is not None:
                shares = shares * (rows[block, None] != rows)
            kernel *= shares
            for source, others in enumerate(self.clouds.sides):
                table[:, source, block] = kernel[..., others].sum(-1)
                if factors is not None:
                    pull = self._pull(slope[..., others] * shares[..., others], block, others)
                    gradient[:, block] += factors[:, source, side, None, None] * pull
        return table, None if factors is None else gradient

    def _blocks(self) -> Iterator[tuple[int, slice, Tensor]]:
        """Yield a cloud's number, a block of its points, and their costs to all points."""
        for side, points in enumerate(self.clouds.sides):
            for start in range(points.start, points.stop, self.block_rows):
                block = slice(start, min(start + self.block_rows, points.stop))
                costs = self._costs(block) if self.stored is None else self.stored[:, block]
                yield side, block, costs

    def _costs(self, block: slice) -> Tensor:
        targets = self.points[:, block]
        if self.p == 1:
            # A square root would magnify the rounding of inner products between close points.
            exact = "donot_use_mm_for_euclid_dist"
            return torch.cdist(targets, self.points, compute_mode=exact).clamp_(min=self.floor)
        halves = self.points.square().sum(-1) / 2
        costs = halves[:, block, None] + halves[:, None, :]
        costs.baddbmm_(targets, self.points.mT, alpha=-1).clamp_(min=0)
        costs[..., block].diagonal(dim1=1, dim2=2).zero_()
        return costs

    def _pull(self, shares: Tensor, block: slice, others: slice) -> Tensor:
        """Return w_i Σ_j shares_ij (point_i - point_j)."""
        scaled = self.points[:, block] * shares.sum(-1, keepdim=True)
        pull = scaled.baddbmm_(shares, self.points[:, others], alpha=-1)
        return pull.mul_(self.clouds.weights[:, block, None])
