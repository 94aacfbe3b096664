"""Read columns of free text and of photographs' paths, from which a backbone computes features."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray

from dmharness.data.digests import file_digest
from dmharness.data.names import quoted, tidy
from dmharness.data.own import images
from dmharness.data.own.table import ColumnSchema, RawColumn, RawTable, Strings
from dmharness.data.partition import Integers
from dmharness.errors import DataError

FOLDER_COLUMN = "image"
"""The column that a folder of photographs becomes."""
SHORTEST_ORIGINAL = 30
"""Different people may well write the same text of fewer characters, such as `Five stars`."""


def read_media(cells: RawColumn, column: ColumnSchema) -> Strings:
    return _paths(cells) if column.kind == "image" else _texts(cells)


def _texts(cells: RawColumn) -> Strings:
    """No word marks a missing text, since `None` or `N/A` may be just what somebody wrote."""
    written = cells.values.cast(pa.large_string()).fill_null("")
    return np.asarray(written.to_numpy(), dtype=object)


def _paths(cells: RawColumn) -> Strings:
    """Return absolute paths. Only the header of each file is read, to see that it is an image."""
    table, codes = cells.table, cells.distinct.codes
    advice = f"Remove its row, or add {quoted(cells.name)} to `drop`."
    cells.refuse(
        cells.distinct.among(table.options.no_category)[codes],
        f"names no file, and every row needs a photograph. {advice}",
    )
    files = [_located(text, table.folder) for text in cells.distinct.text.to_pylist()]
    cells.refuse(
        np.array([not os.path.isfile(file) for file in files], dtype=np.bool_)[codes],
        f"is not a file. Paths start from {tidy(table.folder.absolute())}. Correct it. {advice}",
    )
    for file in files:
        images.check_header(file)
    return np.asarray(np.array([str(file) for file in files], dtype=object)[codes])


def _located(text: str, folder: Path) -> Path:
    file = (folder / os.path.expanduser(text)).absolute()
    # A table that was made on Windows separates folders by backslashes.
    return file if os.path.isfile(file) else Path(str(file).replace("\\", "/"))


def list_files(table: RawTable, name: str) -> None:
    """Give the table of a folder a column of this name, with the path of each photograph."""
    paths = [str(file.absolute()) for file in table.files or ()]
    try:
        table.columns[name] = pa.chunked_array([paths], pa.large_string())
    except UnicodeError as error:
        odd = tidy(getattr(error, "object", ""))
        raise DataError(f"The name of the file {odd} is not UTF-8 text. Rename it.") from None


def contents(values: Iterable[Any], column: ColumnSchema) -> NDArray[Any]:
    """Return keys that are equal for identical files, or texts that differ in case or spaces."""
    if column.kind == "image":
        return np.array([file_digest(path) for path in values], dtype=object)
    return np.array([" ".join(text.casefold().split()) for text in values], dtype=object)


def repeats(columns: dict[str, NDArray[Any]]) -> dict[tuple[str, ...], Integers]:
    """Number the `contents` that tie rows together, under their columns' names. Others get -1.

    A photograph or a long text ties its rows. A short text does so only if the other columns are
    the same too, or else common titles would chain most of the rows together.
    """
    whole = pd.DataFrame(columns, dtype=object)
    lengths = whole.map(len)
    every = whole.groupby(list(columns), sort=False).ngroup()
    links = {tuple(columns): np.where(lengths.any(axis=1), every, -1)}
    for name, values in columns.items() if len(columns) > 1 else ():
        links[name,] = np.where(lengths[name] >= SHORTEST_ORIGINAL, pd.factorize(values)[0], -1)
    return links
