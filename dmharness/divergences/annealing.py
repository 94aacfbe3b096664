"""Sinkhorn potentials from one pass down geomloss's temperature schedule: the training loss."""

import torch
from torch import Tensor

from dmharness.divergences.clouds import Clouds
from dmharness.divergences.pairwise import Pairs

# The length of the schedule when the host may not look at the diameters. It is exact for clouds up
# to 2^12 blurs wide; wider ones take the same number of steps, in larger strides.
BOUNDED_HALVINGS = 12


def anneal(pairs: Pairs, clouds: Clouds, p: int, blurs: Tensor, bounded: bool) -> Tensor:
    """The table of potentials, ready for a last softmin at temperature blur^p."""
    scales, active = _schedule(clouds.points, blurs, bounded)
    potentials = clouds.weights.new_zeros(len(blurs), 2, clouds.weights.shape[1])
    for step, (temperature, wanted) in enumerate(zip(scales**p, active, strict=True)):
        # Averaging old and new potentials keeps the result symmetric in x and y.
        pairs.update(potentials, temperature, wanted, 0.5 if step else 1.0)
    return potentials


def _schedule(points: Tensor, blurs: Tensor, bounded: bool) -> tuple[Tensor, Tensor]:
    """Each step's length scale [steps, R], and whether a replica takes it [steps, R, 2, 2].

    A replica takes two steps at the diameter of its bounding box, one at each of diameter / 2^k
    (k = 0, 1, ...) that exceeds its blur, and one at its blur. Then it waits for the others.
    """
    diameters = torch.linalg.vector_norm(points.amax(1) - points.amin(1), dim=1)
    diameters = torch.where(diameters.bool(), diameters, blurs)
    halvings = (diameters / blurs).log2_().nan_to_num_(0, 0, 0).clamp_(min=0).ceil_()
    most = BOUNDED_HALVINGS if bounded else int(halvings.max())
    steps = torch.arange(-2, most + 1, device=points.device, dtype=points.dtype).unsqueeze(1)
    exponents = steps.clamp(min=0)
    if bounded:
        exponents = exponents * (halvings / most).clamp_(min=1)
        halvings.clamp_(max=most)
    scales = torch.where(steps < halvings, diameters / exponents.exp2(), blurs)
    return scales, (steps <= halvings).view(most + 3, -1, 1, 1).expand(-1, -1, 2, 2).contiguous()
