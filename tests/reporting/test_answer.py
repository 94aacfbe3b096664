"""The four answers, their next steps and intervals, slacks, and figures that cannot be known."""

import math
import re
from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

from dmharness.records import BLOCKS
from dmharness.reporting import mean, results, tables, testing
from dmharness.reporting.answer import answer, as_paragraph, in_brief
from dmharness.reporting.contract import TaskReport, proportion_error
from dmharness.reporting.document import plain
from dmharness.reporting.standings import Standings


class Demanding(TaskReport):
    def shortfall(self, row):
        fairness = row.mean("validation_fairness").value
        return f"a fairness of {fairness:g} against the required 0.9" if fairness < 0.9 else ""

    def doubt(self, row):
        return "a fairness near 0.9" if row.mean("validation_fairness").value < 0.92 else ""

    def rows_to_settle(self, row):
        return 3.0 if row.role == "baseline" else 5.0


@pytest.fixture
def judge(tmp_path):
    def judge(runs, seeds=3, columns=("accuracy",), trials=None):
        table = testing.table("toy", dict.fromkeys(columns, "higher"), runs, trials, folds=3)
        return Standings(Demanding(results.load(testing.store(tmp_path, table, seeds=seeds))[1][0]))

    return judge


def run(accuracy, fairness, score, **more):
    return {"accuracy": accuracy, "validation_fairness": fairness, "selection_score": score, **more}


def text(standings):
    return plain(as_paragraph(answer(standings)))


def lines(standings):
    return list(map(plain, answer(standings)))


def by_block(error):
    """Changes without each block whose jackknife standard error is `error`."""
    return error / math.sqrt(BLOCKS - 1) * (-1.0) ** np.arange(BLOCKS)


def blocked(accuracy, fairness, score, error=0.0, **more):
    """A run of format 2, whose validation score has that error from the rows."""
    jackknife = testing.jackknife(selection_score=by_block(error), accuracy=by_block(0.01))
    saved = {"accuracy": accuracy + 0.005, "members": 3, "jackknife": jackknife}
    saved["selection_score"] = float(np.mean(score))
    return run(accuracy, fairness, score, jackknife=jackknife, saved=saved, **more)


def test_the_answer_to_use_a_method_describes_the_saved_model_and_its_cost(judge):
    standings = judge({"erm": blocked(0.9, 0.4, 1), "a": blocked(0.8, 0.95, 0, weight=12.345)})
    margin = 0.01 * stats.t.ppf(0.975, BLOCKS - 1)
    assert (standings.outcome, standings.requirement_met) == ("method", True)
    assert lines(standings)[:3] == [
        "For toy on toy, use a at weight 12.3.",
        f"The saved model, an average of 3 folds, has accuracy 0.8050 ± {margin:.4f} on the test "
        "split (95% intervals).",
        "Against the plain model (erm) it costs 0.1000 ± 0.0000 in accuracy. The plain model "
        "misses the requirement, with a fairness of 0.4 against the required 0.9.",
    ]
    assert lines(standings)[-1] == "Next, give the saved model new rows with dmharness predict."


def test_a_method_that_meets_what_the_plain_model_misses_is_the_answer_with_one_seed(judge):
    standings = judge({"erm": run(0.9, 0.4, 1), "a": run(0.8, 0.95, 0)}, seeds=1)
    assert text(standings).startswith("For toy on toy, use a. Its run has accuracy 0.8000 ± 0.0351")


def test_a_significant_gain_that_breaks_the_requirement_does_not_unseat_the_plain_model(judge):
    standings = judge({"erm": run(0.8, 0.95, 0), "a": run(0.9, 0.5, 1)})
    assert (standings.outcome, standings.recommended.method) == ("baseline", "erm")
    assert "the plain model does as well: it meets the requirement, and no" in text(standings)
    assert "is a, with accuracy 0.9000 ± 0.0263; it misses the requirement." in text(standings)


def test_the_plain_model_does_as_well_only_if_a_gain_worth_having_is_excluded(judge):
    def against(error):
        return judge({"erm": blocked(0.8, 1, 0.8), "a": blocked(0.8, 1, 0.801, error)})

    sure = against(0.002)
    assert lines(sure)[0].endswith(
        "the plain model does as well: no listed row gains as much as 0.0080 in the selection "
        "score, with 95% confidence."
    )
    assert lines(sure)[-1].endswith("dmharness predict.")
    unsure = against(0.01)
    assert (unsure.outcome, unsure.recommended.method) == ("unclear", "erm")
    assert "cannot tell whether a beats the plain model, which is saved" in lines(unsure)[0]
    # The margin of 0.021 must shrink to 0.007, which takes 8.9 times the 600 rows.
    assert lines(unsure)[-1] == (
        "About 4,800 more training rows would probably settle that. More seeds alone would not."
    )


