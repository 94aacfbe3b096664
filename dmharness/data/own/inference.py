"""Fitting the schema on the training file, and reading test and target files by it."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from dmharness.data.indicators import one_hot_siblings
from dmharness.data.own import arrays, images
from dmharness.data.own.dates import look_like_dates, read_dates
from dmharness.data.own.entry import Kind, OwnData
from dmharness.data.own.frames import column_of
from dmharness.data.own.identifiers import Evidence, LeftOut, doubtful_identifier, rows_are_alike
from dmharness.data.own.kinds import fit_column, is_a_copy, measured_column
from dmharness.data.own.labels import (
    Labels,
    absent_labels,
    fit_labels,
    read_labels,
    with_labels_only,
)
from dmharness.data.own.layout import empty_rows
from dmharness.data.own.names import (
    absent,
    counted,
    listed,
    match_names,
    name_key,
    quoted,
    value_key,
)
from dmharness.data.own.pixels import Pixels
from dmharness.data.own.schema import Features, Schema, Values, read_column
from dmharness.data.own.sources import plain, read_source
from dmharness.data.own.table import Cells, Column, Floats, Table
from dmharness.errors import DataError

LABEL = "label"
"""The name of labels that come without one."""
SUBFOLDER = "subfolder"
_NOT_FEATURES = "neither the features nor the label"


class Times(NamedTuple):
    name: str
    column: Column
    values: Floats


@dataclass
class Part:
    """One file of a dataset, read: the source, its test rows or the target."""

    table: Table
    label_name: str
    labels: Labels
    features: Features = field(default_factory=dict)
    left_out: dict[str, LeftOut] = field(default_factory=dict)
    identifiers: dict[str, Cells] = field(default_factory=dict)
    """The columns by which rows may belong together, under their names in the source."""
    time: Times | None = None

    def evidence(self, identifier: str) -> Evidence:
        """A column of `split_by` that `kinds` or a task keeps as an input is not left out."""
        left_out = self.left_out.get(identifier)
        return (left_out and left_out.evidence) or "stated"


def fit_schema(entry: OwnData, needed: Collection[str]) -> tuple[Schema, Part]:
    """`needed` may name columns that a task reads, which stay whatever they look like."""
    given, beside = _given(entry.file)
    label = entry.label if isinstance(entry.label, str) else None
    if beside is None and label is None and entry.label is not None:
        beside = plain(entry.label)
    table = read_source(given, entry.reading, {label: None} if label else {}, "the source")
    cells = _label_cells(table, given, beside, label, required=True)
    assert cells is not None
    label_kinds = match_names(entry.kinds, [cells.name], table.origin)
    stated_classes = any(entry.kinds[name] == "categorical" for name in label_kinds)
    labels = fit_labels(cells, entry, stated_classes or table.files is not None)
    part = Part(table, cells.name, with_labels_only(labels, cells))
    part.left_out = dict.fromkeys(table.misfits, LeftOut(_NOT_FEATURES))

    side_arrays = list(table.columns) if table.array is not None else []
    side_columns = dict.fromkeys(side_arrays, _NOT_FEATURES) | dict.fromkeys(
        table.index, "the index"
    )
    if _is_meant_as_a_table(table, entry, needed):
        arrays.spread_into_columns(table)
    kinds = {
        _column_name(n, table): kind for n, kind in entry.kinds.items() if n not in label_kinds
    }
    read_by_tasks = set(table.find(needed).values())
    kept = read_by_tasks | set(kinds)
    unused = {name: why for name, why in side_columns.items() if name not in kept}
    unused |= dict.fromkeys(table.find(entry.drop).values(), "as asked")
    splitting = _take_splitting_columns(part, entry, kinds)
    unused |= {name: why for name, why in splitting.items() if name not in kept}
    columns, values = _fit_columns(part, kinds, kept, unused, entry.split_by is None)

    pixels: Pixels | None
    if table.files is not None:
        shape = images.common_shape(table.files, entry.image_size)
        pixels, inputs = images.read_images(table.files, shape, None, table.origin)
    elif table.array is not None:
        pixels, inputs = arrays.read_array(table)
    else:
        _leave_out_giveaways(part, columns, values, kept, read_by_tasks)
        part.features = values
        return Schema(entry.reading, table.habits, columns), part
    part.features = inputs
    return Schema(
        entry.reading, table.habits, {}, inputs.shape[1:], inputs.dtype.name, pixels
    ), part


def _given(source: Any) -> tuple[Any, Any]:
    """The features, and the labels if they come beside them."""
    if isinstance(source, tuple):
        return plain(source[0]), plain(source[1])
    return plain(source), None


def _is_meant_as_a_table(table: Table, entry: OwnData, needed: Collection[str]) -> bool:
    """An array is one if it holds text, or if a task or a key treats its columns one by one."""
    if table.array is None or not (own := arrays.column_names(table)):
        return False
    inputs = [*needed, *(name for name, kind in entry.kinds.items() if kind != "identifier")]
    others = [*entry.kinds, *entry.drop, *(entry.split_by or ()), entry.time or ""]
    by_name = match_names([*inputs, *others], own, table.origin) or table.find(inputs)
    return bool(by_name) or table.array.dtype.kind in "OUS"


def _column_name(name: str, table: Table) -> str:
    if found := table.find([name]):
        return found[name]
    error = absent(name, table.columns, table.origin)
    if len(table.columns) == 1 and table.habits.separator:
        raise DataError(f"{error} If the line should have been split, state `separator`.")
    if table.reading.header is None and any(name[:1].isdigit() for name in table.columns):
        raise DataError(f"{error} If these are not the column names, state `header`.")
    raise error


def _label_cells(
    table: Table, given: Any, beside: Any, name: str | None, required: bool
) -> Cells | None:
    """Take the label out of the table, so that under no spelling can it become an input.

    Empty rows are left out first.
    """
    if beside is not None:
        name = _attach(table, given, beside, name)
    elif table.files is not None:
        if not any(subfolders := images.class_names(given, table.files)) and required:
            raise DataError(f"Put the images of {table.origin} in a subfolder for each class.")
        table.columns[name := SUBFOLDER] = pa.chunked_array([subfolders], pa.string())
    elif isinstance(given, np.ndarray) and required:
        raise DataError(f"{table.origin} has no labels. Give a pair, (features, labels).")
    elif table.format == "archive":
        name = _label_array(table, name, required)
    elif name is None:
        raise DataError("A table needs `label`: the name of the column to predict.")
    if table.array is None and table.files is None and (empty := empty_rows(table)).any():
        table.notes.append(f"left out {counted(int(empty.sum()), 'empty row')}")
        table.keep(~empty)
    if name is None or not (required or table.find([name])):
        found = None
    elif (found := _column_name(name, table)) in table.repeated:
        raise DataError(f"{table.origin} has several columns {quoted(found)}, the label. Keep one.")
    if not len(table):
        raise DataError(f"{table.origin} has no rows of data.")
    return None if found is None else table.take(found)


def _attach(table: Table, given: Any, labels: Any, name: str | None) -> str:
    """Make a column of labels that came beside the features. It replaces one of its name."""
    if isinstance(given, Path):
        raise DataError("With a file, `label` must be a name in it, not an array.")
    if isinstance(labels, pd.Series) and isinstance(given, pd.DataFrame | pd.Series):
        reordered = not labels.index.equals(given.index)
        if reordered and labels.index.sort_values().equals(given.index.sort_values()):
            raise DataError(
                f"{table.origin} and its labels have the same index in different orders."
            )
    own_name = getattr(labels, "name", None)
    name = name or (own_name if isinstance(own_name, str) else LABEL)
    _check_one_each(labels.shape, table)
    values = labels.array if isinstance(labels, pd.Series) else np.asarray(labels).reshape(-1)
    table.columns = {k: v for k, v in table.columns.items() if name_key(k) != name_key(name)}
    table.columns[name] = column_of(values, table.reading)
    return name


def _label_array(table: Table, name: str | None, required: bool) -> str | None:
    wanted = arrays.LABEL_NAMES if name is None else [name]
    stored = [*table.columns, *table.misfits]
    found = next(iter(match_names(wanted, stored, table.origin).values()), None)
    if found in table.misfits:
        _check_one_each(table.misfits[found], table)
    if found is None and required:
        raise absent(wanted[0], stored, table.origin, "array")
    return found


def _check_one_each(shape: tuple[int, ...], table: Table) -> None:
    if shape not in ((len(table),), (len(table), 1)):
        raise DataError(
            f"{table.origin} has {counted(len(table), 'row')}, and labels of the shape "
            f"{list(shape)}. It needs one label for each row."
        )


def _take_splitting_columns(
    part: Part, entry: OwnData, kinds: Mapping[str, Kind]
) -> dict[str, str]:
    """Note the columns of `split_by` and `time`. Returns why each is no input."""
    table = part.table
    names = [_column_name(name, table) for name in entry.split_by or ()]
    part.identifiers = {name: table.cells(name) for name in names}
    reasons = dict.fromkeys(names, "`split_by` names it")
    if entry.time is not None:
        cells = table.cells(_column_name(entry.time, table))
        measured = None if kinds.get(cells.name) == "date" else measured_column(cells)
        column, values = measured or read_dates(cells)
        if column.kind == "numeric" and look_like_dates(values):
            raise cells.error(
                ~np.isnan(values),
                "looks like a date with the year last, which as a number is out of order. Write "
                "it as 2024-01-31 or 2024-01.",
            )
        part.time = Times(cells.name, column, _without_gaps(cells, values))
        reasons[cells.name] = "`time` names it"
    return reasons


def _without_gaps(cells: Cells, times: Any) -> Floats:
    if np.isnan(times).any():
        raise cells.error(np.isnan(times), "is missing, and `time` needs a value in every row.")
    return np.asarray(times)


def _fit_columns(
    part: Part,
    kinds: Mapping[str, Kind],
    kept: Collection[str],
    unused: Mapping[str, str],
    finds_identifiers: bool,
) -> tuple[dict[str, Column], dict[str, Values]]:
    """The inputs among the table's columns. The others go to `left_out` and `identifiers`."""
    columns: dict[str, Column] = {}
    values: dict[str, Values] = {}
    doubtful: list[tuple[Cells, LeftOut]] = []

    def leave_out(cells: Cells, why: LeftOut) -> None:
        part.left_out[cells.name] = replace(why, reason=unused.get(cells.name, why.reason))
        if why.evidence == "stated" or (why.evidence and finds_identifiers):
            part.identifiers[cells.name] = cells

    for name in list(part.table.columns):
        cells, kind = part.table.take(name), kinds.get(name)
        fitted: tuple[Column, Values] | LeftOut | None
        if name not in unused:
            fitted = fit_column(cells, kind, name in kept)
        elif name in part.identifiers or (part.time and part.time.name == name):
            fitted = LeftOut("")
        else:  # dropping an identifier does not make its rows independent
            fitted = _as_left_out(cells, kind)
        if isinstance(fitted, LeftOut):
            leave_out(cells, fitted)
            continue
        if fitted is None:
            leave_out(cells, LeftOut(""))
        else:
            columns[name], values[name] = fitted
        if name not in kept and (doubt := doubtful_identifier(cells)):
            doubtful.append((cells, doubt))

    array = part.table.array
    for cells, doubt in doubtful:
        others = [each for name, each in values.items() if name != cells.name]
        if rows_are_alike(cells, others if array is None else arrays.some_columns(array)):
            leave_out(cells, doubt)
            columns.pop(cells.name, None)
            values.pop(cells.name, None)
    return columns, values


