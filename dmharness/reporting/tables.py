"""The tables of a leaderboard: results, divergences and the overview."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import get_args

from dmharness.records import Column, Role
from dmharness.reporting.answer import missed_slack
from dmharness.reporting.document import Strong, Table, Text, capitalised, inline, listed, sentence
from dmharness.reporting.pooling import Pooled
from dmharness.reporting.results import Row, fixed_settings
from dmharness.reporting.standings import Standings, by_task, entrants
from dmharness.reporting.statistics import number, with_margin
from dmharness.text import counted

WIDEST = 5
"""An overview has at most this many columns of results."""
INTRINSIC = {
    "sinkhorn": "Sinkhorn",
    "sinkhorn_null": "Sinkhorn null",
    "mmd": "MMD²",
    "mmd_null": "MMD² null",
    "probe_auc": "Probe AUC",
}
RIVAL_NOTE = "A row marked (rival) matches no distributions. It is saved only if the spec lists it"
ORACLE_NOTE = (
    "A method marked (oracle) uses the trial that the withheld validation labels would have "
    "picked. It is never ranked or recommended"
)
SLACK_NOTE = (
    "A slack, which a method is given in place of a weight, is the divergence that may remain "
    "above chance. It is met if the excess on validation is at most the slack plus two standard "
    "errors"
)


def format_cell(standings: Standings, row: Row, column: str) -> str:
    """Print a mean with its interval, or a word that says why there is none."""
    estimate, seeds = row.mean(column), standings.table.manifest.seeds
    if row.runs.empty:
        return row.status
    if estimate.count:
        if shown := next((c for c in standings.report.columns() if c.name == column), None):
            estimate = standings.score(row, shown)
            if row.role == "reference" and math.isnan(estimate.sampling_error):
                return number(estimate.value)  # The seeds alone would make it look certain.
        else:
            unshown = Column(name=column, title=column, better="lower")
            estimate = replace(estimate, bounds=standings.report.bounds(unshown))
        partial = f" ({estimate.count} of {seeds} seeds)" if estimate.count < seeds else ""
        return with_margin(estimate) + partial
    if any(c.name == column and standings.table.lacks(c) for c in standings.table.record.columns):
        return "unknown"
    return "undefined" if row.competes or column in standings.report.undefined else "n/a"


def seeds_phrase(standings: Standings) -> str:
    seeds = standings.table.manifest.seeds
    if seeds == 1:
        return "one seed, so no tests"
    return f"means over {seeds} seeds, with 95% intervals"


def results(standings: Standings) -> Table:
    record, columns = standings.table.record, standings.report.columns()
    has_slack = any(row.slack for row in standings.table.rows)
    body: list[list[Text]] = []
    for row in _ordered(standings):
        slack = f"{row.slack}, {'not met‡' if row.slack_misses else 'met'}" if row.slack else "none"
        body.append(
            [
                _place(standings, row),
                Strong(row.label) if row is standings.recommended else row.label,
                *(format_cell(standings, row, column.name) for column in columns),
                *([slack] if has_slack else []),
                _typical(row, "train_seconds", ".1f"),
            ]
        )
    header = ["Place", "Method", *map(_heading, columns)]
    header += ["Slack", "Training (s)"] if has_slack else ["Training (s)"]
    notes = [*_coverage(standings), *_row_notes(standings), *_column_notes(standings)]
    if any("n/a" in line[2:] for line in body):
        notes.append("n/a means that the column does not apply to that row")
    options = [
        f"{k}: {text}" for k, text in fixed_settings(record, "task").items() if text != "none"
    ]
    notes += [f"Options: {'; '.join(options)}"] if options else []
    return Table(record.name, _caption(standings), header, body, _sentences(notes))


def of_parts(whole: Pooled) -> Table:
    """Set the parts side by side, as papers do, and rank the rows by their mean."""
    mean, record = whole.mean, whole.mean.table.record
    column, body = record.columns[0], []
    for row in _ordered(mean):
        line: list[Text] = [_place(mean, row), row.label]
        for part in whole.parts:
            own = next(each for each in part.table.rows if each.label == row.label)
            text = number(own.mean(column.name).value) if own.status == "ok" else own.status
            line.append(Strong(text) if own is part.recommended else text)
        body.append([*line, format_cell(mean, row, column.name)])
    titles = [mark.title for part in whole.parts if (mark := part.table.record.part)]
    which = "" if record.name == f"{record.task}-{record.dataset}" else f" ({record.name})"
    caption = (
        f"{capitalised(record.task)} on {record.dataset}{which}: {_heading(column)}, as "
        f"{seeds_phrase(mean)}. Each column is tuned by itself, and bold marks its choice on "
        "validation. Places are those of the mean, whose interval holds for these columns only."
    )
    notes = _sentences(_row_notes(mean))
    return Table(record.name, caption, ["Place", "Method", *titles, "Mean"], body, notes)


def intrinsic(standings: Standings) -> Table | None:
    """Tabulate how well the distributions match. An estimator has no latent to measure."""
    rows = [row for row in _ordered(standings) if row.competes and len(row.runs)]
    unmeasured = [
        row for row in rows if row.role == "rival" and not any(row.mean(c).count for c in INTRINSIC)
    ]
    body = [
        [
            row.label,
            *(format_cell(standings, row, column) for column in INTRINSIC),
            _typical(row, "rank", ".1f"),
            _typical(row, "weight", ".3g") if row.role == "method" else "none",
            _typical(row, "steps", ".0f"),
        ]
        for row in rows
        if row not in unmeasured
    ]
    if not body:
        return None
    caption = (
        f"The divergence that remains between the groups in {standings.title}, on the test split. "
        "A null is the same measure with the groups shuffled, and a probe AUC of 0.5 means that a "
        "held-out classifier cannot tell the groups apart. No place depends on these measures."
    )
    header = ["Method", *INTRINSIC.values(), "Dimensions used", "Weight", "Step kept"]
    notes = []
    if any(text in ("undefined", "n/a") for line in body for text in line):
        notes.append("Where a cell is undefined or n/a, the run stored no such value.")
    if any(row.role == "method" and not row.mean("weight").count for row in rows):
        notes.append("A sum of methods has a weight for each part, which manifest.json gives.")
    if unmeasured:
        notes.append(f"Nothing was measured for {listed([row.label for row in unmeasured])}.")
    return Table(f"{standings.table.record.name}-intrinsic", caption, header, body, notes)


def _heading(column: Column) -> str:
    return f"{column.title} {'↑' if column.better == 'higher' else '↓'}"


def _sentences(notes: Sequence[str]) -> list[str]:
    return list(dict.fromkeys(map(sentence, notes)))


def _ordered(standings: Standings) -> list[Row]:
    others = [row for row in standings.table.rows if row not in standings.places]
    references = standings.table.record.references
    others.sort(key=lambda row: (get_args(Role).index(row.role), row.method in references))
    return [*standings.places, *others]


def _place(standings: Standings, row: Row) -> str:
    if row in standings.places:
        return f"{standings.places[row]}{_dagger(standings, row)}"
    return "unranked" if row.competes else row.role


def _dagger(standings: Standings, row: Row) -> str:
    return "†" if standings.report.tier(row).shortfall else ""


def _shortfalls(standings: Standings) -> list[str]:
    shortfalls = (standings.report.tier(row).shortfall for row in standings.places)
    return list(filter(None, dict.fromkeys(shortfalls)))


def _typical(row: Row, column: str, spec: str) -> str:
    if row.runs.empty:
        return row.status
    return format(row.mean(column).value, spec) if row.mean(column).count else "n/a"


def _caption(standings: Standings) -> str:
    record, groups = standings.table.record, standings.table.record.test_rows
    size = f"{sum(groups.values()):,} test rows" if groups else "the test data was never loaded"
    if len(groups) > 1:
        size += f" ({listed([f'{group} {count:,}' for group, count in groups.items()])})"
    rule = f"Ranked {standings.report.ranking_rule()}"
    if standings.table.contestants and not standings.places:
        rule = "Not ranked, because the deciding metric cannot be known"
    selection = sentence(f"Selection rule: {record.selection_rule}")
    return f"Results for {standings.title}: {seeds_phrase(standings)}; {size}. {rule}. {selection}"


def _coverage(standings: Standings) -> list[str]:
    """Say what the intervals cover, which depends on what the runs stored."""
    table, column = standings.table, standings.table.record.columns[0]
    paired = [row.replicates(column.name).shape[1] > 1 for row in standings.places]
    if not paired:
        return []
    if all(paired):
        sources = ["the seeds"] if table.manifest.seeds > 1 else []
        sources += ["the search"] if len(table.trials) else []
        return [f"The intervals of ranked rows cover {listed([*sources, 'the test rows'])}"]
    best = next(iter(standings.places))
    by_formula = [
        inline(each.title)
        for each in standings.report.columns()
        if not math.isnan(standings.score(best, each).sampling_error)
    ]
    rows = f"only for {listed(by_formula)}" if by_formula else "for no column"
    return [
        f"{'Some of these' if any(paired) else 'These'} runs stored no results by block of test "
        "rows, so their places rest on the seeds alone and may differ by luck. Their intervals "
        f"leave out the search, and cover the test rows {rows}"
    ]


def _row_notes(standings: Standings) -> list[str]:
    table, rows = standings.table, _ordered(standings)
    notes = [f"† {text}" for text in _shortfalls(standings)]
    notes += [f"{row.label}, {row.status}: {row.reason}" for row in rows if row.status != "ok"]
    notes += [SLACK_NOTE for row in rows if row.slack]
    notes += [f"‡ {missed_slack(row)}" for row in rows if row.slack_misses]
    notes += [RIVAL_NOTE for row in rows if row.role == "rival"]
    failed = table.trials.loc[table.trials["status"] == "failed", "method"]
    if counts := [f"{count} of {method}" for method, count in Counter(failed).items()]:
        notes.append(f"Tuning trials that failed, and are in no figure: {listed(counts)}")
    for row in rows:
        if not row.competes and row.method in table.record.references:
            notes.append(f"{row.label}: {table.record.references[row.method]}")
        elif row.role == "oracle":
            notes.append(ORACLE_NOTE)
    return notes


def _column_notes(standings: Standings) -> list[str]:
    table, notes = standings.table, []
    for column in table.record.columns:
        meaning = standings.report.undefined.get(column.name)
        rows = [row for row in table.rows if row.competes or meaning]
        if table.lacks(column):
            cause = meaning or "no run has a value, so it cannot be known"
            notes.append(f"{column.title} is unknown: {cause}")
        elif any(row.mean(column.name).count < len(row.runs) for row in rows):
            cause = meaning or "the task gave no value"
            notes.append(f"{column.title} is undefined where {cause}. Means leave such seeds out")
    return notes


def overviews(board: Sequence[Standings]) -> list[Table]:
    """Set every method beside every table. If that is too wide, split it by task and further."""
    if not board:
        return []
    if len(board) <= WIDEST:
        return [_overview("overview", board, [f"{s.title}: {_metrics(s)}" for s in board])]
    tables = []
    for task, own in by_task(board).items():
        parts = math.ceil(len(own) / WIDEST)
        for part in range(parts):
            some = own[part * len(own) // parts : (part + 1) * len(own) // parts]
            name = f"overview-{task}" + (f"-{part + 1}" if part else "")
            if len(set(map(_metrics, some))) == 1:
                lead, header = f"{task}: {_metrics(some[0])}. ", [s.table.subject for s in some]
            else:
                lead, header = f"{task}. ", [f"{s.table.subject}: {_metrics(s)}" for s in some]
            tables.append(_overview(name, some, header, capitalised(lead)))
    return tables


def _metrics(standings: Standings) -> str:
    return " / ".join(map(_heading, standings.report.headline()))


def _overview(name: str, board: Sequence[Standings], header: list[str], lead: str = "") -> Table:
    body = [[label, *(_summary(s, label) for s in board)] for label in entrants(board)]
    notes = []
    for text in dict.fromkeys(text for standings in board for text in _shortfalls(standings)):
        where = [standings.title for standings in board if text in _shortfalls(standings)]
        notes.append(f"† {text}" if len(where) == len(board) else f"† In {listed(where)}: {text}")
    rows = [row for standings in board for row in standings.table.rows if row.competes]
    notes += ["‡ The method's slack was not met on validation" for row in rows if row.slack_misses]
    notes += [RIVAL_NOTE for row in rows if row.role == "rival"]
    notes += [f"Skipped: {row.reason}" for row in rows if row.status == "skipped"]
    caption = (
        f"{lead}Test means over {counted(board[0].table.manifest.seeds, 'seed')}, with the place "
        "in brackets. Bold marks the choice made on validation."
    )
    return Table(name, caption, ["Method", *header], body, _sentences(notes))


def _summary(standings: Standings, label: str) -> Text:
    row = next((r for r in standings.table.rows if r.competes and r.label == label), None)
    if row is None or row.status != "ok":
        return row.status if row else "not entered"
    means = " / ".join(
        "unknown" if standings.table.lacks(column) else number(row.mean(column.name).value)
        for column in standings.report.headline()
    )
    marks = _dagger(standings, row) + ("‡" if row.slack_misses else "")
    text = f"{means} ({standings.places.get(row, 'unranked')}{marks})"
    return Strong(text) if row is standings.recommended else text
