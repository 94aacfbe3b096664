"""The average ranks as a table and a figure."""

from collections.abc import Mapping, Sequence

from dmharness.reporting import plots
from dmharness.reporting.average_ranks import FEWEST, AverageRanks
from dmharness.reporting.document import Block, Figure, Panel, Series, Strong, Table, Text
from dmharness.reporting.standings import Standings, by_task, methods_of
from dmharness.reporting.statistics import ALPHA
from dmharness.reporting.wording import capitalised, counted, listed

CAPTION = (
    "Average rank across datasets; 1 is best. Each table orders its test means by its own rule, "
    "ties are averaged, and a dataset counts once however many tables use it."
)
ABSENCE = (
    "A method that was skipped or did not finish shares the last ranks of that table. Brackets "
    "give the tables in which it has a result, if not all."
)


def blocks(board: Sequence[Standings]) -> list[Block]:
    """The table, then the figure. Empty unless some task was ranked on two datasets."""
    ranked, methods = [standings for standings in board if standings.places], methods_of(board)
    tasks = [
        (capitalised(task), AverageRanks(own, methods)) for task, own in by_task(ranked).items()
    ]
    if len(methods) < 2 or all(len(ranks.by_dataset) < 2 for _, ranks in tasks):
        return []
    scopes = dict([("All tasks", AverageRanks(ranked, methods)), *tasks] if tasks[1:] else tasks)
    order = sorted(methods, key=next(iter(scopes.values())).average.__getitem__)

    notes = [ABSENCE] if any(r.by_table.isna().any(axis=None) for r in scopes.values()) else []
    notes += [f"{name}: {_test(ranks)}" for name, ranks in scopes.items()]
    if unranked := [standings.title for standings in board if not standings.places]:
        notes.append(f"Left out, with nothing to rank on: {listed(unranked)}.")
    header = [f"{name} ({counted(len(r.by_dataset), 'dataset')})" for name, r in scopes.items()]
    body: list[list[Text]] = [[m, *(_cell(ranks, m) for ranks in scopes.values())] for m in order]
    table = Table("average-ranks", CAPTION, ["Method", *header], body, notes)
    return [table, _figure(board[0], scopes, order)]


def _cell(ranks: AverageRanks, method: str) -> Text:
    placed, tables = ranks.placed(method), len(ranks.tables)
    text = f"{ranks.average[method]:.2f}" + (f" ({placed} of {tables})" if placed < tables else "")
    return Strong(text) if ranks.average[method] == ranks.average.min() else text


def _test(ranks: AverageRanks) -> str:
    test = ranks.friedman
    if test is None:
        return f"no test, which needs {FEWEST} datasets and {FEWEST} methods with every result."
    p_value = "p < 0.001" if test.p_value < 0.001 else f"p = {test.p_value:.3f}"
    text = f"Friedman's test of the {len(test.ranks)} methods with every result gives {p_value}"
    if test.p_value > ALPHA:
        return f"{text}, so their order may be chance."
    text += f". Among them the critical difference (Nemenyi, 5%) is {test.critical_difference:.2f}"
    if not test.trailing:
        return f"{text}, and no two are that far apart."
    return f"{text}, and {test.ranks.index[0]} is that far ahead of {listed(test.trailing)}."


def _figure(first: Standings, scopes: Mapping[str, AverageRanks], order: Sequence[str]) -> Figure:
    panels = []
    for name, ranks in scopes.items():
        series = [
            Series("", [ranks.average[method]], [place], "mean", plots.style(first.table, method))
            for place, method in enumerate(order)
            if ranks.placed(method)
        ]
        middle = (len(order) + 1) / 2
        series.append(Series("", [middle, middle], [-0.5, len(order) - 0.5], "guide"))
        span = (0.5, len(order) + 0.5)
        panels.append(Panel("Average rank", "", series, name, y_names=order, x_limits=span))
    caption = (
        "Average ranks across datasets. Further left is better, and the dashed line is what "
        "chance would give. A method with no result in a task has no marker there."
    )
    return Figure("average-ranks", caption, [panels])
