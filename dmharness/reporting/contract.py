"""The contract of a task's report, and the figures that suit any task."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import pandas as pd

from dmharness.records import Column
from dmharness.reporting.document import Figure, Panel, Series, inline
from dmharness.reporting.results import Row, TableResults
from dmharness.reporting.statistics import number, spearman, with_interval

DIVERGENCES = {"sinkhorn": "Sinkhorn divergence", "mmd": "MMD²"}
WORTHWHILE_SHARE = 0.01
BOUNDS: dict[str, tuple[float | None, float | None]] = {
    r"(.+_)?(accuracy|auc|ece)|dp_ratio|(dp|odds|opportunity)_gap|marginal_error": (0, 1),
    r"(.+_)?quantile_error|rmse|brier": (0, None),
    r"sinkhorn(_null|_paper)?|mmd_paper": (0, None),
    r"js_distance": (0, 1),
}


@dataclass(frozen=True)
class Tier:
    """Rows of a lower level rank ahead of all others. Within a level, `column` decides."""

    level: int
    column: Column
    shortfall: str = ""
    """A footnote that says why rows of this level rank behind."""


class TaskReport:
    """How the tables of one task are ranked, summed up and drawn. The defaults serve any task."""

    task: ClassVar[str]
    undefined: ClassVar[Mapping[str, str]] = {}
    """What NaN means, for each column in which it has a meaning."""

    def __init__(self, table: TableResults) -> None:
        self.table = table

    def headline(self) -> list[Column]:
        """Return the columns that the answer and the overview quote."""
        return self.table.record.columns[:2]

    def columns(self) -> list[Column]:
        """Return the columns of the table of results."""
        return self.table.record.columns

    def saved_columns(self) -> list[Column]:
        """Return the columns by which the answer describes the saved model."""
        return self.headline()

    def bounds(self, column: Column) -> tuple[float, float]:
        """Return the least and the greatest value that a metric can take."""
        name = column.name.removesuffix("_scaled")
        known = (each for pattern, each in BOUNDS.items() if re.fullmatch(pattern, name))
        low, high = column.bounds or next(known, (None, None))
        return -math.inf if low is None else low, math.inf if high is None else high

    def limits(self, row: Row, column: Column) -> tuple[float, float] | None:
        """Return a metric's 95% interval from the test rows, if a jackknife would not give it."""
        return None

    def tier(self, row: Row) -> Tier:
        return Tier(0, self.table.record.columns[0])

    def ranking_rule(self) -> str:
        return f"by test {inline(self.table.record.columns[0].title)}"

    def validation_score(self, row: Row) -> float:
        """Score a row for the recommendation, where higher is better. Never read a test column."""
        return row.mean("selection_score").value

    def validation_gain(self, row: Row, baseline: Row) -> "pd.Series[float]":
        """Return, by seed, the validation gain that must be significant for a recommendation.

        It is also asked of rows that lack one block of rows, so read them through `Row.values`.
        """
        return row.values("selection_score") - baseline.values("selection_score")

    def shortfall(self, row: Row) -> str:
        """Say by how much the row misses the task's requirement on validation, if it does.

        The phrase completes "the nearest miss is mmd, with ...". Never read a test column.
        The default reads `Task.room`.
        """
        judged = row.saved or row
        room = judged.mean("room").value
        if not judged.mean("room_error").count or room >= 0:
            return ""
        if math.isnan(room):
            return "a model that is of no use"
        return f"a shortfall of {number(-room)} on validation"

    def doubt(self, row: Row) -> str:
        """Say why it is open whether a row without a shortfall meets the requirement, if it is."""
        return ""

    def meets(self, row: Row) -> bool | None:
        return False if self.shortfall(row) else None if self.doubt(row) else True

    def assurance(self, row: Row) -> str:
        """Return sentences on how the row's saved model stands to the requirement."""
        return ""

    def refuted(self, row: Row) -> str:
        """Return a sentence if the test split shows that a requirement is not met after all."""
        return ""

    def rows_to_settle(self, row: Row) -> float:
        """Return by what factor the rows would have to grow to remove a `doubt`."""
        return math.nan

    def worthwhile_gain(self, baseline: Row) -> float:
        """Return the least `validation_gain` that is worth having."""
        return WORTHWHILE_SHARE * abs(self.validation_score(baseline))

    def gain_title(self, baseline: Row) -> str:
        """Name what `validation_gain` is measured in."""
        return "the selection score"

    def caveat(self, row: Row) -> str:
        """Return a sentence that must accompany a recommendation of this row, if there is one."""
        return ""

    def sampling_error(self, row: Row, column: Column) -> float:
        """Return a metric's standard error from the test rows where no jackknife is stored."""
        if column.name.removesuffix("_scaled") == "accuracy":
            return proportion_error(row, column.name, sum(self.table.record.test_rows.values()))
        return row.mean(f"{column.name}_error").value

    def least_error(self, row: Row, column: Column) -> float:
        """Return the least sampling error to show, or NaN.

        A jackknife sees no error in a class of a few rows that all happen to be right.
        """
        return row.mean(f"{column.name.removesuffix('_scaled')}_least_error").value

    def figures(self) -> list[Figure | None]:
        """Return the figures to show under the table. An entry of None is left out."""
        return [means_figure(self.table, self.headline())]

    def divergence_figure(self) -> Figure | None:
        return divergence_figure(self.table, self.headline())


