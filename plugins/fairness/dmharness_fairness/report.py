"""Fairness on the leaderboard: accuracy counts only once the DP ratio is met."""

import math
from collections.abc import Mapping
from typing import ClassVar

import pandas as pd

from dmharness import hookimpl
from dmharness.reporting import plots
from dmharness.reporting.contract import TaskReport, Tier
from dmharness.reporting.document import Figure, Panel, Series
from dmharness.reporting.results import Row
from dmharness.reporting.wording import number

from .selection import meets, score


class FairnessReport(TaskReport):
    task = "fairness"
    undefined: ClassVar[Mapping[str, str]] = {
        "dp_ratio": "no group gets a positive prediction, or a group is absent"
    }

    @property
    def required(self) -> float:
        return float(self.table.record.options["min_dp_ratio"])

    def tier(self, row: Row) -> Tier:
        accuracy, ratio = self.table.column("accuracy"), self.table.column("dp_ratio")
        if row.values("dp_ratio").isna().any():
            return Tier(2, accuracy, "DP ratio undefined in at least one seed")
        if row.mean("dp_ratio").value < self.required:
            return Tier(1, ratio, f"mean test DP ratio under the required {self.required:g}")
        return Tier(0, accuracy)

    def ranking_rule(self) -> str:
        return f"by test accuracy where the mean DP ratio reaches {self.required:g}, then by ratio"

    def validation_score(self, row: Row) -> float:
        # The score jumps at the required ratio, so it is taken of the means and not averaged.
        return score(
            row.mean("validation_accuracy").value,
            float(_validation_ratio(row).mean()),
            row.mean("validation_constant_accuracy").value,
            self.required,
        )

    def validation_gain(self, row: Row, baseline: Row) -> "pd.Series[float]":
        if meets(self.validation_score(baseline)):
            return row.values("validation_accuracy") - baseline.values("validation_accuracy")
        return _validation_ratio(row) - _validation_ratio(baseline)

    def caveat(self, row: Row) -> str:
        if not meets(self.validation_score(row)):
            return (
                f"On validation {row.label} does not meet the requirement: a DP ratio of "
                f"{self.required:g}, and more accuracy than a constant."
            )
        if self.tier(row).shortfall:
            return (
                f"It meets the required DP ratio of {self.required:g} on validation "
                f"({number(row.mean('validation_dp_ratio').value)}) but not on the test split."
            )
        return ""

    def figures(self) -> list[Figure | None]:
        series = []
        for row in self.table.rows:
            series += self._trials(row) if row.competes else []
            if row.mean("dp_ratio").count:
                series.append(plots.mean_point(self.table, row, "dp_ratio", "accuracy"))
        if not series:
            return []
        # The legend shows the first series of each label, which should be the large marker.
        series.sort(key=lambda each: each.kind != "mean")
        heights = [y for each in series for y in each.y if not math.isnan(y)]
        span = [min(heights, default=0), max(heights, default=1)]
        series.append(Series("required ratio", [self.required] * 2, span, "guide"))
        caption = (
            "Accuracy against DP ratio on the test split. Large markers are means over seeds with "
            "95% intervals. Small ones are tuning trials, and a line joins those on a method's "
            "Pareto front, which is chosen on validation and so may zigzag here."
        )
        panel = Panel("DP ratio (higher is fairer)", "Accuracy", series)
        return [Figure(f"{self.table.record.name}-pareto", caption, [[panel]])]

    def _trials(self, row: Row) -> list[Series]:
        needed = ("dp_ratio", "accuracy", "validation_dp_ratio", "validation_accuracy")
        trials = self.table.trials_with(*needed, role=row.role)
        trials = trials[trials["method"] == row.method]
        if trials.empty:
            return []
        front = pareto_front(trials).sort_values("dp_ratio", kind="stable")
        rest, style = trials.drop(front.index), plots.style(self.table, row.method)
        return [
            Series("", rest["dp_ratio"].tolist(), rest["accuracy"].tolist(), "faint", style),
            Series(
                row.label, front["dp_ratio"].tolist(), front["accuracy"].tolist(), "line", style
            ),
        ]


def pareto_front(trials: pd.DataFrame) -> pd.DataFrame:
    """The trials that no other matches on validation in both accuracy and ratio."""
    fairest_first = trials.sort_values(
        ["validation_dp_ratio", "validation_accuracy"], ascending=False
    )
    accuracy = fairest_first["validation_accuracy"]
    return fairest_first[accuracy > accuracy.cummax().shift(fill_value=-math.inf)]


def _validation_ratio(row: Row) -> "pd.Series[float]":
    """A seed without a ratio counts as 0, so that collapsing to one class earns nothing."""
    return row.values("validation_dp_ratio").fillna(0)


@hookimpl
def dmharness_task_reports() -> list[type[TaskReport]]:
    return [FairnessReport]
