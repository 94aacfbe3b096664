"""Read CSV files and Excel workbooks, whose data may lie below a title and above footnotes."""

import csv
import json
import re
import warnings
import zipfile
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from statistics import median
from typing import Any, TextIO

import numpy as np
import pyarrow as pa
from pyarrow import csv as arrow_csv

from dmharness.data import names
from dmharness.data.names import listed, name_key, quoted, tidy, value_key
from dmharness.data.own import table as raw
from dmharness.data.own.entry import ReadOptions
from dmharness.data.own.table import Expected, RawTable, check_limit, check_shape, matching
from dmharness.errors import DataError
from dmharness.text import counted

SEPARATORS = ",;\t|"
BLOCK_BYTES = 1 << 22
CELLS_PER_CHUNK = 200_000
MOST_LINES_BESIDE_ROWS = 2000
HEAD_ROWS, FOOT_ROWS = 60, 10
"""The header is looked for in this many rows, and so are totals and footnotes."""
MOST_TITLES = 2
"""If more rows than these and the header have the label's name, it is one of the label's values."""

_TOTAL = re.compile(r"(?i)((grand|sub) ?)?(totals?|sum|summe|gesamt|average|mean):?")
_FOOTNOTE = re.compile(r"[#*`].*|\(.*[^\W\d].*|.*\w: .*|(\S+ ){3,}\S+")
_DASHES = re.compile(r"[-=_\u2013\u2014]+")
_BRACKETED = re.compile(r"\[.*\]|\(.*[^\W\d].*\)")
_UNIT = re.compile(r"(1/)?[^\d\s.,+-][^\s,]{0,11}( [^\d\s]{1,12})?")
_CURRENCY = "[$\u00a3\u00a5\u20ac\u20b9]|USD|EUR|GBP|CHF"


def read_csv(path: Path, options: ReadOptions, expected: Expected) -> RawTable:
    """Arrow reads the rows of a regular file. The slower csv module reads those of any other."""
    origin, encoding = tidy(path.name), options.encoding or "utf-8"
    if encoding == "utf-8":
        with path.open("rb") as stream:
            encoding = json.detect_encoding(stream.read(4))
    table = RawTable(origin, options, np.arange(0), "line", "text")
    try:
        with path.open(encoding=encoding, newline="") as text:
            lines = iter(lambda: text.readline(BLOCK_BYTES), "")
            head = list(islice(lines, (options.header or 0) + HEAD_ROWS))
            if not any(line.strip() for line in head):
                raise DataError(f"{origin} is empty.")
            separator, header, skipped = _find_layout(head, options, expected)
            table.habits.separator = separator
            check_shape(origin, 0, len(header))
            may_be_regular = len(header) > 1 and not any(f'{separator} "' in line for line in head)
            if not (may_be_regular and _fill_by_arrow(table, path, encoding, header, skipped)):
                text.seek(0)
                _fill_row_by_row(table, text, header, skipped)
    except UnicodeError:
        with suppress(UnicodeError), path.open(encoding=encoding, errors="replace") as text:
            for number, line in enumerate(text, start=1):
                if (at := line.find("\ufffd")) >= 0:
                    origin += f", line {number}, near {quoted(line[max(at - 20, 0) : at + 20])}"
                    break
        raise DataError(
            f"{origin}: this is not {encoding.removesuffix('-sig')} text. Save it as UTF-8, or "
            "name its encoding, such as `encoding: cp1252` for Excel in western Europe and America."
        ) from None
    return _trimmed(table, header, skipped, expected)


