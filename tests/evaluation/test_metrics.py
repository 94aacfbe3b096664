import math
import subprocess
import sys

import numpy as np
import pytest
import torch
from fairlearn.metrics import demographic_parity_difference, demographic_parity_ratio
from scipy.special import softmax
from sklearn.metrics import accuracy_score, brier_score_loss, log_loss
from torchmetrics.functional.classification import multiclass_calibration_error

from dmharness import metrics

FORECAST_METRICS = [metrics.accuracy, metrics.nll, metrics.brier, metrics.ece, metrics.reliability]


def binary(chances):
    return [[1 - chance, chance] for chance in chances]


def forecasts(classes, rows=2000):
    """Calibrated logits, and labels drawn from them."""
    random = np.random.default_rng(0)
    logits = 2 * random.normal(size=(rows, classes))
    return logits, (logits + random.gumbel(size=logits.shape)).argmax(1)


@pytest.mark.parametrize(("classes", "bins"), [(2, 15), (10, 15), (3, 7)])
def test_ece_agrees_with_torchmetrics(classes, bins):
    logits, labels = forecasts(classes)
    probs, labels = torch.tensor(softmax(logits / 2, axis=1)), torch.tensor(labels)
    expected = multiclass_calibration_error(probs, labels, classes, n_bins=bins)
    assert metrics.ece(probs, labels, bins) == pytest.approx(expected.item(), abs=1e-6)


def test_scores_agree_with_scikit_learn():
    logits, labels = forecasts(2)
    probs = softmax(logits, axis=1)
    assert metrics.accuracy(probs, labels) == accuracy_score(labels, probs[:, 1] > 0.5)
    assert metrics.nll(probs, labels) == pytest.approx(log_loss(labels, probs))
    assert metrics.brier(probs, labels) == pytest.approx(2 * brier_score_loss(labels, probs[:, 1]))


def test_ece_is_top_label_for_two_classes():
    assert metrics.ece(binary([0.25, 0.25, 0.75, 0.75]), [0, 0, 0, 1]) == pytest.approx(0)


@pytest.mark.parametrize("certain", [1.0, 1.0000001])
def test_full_confidence_falls_in_the_last_bin(certain):
    assert metrics.ece(binary([0.94, certain]), [1, 0]) == pytest.approx(0.47)


def test_reliability_marks_empty_bins():
    table = metrics.reliability(binary([0.6, 0.3, 0.9]), [1, 1, 1], bins=4)
    np.testing.assert_array_equal(table.count, [0, 0, 2, 1])
    np.testing.assert_allclose(table.confidence, [np.nan, np.nan, 0.65, 0.9])
    np.testing.assert_allclose(table.accuracy, [np.nan, np.nan, 0.5, 1])
    with pytest.raises(ValueError, match="bins must be"):
        metrics.reliability(binary([0.6]), [1], bins=0)


def test_nll_of_a_certain_mistake_is_finite():
    assert metrics.nll([[1, 0]], [1]) == pytest.approx(-math.log(1e-12))


@pytest.mark.parametrize("metric", FORECAST_METRICS)
@pytest.mark.parametrize(
    ("probs", "labels", "cause"),
    [
        ([[math.nan, 0.5]], [0], "probs holds NaN"),
        ([[0.9, 0.8]], [0], "sum to 1"),
        ([[2, -1]], [0], "non-negative"),
        ([0.2, 0.8], [0, 1], r"shape \[n, classes\]"),
        (np.zeros((0, 2)), [], "n > 0"),
        ([[0.5, 0.5]], [0, 1], "one class for each"),
        ([[0.5, 0.5]], [2], "from 0 to 1"),
        ([[0.5, 0.5]], [-1], "from 0 to 1"),
    ],
)
def test_bad_forecasts_name_their_cause(metric, probs, labels, cause):
    with pytest.raises(ValueError, match=cause):
        metric(probs, labels)


def test_tensors_in_a_graph_and_in_half_precision_are_accepted():
    probs = torch.tensor([[0.25, 0.75]], dtype=torch.bfloat16, requires_grad=True)
    assert metrics.brier(probs, torch.tensor([1])) == 0.125


