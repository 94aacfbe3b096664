"""Cells as dates, which a model sees as days since 1970 in UTC."""

import re
import warnings
import zoneinfo
from datetime import date, timedelta, timezone, tzinfo
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from dmharness.data.own.markers import no_number, without_markers
from dmharness.data.own.numbers import plain_numbers
from dmharness.data.own.table import (
    Cells,
    Column,
    Floats,
    Mask,
    Parsed,
    Zones,
    is_text,
    matching,
    with_range,
)

Moments = NDArray[np.datetime64]

DAYS_OF_A_YEAR = 365.25
SERIAL_OF_1970 = 25_569
"""A spreadsheet counts days from 30 December 1899."""
USUAL_SERIALS = (7_306, 73_051)
"""From 1920 to 2100."""
CLEAR_YEARS = 10
"""By how much one reading of a two-digit year must fit better than the next."""
YEARS_AHEAD = 25
"""Two-digit years of a training file are taken to end no later than this from now."""

_TIME = r"(,?[ T]\d\d?:\d\d.*)?"
_MONTH = r"(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_WEEKDAY = r"^(?i:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? "
_YEAR_FIRST = rf"\d{{4}}[-/.]\d\d?[-/.]\d\d?{_TIME}"
_YEAR_LAST = rf"(\d\d?([-/]\d\d?[-/](\d\d)?|\.\d\d?\.\d\d)|\d\d\.\d\d\.)\d\d{_TIME}"
_NAMED_MONTH = (
    rf"(\d\d?\.?[- ]{_MONTH}|{_MONTH} \d\d?),?[- ](\d\d)?\d\d{_TIME}"
    rf"|(\d\d)?{_MONTH}[- ]?\d{{4}}|\d{{4}}-{_MONTH}-\d\d"
)
_PERIOD = r"\d{4}([-/]\d\d|-?Q[1-4]|\d{4})|\d\d?/\d{4}"
"""Months, quarters and 20240131 could be codes, so they count only where dates are expected."""
_CLOCK = r"^(.*?\d:\d\d(?::\d\d(?:[.,]\d+)?)?(?: ?[AaPp]\.?[Mm]\b\.?)?)(.*)$"
_SHORT_YEAR = r"^(?P<head>(?:\d\d?|\pL+)[^\w:]+\w+[^\w:]+)(?P<year>\d\d)(?P<tail>$|,?[ T]\d\d?:.*)"
_OFFSET = re.compile(
    r"(?:[A-Z]{3,5} ?(?=[-+]\d\d:?\d\d)|(?i:UTC?|GMT) ?)?"
    r"([-+]) ?(\d\d?):?([0-5]\d)?(?:[ \[()].*)?"
)

_HOURS_AHEAD = {
    **dict.fromkeys(("", "Z", "UT", "UTC", "GMT", "WET"), 0),
    **{"WEST": 1, "CET": 1, "MEZ": 1, "CEST": 2, "MESZ": 2, "EET": 2, "EEST": 3, "MSK": 3},
    **{"SGT": 8, "HKT": 8, "JST": 9, "KST": 9, "AEST": 10, "AEDT": 11, "NZST": 12, "NZDT": 13},
    **{"EDT": -4, "EST": -5, "CDT": -5, "MDT": -6, "MST": -7, "PDT": -7, "PST": -8},
}
"""CST, IST, BST and others are absent, since each names several zones."""

_WHICH_ORDER = "could start with the day or the month. Add `day_first: true` or `day_first: false`."
_WHICH_ZONE = (
    "has a time zone that is unknown or ambiguous, or a time that it skips or repeats. Write an "
    "offset such as +01:00."
)
_WHICH_YEAR = (
    "has a two-digit year that reads in more than one way. Write years in full, or, if the year "
    "comes last, give the earliest that can occur, as in `first_year: 1930`."
)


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


def look_like_dates(numbers: Floats) -> bool:
    """Whether all could be dates that end in their year, such as 31012024, 62019 or 6.2019."""
    whole = np.round(numbers * 10_000) if (numbers < 13).all() else numbers
    rest, years = np.divmod(whole, 10_000)
    return bool(((years >= 1900) & (years < 2100) & (rest >= 1) & (rest <= 3112)).all())


def read_dates(
    cells: Cells, trained: Column | None = None, parsed: Parsed | None = None
) -> tuple[Column, Floats]:
    """A column that must hold dates. `parsed` is what it has already been parsed to, if at all."""
    short_years, zones = False, "utc"
    if is_typed_date(cells):
        days = _days(pd.to_datetime(cells.values.to_pandas(), utc=True))
        zone = getattr(cells.values.type, "tz", None)
        zones = "none" if zone is None else "utc" if zone in ("UTC", "+00:00") else "local"
    elif parsed is None and (serials := _serials(cells, trained)) is not None:
        days = serials
    else:
        parsed = parsed or parse_dates(cells, trained, expected=True)
        days, short_years, zones = parsed.spread(cells, "date"), parsed.short_years, parsed.zones
    if trained is None:
        column = Column("date", short_years=short_years, local_times=zones == "local")
        return with_range(column, days), days
    if trained.local_times and zones == "none" and (timed := days % 1 > 0).any():
        raise cells.error(
            timed,
            "has no time zone, and the training data has local times with one. Write its offset, "
            "such as +01:00, or Z for UTC.",
        )
    century = 100 * DAYS_OF_A_YEAR
    if trained.short_years and not trained.holds(days, margin=century / 2):
        raise cells.error(
            ~np.isnan(days),
            "is about a century from the training data, whose two-digit years were read as "
            f"{_year(trained.low)} to {_year(trained.high)}. Train with `first_year`, or write "
            "two digits here too.",
        )
    return trained, days


def _serials(cells: Cells, trained: Column | None) -> Floats | None:
    """Days, if the cells are the numbers that a spreadsheet shows for unformatted dates."""
    if (numbers := plain_numbers(cells)) is None:
        return None
    numbers = without_markers(numbers, cells.table.reading)
    days = np.round((numbers - SERIAL_OF_1970) * 86_400e3) / 86_400e3
    if trained is None:
        return days if Column("date", "", *USUAL_SERIALS).holds(numbers) else None
    return days if trained.holds(days, margin=CLEAR_YEARS * DAYS_OF_A_YEAR) else None


def as_serials(cells: Cells, trained: Column) -> Floats | None:
    """If the cells are dates, and the training numbers evidently were their serials, those."""
    low, high = USUAL_SERIALS
    if trained.unit or not low <= trained.low <= trained.high <= high:
        return None
    head = cells.values.slice(0, 100)
    layouts = f"{_YEAR_FIRST}|{_YEAR_LAST}|{_NAMED_MONTH}"
    if not (is_typed_date(cells) or (is_text(head) and matching(head, layouts).any())):
        return None
    as_dates = Column("date", "", trained.low - SERIAL_OF_1970, trained.high - SERIAL_OF_1970)
    days = read_dates(cells, as_dates)[1]
    return days + SERIAL_OF_1970 if as_dates.holds(days, CLEAR_YEARS * DAYS_OF_A_YEAR) else None


def parse_dates(cells: Cells, trained: Column | None = None, expected: bool = False) -> Parsed:
    distinct, table = cells.distinct, cells.table
    text = pc.replace_substring_regex(distinct.text, _WEEKDAY, "")
    present = ~distinct.among(no_number(table.reading))
    known = (table.reading.day_first, day_first_shown(text), table.habits.day_first)
    day_first = next((answer for answer in known if answer is not None), None)

    year_first, year_last, named = (
        present & matching(text, layout) for layout in (_YEAR_FIRST, _YEAR_LAST, _NAMED_MONTH)
    )
    # pandas would quietly swap the day and the month of a cell that does not fit the order.
    month = r"0?[1-9]|1[0-2]"
    in_order = matching(text, rf"\d+\D({month})\D.*" if day_first else rf"({month})\D.*")
    layouts = [
        (year_first, False, "ISO8601"),
        (named, True, None),
        (year_last & in_order, bool(day_first), None),
        (present & expected & matching(text, _PERIOD), False, None),
    ]
    if not any(rows.any() for rows, _, _ in layouts):
        return Parsed(np.full(len(text), np.nan), present, {})

    text, zones = _without_zones(text)
    short = (year_last | named) & matching(text, f"{_SHORT_YEAR}.*")
    unsure = np.zeros(len(text), dtype=np.bool_)
    if short.any():
        text, unsure[short] = _with_centuries(text, short, table.reading.first_year, trained)
    clocks = np.full(len(text), np.datetime64("NaT", "us"))
    for rows, order, layout in layouts:
        if rows.any():
            clocks[rows] = _parse(pc.filter(text, rows), order, layout)
    values, universal = _days(clocks), _in_utc(clocks, zones)
    doubts = {
        _WHICH_ORDER: year_last & (day_first is None),
        _WHICH_YEAR: unsure,
        _WHICH_ZONE: np.isnan(universal) & ~np.isnan(values),
    }
    guessed = table.reading.first_year is None and np.array_equal(short, present)
    shown: Zones = "utc" if any(zones.dictionary.to_pylist()) else "none"
    shown = "local" if (np.abs(universal - values) > 0).any() else shown
    values = np.where(np.isnan(universal), values, universal)
    return Parsed(values, present & np.isnan(values), doubts, short_years=guessed, zones=shown)


def _days(moments: Any) -> Floats:
    moments = pd.DatetimeIndex(moments).as_unit("us")
    microseconds = moments.to_numpy(dtype="datetime64[us]").astype(np.int64)
    return np.asarray(np.where(moments.isna(), np.nan, microseconds / 86_400e6))


def as_day(days: float) -> str:
    """The date of that moment, as 2024-01-31."""
    return str(np.datetime64(int(days // 1), "D"))


def _year(days: float) -> int:
    return int(1970 + days // DAYS_OF_A_YEAR)


def _parse(text: pa.Array, day_first: bool, layout: str | None = None) -> Moments:
    """pandas is quick with the layout of the first cell, and is then given the cells left over."""
    cells = np.array(text.to_pylist(), dtype=object)
    clocks = np.full(len(cells), np.datetime64("NaT", "us"))
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        for attempt in (layout, "mixed"):
            left = np.isnat(clocks)
            found = pd.to_datetime(
                cells[left], errors="coerce", utc=True, dayfirst=day_first, format=attempt
            )
            clocks[left] = found.as_unit("us").to_numpy(clocks.dtype)
    return clocks


def _without_zones(text: pa.Array) -> tuple[pa.Array, pa.DictionaryArray]:
    """pandas reads GMT+1 as an hour behind, and ignores the names of zones that it lacks."""
    timed = pc.match_substring(text, ":")
    zones = pc.if_else(timed, pc.replace_substring_regex(text, _CLOCK, r"\2"), "")
    return pc.replace_substring_regex(text, _CLOCK, r"\1"), zones.dictionary_encode()


def _zone(written: str) -> tzinfo | None:
    """An offset settles it, whatever names stand beside it."""
    written = written.strip(" ()[]").replace("\u2212", "-")
    if (offset := _OFFSET.fullmatch(written)) and int(offset[2]) < 15:
        ahead = timedelta(hours=int(offset[2]), minutes=int(offset[3] or 0))
        return timezone(-ahead if offset[1] == "-" else ahead)
    if (hours := _HOURS_AHEAD.get(re.sub(r"^Z\[.*", "Z", written.upper()))) is not None:
        return timezone(timedelta(hours=hours))
    is_a_place = "/" in written and written in zoneinfo.available_timezones()
    return zoneinfo.ZoneInfo(written) if is_a_place else None


def _in_utc(clocks: Moments, zones: pa.DictionaryArray) -> Floats:
    """NaN where the zone leaves the moment open."""
    days, codes = np.full(len(clocks), np.nan), zones.indices.to_numpy()
    dated = ~np.isnat(clocks)
    for code in np.unique(codes[dated]):
        if (zone := _zone(zones.dictionary[code].as_py())) is not None:
            rows = dated & (codes == code)
            clock = pd.DatetimeIndex(clocks[rows])
            moments = clock.tz_localize(zone, ambiguous="NaT", nonexistent="NaT")
            days[rows] = _days(moments.tz_convert("UTC"))
    return days


def _with_centuries(
    text: pa.Array, short: Mask, first_year: int | None, trained: Column | None
) -> tuple[pa.Array, Mask]:
    """The text with its two-digit years in full, and which of those are only guesses."""
    parts = pc.extract_regex(pc.filter(text, short), _SHORT_YEAR)
    endings = parts.field("year").cast(pa.int64()).to_numpy()
    if first_year is not None:
        years, unsure = first_year + (endings - first_year) % 100, np.zeros(len(endings), np.bool_)
    elif span := _known_years(pc.filter(text, ~short), trained):
        years, unsure = _nearest_years(endings, *span)
    else:
        years, unsure = _adjoining_years(endings)
    if first_year is None and _could_be_days(parts.field("head"), endings, trained):
        unsure[:] = True
    kind = parts.field("head").type
    written = (parts.field("head"), pa.array(years).cast(kind), parts.field("tail"))
    whole = pc.binary_join_element_wise(*written, pa.scalar("", kind))
    return pc.replace_with_mask(text, pa.array(short), whole), unsure


def _known_years(full: pa.Array, trained: Column | None) -> tuple[int, int] | None:
    """The first and last year of the training data, or else of the cells that have four digits."""
    if trained is not None and np.isfinite(trained.low):
        return _year(trained.low), _year(trained.high)
    found = pc.extract_regex(full, r"\b(?P<year>(?:19|20)\d\d)\b").drop_null()
    years = found.field("year").cast(pa.int64()).to_numpy()
    return (int(years.min()), int(years.max())) if len(years) else None


def _nearest_years(endings: NDArray[Any], low: int, high: int) -> tuple[NDArray[Any], Mask]:
    candidates = endings[:, None] + np.arange(1700, 2300, 100)
    distances = np.maximum(low - candidates, candidates - high).clip(0)
    best, second = np.sort(distances, axis=1)[:, :2].T
    years = candidates[np.arange(len(endings)), distances.argmin(1)]
    return years, second < 2 * best + CLEAR_YEARS


def _adjoining_years(endings: NDArray[Any]) -> tuple[NDArray[Any], Mask]:
    """Years lie in one stretch, so the widest gap among their endings is where it begins."""
    used = np.unique(endings)
    gaps = np.diff(used, append=used[0] + 100)
    latest = date.today().year + YEARS_AHEAD
    last = latest - (latest - used[gaps.argmax()]) % 100
    unclear = len(gaps) > 1 and gaps.max() < max(CLEAR_YEARS, 2 * np.sort(gaps)[-2])
    return last - (last - endings) % 100, np.full(len(endings), unclear)


def _could_be_days(heads: pa.Array, endings: NDArray[Any], trained: Column | None) -> bool:
    """Whether the year may come first, as in 24/03/15, so that the last field is a day."""
    if not (matching(heads, r"\d\d\D(0[1-9]|1[0-2])\D").all() and endings.min() >= 1):
        return False
    firsts = np.unique(pc.utf8_slice_codeunits(heads, 0, 2).cast(pa.int64()))
    if endings.max() > 31:
        return False
    if endings.max() >= 28 and len(firsts) < len(np.unique(endings)):
        return True
    if trained is None or trained.short_years or not np.isfinite(trained.low):
        return False
    low, high = _year(trained.low), _year(trained.high) + 1
    return bool(((firsts - low) % 100 <= high - low).all())
