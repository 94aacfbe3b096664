"""The options `metric`, `metric_options` and `costs`, and the thresholds that serve them."""

import re
import subprocess
import sys
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
import pytest
from scipy.special import logit
from sklearn import metrics as reference

import dmharness
from dmharness import Data, Domain, Predictions, Rows
from dmharness.data.splitting import prepare
from dmharness.errors import DataError, SpecError

TASKS = ("fairness", "calibration", "adaptation")


def forecasts(classes=2, count=3000, seed=0):
    """Calibrated logits, with a last class that is rare."""
    generator = np.random.default_rng(seed)
    logits = generator.normal(size=(count, classes)) - 2 * (np.arange(classes) == classes - 1)
    labels = (logits + generator.gumbel(size=logits.shape)).argmax(1)
    return Predictions(logits, logits, logits, labels, 0 * labels)


def data_of(labels, weights=None, own=True):
    rows = Rows(np.zeros((len(labels), 1), np.float32), labels, weights=weights)
    names = tuple(map(str, np.unique(labels))) if labels.dtype.kind == "i" else ()
    return Data(names, Domain("own", rows, rows), reading={"keys": {}} if own else {})


@pytest.fixture
def decision_of(cell_of):
    def decision_of(data=None, **options):
        task = {"task": "calibration", "dataset": "toy", **options}
        return cell_of("erm", task).table.options.values.decision(data)

    return decision_of


@pytest.mark.parametrize(
    ("classes", "name", "options", "expected"),
    [
        (2, "accuracy", None, reference.accuracy_score),
        (3, "Balanced Accuracy", None, reference.balanced_accuracy_score),
        *((2, name, None, reference.f1_score) for name in ("f1", "f1_score", "BinaryF1Score")),
        *((2, name, None, reference.matthews_corrcoef) for name in ("MCC", "matthews_corrcoef")),
        (2, "precision", None, reference.precision_score),
        (2, "fbeta_score", {"beta": 2.0}, partial(reference.fbeta_score, beta=2)),
        (2, "fbeta_score", {"beta": 2}, partial(reference.fbeta_score, beta=2)),
        (2, "hamming_distance", None, reference.hamming_loss),
        (3, "cohen_kappa", None, reference.cohen_kappa_score),
        (3, "MulticlassF1Score", None, partial(reference.f1_score, average="macro")),
        (3, "f1", {"average": "weighted"}, partial(reference.f1_score, average="weighted")),
    ],
)
def test_a_metric_of_decisions_equals_scikit_learns(decision_of, classes, name, options, expected):
    rows = forecasts(classes)
    decision = decision_of(data_of(rows.labels), metric=name, metric_options=options).fitted(rows)
    decided = decision.classes(rows.logits)
    assert decision.value(rows) == pytest.approx(expected(rows.labels, decided), abs=1e-6)
    assert decision.column.better == ("lower" if name == "hamming_distance" else "higher")


@pytest.mark.parametrize(
    ("classes", "name", "expected"),
    [
        *((2, name, reference.roc_auc_score) for name in ("auc", "AUROC", "roc_auc")),
        (3, "auc", partial(reference.roc_auc_score, multi_class="ovr")),
        (2, "average_precision", reference.average_precision_score),
        (3, "average_precision", reference.average_precision_score),
    ],
)
def test_a_metric_of_probabilities_equals_scikit_learns(decision_of, classes, name, expected):
    rows = forecasts(classes)
    found = decision_of(data_of(rows.labels), metric=name).value(rows)
    scores = rows.probs[:, 1] if classes == 2 else rows.probs
    assert found == pytest.approx(expected(rows.labels, scores), abs=1e-6)


@pytest.mark.parametrize(
    ("options", "score"),
    [
        ({"metric": "balanced_accuracy"}, reference.balanced_accuracy_score),
        ({"metric": "f1"}, reference.f1_score),
        (
            {"costs": {"false_negative": 5, "false_positive": 2}},
            lambda true, decided: -np.mean(5 * (true > decided) + 2 * (true < decided)),
        ),
    ],
)
def test_a_fitted_threshold_is_about_the_best_on_fresh_rows(decision_of, options, score):
    """The logits are overconfident and biased, so that no fixed threshold would do."""
    held_out, fresh = (
        rows.with_logits(2 * rows.logits + [1, 0])
        for rows in (forecasts(), forecasts(2, 20_000, 1))
    )
    decision, margins = decision_of(**options).fitted(held_out), np.diff(fresh.logits)[:, 0]
    best = max(score(fresh.labels, 1 * (margins > cut)) for cut in np.linspace(-7, 0, 15))
    found = score(fresh.labels, decision.classes(fresh.logits))
    assert found > best - 0.01 > score(fresh.labels, fresh.decisions)
    assert decision.column.sign * decision.value(fresh) == pytest.approx(found, abs=1e-6)


