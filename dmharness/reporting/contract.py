"""The contract of a task's report section. Its defaults serve any task that has none."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

import pandas as pd

from dmharness.records import Column
from dmharness.reporting import plots
from dmharness.reporting.document import Figure
from dmharness.reporting.results import Row, TableResults
from dmharness.reporting.wording import inline


@dataclass(frozen=True)
class Tier:
    """Rows of a lower level rank ahead of all others; within a level, `column` decides."""

    level: int
    column: Column
    shortfall: str = ""
    """Why rows of this level rank behind, for a footnote."""


class TaskReport:
    """How the tables of one task are ranked, summed up and drawn."""

    task: ClassVar[str]
    undefined: ClassVar[Mapping[str, str]] = {}
    """For a column in which NaN has a meaning, that meaning."""

    def __init__(self, table: TableResults) -> None:
        self.table = table

    def headline(self) -> list[Column]:
        """The columns that the answer and the overview quote."""
        return self.table.record.columns[:2]

    def tier(self, row: Row) -> Tier:
        return Tier(0, self.table.record.columns[0])

    def ranking_rule(self) -> str:
        return f"by test {inline(self.table.record.columns[0].title)}"

    def validation_score(self, row: Row) -> float:
        """Picks the method to recommend; higher is better. Never reads a test column."""
        return row.mean("selection_score").value

    def validation_gain(self, row: Row, baseline: Row) -> "pd.Series[float]":
        """By seed, the gain on validation that must be significant for a recommendation."""
        return row.values("selection_score") - baseline.values("selection_score")

    def shortfall(self, row: Row) -> str:
        """If the row misses the task's requirement on validation, a phrase that says by how much.

        It completes "the nearest miss is mmd, with ...", and never reads a test column.
        """
        return ""

    def caveat(self, row: Row) -> str:
        """A sentence that must accompany a recommendation of this row, if there is one."""
        return ""

    def sampling_error(self, row: Row, column: Column) -> float:
        """The standard error that the finite test set leaves in a metric; NaN if unknown."""
        if column.name == "accuracy":
            return proportion_error(row, column.name, sum(self.table.record.test_rows.values()))
        return row.mean(f"{column.name}_error").value

    def figures(self) -> list[Figure | None]:
        """Shown under the table. None stands for a figure with nothing to show."""
        return [plots.means_figure(self.table, self.headline())]

    def divergence_figure(self) -> Figure | None:
        return plots.divergence_figure(self.table, self.headline())


def proportion_error(row: Row, column: str, test_rows: int) -> float:
    share = row.mean(column).value
    if test_rows <= 0 or not 0 <= share <= 1:
        return math.nan
    # A perfect score on few rows is no certainty: count at least Agresti and Coull's two misses.
    rarer = max(min(share, 1 - share), 2 / (test_rows + 4))
    return math.sqrt(rarer * (1 - rarer) / test_rows)
