"""A table's answer in a few plain lines: the verdict, the saved model, and what to do next."""

import math
from collections.abc import Iterator, Sequence

from dmharness.records import Column
from dmharness.reporting.document import Span, Strong, Table, Text, inline, listed, sentence
from dmharness.reporting.recommendation import Choice, validation_gain
from dmharness.reporting.results import Row
from dmharness.reporting.standings import Standings, advantage
from dmharness.reporting.statistics import Mean, number, roughly, with_margin
from dmharness.text import counted

ENOUGH_SEEDS = 5
LEAST_GROWTH = 1.5
"""Fewer rows than this many times today's would mostly give the same answer again."""
Lines = list[tuple[Span, ...]]


def answer(standings: Standings) -> Lines:
    table, choice = standings.table, standings.choice
    headline, detail = _verdict(standings)
    lines: list[str] = []
    if choice:
        lines += [*_about_the_model(standings, choice), *_about_others(standings, choice)]
    chosen = choice and choice.row
    if others := [r.label for r in table.contestants if r is not chosen and r.slack_misses]:
        lines.append(sentence(f"Slack not met on validation: {listed(others)}"))
    if left := [r.label for r in table.rows if r.competes and r.status not in ("ok", "skipped")]:
        lines.append(f"Left out as unfinished: {listed(left)}.")
    lines.append(_next_step(standings, choice) if choice else "")
    opening = f"For {standings.title}, ", Strong(headline), f"{detail}."
    return [opening, *((line,) for line in lines if line)]


def as_paragraph(lines: Lines) -> Text:
    return tuple(span for line in lines for span in (" ", *line))[1:]


def in_brief(board: Sequence[Standings]) -> Table:
    """Give each table's answer as one row, for a leaderboard with too many to read as sentences."""
    rows: list[list[Text]] = []
    for standings in board:
        headline, chosen = _verdict(standings)[0], standings.recommended
        model = scores = changes = ""
        if chosen:
            model = chosen.label + (", slack not met" if chosen.slack_misses else "")
            scores, is_plain = "; ".join(_scores(standings, chosen)), chosen.role == "baseline"
            changes = "none" if is_plain else "; ".join(_changes(standings, chosen))
        cells = (each or "unknown" for each in (model, scores, changes))
        rows.append([standings.title, Strong(headline), *cells])
    caption = "What to use for each table, chosen on validation, with 95% intervals."
    header = ["Table", "Answer", "Model", "On the test split", "Change from the plain model"]
    return Table("answers", caption, header, rows)


def missed_slack(row: Row) -> str:
    """Explain how the row missed its slack, if it did."""
    if not row.slack_misses:
        return ""
    seeds = row.values("delta_met") == 0
    excess, weight = (row.values(column)[seeds].mean() for column in ("excess", "weight"))
    at_weight = "" if math.isnan(weight) else f", at a final weight of {weight:.3g}"
    return (
        f"The slack of {row.slack} for {row.label} was not met in {row.slack_misses} of "
        f"{counted(len(row.runs), 'seed')}: on validation the divergence stayed {excess:.3g} above "
        f"chance{at_weight}."
    )


def _verdict(standings: Standings) -> tuple[str, str]:
    """Return the headline, and the rest of its sentence."""
    choice, report = standings.choice, standings.report
    if choice is None:
        return "there is no result to recommend from", ""
    row, challenger, baseline = choice.row, choice.challenger, standings.table.baseline
    if choice.outcome == "miss":
        nearest = f"{_named(row)}, with {report.shortfall(row)}"
        return "no method met the requirement", f": the nearest miss is {nearest}"
    if choice.outcome == "method":
        kind = ", a rival that matches no distributions" if row.role == "rival" else ""
        return f"use {_named(row)}", kind
    if choice.in_doubt:
        return "cannot tell", _doubt(standings, row, choice.in_doubt)
    if challenger is None or baseline is None or choice.gain is None:
        if any(each.listed and each is not row for each in standings.validation_order):
            reason = "it meets the requirement, and no other listed row does"
            return "the plain model does as well", f": {reason}"
        return "no matching method has a result", ", so the plain model is saved"
    worth, title = number(report.worthwhile_gain(baseline)), report.gain_title(baseline)
    if choice.outcome == "baseline":
        reason = f"no listed row gains as much as {worth} in {title}, with 95% confidence"
        return "the plain model does as well", f": {reason}"
    gain = f"its gain in {title} on validation is {with_margin(choice.gain, '+')}"
    return "cannot tell", (
        f" whether {challenger.method} beats the plain model, which is saved: {gain}, and {worth} "
        "would be worth having"
    )


