"""A table as its file has it, before its cells are parsed as numbers, dates or categories."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import date
from functools import cached_property
from itertools import compress
from numbers import Real
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from dmharness.data.names import absent, match_names, quoted, tidy
from dmharness.data.own.entry import ReadOptions
from dmharness.data.partition import Integers, Mask
from dmharness.errors import DataError

Floats = NDArray[np.float64]
Strings = NDArray[Any]
Values = Floats | pd.Categorical | Strings
Media = Literal["image", "text"]
Expected = Mapping[str, Sequence[str] | None]
"""The columns that a file should have, each with the categories that it is known to have.

A column of free text or of paths has None, since any cell may be one of its values.
"""

# Each limit is checked before the memory that it guards is allocated.
MAX_ROWS = 10_000_000
MAX_COLUMNS = 10_000
MAX_CELLS = 500_000_000
MAX_CATEGORIES = 100_000
MAX_CLASSES = 1_000
MAX_BYTES = 8_000_000_000
MAX_WORKBOOK_BYTES = 1_000_000_000
MAX_WORKBOOK_CELLS = 20_000_000
MAX_IMAGE_PIXELS = 64_000_000


def check_limit(origin: str, count: int, limit: int, what: str, advice: str = "") -> None:
    if count > limit:
        raise DataError(f"{origin} has {count:,} {what}; the limit is {limit:,}. {advice}".strip())


def check_shape(origin: str, rows: int, columns: int) -> None:
    check_limit(origin, rows, MAX_ROWS, "rows")
    check_limit(origin, columns, MAX_COLUMNS, "columns")
    check_limit(origin, rows * columns, MAX_CELLS, "cells")


def as_mask(values: pa.Array) -> Mask:
    return np.array(pc.fill_null(values, False), dtype=np.bool_)


def matching(text: pa.Array, pattern: str) -> Mask:
    return as_mask(pc.match_substring_regex(text, f"^(?:{pattern})$"))


def is_text(values: pa.Array) -> bool:
    return values.type in (pa.string(), pa.large_string())


@dataclass
class Habits:
    """A file's conventions, which settle a column whose own cells are ambiguous."""

    separator: str = ""
    decimal: str | None = None
    day_first: bool | None = None


@dataclass(frozen=True)
class ColumnSchema:
    """What the training file showed of a column. The column is read by it in every other file."""

    kind: Literal["numeric", "categorical", "date"] | Media
    unit: str = ""
    low: float = -np.inf
    high: float = np.inf
    fractions: bool = False
    """Whether its percentages came from a workbook, which stores them as fractions."""
    short_years: bool = False
    """Whether all its years had two digits, so that their century was a guess."""
    local_times: bool = False
    """Whether its times had a zone other than UTC, so that one without a zone may be local."""
    categories: Sequence[str] = ()
    exact: bool = False
    """Whether some of its categories differ only in spelling, like `AA` and `aa`."""

    @property
    def media(self) -> Media | None:
        """Its kind, if a backbone reads it."""
        return self.kind if self.kind == "image" or self.kind == "text" else None

    def holds(self, values: Floats, margin: float = 0.0) -> bool:
        """Return whether the median of these values lies in the column's range."""
        known = values[~np.isnan(values)]
        return not len(known) or self.low - margin <= float(np.median(known)) <= self.high + margin

    def with_range(self, values: Floats) -> "ColumnSchema":
        low, high = np.fmin.reduce(values, initial=np.inf), np.fmax.reduce(values, initial=-np.inf)
        return replace(self, low=float(low), high=float(high)) if low <= high else self


