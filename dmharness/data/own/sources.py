"""Open any path or object that a user can give as a `RawTable`, whatever its format."""

import bz2
import gzip
import lzma
import os
import re
import zipfile
import zlib
from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray

from dmharness.data.names import listed, name_key, quoted, require, tidy
from dmharness.data.own import dates, images, numbers, sheets, table as raw
from dmharness.data.own.entry import COMPRESSED, ArrowArray, ArrowStream, ReadOptions
from dmharness.data.own.table import MAX_BYTES, Expected, RawTable, check_limit, check_shape
from dmharness.errors import DataError, suggest

LABEL_NAMES = ("y", "label", "labels", "target")
"""The usual names of the labels in an .npz file."""
SURVEYED_CELLS = 60_000
_UNPACKERS: Mapping[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": partial(pa.input_stream, compression="zstd"),
}
_UNREAD = (".tar", ".tgz", ".7z", ".json", ".jsonl", ".pkl", ".pickle", ".pt", ".ods", ".h5")
_UNREADABLE = (
    *(OSError, EOFError, zipfile.BadZipFile, zlib.error, lzma.LZMAError, pa.ArrowException),
    RuntimeError,  # zipfile raises it for an archive that is encrypted or packed in an unknown way.
)


def plain(given: Any) -> Any:
    """Convert data of any library to a path, an array, a pandas object or an Arrow table."""
    if isinstance(given, str | os.PathLike):
        return Path(given)
    if isinstance(given, np.ma.MaskedArray) and given.dtype.kind in "biuf":
        return np.ma.filled(given.astype(np.result_type(given, np.float32)), np.nan)
    if isinstance(given, pd.DataFrame | pd.Series | np.ndarray | pa.Table):
        return given
    if isinstance(given, list | tuple) and any(isinstance(c, str | os.PathLike) for c in given):
        return pd.Series(given, dtype=object)  # numpy would pad every text to the longest.
    try:
        if not isinstance(given, ArrowStream | ArrowArray):
            return np.asarray(given)
        values = pa.chunked_array([given] if isinstance(given, pa.Array) else given)
        if pa.types.is_struct(values.type):
            return pa.Table.from_arrays(values.flatten(), [field.name for field in values.type])
        name = getattr(given, "name", None) or None
        return pd.Series(raw.with_plain_type(values).to_pandas(), name=name)
    except (TypeError, ValueError, RuntimeError, pa.ArrowException) as error:
        raise DataError(f"This {type(given).__name__} cannot be read: {tidy(error)}") from None


def read_table(given: Any, options: ReadOptions, expected: Expected, role: str) -> RawTable:
    """Read what `plain` returned. `expected` helps to find the sheet, the header and the end."""
    if isinstance(given, Path):
        try:
            _check_path(given)
            with ExitStack() as stack:
                table = _read_path(_unpacked(given, stack), options, expected)
            table.folder = given.parent
        except _UNREADABLE as error:
            cause = tidy(getattr(error, "strerror", None) or error).rstrip(".")
            raise DataError(f"{tidy(given.name)} cannot be read: {cause}.") from None
    elif isinstance(given, np.ndarray):
        table = _from_arrays({"x": given}, f"{role} array", options, ())
    elif isinstance(given, pa.Table):
        table = _from_arrow(given, f"{role} table", options, in_a_file=False)
    else:
        table = _from_frame(pd.DataFrame(given), f"{role} DataFrame", options)

    # A decimal mark or an order of dates holds for the file only if no column goes against it.
    rows = SURVEYED_CELLS // (len(table.columns) + 1) + 1
    heads = [values.slice(0, rows) for values in table.columns.values() if raw.is_text(values)]
    heads = [head for head in heads if raw.matching(head, r"(?s).*\d.*").any()]
    marks = set(map(numbers.decimal_shown, heads)) - {None}
    orders = set(map(dates.day_first_shown, heads)) - {None}
    table.habits.decimal = marks.pop() if len(marks) == 1 else None
    table.habits.day_first = orders.pop() if len(orders) == 1 else None
    return table


def _check_path(path: Path) -> None:
    origin = tidy(path.name)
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


def _unpacked(path: Path, stack: ExitStack) -> Path:
    """A table is read more than once, so a compressed one is first written to a temporary file."""
    origin, suffix = tidy(path.name), path.suffix.lower()
    if suffix not in COMPRESSED or path.is_dir():
        return path
    if suffix in _UNPACKERS:
        name, packed = path.stem, _UNPACKERS[suffix](path)
    else:
        archive = stack.enter_context(zipfile.ZipFile(path))
        files = [part.filename for part in archive.infolist() if not part.is_dir()]
        files = [name for name in files if not Path(name).name.startswith(".")]
        if len(files) != 1:
            held = listed(map(quoted, files)) or "no file"
            raise DataError(f"{origin} should hold one table, and holds {held}. Unpack it first.")
        name, packed = Path(files[0]).name, archive.open(files[0])
    unpacked = Path(stack.enter_context(TemporaryDirectory()), name)
    with packed, unpacked.open("wb") as copy:
        while block := packed.read(sheets.BLOCK_BYTES):
            check_limit(origin, copy.tell() + len(block), MAX_BYTES, "bytes unpacked")
            copy.write(block)
    return unpacked


