"""Whitening that tells real directions from rounding noise."""

import math

import numpy as np
import torch
from torch import Tensor

# How many rounding errors wide a direction must be to count. A latent has been through several
# rounded operations, so its noise is a few times that of storing it.
NOISE_MARGIN = 4
# The float64 decomposition has errors of its own, which grow with the number of points.
FINEST_RESOLUTION = 1e-14
# With fewer points for each direction, whitening fits their noise and evens out their distances.
# In the limit, n points of rank n - 1 all lie equally far apart, whatever their groups.
POINTS_PER_DIRECTION = 5


def whiten(points: Tensor) -> Tensor:
    """Float64 coordinates [n, rank] of `points` [n, d], with zero mean and identity covariance.

    They are the same for every invertible affine image of the points. ZCA gives them up to a
    rotation, which distances do not see but a bounding box, and so an annealing schedule, does.
    """
    coordinates = _principal_coordinates(points)
    # Fixed mixtures of the rows turn with the points, so axes aligned with them fix the rotation.
    mixtures = torch.from_numpy(np.random.default_rng(0).random(tuple(coordinates.shape)))
    left, _, right = torch.linalg.svd(coordinates.T @ mixtures)
    whitened: Tensor = coordinates @ (left @ right)
    return whitened


def standardise(points: Tensor, rank: int) -> Tensor:
    """Return the columns that vary, centred and of equal variance, in float64.

    This stands in for `whiten` when there are too few points, and has the same total variance.
    """
    columns = _relative_columns(points)
    spreads = columns.square().mean(0).sqrt()
    real = spreads > NOISE_MARGIN * _resolution(points)
    return columns[:, real] / spreads[real] * math.sqrt(rank / int(real.sum()))


def _relative_columns(points: Tensor) -> Tensor:
    """Return the centred columns, each divided by its magnitude."""
    # Rounding error is relative to a column's magnitude, not to its spread. Dividing by the
    # magnitude makes it equal in all columns, so that one cutoff serves for every direction.
    columns = points.double()
    magnitudes = columns.abs().amax(0)
    columns = columns / torch.where(magnitudes > 0, magnitudes, 1)
    magnitudes = columns.square().mean(0).sqrt()
    return (columns - columns.mean(0)) / torch.where(magnitudes > 0, magnitudes, 1)


def _principal_coordinates(points: Tensor) -> Tensor:
    count, width = points.shape
    columns = _relative_columns(points)
    # Decomposing the points, not their covariance, avoids squaring the condition number.
    triangle = torch.linalg.qr(columns, mode="r").R
    _, singular_values, directions = torch.linalg.svd(triangle, full_matrices=False)
    spreads = singular_values / math.sqrt(count)
    real = spreads > NOISE_MARGIN * math.sqrt(width) * _resolution(points)
    coordinates: Tensor = columns @ (directions[real].T / spreads[real])
    return coordinates


def _resolution(points: Tensor) -> float:
    """The relative rounding error of the points, seeing through a cast from float32."""
    if not points.is_floating_point():
        return FINEST_RESOLUTION
    if points.dtype == torch.float64:
        was_single = torch.equal(points.float().double(), points)
        return torch.finfo(torch.float32).eps if was_single else FINEST_RESOLUTION
    return torch.finfo(points.dtype).eps