def _find_layout(
    head: list[str], options: ReadOptions, expected: Expected
) -> tuple[str, list[str], int]:
    """Return the separator, the column names, and the number of lines before the data."""
    if hint := re.fullmatch(r'"?sep=(.)"?\W*', head[0], flags=re.IGNORECASE):
        head[0] = "\n"
    sniffed, sample = "", "".join([line for line in head if line.strip()][-20:])[-1500:]
    with suppress(csv.Error):
        sniffed = csv.Sniffer().sniff(sample, SEPARATORS).delimiter
    likely = [each for each in dict.fromkeys(sniffed + SEPARATORS) if each in "".join(head)]
    if likely and len(expected) == 1:  # A lone column needs no quotes round 1,5.
        likely = [each for each in SEPARATORS if each not in likely][:1] + likely

    def attempt(separator: str) -> tuple[tuple[int, int], tuple[str, list[str], int]]:
        """Return how well the separator fits, and the layout that it gives."""
        above = max((options.header or 0) - 1, 0)
        reader = csv.reader(head[above:], delimiter=separator, skipinitialspace=True)
        rows, ends = [], []
        with suppress(csv.Error):  # A wrong separator makes a wide row one cell that is too long.
            for row in reader:
                rows.append(row)
                ends.append(above + reader.line_num)
        if not rows:
            return (-1, 0), (separator, [], len(head))
        if options.header == 0:
            widths = {len(row) for row in rows if row} or {1}
            even = len(widths) == 1 and max(widths) > 1
            return (even, even and separator != ","), (separator, [""] * max(widths), 0)
        index, found = _find_header(rows[:1] if options.header else rows, expected)
        return (found, len(rows[index])), (separator, _header_names(rows[index]), ends[index])

    # The sniffer can take decimal commas for separators, so the column names have the last word.
    candidates = options.separator or (hint and hint[1]) or likely or ","
    return max(map(attempt, candidates), key=lambda each: each[0])[1]


def _fill_by_arrow(
    table: RawTable, path: Path, encoding: str, header: list[str], skipped: int
) -> bool:
    """Succeed only if each line is one full row, which rules out a quote that swallows rows."""
    ends, size, lines = [], 0, 0
    with path.open("rb") as stream:
        while block := stream.read(BLOCK_BYTES):
            ends.append(size + np.flatnonzero(np.frombuffer(block, np.uint8) == ord("\n")))
            size, lines = size + len(block), lines + len(ends[-1])
            if lines > raw.MAX_ROWS + MOST_LINES_BESIDE_ROWS:
                raise DataError(f"{table.origin} has more rows than the limit, {raw.MAX_ROWS:,}.")
    filled = np.flatnonzero(np.diff(np.concatenate([[-1], *ends, [size]])) > len("\r\n")) + 1
    table.places = filled[filled > skipped]
    check_shape(table.origin, len(table), len(header))

    types = {str(number): pa.string() for number in range(len(header))}
    encoding = "utf8" if encoding.startswith("utf-8") else encoding
    settings = (
        arrow_csv.ReadOptions(
            column_names=list(types), skip_rows=skipped, encoding=encoding, block_size=BLOCK_BYTES
        ),
        arrow_csv.ParseOptions(delimiter=table.habits.separator),
        arrow_csv.ConvertOptions(column_types=types, null_values=[""], strings_can_be_null=True),
    )
    with suppress(pa.ArrowInvalid), pa.OSFile(bytes(path)) as file:
        if len(body := arrow_csv.read_csv(file, *settings)) == len(table):
            table.fill(header, body.columns)
    return bool(table.columns)