def test_the_threshold_of_calibrated_forecasts_is_the_bayes_one(decision_of):
    decision = decision_of(costs={"false_negative": 9}).fitted(forecasts(count=50_000))
    assert decision.log_odds == pytest.approx(logit(0.1), abs=0.05)


def test_of_three_classes_balanced_accuracy_favours_the_rare_one(decision_of):
    decision, fresh = decision_of(metric="balanced_accuracy"), forecasts(3, seed=1)
    assert decision.fitted(forecasts(3)).value(fresh) > decision.value(fresh) + 0.05


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"metric": "acuracy"}, "unknown metric 'acuracy'. The nearest is 'accuracy'"),
        ({"metric": "cost"}, "State `costs` instead"),
        *(
            ({"metric": name}, "not a single number")
            for name in ("confusion_matrix", "roc", "precision_recall_curve", "stat_scores")
        ),
        ({"metric": "fairness"}, "cannot give 'fairness'"),
        ({"metric": "fbeta_score"}, "'beta'.*`metric_options`"),
        ({"metric": "f1", "metric_options": {"bta": 2}}, "bta"),
        ({"metric": "auc", "metric_options": {"beta": 2}}, "needs a `metric` from torchmetrics"),
        ({"metric": "auc", "costs": {"false_negative": 2}}, "not both"),
        ({"costs": {"false_negative": 0}}, "false_negative"),
        ({"costs": {"false_negatives": 2}}, "nearest is 'false_negative'"),
    ],
)
def test_a_bad_metric_is_refused_with_its_cause(decision_of, options, message):
    with pytest.raises(SpecError, match=message):
        decision_of(**options)


@pytest.mark.parametrize(
    ("options", "data", "message"),
    [
        (
            {"costs": {"false_negative": 2}},
            data_of(np.arange(9) % 3),
            "two classes, and there are 3",
        ),
        ({"metric": "auc"}, data_of(np.linspace(0, 1, 9)), "this label is a quantity"),
        ({"metric": "f1"}, data_of(np.arange(9) % 2, np.ones(9)), "has no row weights"),
        (
            {"metric": "f1", "metric_options": {"average": "micro"}},
            data_of(np.arange(9) % 2),
            "does not suit 2 classes",
        ),
    ],
)
def test_a_metric_that_does_not_suit_the_data_is_refused(decision_of, options, data, message):
    with pytest.raises(DataError, match=message):
        decision_of(data, **options)


@pytest.mark.parametrize(
    ("positives", "keys", "metric"),
    [
        (19, {}, "balanced_accuracy"),
        (81, {}, "balanced_accuracy"),
        (20, {}, "accuracy"),
        (80, {}, "accuracy"),
        (5, {"own": False}, "accuracy"),
        (5, {"weights": np.where(np.arange(100) < 5, 19.0, 1)}, "accuracy"),
    ],
)
def test_the_default_is_balanced_accuracy_for_a_rare_class_of_ones_own(
    decision_of, positives, keys, metric
):
    assert decision_of(data_of(1 * (np.arange(100) < positives), **keys)).metric == metric


