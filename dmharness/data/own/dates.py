"""Cells as dates, which a model sees as days since 1970 in UTC."""

import warnings
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from dmharness.data.own.markers import no_number
from dmharness.data.own.numbers import Parsed
from dmharness.data.own.table import Cells, Floats, matching

_TIME = r"(,?[ T]\d\d?:\d\d.*)?"
_MONTH = r"(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_YEAR_FIRST = rf"\d{{4}}[-/.]\d\d?[-/.]\d\d?{_TIME}"
_YEAR_LAST = rf"\d\d?([-/]\d\d?[-/](\d\d)?|\.\d\d?\.\d\d)\d\d{_TIME}"
_NAMED_MONTH = rf"(\d\d?\.?[- ]{_MONTH}|{_MONTH} \d\d?),?[- ](\d\d)?\d\d{_TIME}"


def is_typed_date(cells: Cells) -> bool:
    return bool(pa.types.is_timestamp(cells.values.type) or pa.types.is_date(cells.values.type))


def day_first_shown(text: pa.Array) -> bool | None:
    """Whether these cells prove the day to come first, as 31/01/2024 and 01.02.2024 do."""
    dates = text.filter(matching(text, _YEAR_LAST))
    beyond_12 = r"(1[3-9]|2\d|3[01])"
    day_first = matching(dates, rf"{beyond_12}\D.*").sum()
    month_first = matching(dates, rf"\d+\D{beyond_12}\D.*").sum()
    if day_first or month_first:
        return bool(day_first >= month_first)
    return True if matching(dates, r"\d+\..*").any() else None


def _days(moments: Any) -> Floats:
    moments = pd.DatetimeIndex(moments).as_unit("us")
    microseconds = moments.to_numpy(dtype="datetime64[us]").astype(np.int64)
    return np.asarray(np.where(moments.isna(), np.nan, microseconds / 86_400e6))


def _parse(text: pa.Array, day_first: bool, layout: str | None = None) -> Floats:
    """pandas is quick with the layout of the first cell, and is then given the cells left over."""
    cells = np.array(text.to_pylist(), dtype=object)
    days = np.full(len(cells), np.nan)
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        for attempt in (layout, "mixed"):
            left = np.isnan(days)
            days[left] = _days(
                pd.to_datetime(
                    cells[left], errors="coerce", utc=True, dayfirst=day_first, format=attempt
                )
            )
    return days


def parse_dates(cells: Cells) -> Parsed:
    distinct, table = cells.distinct, cells.table
    text = distinct.text
    present = ~distinct.among(no_number(table.reading))
    known = (table.reading.day_first, day_first_shown(text), table.habits.day_first)
    day_first = next((answer for answer in known if answer is not None), None)

    year_last = present & matching(text, _YEAR_LAST)
    # pandas would quietly swap the day and the month of a cell that does not fit the order.
    month = r"0?[1-9]|1[0-2]"
    in_order = matching(text, rf"\d+\D({month})\D.*" if day_first else rf"({month})\D.*")
    values = np.full(len(text), np.nan)
    for rows, order, layout in (
        (present & matching(text, _YEAR_FIRST), False, "ISO8601"),
        (present & matching(text, _NAMED_MONTH), True, None),
        (year_last & in_order, bool(day_first), None),
    ):
        if rows.any():
            values[rows] = _parse(pc.filter(text, rows), order, layout)
    return Parsed(values, present & np.isnan(values), year_last & (day_first is None))


def spread_dates(cells: Cells, parsed: Parsed) -> Floats:
    doubt = "could start with the day or the month. Add `day_first: true` or `day_first: false`."
    return parsed.spread(cells, "date", doubt)


def read_dates(cells: Cells) -> Floats:
    """A column that must hold dates."""
    if is_typed_date(cells):
        return _days(pd.to_datetime(cells.values.to_pandas(), utc=True))
    return spread_dates(cells, parse_dates(cells))
