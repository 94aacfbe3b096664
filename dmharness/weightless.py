"""Keep points of weight 0 out of a computation, without changing shapes or waiting for a GPU.

Multiplying by the weight is not enough. Such a point would still move a bounding box, a centre or
a sample, and if it is far away it would turn a product into zero times infinity.
"""

import torch
from torch import Tensor


def may_hold_zeros(weights: Tensor) -> bool:
    """Off the CPU the answer is always yes, because reading the weights would stall the device."""
    return not (weights.is_cpu and weights.detach().count_nonzero() == weights.numel())


def onto_support(points: Tensor, weights: Tensor) -> Tensor:
    """Move each of `points` [R, n, d] whose weight [R, n] is 0 onto its replica's heaviest."""
    heaviest = points.detach().take_along_dim(weights.argmax(1)[:, None, None], 1)
    return torch.where(weights[:, :, None] == 0, heaviest, points)


def support_first(weights: Tensor) -> Tensor:
    """Return the order [R, n] that moves the points of weight 0 to the end, and no others."""
    return (weights == 0).to(torch.uint8).argsort(dim=1, stable=True)
