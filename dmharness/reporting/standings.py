"""One table's places, which come from the test split, and its recommendation, which does not."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations

import numpy as np

from dmharness.records import Column
from dmharness.reporting.contract import TaskReport
from dmharness.reporting.recommendation import Choice, Outcome, choose, validation_order
from dmharness.reporting.results import Row, TableResults
from dmharness.reporting.statistics import Mean, crossed_mean, holm


def advantage(row: Row, other: Row, column: Column) -> Mean:
    """Estimate by how much `row` is better than `other`, paired by seed and by block of rows."""
    own, theirs = (each.replicates(column.name) for each in (row, other))
    width = min(own.shape[1], theirs.shape[1])
    _, mine, others = np.intersect1d(row.runs.index, other.runs.index, return_indices=True)
    searches = [each.search_variance(column) for each in (row, other)]
    return crossed_mean(column.sign * (own[mine, :width] - theirs[others, :width]), searches)


@dataclass(frozen=True, eq=False)
class Standings:
    """One table, judged by the rules of its task."""

    report: TaskReport

    @property
    def table(self) -> TableResults:
        return self.report.table

    @property
    def title(self) -> str:
        return f"{self.table.record.task} on {self.table.subject}"

    def score(self, row: Row, column: Column) -> Mean:
        """Return a test mean with its errors from the seeds, the test rows and the search."""
        found = crossed_mean(row.replicates(column.name), [row.search_variance(column)])
        if math.isnan(found.sampling_error):
            # Without a jackknife, the rows of an entity are taken to be all alike.
            dataset = self.table.manifest.datasets.get(self.table.record.dataset)
            widening = math.sqrt(dataset.design_effect) if dataset else 1
            error = widening * self.report.sampling_error(row, column)
            found = replace(found, sampling_error=error)
        elif (least := self.report.least_error(row, column)) > found.sampling_error:
            # The jackknife's degrees of freedom say nothing about the floor.
            floor = replace(found, sampling_error=least, sampling_degrees=math.inf)
            found = floor if floor.margin() > found.margin() else found
        limits = self.report.limits(row, column)
        return replace(found, bounds=self.report.bounds(column), limits=limits)

    def gain(self, row: Row, other: Row, column: Column) -> Mean:
        """Return the `advantage` of a row. Without a jackknife, the two sampling errors are taken
        as independent, which leaves the interval on the wide side."""
        found, (low, high) = advantage(row, other, column), self.report.bounds(column)
        if math.isnan(found.sampling_error):
            errors = (self.score(each, column).sampling_error for each in (row, other))
            found = replace(found, sampling_error=math.hypot(*errors))
        return replace(found, bounds=(low - high, high - low))

    def deciding_column(self, row: Row, other: Row) -> Column:
        """Return the column that orders two rows, which is that of the worse one's tier."""
        return max(map(self.report.tier, (row, other)), key=lambda tier: tier.level).column

    @cached_property
    def order(self) -> dict[Row, tuple[int, float]]:
        """A sort key, best first, for each row that has the test result that its tier asks for."""
        keys = {}
        for row in self.table.contestants:
            tier = self.report.tier(row)
            if not math.isnan(value := row.mean(tier.column.name).value):
                keys[row] = (tier.level, -tier.column.sign * value)
        return dict(sorted(keys.items(), key=lambda item: item[1]))

    @cached_property
    def better_than(self) -> dict[Row, list[Row]]:
        """For each ranked row, the rows that are significantly better. Both are best first.

        A row of a better tier always is. With one seed nothing can be tested, so the means decide.
        """
        order, pairs = self.order, list(combinations(self.order, 2))
        if self.table.manifest.seeds > 1:
            peers = [(a, b) for a, b in pairs if order[a][0] == order[b][0]]
            tests = {(a, b): advantage(a, b, self.report.tier(a).column).p_value for a, b in peers}
            apart = (set(pairs) - set(peers)) | holm(tests)
        else:
            apart = {(a, b) for a, b in pairs if order[a] != order[b]}
        return {row: [other for other in order if (other, row) in apart] for row in order}

    @cached_property
    def places(self) -> dict[Row, int]:
        """Each row's place, best mean first: one plus the number of significantly better rows."""
        return {row: 1 + len(better) for row, better in self.better_than.items()}

    @cached_property
    def validation_order(self) -> list[Row]:
        return validation_order(self.report)

    @cached_property
    def choice(self) -> Choice | None:
        """The answer among the rows that the spec lists, of which one is saved."""
        return choose(self.report, [row for row in self.validation_order if row.listed])

    @cached_property
    def open_choice(self) -> Choice | None:
        """The answer if the task's own rivals could be saved too."""
        return choose(self.report, self.validation_order)

    @property
    def recommended(self) -> Row | None:
        return self.choice.row if self.choice else None

    @property
    def outcome(self) -> Outcome | None:
        return self.choice.outcome if self.choice else None

    @property
    def requirement_met(self) -> bool | None:
        """Whether the recommended model meets the requirement, or None if the data cannot tell."""
        row = self.recommended
        met = self.report.meets(row) if row else None
        return None if row and met and self.report.refuted(row) else met


def by_task(board: Sequence[Standings]) -> dict[str, list[Standings]]:
    tasks: dict[str, list[Standings]] = {}
    for standings in board:
        tasks.setdefault(standings.table.record.task, []).append(standings)
    return tasks


def entrants(board: Sequence[Standings]) -> dict[str, str]:
    """Map the label of each competing row to its method: the baseline, then the spec's order."""
    rows = [row for standings in board for row in standings.table.rows if row.competes]
    rows.sort(key=lambda row: (row.role != "baseline", not row.listed))
    return {row.label: row.method for row in rows}
