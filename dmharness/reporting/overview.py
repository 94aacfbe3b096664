"""Every method beside every table, in tables narrow enough to read."""

from collections.abc import Sequence

from dmharness.reporting import slack, titles
from dmharness.reporting.document import Strong, Table, Text
from dmharness.reporting.standings import Standings, by_task, methods_of
from dmharness.reporting.tables import dagger, heading, shortfalls
from dmharness.reporting.wording import capitalised, counted, listed, number, sentence

WIDEST = 5
"""Columns of results."""


def overviews(board: Sequence[Standings]) -> list[Table]:
    """One table if that is narrow enough; else one, or several, for each task."""
    if len(board) <= WIDEST:
        return [_overview("overview", board, [f"{s.title}: {_metrics(s)}" for s in board])]
    tables = []
    for task, own in by_task(board).items():
        parts = -(-len(own) // WIDEST)
        for part in range(parts):
            some = own[part * len(own) // parts : (part + 1) * len(own) // parts]
            name = f"overview-{task}" + (f"-{part + 1}" if part else "")
            header = [titles.short_title(s.table.manifest, s.table.record) for s in some]
            if len(set(map(_metrics, some))) == 1:
                subject = f"{capitalised(task)}: {_metrics(some[0])}. "
            else:
                subject = f"{capitalised(task)}. "
                header = [f"{text}: {_metrics(s)}" for text, s in zip(header, some, strict=True)]
            tables.append(_overview(name, some, header, subject))
    return tables


def _metrics(standings: Standings) -> str:
    return " / ".join(map(heading, standings.report.headline()))


def _overview(name: str, board: Sequence[Standings], header: list[str], subject: str = "") -> Table:
    body = [[method, *(_summary(s, method) for s in board)] for method in methods_of(board)]
    where: dict[str, list[str]] = {}
    for standings in board:
        for shortfall in shortfalls(standings):
            where.setdefault(shortfall, []).append(standings.title)
    notes = [
        f"† {text}" if len(some) == len(board) else f"† In {listed(some)}: {text}"
        for text, some in where.items()
    ]
    if any(slack.missed(row) for standings in board for row in standings.table.contestants):
        notes.append(f"{slack.MARK} The method's slack was not met on validation")
    rows = [row for standings in board for row in standings.table.rows if row.competes]
    notes += [f"Skipped: {row.reason}" for row in rows if row.status == "skipped"]
    caption = (
        f"{subject}Test means over {counted(board[0].table.manifest.seeds, 'seed')}, with the rank "
        "in brackets. Bold marks the choice made on validation."
    )
    return Table(name, caption, ["Method", *header], body, [*dict.fromkeys(map(sentence, notes))])


def _summary(standings: Standings, method: str) -> Text:
    row = next((r for r in standings.table.rows if r.competes and r.method == method), None)
    if row is None or row.status != "ok":
        return row.status if row else "not in the spec"
    means = " / ".join(
        "unknown" if standings.table.lacks(column) else number(row.mean(column.name).value)
        for column in standings.report.headline()
    )
    marks = dagger(standings, row) + (slack.MARK if slack.missed(row) else "")
    text = f"{means} ({standings.ranks.get(row, 'unranked')}{marks})"
    return Strong(text) if row is standings.recommended else text
