"""Bringing pixels of any type to one scale, so that 255 as a byte is 1.0 as a float."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from dmharness.errors import DataError

LEEWAY = 8
"""How much brighter or dimmer than the training images others can be, and be on their scale."""
MANY_IMAGES = 10
BRIGHTEST_FLOAT = 4
"""Floats that are meant to end at 1 can overshoot, as noise or interpolation makes them."""


@dataclass(frozen=True)
class Pixels:
    """What the training images showed."""

    divisors: Mapping[str, float] = field(default_factory=dict)
    """By numpy's name for the type of pixel."""
    peak: float | None = None
    """Their highest value after that division. Without it, no other scale is considered."""
    signed: bool = False
    transparent: Literal["none", "some", "all"] = "none"
    """Unless none is, the last channel is opacity, and the others are multiplied by it."""
    background: float = 1.0
    """The usual brightness of their edges, which shows through a transparent image."""
    eight_bit: bool = False
    """Whether files are reduced to 8 opaque bits, as they were for the models of format 1."""


def divisor(
    kind: np.dtype[Any], values: NDArray[Any], trained: Pixels | None, origin: str
) -> float:
    """What brings these values, which were of that type, to the scale of the training images."""
    top = float(np.fmax.reduce(values, None, initial=0))
    own = _full_scale(kind, values, top)
    if trained is None:
        return own
    usual = trained.divisors.get(kind.name)
    if trained.peak is None:
        return usual or 1.0
    # One image may well be dark, but the brightest pixel of many shows their scale.
    few = len(values) < MANY_IMAGES
    if not top or (few and usual and kind.kind != "f" and top / usual <= LEEWAY * trained.peak):
        return usual or own
    for each in (usual, *trained.divisors.values(), None if trained.signed else own):
        if each and trained.peak / LEEWAY <= top / each <= trained.peak * LEEWAY:
            return each
    if few and (usual or own in trained.divisors.values()):
        return usual or own
    name, scale = next(iter(trained.divisors.items()))
    raise DataError(
        f"{origin} has pixels of the type {kind.name} up to {top:g}, which do not fit the scale "
        f"of the training images, {name} up to {trained.peak * scale:g}. Convert them to it."
    )


def _full_scale(kind: np.dtype[Any], values: NDArray[Any], top: float) -> float:
    """The value of white. Wider types often hold mere bytes, so there the values decide."""
    if kind == np.uint8:
        return 255.0
    if top <= (BRIGHTEST_FLOAT if kind.kind == "f" else 1) or (values < 0).any():
        return 1.0
    return 255.0 if top <= 255 else 65_535.0


def fitted_pixels(
    colours: NDArray[Any], divisors: Mapping[str, float], transparent_images: int = 0
) -> Pixels:
    """`colours` are the training images [n, channels, height, width], scaled."""
    edges = np.concatenate([colours[:1000, :, [0, -1]], colours[:1000, ..., [0, -1]]], axis=None)
    share = transparent_images / len(colours)
    return Pixels(
        divisors,
        peak=float(np.fmax.reduce(colours, None, initial=0)) or 1.0,
        signed=bool((colours < 0).any()),
        transparent="none" if not share else "all" if share == 1 else "some",
        background=float(np.median(np.nan_to_num(edges))),
    )
