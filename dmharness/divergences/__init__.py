"""Differentiable divergences between weighted point clouds, for one problem or a stack of them."""

from dmharness.divergences.discrepancy import mmd
from dmharness.divergences.transport import sinkhorn

__all__ = ["mmd", "sinkhorn"]
