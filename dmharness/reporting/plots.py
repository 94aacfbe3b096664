"""Figures that suit any task, and the parts from which a task builds its own."""

import math
from collections.abc import Sequence

import numpy as np
import pandas as pd

from dmharness.records import Column
from dmharness.reporting.document import Figure, Panel, Series
from dmharness.reporting.results import Row, TableResults
from dmharness.reporting.statistics import spearman
from dmharness.reporting.wording import with_interval

DIVERGENCES = {"sinkhorn": "Sinkhorn divergence", "mmd": "MMD²"}


def style(table: TableResults, method: str) -> int:
    """A method has one colour and marker in every figure of a leaderboard."""
    cells = [cell for record in table.manifest.tables for cell in record.cells]
    methods = list(dict.fromkeys(cell.method for cell in cells if cell.role == "method"))
    if method in methods:
        return 1 + methods.index(method)
    references = list(table.record.references)
    return -1 - references.index(method) if method in references else 0


def mean_point(table: TableResults, row: Row, x: str, y: str) -> Series:
    """A row's mean over seeds, with its 95% intervals."""
    across, up = row.mean(x), row.mean(y)
    look = style(table, row.method)
    return Series(
        row.label, [across.value], [up.value], "mean", look, [across.margin()], [up.margin()]
    )


def trial_points(table: TableResults, trials: pd.DataFrame, x: str, y: str) -> list[Series]:
    return [
        Series(str(method), own[x].tolist(), own[y].tolist(), style=style(table, str(method)))
        for method, own in trials.groupby("method", sort=False)
    ]


def means_figure(table: TableResults, columns: Sequence[Column]) -> Figure | None:
    """Each trained row's mean and interval, a panel for each column."""
    rows = [row for row in table.rows if row.role != "reference" and len(row.runs)]
    columns = [column for column in columns if not table.lacks(column)]
    if not rows or not columns:
        return None
    methods = [row.method for row in sorted(rows, key=lambda row: not row.competes)]
    rows.sort(key=lambda row: (methods.index(row.method), not row.competes))
    panels = []
    for column in columns:
        series = []
        for position, row in enumerate(rows):
            mean, look = row.mean(column.name), style(table, row.method)
            series.append(Series("", [mean.value], [position], "mean", look, [mean.margin()]))
        names = [row.label for row in rows]
        panels.append(
            Panel(f"{column.title} ({column.better} is better)", "", series, y_names=names)
        )
    caption = "Test results of each trained row. Bars are 95% intervals over seeds, if any."
    return Figure(f"{table.record.name}-means", caption, [panels])


def divergence_figure(table: TableResults, columns: Sequence[Column]) -> Figure | None:
    """Task metrics against the intrinsic measures, over the tuning trials."""
    columns = [column for column in columns if not table.trials_with(column.name).empty]
    panels = [
        [_divergence_panel(table, measure, column) for measure in DIVERGENCES] for column in columns
    ]
    if not any(panel.series for row in panels for panel in row):
        return None
    caption = (
        "Task metrics against the divergence that is left between the groups. A point is one "
        "tuning trial, on the test split. Spearman's correlation covers the matching methods "
        "only; its 95% interval resamples whole searches, then their trials."
    )
    return Figure(f"{table.record.name}-divergences", caption, panels)


def _divergence_panel(table: TableResults, measure: str, column: Column) -> Panel:
    trials = table.trials_with(measure, column.name)
    shown = pd.concat([table.trials_with(measure, column.name, role="baseline"), trials])
    return Panel(
        DIVERGENCES[measure],
        column.title,
        trial_points(table, shown, measure, column.name),
        f"Spearman {with_interval(spearman(trials, measure, column.name), 2)}",
        _log_beyond(shown[measure].abs().tolist()),
    )


def _log_beyond(sizes: Sequence[float]) -> float | None:
    """Where to leave the linear scale, if it would crowd a quarter of the points at zero."""
    small = float(np.quantile(sizes, 0.25)) if sizes else 0.0
    if small == 0 or max(sizes) < 30 * small:
        return None
    return float(10.0 ** math.floor(math.log10(max(small, max(sizes) / 1e4))))
