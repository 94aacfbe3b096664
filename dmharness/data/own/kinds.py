"""What a column of the training file holds, and whether a model can learn from it."""

import re
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from dmharness.data.own import dates, numbers
from dmharness.data.own.categories import read_categories
from dmharness.data.own.entry import Kind
from dmharness.data.own.limits import MAX_CATEGORIES, check_limit
from dmharness.data.own.markers import no_category
from dmharness.data.own.names import quoted, words
from dmharness.data.own.schema import Values
from dmharness.data.own.table import Cells, Column, Floats, Parsed, is_text, matching

FEW_VALUES = 20
ROWS_OF_A_CODE = 5
ROWS_OF_AN_ENTITY = 50
"""The most that an identifier's values have on average, unless its name says whom it names."""
ROWS_OF_A_SERIAL = 10
"""Likewise, where only the look of the values, such as C1042, suggests an identifier."""
FIRST_ROWS = 1000
"""They settle most questions, which spares a pass over all."""

# These patterns match a name's words in lower case, joined by spaces.
_PERSON = (
    "patient|subject|participant|respondent|person|individual|customer|cust|client|user|member"
    "|student|pupil|employee|applicant|borrower|donor|driver|player|speaker|author|household"
    "|family|account|acct|kunden?|cliente|paciente"
)
_THING = "order|invoice|loan|policy|claim|case|contract|ticket|card|serial|phone|record|device"
_NUMBERED = "id|uid|uuid|guid|identifier|no|nr|nbr|num|number|nummer|key|ref|code|name|hash"
_NAMES_A_PERSON = re.compile(rf"(.* )?({_PERSON}) ?({_NUMBERED})|id ({_PERSON})|mrn|ssn|pid")
_NAMES_AN_ENTITY = re.compile(
    rf"(.* )?(id|uid|uuid|guid|identifier|({_THING}) ?({_NUMBERED}))|id .*"
    rf"|{_PERSON}|(full )?name|e ?mail( address)?|phone|iban"
)
_NAMES_A_NUMBERING = re.compile(r"(.* )?(no|nr|nbr|number|key)")
_NAMES_THE_ROW = re.compile(r"index|row|row ?(id|number)|column 1|unnamed \d+|level 0|")
_NAMES_A_CODE = re.compile(
    r"(.* )?(id|code|cd|zip|zipcode|postcode|postal|postalcode|plz|fips|naics|icd)( \d+)?|id .*"
)
_NAMES_AN_ATTRIBUTE = re.compile(
    r"\b(type|kind|class|category|group|status|source|reason|level|model|brand|product|diag\w*"
    r"|city|town|county|district|region|state|country|zip\w*|post\w*)\b"
)
_NAMES_A_QUANTITY = re.compile(
    r"\b(age|amount|amt|balance|count|income|price|cost|salary|score|total|sum|value|lines|size"
    r"|length|weight|height|year|month|week|day|hour|minute|second|time|duration|qty|quantity)s?\b"
)
_NAMES_A_DATE = re.compile(r".*\b(date|datum|fecha|dob|born|birth\w*)\b.*|.* (at|on)")
_RANDOM_TOKEN = r"(?i)[0-9a-f-]*[a-f][0-9a-f-]{7,}|[0-9a-f-]{7,}[a-f][0-9a-f-]*|\S+@\S+\.\S+"


Evidence = Literal["stated", "name", "values"]


@dataclass(frozen=True)
class LeftOut:
    reason: str
    evidence: Evidence | None = None
    """If rows that share a value belong together, what says so."""


Fitted = tuple[Column, Values]


def fit_column(cells: Cells, kind: Kind | None, needed: bool) -> Fitted | LeftOut:
    """The column, or why it is left out. One that is `needed`, or has a stated kind, never is."""
    if kind == "identifier":
        return LeftOut("an identifier, as stated", "stated")
    if kind in ("numeric", "date"):
        return numbers.read_numbers(cells) if kind == "numeric" else dates.read_dates(cells)
    needed = needed or kind is not None
    if not needed and (identifier := _named_identifier(cells)):
        return identifier
    fitted: Fitted | None = None if kind or _holds_codes(cells) else measured_column(cells)
    if fitted is None:
        counts = _counts(cells)
        if not needed and (many := _too_many_values(cells, counts)):
            return many
        place = f"{cells.table.origin}: the column {quoted(cells.name)}"
        check_limit(place, len(counts), MAX_CATEGORIES, "categories", "Add it to `drop`.")
        fitted = _with_plain_truth(*read_categories(cells, declared=kind is not None))
    return fitted if needed else _why_useless(cells, *fitted) or fitted


