"""Calibration on the leaderboard: reliability diagrams before and after temperature scaling."""

import json
import math
from collections import defaultdict
from statistics import fmean
from typing import ClassVar

import pandas as pd

from dmharness import hookimpl
from dmharness.errors import UserError
from dmharness.records import RESULTS_FILE, Column
from dmharness.reporting import (
    Row,
    TableResults,
    TaskReport,
    Tier,
    divergence_figure,
    inline,
    means_figure,
    number,
    style,
)
from dmharness.reporting.document import Figure, Panel, Series

WORTHWHILE_NATS = 0.01
WORTHWHILE_ERROR = 0.005
BINS = 15
FEWEST_ROWS = 10
"""A bin needs this many rows for each seed. With fewer, noise would set the scale of the plot."""
NOT_HEADLINES = ("positive_ece", "calibration_error")
CONFIDENCE_CAPTION = (
    f"Reliability diagrams on the test split. Seeds are pooled in {BINS} bins of top-label "
    f"confidence, and bins with under {FEWEST_ROWS} rows for each seed are left out. The lower "
    "panels magnify the distance from the diagonal: below zero is overconfident."
)
QUANTILE_CAPTION = (
    "The share of test labels under each quantile of their forecast, with seeds pooled. Scaling "
    "multiplies every deviation by one factor. The lower panels magnify the distance from the "
    "diagonal: a line that falls from left to right is overconfident."
)


class CalibrationReport(TaskReport):
    task = "calibration"
    curves: ClassVar = {
        "reliability": "As trained",
        "reliability_scaled": "After temperature scaling",
    }

    def __new__(cls, table: TableResults) -> "CalibrationReport":
        """A table of given scores is ranked by a calibration error, and so has other rules."""
        recalibrates = cls is CalibrationReport and table.record.columns[0].name.endswith("ece")
        return super().__new__(RecalibrationReport if recalibrates else cls)

    @property
    def regression(self) -> bool:
        return any(column.name == "rmse" for column in self.table.record.columns)

    @property
    def errors(self) -> list[Column]:
        """The overall calibration error, followed by any conditional ones."""
        shown = self.table.record.columns
        return [
            column
            for column in shown
            if column.name.endswith(("ece", "error")) and column.name not in NOT_HEADLINES
        ]

    def headline(self) -> list[Column]:
        name, title = (
            (self.errors[-1].name, self.errors[-1].title) if self.errors else ("ece", "ECE")
        )
        scaled = Column(name=f"{name}_scaled", title=f"{title} after scaling", better="lower")
        return [self.table.column("nll"), scaled]

    def saved_columns(self) -> list[Column]:
        """A saved model includes its temperature."""
        shown = [c for c in self.table.record.columns if not c.name.endswith("_scaled")]
        errors = [*self.errors[:1], *self.errors[1:][-1:]]
        kept = [c for c in shown if c in (*shown[:2], *errors) or c.name == "positive_ece"]
        return [c.model_copy(update={"name": f"{c.name}_scaled"}) for c in kept]

    def bounds(self, column: Column) -> tuple[float, float]:
        is_positive = column.name.startswith("nll") and not self.regression
        return (0, math.inf) if is_positive else super().bounds(column)

    def validation_score(self, row: Row) -> float:
        return float(self._as_saved(row).mean())

    def validation_gain(self, row: Row, baseline: Row) -> "pd.Series[float]":
        return self._as_saved(row) - self._as_saved(baseline)

    def worthwhile_gain(self, baseline: Row) -> float:
        # A regression's NLL shifts with the label's unit, so no share of it means anything.
        return WORTHWHILE_NATS if self.regression else super().worthwhile_gain(baseline)

    def gain_title(self, baseline: Row) -> str:
        return "NLL"

    def _as_saved(self, row: Row) -> "pd.Series[float]":
        """Results of format 1 have the validation NLL only before scaling."""
        column = "validation_nll_scaled"
        if all(each.mean(column).count for each in self.table.contestants):
            return -row.values(column)
        return row.values("selection_score")

    def divergence_figure(self) -> Figure | None:
        best_guess = self.table.column("rmse" if self.regression else "accuracy")
        return divergence_figure(self.table, [best_guess, *self.errors[:1]])

    def figures(self) -> list[Figure | None]:
        conditional = self.errors[1:]
        means = [means_figure(self.table, conditional)] if conditional else []
        return [*self._reliability(), *means]

    def _reliability(self) -> list[Figure]:
        x, y = ("Quantile level", "Coverage") if self.regression else ("Confidence", "Accuracy")
        diagrams, gaps = [], []
        for column, title in self.curves.items():
            curves = [
                Series(row.label, *curve, "line", style(self.table, row.method))
                for row in self.table.rows
                if row.competes and (curve := pooled_curve(row, column))
            ]
            if not curves:
                return []
            ends = [min(curve.x[0] for curve in curves), 1.0]
            ideal = Series("perfectly calibrated", ends, ends, "guide")
            diagrams.append(Panel(x, y, [*curves, ideal], title))
            gaps.append(Panel(x, f"{y} - {x.lower()}", [*map(_gap, [*curves, ideal])]))
        caption = QUANTILE_CAPTION if self.regression else CONFIDENCE_CAPTION
        return [Figure(f"{self.table.record.name}-reliability", caption, [diagrams, gaps])]