@dataclass
class RawTable:
    """The rows of any file or object. An array or a folder has its other data in `columns`."""

    origin: str
    """What messages call it."""
    options: ReadOptions
    places: Integers
    """Each row's line or row number, as the user's editor shows it."""
    place_word: str = "position"
    format: Literal["text", "workbook", "archive", "other"] = "other"
    columns: dict[str, pa.ChunkedArray] = field(default_factory=dict)
    habits: Habits = field(default_factory=Habits)
    notes: list[str] = field(default_factory=list)
    repeated: Counter[str] = field(default_factory=Counter)
    """The names that the header has more than once."""
    units: dict[str, str] = field(default_factory=dict)
    """For each column, what a row of units below the header says."""
    signs: dict[str, str] = field(default_factory=dict)
    """For each column, the % or the currency that a workbook shows beside its numbers."""
    index: Sequence[str] = ()
    """The columns that are a DataFrame's named index."""
    array: NDArray[Any] | None = None
    files: list[Path] | None = None
    folder: Path = Path()
    """Where the paths in its cells start from."""
    misfits: dict[str, tuple[int, ...]] = field(default_factory=dict)
    """The shapes of the arrays in an .npz file that are neither the features nor a column."""

    def __len__(self) -> int:
        return len(self.places)

    def fill(self, header: Iterable[object], columns: Iterable[pa.ChunkedArray]) -> "RawTable":
        """Add columns. An empty name becomes `column 3`, and a second `age` becomes `age (2)`."""
        written = [tidy(name) or f"column {number}" for number, name in enumerate(header, start=1)]
        taken = set(written)
        for name, values in zip(written, columns, strict=True):
            unique = name
            while unique in self.columns or (unique != name and unique in taken):
                self.repeated[name] += 1
                unique = f"{name} ({self.repeated[name] + 1})"
            self.columns[unique] = values
        return self

    def place(self, row: int) -> str:
        return f"{self.place_word} {self.places[row]}"

    def find(self, wanted: Iterable[str]) -> dict[str, str]:
        return match_names(wanted, self.columns, self.origin)

    def require(self, name: str) -> str:
        """Return the table's own spelling of a column's name, or raise DataError."""
        if found := self.find([name]):
            return found[name]
        error = absent(name, self.columns, self.origin)
        if len(self.columns) == 1 and self.habits.separator:
            raise DataError(f"{error} If the line should have been split, state `separator`.")
        if self.options.header is None and any(name[:1].isdigit() for name in self.columns):
            raise DataError(f"{error} If these are not the column names, state `header`.")
        raise error

    def cells(self, name: str) -> "RawColumn":
        return RawColumn(name, self.columns[name], self)

    def take(self, name: str) -> "RawColumn":
        """Remove a column, so that its text is freed as soon as it has been parsed."""
        return RawColumn(name, self.columns.pop(name), self)

    def keep(self, rows: Mask) -> None:
        self.places, chosen = self.places[rows], pa.array(rows)
        only_the_end = rows[: len(self)].all()  # Cutting off the end needs no copy.
        for name, values in self.columns.items():
            self.columns[name] = values[: len(self)] if only_the_end else values.filter(chosen)
        if self.array is not None:
            self.array = self.array[: len(self)] if only_the_end else self.array[rows]
        if self.files is not None:
            self.files = list(compress(self.files, rows))

    def rows_with(self, cells: Mapping[str, str]) -> Mask:
        """Mark the rows that have all these cells."""
        found = np.ones(len(self), dtype=np.bool_)
        for name, text in cells.items():
            # Few rows are left after the first column, so the others cost next to nothing.
            if not len(rows := np.flatnonzero(found)):
                break
            values = self.columns[name] if found.all() else self.columns[name].take(rows)
            found[rows] = as_mask(values.is_null()) & (not text)
            if is_text(values):
                found[rows] |= as_mask(pc.equal(pc.utf8_trim_whitespace(values), text))
        return found

    def empty_rows(self) -> Mask:
        return self.rows_with(dict.fromkeys(self.columns, ""))


@dataclass(frozen=True)
class Distinct:
    """A column's distinct cells, trimmed, so that each is parsed once. A null is the empty text."""

    text: pa.Array
    codes: NDArray[Any]
    counts: NDArray[Any]

    def among(self, markers: Iterable[str]) -> Mask:
        lowered = pa.array([tidy(marker).lower() for marker in markers], self.text.type)
        return as_mask(pc.is_in(pc.utf8_lower(self.text), lowered))


@dataclass(frozen=True)
class RawColumn:
    name: str
    values: pa.ChunkedArray
    table: RawTable

    @cached_property
    def distinct(self) -> Distinct:
        values = self.values
        if pa.types.is_dictionary(values.type):
            values = values.cast(values.type.value_type)
        if pa.types.is_boolean(values.type):
            values = pc.if_else(values, "True", "False")
        elif pa.types.is_floating(values.type):
            with suppress(pa.ArrowException):  # As an integer, a long code gets no exponent.
                values = values.cast(pa.int64())
        text = pc.fill_null(values.cast(pa.large_string()), "")
        encoded = text.combine_chunks().dictionary_encode()
        codes = encoded.indices.to_numpy()
        counts = np.bincount(codes, minlength=len(encoded.dictionary))
        return Distinct(pc.utf8_trim_whitespace(encoded.dictionary), codes, counts)

    def refuse(self, rows: Mask, cause: str) -> None:
        """Raise DataError if any row is marked. The message is the first such cell and `cause`."""
        if count := int(rows.sum()):
            row, others = int(rows.argmax()), f" ({count:,} cells in all)" if count > 1 else ""
            raise DataError(
                f"{self.table.origin}, {self.table.place(row)}, column {quoted(self.name)}{others}"
                f": {quoted(self.values[row].as_py())} {cause}"
            )


