"""Infer what a column of the training file holds, and whether a model may learn from it.

An identifier names an entity, such as a patient, and has many values with few rows each. A code
names an attribute, such as a postcode, and is a category. Where the name and the counts leave that
open, the rows decide, because those of one entity resemble each other.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from dmharness.data.names import quoted, words
from dmharness.data.own import dates, images, media, numbers, table as raw
from dmharness.data.own.categories import read_categories
from dmharness.data.own.entry import Kind
from dmharness.data.own.table import (
    ColumnSchema,
    Floats,
    Media,
    Parsed,
    RawColumn,
    Values,
    is_text,
    matching,
)
from dmharness.errors import DataError

FEW_VALUES = 20
FEWEST_PEOPLE = 8
ROWS_OF_A_CODE = 5
FEW_ROWS, MANY_ROWS = 10, 100
"""These count the rows per value. Between the two, a name such as `store_id` settles nothing."""
FIRST_ROWS = 1000
"""The first rows settle most questions, which spares a pass over all."""
SERIALS_OF_RECENT_DAYS = (dates.SERIAL_OF_1970, 51_136)

# These patterns match a name's words in lower case, joined by spaces.
_SOMEONE = (
    "patient|subject|participant|respondent|customer|cust|client|user|student|pupil|employee"
    "|applicant|borrower|donor|driver|player|speaker|author|visitor|kunden?|cliente|paciente"
)
_PERSON = f"{_SOMEONE}|person|individual|member|household|family|account|acct|emp|pat|pt|u?subj|hh"
_THING = (
    "order|invoice|loan|policy|claim|case|contract|ticket|card|cc|serial|phone|record|device"
    "|session|passport|nhs"
)
_NUMBERED = "id|uid|uuid|guid|identifier|no|nr|nbr|num|number|nummer|key|ref|name|hash"
_NAMES_A_PERSON = re.compile(
    rf"(.* )?({_PERSON}) ?({_NUMBERED})( \w+)?|id ({_PERSON})|({_SOMEONE}) code|mrn|ssn|pid"
)
_NAMES_A_THING = re.compile(
    rf"(.* )?({_THING}) ?({_NUMBERED})|id|uid|uuid|guid|ref|reference|(full )?name"
    r"|e ?mail( address)?|phone|iban|imei|msisdn"
)
_HAS_ID = re.compile(r"(.* )?(id|uid|uuid|guid|identifier)|(.+ )?id [a-z]{3,}.*|.+ id \w+")
_ENDS_IN_ID = re.compile(r"(.* )?\w+(?<![aoubmlk])(?<!ac|gr|br|ip|ap|ov|iv|ig)id")
"""It matches `companyid`, but not `paid`, `fluid`, `valid` or `acid`."""
_NAMES_A_NUMBERING = re.compile(r"(.* )?(no|nr|nbr|number|key)")
_NAMES_THE_ROW = re.compile(r"index|row|row ?(id|number)|column 1|unnamed \d+|level 0|")
_NAMES_A_CODE = re.compile(
    r"(.* )?(code|zip|zipcode|postcode|postal|postalcode|plz|fips|naics|icd)( \d+)?|.+ cd"
)
_NAMES_AN_ATTRIBUTE = re.compile(
    r"\b(type|kind|class|category|group|status|source|reason|level|model|brand|product|diag\w*"
    r"|city|town|county|district|region|state|country|zip\w*|post\w*)\b"
)
_NAMES_A_QUANTITY = re.compile(
    r"\b(age|amount|amt|balance|count|income|price|cost|salary|score|total|sum|value|size|length"
    r"|weight|height|year|month|week|day|hour|minute|second|time|duration|qty|quantity)s?\b"
)
_IS_COUNTED = re.compile(r"(n|num|total) .*|.* of .*|.* (count|score|total)")
_RANDOM_TOKEN = r"(?i)[0-9a-f-]*[a-f][0-9a-f-]{7,}|[0-9a-f-]{7,}[a-f][0-9a-f-]*|\S+@\S+\.\S+"
_MEASUREMENT = r".*\d:\d\d.*|\D{0,4}\d[\d,]*\.\d+\D*|\d[\d,]*( [^\d]+|\PL?\p{Ll}{1,4}( .*)?|\x{b0})"
_PROSE = r"(?s)(\S+\s+){3,}\S.*|.*\s\p{Ll}\pL+.*|.*[\p{Han}\p{Hiragana}\p{Thai}]{6}.*"
"""A name has few words, each with a capital, and a serial number has none."""
_SENTENCE = (
    r"(?s).*(\pL\pP?\s+\p{Ll}{2}\S*\s+\S|\S\s+\S*\pL\pP?\s+\p{Ll}{2}).*"
    r"|.*[\p{Han}\p{Hiragana}\p{Thai}]{6}.*|([\p{Lo}\pM\pP]+\s+){4}.*"
)
"""It has three words or more, and a word in lower case follows another, unless it has no case."""
_MEDIA_NAMES: dict[Media, str] = {"image": "paths of images", "text": "free text"}

Fitted = tuple[ColumnSchema, Values]
Evidence = Literal["stated", "person", "name", "values"]
"""What says that rows with one value belong together, from the surest to the least sure."""


@dataclass(frozen=True)
class LeftOut:
    reason: str
    evidence: Evidence | None = None
    media: Media | None = None
    """What a backbone would read the column as."""


def fit_column(
    cells: RawColumn, kind: Kind | None, needed: bool, backbone: bool = False
) -> Fitted | LeftOut:
    """Read a column, or say why it is left out. A stated `kind` keeps it, and so does `needed`.

    Free text and paths of images are read only for a `backbone`.
    """
    found = kind if kind == "image" or kind == "text" else None
    is_open = not (kind or needed)
    if backbone and is_open:
        found = _evident_media(cells)
    fitted = LeftOut("") if found else _fit_plain_column(cells, kind, needed)
    if not isinstance(fitted, LeftOut):
        return fitted
    if not (found := found or (_evident_media(cells) if is_open else None) or fitted.media):
        return fitted
    if backbone:
        return ColumnSchema(found), media.read_media(cells, ColumnSchema(found))
    reason = f"{_MEDIA_NAMES[found]}, for which `model: {{backbone: ...}}` is needed"
    return replace(fitted, reason=reason, media=found)


def _evident_media(cells: RawColumn) -> Media | None:
    """Recognise paths and sentences whatever the column's name is, and even if they repeat."""
    if not (is_text(cells.values) or pa.types.is_dictionary(cells.values.type)):
        return None
    head = _head(cells)
    head = head.filter(pc.not_equal(head, ""))
    # The patterns below are slow to compile, and a file may have thousands of columns of numbers.
    if matching(head, r"[-+.,\deE ]*").all():
        return None
    is_a_path = matching(head, f".*{images.PICTURE.pattern}") & ~matching(head, r"\w\w+://.*")
    if is_a_path.mean() <= 0.5 and matching(head, _SENTENCE).mean() <= 0.5:
        return None
    counts = _rows_per_value(cells)
    # A few files or phrases that many rows share, such as flags or job titles, are categories.
    if is_a_path.mean() > 0.5:
        return "image" if len(counts) > FEW_VALUES or counts.mean() < 2 else None
    hardly_repeat = counts.sum() <= len(counts) * (FEW_ROWS if len(counts) > FEW_VALUES else 1)
    return "text" if hardly_repeat and len(counts) > ROWS_OF_A_CODE else None