class RecalibrationReport(CalibrationReport):
    """Ranks by the calibration error, among the rows whose NLL stays within its limit."""

    curves: ClassVar = {"reliability": "On the test split"}

    def headline(self) -> list[Column]:
        return self.table.record.columns[:2]

    def saved_columns(self) -> list[Column]:
        return self.table.record.columns[:3]

    def tier(self, row: Row) -> Tier:
        error = self.table.record.columns[0]
        if row.mean("nll").value > row.mean("nll_limit").value:
            return Tier(1, error, "The row's test NLL is over the limit, so it ranks behind")
        return Tier(0, error)

    def ranking_rule(self) -> str:
        return f"{super().ranking_rule()}, among the rows whose test NLL is within the limit"

    def shortfall(self, row: Row) -> str:
        judged = row.saved or row
        nll, limit = (judged.mean(f"validation_{name}").value for name in ("nll", "nll_limit"))
        over = f"a validation NLL of {number(nll)} against the limit of {number(limit)}"
        return over if nll > limit else ""

    def caveat(self, row: Row) -> str:
        error, given = self.table.record.columns[0], self.table.finished("given-scores", "rival")
        if given is None or given is row:
            return ""
        before, nll = (number(given.mean(name).value) for name in (error.name, "nll"))
        return (
            f"The scores as given have {inline(error.title)} {before} and NLL {nll}. The plain "
            "model recalibrates them too, but without matching."
        )

    def worthwhile_gain(self, baseline: Row) -> float:
        return WORTHWHILE_ERROR

    def gain_title(self, baseline: Row) -> str:
        return inline(self.table.record.columns[0].title)

    def _as_saved(self, row: Row) -> "pd.Series[float]":
        return row.values("selection_score")


def pooled_curve(row: Row, column: str) -> tuple[list[float], list[float]] | None:
    """Return the forecast probability and the frequency in each bin, with all seeds pooled."""
    stored = [text for text in row.runs.get(column, []) if isinstance(text, str) and text]
    bins = defaultdict(list)
    try:
        for text in stored:
            for count, confidence, accuracy in json.loads(text):
                index = math.ceil(confidence * BINS)
                bins[index].append((float(count), float(confidence), float(accuracy)))
    except (TypeError, ValueError) as error:
        raise UserError(f"{RESULTS_FILE} is damaged: '{column}' of {row.label}: {error}.") from None
    x, y = [], []
    for index in sorted(bins):
        counts, confidences, accuracies = zip(*bins[index], strict=True)
        if sum(counts) >= FEWEST_ROWS * len(stored):
            x.append(fmean(confidences, counts))
            y.append(fmean(accuracies, counts))
    return (x, y) if x else None


def _gap(curve: Series) -> Series:
    gaps = [y - x for x, y in zip(curve.x, curve.y, strict=True)]
    return Series(curve.label, curve.x, gaps, curve.kind, curve.style)


@hookimpl
def dmharness_task_reports() -> list[type[TaskReport]]:
    return [CalibrationReport]