def measured_column(cells: Cells) -> tuple[Column, Floats] | None:
    """The column as numbers or dates, or None if it holds categories."""
    if dates.is_typed_date(cells):
        return dates.read_dates(cells)
    if (values := numbers.plain_numbers(cells)) is not None:
        if _NAMES_A_DATE.fullmatch(_name(cells)) and dates.could_be_serials(values):
            return dates.read_dates(cells)
        return numbers.read_numbers(cells, found=values)
    if not is_text(cells.values):
        return None
    if _is_the_rule(cells, parsed := numbers.parse_numbers(cells), "numbers"):
        return numbers.read_numbers(cells, found=parsed)
    if _is_the_rule(cells, parsed := dates.parse_dates(cells), "dates"):
        return dates.read_dates(cells, parsed=parsed)
    return None


def _name(cells: Cells) -> str:
    """In a file without a header, the made-up names say nothing."""
    return " ".join(words(cells.name)) if cells.table.reading.header != 0 else "?"


def _counts(cells: Cells) -> Any:
    """The number of rows with each value."""
    return cells.distinct.counts[~cells.distinct.among(no_category(cells.table.reading))]


def _head(cells: Cells) -> pa.Array:
    return Cells(cells.name, cells.values.slice(0, FIRST_ROWS), cells.table).distinct.text


def _is_the_rule(cells: Cells, parsed: Parsed, kind: str) -> bool:
    """Whether the cells that did not parse are strays, rather than signs of a column of codes."""
    read, counts, text = ~np.isnan(parsed.values), cells.distinct.counts, cells.distinct.text
    good, bad = counts[read], counts[parsed.strays]
    if not len(good) or (good.sum() < bad.sum() and len(good) <= len(bad)):
        return False
    if not len(bad):
        return True
    scale = len(good) <= FEW_VALUES and bad.min() >= max(ROWS_OF_A_CODE, counts.sum() / 100)
    codes = parsed.strays & ~numbers.look_like_numbers(text)
    serials = codes.sum() > max(FEW_VALUES, len(good) / 5)
    # Among diagnoses such as 250.83, a few are written V57 or E885.
    lettered = matching(text.filter(parsed.strays), r"[A-Z]\d\d[\d.]*").all()
    lettered &= len(bad) > 2 or bool(_NAMES_AN_ATTRIBUTE.search(_name(cells)))
    if scale or serials or lettered or _are_truth_values(cells):
        example = quoted(text[int(parsed.strays.argmax())].as_py())
        cells.table.notes.append(
            f"{quoted(cells.name)} is not read as {kind}: {bad.sum():,} of its cells are text, "
            f"such as {example}"
        )
        return False
    return True


def _are_truth_values(cells: Cells) -> bool:
    words = ["0", "1", "true", "false", "yes", "no", *no_category(cells.table.reading)]
    return bool(cells.distinct.among(words).all())


def _holds_codes(cells: Cells) -> bool:
    """Whether its name or its leading zeros show that its numbers are not quantities."""
    name = _name(cells)
    if _NAMES_A_CODE.fullmatch(name):
        # `lines of code` is a quantity, and `age group id` is not.
        is_counted = " of " in name or name.startswith(("n ", "num "))
        return not is_counted and ("icd" in name or not _has_fractions(cells))
    if not is_text(cells.values) or _NAMES_A_QUANTITY.search(name):
        return False
    head = _head(cells)
    if 2 * matching(head, r"\d+").sum() < len(head):
        return False
    digits = cells.distinct.text.filter(matching(cells.distinct.text, r"\d+"))
    padded = matching(digits, r"0\d+")
    same_width = len(pc.unique(pc.utf8_length(digits))) == 1
    return bool(padded.any() and (same_width or padded.sum() >= min(len(digits) / 2, FEW_VALUES)))


def _has_fractions(cells: Cells) -> bool:
    head = _head(cells)
    return bool(2 * matching(head, r"-?\d*[.,]\d*[1-9]\d*(e-?\d+)?").sum() > len(head))


def _named_identifier(cells: Cells) -> LeftOut | None:
    """An identifier names an entity, and has many values with few rows each."""
    name = _name(cells)
    person = bool(_NAMES_A_PERSON.fullmatch(name))
    if not (person or _NAMES_AN_ENTITY.fullmatch(name)) or _NAMES_THE_ROW.fullmatch(name):
        return None
    if dates.is_typed_date(cells) or _has_fractions(cells):
        return None
    counts = _counts(cells)
    if len(counts) <= FEW_VALUES or (not person and _NAMES_AN_ATTRIBUTE.search(name)):
        return None
    person |= bool(re.fullmatch(_PERSON, name) and matching(_head(cells), r".*\d").any())
    if not person and counts.mean() > min(ROWS_OF_AN_ENTITY, len(counts) / 2):
        return None
    return LeftOut(_like_an_identifier(len(counts)), "name")


