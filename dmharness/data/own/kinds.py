"""What each column holds, and whether a model can learn from it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from dmharness.data.own import dates, numbers
from dmharness.data.own.categories import is_boolean, read_categories
from dmharness.data.own.entry import Kind
from dmharness.data.own.limits import MAX_CATEGORIES, check_limit
from dmharness.data.own.markers import no_category
from dmharness.data.own.names import quoted
from dmharness.data.own.numbers import Parsed
from dmharness.data.own.table import Cells, Floats, is_text

FEW_VALUES = 20
ROWS_OF_A_CODE = 5
FIRST_ROWS = 1000
"""They settle most questions, which spares a pass over all."""
_IDENTIFIER_NAME = re.compile(
    r"(?i:(^|[\W_])(id|uid|no|nr|number|key)\.?$|^id[\W_]|^(index|row|rownumber)$)"
    r"|[a-z](Id|ID|Number)$|^column 1$|^Unnamed: \d+$|^#$"
)

Values = Floats | pd.Categorical


@dataclass(frozen=True)
class Column:
    kind: Kind
    values: Values

    @property
    def known(self) -> Sequence[str]:
        return list(self.values.categories) if isinstance(self.values, pd.Categorical) else ()

    def describe(self) -> str:
        kind: str = self.kind
        if isinstance(self.values, pd.Categorical):
            kind = "boolean" if is_boolean(self.values) else f"{kind}, {len(self.known):,} values"
        missing = int(pd.isna(self.values).sum())
        return f"{kind}, {missing:,} missing" if missing else kind


def read_as(cells: Cells, kind: Kind, known: Sequence[str] = ()) -> Column:
    if kind == "categorical":
        return Column(kind, read_categories(cells, known))
    return Column(kind, dates.read_dates(cells) if kind == "date" else numbers.read_numbers(cells))


def measured_column(cells: Cells) -> Column | None:
    """The column as numbers or dates, or None if it holds categories."""
    if dates.is_typed_date(cells):
        return read_as(cells, "date")
    if (values := numbers.plain_numbers(cells)) is not None:
        return Column("numeric", numbers.checked_numbers(cells, values))
    if not is_text(cells.values):
        return None
    if _is_the_rule(cells, parsed := numbers.parse_numbers(cells), "numbers"):
        return Column("numeric", numbers.spread_numbers(cells, parsed))
    if _is_the_rule(cells, parsed := dates.parse_dates(cells), "dates"):
        return Column("date", dates.spread_dates(cells, parsed))
    return None


def _is_the_rule(cells: Cells, parsed: Parsed, kind: str) -> bool:
    """Whether the cells that did not parse are strays, rather than signs of a column of codes."""
    read, counts = ~np.isnan(parsed.values), cells.distinct.counts
    good, bad = counts[read], counts[parsed.strays]
    if not len(good) or (good.sum() < bad.sum() and len(good) <= len(bad)):
        return False
    if not len(bad):
        return True
    scale = len(good) <= FEW_VALUES and bad.min() >= max(ROWS_OF_A_CODE, counts.sum() / 100)
    codes = parsed.strays & ~numbers.look_like_numbers(cells.distinct.text)
    serials = codes.sum() > max(FEW_VALUES, len(good) / 5)
    if scale or serials or _are_truth_values(cells):
        example = quoted(cells.distinct.text[int(parsed.strays.argmax())].as_py())
        cells.table.notes.append(
            f"{quoted(cells.name)} is not read as {kind}: {bad.sum():,} of its cells are text, "
            f"such as {example}"
        )
        return False
    return True


def _are_truth_values(cells: Cells) -> bool:
    words = ["0", "1", "true", "false", "yes", "no", *no_category(cells.table.reading)]
    return bool(cells.distinct.among(words).all())


def input_column(cells: Cells, kind: Kind | None, needed: bool) -> Column | str:
    """The column, or why it is left out. One that is `needed`, or has a stated kind, never is."""
    needed = needed or kind is not None
    if kind in ("numeric", "date"):
        return read_as(cells, kind)
    if pa.types.is_null(cells.values.type) and not needed:
        return "empty"
    column = None if kind else measured_column(cells)
    if column is None:
        distinct = cells.distinct
        counts = distinct.counts[~distinct.among(no_category(cells.table.reading))]
        if not needed and len(counts) > max(FEW_VALUES, counts.sum() / 2):
            return _like_an_identifier(len(counts))
        place = f"{cells.table.origin}: the column {quoted(cells.name)}"
        check_limit(place, len(counts), MAX_CATEGORIES, "categories", "Add it to `drop`.")
        column = Column("categorical", _with_plain_truth(read_categories(cells)))
    return column if needed else _why_useless(cells, column) or column


def is_a_copy(values: Values, other: Any) -> bool:
    """Whether it says what `other` does, be it in other words: 1 for each yes, 0 for each no."""
    for rows in (slice(FIRST_ROWS), slice(None)):
        codes, distinct = pd.factorize(values[rows])
        if not np.array_equal(codes, pd.factorize(other[rows])[0]):
            return False
    # Any two columns without a repeat would pass so far, and so would many in a few rows.
    repeats = len(distinct) * ROWS_OF_A_CODE <= (codes >= 0).sum()
    return len(codes) > FEW_VALUES and bool(repeats or pd.Index(values).equals(pd.Index(other)))


def _with_plain_truth(values: pd.Categorical) -> pd.Categorical:
    """Excel writes TRUE, Python True and JSON true."""
    if [name.lower() for name in values.categories] == ["false", "true"]:
        return values.rename_categories(lambda name: name.capitalize())
    return values


def _like_an_identifier(distinct: int) -> str:
    return f"like an identifier, with {distinct:,} different values (`kinds` can keep it)"


def _why_useless(cells: Cells, column: Column) -> str:
    values = column.values
    if len(pd.unique(values[:FIRST_ROWS])) < 2 and len(pd.unique(values)) < 2:
        return "empty" if pd.isna(values[0]) else "the same in every row"
    if isinstance(values, pd.Categorical) or column.kind == "date":
        return ""
    named = cells.table.reading.header != 0 and _IDENTIFIER_NAME.search(cells.name)
    for some in (values[:FIRST_ROWS], values):
        present = some[~np.isnan(some)]
        distinct = len(pd.unique(present))
        if (present % 1).any() or distinct < len(present) * (0.9 if named else 1):
            return ""
    # Whole numbers that fill half of their range without one repeat were counted out.
    if distinct > FEW_VALUES and (named or np.ptp(present) < 2 * distinct):
        return _like_an_identifier(distinct)
    return ""
