"""Schedules of Sinkhorn updates."""

import torch
from torch import Tensor

from dmharness.divergences.clouds import Clouds
from dmharness.divergences.pairwise import Pairs

BOUNDED_HALVINGS = 12


def annealing(pairs: Pairs, clouds: Clouds, p: int, blurs: Tensor, bounded: bool) -> Tensor:
    points = clouds.points
    diameters = (points.amax(1) - points.amin(1)).norm(dim=1)
    diameters = torch.where(diameters > 0, diameters, blurs)
    halvings = (diameters / blurs).log2().ceil().nan_to_num(0, 0, 0).clamp(min=0)
    most = BOUNDED_HALVINGS if bounded else int(halvings.max())
    halvings = halvings.clamp(max=most)
    steps = torch.arange(-2, most + 1, device=points.device)[:, None]
    scales = torch.where(steps < halvings, diameters * 0.5 ** steps.clamp(min=0), blurs)
    active = (steps <= halvings)[:, :, None, None].expand(-1, -1, 2, 2).contiguous()
    potentials = points.new_zeros(len(points), 2, points.shape[1])
    for step, temperature in enumerate(scales**p):
        potentials.lerp_(pairs.softmin(potentials, temperature, active[step]), 0.5 if step else 1.0)
    return potentials


def until_converged(pairs: Pairs, clouds: Clouds, p: int, blurs: Tensor) -> Tensor:
    potentials = annealing(pairs, clouds, p, blurs * 1024, False)
    active = blurs.new_ones((len(blurs), 2, 2), dtype=torch.bool)
    for level in range(8, -1, -1):
        for _ in range(8):
            potentials.lerp_(pairs.softmin(potentials, (blurs * 2**level) ** p, active), 0.5)
    return potentials
