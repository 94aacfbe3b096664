from dataclasses import replace
from typing import get_args

import numpy as np
import pytest
from dmharness.plugins.adaptation.dmharness_adaptation.importance import (
    controlled_mean,
    importance_weights,
)
from dmharness.plugins.adaptation.dmharness_adaptation.scorers import (
    SCORERS,
    ScorerName,
    neighbour_trust,
)
from scipy import integrate, stats
from scipy.special import expit

from dmharness.contracts.task import UNLABELLED, Predictions


def rows(logits, labels=UNLABELLED, points=None):
    logits = np.asarray(logits, float)
    points = logits if points is None else points
    groups = np.zeros(len(logits), int)
    return Predictions(points, logits, points, groups + labels, groups)


def score(name, target, source=None):
    return SCORERS[name].score(source, target)


def test_every_scorer_can_be_chosen():
    assert set(SCORERS) == set(get_args(ScorerName))


def test_entropy_and_information_of_known_predictions():
    target = rows(np.log([[0.9, 0.1], [0.1, 0.9]]))
    assert score("entropy", target) == pytest.approx(-stats.entropy([9, 1]))
    assert score("information", target) == pytest.approx(np.log(2) - stats.entropy([9, 1]))
    collapsed = rows([[1000, 0], [1000, 0]])
    assert (score("entropy", collapsed), score("information", collapsed)) == (0, 0)


def test_density_is_the_log_of_the_neighbours_in_a_tight_cluster():
    target = rows(50 * np.eye(2)[np.repeat([0, 1], [11, 5])])
    assert score("density", target) == pytest.approx((11 * np.log(10) + 5 * np.log(4)) / 16)


def test_weights_are_the_ratio_of_two_gaussians_whatever_their_sizes_and_scale():
    generator = np.random.default_rng(0)
    source, target = generator.normal(size=(4000, 1)), generator.normal(1, size=(1500, 1))
    weights = importance_weights(1e-4 * source, 1e-4 * target)
    assert np.abs(np.log(weights) - (source[:, 0] - 0.5)).mean() < 0.05


def test_the_controlled_mean_is_a_regression_read_at_weight_one():
    losses, weights = np.random.default_rng(0).exponential(2, size=(2, 50))
    line = np.polyfit(weights, weights * losses, 1)
    assert controlled_mean(losses, weights) == pytest.approx(np.polyval(line, 1))
    assert controlled_mean(losses, np.ones(50)) == pytest.approx(losses.mean())


def test_weighted_scorers_estimate_the_target_under_covariate_shift():
    generator = np.random.default_rng(0)
    x, shifted = generator.normal(size=(5000, 1)), generator.normal(1, size=(3000, 1))
    # The truth is x > 0, and the model's threshold lies at 1.
    source, target = rows(np.c_[0 * x, x - 1], x[:, 0] > 0, x), rows(shifted, points=shifted)

    def loss(z):
        return -stats.norm.pdf(z, 1) * np.log(expit(z - 1 if z > 0 else 1 - z))

    wrong_in_source = np.ptp(stats.norm.cdf([0, 1]))
    expected_loss = integrate.quad(loss, -7, 9, points=[0])[0]
    assert score("dev", target, source) == pytest.approx(-expected_loss, abs=0.02)
    assert score("source_accuracy", target, source) == pytest.approx(1 - wrong_in_source, abs=0.02)
    left = rows(shifted, points=shifted - 2)
    wrong_in_target = np.ptp(stats.norm.cdf([0, 1], -1))
    assert score("weighted_accuracy", left, source) == pytest.approx(1 - wrong_in_target, abs=0.02)


@pytest.mark.parametrize("name", SCORERS)
@pytest.mark.parametrize(("spread", "gap"), [(1, 1), (0, 0), (1, 1e6)])
def test_five_rows_get_a_finite_score_that_ignores_target_labels(name, spread, gap):
    logits = spread * np.random.default_rng(0).normal(size=(2, 5, 3))
    source, target = rows(logits[0], np.arange(5) % 3), rows(logits[1], points=logits[1] + gap)
    value = score(name, target, source)
    assert np.isfinite(value)
    assert value == score(name, replace(target, labels=source.labels), source)


def test_rows_sorted_by_class_do_not_leak_it_to_the_neighbour_score():
    classes = np.repeat([0, 1], 300)
    target = rows(np.eye(2)[classes], points=np.zeros((600, 1)))
    assert score("neighbours", target, rows([[1, 0]], 0)) == pytest.approx(1, abs=0.02)


def two_gaussians(distance, share=0.5, offset=0.0):
    random = np.random.default_rng(0)
    labels = (random.random(2000) < share).astype(int)
    return random.normal(size=(2000, 1)) + distance * (labels[:, None] - 0.5) + offset, labels


def cut_at(threshold, points, labels=UNLABELLED):
    return rows(np.c_[0 * points, points - threshold], labels, points)


def test_overlapping_classes_earn_nothing_for_an_even_split_of_a_target_with_other_shares():
    source, (points, _) = cut_at(0, *two_gaussians(1.5)), two_gaussians(1.5, share=0.2)
    kept, even = (score("neighbours", cut_at(at, points), source) for at in (0, np.median(points)))
    assert neighbour_trust(source) == 0
    assert kept == even


@pytest.mark.parametrize("distance", [1.5, 6])
def test_a_model_that_follows_a_moved_target_beats_one_that_gives_it_one_class(distance):
    source, (points, _) = cut_at(0, *two_gaussians(distance)), two_gaussians(distance, offset=5)
    stays, follows = (score("neighbours", cut_at(at, points), source) for at in (0, 5))
    assert follows > stays + 0.5


def test_distinct_classes_are_better_cut_between_them_than_into_even_halves():
    source, (points, _) = cut_at(0, *two_gaussians(6)), two_gaussians(6, share=0.4)
    wide = np.c_[points, np.random.default_rng(1).normal(size=(2000, 10))]
    between, even = (
        score("neighbours", rows(np.c_[0 * points, points - at], points=wide), source)
        for at in (0, np.median(points))
    )
    assert neighbour_trust(source) == 1
    assert between > even + 0.1
