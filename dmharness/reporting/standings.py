"""Who ranks where on the test split, and which method validation recommends."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from typing import Literal

from dmharness.records import Column
from dmharness.reporting import titles
from dmharness.reporting.contract import TaskReport
from dmharness.reporting.results import Row, TableResults
from dmharness.reporting.statistics import Mean, holm, mean


def advantage(row: Row, rival: Row, column: Column) -> Mean:
    """By how much `row` is better than `rival`, paired by seed."""
    difference = row.values(column.name) - rival.values(column.name)
    return mean(difference if column.better == "higher" else -difference)


@dataclass(frozen=True, eq=False)
class Standings:
    """One table, judged by the rules of its task."""

    report: TaskReport

    @property
    def table(self) -> TableResults:
        return self.report.table

    @cached_property
    def title(self) -> str:
        return titles.title(self.table.manifest, self.table.record)

    def deciding_column(self, row: Row, rival: Row) -> Column:
        """What separates two rows: if they are in different tiers, what the lower one lacks."""
        return max(map(self.report.tier, (row, rival)), key=lambda tier: tier.level).column

    @cached_property
    def places(self) -> dict[Row, tuple[int, float]]:
        """A sort key, lowest best, for each row that has the test result that its tier asks for."""
        places = {}
        for row in self.table.contestants:
            tier = self.report.tier(row)
            value = row.mean(tier.column.name).value
            if not math.isnan(value):
                places[row] = (tier.level, -value if tier.column.better == "higher" else value)
        return places

    @cached_property
    def ranks(self) -> dict[Row, int]:
        """Best first. A row shares the rank above unless it differs from one that holds it."""
        places = self.places
        tiers = {row: self.report.tier(row) for row in places}
        order = sorted(places, key=places.__getitem__)
        pairs = list(combinations(order, 2))
        peers = [(a, b) for a, b in pairs if tiers[a].level == tiers[b].level]
        if self.table.manifest.seeds > 1:
            apart = holm({(a, b): advantage(a, b, tiers[a].column).p_value for a, b in peers})
            alike = set(peers) - apart
        else:
            alike = {(a, b) for a, b in peers if places[a] == places[b]}

        ranks: dict[Row, int] = {}
        rank = 1
        for position, row in enumerate(order, 1):
            if any(held == rank and (other, row) not in alike for other, held in ranks.items()):
                rank = position
            ranks[row] = rank
        return ranks

    @cached_property
    def validation_order(self) -> list[Row]:
        """The finished methods and the baseline, best first; the baseline wins a tie."""
        scores = {row: self.report.validation_score(row) for row in self.table.contestants}
        scored = [row for row, score in scores.items() if not math.isnan(score)]
        return sorted(scored, key=lambda row: (-scores[row], row.role != "baseline"))

    @cached_property
    def recommended(self) -> Row | None:
        """The row to use, or the nearest miss if none meets the requirement. By validation alone.

        A baseline that meets the requirement yields only to a method that is significantly better.
        """
        order, baseline = self.validation_order, self.table.baseline
        meeting = [row for row in order if not self.report.shortfall(row)]
        if baseline is None or baseline not in meeting:
            return next(iter(meeting or order), None)
        methods = [row for row in order if row is not baseline]
        gains = {row: mean(self.report.validation_gain(row, baseline)) for row in methods}
        significant = holm({row: gain.p_value for row, gain in gains.items()})
        ahead = meeting[: meeting.index(baseline)]
        return next((row for row in ahead if row in significant and gains[row].value > 0), baseline)

    @property
    def outcome(self) -> Literal["method", "baseline", "miss"] | None:
        """Which of the three answers `recommended` stands for."""
        if self.recommended is None:
            return None
        if self.report.shortfall(self.recommended):
            return "miss"
        return "baseline" if self.recommended.role == "baseline" else "method"

    @property
    def challenger(self) -> Row | None:
        """The method to set against the baseline: the recommended one, else the best of them."""
        rows = (self.recommended, *self.validation_order)
        return next((row for row in rows if row and row.role == "method"), None)


def by_task(board: Sequence[Standings]) -> dict[str, list[Standings]]:
    tasks: dict[str, list[Standings]] = {}
    for standings in board:
        tasks.setdefault(standings.table.record.task, []).append(standings)
    return tasks


def methods_of(board: Sequence[Standings]) -> list[str]:
    """The baseline, then the methods in the order of the spec."""
    rows = [row for standings in board for row in standings.table.rows if row.competes]
    rows.sort(key=lambda row: row.role != "baseline")
    return list(dict.fromkeys(row.method for row in rows))