def _fill_row_by_row(table: RawTable, text: TextIO, header: list[str], skipped: int) -> None:
    origin, separator, width = table.origin, table.habits.separator, len(header)
    lines = islice(text, skipped, None)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    places: list[int] = []
    short: list[int] = []

    def full_rows() -> Iterator[list[str]]:
        line = skipped + 1
        try:
            for row in reader:
                if any(cell.strip() for cell in row[width:]):
                    raise DataError(
                        f"{origin}, line {line} has {len(row)} cells, and the header {width}. Put "
                        f"quotes round a value that holds {separator!r}, or state `separator` or "
                        "`header`."
                    )
                if 1 < len(row) < width and any(row):
                    short.append(line)
                # In a lone column, a blank line is how a spreadsheet writes an empty cell.
                if width <= 1 or len(row) > 1 or "".join(row).strip():
                    places.append(line)
                    yield row[:width] + [""] * (width - len(row))
                line = skipped + reader.line_num + 1
        except csv.Error:
            raise DataError(
                f"{origin}, line {line}: a quote is not closed where its cell ends, or a cell has "
                f'over {csv.field_size_limit():,} characters. Inside quotes, write " twice.'
            ) from None

    chunks: list[list[pa.Array]] = [[] for _ in header]
    rows, at_once = full_rows(), CELLS_PER_CHUNK // (width + 1) + 1
    # The list is flat, since thousands of live rows would keep the garbage collector busy.
    while cells := list(chain.from_iterable(islice(rows, at_once))):
        check_shape(origin, len(places), width)
        for index, column in enumerate(chunks):
            column.append(pa.array(cells[index::width], pa.string()))
    if short:
        some = counted(len(short), "short row")
        table.notes.append(f"the last cells of {some} count as missing, first on line {short[0]}")
    table.places = np.array(places, np.int64)
    table.fill(header, (pa.chunked_array(each, pa.string()) for each in chunks))


def read_workbook(path: Path, options: ReadOptions, expected: Expected) -> RawTable:
    from python_calamine import CalamineError, CalamineWorkbook, SheetTypeEnum

    def rows_of(name: str, most: int | None = None) -> list[list[Any]]:
        sheet = book.get_sheet_by_name(sheets[name], load_merged_cells=False)
        return list(sheet.to_python(skip_empty_area=False, nrows=most))

    origin, is_zipped = tidy(path.name), zipfile.is_zipfile(path)
    if is_zipped:
        _check_size(path, origin)
    try:
        with path.open("rb") as stream, CalamineWorkbook.from_filelike(stream) as book:
            every = [s.name for s in book.sheets_metadata if s.typ == SheetTypeEnum.WorkSheet]
            sheets = {tidy(name): name for name in every}
            if options.sheet is not None:
                chosen = names.require(options.sheet, sheets, origin, "sheet")
            elif len(sheets) > 1:
                chosen = _sheet_with(expected, {s: rows_of(s, HEAD_ROWS) for s in sheets}, origin)
            else:
                chosen = next(iter(sheets))
            rows = rows_of(chosen)
    except CalamineError as error:
        raise DataError(f"{origin} cannot be read as a workbook: {tidy(error)}.") from None
    origin += f", sheet {quoted(chosen)}" if len(sheets) > 1 else ""

    if (skipped := options.header) is None:
        skipped = _find_header(rows[:HEAD_ROWS], expected)[0] + 1
    if len(rows) <= skipped:
        raise DataError(f"{origin} has no rows of data.")
    check_shape(origin, len(rows), len(rows[0]))
    header = _header_names(rows[skipped - 1] if skipped else [""] * len(rows[0]))
    columns = [
        raw.to_arrow(np.array([None if cell == "" else cell for cell in cells], object), options)
        for cells in zip(*rows[skipped:], strict=True)
    ]
    table = RawTable(origin, options, np.arange(skipped, len(rows)) + 1, "row", "workbook")
    signs = _signs(path, sheets[chosen], skipped) if is_zipped else {}
    for position, name in enumerate(table.fill(header, columns).columns):
        table.signs[name] = signs.get(position, "")
    return _trimmed(table, header, skipped, expected)


def _check_size(path: Path, origin: str) -> None:
    """A sheet takes memory for the whole rectangle up to its last cell, however few are filled."""
    with zipfile.ZipFile(path) as archive:
        unpacked = sum(part.file_size for part in archive.infolist())
        check_limit(origin, unpacked, raw.MAX_WORKBOOK_BYTES, "bytes unpacked", "Save it as CSV.")
        for part in archive.infolist():
            rows, columns = 0, 0
            with archive.open(part) as stream:
                while block := stream.read(BLOCK_BYTES):
                    for letters in set(re.findall(rb"\sr=[\"']([A-Za-z]{1,7})\d", block)):
                        digits = enumerate(reversed(letters.upper()))
                        columns = max(columns, sum((d - ord("@")) * 26**i for i, d in digits))
                    numbers = set(re.findall(rb"\sr=[\"'][A-Za-z]{1,7}(\d{1,12})", block))
                    rows = max([rows, *map(int, numbers)])
                    advice = "Delete any stray cell far from the table, or save it as CSV."
                    what = "cells up to the last one of a sheet"
                    check_limit(origin, rows * columns, raw.MAX_WORKBOOK_CELLS, what, advice)


