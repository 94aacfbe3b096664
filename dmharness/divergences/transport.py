"""The debiased Sinkhorn divergence."""

import numpy as np
from torch import Tensor

from dmharness.divergences.annealing import anneal
from dmharness.divergences.arrays import Array, zeros
from dmharness.divergences.clouds import Clouds, TensorLike, pool
from dmharness.divergences.convergence import converged_potentials
from dmharness.divergences.pairwise import pairs_of
from dmharness.divergences.relaxation import worth


@np.errstate(all="ignore")  # faults in unchecked input become NaN, as quietly as in torch
def sinkhorn(
    x: TensorLike,
    y: TensorLike,
    p: int = 2,
    blur: float | Tensor = 0.05,
    converge: bool = True,
    *,
    reach: float | Tensor | None = None,
    debias: bool = True,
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
        reach: The distance past which mass is dropped rather than moved, as geomloss's: each
            marginal is held by reach^p times a KL divergence. None holds them exactly.
        debias: False gives OT(x, y) alone, which only attracts, and is not 0 for equal clouds.
        x_weights, y_weights: [n] or [R, n], non-negative. They are normalised.
        check: Raise ValueError for bad values. Without it, a replica that holds NaN or infinity
            gets NaN, and the training loss never waits for the device.
    """
    if p not in (1, 2):
        raise ValueError(f"p must be 1 or 2, got {p}")
    clouds = pool(x, y, x_weights, y_weights, check=check, double=converge)
    blurs = _lengths("blur", blur, clouds, check)
    laxity = None if reach is None else _lengths("reach", reach, clouds, check) ** -p
    # geomloss raises distances to 1e-4 for p = 1, which shows in the fourth digit of its value.
    pairs = pairs_of(clouds, p, 0.0 if converge else 1e-4, laxity)

    terms = zeros(blurs, len(blurs), 2, 2) + 1
    if not debias:
        terms.reshape(-1, 4)[:, ::3] *= 0

    if converge:
        potentials, temperatures = converged_potentials(clouds, p, blurs, laxity, debias)
    else:
        bounded = not (check or clouds.device.type == "cpu")
        potentials = anneal(pairs, clouds, p, blurs, terms, bounded=bounded)
        temperatures = blurs**p

    # By the envelope theorem the gradient passes through the last softmin alone.
    potentials, by_points = pairs.softmin(
        potentials, temperatures, terms, bool(clouds.trained_points)
    )
    if laxity is not None:
        potentials = worth(potentials, laxity[:, None, None])
    # A point's potential against the other cloud, less that against its own.
    by_weights = potentials[:, 1] - potentials[:, 0]
    by_weights[:, clouds.split :] *= -1
    value = (by_weights * clouds.weights).sum(1)
    if laxity is not None:
        # The entropy term counts the plan's mass. The two clouds share it in the value, while
        # a change of either cloud's weights bears it whole.
        value *= 1 + temperatures * laxity / 2
        by_weights *= (1 + temperatures * laxity)[:, None]
    return clouds.result(value, by_points, by_weights)


def _lengths(name: str, given: float | Tensor, clouds: Clouds, check: bool) -> Array:
    replicas = len(clouds.points)
    lengths = clouds.length_scales(name, given, check)
    if lengths.shape not in ((), (replicas,)):
        shape = list(lengths.shape)
        raise ValueError(f"{name} must be a number or of shape [{replicas}], got {shape}")
    return zeros(lengths, replicas) + lengths