@dataclass(frozen=True)
class Parsed:
    """The number or the date in each distinct cell of a column, or NaN."""

    values: Floats
    strays: Mask
    """The cells that neither parse nor mark a missing value."""
    doubts: Mapping[str, Mask]
    """The cells that can be read in two ways, under the message that says so."""
    unit: str = ""
    short_years: bool = False
    zones: str = "none"
    """Its times have no zone (`none`), only UTC (`utc`), or other zones (`local`)."""

    def by_row(self, cells: RawColumn, kind: str) -> Floats:
        """Return a value for each row. Raises DataError if a cell is a stray or ambiguous."""
        codes = cells.distinct.codes
        if self.strays.any():
            if np.isnan(self.values).all():
                example = "2024-01-31 18:00" if kind == "date" else "1234.5"
                cells.refuse(self.strays[codes], f"is not a {kind} in a form such as {example}.")
            value = quoted(cells.values[int(self.strays[codes].argmax())].as_py())
            cells.refuse(
                self.strays[codes],
                f"is not a {kind} like the others. Correct it, or add `missing: [{value}]` if it "
                f"stands for no value, or `kinds: {{{quoted(cells.name)}: categorical}}`.",
            )
        for doubt, doubtful in self.doubts.items():
            cells.refuse(doubtful[codes], doubt)
        return np.asarray(self.values[codes])


def to_arrow(cells: Any, options: ReadOptions) -> pa.ChunkedArray:
    """Convert a column of pandas or numpy. Cells of mixed types become text, as in a CSV file."""
    if isinstance(cells.dtype, pd.PeriodDtype):
        cells = pd.PeriodIndex(cells).to_timestamp()
    # Arrow would turn True into 1 among numbers, and cut off a time among dates.
    types = set(map(type, cells)) - {type(None)} if cells.dtype == np.dtype(object) else set()
    if len(types) < 2 or types == {int, float}:
        with suppress(pa.ArrowException, OverflowError, UnicodeError):
            values = pa.array(cells, from_pandas=True)
            is_chunked = isinstance(values, pa.ChunkedArray)
            return with_plain_type(values if is_chunked else pa.chunked_array([values]))
    return pa.chunked_array([[_text(cell, options.decimal or ".") for cell in cells]], pa.string())


def _text(cell: Any, decimal: str) -> str | None:
    if pd.api.types.is_scalar(cell) and pd.isna(cell):
        return None
    if isinstance(cell, Real) and not isinstance(cell, bool):
        # The fourth decimal keeps 1.234 from passing for a thousand.
        text = re.sub(r"^(-?[1-9]\d{0,2}\.\d{3})$", r"\g<1>0", str(cell).removesuffix(".0"))
        return text.replace(".", decimal)
    if isinstance(cell, str | os.PathLike):  # Free text and paths must stay as they are written.
        return str(cell).encode(errors="ignore").decode()
    return cell.isoformat() if isinstance(cell, date) else tidy(cell)


def with_plain_type(values: pa.ChunkedArray) -> pa.ChunkedArray:
    """Turn durations into seconds, and types that Arrow cannot compute with into text."""
    kind = values.type
    if pa.types.is_duration(kind):
        return pa.chunked_array([pa.array(values.to_pandas().dt.total_seconds(), from_pandas=True)])
    if pa.types.is_dictionary(kind) and pa.types.is_string_view(kind.value_type):
        return values.cast(pa.dictionary(pa.int64(), pa.large_string()))
    try:
        if kind in (pa.string_view(), pa.binary(), pa.large_binary()):
            return values.cast(pa.large_string())
        values.slice(0, 1).cast(pa.large_string())
    except pa.ArrowException:  # The cells are lists, records or bytes that are no text.
        text = [None if cell is None else tidy(cell) for cell in values.to_pylist()]
        return pa.chunked_array([text], pa.large_string())
    return values
