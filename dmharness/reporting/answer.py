"""The answer for a table: a method at a strength, the plain model, or the nearest miss."""

from collections.abc import Sequence
from dataclasses import dataclass

from dmharness.records import Column
from dmharness.reporting import held_out, slack
from dmharness.reporting.document import Strong, Table, Text
from dmharness.reporting.results import Row
from dmharness.reporting.standings import Standings
from dmharness.reporting.wording import inline, listed, sentence, with_margin


@dataclass(frozen=True)
class _Verdict:
    headline: str
    detail: str = ""
    """Continues the headline's sentence."""
    reason: str = ""


def answer(standings: Standings) -> Text:
    verdict, chosen = _verdict(standings), standings.recommended
    sentences = [verdict.reason]
    if chosen:
        sentences += [_on_test(standings, chosen), _against_plain(standings), _doubt(standings)]
        sentences += [_unknown(standings), standings.report.caveat(chosen)]
    sentences += [*_slacks(standings), _unfinished(standings)]
    rest = " ".join([f"{verdict.detail}.", *filter(None, sentences)])
    return f"For {standings.title}, ", Strong(verdict.headline), rest


def in_brief(board: Sequence[Standings]) -> Table:
    """Every table's answer as one row, for a leaderboard with too many to read as sentences."""
    rows: list[list[Text]] = []
    for standings in board:
        verdict, chosen = _verdict(standings), standings.recommended
        mark = ", slack not met" if chosen and slack.missed(chosen) else ""
        detail = verdict.detail if standings.outcome == "miss" else ""
        scores = _scores(standings, chosen) if chosen else []
        changes = _changes(standings, chosen) if chosen else []
        unchanged = "none" if chosen and chosen.role == "baseline" else "unknown"
        rows.append(
            [
                standings.title,
                (Strong(verdict.headline), detail, mark),
                "; ".join(scores) or "unknown",
                "; ".join(changes) or unchanged,
            ]
        )
    caption = (
        "What to use for each table, chosen on validation. The 95% intervals cover the seeds, and "
        "the finite test set where its sampling error is known."
    )
    header = ["Table", "Answer", "On the test split", "Change from the plain model"]
    return Table("answers", caption, header, rows)


def _verdict(standings: Standings) -> _Verdict:
    chosen, table = standings.recommended, standings.table
    if chosen is None:
        return _Verdict("there is no result to recommend from")
    alone = standings.challenger is None
    if standings.outcome == "miss":
        shortfall = standings.report.shortfall(chosen)
        detail = f": the nearest miss is {_named(chosen)}{_tuned(chosen)}, with {shortfall}"
        reason = "No matching method has a result." if alone else ""
        return _Verdict("no method met the requirement", detail, reason)
    if standings.outcome == "method":
        shortfall = standings.report.shortfall(table.baseline) if table.baseline else ""
        reason = f"The plain model misses the requirement, with {shortfall}." if shortfall else ""
        return _Verdict(f"use {_named(chosen)}", _tuned(chosen), reason)
    if alone:
        return _Verdict("no matching method has a result")
    if table.manifest.seeds == 1:
        reason = "One seed cannot test a gain on validation: run several to find one."
        return _Verdict("the plain model does as well", ", as far as one seed can show", reason)
    limited = any(map(standings.report.shortfall, standings.validation_order))
    rivals = "no method that meets the requirement" if limited else "no method"
    detail = f": {rivals} is significantly better on validation"
    return _Verdict("the plain model does as well", detail)


def _named(row: Row) -> str:
    if row.role == "baseline":
        return f"the plain model ({row.label})"
    if slack.size(row):
        return f"{row.label} at slack {slack.size(row)}"
    weight = row.mean("weight")
    return f"{row.label} at weight {weight.value:.3g}" if weight.count else row.label


