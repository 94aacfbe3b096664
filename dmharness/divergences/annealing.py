"""Sinkhorn potentials from one pass down geomloss's temperature schedule: the training loss."""

import math

from dmharness.divergences.arrays import Array, arange, library, zeros
from dmharness.divergences.clouds import Clouds
from dmharness.divergences.pairwise import Pairs

# The length of the schedule when the host may not look at the diameters. It is exact for clouds up
# to 2^12 blurs wide; wider ones take the same number of steps, in larger strides.
BOUNDED_HALVINGS = 12


def anneal(
    pairs: Pairs, clouds: Clouds, p: int, blurs: Array, terms: Array, bounded: bool
) -> Array:
    """The table of potentials, ready for a last softmin at temperature blur^p. `terms` [R, 2, 2]
    holds 1 for each part of the table that is wanted, and 0 for the others."""
    scales, active = _schedule(pairs.diameters(), blurs, bounded)
    moves = terms * active[..., None, None]
    # Averaging old and new potentials keeps the result symmetric in x and y.
    moves[1:] *= 0.5
    potentials = zeros(blurs, len(blurs), 2, clouds.weights.shape[1])
    for temperature, move in zip(scales**p, moves, strict=True):
        pairs.update(potentials, temperature, move)
    return potentials


def _schedule(diameters: Array, blurs: Array, bounded: bool) -> tuple[Array, Array]:
    """Each step's length scale [steps, R], and whether a replica takes it [steps, R].

    A replica takes two steps at the diameter of its bounding box, one at each of diameter / 2^k
    (k = 0, 1, ...) that exceeds its blur, and one at its blur. Then it waits for the others.
    """
    xp = library(blurs)
    diameters = xp.where(diameters == 0, blurs, diameters)
    halvings = xp.ceil(xp.log2(diameters / blurs))
    halvings = xp.where((halvings > 0) & (halvings < math.inf), halvings, 0)
    most = BOUNDED_HALVINGS if bounded else int(max(halvings.tolist()))
    steps = arange(blurs, -2, most + 1)[:, None]
    exponents = xp.where(steps > 0, steps, 0)
    if bounded:
        exponents = exponents * (halvings / most).clip(min=1)
        halvings = halvings.clip(max=most)
    return xp.where(steps < halvings, diameters / xp.exp2(exponents), blurs), steps <= halvings