def _doubt(standings: Standings, chosen: Row, in_doubt: Row) -> str:
    """Complete "cannot tell", where a row may or may not meet the requirement."""
    if in_doubt is chosen:
        return f" whether anything meets the requirement. The likeliest is {_named(chosen)}"
    doubt = standings.report.doubt(in_doubt)
    if in_doubt.role == "baseline":
        return (
            f" whether {_named(chosen)} is needed. It meets the requirement, but the plain model "
            f"may do so too, with {doubt}"
        )
    return (
        f" whether {_named(in_doubt)} meets the requirement, with {doubt}. It scores better than "
        "the plain model, which does meet it and is saved"
    )


def _about_the_model(standings: Standings, choice: Choice) -> Iterator[str]:
    row, table, report = choice.row, standings.table, standings.report
    if scores := listed(_scores(standings, row)):
        yield f"{_subject(row)} {scores} on the test split{_coverage(standings, row)}."
    if unknown := [inline(c.title) for c in report.headline() if table.lacks(c)]:
        yield f"From these results {listed(unknown)} cannot be known."
    yield " ".join(filter(None, [report.assurance(row), report.refuted(row)]))
    if table.baseline is None:
        yield "The plain model has no result, so the cost is unknown."
    elif row is not table.baseline and (changes := listed(_changes(standings, row))):
        missing = report.shortfall(table.baseline) if choice.outcome == "method" else ""
        missing = missing and f" The plain model misses the requirement, with {missing}."
        yield f"Against the plain model ({table.baseline.method}) it {changes}.{missing}"
    yield " ".join(filter(None, [*row.caveats, report.caveat(row), missed_slack(row)]))
    yield _disagreement(standings, choice)


def _subject(row: Row) -> str:
    if row.saved is None:
        return "Its runs average" if len(row.runs) > 1 else "Its run has"
    if (members := row.saved.mean("members").value) > 1:
        return f"The saved model, an average of {members:.0f} folds, has"
    return "The saved model has"


def _coverage(standings: Standings, row: Row) -> str:
    """Say what the intervals of the row's scores are, and which of them leave the test rows out."""
    scores = {title: standings.score(row.saved or row, c) for title, c in _columns(standings)}
    scores = {title: score for title, score in scores.items() if not math.isnan(score.total_error)}
    narrow = [title for title, score in scores.items() if math.isnan(score.sampling_error)]
    if not narrow:
        return " (95% intervals)" if scores else ""
    which = "" if len(narrow) == len(scores) else f" for {listed(narrow)}"
    return f" (95% intervals, over the seeds alone{which})"


def _about_others(standings: Standings, choice: Choice) -> Iterator[str]:
    methods = [row for row in standings.validation_order if row.role == "method"]
    if not methods:
        # Otherwise the verdict has said so.
        is_listed = any(row.role == "method" for row in standings.table.rows)
        if choice.challenger or choice.row.role == "rival":
            yield f"No matching method {'has a result' if is_listed else 'was listed'}."
    elif methods[0] is not choice.row:
        yield f"The best matching method on validation is {_in_short(standings, methods[0])}."
    elif len(methods) > 1 and choice.outcome == "method":
        yield f"Of the {len(methods)} matching methods, {choice.row.method} is best on validation."
    if rival := _leading_rival(standings):
        lead = (
            "does better"
            if _wins(standings, rival)
            else "leads on validation, though not significantly"
        )
        yield " ".join([f"A rival {lead}: {_in_short(standings, rival)}.", *rival.caveats])


def _leading_rival(standings: Standings) -> Row | None:
    """Return the unlisted rival that would have been chosen if the spec had listed it."""
    choice = standings.open_choice
    return choice.row if choice and standings.choice and not choice.row.listed else None


def _wins(standings: Standings, rival: Row) -> bool:
    chosen, report = standings.recommended, standings.report
    if chosen is None or not (report.meets(rival) and report.meets(chosen)):
        return bool(report.meets(rival))
    pair = (rival.saved, chosen.saved) if rival.saved and chosen.saved else (rival, chosen)
    return validation_gain(report, *pair).interval()[0] > 0


def _next_step(standings: Standings, choice: Choice) -> str:
    steps, folds = [], standings.table.record.folds
    if rival := _leading_rival(standings):
        steps.append(f"To save that rival, add {rival.method} to the spec's methods.")
    if choice.outcome == "unclear":
        advice = _to_settle(standings, choice)
        steps.append(f"Otherwise, {inline(advice)}" if rival else advice)
    elif choice.outcome == "miss" and not rival:
        steps.append("Next, loosen the requirement, or try more methods or more trials.")
    elif choice.row.saved and (seeds := standings.table.manifest.seeds) < folds:
        steps.append(
            f"This rests on {seeds} of {folds} folds: before you rely on it, run {folds} seeds."
        )
    elif choice.row.saved and not rival:
        steps.append("Next, give the saved model new rows with dmharness predict.")
    return " ".join(steps)