def _fit_plain_column(cells: RawColumn, kind: Kind | None, needed: bool) -> Fitted | LeftOut:
    if kind == "identifier":
        return LeftOut("an identifier, as stated", "stated")
    if kind in ("numeric", "date"):
        return numbers.read_numbers(cells) if kind == "numeric" else dates.read_dates(cells)
    needed = needed or kind is not None
    if not needed and (identifier := _named_identifier(cells)):
        return identifier
    values: Values
    if not (kind or _holds_codes(cells)) and (measured := measured_column(cells)):
        column, values = measured
    elif not needed and (many := _too_many_values(cells)):
        return many
    else:
        place = f"{cells.table.origin}: the column {quoted(cells.name)}"
        count = len(_rows_per_value(cells))
        raw.check_limit(place, count, raw.MAX_CATEGORIES, "categories", "Add it to `drop`.")
        column, values = read_categories(cells, declared=kind is not None)
        # Excel writes TRUE, Python True and JSON true.
        if [name.lower() for name in column.categories] == ["false", "true"]:
            column = ColumnSchema("categorical", categories=["False", "True"])
            values = values.rename_categories(str.capitalize)
    if needed:
        return column, values
    if len(pd.unique(values[:FIRST_ROWS])) < 2 and len(pd.unique(values)) < 2:
        return LeftOut("empty" if pd.isna(values[0]) else "the same in every row")
    numbering = _row_numbers(cells, np.asarray(values)) if column.kind == "numeric" else None
    return numbering or (column, values)


