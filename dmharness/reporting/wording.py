"""Numbers and lists as they read on a page."""

import math
from collections.abc import Sequence
from typing import Protocol

from dmharness.reporting.statistics import Estimate


class WithMargin(Protocol):
    @property
    def value(self) -> float: ...

    def margin(self) -> float: ...


def number(value: float, sign: str = "", like: float | None = None) -> str:
    """Four decimals for a proportion; fewer for large values, more for small ones."""
    if math.isnan(value):
        return "undefined"
    size = abs(value if like is None else like)
    if size < 1e-12:
        decimals = 4
    elif size < 1:
        decimals = min(max(4, 1 - math.floor(math.log10(size))), 8)
    else:
        decimals = max(0, 3 - math.floor(math.log10(size)))
    return f"{value:{sign}z.{decimals}f}"


def with_margin(estimate: WithMargin, sign: str = "") -> str:
    """The mean, and half the width of its 95% interval if it has one."""
    if math.isnan(estimate.margin()):
        return number(estimate.value, sign)
    size = max(abs(estimate.value), estimate.margin())
    if 1e-7 < estimate.margin() < 5e-5 and size < 1:
        size = 10 * estimate.margin()  # or the margin would read as zero
    return f"{number(estimate.value, sign, size)} ± {number(estimate.margin(), like=size)}"


def with_interval(estimate: Estimate, decimals: int) -> str:
    if math.isnan(estimate.value):
        return "undefined"
    value, low, high = (f"{x:z.{decimals}f}" for x in (estimate.value, *estimate.interval()))
    return f"{value} (no interval)" if low == "nan" else f"{value} [{low}, {high}]"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def listed(items: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


def inline(title: str) -> str:
    """A column's title within a sentence: "Accuracy" loses its capital, and "ECE" does not."""
    first = title.partition(" ")[0]
    return title[0].lower() + title[1:] if first[1:].islower() else title


def capitalised(text: str) -> str:
    return text[:1].upper() + text[1:]


def sentence(text: str) -> str:
    return text.rstrip(". \n") + "."