def test_the_seeds_that_are_asked_for_do_settle_it(judge):
    def against(seeds):
        noise = np.resize([1.0, -1.0], seeds) / 100
        runs = {"erm": blocked(0.8, 1, 0.8), "a": blocked(0.8, 1, 0.8 + noise, 0.001)}
        return judge(runs, seeds)

    assert against(4).outcome == "unclear"
    wanted = int(re.fullmatch(r"About (\d+) seeds would settle it.", lines(against(4))[-1])[1])
    assert wanted < 30
    assert against(wanted + wanted % 2).outcome == "baseline"


def test_without_results_by_row_no_number_of_seeds_is_promised_to_suffice(judge):
    standings = judge({"erm": run(0.8, 1, 0.8), "a": run(0.8, 1, [0.79, 0.8, 0.81])})
    assert lines(standings)[-1].endswith("seeds to settle, and perhaps more rows.")


def test_one_seed_cannot_tell_however_large_the_gain(judge):
    standings = judge({"erm": run(0.6, 1, 0), "a": run(0.9, 1, 1)}, seeds=1)
    assert (standings.outcome, standings.recommended.method) == ("unclear", "erm")
    assert "is a, with accuracy 0.9000" in text(standings)
    assert lines(standings)[-1].startswith("To settle it, first run 3 seeds")


@pytest.mark.parametrize(
    ("erm", "method", "saved", "met", "opening", "rows"),
    [
        (
            (0.5, 1),
            (0.91, 0),
            "a",
            None,
            "anything meets the requirement. The likeliest is a",
            2400,
        ),
        ((0.91, 1), (0.95, 1), "a", True, "a is needed. It meets the requirement, but the", 1200),
        ((0.95, 1), (0.91, 2), "erm", True, "a meets the requirement, with a fairness near", 2400),
    ],
)
def test_a_requirement_in_doubt_is_named_with_the_rows_that_would_settle_it(
    judge, erm, method, saved, met, opening, rows
):
    standings = judge({"erm": blocked(0.8, *erm), "a": blocked(0.8, *method)})
    assert (standings.outcome, standings.recommended.method) == ("unclear", saved)
    assert standings.requirement_met is met
    assert lines(standings)[0].startswith(f"For toy on toy, cannot tell whether {opening}")
    assert lines(standings)[-1].startswith(
        f"About {rows:,} more training rows would probably settle that."
    )


def test_the_answer_admits_a_row_that_is_better_on_the_test_split(judge):
    standings = judge({"erm": run(0.6, 1, 1), "a": run(0.7, 1, 3), "b": run(0.9, 1, 2)})
    assert standings.recommended.method == "a"
    assert "On the test split b is better, but a choice may not rest on" in text(standings)
    assert "does not confirm" not in text(standings)


@pytest.mark.parametrize(("saved", "is_confirmed"), [(0.9, True), (0.6, False)])
def test_the_saved_models_say_whether_the_test_split_confirms_a_gain(judge, saved, is_confirmed):
    def row(runs, score, saved):
        return run(runs, 1, score, saved=run(saved, 1, score, members=3))

    unsteady = [0.95, 0.6, 0.7] if is_confirmed else 0.9
    standings = judge({"erm": row(0.7, 1, 0.7), "a": row(unsteady, 2, saved)})
    assert ("does not confirm" not in text(standings)) == is_confirmed


def test_a_clear_gain_is_confirmed_even_where_many_rows_make_the_places_equal(judge):
    noise = np.array([0.02, -0.02, 0])
    others = {f"m{i}": run(0.75 + 5 * noise, 1, 0) for i in range(6)}
    standings = judge({"erm": run(0.7, 1, 1), "a": run(0.8 + noise, 1, 2), **others})
    assert set(standings.places.values()) == {1}
    assert "does not confirm" not in text(standings)


