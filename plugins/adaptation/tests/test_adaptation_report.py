import pytest
from dmharness.plugins.adaptation.dmharness_adaptation.report import AdaptationReport

from dmharness.reporting import results, testing
from dmharness.reporting.answer import answer, as_paragraph
from dmharness.reporting.document import plain
from dmharness.reporting.standings import Standings


def run(target, score):
    accuracies = {"target_accuracy": target, "source_accuracy": 0.9}
    return {**accuracies, "oracle_score": target, "selection_score": score}


@pytest.fixture
def standings(tmp_path):
    runs = {
        "erm": run(0.7, 1.0),
        "a": run(0.8, 1.2),
        "b": run(0.9, 1.1),
        ("a", "oracle"): run(0.85, 1.3),
        ("target-trained", "oracle"): run(0.99, 2.0),
    }
    columns = {"target_accuracy": "higher", "source_accuracy": "higher"}
    table = testing.table("adaptation", columns, runs, test_rows={"z": 900, "a": 100})
    return Standings(AdaptationReport(results.load(testing.store(tmp_path, table))[1][0]))


def test_target_labels_never_recommend_and_their_worth_is_stated(standings):
    assert standings.recommended.label == "a"
    assert [row.label for row in standings.places] == ["b", "a", "erm"]
    assert "runs would average 0.8500 (a gain of +0.0500 ± 0.0000)" in plain(
        as_paragraph(answer(standings))
    )


@pytest.mark.parametrize(("trust", "is_said"), [(0.0, True), (1.0, False)])
def test_the_answer_says_when_overlapping_classes_limit_the_choice(tmp_path, trust, is_said):
    runs = {"erm": run(0.7, 1.0) | {"neighbour_trust": trust}}
    columns = {"target_accuracy": "higher", "source_accuracy": "higher"}
    table = testing.table("adaptation", columns, runs, test_rows={"z": 900, "a": 100})
    standings = Standings(AdaptationReport(results.load(testing.store(tmp_path, table))[1][0]))
    assert ("The classes overlap" in plain(as_paragraph(answer(standings)))) == is_said


def test_each_accuracy_has_the_sampling_error_of_its_own_domain(standings):
    scores = (standings.score(standings.recommended, c) for c in standings.table.record.columns)
    binomial = [(0.8 * 0.2 / 100) ** 0.5, (0.9 * 0.1 / 900) ** 0.5]
    assert [score.sampling_error for score in scores] == pytest.approx(binomial)
