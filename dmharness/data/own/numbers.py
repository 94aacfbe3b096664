"""Cells as numbers, with decimal commas, thousands marks, signs and units."""

from collections.abc import Iterator
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dmharness.data.own.markers import no_number, without_markers
from dmharness.data.own.table import (
    Cells,
    Column,
    Floats,
    Mask,
    Parsed,
    flags,
    is_text,
    matching,
    with_range,
)
from dmharness.data.own.units import as_shown, in_trained_unit, scales_the_number, unit_key

SAMPLE = 500

_DIGITS = {
    ".": r"(\d*|[1-9]\d{0,2}([,' ]\d{3})+|[1-9]\d?(,\d\d)+,\d{3})(\.\d*)?",
    ",": r"(\d*|[1-9]\d{0,2}([.' ]\d{3})+)(,\d*)?",
}
_NUMBER = (
    r"(?P<opening>\(?)(?P<sign>[-+]?)"
    r"(?P<currency>[A-Z]{0,2}\p{Sc}|USD|EUR|GBP|CHF|JPY|INR|) ?(?P<late_sign>-?)"
    r"(?P<digits>[\d.,' ]*\d\.?)(?P<exponent>[eE][-+]?\d+|)"
    r"(?P<unit> ?[%\p{Sc}]|[ \x{b0}][\pL\x{b0}][\pL/23]*|[km]g|lbs?|[kcm]m|ml|min|yrs?|[kK]"
    r"|g|cc|ms|mph|b?hp|kW|ft|oz|\x{b0}|)"
    r"(?P<closing>[-)]?)"
)
_WHICH_MARK = (
    "could have a decimal mark or a thousands mark. "
    'Say which mark is the decimal one: `decimal: "."` or `decimal: ","`.'
)
_INFINITY = r"(?i)[-+]?(inf|infinity|\x{221e})"


def decimal_shown(text: pa.Array) -> str | None:
    """The decimal mark that these cells prove: 1,5 and 1,234.5 prove one, and 1,234 does not."""
    digits = pc.utf8_trim(text, " +-%$\u20ac\u00a3\u00a0")
    point, comma = (matching(digits, _DIGITS[mark]) for mark in ".,")
    # Most must be numbers, as a text column may hold a 1.5 or a 1,2 of another meaning.
    has_digit = flags(pc.match_substring_regex(digits, r"\d"))
    if 2 * (has_digit & (point | comma)).sum() <= has_digit.sum():
        return None
    return _majority((has_digit & point & ~comma).sum(), (has_digit & comma & ~point).sum())


def _majority(points: int, commas: int) -> str | None:
    return None if points == commas == 0 else "." if points >= commas else ","


def plain_numbers(cells: Cells) -> Floats | None:
    """The quick way, for a typed column or one that holds only bare numbers and gaps."""
    kind = cells.values.type
    if pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind):
        return _floats(cells.values)
    if not is_text(cells.values):
        return None
    reading, habits = cells.table.reading, cells.table.habits
    head = cells.values.slice(0, SAMPLE)
    mark = reading.decimal or decimal_shown(head) or habits.decimal
    mark = mark or ("." if habits.separator in (",", "") else None)
    gaps = pa.array(no_number(reading), kind)
    # A cast that fails is slow, so each way of tidying is tried on the first cells first.
    if not any(_cast(text) is not None for text in _tidied(head, mark, gaps)):
        return None
    for text in _tidied(cells.values, mark, gaps):
        if _cast(text.slice(0, SAMPLE)) is not None and (values := _cast(text)) is not None:
            return values
    return None


def _tidied(text: pa.ChunkedArray, mark: str | None, gaps: pa.Array) -> Iterator[pa.ChunkedArray]:
    if mark != "." and pc.any(pc.match_substring(text, ".")).as_py():
        return
    if mark == ",":
        text = pc.replace_substring(text, ",", ".")
    yield text
    text = pc.ascii_trim_whitespace(text)
    yield pc.if_else(pc.is_in(text, gaps), None, text)


def _cast(text: pa.ChunkedArray) -> Floats | None:
    with suppress(pa.ArrowInvalid):
        return _floats(text)
    return None


def _floats(values: pa.Array) -> Floats:
    """Adding 0 turns -0, which would change the fingerprint, into 0."""
    return np.asarray(values.cast(pa.float64(), safe=False), dtype=np.float64) + 0.0


