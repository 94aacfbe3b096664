import numpy as np
import pytest
import torch
from scipy import optimize, stats
from sklearn.metrics import root_mean_squared_error
from torchmetrics.functional.classification import binary_calibration_error

from dmharness import metrics


@pytest.fixture(scope="module")
def gaussians():
    generator = np.random.default_rng(0)
    means, deviations = generator.normal(size=20_000), generator.uniform(0.5, 2, 20_000)
    return means, deviations, generator.normal(means, deviations)


def test_nll_and_rmse_agree_with_scipy_and_sklearn(gaussians):
    means, deviations, labels = gaussians
    density = stats.norm(means, deviations).logpdf(labels)
    assert metrics.gaussian_nll(*gaussians) == pytest.approx(-density.mean())
    assert metrics.rmse(means, labels) == pytest.approx(root_mean_squared_error(labels, means))


@pytest.mark.parametrize("factor", [0.5, 1, 3])
def test_quantile_error_has_its_closed_form(gaussians, factor):
    means, deviations, labels = gaussians
    levels = np.arange(1, 100) / 100
    expected = np.abs(stats.norm.cdf(factor * stats.norm.ppf(levels)) - levels).mean()
    found = metrics.quantile_error(means, factor * deviations, labels)
    assert found == pytest.approx(expected, abs=0.005)


def test_the_deviation_scale_minimises_the_nll(gaussians):
    means, deviations, labels = gaussians
    best = optimize.minimize_scalar(
        lambda scale: -stats.norm(means, scale * deviations / 3).logpdf(labels).mean(),
        bounds=(1, 9),
    )
    assert metrics.fit_deviation_scale(means, deviations / 3, labels) == pytest.approx(best.x, 5e-3)


@pytest.mark.parametrize("rows", [1, 3, 5, 30])
@pytest.mark.parametrize("size", [0.6, 1.05, 4.0])
def test_the_deviation_scale_is_the_mode_of_its_posterior(rows, size):
    grid, errors = np.geomspace(0.01, 100, 20_001), np.full(rows, size)
    losses = -stats.norm(0, grid[:, None]).logpdf(errors).sum(1) + 3 * abs(np.log(grid))
    found = metrics.fit_deviation_scale(np.zeros(rows), np.ones(rows), errors)
    assert found == pytest.approx(grid[losses.argmin()], rel=1e-3)


@pytest.mark.parametrize(("rows", "expected"), [(1, 1), (4, 1), (7, 0.5), (28, 0.2)])
def test_exact_forecasts_count_as_one_deviation_of_error(rows, expected):
    exact = np.zeros(rows)
    assert metrics.fit_deviation_scale(exact, exact + 1, exact) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (([0], [0], [0]), "positive"),
        (([0], [1], [np.nan]), "labels holds NaN"),
        (([[0], [0]], [1, 1], [0, 0]), "shape"),
        (([], [], []), "n > 0"),
    ],
)
def test_bad_gaussians_are_refused(arguments, cause):
    with pytest.raises(ValueError, match=cause):
        metrics.gaussian_nll(*arguments)


def test_classwise_ece_agrees_with_torchmetrics():
    torch.manual_seed(0)
    probs, labels = torch.randn(500, 4, dtype=torch.float64).softmax(1), torch.randint(4, (500,))
    each = [binary_calibration_error(probs[:, k].clone(), (labels == k).long()) for k in range(4)]
    assert metrics.classwise_ece(probs, labels) == pytest.approx(np.mean(each), 1e-5)


def test_errors_that_cancel_between_classes_show_by_top_label():
    probs, labels = [[0.75, 0.25]] * 4 + [[0.25, 0.75]] * 4, [0, 0, 0, 0, 1, 1, 0, 0]
    assert metrics.ece(probs, labels) == 0
    assert metrics.top_label_ece(probs, labels) == 0.25