def _sheet_with(expected: Collection[str], heads: dict[str, list[list[Any]]], origin: str) -> str:
    found = {name: _find_header(rows, expected)[1] for name, rows in heads.items()}
    best = [name for name, count in found.items() if count == max(found.values())]
    if len(best) > 1 and found[best[0]]:
        raise DataError(
            f"{origin}: the sheets {listed(map(quoted, best))} could each be the data. "
            f"Name one, as in `sheet: {quoted(best[0])}`."
        )
    return max(best, key=lambda name: sum(map(len, heads[name])))


def _signs(path: Path, sheet: str, skipped: int) -> dict[int, str]:
    """Return the % or the currency that the first numbers of each column are shown with."""
    # calamine gives no number formats, and openpyxl is slow, so it is only asked if there are any.
    with zipfile.ZipFile(path) as archive:
        styles = b"".join(archive.read(n) for n in archive.namelist() if n.endswith("styles.xml"))
    has_a_sign = rf'numFmtId="(9|10)"|formatCode="[^"]*(%|{_CURRENCY})'
    if not re.search(has_a_sign, styles.decode("utf-8", "replace")):
        return {}
    import openpyxl

    def sign(number_format: str) -> str:
        # A % in quotes or after a backslash is mere text, and scales nothing.
        if "%" in re.sub(r'"[^"]*"|\\.', "", number_format):
            return "%"
        # A built-in format shows the currency of whoever opens the file. `[$` only starts a locale.
        found = re.search(_CURRENCY, number_format.replace("[$", "["))
        return found[0] if found and not openpyxl.styles.is_builtin(number_format) else ""

    signs: dict[int, Counter[str]] = defaultdict(Counter)
    with path.open("rb") as stream, warnings.catch_warnings(action="ignore"):
        book = openpyxl.load_workbook(stream, read_only=True, data_only=True, keep_links=False)
        book[sheet].reset_dimensions()  # Some programs state them wrongly.
        for row in book[sheet].iter_rows(min_row=skipped + 1, max_row=skipped + 200):
            for position, cell in enumerate(row):
                if isinstance(cell.value, int | float):
                    signs[position][sign(cell.number_format)] += 1
    return {position: uses.most_common(1)[0][0] for position, uses in signs.items()}


def _header_names(row: Sequence[object]) -> list[str]:
    """A workbook stores the name 2024 as a float, and numpy.savetxt puts `# ` before the header."""
    header = [tidy(f"{cell:.15g}" if isinstance(cell, float) else cell) for cell in row]
    return [header[0].removeprefix("# "), *header[1:]] if header else []


def _find_header(rows: Sequence[Sequence[object]], expected: Collection[str]) -> tuple[int, int]:
    """Return the index of the header, and how many of the expected names it has.

    The header is the first row with the most of them, among rows about as full as those below. A
    title that has them too gives way to a row of more words.
    """

    def words(index: int) -> int:
        return sum(any(map(str.isalpha, str(cell))) for cell in rows[index])

    keys = set(map(name_key, expected))
    sizes = [sum(bool(str(cell).strip()) for cell in row) for row in rows]
    if not any(sizes):
        return 0, 0
    usual = median(filter(None, sizes))
    # A title may be the label's name, so a row of one cell heads only a single column.
    full = [i for i, size in enumerate(sizes) if 2 * size >= usual and (size > 1 or usual < 2)]
    found = {}
    for index in full:
        found[index] = len(keys & set(map(name_key, rows[index])))
        if found[index] == len(keys) and words(index) == max(sizes):
            break  # No later row can outdo this one.
    if not (most := max(found.values())):
        return next(index for index, size in enumerate(sizes) if size >= usual), 0
    first, *later = [index for index in found if found[index] == most]
    rivals = [i for i in later if len(later) <= MOST_TITLES and words(i) == sizes[i]]
    return max([first, *rivals], key=words), most


