"""Calibrating the scores of a model that the user already has, and testing under a shift."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, softmax
from sklearn.datasets import load_digits
from sklearn.metrics import log_loss
from sklearn.naive_bayes import GaussianNB

import dmharness
from dmharness import Predictions
from dmharness.errors import UserError
from dmharness.reporting import results, sections, testing

QUICK = {"seeds": 2, "trials": 0}


def overconfident(rows, classes, seed=0):
    """Return scores that are three times too sharp, their labels, and the true probabilities."""
    random = np.random.default_rng(seed)
    logits = 2 * random.normal(size=(rows, classes))
    labels = (logits + random.gumbel(size=logits.shape)).argmax(1)
    return 3 * logits, labels, softmax(logits, axis=1)


def fitted(folder, dataset, methods=("erm",), rivals=False, **options):
    task = {"task": "calibration", "dataset": dataset, **options}
    spec = QUICK | {"methods": list(methods), "tasks": [task], "rivals": rivals}
    rows = dmharness.run(spec, folder, jobs=1, device="cpu", quiet=True)
    assert set(rows["status"]) == {"ok"}
    (model,) = (folder / "models").glob("calibration-*")
    return dmharness.load(model), rows


@pytest.mark.filterwarnings("ignore::dmharness.errors.PredictionWarning")
def test_the_saved_calibrator_finds_the_true_probabilities_and_changes_no_class(tmp_path):
    scores, labels, _ = overconfident(1500, 12)
    dataset = {"file": (scores, labels), "logits": "z"}
    model, rows = fitted(tmp_path, dataset, rivals=True)
    fresh, labels, truth = overconfident(3000, 12, seed=1)
    assert log_loss(labels, model.predict_proba(fresh)) < 1.02 * log_loss(labels, truth)

    # Near ties and huge scores are where rounding or a saturated head could change a class.
    fresh[:500, 1] = fresh[:500].max(1) + 1e-4
    fresh[500:1000] *= 100
    assert np.array_equal(model.predict(fresh), fresh.argmax(1))
    competing = rows[rows["role"] != "reference"]
    assert set(competing["method"]) == {"erm", "given-scores", "given-scores+temperature"}
    assert competing["accuracy"].nunique() == 1


@pytest.mark.filterwarnings("ignore::dmharness.errors.PredictionWarning")
def test_two_classes_get_an_increasing_map_that_may_cross_a_half(tmp_path):
    random = np.random.default_rng(0)
    odds = 3 * random.normal(size=3000)
    table = pd.DataFrame({"p": expit(odds), "y": random.random(3000) < expit(odds / 2 - 1)})
    model, _ = fitted(tmp_path, {"file": table, "probabilities": "p", "label": "y"})
    grid = np.linspace(-14, 14, 281)
    mapped = model.predict_proba(pd.DataFrame({"p": expit(grid)}))[:, 1]
    assert np.all(np.diff(mapped) > 0)
    assert np.abs(mapped - expit(grid / 2 - 1)).max() < 0.06


@pytest.mark.filterwarnings("ignore::dmharness.errors.PredictionWarning")
def test_the_confidence_is_mended_where_no_temperature_can_mend_it(tmp_path):
    def with_false_lead(rows, seed):
        _, labels, truth = overconfident(rows, 6, seed)
        scores = np.log(truth)
        second = np.sort(scores, axis=1)[:, -2:-1]
        return (
            second + 4 * (scores - second).clip(0) + (scores - second).clip(max=0) / 2,
            labels,
            truth,
        )

    scores, labels, _ = with_false_lead(3000, 0)
    model, _ = fitted(tmp_path, {"file": (scores, labels), "logits": "z"})
    fresh, labels, truth = with_false_lead(3000, 1)
    assert log_loss(labels, model.predict_proba(fresh)) < 1.01 * log_loss(labels, truth)


def test_naive_bayes_is_calibrated_as_well_as_by_the_temperature_that_sets_the_limit(tmp_path):
    inputs, labels = load_digits(return_X_y=True)
    probs = GaussianNB().fit(inputs[:300], labels[:300]).predict_proba(inputs[300:])
    probs[0] = np.eye(10)[labels[300]] + 5e-324
    _, rows = fitted(tmp_path, {"file": (probs, labels[300:]), "probabilities": "p"}, rivals=True)
    means = rows.groupby("method")[["nll", "nll_limit"]].mean()
    scaled = means["nll"]["given-scores+temperature"]
    assert means["nll_limit"]["erm"] == pytest.approx(1.01 * scaled, rel=1e-3)
    assert means["nll"]["erm"] < 1.01 * scaled
    assert "The scores as given have ECE 0." in (tmp_path / "README.md").read_text()


def test_a_constant_forecast_has_no_calibration_error_and_still_scores_worst(cell_of):
    scores, labels, truth = overconfident(4000, 4)
    dataset = {"file": (scores, labels), "logits": "z"}
    task = cell_of("erm", {"task": "calibration", "dataset": dataset}).table.default_task()
    right, given, constant = (
        task.score(Predictions(scores, logits, logits, labels, 0 * labels))
        for logits in (np.log(truth), scores, 0 * scores)
    )
    assert right > -0.03 > given
    assert right > constant + 1


def test_a_row_over_the_limit_on_the_nll_ranks_behind_and_is_not_recommended(tmp_path):
    def row(ece, nll):
        limits = {"nll_limit": 1.01, "validation_nll_limit": 1.01}
        errors = ece + np.array([-1, 0, 1]) * ece / 100
        return {
            "ece": errors,
            "selection_score": -errors,
            "nll": nll,
            "validation_nll": nll,
        } | limits

    runs = {"erm": row(0.05, 0.99), "close": row(0.03, 1.005), "flat": row(0.001, 1.02)}
    columns = {"ece": "lower", "nll": "lower", "accuracy": "higher"}
    testing.store(tmp_path, testing.table("calibration", columns, runs))
    (standings,) = sections.at_hand().board(results.load(tmp_path)[1])
    assert [each.method for each in standings.places] == ["close", "erm", "flat"]
    assert standings.recommended.method == "close"


def test_the_head_and_the_given_scores_need_scores(tmp_path):
    task = {"task": "calibration", "dataset": "german", "model": "recalibrator"}
    with pytest.raises(UserError, match="'recalibrator' needs `logits` or `probabilities`"):
        dmharness.run({"methods": ["erm"], "tasks": [task]}, tmp_path, jobs=1, quiet=True)


def towns(flipped):
    random = np.random.default_rng(0)
    x, town = random.normal(size=900), np.repeat(["bern", "oslo"], [600, 300])
    label = (random.random(900) < expit(4 * x)) ^ (flipped & (town == "oslo"))
    return {
        "file": pd.DataFrame({"x": x, "town": town, "y": label}),
        "label": "y",
        "domain": "town",
    }


def test_a_shifted_domain_is_tested_on_and_changes_nothing_that_is_fitted(tmp_path):
    (same, plain), (other, shifted) = (
        fitted(tmp_path / str(flipped), towns(flipped), source="bern", target="oslo")
        for flipped in (False, True)
    )
    grid = pd.DataFrame({"x": np.linspace(-1, 1, 9)})
    assert np.array_equal(same.predict_proba(grid), other.predict_proba(grid))
    plain, shifted = (rows.query("method == 'erm'") for rows in (plain, shifted))
    assert plain["accuracy"].min() > 0.75 > 0.25 > shifted["accuracy"].max()
    assert set(zip(plain["source"], plain["target"], strict=True)) == {("bern", "oslo")}
    (table,) = json.loads((tmp_path / "True/manifest.json").read_text())["tables"]
    assert sum(table["test_rows"].values()) == 60


@pytest.mark.parametrize(
    ("task", "advice"),
    [({"task": "calibration"}, "`source`"), ({"task": "fairness", "sensitive": "x"}, "Remove")],
)
def test_a_task_of_one_domain_does_not_pick_one_in_silence(cell_of, task, advice):
    with pytest.raises(UserError, match=f"would read only one of the domains.*{advice}"):
        cell_of("erm", task | {"dataset": towns(False)})
