"""Who ranks where on the test split, and which method validation recommends."""

import math
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations

from dmharness.records import Column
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

    @property
    def title(self) -> str:
        record = self.table.record
        usual = "-".join(filter(None, (record.task, record.dataset, record.site)))
        if not record.name.startswith(usual):
            return record.name
        details = ", ".join(filter(None, (record.site, record.name[len(usual) :].lstrip("-"))))
        return f"{record.task} on {record.dataset}" + (f" ({details})" if details else "")

    def deciding_column(self, row: Row, rival: Row) -> Column:
        """What separates two rows: if they are in different tiers, what the lower one lacks."""
        return max(map(self.report.tier, (row, rival)), key=lambda tier: tier.level).column

    @cached_property
    def ranks(self) -> dict[Row, int]:
        """Best first. A row shares the rank above unless it differs from one that holds it."""
        tiers = {row: self.report.tier(row) for row in self.table.contestants}
        places = {}
        for row, tier in tiers.items():
            value = row.mean(tier.column.name).value
            if not math.isnan(value):
                places[row] = (tier.level, -value if tier.column.better == "higher" else value)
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
        """The best on validation of the methods that beat the baseline there, else the baseline.

        With one seed, or without the baseline, nothing can be tested and the best is returned.
        """
        order, baseline = self.validation_order, self.table.baseline
        if baseline is None or baseline not in order or self.table.manifest.seeds < 2:
            return next(iter(order), None)
        methods = [row for row in order if row is not baseline]
        gains = {row: mean(self.report.validation_gain(row, baseline)) for row in methods}
        significant = holm({row: gain.p_value for row, gain in gains.items()})
        ahead = order[: order.index(baseline)]
        return next((row for row in ahead if row in significant and gains[row].value > 0), baseline)
