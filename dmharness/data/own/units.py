"""Units, currencies and percentages: whether a file's numbers are on the training file's scale."""

import re

import numpy as np

from dmharness.data.own.names import quoted, words
from dmharness.data.own.table import Cells, Column, Floats

PERCENT = "%"
LARGEST_FRACTION = 10
"""Bare numbers up to this may be ratios, of which 1 is 100%. Larger ones are taken as points."""

_SAME = {"usd": "$", "us$": "$", "eur": "\u20ac", "gbp": "\u00a3", "jpy": "\u00a5", "inr": "\u20b9"}
_SAME |= {"percent": PERCENT, "pct": PERCENT}
_CURRENCY = re.compile(r"[a-z]{0,2}[$\u00a2-\u00a5\u20a0-\u20bf]|chf")
_MULTIPLE = re.compile(r"(.*\W)?(k|m|mn|bn?|mio|tsd|thousand|million|billion)")


def unit_key(unit: str) -> str:
    """Equal for `Years`, `year` and `(years)`, and for `$` and `USD`."""
    key = re.sub(r"(..)s$", r"\1", unit.strip(" ()[]").lower())
    return _SAME.get(key, key)


def scales_the_number(unit: str) -> bool:
    """Whether a bare number beside it is likely to be in full, as 900 is beside 1.2k."""
    return unit == PERCENT or bool(_MULTIPLE.fullmatch(unit))


def as_shown(cells: Cells, values: Floats, unit: str) -> tuple[Floats, str]:
    """The numbers and their unit as a reader of the file sees them."""
    if cells.name not in cells.table.fractions or unit:
        return values, unit or unit_key(cells.table.units.get(cells.name, ""))
    # Rounding makes 0.07 the very number that `7%` is read as.
    return np.round(values * 100, 10), PERCENT


def in_trained_unit(cells: Cells, values: Floats, unit: str, trained: Column) -> Floats:
    """Nothing is converted, since a factor could only be guessed. What may differ is refused."""
    is_fraction = cells.name in cells.table.fractions and not unit
    # A DataFrame that was read from the same workbook holds the stored fractions.
    if is_fraction and not trained.unit and not _could_be_points(values, trained):
        return values
    values, unit = as_shown(cells, values, unit)
    if unit == trained.unit or np.isnan(values).all():
        return values
    if not trained.unit:
        if _is_implied(cells.name, values, unit, trained):
            return values
        cause = (
            f"is in {quoted(unit)}, and the training data has bare numbers. Write them without "
            "a unit, on the scale of the training data."
        )
    elif unit:
        cause = f"is not in the unit of the training data, {quoted(trained.unit)}. Convert it."
    elif _may_be_rescaled(values, trained):
        cause = (
            f"has no unit, and may not be in that of the training data, {quoted(trained.unit)}, "
            f"which runs from {trained.low:g} to {trained.high:g}. Write the unit."
        )
    else:
        return values
    raise cells.error(~np.isnan(values), cause)


def _largest(values: Floats) -> float:
    return float(np.fmax.reduce(np.abs(values), initial=0))


def _could_be_points(fractions: Floats, trained: Column) -> bool:
    return trained.high > LARGEST_FRACTION and _largest(fractions) * 100 <= 2 * trained.high


def _is_implied(name: str, values: Floats, unit: str, trained: Column) -> bool:
    """Whether bare training numbers were evidently in the unit that a new file spells out."""
    named = {*map(unit_key, words(name)), *re.findall(r"[^\w\s]", name)}
    if unit == PERCENT:
        return trained.high > LARGEST_FRACTION and trained.holds(values)
    if _CURRENCY.fullmatch(unit) and not any(map(_CURRENCY.fullmatch, named)):
        return trained.holds(values)
    return unit in named


def _may_be_rescaled(values: Floats, trained: Column) -> bool:
    """Whether bare numbers could be fractions of a percentage, or in a much smaller unit."""
    reach = max(abs(trained.low), abs(trained.high))
    if trained.unit == PERCENT and 0 < _largest(values) * 100 <= 2 * reach:
        return True
    return not trained.holds(values, margin=reach)