def _as_left_out(cells: Cells, kind: Kind | None = None) -> LeftOut | None:
    """Why the column would be left out, if it would. It may hold anything."""
    notes = len(cells.table.notes)
    try:
        fitted = fit_column(cells, kind, needed=False)
    except DataError:
        return None
    finally:
        del cells.table.notes[notes:]
    return fitted if isinstance(fitted, LeftOut) else None


def _leave_out_giveaways(
    part: Part,
    columns: dict[str, Column],
    values: dict[str, Values],
    kept: Collection[str],
    read_by_tasks: Collection[str],
) -> None:
    """A second label would give the answer away, and a second sensitive column the group."""
    labels = part.labels
    free = {name: each for name, each in values.items() if name not in kept}
    originals = {part.label_name: labels.values} | {
        n: v for n, v in values.items() if n in read_by_tasks
    }
    reasons = {}
    if labels.classes:
        named = pd.Categorical.from_codes(labels.values, pd.Index(labels.classes))
        siblings = one_hot_siblings(free, part.label_name, named)
        reasons = dict.fromkeys(siblings, f"a one-hot sibling of {quoted(part.label_name)}")
    for name, each in free.items():
        copied = (key for key, other in originals.items() if is_a_copy(each, other))
        if (original := next(copied, None)) is not None:
            reasons[name] = f"a copy of {quoted(original)}"
    for name, reason in reasons.items():
        part.left_out[name] = LeftOut(f"{reason} (`kinds` can keep it)")
        del columns[name], values[name]
    if not columns:
        why = listed(f"{quoted(name)} ({each.reason})" for name, each in part.left_out.items())
        raise DataError(f"{part.table.origin} has no column to predict from. {why}".strip())


