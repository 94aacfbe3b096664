"""Where the data lies in a sheet or a text file: below a title, above totals and footnotes."""

import re
from collections.abc import Collection, Sequence
from statistics import median

import numpy as np
import pyarrow.compute as pc

from dmharness.data.own.names import counted, name_key, quoted, tidy
from dmharness.data.own.table import Mask, Table, flags, is_text

HEAD_ROWS = 60
"""How far down the header is looked for."""
FOOT_ROWS = 10

_TOTAL = re.compile(r"(?i)((grand|sub) ?)?(totals?|sum|summe|gesamt|average|mean):?")
_FOOTNOTE = re.compile(r"[#*`(].*|.*\w: .*|(\S+ ){3,}\S+")


def header_names(row: Sequence[object]) -> list[str]:
    """numpy.savetxt puts `# ` before the header."""
    names = [tidy(cell) for cell in row]
    return [names[0].removeprefix("# "), *names[1:]] if names else []


def find_header(rows: Sequence[Sequence[object]], expected: Collection[str]) -> tuple[int, int]:
    """The header's index, and how many of the expected names it has.

    It is the first row with the most of them, among rows about as full as those below.
    """
    keys = set(map(name_key, expected))
    sizes = [sum(bool(str(cell).strip()) for cell in row) for row in rows]
    if not any(sizes):
        return 0, 0
    usual = median(filter(None, sizes))
    best, most = next(index for index, size in enumerate(sizes) if size >= usual), 0
    for index, (row, size) in enumerate(zip(rows, sizes, strict=True)):
        # A title may be the label's name, so a row of one cell heads only a single column.
        if 2 * size >= usual and (size > 1 or usual < 2):
            found = len(keys & set(map(name_key, header_names(row))))
            if found > most:
                best, most = index, found
            if most == len(keys):
                break
    return best, most


def trim(table: Table, header: Sequence[str]) -> None:
    """Leave out nameless empty columns, repeated headers, and all that lies below the data.

    An empty row among the others stays: predictions must line up with the rows of their file.
    """
    for name, written in zip(list(table.columns), header, strict=True):
        if not written and _rows_equal(table, {name: ""}).all():
            del table.columns[name]
    titles = {name: name for name in table.columns if name in header}
    repeats = _rows_equal(table, titles) & (len(titles) > 1)
    if repeats.any():
        table.notes.append(f"left out {counted(int(repeats.sum()), 'repeated header')}")
    end = 0
    for row in map(int, np.flatnonzero(~empty_rows(table) & ~repeats)[: -FOOT_ROWS - 1 : -1]):
        what = _footer(table, row)
        end = row if what else row + 1
        if not what:
            break
        table.notes.append(f"left out {table.place(row)}, {what}")
    table.keep(~repeats & (np.arange(len(table)) < end))


def empty_rows(table: Table) -> Mask:
    return _rows_equal(table, dict.fromkeys(table.columns, ""))


def _rows_equal(table: Table, cells: dict[str, str]) -> Mask:
    """Few rows are left after the first column, so the others cost next to nothing."""
    rows = np.arange(len(table))
    for name, text in cells.items():
        if not len(rows):
            break
        values = table.columns[name]
        values = values if len(rows) == len(table) else values.take(rows)
        equal = flags(values.is_null()) & (not text)
        if is_text(values):
            equal |= flags(pc.equal(pc.utf8_trim_whitespace(values), text))
        rows = rows[equal]
    found = np.zeros(len(table), dtype=np.bool_)
    found[rows] = True
    return found


def _footer(table: Table, row: int) -> str:
    cells = {name: values[row].as_py() for name, values in table.columns.items()}
    filled = {name: tidy(cell) for name, cell in cells.items() if cell is not None and tidy(cell)}
    name, first = next(iter(filled.items()), ("", ""))
    words = [text for text in filled.values() if re.search(r"[^\W\d_]{2}", text)]
    if _TOTAL.fullmatch(first) and len(words) == 1:
        what = "a row of totals"
    elif len(filled) == 1 and len(cells) > 1 and _FOOTNOTE.fullmatch(first):
        what = f"the note {quoted(first)}"
    else:
        return ""
    # A value that other rows have too is data, and so is a table's only row.
    return what if len(table) > 1 and _rows_equal(table, {name: first}).sum() <= 1 else ""
