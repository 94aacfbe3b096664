"""Test results with 95% intervals that cover the finite test set as well as the seeds."""

import math
from dataclasses import dataclass

from dmharness.records import Column
from dmharness.reporting.contract import TaskReport
from dmharness.reporting.results import Row
from dmharness.reporting.standings import advantage
from dmharness.reporting.statistics import Mean

NORMAL_QUANTILE = 1.95996


@dataclass(frozen=True)
class HeldOut:
    over_seeds: Mean
    sampling_error: float
    """NaN if the task does not know it."""

    @property
    def value(self) -> float:
        return self.over_seeds.value

    def margin(self) -> float:
        """Half the interval, from whichever of its two parts are known; NaN if neither is.

        Seeds share the test rows, so more of them do not shrink the sampling error.
        """
        parts = (self.over_seeds.margin(), NORMAL_QUANTILE * self.sampling_error)
        known = [part for part in parts if not math.isnan(part)]
        return math.hypot(*known) if known else math.nan

    @property
    def scope(self) -> str:
        parts = {"seeds": self.over_seeds.error, "test rows": self.sampling_error}
        return " and ".join(name for name, error in parts.items() if not math.isnan(error))


def score(report: TaskReport, row: Row, column: Column) -> HeldOut:
    return HeldOut(row.mean(column.name), sampling_error(report, row, column))


def gain(report: TaskReport, row: Row, baseline: Row, column: Column) -> HeldOut:
    """By how much the row is better than the baseline.

    Predictions are not stored, so the two sampling errors are taken as independent. Models tend to
    err on the same rows, which leaves this interval on the wide side.
    """
    errors = (sampling_error(report, each, column) for each in (row, baseline))
    return HeldOut(advantage(row, baseline, column), math.hypot(*errors))


def sampling_error(report: TaskReport, row: Row, column: Column) -> float:
    """The report's, which counts every row, widened where the rows of an entity are no news."""
    dataset = report.table.manifest.datasets.get(report.table.record.dataset)
    return report.sampling_error(row, column) * math.sqrt(dataset.design_effect if dataset else 1)
