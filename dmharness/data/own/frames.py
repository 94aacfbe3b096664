"""Tables whose cells have types: DataFrames, Parquet files and the cells of workbooks."""

import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import date
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from dmharness.data.own.entry import Reading
from dmharness.data.own.limits import MAX_BYTES, check_limit, check_shape
from dmharness.data.own.names import tidy
from dmharness.data.own.table import Table, named_table


def column_of(cells: Any, reading: Reading) -> pa.ChunkedArray:
    """Cells of one type keep it. A mixture becomes text, and is then read as a CSV's would be."""
    if getattr(cells, "dtype", None) != np.dtype(object) or _of_one_type(cells):
        with suppress(pa.ArrowException, OverflowError, UnicodeError):
            values = pa.array(cells, from_pandas=True)
            return _flat(
                values if isinstance(values, pa.ChunkedArray) else pa.chunked_array([values])
            )
    return pa.chunked_array([[_text(cell, reading.decimal or ".") for cell in cells]], pa.string())


def _of_one_type(cells: Sequence[object]) -> bool:
    """Arrow would turn True into 1 among numbers, and cut a time off among dates."""
    kinds = {float if kind is int else kind for kind in set(map(type, cells))}
    return len(kinds - {type(None)}) < 2


def _text(cell: Any, decimal: str) -> str | None:
    if pd.api.types.is_scalar(cell) and pd.isna(cell):
        return None
    if isinstance(cell, Real) and not isinstance(cell, bool):
        # The fourth decimal keeps 1.234 from passing for a thousand.
        text = re.sub(r"^(-?[1-9]\d{0,2}\.\d{3})$", r"\g<1>0", str(cell).removesuffix(".0"))
        return text.replace(".", decimal)
    return cell.isoformat() if isinstance(cell, date) else tidy(cell)


def _flat(values: pa.ChunkedArray) -> pa.ChunkedArray:
    kind = values.type
    if pa.types.is_duration(kind):
        seconds = values.to_pandas().dt.total_seconds()
        return pa.chunked_array([pa.array(seconds, from_pandas=True)])
    if pa.types.is_string_view(kind):
        return values.cast(pa.large_string())
    try:
        if pa.types.is_binary(kind) or pa.types.is_large_binary(kind):
            return values.cast(pa.large_string())
        values.slice(0, 1).cast(pa.large_string())
    except pa.ArrowException:  # lists, records, bytes and the like
        text = [None if cell is None else tidy(cell) for cell in values.to_pylist()]
        return pa.chunked_array([text], pa.large_string())
    return values


def frame_table(frame: pd.DataFrame, origin: str, reading: Reading) -> Table:
    check_shape(origin, *frame.shape)
    columns = [column_of(cells, reading) for _, cells in frame.items()]
    table = named_table(origin, list(frame.columns), columns, np.arange(len(frame)), reading)
    table.place_word = "position"
    return table


def read_parquet(path: Path, reading: Reading) -> Table:
    from pyarrow import parquet

    origin = tidy(path.name)
    with path.open("rb") as stream:
        file = parquet.ParquetFile(stream)
        layout = file.metadata
        check_shape(origin, layout.num_rows, layout.num_columns)
        groups = map(layout.row_group, range(layout.num_row_groups))
        check_limit(origin, sum(g.total_byte_size for g in groups), MAX_BYTES, "bytes unpacked")
        whole = file.read()
    kept = [i for i, name in enumerate(whole.column_names) if not name.startswith("__index_level_")]
    whole = whole.select(kept)
    columns = [_flat(values) for values in whole.columns]
    return named_table(origin, whole.column_names, columns, np.arange(len(whole)) + 1, reading)
