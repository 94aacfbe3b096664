"""Tables that are parts of one, such as the pairs of a dataset's domains, and their mean."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from dmharness.records import Column
from dmharness.reporting.contract import TaskReport
from dmharness.reporting.results import Row, TableResults
from dmharness.reporting.standings import Standings
from dmharness.reporting.statistics import Floats


@dataclass(frozen=True, eq=False)
class MeanRow(Row):
    """One row's mean over the parts, seed by seed and block by block.

    Parts that are tested on the same rows have the same blocks, so the jackknife of the mean does
    not count those rows twice.
    """

    parts: Sequence[Row] = ()

    def values(self, column: str) -> "pd.Series[float]":
        return pd.Series(self.replicates(column)[:, 0], self.runs.index)

    def replicates(self, column: str) -> Floats:
        each = [part.replicates(column) for part in self.parts]
        width = min(own.shape[1] for own in each)
        return np.asarray(np.mean([own[:, :width] for own in each], axis=0))

    def search_variance(self, column: Column) -> tuple[float, float]:
        """Each part has a search of its own."""
        searches = [part.search_variance(column) for part in self.parts]
        total = sum(variance for variance, _ in searches)
        spread = sum(variance**2 / degrees for variance, degrees in searches)
        return total / len(searches) ** 2, total**2 / spread if spread else math.inf


class _MeanReport(TaskReport):
    def least_error(self, row: Row, column: Column) -> float:
        """The parts' floors, averaged, would be far too wide for their mean."""
        return math.nan


@dataclass(frozen=True, eq=False)
class Pooled:
    parts: Sequence[Standings]
    mean: Standings
    """It has places. Answers and saved models are those of the parts."""


def pooled(board: Sequence[Standings]) -> list[Pooled]:
    wholes: dict[str, list[Standings]] = {}
    for standings in board:
        if part := standings.table.record.part:
            wholes.setdefault(part.of, []).append(standings)
    return [Pooled(parts, _mean(name, parts)) for name, parts in wholes.items()]


def _mean(name: str, parts: Sequence[Standings]) -> Standings:
    first = parts[0].table
    by_label = [{row.label: row for row in part.table.rows} for part in parts]
    shared = [label for label in by_label[0] if all(label in own for own in by_label)]
    rows = [_mean_row([own[label] for own in by_label]) for label in shared]
    record = first.record.model_copy(update={"name": name, "site": "", "part": None})
    return Standings(_MeanReport(TableResults(first.manifest, record, rows, first.trials[:0])))


def _mean_row(parts: Sequence[Row]) -> Row:
    """A mean over the parts that finished would not compare with the other rows' means."""
    first = parts[0]
    if unfinished := next((part for part in parts if part.status != "ok"), None):
        return Row(first.method, first.role, unfinished.status, unfinished.reason, first.runs[:0])
    return MeanRow(first.method, first.role, "ok", "", first.runs, parts=parts)
