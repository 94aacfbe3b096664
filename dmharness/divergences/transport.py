"""The debiased Sinkhorn divergence."""

import numpy as np
from torch import Tensor

from dmharness.divergences.annealing import anneal
from dmharness.divergences.arrays import Array, zeros
from dmharness.divergences.clouds import Clouds, TensorLike, pool
from dmharness.divergences.convergence import converged_potentials
from dmharness.divergences.pairwise import pairs_of


@np.errstate(all="ignore")  # faults in unchecked input become NaN, as quietly as in torch
def sinkhorn(
    x: TensorLike,
    y: TensorLike,
    p: int = 2,
    blur: float | Tensor = 0.05,
    converge: bool = True,
    *,
    x_weights: TensorLike | None = None,
    y_weights: TensorLike | None = None,
    check: bool = True,
) -> Tensor:
    """OT(x, y) - OT(x, x) / 2 - OT(y, y) / 2, with entropic transport at temperature blur^p.

    Differentiable, once, in the points and the weights.

    Args:
        x, y: [n, d] and [m, d] for a scalar, or [R, n, d] and [R, m, d] for R independent values.
        p: 2 for the cost |u - v|² / 2, or 1 for |u - v|.
        blur: The distance under which detail is smoothed away: a number, or a tensor [R].
        converge: Iterate in float64 until the value is right to 1%. False is the training loss:
            one pass down geomloss's annealing schedule, with geomloss's value and gradient.
        x_weights, y_weights: [n] or [R, n], non-negative. They are normalised.
        check: Raise ValueError for bad values. Without it, a replica that holds NaN or infinity
            gets NaN, and the training loss never waits for the device.
    """
    if p not in (1, 2):
        raise ValueError(f"p must be 1 or 2, got {p}")
    clouds = pool(x, y, x_weights, y_weights, check=check, double=converge)
    blurs = _blurs(blur, clouds, check)
    # geomloss raises distances to 1e-4 for p = 1, which shows in the fourth digit of its value.
    pairs = pairs_of(clouds, p, floor=0.0 if converge else 1e-4)

    if converge:
        potentials, temperatures = converged_potentials(clouds, p, blurs)
    else:
        potentials = anneal(
            pairs, clouds, p, blurs, bounded=not (check or clouds.device.type == "cpu")
        )
        temperatures = blurs**p

    # By the envelope theorem the gradient passes through the last softmin alone.
    potentials, by_points = pairs.softmin(potentials, temperatures, bool(clouds.trained_points))
    # A point's potential against the other cloud, less that against its own.
    by_weights = potentials[:, 1] - potentials[:, 0]
    by_weights[:, clouds.split :] *= -1
    return clouds.result((by_weights * clouds.weights).sum(1), by_points, by_weights)


def _blurs(blur: float | Tensor, clouds: Clouds, check: bool) -> Array:
    replicas = len(clouds.points)
    blurs = clouds.length_scales("blur", blur, check)
    if blurs.shape not in ((), (replicas,)):
        raise ValueError(f"blur must be a number or of shape [{replicas}], got {list(blurs.shape)}")
    return zeros(blurs, replicas) + blurs
