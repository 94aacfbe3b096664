"""Methods across tables: the mean gap to the best row, and the average rank."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from dmharness.reporting import document as doc
from dmharness.reporting.contract import style
from dmharness.reporting.document import Strong, Table, Text, capitalised, listed, sentence
from dmharness.reporting.standings import Standings, by_task, entrants
from dmharness.reporting.statistics import ALPHA, mean, with_margin
from dmharness.reporting.tables import RIVAL_NOTE
from dmharness.text import counted

FEWEST_FOR_FRIEDMAN = 3
"""Friedman's test needs this many datasets, and this many methods."""
PERMUTATIONS = 10_000


def sources(board: Sequence[Standings]) -> list[str]:
    """Name each table's data. Datasets that share a file are not independent, and get one name."""
    names = [standings.table.record.dataset for standings in board]
    owners: dict[str, int] = {}
    for position, standings in enumerate(board):
        dataset = standings.table.manifest.datasets.get(standings.table.record.dataset)
        for file in dataset.files if dataset else ():
            own, first = names[position], names[owners.setdefault(file.sha256, position)]
            names = [first if name == own else name for name in names]
    return names


def gaps(board: Sequence[Standings]) -> list[doc.Block]:
    """Tabulate the mean gaps to the best row, for each task and metric with two datasets."""
    ranked = [standings for standings in board if standings.order]
    scopes: dict[str, list[tuple[str, Standings]]] = defaultdict(list)
    for source, standings in zip(sources(ranked), ranked, strict=True):
        record = standings.table.record
        scope = f"{capitalised(record.task)}: {doc.inline(record.columns[0].title)}"
        scopes[scope].append((source, standings))
    scopes = {name: own for name, own in scopes.items() if len(dict(own)) > 1}
    if not scopes:
        return []
    methods = entrants([standings for own in scopes.values() for _, standings in own])
    body = [[label, *(_mean_gap(own, label) for own in scopes.values())] for label in methods]
    header = [f"{name} ({counted(len(dict(own)), 'dataset')})" for name, own in scopes.items()]
    caption = (
        "Mean gap to each table's best row, in what that table ranks by; 0 is best. A method "
        "counts only in the tables that it ran on, and datasets that share a file count once. The "
        "95% interval is Student's t over datasets, and is that of the mean on datasets like "
        "these. A count in brackets gives the tables in which a method has a gap, if not all."
    )
    has_rivals = any(label != method for label, method in methods.items())
    notes = [sentence(RIVAL_NOTE)] if has_rivals else []
    return [Table("gaps", caption, ["Method", *header], body, notes)]


def _mean_gap(tables: Sequence[tuple[str, Standings]], label: str) -> str:
    found: dict[str, list[float]] = defaultdict(list)
    for source, standings in tables:
        best_tier, least_loss = min(standings.order.values())
        for row, (tier, loss) in standings.order.items():
            # Rows of another tier are ordered by another metric, so they have no gap.
            if row.label == label and tier == best_tier:
                found[source].append(loss - least_loss)
    every = [gap for own in found.values() for gap in own]
    if not every:
        return "no result"
    overall = mean(mean(own).value for own in found.values())
    text = with_margin(replace(overall, bounds=(0, math.inf)))
    return text + (f" ({len(every)} of {len(tables)})" if len(every) < len(tables) else "")


class AverageRanks:
    """Average ranks across datasets, by label, and Friedman's test of them (Demšar, 2006)."""

    def __init__(self, board: Sequence[Standings]) -> None:
        places, entered = [], []
        for standings in board:
            order = sorted(set(standings.order.values()))
            places.append({row.label: order.index(key) for row, key in standings.order.items()})
            rows = standings.table.rows
            entered.append({r.label: 1 for r in rows if r.competes and r.status != "skipped"})
        tasks = [standings.table.record.task for standings in board]
        index = pd.MultiIndex.from_arrays([sources(board), tasks])
        self.entered = pd.DataFrame(entered, index).notna()
        """[tables, labels], false where a row was skipped or is not in the spec."""
        self.places = pd.DataFrame(places, index, self.entered.columns, dtype=float)
        """[tables, labels], lowest best, and NaN where a row has no result."""

        # A row that was entered but has no result comes last, so that failing never pays.
        ranks = self.places.fillna(math.inf).where(self.entered).rank(axis=1)
        # Each table is stretched to the same range, so that entering only small ones does not pay.
        stretch = (len(ranks.columns) - 1) / (ranks.count(axis=1) - 1)
        by_dataset = _by_dataset(1 + (ranks - 1).mul(stretch, axis=0))
        self.datasets = len(by_dataset)
        self.average = by_dataset.mean().dropna().round(9)

    def friedman(self) -> tuple["pd.Series[float]", float] | None:
        """Test the rows with a result in every table, since a rank for failing is no evidence.

        Returns their average ranks, best first, and the p-value.
        """
        blocks = _by_dataset(self.places.dropna(axis=1).rank(axis=1)).rank(axis=1)
        if min(blocks.shape) < FEWEST_FOR_FRIEDMAN:
            return None
        # The usual chi-square approximation needs more datasets than a leaderboard has.
        ranks = blocks.to_numpy()
        orders = np.random.RandomState(0).uniform(size=(PERMUTATIONS, *ranks.shape)).argsort(2)
        spreads = np.square(np.take_along_axis(ranks[None], orders, 2).sum(1)).sum(1)
        p_value = float(1 + (spreads >= np.square(ranks.sum(0)).sum()).sum()) / (1 + PERMUTATIONS)
        return blocks.mean().sort_values(kind="stable"), p_value


