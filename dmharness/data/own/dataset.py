"""A spec's entry for own data as a `Dataset`, with a summary of how its files were understood."""

import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import pandas as pd
import pyarrow as pa

from dmharness.contracts.data import Data, Dataset
from dmharness.data.digests import file_digest
from dmharness.data.names import absent, name_key, quoted, tidy
from dmharness.data.own.categories import is_boolean
from dmharness.data.own.dates import as_day
from dmharness.data.own.entry import SOURCE_KEYS, OwnData
from dmharness.data.own.schema import ParsedFile, is_missing, read_file
from dmharness.data.own.splits import split
from dmharness.data.own.table import ColumnSchema, Values
from dmharness.errors import DataError
from dmharness.records import FileRecord
from dmharness.text import counted

TEST_FRACTION = 0.2
MOST_DESCRIBED = 100


class OwnDataset(Dataset):
    credit = "your own data"
    summary: str
    """After `load`, the text that tells the user what was understood."""
    record: dict[str, Any]
    """After `load`, the fields of the dataset's record in the manifest that only it knows."""

    @classmethod
    def domain_names(cls) -> tuple[str, ...]:
        return tuple(domain.name for domain in cls().load({}).domains)

    def load(self, paths: Mapping[str, Path]) -> Data:
        entry, needed, backbone = _entries[type(self)]
        given = {role: each for role in SOURCE_KEYS if (each := getattr(entry, role)) is not None}
        real = [os.path.realpath(g) if isinstance(g, Path) else id(g) for g in given.values()]
        if real[0] in real[1:]:
            role = list(given)[real.index(real[0], 1)]
            raise DataError(f"`{role}` is the same as `file`. Its rows need a file of their own.")
        files: dict[str, ParsedFile] = {}
        for role in given:
            files[role] = read_file(entry, role, needed, files.get("file"), backbone)
        pa.default_memory_pool().release_unused()
        _check_keys_have_an_effect(entry, files, backbone)
        lines = [line for role, file in files.items() for line in _described(file, role == "file")]

        notes: list[str] = []
        source = files["file"]
        first, *others = split(files, entry.test_fraction or TEST_FRACTION, notes)
        self.summary = "\n".join([*lines, *notes])
        left_out = {name: why.reason for name, why in source.left_out.items()}
        self.record = {"files": _file_records(given), "left_out": left_out, "notes": notes}
        target, schema = others.pop() if "target" in files else None, source.schema
        return Data(
            source.labels.classes,
            first,
            target,
            tuple(others),
            reading=schema.stored(),
            media=schema.media,
            is_scores=schema.scores is not None,
        )


_entries = WeakKeyDictionary[type[OwnDataset], tuple[OwnData, Collection[str], bool]]()
"""An entry may hold a DataFrame, so it is kept out of the class, which is sent to every worker."""


def own_dataset(
    name: str, entry: OwnData, needed: Collection[str] = (), backbone: bool = False
) -> type[OwnDataset]:
    """`needed` may name columns that tasks read. It can grow until the data is loaded.

    For a `backbone`, free text and photographs become the columns that `Data.media` names.
    """
    body = {"name": name, "is_scores": bool(entry.scores), "__module__": __name__}
    dataset = type("OwnDataset", (OwnDataset,), body)
    _entries[dataset] = entry, needed, backbone
    return dataset


def _file_records(given: Mapping[str, Any]) -> list[FileRecord]:
    records = []
    for role, path in given.items():
        if isinstance(path, Path) and path.is_file():
            digest = file_digest(path)
            what = "your file" if role == "file" else f"your {role} file"
            records.append(FileRecord(path=tidy(path.name), sha256=digest, description=what))
    return records


