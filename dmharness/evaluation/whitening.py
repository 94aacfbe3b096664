"""ZCA whitening that tells real directions from rounding noise."""

import math

import torch
from torch import Tensor

# How many rounding errors wide a direction must be to count. A latent has been through several
# rounded operations, so its noise is a few times that of storing it.
NOISE_MARGIN = 4
# The float64 decomposition has errors of its own, which grow with the number of points.
FINEST_RESOLUTION = 1e-14


def whiten(points: Tensor) -> tuple[Tensor, int]:
    """The float64 ZCA transform of `points` [n, d], fitted on all of them, and their rank.

    The result has zero mean, unit variance along each of `rank` directions and none along the rest.
    """
    coordinates, directions = principal_coordinates(points)
    return coordinates @ directions, len(directions)


def principal_coordinates(points: Tensor) -> tuple[Tensor, Tensor]:
    """Uncorrelated coordinates [n, rank] of unit variance, and their directions [rank, d]."""
    count, width = points.shape
    # Rounding error is relative to a column's magnitude, not to its spread. Dividing by the
    # magnitude makes it equal in all columns, so that one cutoff serves for every direction.
    columns = points.double()
    magnitudes = columns.abs().amax(0)
    columns = columns / torch.where(magnitudes > 0, magnitudes, 1)
    magnitudes = columns.square().mean(0).sqrt()
    columns = (columns - columns.mean(0)) / torch.where(magnitudes > 0, magnitudes, 1)
    # Decomposing the points, not their covariance, avoids squaring the condition number.
    triangle = torch.linalg.qr(columns, mode="r").R
    _, singular_values, directions = torch.linalg.svd(triangle, full_matrices=False)
    spreads = singular_values / math.sqrt(count)
    real = spreads > NOISE_MARGIN * math.sqrt(width) * _resolution(points)
    return columns @ (directions[real].T / spreads[real]), directions[real]


def _resolution(points: Tensor) -> float:
    """The relative rounding error of the points, seeing through a cast from float32."""
    if not points.is_floating_point():
        return FINEST_RESOLUTION
    if points.dtype == torch.float64:
        was_single = torch.equal(points.float().double(), points)
        return torch.finfo(torch.float32).eps if was_single else FINEST_RESOLUTION
    return torch.finfo(points.dtype).eps