def as_left_out(cells: RawColumn, kind: Kind | None = None) -> LeftOut | None:
    """Say why a column would be left out, if it would. Its cells cause no error and no note."""
    notes = len(cells.table.notes)
    try:
        fitted = fit_column(cells, kind, needed=False)
    except DataError:
        return None
    finally:
        del cells.table.notes[notes:]
    return fitted if isinstance(fitted, LeftOut) else None


def measured_column(cells: RawColumn) -> tuple[ColumnSchema, Floats] | None:
    """Read the column as numbers or dates, or return None if it holds categories."""
    if dates.is_typed_date(cells):
        return dates.read_dates(cells)
    if (values := numbers.plain_numbers(cells)) is not None:
        return numbers.read_numbers(cells, found=values)
    if not is_text(cells.values):
        return None
    if _is_the_rule(cells, parsed := numbers.parse_numbers(cells), "numbers"):
        return numbers.read_numbers(cells, found=parsed)
    if _is_the_rule(cells, parsed := dates.parse_dates(cells), "dates"):
        return dates.read_dates(cells, parsed=parsed)
    return None


def _is_the_rule(cells: RawColumn, parsed: Parsed, kind: str) -> bool:
    """Return whether the cells that did not parse are strays, and not a sign of categories."""
    read, counts, text = ~np.isnan(parsed.values), cells.distinct.counts, cells.distinct.text
    good, bad = counts[read], counts[parsed.strays]
    if not len(good) or (good.sum() < bad.sum() and len(good) <= len(bad)):
        return False
    if not len(bad):
        return True
    scale = len(good) <= FEW_VALUES and bad.min() >= max(ROWS_OF_A_CODE, counts.sum() / 100)
    scale |= len(good) == 1 and len(bad) > 1  # An example is 0, a, b and c.
    codes = parsed.strays & ~matching(text, numbers.NUMBER)
    serials = codes.sum() > max(FEW_VALUES, len(good) / 5)
    # Among diagnoses such as 250.83, a few are written V57 or E885.
    lettered = matching(text.filter(parsed.strays), r"[A-Z]\d\d[\d.]*").all()
    lettered &= len(bad) > 2 or bool(_NAMES_AN_ATTRIBUTE.search(_name(cells)))
    truth_values = ["0", "1", "true", "false", "yes", "no", *cells.table.options.no_category]
    if scale or serials or lettered or cells.distinct.among(truth_values).all():
        example = quoted(text[int(parsed.strays.argmax())].as_py())
        cells.table.notes.append(
            f"{quoted(cells.name)} is not read as {kind}: {bad.sum():,} of its cells are text, "
            f"such as {example}"
        )
        return False
    return True


def _name(cells: RawColumn) -> str:
    """In a file without a header, the made-up names say nothing."""
    return " ".join(words(cells.name)) if cells.table.options.header != 0 else "?"


def _rows_per_value(cells: RawColumn) -> NDArray[Any]:
    return cells.distinct.counts[~cells.distinct.among(cells.table.options.no_category)]


def _head(cells: RawColumn) -> pa.Array:
    return RawColumn(cells.name, cells.values.slice(0, FIRST_ROWS), cells.table).distinct.text