def _check_keys_have_an_effect(
    entry: OwnData, files: Mapping[str, ParsedFile], backbone: bool
) -> None:
    """Whoever states a key expects something of it, and must learn if nothing comes of it."""
    source, columns = files["file"], files["file"].schema.columns
    # A misspelt name would leave in the very column that must not be learnt from.
    left_out = {name_key(name) for file in files.values() for name in file.left_out}
    for name in entry.drop:
        if name_key(name) not in {*left_out, name_key(source.labels.name)}:
            names = [*columns, *source.left_out]
            raise absent(name, names, source.table.origin, "column to `drop`,")

    formats = {file.table.format for file in files.values()}
    read = [*columns.values(), *([source.time.column] if source.time else ())]
    has_dates = any(column.kind == "date" for column in read)
    is_a_folder = isinstance(entry.file, Path) and entry.file.is_dir()
    no_size = "the backbone sizes its images" if backbone else "`file` is not a folder of images"
    conditions = {
        "separator": ("text" in formats, "no file is a CSV file"),
        "encoding": ("text" in formats, "no file is a CSV file"),
        "header": (formats & {"text", "workbook"}, "no file is a CSV file or a workbook"),
        "sheet": ("workbook" in formats, "no file is a workbook"),
        "features": ("archive" in formats, "no file is an .npz file"),
        "decimal": (
            (columns and not is_a_folder) or not source.labels.classes,
            "the data is not a table",
        ),
        "day_first": (has_dates, "no column is read as dates"),
        "first_year": (has_dates, "no column is read as dates"),
        "image_size": (is_a_folder and not backbone, no_size),
        "label": (not is_a_folder, "the subfolders are the classes"),
        "test_fraction": (
            files.keys() != {"file", "test"} or entry.domain,
            "`test` gives the test rows",
        ),
    }
    for key, (has_an_effect, cause) in conditions.items():
        if not has_an_effect and getattr(entry, key) is not None:
            raise DataError(f"`{key}` has no effect, because {cause}. Remove it.")


def _described(file: ParsedFile, with_columns: bool) -> list[str]:
    lines = [f"label {quoted(file.labels.name)}: {file.labels.describe()}", file.labels.choice]
    if isinstance(file.features, dict):
        size = f"and {counted(len(file.features), 'column')}"
        inputs = file.features.items() if with_columns else ()
        lines += _column_lines({name: _kind(file.schema.columns[name], v) for name, v in inputs})
    else:
        size = f"of the shape {list(file.features.shape[1:])}"
    if (scores := file.schema.scores) and (known := file.labels.known).any():
        agree = np.argmax(np.asarray(file.features), 1)[known] == file.labels.values[known]
        lines.append(f"{scores.kind}: the label has the highest in {agree.mean():.1%} of the rows")
    lines += _column_lines({name: f"left out, {why.reason}" for name, why in file.left_out.items()})
    heading = f"{file.table.origin}: {counted(len(file.table), 'row')} {size}"
    return [heading, *(f"  {line}" for line in [*lines, *file.table.notes] if line)]


def _kind(column: ColumnSchema, values: Values) -> str:
    kind = f"{column.kind}, in {column.unit}" if column.unit else column.kind
    if column.kind == "categorical":
        is_yes_or_no = len(column.categories) == 2 and is_boolean(column.categories)
        kind = "boolean" if is_yes_or_no else f"{kind}, {len(column.categories):,} values"
    elif column.kind == "date" and np.isfinite(column.low):
        kind += f", {as_day(column.low)} to {as_day(column.high)}"
    elif column.media:
        kind = f"{'photographs' if column.kind == 'image' else 'free text'}, for the backbone"
    missing = int(is_missing(values).sum())
    return f"{kind}, {missing:,} missing" if missing else kind


def _column_lines(columns: Mapping[str, str]) -> list[str]:
    shown = dict(list(columns.items())[:MOST_DESCRIBED])
    width = min(max(map(len, shown), default=0), 30) + 2
    lines = [f"{quoted(name):<{width}}  {what}" for name, what in shown.items()]
    rest = pd.Series([what.split(",")[0] for what in columns.values()][MOST_DESCRIBED:])
    return lines + [f"and {count:,} more: {what}" for what, count in rest.value_counts().items()]
