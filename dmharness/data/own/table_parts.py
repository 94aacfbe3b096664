"""Tables as parts of a dataset. The source decides what each column is; the others follow it."""

from collections.abc import Collection, Iterable

import pandas as pd

from dmharness.data.own.entry import OwnData
from dmharness.data.own.kinds import Column, input_column, is_a_copy, read_as
from dmharness.data.own.labels import absent_labels, further_labels, source_labels
from dmharness.data.own.layout import empty_rows
from dmharness.data.own.names import absent, counted, listed, match_names, name_key, quoted
from dmharness.data.own.part import Part, check_has_rows, with_labels_only
from dmharness.data.own.table import Cells, Table
from dmharness.errors import DataError


def _label_cells(table: Table, label: str) -> Cells | None:
    name = table.find([label]).get(label)
    if name in table.repeated:
        raise DataError(f"{table.origin} has several columns {quoted(name)}, the label. Keep one.")
    return None if name is None else table.take(name)


def _drop(table: Table, names: Iterable[str]) -> dict[str, str]:
    found = dict.fromkeys(table.find(names).values(), "as asked")
    for name in found:
        del table.columns[name]
    return found


def _drop_empty_rows(table: Table) -> None:
    empty = empty_rows(table)
    if empty.any():
        table.notes.append(f"left out {counted(int(empty.sum()), 'empty row')}")
        table.keep(~empty)
    check_has_rows(table)


def source_part(table: Table, entry: OwnData, label: str, needed: Collection[str]) -> Part:
    """`needed` may name columns that a task reads, which stay whatever they look like."""
    stated = table.find(entry.kinds)
    for name in [label, *entry.kinds]:
        if not table.find([name]):
            raise _absent_column(name, table)
    kinds = {stated[name]: kind for name, kind in entry.kinds.items()}
    _drop_empty_rows(table)
    cells = _label_cells(table, label)
    assert cells is not None
    left_out = _drop(table, entry.drop)
    stated_classes = kinds.get(cells.name) == "categorical"
    labels = with_labels_only(source_labels(cells, entry, stated_classes), cells)

    keys = set(map(name_key, needed))
    columns = {}
    for name in list(table.columns):
        column = input_column(table.take(name), kinds.get(name), name_key(name) in keys)
        if isinstance(column, Column):
            columns[name] = column
        else:
            left_out[name] = column
    # A second label would give the answer away, and a second sensitive column the group.
    named = match_names(needed, columns, table.origin).values()
    originals = {cells.name: labels.values} | {name: columns[name].values for name in named}
    for name in [name for name in columns if name not in named and name not in kinds]:
        copied = (key for key, other in originals.items() if is_a_copy(columns[name].values, other))
        if (original := next(copied, None)) is not None:
            left_out[name] = f"a copy of {quoted(original)} (`kinds` can keep it)"
            del columns[name]
    if not columns:
        reasons = listed(f"{quoted(name)} ({why})" for name, why in left_out.items())
        raise DataError(f"{table.origin} has no column to predict from. {reasons}".strip())
    return Part(table.origin, columns, labels, cells.name, table.notes, left_out, table.habits)


def _absent_column(name: str, table: Table) -> DataError:
    error = absent(name, table.columns, table.origin)
    if len(table.columns) == 1 and table.habits.separator:
        return DataError(f"{error} If the line should have been split, state `separator`.")
    if table.reading.header is None and any(name[:1].isdigit() for name in table.columns):
        return DataError(f"{error} If these are not the column names, state `header`.")
    return error


def further_part(table: Table, source: Part, entry: OwnData, needs_labels: bool) -> Part:
    assert isinstance(source.features, dict)
    _drop_empty_rows(table)
    names = list(table.columns)
    # Taken out first, so that under no spelling can it become an input.
    cells = _label_cells(table, source.label_name)
    if cells is not None:
        labels = further_labels(cells, source.labels.classes)
        labels = with_labels_only(labels, cells) if needs_labels else labels
    elif needs_labels:
        raise absent(source.label_name, names, table.origin)
    else:
        labels = absent_labels(source.labels.classes, len(table))

    left_out = _drop(table, entry.drop)
    found = table.find([*source.features, *source.left_out])
    lacking = [name for name in source.features if name not in found]
    extra = []
    for name in [name for name in table.columns if name not in found.values()]:
        column = _extra_column(table.take(name))
        if isinstance(column, str):
            left_out[name] = column
        else:
            extra.append(name)
    if lacking or extra:
        sides = {source.origin: lacking}, {table.origin: extra}
        only = [f"only {o} has {listed(map(quoted, n))}" for s in sides for o, n in s.items() if n]
        raise DataError(
            f"The columns of {source.origin} and {table.origin} differ: {'; '.join(only)}. "
            "Rename them, or add them to `drop`."
        )
    columns = {
        name: read_as(table.take(found[name]), column.kind, column.known)
        for name, column in source.features.items()
    }
    table.notes += [
        f"{quoted(name)} has no value here, so the model cannot use it"
        for name, column in columns.items()
        if pd.isna(column.values).all()
    ]
    return Part(table.origin, columns, labels, source.label_name, table.notes, left_out)


def _extra_column(cells: Cells) -> Column | str | None:
    """Why the source would have left it out too, if it would."""
    try:
        return input_column(cells, None, needed=False)
    except DataError:
        return None