def _is_measured(cells: RawColumn) -> bool:
    """Return whether it is evidently a count, a date or a measurement, whatever its name says."""
    if _IS_COUNTED.fullmatch(_name(cells)) or pa.types.is_temporal(cells.values.type):
        return True
    head = _head(cells)
    fractions = matching(head, r"-?\d*[.,]\d*[1-9]\d*(e-?\d+)?").sum()
    return bool(2 * fractions > len(head) or matching(head, r"-\d{1,6}(\.0)?").sum() > 2)


def _holds_codes(cells: RawColumn) -> bool:
    """Return whether its name or its leading zeros show that its numbers are not quantities."""
    name = _name(cells)
    if _NAMES_A_CODE.fullmatch(name) or _HAS_ID.fullmatch(name):
        return "icd" in name or not _is_measured(cells)
    if not is_text(cells.values) or _NAMES_A_QUANTITY.search(name):
        return False
    head = _head(cells)
    if 2 * matching(head, r"\d+").sum() < len(head):
        return False
    digits = cells.distinct.text.filter(matching(cells.distinct.text, r"\d+"))
    padded, widths = matching(digits, r"0\d+"), pc.unique(pc.utf8_length(digits)).to_numpy()
    if not padded.any() or (len(widths) > 1 and padded.sum() < min(len(digits) / 2, FEW_VALUES)):
        return False
    # A short number that hardly repeats was padded to fill a field.
    return bool(widths.max() > 4 or len(digits) <= max(FEW_VALUES, len(cells.values) / 4))


def _named_identifier(cells: RawColumn) -> LeftOut | None:
    """Leave the column out if its name and its counts clearly show it to be an identifier."""
    name = _name(cells)
    person = bool(_NAMES_A_PERSON.fullmatch(name))
    bare, thing = bool(re.fullmatch(_PERSON, name)), bool(_NAMES_A_THING.fullmatch(name))
    if not (person or bare or thing or _HAS_ID.fullmatch(name) or _ENDS_IN_ID.fullmatch(name)):
        return None
    if _NAMES_THE_ROW.fullmatch(name) or _is_measured(cells):
        return None
    counts = _rows_per_value(cells)
    if bare:  # `subject` may be a school's, and `household` a count.
        number = r"\S*\d\S*" if re.fullmatch(_SOMEONE, name) else r"\pL\S*\d\S*"
        person = bool(matching(_head(cells), number).mean() > 0.5)
        thing = is_text(cells.values) and not matching(_head(cells), r".*\d.*").any()
    if person and len(counts) >= FEWEST_PEOPLE:
        return _identifier(len(counts), "person")
    if len(counts) <= FEW_VALUES or _NAMES_AN_ATTRIBUTE.search(name) or (bare and not thing):
        return None
    is_few = counts.mean() <= (min(MANY_ROWS, len(counts)) if thing else FEW_ROWS)
    return _identifier(len(counts), "name") if is_few else None


def _too_many_values(cells: RawColumn) -> LeftOut | None:
    """Leave out a column of text or codes whose values repeat too rarely to be categories."""
    counts = _rows_per_value(cells)
    if len(counts) <= FEW_VALUES:
        return None
    name, head, count = _name(cells), _head(cells), f"{len(counts):,}"
    if counts.mean() >= 2:
        is_random = counts.mean() <= MANY_ROWS and matching(head, _RANDOM_TOKEN).mean() > 0.9
        return _identifier(len(counts), "values") if is_random and not _names_a_code(name) else None
    if matching(head, _MEASUREMENT).mean() > 0.9:
        return LeftOut(f"{count} values in a notation that is not read as numbers or dates")
    if matching(head, _PROSE).mean() > 0.5:
        return LeftOut("free text", media="text")
    if _names_a_code(name):
        return LeftOut(f"{count} codes that hardly repeat (`kinds` can keep it)")
    return _identifier(len(counts), None if _NAMES_THE_ROW.fullmatch(name) else "values")


def _names_a_code(name: str) -> bool:
    return bool(_NAMES_AN_ATTRIBUTE.search(name) or _NAMES_A_CODE.fullmatch(name))


