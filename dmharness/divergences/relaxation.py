"""Unbalanced transport (Séjourné et al. 2019): mass may appear or vanish, at a price."""

from dmharness.divergences.arrays import Array, library


def worth(potentials: Array, laxity: Array) -> Array:
    """What a potential f adds to the dual for each unit of mass: (1 - exp(-l f)) / l.

    That tends to f, the balanced case, as the laxity l tends to 0. A laxity of 0 must be a number.
    """
    if isinstance(laxity, float) and laxity == 0:
        return potentials
    return -library(potentials).expm1(-laxity * potentials) / laxity
