"""The stored CSV files: reading them, and writing text that is safe to open and to publish."""

import csv
import io
import math
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from dmharness import records
from dmharness.errors import UserError
from dmharness.text import without_formula

Line = dict[str, Any]
TEXT_COLUMNS = (*records.CELL_COLUMNS, "role", "status", "reason", *records.LATER_COLUMNS)
FLAG_COLUMNS = ("selected", "oracle_selected")
REMEDY = "Restore it, or run its spec again."


def damaged(path: object, cause: object) -> UserError:
    return UserError(f"{path} is damaged: {cause}. {REMEDY}")


def read_text(file: Path | io.BytesIO) -> str:
    try:
        return (file.read_bytes() if isinstance(file, Path) else file.read()).decode("utf-8-sig")
    except FileNotFoundError:
        raise UserError(f"{file} does not exist. `dmharness run` writes it.") from None
    except OSError as error:
        raise UserError(f"{file} cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise damaged(file, "it is not UTF-8 text") from None


def _parse(file: Path | io.BytesIO) -> tuple[list[str], list[list[str]]]:
    # pandas would pad a line that was cut short, and read a method named `007` or `NA` as a number.
    reader = csv.reader(io.StringIO(read_text(file), newline=""))
    try:
        header, *rows = [*filter(None, reader)] or [[]]
    except csv.Error as error:
        raise damaged(file, error) from None
    if len(set(header)) < len(header):
        raise damaged(file, "two columns have the same name")
    for number, row in enumerate(rows, 1):
        if len(row) != len(header):
            raise damaged(file, f"row {number} has {len(row)} fields, not {len(header)}")
    return header, rows


def read_lines(file: Path | io.BytesIO) -> list[Line]:
    """Return every value as the text in the file, so that writing it again changes nothing."""
    header, rows = _parse(file)
    return [dict(zip(header, row, strict=True)) for row in rows]


def read_results(folder: Path, name: str = records.RESULTS_FILE) -> pd.DataFrame:
    """Read results.csv or trials.csv. An empty field is NaN, except in `TEXT_COLUMNS`."""
    header, rows = _parse(folder / name)
    return pd.DataFrame({c: _typed(c, [row[i] for row in rows]) for i, c in enumerate(header)})


def _typed(column: str, texts: list[str]) -> Any:
    if column in TEXT_COLUMNS:
        return pd.Series(texts, dtype=str)
    if column in FLAG_COLUMNS:
        return np.isin(texts, ["True", "true", "1"])
    for kind in (int, float):
        with suppress(ValueError, OverflowError):
            return np.array([kind(text or "nan") for text in texts], dtype=kind)
    return [text or math.nan for text in texts]


def to_csv(lines: Iterable[Line], leading: Sequence[str]) -> bytes:
    """Write the leading columns first, then the hyperparameters, then the other metrics."""
    frame = pd.DataFrame([{k: _tidy(v) for k, v in line.items()} for line in lines], dtype=object)
    others = sorted(set(frame) - set(leading), key=lambda name: ("." not in str(name), name))
    text = frame.reindex(columns=[*leading, *others]).to_csv(index=False, lineterminator="\n")
    return text.encode(errors="replace")


def _tidy(value: object) -> object:
    return "" if value != value else f"{value:.8g}" if isinstance(value, float) else value


def inert(line: Line) -> Line:
    """Put a quote before any name or value that a spreadsheet would evaluate as a formula."""
    return {
        without_formula(name): without_formula(value) if isinstance(value, str) else value
        for name, value in line.items()
    }


_START = r"""(?:
    (?<![\w/\\.)\]}*]) | (?<=\.\.\.)
    | (?<=\\[nrt])                  # after a line break that `repr` has spelt out
    | (?<=\W-[IL])                  # a compiler's search path
)"""
_ROOT = r"""(?:
    file://+ | \w+:///+             # the address of a local file
    | [a-zA-Z]:[\\/]                # a drive
    | \\{2,4}(?=[\w.?$-]+\\)        # UNC, in which `repr` may have doubled each backslash
    | (?<!:)//(?=[\w.-]+/)          # UNC as pathlib can write it, but not the rest of a URL
    | ~[\w.-]*[\\/]                 # a home folder
    | \\{1,2}(?=Users\\)
    | /(?=[\w.$@~+-])(?![\d.]+(?![\w./-]))  # POSIX, but not a division by a number
)"""
_WORD = r"""(?:[^\s'"`<>|]|'(?=\w))"""
_NAME = r"""(?:[^\s'"`<>|/\\:;]|'(?=\w))+"""
_EXTENSION = r"\.[a-zA-Z]\w{0,11}(?::\d+)*"
_PATH_START = re.compile(_START + _ROOT, re.VERBOSE)
_REST_OF_WORD = re.compile(f"{_WORD}*")
_ENDED = re.compile(rf"(?:{_EXTENSION}\W*|[:;])$")
_AFTER_A_SPACE = re.compile(rf"(?: +{_NAME}){{1,6}}[\\/]{_WORD}*|(?<![.,!?)]) +[A-Z]{_WORD}*")
"""What continues a path that has no quotes: a few words that lead to another separator, or a
capitalised word, such as the surname in a home folder."""


def without_paths(text: str) -> str:
    """Shorten each absolute path to its file name, so that a published error names no machine."""
    pieces, position = [], 0
    while found := _PATH_START.search(text, position):
        end = _end_of_path(text, found.start(), found.end())
        pieces += [text[position : found.start()], _file_name(text[found.start() : end])]
        position = end
    return "".join([*pieces, text[position:]])


def _end_of_path(text: str, start: int, root_end: int) -> int:
    quote = text[start - 1 : start]
    if quote in ("'", '"', "`") and (closing := re.search(rf"{quote}(?!\w)", text[start:])):
        # The quoted text may be a command line, in which the next path is found in its turn.
        other = _PATH_START.search(text, root_end, start + closing.start())
        return (
            other.start() - 1
            if other and text[other.start() - 1] == " "
            else start + closing.start()
        )
    more, end = _REST_OF_WORD.match(text, root_end), root_end
    while more:
        end = more.end()
        ended = _ENDED.search(text, start, end) or _PATH_START.match(text, end + 1)
        more = None if ended else _AFTER_A_SPACE.match(text, end)
    return max(root_end, start + len(text[start:end].rstrip(".,:;!?)]}")))


def _file_name(path: str) -> str:
    *_, parent, name = "", *re.split(r"[\\/]+", path)
    # A home folder such as `jane.doe` looks like a file, and names a person.
    is_file = re.search(f"{_EXTENSION}$", name) and parent.lower() not in ("home", "users")
    return name if is_file else "[path]"
