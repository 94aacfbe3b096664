"""Calibration on the leaderboard: reliability diagrams before and after temperature scaling."""

import json
import math
from collections import defaultdict
from statistics import fmean

from dmharness import hookimpl
from dmharness.errors import UserError
from dmharness.records import RESULTS_FILE, Column
from dmharness.reporting import plots
from dmharness.reporting.contract import TaskReport
from dmharness.reporting.document import Figure, Panel, Series
from dmharness.reporting.results import Row

BINS = 15
FEWEST_ROWS = 10
"""In a bin, for each seed. The accuracy of fewer is noise that would set the scale of the plot."""
CURVES = {"reliability": "As trained", "reliability_scaled": "After temperature scaling"}


class CalibrationReport(TaskReport):
    task = "calibration"

    def headline(self) -> list[Column]:
        scaled = Column(name="ece_scaled", title="ECE after scaling", better="lower")
        return [self.table.column("nll"), scaled]

    def divergence_figure(self) -> Figure | None:
        columns = [self.table.column("accuracy"), self.table.column("ece")]
        return plots.divergence_figure(self.table, columns)

    def figures(self) -> list[Figure | None]:
        diagrams, gaps = [], []
        for column, title in CURVES.items():
            curves = [
                Series(row.label, *curve, "line", plots.style(self.table, row.method))
                for row in self.table.rows
                if row.competes and (curve := pooled_curve(row, column))
            ]
            if not curves:
                return []
            ends = [min(curve.x[0] for curve in curves), 1.0]
            ideal = Series("perfectly calibrated", ends, ends, "guide")
            diagrams.append(Panel("Confidence", "Accuracy", [*curves, ideal], title))
            gaps.append(
                Panel("Confidence", "Accuracy - confidence", [*map(_gap, [*curves, ideal])])
            )
        caption = (
            f"Reliability diagrams on the test split. Seeds are pooled in {BINS} bins of top-label "
            f"confidence, less those with under {FEWEST_ROWS} rows a seed. The lower panels "
            "magnify the distance from the diagonal: below zero is overconfident."
        )
        return [Figure(f"{self.table.record.name}-reliability", caption, [diagrams, gaps])]


def pooled_curve(row: Row, column: str) -> tuple[list[float], list[float]] | None:
    """The confidence and the accuracy in each bin, over the test rows of all seeds."""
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