def _to_settle(standings: Standings, choice: Choice) -> str:
    """Say how many more seeds or rows would decide an open answer."""
    record, seeds, report = standings.table.record, standings.table.manifest.seeds, standings.report
    baseline = standings.table.baseline
    if seeds < record.folds or seeds == 1:
        wanted = record.folds or ENOUGH_SEEDS
        return f"To settle it, first run {wanted} seeds, whose folds cover all the training rows."
    if choice.in_doubt or choice.gain is None or baseline is None:
        factor = report.rows_to_settle(choice.in_doubt or choice.row)
    else:
        gain, worth = choice.gain, report.worthwhile_gain(baseline)
        # The interval must shrink until it leaves out either zero or the gain worth having.
        distance = max(gain.value, worth - gain.value)
        factor = (gain.margin() / distance) ** 2 if distance > 0 else math.inf
        if factor > 0 and (enough := gain.seeds_to_reach(gain.total_error / math.sqrt(factor))):
            wanted_seeds = roughly(max(2 * seeds, enough))
            if math.isnan(gain.sampling_error):
                return f"It would take about {wanted_seeds} seeds to settle, and perhaps more rows."
            return f"About {wanted_seeds} seeds would settle it."
    rows = sum(record.validation_rows.values()) * (record.folds or ENOUGH_SEEDS)
    if not (rows and math.isfinite(factor)):
        return "More rows would settle it, and more seeds would not."
    more = roughly(rows * (max(factor, LEAST_GROWTH) - 1))
    return (
        f"About {more} more training rows would probably settle that. More seeds alone would not."
    )


def _named(row: Row) -> str:
    if row.role == "baseline":
        return f"the plain model ({row.method})"
    if row.slack:
        return f"{row.method} at slack {row.slack}"
    weight = row.mean("weight")
    return f"{row.method} at weight {weight.value:.3g}" if weight.count else row.method


def _in_short(standings: Standings, row: Row) -> str:
    verdicts = {
        True: "",
        None: "; it may miss the requirement",
        False: "; it misses the requirement",
    }
    scores = listed(_scores(standings, row)[:2])
    return _named(row) + (scores and f", with {scores}") + verdicts[standings.report.meets(row)]


def _columns(standings: Standings) -> list[tuple[str, Column]]:
    return [(inline(column.title), column) for column in standings.report.saved_columns()]


def _scores(standings: Standings, row: Row) -> list[str]:
    scores = ((title, standings.score(row.saved or row, c)) for title, c in _columns(standings))
    return [f"{title} {with_margin(score)}" for title, score in scores if score.count]


def _changes(standings: Standings, row: Row) -> list[str]:
    if (baseline := standings.table.baseline) is None:
        return []
    pair = (row.saved, baseline.saved) if row.saved and baseline.saved else (row, baseline)
    gains = ((title, c, standings.gain(*pair, c)) for title, c in _columns(standings)[:2])
    return [_change(title, column, gain) for title, column, gain in gains if gain.count]


def _change(title: str, column: Column, gain: Mean) -> str:
    size = with_margin(gain.mirrored() if gain.value < 0 else gain)
    if column.better == "higher":
        return f"{'costs' if gain.value < 0 else 'gains'} {size} in {title}"
    return f"{'raises' if gain.value < 0 else 'lowers'} {title} by {size}"


def _disagreement(standings: Standings, choice: Choice) -> str:
    """Say so if the test split disagrees with the choice."""
    better_than, chosen, baseline = standings.better_than, choice.row, standings.table.baseline
    if chosen not in better_than:
        return ""
    if choice.outcome == "method" and baseline and not _is_confirmed(standings, chosen, baseline):
        title = inline(standings.deciding_column(chosen, baseline).title)
        return f"The test split does not confirm that it beats the plain model in {title}."
    ahead = [row for row in better_than[chosen] if row is not _leading_rival(standings)]
    if not ahead or standings.table.manifest.seeds == 1:
        return ""
    return f"On the test split {ahead[0].label} is better, but a choice may not rest on test data."


def _is_confirmed(standings: Standings, chosen: Row, baseline: Row) -> bool:
    """This one test was fixed on validation, so unlike the places it needs no correction."""
    order = standings.order
    if baseline not in order:
        return True
    if order[chosen][0] != order[baseline][0]:
        return order[chosen] < order[baseline]
    column = standings.deciding_column(chosen, baseline)
    # The answer prints the saved models' gain, in which the search's luck has no part.
    printed = (each for each in standings.report.saved_columns() if each.title == column.title)
    if chosen.saved and baseline.saved and (same := next(printed, None)):
        gain = standings.gain(chosen.saved, baseline.saved, same)
    else:
        gain = advantage(chosen, baseline, column)
    least = gain.interval()[0]
    return (gain.value if math.isnan(least) else least) > 0
