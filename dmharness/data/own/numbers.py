"""Parse numbers with decimal commas, thousands marks, signs, currencies and units."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from dmharness.data.names import quoted, words
from dmharness.data.own.entry import ReadOptions
from dmharness.data.own.table import ColumnSchema, Floats, Parsed, RawColumn, is_text, matching

SAMPLE = 500
LARGEST_FRACTION = 10
"""Bare numbers up to this may be ratios, where 1 is 100%. Larger ones are percentage points."""

NUMBER = (
    r"(?P<opening>\(?)(?P<sign>[-+]?)"
    r"(?P<currency>[A-Z]{0,2}\p{Sc}|USD|EUR|GBP|CHF|JPY|INR|) ?(?P<late_sign>-?)"
    r"(?P<digits>[\d.,' ]*\d\.?)(?P<exponent>[eE][-+]?\d+|)"
    r"(?P<unit> ?[%\p{Sc}]|[ \x{b0}][\pL\x{b0}][\pL/23]*|[km]g|lbs?|[kcm]m|ml|min|yrs?|[kK]"
    r"|g|cc|ms|mph|b?hp|kW|ft|oz|\x{b0}|)"
    r"(?P<closing>[-)]?)"
)
_DIGITS = {
    ".": r"(\d*|[1-9]\d{0,2}([,' ]\d{3})+|[1-9]\d?(,\d\d)+,\d{3})(\.\d*)?",
    ",": r"(\d*|[1-9]\d{0,2}([.' ]\d{3})+)(,\d*)?",
}
_WHICH_MARK = (
    "could have a decimal mark or a thousands mark. "
    'Say which mark is the decimal one: `decimal: "."` or `decimal: ","`.'
)
_SAME = {"usd": "$", "us$": "$", "eur": "\u20ac", "gbp": "\u00a3", "jpy": "\u00a5", "inr": "\u20b9"}
_SAME |= {"percent": "%", "pct": "%", "yr": "year", "hr": "hour", "degc": "\u00b0c"}
_CASE_COUNTS = re.compile(r"[mM](Wh?|V|Hz|Pa|J)|[kKMGT][bB]")
"""A megawatt is no milliwatt, and a byte is no bit."""
_CURRENCY = re.compile(r"[a-z]{0,2}[$\u00a2-\u00a5\u20a0-\u20bf]|chf")
_MULTIPLIER = re.compile(r"%|(.*\W)?(k|m|mn|bn?|mio|tsd|thousand|million|billion)")


def read_numbers(
    cells: RawColumn, trained: ColumnSchema | None = None, found: Floats | Parsed | None = None
) -> tuple[ColumnSchema, Floats]:
    """Read a column that must be numeric. `found` is the result of parsing it, if that is done."""
    options, is_boolean = cells.table.options, pa.types.is_boolean(cells.values.type)
    if found is None:
        found = _floats(cells.values) if is_boolean else plain_numbers(cells)
    if found is None and trained and (trained.low, trained.high) == (0, 1):
        yes, no = map(cells.distinct.among, (["true", "yes", "1"], ["false", "no", "0"]))
        if (yes | no | cells.distinct.among(options.no_number)).all():
            found = np.where(yes | no, yes, np.nan)[cells.distinct.codes]
    found = parse_numbers(cells) if found is None else found
    stored, unit = (
        (found.by_row(cells, "number"), found.unit) if isinstance(found, Parsed) else (found, "")
    )
    stored = without_markers(stored, options)
    cells.refuse(np.isinf(stored), "is infinite. Correct it, or add `missing: [inf, -inf]`.")

    # The values are those that a reader of the file sees, so a workbook's 0.12 may be 12%.
    sign, in_its_row = cells.table.signs.get(cells.name, ""), cells.table.units.get(cells.name)
    if sign == "%" and not unit:
        shown, values = ColumnSchema("numeric", "%", fractions=True), _as_points(stored)
    else:
        shown, values = ColumnSchema("numeric", unit or unit_key(in_its_row or sign)), stored
    if trained is None:
        return shown.with_range(values), values
    if trained.unit in (shown.unit, shown.unit.lower()) or np.isnan(values).all():
        return trained, values
    if trained.unit:
        return trained, _in_trained_unit(cells, values, shown.unit, trained)

    # Training had bare numbers. A DataFrame that pandas read from a workbook has lost its formats.
    if not (unit or in_its_row or (shown.fractions and _could_be_points(cells, values, trained))):
        return trained, stored
    if not _is_implied(cells, values, shown.unit, trained):
        cells.refuse(
            ~np.isnan(values),
            f"is in {quoted(shown.unit)}{' by the row of units' if in_its_row and not unit else ''}"
            ", and the training data has bare numbers. Leave out the unit, once the numbers are "
            "on the scale of the training data.",
        )
    return trained, values


def without_markers(values: NDArray[Any], options: ReadOptions) -> NDArray[Any]:
    """Put NaN in place of the numbers that `missing` lists, such as -999."""
    for marker in options.missing or ():
        with suppress(ValueError):
            values = np.where(values == float(marker), np.nan, values)
    return values


def decimal_shown(text: pa.Array) -> str | None:
    """Return the decimal mark that these cells prove. 1,5 and 1,234.5 prove one; 1,234 does not."""
    digits = pc.utf8_trim(text, " +-%$\u20ac\u00a3\u00a0")
    has_digit = matching(digits, r"(?s).*\d.*")
    point, comma = (has_digit & matching(digits, _DIGITS[mark]) for mark in ".,")
    # Most must be numbers, as a text column may hold a 1.5 or a 1,2 of another meaning.
    if 2 * (point | comma).sum() <= has_digit.sum():
        return None
    return _majority(int((point & ~comma).sum()), int((comma & ~point).sum()))


def _majority(points: int, commas: int) -> str | None:
    return None if points == commas == 0 else "." if points >= commas else ","


def plain_numbers(cells: RawColumn) -> Floats | None:
    """Take the fast path, which suits typed numbers, and text that holds only bare numbers."""
    kind, options, habits = cells.values.type, cells.table.options, cells.table.habits
    if pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind):
        return _floats(cells.values)
    if not is_text(cells.values):
        return None
    head = cells.values.slice(0, SAMPLE)
    mark = options.decimal or decimal_shown(head) or habits.decimal
    mark = mark or ("." if habits.separator in (",", "") else None)

    def tidied(text: pa.ChunkedArray) -> Iterator[pa.ChunkedArray]:
        if mark == "." or not pc.any(pc.match_substring(text, ".")).as_py():
            text = pc.replace_substring(text, ",", ".") if mark == "," else text
            yield text
            text = pc.ascii_trim_whitespace(text)
            yield pc.if_else(pc.is_in(text, pa.array(options.no_number, kind)), None, text)

    def cast(whole: pa.ChunkedArray) -> Floats | None:
        for text in tidied(whole):
            with suppress(pa.ArrowInvalid):
                _floats(text.slice(0, SAMPLE))
                return _floats(text)
        return None

    # Tidying is slow, and so is a cast that fails, so both are tried on the first cells first.
    return None if cast(head) is None else cast(cells.values)


def _floats(values: pa.Array) -> Floats:
    """Adding 0 turns -0, which would change the fingerprint, into 0."""
    return np.asarray(values.cast(pa.float64(), safe=False), dtype=np.float64) + 0.0


def parse_numbers(cells: RawColumn) -> Parsed:
    distinct, options, habits = cells.distinct, cells.table.options, cells.table.habits
    text = distinct.text
    if not pc.all(pc.string_is_ascii(text)).as_py():
        text = pc.replace_substring_regex(pc.utf8_normalize(text, "NFKC"), "[\u2212\u2013]", "-")
        text = pc.replace_substring(text, "\u2019", "'")
    # Accountants write $(90.50) for a debt, and $- for nothing.
    text = pc.replace_substring_regex(text, r"^(\p{Sc}) *\(", r"(\1")
    text = pc.replace_substring_regex(text, r"^(\p{Sc}) *-$", r"\10")
    present = ~distinct.among(options.no_number)
    rows = np.flatnonzero(present & matching(text, NUMBER))
    part = pc.extract_regex(text.take(rows), f"^{NUMBER}$").field
    digits, counts = part("digits"), distinct.counts[rows]

    fits = {mark: matching(digits, pattern) for mark, pattern in _DIGITS.items()}
    shown = _majority(counts[fits["."] & ~fits[","]].sum(), counts[fits[","] & ~fits["."]].sum())
    mark = options.decimal or shown or habits.decimal
    doubtful = np.zeros(len(text), dtype=np.bool_)
    if mark is None:
        # Where commas separate the cells, nobody writes 1.234 for a thousand.
        has_a_mark = ".*,.*" if habits.separator in (",", "") else ".*[.,].*"
        doubtful[rows] = fits["."] & matching(digits, has_a_mark)
        # Nor does anybody write thousandths of a dollar after a comma.
        doubtful[rows] &= ~matching(joined(part("currency"), digits), r"[$\x{a3}][\d,]+")
        mark = "."
    valid = fits[mark] & (matching(part("opening"), r"\(") == matching(part("closing"), r"\)"))

    # 5 kg cannot be compared with 200 g, nor 12% with 0.12, nor 1.2k with 900. $5 can with 7.
    written = joined(part("currency"), part("unit")).dictionary_encode()
    keys = np.array([unit_key(unit) for unit in written.dictionary.to_pylist()], dtype=str)
    units, positions = np.unique(keys, return_inverse=True)
    codes = positions[written.indices.to_numpy()]
    usual = str(units[np.bincount(codes, weights=counts * valid).argmax()]) if len(rows) else ""
    valid &= ((units == usual) | ((units == "") & (not _MULTIPLIER.fullmatch(usual))))[codes]

    bare = pc.replace_substring(pc.replace_substring_regex(digits, f"[^0-9{mark}]", ""), ",", ".")
    sizes = _floats(joined(bare, part("exponent")).filter(valid))
    negative = matching(joined(part("sign"), part("late_sign"), part("closing")), ".*[-)].*")
    values = np.full(len(text), np.nan)
    values[rows[valid]] = np.where(negative[valid], 0 - sizes, sizes)
    values[present & matching(text, r"(?i)[-+]?(inf|infinity|\x{221e})")] = np.inf
    return Parsed(values, present & np.isnan(values), {_WHICH_MARK: doubtful}, usual)


def joined(*parts: pa.Array) -> pa.Array:
    return pc.binary_join_element_wise(*parts, pa.scalar("", parts[0].type))


def unit_key(unit: str) -> str:
    """Return a key that is equal for `Years`, `year` and `(years)`, and for `$` and `USD`."""
    if _CASE_COUNTS.fullmatch(unit := unit.strip(" ()[]")):
        return unit
    key = re.sub(r"(..)s$", r"\1", unit.lower())
    return _SAME.get(key, key)


def _in_trained_unit(cells: RawColumn, values: Floats, unit: str, trained: ColumnSchema) -> Floats:
    """Refuse values that may be in another unit than training's. A factor would be a guess."""
    known, expected = ~np.isnan(values), quoted(trained.unit)
    if unit:
        cells.refuse(known, f"is not in the unit of the training data, {expected}. Convert it.")
    if trained.fractions and _fits(_as_points(values), trained):
        return _as_points(values)
    may_be_ratios = trained.unit == "%" and values[known].any() and _fits(values * 100, trained)
    if may_be_ratios or not trained.holds(values, margin=_reach(trained)):
        cells.refuse(
            known,
            f"has no unit, and may not be in that of the training data, {expected}, which runs "
            f"from {trained.low:g} to {trained.high:g}. Write the unit.",
        )
    return values