def _read_path(path: Path, options: ReadOptions, expected: Expected) -> RawTable:
    origin = tidy(path.name)
    if path.is_dir():
        return images.read_folder(path, options)
    # In data.parquet.gzip, the last ending names the compression inside the file.
    suffix = Path(re.sub(r"(?<=parquet)\.(gzip|snappy)$", "", path.name.lower())).suffix
    if suffix in (*_UNREAD, *COMPRESSED):
        raise DataError(
            f"{origin}: {quoted(suffix)} files are not read. "
            "Unpack it, or save it as CSV, TSV, Parquet, Excel or .npz."
        )
    if suffix in (".xlsx", ".xlsm", ".xls"):
        return sheets.read_workbook(path, options, expected)
    with path.open("rb") as stream:
        if suffix in (".npz", ".npy"):
            table = _from_arrays(_load_arrays(stream, origin), origin, options, expected)
            table.format = "archive"
            return table
        if suffix in (".feather", ".arrow", ".ipc"):
            return _from_arrow(pa.ipc.open_file(stream).read_all(), origin, options, in_a_file=True)
        if suffix in (".parquet", ".pq"):
            from pyarrow.parquet import ParquetFile

            file = ParquetFile(stream)
            check_shape(origin, file.metadata.num_rows, file.metadata.num_columns)
            groups = map(file.metadata.row_group, range(file.num_row_groups))
            check_limit(origin, sum(g.total_byte_size for g in groups), MAX_BYTES, "bytes unpacked")
            return _from_arrow(file.read(), origin, options, in_a_file=True)
    return sheets.read_csv(path, options, expected)


def _from_frame(frame: pd.DataFrame, origin: str, options: ReadOptions) -> RawTable:
    check_shape(origin, *frame.shape)
    index = [name for name in frame.index.names if isinstance(name, str) and name not in frame]
    every = [*(cells for _, cells in frame.items()), *map(frame.index.get_level_values, index)]
    table = RawTable(origin, options, np.arange(len(frame)))
    table.fill([*frame.columns, *index], (raw.to_arrow(cells, options) for cells in every))
    table.index = list(table.columns)[frame.shape[1] :]
    return table


def _from_arrow(whole: pa.Table, origin: str, options: ReadOptions, in_a_file: bool) -> RawTable:
    check_shape(origin, *whole.shape)
    kept = [i for i, name in enumerate(whole.column_names) if not name.startswith("__index_level_")]
    whole = whole.select(kept)
    first, word = (1, "row") if in_a_file else (0, "position")
    table = RawTable(origin, options, first + np.arange(len(whole)), word)
    return table.fill(whole.column_names, map(raw.with_plain_type, whole.columns))


def _load_arrays(stream: Any, origin: str) -> dict[str, NDArray[Any]]:
    try:
        stored = np.load(stream, allow_pickle=False)
        if isinstance(stored, np.ndarray):
            return {"x": stored}
        unpacked = sum(part.file_size for part in stored.zip.infolist())
        check_limit(origin, unpacked, MAX_BYTES, "bytes unpacked")
        return {tidy(name): np.asarray(array) for name, array in stored.items()}
    except (ValueError, MemoryError):
        raise DataError(
            f"{origin} is damaged, or holds Python objects, which are never loaded because they "
            "can run code. Save numbers, and text as `labels.astype(str)`."
        ) from None


def _from_arrays(
    arrays: dict[str, NDArray[Any]], origin: str, options: ReadOptions, expected: Collection[str]
) -> RawTable:
    """Find the features. Each other array that has one value for every row becomes a column."""
    names = list(arrays)
    if options.features is not None and len(arrays) > 1:
        names = [require(options.features, arrays, origin, "array")]
    if options.features is not None and len(names) == 1 and arrays[names[0]].ndim == 1:
        arrays[names[0]] = arrays[names[0]][:, None]
    not_features = set(map(name_key, [*LABEL_NAMES, *expected]))
    names = [name for name in names if arrays[name].ndim > 1]
    names = [name for name in names if name_key(name) not in not_features] or names
    names = [name for name in names if arrays[name].size > len(arrays[name])] or names
    if not names:
        raise DataError(f"{origin} has no array of features, of the shape [rows, features].")
    if len(names) > 1:
        raise DataError(
            f"{origin}: {listed(map(quoted, names))} could each be the features. "
            f"Name one, as in `features: {quoted(names[0])}`."
        )
    features = arrays.pop(names[0])
    rows = len(features)
    columns = {name: a.ravel() for name, a in arrays.items() if a.shape in ((rows,), (rows, 1))}
    table = _from_frame(pd.DataFrame(columns, index=range(rows)), origin, options)
    table.array = features
    table.misfits = {name: array.shape for name, array in arrays.items() if name not in columns}
    return table


def array_column_names(table: RawTable) -> list[str]:
    """Return the names that the columns of the table's array would have as table columns."""
    if table.array is None or table.array.ndim != 2:
        return []
    return [f"x{index}" for index in range(table.array.shape[1])]


def spread_array(table: RawTable, expected: Collection[str] = ()) -> None:
    """Turn the array into the columns x0, x1 and on, or 0, 1 and on if those are expected."""
    if not (names := array_column_names(table)):
        raise DataError(f"{table.origin} holds images, where a table is needed.")
    by_pandas = [name.removeprefix("x") for name in names]
    frame = pd.DataFrame(table.array, columns=by_pandas if {*by_pandas} == {*expected} else names)
    table.columns = _from_frame(frame, table.origin, table.options).columns | table.columns
    table.array = None
