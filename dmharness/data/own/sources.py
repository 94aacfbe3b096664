"""From a path or a DataFrame to a table, whatever its format."""

import zipfile
import zlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import pandas as pd
import pyarrow as pa

from dmharness.data.own import workbooks
from dmharness.data.own.dates import day_first_shown
from dmharness.data.own.delimited import read_delimited
from dmharness.data.own.entry import Reading
from dmharness.data.own.frames import frame_table, read_parquet
from dmharness.data.own.limits import MAX_BYTES, check_limit
from dmharness.data.own.names import quoted, tidy
from dmharness.data.own.numbers import decimal_shown
from dmharness.data.own.table import Expected, Habits, Table, is_text, matching
from dmharness.errors import DataError, suggest

SURVEYED_CELLS = 60_000
_UNREAD = (".gz", ".bz2", ".xz", ".zip", ".json", ".jsonl", ".pkl", ".pickle", ".pt", ".ods", ".h5")
_UNREADABLE = (OSError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error, pa.ArrowException)
"""zipfile raises RuntimeError for an archive that is encrypted, or packed in an unknown way."""
_LAYOUT_KEYS = ("separator", "header", "sheet", "encoding")


@contextmanager
def opening(path: Path) -> Iterator[None]:
    """Checks that there is something to read, and words what goes wrong in reading it."""
    origin = tidy(path.name)
    try:
        if not path.exists():
            beside = [tidy(other.name) for other in path.parent.glob(f"*{path.suffix}")][:20]
            advice = suggest(origin, beside) if beside else ""
            raise DataError(f"There is no file {tidy(path)}. {advice}".strip())
        if not path.is_dir():
            if not path.is_file():
                raise DataError(f"{tidy(path)} is not a regular file. Save the data to one.")
            if not path.stat().st_size:
                raise DataError(f"{origin} is empty.")
            check_limit(origin, path.stat().st_size, MAX_BYTES, "bytes")
        yield
    except _UNREADABLE as error:
        cause = getattr(error, "strerror", None) or error
        raise DataError(f"{origin} cannot be read: {tidy(cause).rstrip('.')}.") from None


def read_table(
    source: Path | pd.DataFrame, reading: Reading, expected: Expected, role: str = "the"
) -> Table:
    """By `expected` the header, the sheet and the last row of data are recognised."""
    if isinstance(source, pd.DataFrame):
        table = frame_table(source, f"{role} DataFrame", reading)
    else:
        with opening(source):
            table = _read_file(source, reading, expected)
    _survey(table)
    return table


def read_further_table(
    source: Path | pd.DataFrame,
    reading: Reading,
    expected: Expected,
    habits: Habits,
    role: str = "the",
    its_own: Collection[str] = (),
) -> Table:
    """A test, target or input file. It need not be laid out like the one that training read.

    `its_own` are the keys of `reading` that were stated for this very file.
    """
    unaided = reading.model_copy(update={key: None for key in _LAYOUT_KEYS if key not in its_own})
    table = None
    if unaided != reading and reading.header != 0:
        with suppress(DataError):
            table = read_table(source, unaided, expected, role)
    if table is None or len(table.find(expected)) < len(expected):
        table = read_table(source, reading, expected, role)
    if table.habits.separator == habits.separator:
        table.habits.decimal = table.habits.decimal or habits.decimal
    if table.habits.day_first is None:
        table.habits.day_first = habits.day_first
    table.habits.units = dict(habits.units)
    return table


def _read_file(path: Path, reading: Reading, expected: Expected) -> Table:
    suffix = path.suffix.lower()
    if path.is_dir():
        raise DataError(f"{tidy(path.name)} is a folder, where a table is needed.")
    if suffix in _UNREAD:
        raise DataError(
            f"{tidy(path.name)}: {quoted(suffix)} files are not read. "
            "Unpack it, or save it as CSV, TSV, Parquet, Excel or .npz."
        )
    if suffix in (".parquet", ".pq"):
        return read_parquet(path, reading)
    if suffix in workbooks.SUFFIXES:
        return workbooks.read_workbook(path, reading, expected)
    return read_delimited(path, reading, expected)


def _survey(table: Table) -> None:
    """A habit counts only if no column goes against it."""
    rows = SURVEYED_CELLS // (len(table.columns) + 1) + 1
    heads = [values.slice(0, rows) for values in table.columns.values() if is_text(values)]
    heads = [head for head in heads if matching(head, r"(?s).*\d.*").any()]
    marks = set(map(decimal_shown, heads)) - {None}
    orders = set(map(day_first_shown, heads)) - {None}
    table.habits.decimal = marks.pop() if len(marks) == 1 else None
    table.habits.day_first = orders.pop() if len(orders) == 1 else None