def parse_numbers(cells: Cells) -> Parsed:
    distinct, reading, habits = cells.distinct, cells.table.reading, cells.table.habits
    text = distinct.text
    if not pc.all(pc.string_is_ascii(text)).as_py():
        text = pc.replace_substring_regex(pc.utf8_normalize(text, "NFKC"), "[\u2212\u2013]", "-")
        text = pc.replace_substring(text, "\u2019", "'")
    # Accountants write $(90.50) for a debt, and $- for nothing.
    text = pc.replace_substring_regex(text, r"^(\p{Sc}) *\(", r"(\1")
    text = pc.replace_substring_regex(text, r"^(\p{Sc}) *-$", r"\10")
    present = ~distinct.among(no_number(reading))
    rows = np.flatnonzero(present & matching(text, _NUMBER))
    parts = pc.extract_regex(text.take(rows), f"^{_NUMBER}$")
    digits, counts = parts.field("digits"), distinct.counts[rows]

    fits = {mark: matching(digits, pattern) for mark, pattern in _DIGITS.items()}
    shown = _majority(counts[fits["."] & ~fits[","]].sum(), counts[fits[","] & ~fits["."]].sum())
    mark = reading.decimal or shown or habits.decimal
    doubtful = np.zeros(len(text), dtype=np.bool_)
    if mark is None:
        # Where commas part the cells, nobody writes 1.234 for a thousand.
        marks = "," if habits.separator in (",", "") else "[.,]"
        doubtful[rows] = fits["."] & flags(pc.match_substring_regex(digits, marks))
        # Nor does anybody write thousandths of a dollar after a comma.
        doubtful[rows] &= ~matching(_joined(parts.field("currency"), digits), r"[$\x{a3}][\d,]+")
        mark = "."

    bracketed = matching(parts.field("opening"), r"\(")
    valid = fits[mark] & (bracketed == matching(parts.field("closing"), r"\)"))
    unit, in_unit = _usual_unit(parts, counts * valid)
    valid &= in_unit
    bare = pc.replace_substring_regex(digits, f"[^0-9{mark}]", "")
    bare = _joined(pc.replace_substring(bare, ",", "."), parts.field("exponent"))
    signs = _joined(*(parts.field(name) for name in ("sign", "late_sign", "closing")))
    negative = matching(signs, ".*[-)].*")

    values = np.full(len(text), np.nan)
    sizes = _floats(bare.filter(valid))
    values[rows[valid]] = np.where(negative[valid], 0 - sizes, sizes)
    values[present & matching(text, _INFINITY)] = np.inf
    return Parsed(values, present & np.isnan(values), {_WHICH_MARK: doubtful}, unit)


def look_like_numbers(text: pa.Array) -> Mask:
    """In whatever notation or unit."""
    return matching(text, _NUMBER)


def _joined(*parts: pa.Array) -> pa.Array:
    return pc.binary_join_element_wise(*parts, pa.scalar("", parts[0].type))


def _usual_unit(parts: pa.StructArray, counts: Floats) -> tuple[str, Mask]:
    """With the cells that fit it.

    5 kg cannot be compared with 200 g, nor 12% with 0.12, nor 1.2k with 900. $5 can with a bare 7.
    """
    written = _joined(parts.field("currency"), parts.field("unit")).dictionary_encode()
    keys = [unit_key(unit) for unit in written.dictionary.to_pylist()]
    names, positions = np.unique(np.array(keys, dtype=str), return_inverse=True)
    codes = positions[written.indices.to_numpy()]
    if len(names) < 2:
        return "".join(names), np.ones(len(codes), dtype=np.bool_)
    usual = names[np.bincount(codes, weights=counts).argmax()]
    allowed = (names == usual) | ((names == "") & (not scales_the_number(usual)))
    return str(usual), np.asarray(allowed[codes])


def _checked(cells: Cells, values: Floats) -> Floats:
    """Refuses infinity, and applies markers such as `missing: [-999]`."""
    values = without_markers(values, cells.table.reading)
    if np.isinf(values).any():
        advice = "Correct it, or add `missing: [inf, -inf]`."
        raise cells.error(np.isinf(values), f"is infinite. {advice}")
    return values


def _truth_values(cells: Cells) -> Floats | None:
    distinct = cells.distinct
    yes, no = distinct.among(["true", "yes", "1"]), distinct.among(["false", "no", "0"])
    if not (yes | no | distinct.among(no_number(cells.table.reading))).all():
        return None
    return np.asarray(np.where(yes | no, yes, np.nan)[distinct.codes])


def read_numbers(
    cells: Cells, trained: Column | None = None, found: Floats | Parsed | None = None
) -> tuple[Column, Floats]:
    """A column that must be numeric. `found` is what it has already been parsed to, if anything."""
    if found is None:
        boolean = pa.types.is_boolean(cells.values.type)
        found = _floats(cells.values) if boolean else plain_numbers(cells)
        if found is None and trained and (trained.low, trained.high) == (0, 1):
            found = _truth_values(cells)
        found = parse_numbers(cells) if found is None else found
    values = found.spread(cells, "number") if isinstance(found, Parsed) else found
    values = _checked(cells, values)
    unit = found.unit if isinstance(found, Parsed) else ""
    if trained is not None:
        return trained, in_trained_unit(cells, values, unit, trained)
    values, column = as_shown(cells, values, unit)
    return with_range(column, values), values
