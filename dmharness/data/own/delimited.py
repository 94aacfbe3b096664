"""CSV and TSV: their encoding, separator and header."""

import csv
import json
import re
from contextlib import suppress
from itertools import islice
from pathlib import Path

from dmharness.data.own import layout
from dmharness.data.own.delimited_rows import BLOCK_BYTES, TextFile, any_body, regular_body
from dmharness.data.own.entry import Reading
from dmharness.data.own.limits import check_shape
from dmharness.data.own.names import quoted
from dmharness.data.own.table import Expected, Table, named_table
from dmharness.errors import DataError

SEPARATORS = ",;\t|"
SNIFFED_CHARACTERS = 1500


def read_delimited(path: Path, reading: Reading, expected: Expected) -> Table:
    with path.open("rb") as stream:
        by_its_mark = json.detect_encoding(stream.read(4))
    file = TextFile(path, by_its_mark if reading.encoding in (None, "utf-8") else reading.encoding)
    try:
        return _read(file, reading, expected)
    except UnicodeError:
        raise _undecodable(file) from None
    except csv.Error as error:
        raise DataError(f"{file.origin} cannot be read as a table: {error}.") from None


def _undecodable(file: TextFile) -> DataError:
    place = file.origin
    with suppress(UnicodeError), file.open(errors="replace") as text:
        for number, line in enumerate(text, start=1):
            if (at := line.find("\ufffd")) >= 0:
                place += f", line {number}, near {quoted(line[max(at - 20, 0) : at + 20])}"
                break
    return DataError(
        f"{place}: this is not {file.encoding.removesuffix('-sig')} text. Save it as UTF-8, or "
        "name its encoding, such as `encoding: cp1252` for Excel in western Europe and America."
    )


def _read(file: TextFile, reading: Reading, expected: Expected) -> Table:
    with file.open() as text:
        lines = iter(lambda: text.readline(BLOCK_BYTES), "")
        head = list(islice(lines, (reading.header or 0) + layout.HEAD_ROWS))
    if not any(line.strip() for line in head):
        raise DataError(f"{file.origin} is empty.")
    hint = re.fullmatch(r'"?sep=(.)"?\W*', head[0], flags=re.IGNORECASE)
    if hint:
        head[0] = "\n"
    stated = reading.separator or (hint and hint[1])
    # The sniffer can take decimal commas for separators, so the column names have the last word.
    likely = [each for each in _likeliest_first(head) if any(each in line for line in head)]
    if likely and len(expected) == 1:  # a lone column needs no quotes round 1,5
        likely = [each for each in SEPARATORS if each not in likely][:1] + likely
    separator, header, skipped, _ = max(
        (_header(head, each, reading, expected) for each in stated or likely or ","),
        key=lambda found: found[3],
    )
    check_shape(file.origin, 0, len(header))

    notes: list[str] = []
    spaced_quotes = any(f'{separator} "' in line for line in head)
    quick = len(header) > 1 and not spaced_quotes
    body = regular_body(file, separator, len(header), skipped) if quick else None
    body = body or any_body(file, separator, len(header), skipped, notes)
    table = named_table(file.origin, header, *body, reading)
    del body
    table.place_word, table.habits.separator, table.notes = "line", separator, notes
    if skipped > 1:
        table.notes.insert(0, f"the header is on line {skipped}")
    layout.trim(table, header, expected)
    return table


def _likeliest_first(head: list[str]) -> str:
    sample = "".join([line for line in head if line.strip()][-20:])[-SNIFFED_CHARACTERS:]
    with suppress(csv.Error):
        sniffed = csv.Sniffer().sniff(sample, SEPARATORS).delimiter
        return sniffed + SEPARATORS.replace(sniffed, "")
    return SEPARATORS


def _header(
    head: list[str], separator: str, reading: Reading, expected: Expected
) -> tuple[str, list[str], int, tuple[int, int]]:
    """The separator, the names, the lines before the data, and how well all this fits."""
    above = max((reading.header or 0) - 1, 0)
    reader = csv.reader(head[above:], delimiter=separator, skipinitialspace=True)
    rows, ends = [], []
    with suppress(csv.Error):  # a cell of absurd length, as a wrong separator makes of a wide file
        for row in reader:
            rows.append(row)
            ends.append(above + reader.line_num)
    if not rows:
        return separator, [], len(head), (-1, 0)
    if reading.header == 0:
        widths = {len(row) for row in rows if row} or {1}
        even = len(widths) == 1 and max(widths) > 1
        return separator, [""] * max(widths), 0, (even, even and separator != ",")
    index, found = layout.find_header(rows[:1] if reading.header else rows, expected)
    names = layout.header_names(rows[index])
    return separator, names, ends[index], (found, len(names))
