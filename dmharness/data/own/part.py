"""One file of a dataset, read: the source, its test rows or the target."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from dmharness.data.own.kinds import Column
from dmharness.data.own.labels import Labels
from dmharness.data.own.names import counted, quoted
from dmharness.data.own.table import Cells, Habits, Table
from dmharness.errors import DataError

MOST_DESCRIBED = 100
NAME_WIDTH = 30


@dataclass
class Part:
    origin: str
    features: dict[str, Column] | NDArray[np.float32]
    labels: Labels
    label_name: str
    notes: list[str]
    left_out: dict[str, str] = field(default_factory=dict)
    """Columns, with the reason."""
    habits: Habits = field(default_factory=Habits)

    def describe(self, with_columns: bool) -> list[str]:
        if isinstance(self.features, dict):
            size = f"and {counted(len(self.features), 'column')}"
        else:
            size = f"of the shape {list(self.features.shape[1:])}"
        lines = [f"label {quoted(self.label_name)}: {self.labels.describe()}"]
        lines += [self.labels.choice] if self.labels.choice else []
        if with_columns and isinstance(self.features, dict):
            lines += _column_lines({n: column.describe() for n, column in self.features.items()})
        lines += _column_lines({name: f"left out, {why}" for name, why in self.left_out.items()})
        heading = f"{self.origin}: {counted(len(self.labels.values), 'row')} {size}"
        return [heading, *(f"  {line}" for line in [*lines, *self.notes])]


def _column_lines(columns: Mapping[str, str]) -> list[str]:
    shown = dict(list(columns.items())[:MOST_DESCRIBED])
    width = min(max(map(len, shown), default=0), NAME_WIDTH) + 2
    lines = [f"{quoted(name):<{width}}  {what}" for name, what in shown.items()]
    rest = pd.Series([what.split(",")[0] for what in columns.values()][MOST_DESCRIBED:])
    return lines + [f"and {count:,} more: {what}" for what, count in rest.value_counts().items()]


def check_has_rows(table: Table) -> None:
    if not len(table):
        raise DataError(f"{table.origin} has no rows of data.")


def with_labels_only(labels: Labels, cells: Cells) -> Labels:
    """Takes the other rows out of the table too, before their cells can count as strays."""
    table, known = cells.table, labels.known
    if not known.any():
        raise DataError(f"{table.origin}: no row has a label in {quoted(cells.name)}.")
    if not known.all():
        table.notes.append(
            f"left out {counted(int((~known).sum()), 'row')} without a label, "
            f"first at {table.place(int(known.argmin()))}"
        )
    table.keep(known)
    values: NDArray[Any] = labels.values[known]
    return Labels(labels.classes, values, labels.choice)