def read_further(schema: Schema, source: Part, entry: OwnData, role: str) -> Part:
    """The `test` or the `target` of the entry."""
    given, beside = _given(getattr(entry, role))
    table = schema.open(given, f"the {role}")
    is_archive = table.format == "archive"
    name = source.label_name
    if is_archive:
        name = (
            _label_array(table, entry.label if isinstance(entry.label, str) else None, False)
            or name
        )
    cells = _label_cells(table, given, beside, name, required=role == "test")
    if cells is None or (role == "target" and _is_a_mere_folder(cells, source.labels)):
        labels = absent_labels(source.labels.column, len(table))
    else:
        labels = read_labels(cells, source.labels.column)
        labels = with_labels_only(labels, cells) if role == "test" else labels
    part = Part(table, source.label_name, labels)

    for name in [*(entry.split_by or ()), *([entry.time] if entry.time else [])]:
        if not table.find([name]):
            cause = f"{quoted(name)}, by which the rows are split, so its rows cannot be checked"
            if role == "test":
                raise DataError(f"{table.origin} has no column {cause} against the training rows.")
            table.notes.append(f"there is no column {cause}")
    part.identifiers = {
        name: table.cells(found) for name, found in table.find(source.identifiers).items()
    }
    if source.time and (found := table.find([source.time.name]).get(source.time.name)):
        cells, column = table.cells(found), source.time.column
        part.time = Times(found, column, _without_gaps(cells, read_column(cells, column)))
    for name in table.find(entry.drop).values():
        part.left_out[name] = LeftOut("as asked")
        del table.columns[name]
    if schema.columns and not is_archive:
        _check_same_columns(part, schema, source)
    part.features = schema.features(table)
    if isinstance(part.features, dict):
        table.notes += [
            f"{quoted(name)} has no value here, so the model cannot use it"
            for name, values in part.features.items()
            if pd.isna(values).all()
        ]
    return part


def _is_a_mere_folder(cells: Cells, labels: Labels) -> bool:
    """One subfolder that is no class, such as `unlabelled`, is only a place to keep the images."""
    if cells.table.files is None or len(names := cells.distinct.text.to_pylist()) > 1:
        return False
    return value_key(names[0]) not in map(value_key, labels.classes)


def _check_same_columns(part: Part, schema: Schema, source: Part) -> None:
    """A column of its own is an error, unless the source would have left it out too."""
    table = part.table
    found = table.find([*schema.columns, *source.left_out])
    lacking, extra = [name for name in schema.columns if name not in found], []
    for name in [name for name in table.columns if name not in {*found.values(), *table.index}]:
        if left_out := _as_left_out(table.take(name)):
            part.left_out[name] = left_out
        else:
            extra.append(name)
    if lacking or extra:
        sides = (source.table.origin, lacking), (table.origin, extra)
        only = [f"only {side} has {listed(map(quoted, names))}" for side, names in sides if names]
        raise DataError(
            f"The columns of {source.table.origin} and {table.origin} differ: {'; '.join(only)}. "
            "Rename them, or add them to `drop`."
        )
