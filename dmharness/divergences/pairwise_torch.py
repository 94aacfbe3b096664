"""Pairwise reductions in torch operations, for any device. No value is read back to the host."""

from collections.abc import Iterator

import torch
from torch import Tensor

from dmharness.divergences.clouds import Clouds

BLOCK_BYTES = 2**28


class TorchPairs:
    """See `Pairs`. Costs are kept if they fit one block, and are otherwise made anew in blocks."""

    def __init__(self, clouds: Clouds, p: int, floor: float, laxity: Tensor) -> None:
        self.clouds, self.p, self.floor, self.laxity = clouds, p, floor, laxity
        # Distances come from inner products, which cancel badly far from the origin.
        self.points: Tensor = clouds.points - clouds.support.mean(1, keepdim=True)
        self.log_weights = clouds.weights.log()
        replicas, size, _ = self.points.shape
        self.block_rows = max(1, BLOCK_BYTES // (replicas * size * self.points.element_size()))
        self.stored = self._costs(slice(0, size)) if self.block_rows >= size else None

    def diameters(self) -> Tensor:
        lowest, highest = self.clouds.support.aminmax(dim=1)
        diagonals: Tensor = torch.linalg.vector_norm(highest - lowest, dim=1)
        return diagonals

    def update(self, potentials: Tensor, temperature: Tensor, moves: Tensor) -> None:
        potentials.copy_(self.softmin(potentials, temperature, moves, gradient=False)[0])

    def softmin(
        self, potentials: Tensor, temperature: Tensor, moves: Tensor, gradient: bool
    ) -> tuple[Tensor, Tensor | None]:
        table = torch.empty_like(potentials)
        pulls = torch.zeros_like(self.points) if gradient else None
        scale = (-temperature / (1 + temperature * self.laxity))[:, None]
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
                    masses = torch.exp(-self.laxity[:, None] * table[:, source, block])
                    pull *= (masses * moves[:, source, side, None])[..., None]
                    pulls[:, block] += -pull if source == side else pull
        return potentials.lerp(table, self.clouds.spread(moves)), pulls

    def gaussian_sums(
        self, bandwidths: Tensor, rows: Tensor | None, factors: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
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
        """A cloud's number, a run of its points, and their costs to all points."""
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
        """w_i Σ_j shares_ij (point_i - point_j)."""
        scaled = self.points[:, block] * shares.sum(-1, keepdim=True)
        pull = scaled.baddbmm_(shares, self.points[:, others], alpha=-1)
        return pull.mul_(self.clouds.weights[:, block, None])
