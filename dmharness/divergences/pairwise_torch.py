"""Pairwise reductions in torch operations, for any device. No value is read back to the host."""

from collections.abc import Iterator

import torch
from torch import Tensor

from dmharness.divergences.clouds import Clouds

BLOCK_BYTES = 2**27


class TorchPairs:
    """See `Pairs`. Costs are kept if they fit one block, and are otherwise made anew in blocks."""

    def __init__(self, clouds: Clouds, p: int, floor: float) -> None:
        self.clouds, self.p, self.floor = clouds, p, floor
        # Distances come from inner products, which cancel badly far from the origin.
        self.points = clouds.points - clouds.points.mean(1, keepdim=True)
        self.log_weights = clouds.weights.log()
        replicas, size, _ = self.points.shape
        self.block_rows = max(1, BLOCK_BYTES // (replicas * size * self.points.element_size()))
        self.stored = self._costs(slice(0, size)) if self.block_rows >= size else None

    def softmin(self, potentials: Tensor, temperature: Tensor, active: Tensor) -> Tensor:
        table = torch.empty_like(potentials)
        for side, block, costs in self._blocks():
            for source, others in enumerate(self.clouds.sides):
                logits = self._logits(costs, potentials[:, side], temperature, others)
                table[:, source, block] = torch.where(
                    active[:, source, side, None],
                    -temperature[:, None] * logits.logsumexp(-1),
                    potentials[:, source, block],
                )
        return table

    def softmin_gradient(self, potentials: Tensor, temperature: Tensor) -> tuple[Tensor, Tensor]:
        table, gradient = torch.empty_like(potentials), torch.zeros_like(self.points)
        for side, block, costs in self._blocks():
            for source, others in enumerate(self.clouds.sides):
                logits = self._logits(costs, potentials[:, side], temperature, others)
                table[:, source, block] = -temperature[:, None] * logits.logsumexp(-1)
                shares = logits.softmax(-1)
                if self.p == 1:
                    distances = costs[..., others]
                    shares = torch.where(distances > self.floor, shares / distances, 0)
                pull = self._pull(shares, block, others)
                gradient[:, block] += -pull if source == side else pull
        return table, gradient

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
            slope *= shares
            for source, others in enumerate(self.clouds.sides):
                table[:, source, block] = kernel[..., others].sum(-1)
                if factors is not None:
                    pull = self._pull(slope[..., others], block, others)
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

    def _logits(
        self, costs: Tensor, potential: Tensor, temperature: Tensor, others: slice
    ) -> Tensor:
        slack = potential[:, None, others] - costs[..., others]
        return torch.addcdiv(self.log_weights[:, None, others], slack, temperature[:, None, None])

    def _pull(self, shares: Tensor, block: slice, others: slice) -> Tensor:
        """Σ_j shares_ij (point_i - point_j)."""
        scaled = self.points[:, block] * shares.sum(-1, keepdim=True)
        return scaled.baddbmm_(shares, self.points[:, others], alpha=-1)