def _too_many_values(cells: Cells, counts: Any) -> LeftOut | None:
    """Why a column of text or codes cannot serve as categories, if it cannot."""
    if len(counts) <= FEW_VALUES:
        return None
    name, head = _name(cells), _head(cells)
    is_an_attribute = bool(_NAMES_AN_ATTRIBUTE.search(name) or _NAMES_A_CODE.fullmatch(name))
    identifier = LeftOut(
        _like_an_identifier(len(counts)), None if _NAMES_THE_ROW.fullmatch(name) else "values"
    )
    if counts.mean() < 2:
        if _is_free_text(head):
            return LeftOut(f"free text, with {len(counts):,} different values")
        if is_an_attribute:
            return LeftOut(f"{len(counts):,} codes that hardly repeat (`kinds` can keep it)")
        return identifier
    if is_an_attribute:
        return None
    if matching(head, _RANDOM_TOKEN).mean() > 0.9:
        return identifier if counts.mean() <= ROWS_OF_AN_ENTITY else None
    stems = pc.replace_substring_regex(head.filter(matching(head, r"\pL+[-_# ]?\d+")), r"\d", "")
    is_serial = len(stems) > 0.9 * len(head) and len(pc.unique(stems)) == 1
    is_serial &= not _NAMES_AN_ATTRIBUTE.search(" ".join(words(stems[0] if len(stems) else "")))
    return identifier if is_serial and counts.mean() <= ROWS_OF_A_SERIAL else None


def _is_free_text(text: pa.Array) -> bool:
    """Names have few words, each with a capital, and serial codes have none."""
    prose = r"(?s)(\S+\s+){3,}\S.*|.*\s\p{Ll}\pL+.*|.*[\p{Han}\p{Hiragana}\p{Thai}]{6}.*"
    return bool(matching(text, prose).mean() > 0.5)


def _like_an_identifier(distinct: int) -> str:
    return f"like an identifier, with {distinct:,} different values (`kinds` can keep it)"


def _with_plain_truth(column: Column, values: pd.Categorical) -> Fitted:
    """Excel writes TRUE, Python True and JSON true."""
    if [name.lower() for name in column.categories] != ["false", "true"]:
        return column, values
    values = values.rename_categories(lambda name: name.capitalize())
    return Column("categorical", categories=list(values.categories)), values


def _why_useless(cells: Cells, column: Column, values: Values) -> LeftOut | None:
    if len(pd.unique(values[:FIRST_ROWS])) < 2 and len(pd.unique(values)) < 2:
        return LeftOut("empty" if pd.isna(values[0]) else "the same in every row")
    if isinstance(values, pd.Categorical) or column.kind == "date":
        return None
    name = _name(cells)
    is_an_index = bool(_NAMES_THE_ROW.fullmatch(name))
    named = is_an_index or bool(_NAMES_A_NUMBERING.fullmatch(name))
    for some in (values[:FIRST_ROWS], values):
        present = some[~np.isnan(some)]
        distinct = len(pd.unique(present))
        # An index starts anew in each of the tables that were joined, and repeats in a resample.
        least = 0.1 if is_an_index and name != "index" else 0.9 if named else 1
        if (present % 1).any() or distinct < len(present) * least:
            return None
    # Whole numbers that fill half of their range without one repeat were counted out, unless they
    # are the serials of a run of days.
    counted_out = np.ptp(present) < 2 * distinct and not 36_526 < present.min() < 51_136
    if distinct > FEW_VALUES and (named or counted_out):
        return LeftOut(_like_an_identifier(distinct))
    return None


def is_a_copy(values: Values, other: Any) -> bool:
    """Whether it says what `other` does, be it in other words: 1 for each yes, 0 for each no."""
    for rows in (slice(FIRST_ROWS), slice(None)):
        codes, distinct = pd.factorize(values[rows])
        if not np.array_equal(codes, pd.factorize(other[rows])[0]):
            return False
    # Any two columns without a repeat would pass so far, and so would many in a few rows.
    repeats = len(distinct) * ROWS_OF_A_CODE <= (codes >= 0).sum()
    return len(codes) > FEW_VALUES and bool(repeats or pd.Index(values).equals(pd.Index(other)))