@pytest.mark.parametrize(
    ("erm", "nearest"), [(0.4, "b at weight 2"), (0.89, "the plain model (erm)")]
)
def test_if_nothing_meets_the_requirement_the_nearest_miss_is_named(judge, erm, nearest):
    runs = {
        "erm": run(0.9, erm, erm),
        "a": run(0.99, 0.6, 0.6),
        "b": run(0.8, 0.84, 0.84, weight=2),
    }
    standings = judge(runs)
    expected = (
        f"no method met the requirement: the nearest miss is {nearest}, with a fairness of "
        f"{max(erm, 0.84)} against the required 0.9"
    )
    assert expected in text(standings)
    assert (standings.outcome, standings.requirement_met) == ("miss", False)
    assert lines(standings)[-1].startswith("Next, loosen the requirement")
    headline, model = in_brief([standings]).rows[0][1:3]
    assert (plain(headline), model in nearest) == ("no method met the requirement", True)
    assert standings.recommended.method in nearest


def test_intervals_cover_the_population_value_although_seeds_share_the_test_set():
    random = np.random.default_rng(0)
    means = random.binomial(500, 0.8, (1000, 1)) / 500 + random.normal(0, 0.005, (1000, 5))
    seeds = [mean(values) for values in means]
    both = [replace(m, sampling_error=math.sqrt(m.value * (1 - m.value) / 500)) for m in seeds]
    assert np.mean([abs(m.value - 0.8) <= m.margin() for m in seeds]) < 0.4
    assert 0.93 < np.mean([abs(m.value - 0.8) <= m.margin() for m in both]) < 0.98


def test_a_perfect_score_on_few_rows_still_has_an_interval(judge):
    row = judge({"erm": run(1.0, 1, 0)}).table.baseline
    wilson = stats.binomtest(20, 20).proportion_ci(method="wilson")
    assert 1.96 * proportion_error(row, "accuracy", 20) == pytest.approx(1 - wilson.low, rel=0.3)


def test_the_answer_says_what_each_interval_covers(judge):
    runs = {"erm": run(0.8, 1, 0, other=[0.1, 0.2, 0.3])}
    standings = judge(runs, columns=("accuracy", "other"))
    assert "(95% intervals, over the seeds alone for other)" in text(standings)
    assert tables.results(standings).notes[0].endswith("cover the test rows only for accuracy.")
    assert "interval" not in lines(judge(runs | {"erm": run(1, 1, 0, other=1)}, 1, ("other",)))[1]


def test_slacks_are_shown_and_a_missed_one_is_explained(judge):
    missed = {"delta_met": [1, 0, 0], "excess": [0.0, 0.03, 0.05], "weight": [40, 100, 100]}
    runs = {
        "erm": run(0.7, 1, 0),
        "tight": run(0.9, 1, 2, delta=0.01, **missed),
        "loose": run(0.8, 1, 1, delta=0.5, delta_met=1, weight=0.1),
        "zero": run(0.75, 1, 1, delta=0, **missed),
    }
    standings = judge(runs)
    explanation = (
        "The slack of 0.01 for tight was not met in 2 of 3 seeds: on validation the divergence "
        "stayed 0.04 above chance, at a final weight of 100."
    )
    table = tables.results(standings)
    assert "use tight at slack 0.01." in text(standings)
    assert {explanation, "Slack not met on validation: zero."} < set(lines(standings))
    slacks = [row[table.header.index("Slack")] for row in table.rows]
    assert slacks == ["0.01, not met‡", "0.5, met", "0, not met‡", "none"]
    assert f"‡ {explanation}" in table.notes
    assert plain(tables.overviews([standings])[0].rows[1][1]) == "0.9000 (1‡)"
    assert plain(in_brief([standings]).rows[0][2]).endswith("slack not met")
    assert "Slack" not in tables.results(judge({"erm": runs["erm"]})).header


def test_a_figure_that_cannot_be_known_is_named_and_nothing_is_ranked_on_it(judge):
    runs = {"erm": run(0.9, 1, 0, mmd=0.2), "a": run(0.8, 1, 1, mmd=0.1)}
    standings = judge(runs, columns=("target", "accuracy"), trials=runs)
    table = tables.results(standings)
    assert "use a." in text(standings)
    assert "target cannot be known" in text(standings)
    assert [(row[0], row[2]) for row in table.rows] == [("unranked", "unknown")] * 2
    assert "Not ranked" in table.caption
    assert any(note.startswith("target is unknown: ") for note in table.notes)
    assert [len(figure.panels[0]) for figure in standings.report.figures()] == [1]
    assert len(standings.report.divergence_figure().panels) == 1