def _could_be_points(cells: RawColumn, points: Floats, trained: ColumnSchema) -> bool:
    """A few small percentages are no surprise among fractions, but a whole column of them is."""
    doubted = _reach(trained) > LARGEST_FRACTION or "%" in _units_named(cells.name)
    return _fits(points, trained) and (doubted or len(points) > 5) and bool(points.any())


def _is_implied(cells: RawColumn, values: Floats, unit: str, trained: ColumnSchema) -> bool:
    """Return whether bare training numbers were evidently in the unit that a new file writes."""
    named = _units_named(cells.name)
    if unit == "%":
        evident = _reach(trained) > (1.5 if unit in named else LARGEST_FRACTION)
    elif _CURRENCY.fullmatch(unit):
        evident = unit in named or not any(map(_CURRENCY.fullmatch, named))
    else:
        return unit in named
    return evident and trained.holds(values)


def _units_named(name: str) -> set[str]:
    return set(map(unit_key, [*re.findall(r"[^\W\d_]+|[^\w\s]", name), *words(name)]))


def _as_points(fractions: Floats) -> Floats:
    """Rounding makes 0.07 the very number that `7%` is read as."""
    return np.round(fractions * 100, 10)


def _reach(trained: ColumnSchema) -> float:
    return max(abs(trained.low), abs(trained.high))


def _fits(values: Floats, trained: ColumnSchema) -> bool:
    """Return whether no value is much larger than the training values."""
    return bool(np.fmax.reduce(np.abs(values), initial=0) <= 2 * _reach(trained))
