"""The ways in which people write "no value", and "yes" and "no"."""

from collections import Counter
from collections.abc import Collection
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dmharness.data.own.entry import Reading

NO_VALUE = ("?", "NA", "N/A", "NaN", "NaT", "NULL", "<NA>", "#N/A", r"\N")
NO_NUMBER = (
    *NO_VALUE,
    *("None", "n.a.", "nil", "missing", ".", "..", "-", "--", "\u2013", "\u2014"),
    *("#DIV/0!", "#VALUE!", "#REF!", "#NUM!", "#NAME?", "#NULL!"),
)
"""Among categories, `None` or `-` may well be a value."""

_TRUTH = dict.fromkeys(("true", "yes", "t", "y", "1"), True)
_TRUTH |= dict.fromkeys(("false", "no", "f", "n", "0"), False)
_NOTATIONS = {"t": "true or false", "f": "true or false", "y": "yes or no", "n": "yes or no"}


def no_number(reading: Reading) -> tuple[str, ...]:
    return ("", *NO_NUMBER, *(reading.missing or ()))


def no_category(reading: Reading) -> tuple[str, ...]:
    return ("", *(NO_VALUE if reading.missing is None else reading.missing))


def without_markers(values: NDArray[Any], reading: Reading) -> NDArray[Any]:
    """With NaN in place of the numbers that `missing` lists."""
    for marker in reading.missing or ():
        with suppress(ValueError):
            values = np.where(values == float(marker), np.nan, values)
    return values


def truth(key: str) -> bool | None:
    return _TRUTH.get(key)


def are_booleans(keys: Collection[str]) -> bool:
    """A column with T, F, Y and N is more likely one of codes, and so is one with 0, 1 and N."""
    initials = Counter(_NOTATIONS.get(key[:1]) for key in keys)
    by_letter = {_NOTATIONS.get(key) for key in keys if key.isalpha()} - {None}
    plain = len(by_letter) < 2 and all(initials[notation] > 1 for notation in by_letter)
    return {truth(key) for key in keys} == {True, False} and plain


def na_is_a_code(others: Collection[str]) -> bool:
    """Beside EU and APAC, NA is North America. Beside M and F, or YES and NO, it is missing."""
    return (
        all(value.isalpha() and value.isupper() for value in others)
        and any(len(value) == 2 for value in others)
        and not are_booleans([value.lower() for value in others])
    )
