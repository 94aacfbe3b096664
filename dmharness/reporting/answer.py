"""The sentences that open the leaderboard: what to use, and what it gains or costs."""

from dmharness.reporting.document import Strong, Text
from dmharness.reporting.results import Row
from dmharness.reporting.standings import Standings
from dmharness.reporting.statistics import mean
from dmharness.reporting.wording import inline, listed, number, with_margin


def answer(standings: Standings) -> Text:
    verdict, *details = _sentences(standings)
    return f"For {standings.title}, ", Strong(verdict), " ".join([".", *filter(None, details)])


def _sentences(standings: Standings) -> list[str]:
    table, chosen = standings.table, standings.recommended
    methods = [row for row in standings.validation_order if row.role == "method"]
    unfinished = [r.label for r in table.rows if r.competes and r.status not in ("ok", "skipped")]
    left_out = f"Left out as unfinished: {listed(unfinished)}." if unfinished else ""
    if chosen is None:
        return ["there is no result to recommend from", left_out]

    if not methods:
        opening = ["no matching method has a result", _on_test(standings, chosen)]
    elif table.baseline not in standings.validation_order or table.manifest.seeds < 2:
        lack = "one seed" if table.baseline else "no baseline"
        opening = [
            f"{chosen.label} leads on validation",
            f"With {lack}, a gain over no matching cannot be tested.",
            _on_test(standings, chosen if chosen in methods else methods[0]),
        ]
    elif chosen.role == "baseline":
        opening = [
            "no method beats no matching",
            f"None is significantly better on validation; the best of them is {methods[0].label}.",
            _on_test(standings, methods[0]),
        ]
    else:
        opening = [f"use {chosen.label}", _on_test(standings, chosen), _doubt(standings, chosen)]
    return [*opening, standings.report.caveat(chosen), left_out]


def _doubt(standings: Standings, row: Row) -> str:
    ranks, baseline = standings.ranks, standings.table.baseline
    if row in ranks and baseline in ranks and ranks[row] >= ranks[baseline]:
        return f"That does not confirm the gain: {row.label} ranks no higher than {baseline.label}."
    return ""


def _on_test(standings: Standings, row: Row) -> str:
    baseline = standings.table.baseline
    columns = [column for column in standings.report.headline() if row.mean(column.name).count]
    if not columns:
        return f"The test metrics of {row.label} are undefined."
    if baseline is None or baseline is row:
        scores = [
            f"{inline(column.title)} {with_margin(row.mean(column.name))}" for column in columns
        ]
        return f"On the test split {row.label} has {listed(scores)}."
    changes = []
    for column in columns:
        before, after = (number(each.mean(column.name).value) for each in (baseline, row))
        change = mean(row.values(column.name) - baseline.values(column.name))
        paired = f" ({with_margin(change, '+')})" if change.count else ""
        changes.append(f"{inline(column.title)} from {before} to {after}{paired}")
    return f"On the test split, going from {baseline.label} to {row.label} takes {listed(changes)}."
