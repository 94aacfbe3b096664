"""Average ranks across datasets, and Friedman's test of whether they differ (Demšar, 2006)."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import pandas as pd

from dmharness.reporting.standings import Standings
from dmharness.reporting.statistics import ALPHA

FEWEST = 3
"""Datasets, and methods, for Friedman's test."""


@dataclass(frozen=True, eq=False)
class Friedman:
    ranks: "pd.Series[float]"
    """The average rank of each method among those tested, best first."""
    p_value: float
    critical_difference: float
    """Nemenyi's: two average ranks differ significantly if they are further apart."""

    @property
    def trailing(self) -> list[str]:
        behind = self.ranks[self.ranks > self.ranks.iloc[0] + self.critical_difference]
        return list(behind.index) if self.p_value <= ALPHA else []


@dataclass(frozen=True, eq=False)
class AverageRanks:
    tables: Sequence[Standings]
    """Each ranks at least one row."""
    methods: Sequence[str]

    @cached_property
    def by_table(self) -> pd.DataFrame:
        """[tables, methods], with ties averaged. NaN where a method has no place."""
        lines = []
        for standings in self.tables:
            order = sorted(set(standings.places.values()))
            lines.append({row.method: order.index(p) for row, p in standings.places.items()})
        records = [standings.table.record for standings in self.tables]
        index = pd.MultiIndex.from_tuples([(r.dataset, r.task) for r in records])
        return pd.DataFrame(lines, index, list(self.methods), dtype=float).rank(axis=1)

    @cached_property
    def by_dataset(self) -> pd.DataFrame:
        """Methods without a place share the last ranks, so that sitting a table out never pays."""
        return _by_dataset(self.by_table.rank(axis=1, na_option="bottom"))

    @cached_property
    def average(self) -> "pd.Series[float]":
        return self.by_dataset.mean().round(9)

    def placed(self, method: str) -> int:
        """In how many tables."""
        return int(self.by_table[method].count())

    @cached_property
    def friedman(self) -> Friedman | None:
        """Over the methods with a place in every table: ranks given for absence are no evidence."""
        blocks = _by_dataset(self.by_table.dropna(axis=1).rank(axis=1)).rank(axis=1)
        datasets, methods = blocks.shape
        if min(datasets, methods) < FEWEST:
            return None
        # Imported here because it is slow to load and most runs have too few datasets.
        from scipy.stats import friedmanchisquare, studentized_range

        all_tied = (blocks.nunique(axis=1) == 1).all()
        p_value = 1.0 if all_tied else float(friedmanchisquare(*blocks.to_numpy().T).pvalue)
        quantile = round(float(studentized_range.ppf(1 - ALPHA, methods, math.inf)), 4)
        difference = quantile * math.sqrt(methods * (methods + 1) / (12 * datasets))
        return Friedman(blocks.mean().sort_values(kind="stable"), p_value, difference)


def _by_dataset(ranks: pd.DataFrame) -> pd.DataFrame:
    """A dataset counts once, however many tables and tasks use it."""
    return ranks.groupby(level=[0, 1]).mean().groupby(level=0).mean().round(9)