def doubtful_identifier(cells: RawColumn) -> LeftOut | None:
    """Return the reason to leave an input out, should `rows_are_alike` confirm the suspicion."""
    name = _name(cells)
    patterns = (_HAS_ID, _ENDS_IN_ID, _NAMES_A_THING, _NAMES_A_NUMBERING, re.compile(_PERSON))
    named = any(pattern.fullmatch(name) for pattern in patterns)
    serial = r"[\w#-]*(\pL[\w-]*\d|\d[\w-]*[-\pL])[\w-]*"
    if not (named or (is_text(cells.values) and matching(_head(cells), serial).mean() > 0.8)):
        return None
    if _names_a_code(name) or _NAMES_A_QUANTITY.search(name) or _is_measured(cells):
        return None
    counts = _rows_per_value(cells)
    if len(counts) <= FEW_VALUES or counts.mean() > min(MANY_ROWS, len(counts)):
        return None
    return _identifier(len(counts), "values")


def rows_are_alike(cells: RawColumn, others: Iterable[Any]) -> bool:
    """Return whether rows that share a value are close in a third of the `others` (two or more).

    A few that are listed together count too, since that is how an entity's records are exported.
    """
    codes = cells.distinct.codes[: 100 * FIRST_ROWS]
    order = np.argsort(codes, kind="stable")
    same = np.flatnonzero(np.diff(codes[order]) == 0)
    first, second = order[same], order[same + 1]
    are_few = len(codes) <= FEW_ROWS * (len(codes) - len(same))
    if are_few and (second - first == 1).sum() > 0.9 * len(same):
        return True
    strangers = np.random.default_rng(0).permutation(second)
    close = [
        2 * distances(values, first, values, second).sum()
        < distances(values, first, values, strangers).sum()
        for values in others
    ]
    return bool(sum(close) >= max(2, len(close) / 3))


def distances(values: Any, rows: NDArray[Any], others: Any, other_rows: NDArray[Any]) -> Floats:
    """Compare pairs of cells of two columns. Categories, which must share codes, lie 1 apart."""
    if isinstance(values, pd.Categorical):
        return np.asarray(values.codes[rows] != others.codes[other_rows], dtype=np.float64)
    return np.asarray(np.nan_to_num(np.abs(values[rows] - others[other_rows])))


def _row_numbers(cells: RawColumn, values: Floats) -> LeftOut | None:
    """Leave out a column of numbers that only count the rows."""
    name = _name(cells)
    is_an_index = bool(_NAMES_THE_ROW.fullmatch(name))
    named = is_an_index or bool(_NAMES_A_NUMBERING.fullmatch(name))
    # An index starts anew in each of the tables that were joined, and repeats in a resample.
    least = 0.1 if is_an_index and name != "index" else 0.9 if named else 1
    for some in (values[:FIRST_ROWS], values):
        present = some[~np.isnan(some)]
        distinct = len(pd.unique(present))
        if (present % 1).any() or distinct < len(present) * least:
            return None
    # Whole numbers that fill half of their range without one repeat were counted out, unless they
    # are a spreadsheet's serials for a run of days.
    low, high = SERIALS_OF_RECENT_DAYS
    counted_out = np.ptp(present) < 2 * distinct and not low < present.min() < high
    return _identifier(distinct, None) if distinct > FEW_VALUES and (named or counted_out) else None


def _identifier(distinct: int, evidence: Evidence | None) -> LeftOut:
    reason = f"like an identifier, with {distinct:,} different values (`kinds` can keep it)"
    return LeftOut(reason, evidence)


def is_a_copy(values: Values, other: Any) -> bool:
    """Return whether a column says what `other` does, even in other words, as 1 for each yes."""
    for rows in (slice(FIRST_ROWS), slice(None)):
        codes, distinct = pd.factorize(values[rows])
        if not np.array_equal(codes, pd.factorize(other[rows])[0]):
            return False
    # Any two columns without a repeat would pass so far, and so would many in a few rows.
    repeats = len(distinct) * ROWS_OF_A_CODE <= (codes >= 0).sum()
    return len(codes) > FEW_VALUES and bool(repeats or pd.Index(values).equals(pd.Index(other)))