def _trimmed(table: RawTable, header: list[str], skipped: int, expected: Expected) -> RawTable:
    """Leave out nameless empty columns, units, repeated headers, and all that lies below the data.

    An empty row among the others stays, because predictions must line up with their file's rows.
    """
    if skipped > 1:
        table.notes.insert(0, f"the header is on {table.place_word} {skipped}")
    for name, written in zip(list(table.columns), header, strict=True):
        if not written and table.rows_with({name: ""}).all():
            del table.columns[name]
    titles = {name: name for name in table.columns if name in header}
    repeats = table.rows_with(titles) & (len(titles) > 1)
    if repeats.any():
        table.notes.append(f"left out {counted(int(repeats.sum()), 'repeated header')}")
    end, empty = 0, table.empty_rows()
    known = {name: expected[wanted] for wanted, name in table.find(expected).items()}
    for row in map(int, np.flatnonzero(~empty & ~repeats)[: -FOOT_ROWS - 1 : -1]):
        what = _footer(table, row, known)
        end = row if what else row + 1
        if not what:
            break
        table.notes.append(f"left out {table.place(row)}, {what}")
    if empty[end:].any():
        table.notes.append(f"left out {counted(int(empty[end:].sum()), 'empty row')} at the end")
    kept = ~repeats & (np.arange(len(table)) < end)
    if end > 1 and (units := _units(table, known)) is not None:
        table.units, kept[0] = units, False
        table.notes.append(f"left out {table.place(0)}, a row of units")
    table.keep(kept)
    return table


def _footer(table: RawTable, row: int, known: Expected) -> str:
    """Describe the row if it holds totals or a footnote. Otherwise return the empty text."""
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
    # A known category is data, and so are a value that other rows have and a table's only row.
    categories = known.get(name, ())
    is_known = categories is None or value_key(first) in map(value_key, categories)
    return "" if is_known or len(table) == 1 or table.rows_with({name: first}).sum() > 1 else what


def _units(table: RawTable, known: Expected) -> dict[str, str] | None:
    """If the first row holds units or dashes, return the units of the numeric columns."""
    cells = {name: values[0].as_py() for name, values in table.columns.items()}
    if not all(isinstance(cell, str | None) for cell in cells.values()):
        return None
    first = {name: tidy(cell or "") for name, cell in cells.items()}
    gaps = {value_key(marker) for marker in (*table.options.no_number, "unknown")}
    units, is_a_record = {}, False
    for name, text in first.items():
        if not text or _DASHES.fullmatch(text):
            continue
        if _BRACKETED.fullmatch(text) or _UNIT.fullmatch(text):
            below = table.columns[name].slice(1, 50)
            numeric = matching(below, r"\W{0,4}\d[^\pL]*").sum() > len(below.drop_null()) / 2
            if numeric and value_key(text) not in gaps:
                units[name] = text
                continue
        elif not any(map(str.isalpha, text)):
            return None
        # Beside units, a column of text may have a description, such as `yes/no`.
        if text in (known.get(name) or ()) or table.rows_with({name: text}).sum() > 1:
            return None
        is_a_record |= not _BRACKETED.fullmatch(text)
    # One word among numbers, beside others that could be values, is a stray cell of a record.
    if len(units) > 1 or (units and not is_a_record and len(first) > 1):
        return units
    # Where dashes stand for missing values, other rows may be all dashes too.
    dashes = sum(map(bool, first.values())) > 1 and not is_a_record
    return {} if dashes and table.rows_with(first).sum() == 1 else None