def proportion_error(row: Row, column: str, test_rows: int) -> float:
    share = row.mean(column).value
    if test_rows <= 0 or not 0 <= share <= 1:
        return math.nan
    # A perfect score on few rows is still uncertain, so assume two misses (Agresti and Coull).
    rarer = max(min(share, 1 - share), 2 / (test_rows + 4))
    return math.sqrt(rarer * (1 - rarer) / test_rows)


def style(table: TableResults, method: str) -> int:
    """Return the `Series.style` that a row has in every figure of its leaderboard."""
    cells = [cell for record in table.manifest.tables for cell in record.cells]
    # Rivals come last, so that adding one does not change the colour of a method.
    names = [cell.method for role in ("method", "rival") for cell in cells if cell.role == role]
    if method in names:
        return 1 + list(dict.fromkeys(names)).index(method)
    references = list(table.record.references)
    return -1 - references.index(method) if method in references else 0


def trial_points(table: TableResults, trials: pd.DataFrame, x: str, y: str) -> list[Series]:
    """Plot each trial as a point, in one series for each method."""
    methods, across, up = (trials[column].to_numpy() for column in ("method", x, y))
    own = {method: methods == method for method in methods}
    return [
        Series(method, across[rows].tolist(), up[rows].tolist(), style=style(table, method))
        for method, rows in own.items()
    ]


def means_figure(table: TableResults, columns: Sequence[Column]) -> Figure | None:
    """Plot each trained row's mean and interval, in one panel for each column."""
    rows = [row for row in table.rows if row.role != "reference" and len(row.runs)]
    columns = [column for column in columns if not table.lacks(column)]
    if not rows or not columns:
        return None
    # Each oracle goes under the row of its method.
    methods = [row.method for row in sorted(rows, key=lambda row: not row.competes)]
    rows.sort(key=lambda row: (methods.index(row.method), not row.competes))
    panels, names = [], [row.label for row in rows]
    for column in columns:
        series = []
        for position, row in enumerate(rows):
            mean, look = row.mean(column.name), style(table, row.method)
            series.append(Series("", [mean.value], [position], "mean", look, [mean.margin()]))
        title = f"{column.title} ({column.better} is better)"
        panels.append(Panel(title, "", series, y_names=names))
    caption = "Test results of each trained row. Bars are 95% intervals over seeds, if any."
    return Figure(f"{table.record.name}-means", caption, [panels])


def divergence_figure(table: TableResults, columns: Sequence[Column]) -> Figure | None:
    """Plot task metrics against divergences, over the trials of the baseline and the methods."""
    columns = [column for column in columns if not table.trials_with(column.name).empty]
    panels = [
        [_divergence_panel(table, measure, column) for measure in DIVERGENCES] for column in columns
    ]
    if not any(panel.series for row in panels for panel in row):
        return None
    caption = (
        "Task metrics against the divergence that remains between the groups. Each point is one "
        "tuning trial, measured on the test split. Spearman's correlation covers the matching "
        "methods only, and its 95% bootstrap interval resamples whole searches, then their trials."
    )
    return Figure(f"{table.record.name}-divergences", caption, panels)


def _divergence_panel(table: TableResults, x: str, column: Column) -> Panel:
    trials = table.trials_with(x, column.name)
    shown = pd.concat([table.trials_with(x, column.name, role="baseline"), trials])
    title = f"Spearman {with_interval(spearman(trials, x, column.name), 2)}"
    points = trial_points(table, shown, x, column.name)
    return Panel(DIVERGENCES[x], column.title, points, title, _log_beyond(shown[x].abs().tolist()))


def _log_beyond(sizes: Sequence[float]) -> float | None:
    """Choose where a log scale starts, if a linear one would crowd a quarter of the points."""
    small = float(np.quantile(sizes, 0.25)) if sizes else 0.0
    if small == 0 or max(sizes) < 30 * small:
        return None
    return float(10.0 ** math.floor(math.log10(max(small, max(sizes) / 1e4))))
