import math

import numpy as np
import pytest
from fairlearn import metrics as fairlearn

from dmharness import metrics


def sample(seed, classes, count=600):
    generator = np.random.default_rng(seed)
    groups = generator.choice(["a", "b", "c"], count)
    labels, noise = generator.integers(classes, size=(2, count))
    return (
        np.where(generator.random(count) < 0.5 + 0.2 * (groups == "a"), labels, noise),
        labels,
        groups,
    )


@pytest.mark.parametrize("seed", range(3))
def test_two_classes_agree_with_fairlearn(seed):
    decided, labels, groups = sample(seed, 2)
    for ours, theirs in (
        (metrics.equalized_odds_gap, fairlearn.equalized_odds_difference),
        (metrics.equal_opportunity_gap, fairlearn.equal_opportunity_difference),
    ):
        assert ours(decided, labels, groups) == pytest.approx(
            theirs(labels, decided, sensitive_features=groups)
        )


def test_more_classes_give_the_worst_of_each_against_the_rest():
    decided, labels, groups = sample(0, 3)

    def each(metric, rows=slice(None)):
        pairs = ((labels[rows] == k, decided[rows] == k) for k in range(3))
        return [metric(*np.array(pair, int), sensitive_features=groups[rows]) for pair in pairs]

    parity = fairlearn.demographic_parity_difference
    assert [
        metrics.dp_ratio(decided, groups, classes=3),
        metrics.dp_gap(decided, groups, classes=3),
        metrics.equal_opportunity_gap(decided, labels, groups, classes=3),
        metrics.equalized_odds_gap(decided, labels, groups, classes=3),
    ] == pytest.approx(
        [
            min(each(fairlearn.demographic_parity_ratio)),
            max(each(parity)),
            max(each(fairlearn.equal_opportunity_difference)),
            max(max(each(parity, labels == label)) for label in range(3)),
        ]
    )


def test_a_class_that_is_never_predicted_does_not_count_in_the_ratio():
    assert metrics.dp_ratio([0, 2, 2, 2, 0, 0, 2, 2], [0] * 4 + [1] * 4, classes=3) == 0.5


def test_a_group_without_a_class_leaves_its_gaps_undefined():
    assert math.isnan(metrics.equalized_odds_gap([1, 0, 1], [1, 0, 1], [0, 0, 1]))
    assert metrics.equal_opportunity_gap([1, 0, 0], [1, 0, 1], [0, 0, 1]) == 1
    assert math.isnan(metrics.equal_opportunity_gap([1, 0, 1], [1, 0, 0], [0, 0, 1]))


@pytest.mark.parametrize("statistic", [metrics.Rates.ratio, metrics.Rates.gap])
def test_a_standard_error_is_the_spread_over_samples(statistic):
    generator, rows = np.random.default_rng(0), np.array([[1000, 2000], [500, 500]])
    draws = (generator.binomial(rows, [[0.15, 0.35], [0.5, 0.5]]) for _ in range(1000))
    values, errors = np.transpose([statistic(metrics.Rates(hits, rows)) for hits in draws])
    assert errors.mean() == pytest.approx(values.std(), rel=0.1)