def _tuned(row: Row) -> str:
    values = [
        f"{name.partition('.')[2].replace('_', ' ')} {value:.3g}"
        for name, value in row.hyperparameters.items()
        if name not in ("method.weight", "method.delta")
    ]
    if slack.size(row) and row.mean("weight").count:
        values.insert(0, f"final weight {row.mean('weight').value:.3g}")
    return f" ({', '.join(values)})" if values else ""


def _columns(standings: Standings, *rows: Row) -> list[Column]:
    return [c for c in standings.report.headline() if all(r.mean(c.name).count for r in rows)]


def _scores(standings: Standings, row: Row) -> list[str]:
    return [
        f"{inline(column.title)} {with_margin(held_out.score(standings.report, row, column))}"
        for column in _columns(standings, row)
    ]


def _changes(standings: Standings, row: Row) -> list[str]:
    baseline = standings.table.baseline
    if baseline is None or baseline is row:
        return []
    changes = []
    for column in _columns(standings, row, baseline):
        gain = held_out.gain(standings.report, row, baseline, column)
        if gain.over_seeds.count:
            size, title = with_margin(gain).lstrip("-"), inline(column.title)
            if column.better == "higher":
                changes.append(f"{'costs' if gain.value < 0 else 'gains'} {size} in {title}")
            else:
                changes.append(f"{'raises' if gain.value < 0 else 'lowers'} {title} by {size}")
    return changes


def _on_test(standings: Standings, row: Row) -> str:
    titles: dict[str, list[str]] = {}
    for column in _columns(standings, row):
        scope = held_out.score(standings.report, row, column).scope
        titles.setdefault(scope, []).append(inline(column.title))
    if not titles:
        return ""
    scopes = [
        (f"95% over {scope}" if scope else "no interval from one seed")
        + (f" for {listed(some)}" if len(titles) > 1 else "")
        for scope, some in titles.items()
    ]
    scores = listed(_scores(standings, row))
    return f"On the test split {row.label} has {scores} ({'; '.join(scopes)})."


def _against_plain(standings: Standings) -> str:
    baseline, row = standings.table.baseline, standings.challenger
    if baseline is None:
        return "The plain model has no result, so the cost is unknown."
    if row is None or not (changes := _changes(standings, row)):
        return ""
    if row is standings.recommended:
        return f"Against the plain model ({baseline.label}) it {listed(changes)}."
    return f"The best method on validation, {_named(row)}, {listed(changes)}."


def _doubt(standings: Standings) -> str:
    """Where the test split disagrees with the choice."""
    ranks, baseline, row = standings.ranks, standings.table.baseline, standings.challenger
    if row is None or baseline is None or row not in ranks or baseline not in ranks:
        return ""
    if standings.outcome == "method" and ranks[row] >= ranks[baseline]:
        return f"That does not confirm the gain: {row.label} ranks no higher than {baseline.label}."
    if standings.outcome == "baseline" and ranks[row] < ranks[baseline]:
        gain = held_out.gain(
            standings.report, row, baseline, standings.deciding_column(row, baseline)
        )
        if gain.value > gain.margin():
            return "That gain is clear on the test split, but a choice may not rest on test data."
    return ""


def _unknown(standings: Standings) -> str:
    titles = [inline(c.title) for c in standings.report.headline() if standings.table.lacks(c)]
    return f"From these results {listed(titles)} cannot be known." if titles else ""


def _slacks(standings: Standings) -> list[str]:
    chosen = standings.recommended
    others = [r.label for r in standings.table.contestants if r is not chosen and slack.missed(r)]
    return [
        slack.explanation(chosen) if chosen else "",
        sentence(f"Slack not met on validation: {listed(others)}") if others else "",
    ]


def _unfinished(standings: Standings) -> str:
    rows = [row for row in standings.table.rows if row.competes]
    labels = [row.label for row in rows if row.status not in ("ok", "skipped")]
    return f"Left out as unfinished: {listed(labels)}." if labels else ""
