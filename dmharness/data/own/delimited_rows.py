"""The rows below a header. Arrow reads a regular file; the slower csv module reads any other."""

import csv
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import TextIO

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pyarrow import csv as arrow_csv

from dmharness.data.own.limits import MAX_ROWS, check_shape
from dmharness.data.own.names import counted, tidy
from dmharness.errors import DataError

BLOCK_BYTES = 1 << 22
CELLS_PER_CHUNK = 200_000
MOST_LINES_BESIDE_ROWS = 2000

Body = tuple[list[pa.ChunkedArray], NDArray[np.int64]]


@dataclass(frozen=True)
class TextFile:
    path: Path
    encoding: str

    @property
    def origin(self) -> str:
        return tidy(self.path.name)

    def open(self, errors: str = "strict") -> TextIO:
        return self.path.open(encoding=self.encoding, errors=errors, newline="")


def regular_body(file: TextFile, separator: str, width: int, skipped: int) -> Body | None:
    """None unless each line is one full row. That also rules out a quote that swallows rows."""
    places = _filled_lines(file)
    places = places[places > skipped]
    check_shape(file.origin, len(places), width)
    names = [str(number) for number in range(width)]
    encoding = "utf8" if file.encoding.startswith("utf-8") else file.encoding
    try:
        with pa.OSFile(bytes(file.path)) as stream:
            table = arrow_csv.read_csv(
                stream,
                arrow_csv.ReadOptions(
                    column_names=names, skip_rows=skipped, encoding=encoding, block_size=BLOCK_BYTES
                ),
                arrow_csv.ParseOptions(delimiter=separator),
                arrow_csv.ConvertOptions(
                    column_types=dict.fromkeys(names, pa.string()),
                    null_values=[""],
                    strings_can_be_null=True,
                ),
            )
    except pa.ArrowInvalid:
        return None
    return (table.columns, places) if len(table) == len(places) else None


def _filled_lines(file: TextFile) -> NDArray[np.int64]:
    """The numbers of the lines that hold more than a line end."""
    ends, size, lines = [], 0, 0
    with file.path.open("rb") as stream:
        for block in iter(lambda: stream.read(BLOCK_BYTES), b""):
            ends.append(size + np.flatnonzero(np.frombuffer(block, np.uint8) == ord("\n")))
            size, lines = size + len(block), lines + len(ends[-1])
            if lines > MAX_ROWS + MOST_LINES_BESIDE_ROWS:
                raise DataError(f"{file.origin} has more rows than the limit, {MAX_ROWS:,}.")
    lengths = np.diff(np.concatenate([[-1], *ends, [size]]))
    return np.flatnonzero(lengths > len("\r\n")) + 1


def any_body(file: TextFile, separator: str, width: int, skipped: int, notes: list[str]) -> Body:
    chunks: list[list[pa.Array]] = [[] for _ in range(width)]
    places: list[int] = []
    short: list[int] = []

    def full_rows() -> Iterator[list[str]]:
        for line, row in _records(file, separator, skipped):
            # In a lone column, a blank line is how a spreadsheet writes an empty cell.
            if width > 1 >= len(row) and not "".join(row).strip():
                continue
            if any(cell.strip() for cell in row[width:]):
                raise DataError(
                    f"{file.origin}, line {line} has {len(row)} cells, and the header {width}. "
                    f"Put quotes round a value that holds {separator!r}, or state `separator` or "
                    "`header`."
                )
            if 1 < len(row) < width and any(row):
                short.append(line)
            places.append(line)
            yield row[:width] + [""] * (width - len(row))

    # One flat list, since thousands of live rows would keep the garbage collector busy.
    rows, at_once = full_rows(), CELLS_PER_CHUNK // (width + 1) + 1
    while cells := list(chain.from_iterable(islice(rows, at_once))):
        check_shape(file.origin, len(places), width)
        for index, column in enumerate(chunks):
            column.append(pa.array(cells[index::width], pa.string()))
    if short:
        notes.append(
            f"the last cells of {counted(len(short), 'short row')} count as missing, "
            f"first on line {short[0]}"
        )
    return [pa.chunked_array(each, pa.string()) for each in chunks], np.array(places, np.int64)


def _records(file: TextFile, separator: str, skipped: int) -> Iterator[tuple[int, list[str]]]:
    """Each row, with the line on which it starts."""
    with file.open() as text:
        lines = islice(text, skipped, None)
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
        line = skipped + 1
        try:
            for row in reader:
                yield line, row
                line = skipped + reader.line_num + 1
        except csv.Error:
            raise DataError(
                f"{file.origin}, line {line}: a quote is not closed where its cell ends, or a cell "
                f'has over {csv.field_size_limit():,} characters. Inside quotes, write " twice.'
            ) from None
