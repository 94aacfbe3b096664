"""The ways in which people write "no value", and "yes" and "no"."""

from collections.abc import Collection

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


def no_number(reading: Reading) -> tuple[str, ...]:
    return ("", *NO_NUMBER, *(reading.missing or ()))


def no_category(reading: Reading) -> tuple[str, ...]:
    return ("", *(NO_VALUE if reading.missing is None else reading.missing))


def truth(key: str) -> bool | None:
    return _TRUTH.get(key)


def are_booleans(keys: Collection[str]) -> bool:
    """A column with T, F, Y and N is more likely one of codes."""
    mixes_letters = {"t", "f"} & set(keys) and {"y", "n"} & set(keys)
    return {truth(key) for key in keys} == {True, False} and not mixes_letters


def na_is_a_code(others: Collection[str]) -> bool:
    """Beside EU and APAC, NA is North America. Beside M and F, or YES and NO, it is missing."""
    return (
        all(value.isalpha() and value.isupper() for value in others)
        and any(len(value) == 2 for value in others)
        and not are_booleans([value.lower() for value in others])
    )