def critical_difference(methods: int, datasets: int) -> float:
    """Return the least difference of average ranks that Nemenyi's test finds significant."""
    # scipy.stats is slow to import, and is needed only after Friedman's test has found something.
    from scipy.stats import studentized_range

    quantile = round(float(studentized_range.ppf(1 - ALPHA, methods, math.inf)), 4)
    return quantile * math.sqrt(methods * (methods + 1) / (12 * datasets))


def _by_dataset(ranks: pd.DataFrame) -> pd.DataFrame:
    """Average so that a dataset counts once, however many tables and tasks use it."""
    return ranks.groupby(level=[0, 1]).mean().groupby(level=0).mean().round(9)


def average_ranks(board: Sequence[Standings]) -> list[doc.Block]:
    """Return the table and the figure of average ranks, if some task has two ranked datasets."""
    ranked, methods = [standings for standings in board if standings.order], entrants(board)
    scopes = {capitalised(task): AverageRanks(own) for task, own in by_task(ranked).items()}
    if not any(ranks.datasets > 1 and len(ranks.average) for ranks in scopes.values()):
        return []
    if len(scopes) > 1:
        scopes = {"All tasks": AverageRanks(ranked), **scopes}
    overall = next(iter(scopes.values())).average
    order = sorted(methods, key=lambda label: overall.get(label, math.inf))

    header = [f"{name} ({counted(ranks.datasets, 'dataset')})" for name, ranks in scopes.items()]
    body = [[label, *(_average_rank(ranks, label) for ranks in scopes.values())] for label in order]
    notes = [RIVAL_NOTE for label in order if label != methods[label]]
    if any(len(each.order) < len(methods) for each in ranked):
        notes.append(
            "Brackets give the tables in which a method has a result, if not all. A table in which "
            "it was skipped or not entered does not count for it, and the ranks of the others "
            "there are stretched to the full range. A method that did not finish shares the last "
            "ranks"
        )
    notes += [f"{name}: {_friedman(ranks)}" for name, ranks in scopes.items()]
    if unranked := [standings.title for standings in board if not standings.order]:
        notes.append(f"Left out, with nothing to rank on: {listed(unranked)}")
    caption = (
        "Average rank across datasets; 1 is best. Each table orders its test means by its own "
        "rule, ties are averaged, and datasets that share a file count once."
    )
    table = Table(
        "average-ranks", caption, ["Method", *header], body, [*map(sentence, dict.fromkeys(notes))]
    )
    styles = {label: style(board[0].table, methods[label]) for label in order}
    caption = (
        "Average ranks across datasets. Further left is better, and the dashed line is what "
        "chance would give. A method with no result in a task has no marker there."
    )
    panels = [_ranks_panel(name, ranks, styles) for name, ranks in scopes.items()]
    return [table, doc.Figure("average-ranks", caption, [panels])]


def _average_rank(ranks: AverageRanks, label: str) -> Text:
    if label not in ranks.average:
        return "not ranked"
    placed, tables = ranks.places[label].count(), len(ranks.places)
    text = f"{ranks.average[label]:.2f}" + (f" ({placed} of {tables})" if placed < tables else "")
    return Strong(text) if ranks.average[label] == ranks.average.min() else text


def _friedman(ranks: AverageRanks) -> str:
    if (test := ranks.friedman()) is None:
        fewest = FEWEST_FOR_FRIEDMAN
        return f"Friedman's test needs {fewest} datasets, and {fewest} methods with every result"
    average, p_value = test
    text = f"Friedman's test of the {len(average)} methods with every result gives p "
    text += "< 0.001" if p_value < 0.001 else f"= {p_value:.3f}"
    if p_value > ALPHA:
        return f"{text}, so their order may be chance"
    difference = critical_difference(len(average), ranks.datasets)
    text += f". Among them the critical difference (Nemenyi, 5%) is {difference:.2f}"
    if trailing := list(average.index[average > average.iloc[0] + difference]):
        return f"{text}, and {average.index[0]} is that far ahead of {listed(trailing)}"
    return f"{text}, and no two are that far apart"


def _ranks_panel(title: str, ranks: AverageRanks, styles: dict[str, int]) -> doc.Panel:
    series = [
        doc.Series("", [ranks.average[label]], [place], "mean", look)
        for place, (label, look) in enumerate(styles.items())
        if label in ranks.average and ranks.places[label].count()
    ]
    last = len(ranks.places.columns)
    series.append(doc.Series("", [(last + 1) / 2] * 2, [-0.5, len(styles) - 0.5], "guide"))
    span = 0.5, last + 0.5
    return doc.Panel("Average rank", "", series, title, y_names=list(styles), x_limits=span)