def test_parity_agrees_with_fairlearn():
    random = np.random.default_rng(0)
    groups = random.choice(["a", "b", "c"], 500)
    decisions = random.random(500) < np.where(groups == "b", 0.2, 0.5)
    for ours, theirs in [
        (metrics.dp_ratio, demographic_parity_ratio),
        (metrics.dp_gap, demographic_parity_difference),
    ]:
        expected = theirs(decisions, decisions, sensitive_features=groups)
        assert ours(decisions, groups) == pytest.approx(expected)


@pytest.mark.parametrize("groups", [[0, 0, 2, 2], [2, 2, 0, 0], ["f", "f", None, None]])
def test_dp_ratio_does_not_depend_on_the_labels_of_groups(groups):
    assert metrics.dp_ratio([1, 0, 1, 1], groups) == 0.5


def test_undefined_parity_is_nan():
    assert math.isnan(metrics.dp_ratio([0, 0], [0, 1]))
    assert metrics.dp_gap([0, 0], [0, 1]) == 0
    assert metrics.dp_ratio([1, 1], [0, 1], expected_groups=torch.arange(2)) == 1
    for metric in (metrics.dp_ratio, metrics.dp_gap):
        assert math.isnan(metric([1, 0], [0, 0]))
        assert math.isnan(metric([1, 1], [0, 1], expected_groups=range(3)))


@pytest.mark.parametrize(
    ("predictions", "groups", "cause"),
    [
        ([math.nan, 1], [0, 1], "predictions holds NaN"),
        ([0.3, 0.8], [0, 1], "0 or 1"),
        ([0, 1], [0], "one label for each"),
        ([0, 1], [0, math.nan], "groups holds NaN"),
    ],
)
def test_bad_decisions_name_their_cause(predictions, groups, cause):
    with pytest.raises(ValueError, match=cause):
        metrics.dp_ratio(predictions, groups)


@pytest.mark.parametrize("temperature", [0.3, 1, 10])
def test_temperature_is_recovered(temperature):
    logits, labels = forecasts(3, rows=20_000)
    assert metrics.fit_temperature(logits * temperature, labels) == pytest.approx(temperature, 0.03)


def test_logits_between_zero_and_one_are_still_logits():
    logits, labels = binary([1] * 40_000), [1, 1, 1, 0] * 10_000
    assert metrics.fit_temperature(logits, labels) == pytest.approx(1 / math.log(3), rel=1e-3)


def test_temperature_of_degenerate_logits_is_bounded():
    assert metrics.fit_temperature([[3, 3]], [0]) == 1
    assert metrics.fit_temperature([[0, 1]], [1]) == 1
    assert metrics.fit_temperature([[0, 1e4]], [0]) == pytest.approx(100, rel=1e-3)


@pytest.mark.parametrize(("rows", "errors"), [(30, 0), (30, 1), (30, 8), (5, 5), (300, 0)])
@pytest.mark.parametrize("margin", [1.0, 4.0, 12.0])
def test_temperature_is_the_mode_of_its_posterior(rows, errors, margin):
    grid = np.geomspace(0.01, 100, 20_001)
    right, wrong = np.logaddexp(0, -margin / grid), np.logaddexp(0, margin / grid)
    expected = grid[((rows - errors) * right + errors * wrong + 3 * abs(np.log(grid))).argmin()]
    found = metrics.fit_temperature([[0, margin]] * rows, [0] * errors + [1] * (rows - errors))
    assert found == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("rows", [3, 10, 40])
def test_a_temperature_from_few_rows_does_a_calibrated_model_no_harm(rows):
    random = np.random.default_rng(0)

    def draw(count):
        labels = random.integers(2, size=count)
        # The true log odds of two unit Gaussians that lie 4 apart.
        return np.outer(4 * random.normal(4 * labels - 2), [0, 1]), labels

    logits, labels = draw(5000)
    temperatures = [1, *(metrics.fit_temperature(*draw(rows)) for _ in range(100))]
    plain, *scaled = (
        np.logaddexp(0, (1 - 2 * labels) * logits[:, 1] / t).mean() for t in temperatures
    )
    assert np.mean(scaled) < plain + 0.002
    assert max(scaled) < plain + 0.06


def test_a_few_rows_correct_a_model_that_is_far_too_confident():
    logits, labels = forecasts(3, rows=40)
    assert metrics.fit_temperature(8 * logits, labels) > 4


def test_metrics_do_not_import_torch():
    code = "import sys, dmharness.metrics; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