@pytest.mark.parametrize("options", [{}, {"metric": "f1"}, {"costs": {"false_negative": 2}}])
@pytest.mark.parametrize("name", TASKS)
def test_every_table_of_classes_shows_and_computes_auc(cell_of, dataset, name, options):
    data = dataset("toy")
    data = replace(data, target=replace(data.source, name="elsewhere"))
    task = cell_of("erm", {"task": name, "dataset": "toy", **options}).table.default_task()
    problem = prepare(task, data, 0, 0.2)

    def guessed(split):
        logits = np.random.default_rng(0).normal(np.eye(2)[split.labels])
        rows = Predictions(split.inputs, logits, logits, split.labels, split.groups)
        return replace(rows, decision=problem.decision)

    test, shown = guessed(problem.test), [column.name for column in task.columns_for(problem)]
    found = task.metrics(guessed(problem.validation), test)
    assert "auc" in shown
    assert ("positive_ece" in shown) == (name == "calibration")
    assert set(shown) <= set(found)
    test = test.where(test.groups == 1) if name == "adaptation" else test
    assert found["auc"] == pytest.approx(reference.roc_auc_score(test.labels, test.probs[:, 1]))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::dmharness.errors.PredictionWarning")
@pytest.mark.parametrize("name", TASKS)
def test_a_model_of_a_rare_label_flags_somebody(name, tmp_path, monkeypatch):
    """Hardly any row is more likely to be positive than not."""
    monkeypatch.setattr("dmharness.reporting.leaderboard.write", lambda folder: [])
    generator = np.random.default_rng(0)
    frame = pd.DataFrame({"y": 1 * (generator.random(4500) < 0.05)})
    frame["x"], frame["sex"] = generator.normal(frame["y"]), generator.choice(["f", "m"], 4500)
    own = {"file": frame[:2000], "test": frame[2000:3500], "label": "y"}
    own |= {"target": frame[3500:].drop(columns="y")} if name == "adaptation" else {}
    spec = {"methods": ["erm"], "tasks": [{"task": name, "dataset": own}], "rivals": False}
    spec |= {"seeds": 2, "trials": 0, "train": {"steps": 80}}
    results = dmharness.run(spec, tmp_path, jobs=1, device="cpu", quiet=True)
    model = dmharness.load(tmp_path / "models" / results["table"][0])
    flagged = model.predict(own["test"])
    assert model.threshold < 0.2
    assert reference.balanced_accuracy_score(own["test"]["y"], flagged) > 0.62


@pytest.mark.slow
def test_torchmetrics_is_imported_only_when_it_is_asked_for():
    code = """if True:
        import sys
        from dmharness.execution import runner
        from dmharness.registry import Registry

        task = {"task": "fairness", "dataset": "adult", "metric": "Balanced accuracy"}
        spec = {"methods": ["mmd"], "tasks": [task]}
        table = runner.plan(spec, Registry.discover(), say=print).cells[0].table
        table.default_task().columns_for(None)
        sys.exit("torchmetrics" in sys.modules)
    """
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize("name", ["recall", "specificity"])
def test_a_metric_that_a_constant_wins_gets_the_default_threshold(decision_of, name):
    rows = forecasts()
    decided = decision_of(metric=name).fitted(rows).classes(rows.logits)
    np.testing.assert_array_equal(decided, rows.logits.argmax(1))


def test_a_few_positive_rows_that_are_all_right_do_not_look_certain(decision_of):
    decision, labels = decision_of(metric="balanced_accuracy"), np.arange(403) < 3
    logits = np.eye(2)[labels.astype(int)]
    rows = Predictions(logits, logits, logits, labels.astype(int), 0 * labels)
    # A recall of 0.5 gets three of three right one time in eight, and would score 0.75.
    assert decision.value(rows) - 3 * decision.least_error(rows) < 0.75

    many = [forecasts(seed=seed) for seed in range(200)]
    spread = np.std([decision.value(each) for each in many])
    assert decision.least_error(many[0]) == pytest.approx(spread, rel=0.2)


def test_an_accuracy_of_12_in_12_is_neither_certain_nor_unknown(tmp_path):
    labels = np.arange(60) % 4
    frame = pd.DataFrame({"x": 10 * labels + np.random.default_rng(0).random(60), "y": labels})
    task = {"task": "calibration", "dataset": {"file": frame, "label": "y"}}
    spec = {"methods": ["erm"], "tasks": [task], "seeds": 2, "trials": 0, "rivals": False}
    dmharness.run(spec, tmp_path, jobs=1, quiet=True)
    page = (tmp_path / "README.md").read_text()
    in_answer, in_table = map(float, re.findall(r"1\.000 \((0\.\d+) to 1\.000\)", page))
    # Clopper and Pearson's bound is 0.74, and Jeffreys' 0.81.
    assert 0.7 < in_answer == in_table < 0.85
