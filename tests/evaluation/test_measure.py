import math
import sys
from dataclasses import asdict
from itertools import combinations

import geomloss
import numpy as np
import pytest
import torch
from scipy.integrate import quad
from scipy.special import rel_entr
from scipy.stats import norm
from sklearn.metrics.pairwise import rbf_kernel

import dmharness
from dmharness.divergences import sinkhorn


def two_groups(size, dimension, shift=0.0):
    points = np.random.default_rng(0).normal(size=(2 * size, dimension))
    groups = np.arange(2 * size) % 2
    points[:, 0] += shift * groups
    return points, groups


@pytest.mark.parametrize(
    ("precision", "condition", "scale"),
    [(np.float64, 1, 1e-3), (np.float64, 1e9, 1), (np.float32, 1e3, 50)],
)
def test_an_invertible_affine_map_changes_no_field(precision, condition, scale):
    points, groups = two_groups(300, 8, shift=1)
    points[:, 1:] = np.maximum(points[:, 1:], 0)
    left, _, right = np.linalg.svd(np.random.default_rng(1).normal(size=(8, 8)))
    mapped = scale * (points @ left * np.geomspace(1, 1 / condition, 8) @ right + 2)
    expected = dmharness.measure(points, groups, points_per_group=150, paper=True)
    found = dmharness.measure(mapped.astype(precision), groups, points_per_group=150, paper=True)
    assert asdict(found) == pytest.approx(asdict(expected), rel=0.01)


def test_dead_and_duplicated_units_change_no_field():
    points, groups = two_groups(100, 3, shift=1)
    padded = np.hstack([points, points[:, :2], np.zeros((200, 1))])
    found = dmharness.measure(padded, groups, paper=True)
    assert found.rank == 3
    expected = dmharness.measure(points, groups, paper=True)
    assert asdict(found) == pytest.approx(asdict(expected), rel=1e-3)


def test_pooled_whitening_keeps_a_shift():
    found = dmharness.measure(*two_groups(200, 1, shift=20))
    # Whitened, the groups lie at -1 and +1.
    assert found.sinkhorn == pytest.approx(2, rel=0.02)
    assert found.sinkhorn_null < 0.1
    assert found.mmd > 100 * abs(found.mmd_null)
    assert found.probe_auc == 1
    assert found.js_distance > 0.95


def test_one_distribution_scores_as_its_null():
    found = dmharness.measure(*two_groups(1500, 32))
    assert found.sinkhorn == pytest.approx(found.sinkhorn_null, rel=0.03)
    assert max(abs(found.mmd), abs(found.mmd_null)) < 2e-3
    assert found.probe_auc == pytest.approx(0.5, abs=0.04)
    assert found.js_distance < 0.05


def test_unwhitened_values_agree_with_references():
    points, groups = two_groups(80, 2, shift=3)
    found = dmharness.measure(points, groups, whiten=False, points_per_group=None, paper=True)
    x, y = torch.tensor(points[::2]), torch.tensor(points[1::2])
    signs, distinct = 2 * groups - 1, 1 - np.eye(160)
    biased, unbiased = [], []
    for bandwidth in (1, 5, 10, 15, 20, 25):
        kernel = rbf_kernel(points, gamma=0.5 / bandwidth**2) * np.outer(signs, signs)
        biased.append(kernel.sum() / 80**2)
        unbiased.append((kernel * distinct / np.where(kernel > 0, 80 * 79, 80**2)).sum())
    assert found.mmd == pytest.approx(max(unbiased))
    assert found.mmd_paper == pytest.approx(max(biased))
    assert found.sinkhorn == pytest.approx(sinkhorn(x, y).item(), rel=1e-3)
    assert found.sinkhorn_paper == pytest.approx(geomloss.SamplesLoss()(x, y).item())


@pytest.mark.parametrize("second_size", [3000, 600])
def test_probe_reaches_the_true_auc_and_js_distance(second_size):
    points, groups = two_groups(3000, 4, shift=1.5)
    kept = (groups == 0) | (np.arange(6000) < 2 * second_size)
    found = dmharness.measure(points[kept], groups[kept], points_per_group=20)
    nats, _ = quad(lambda z: rel_entr(norm.pdf(z), (norm.pdf(z) + norm.pdf(z - 1.5)) / 2), -9, 9)
    assert found.probe_auc == pytest.approx(norm.cdf(1.5 / math.sqrt(2)), abs=0.02)
    assert found.js_distance == pytest.approx(math.sqrt(nats / math.log(2)), abs=0.03)


def test_probe_sees_what_no_linear_classifier_can():
    points, _ = two_groups(1500, 16)
    quadrants = points[:, 0] * points[:, 1] > 0
    assert dmharness.measure(points, quadrants, points_per_group=20).probe_auc > 0.85
    stripes = np.sin(4 * points[:, 0]) > 0
    assert dmharness.measure(points[:, :2], stripes, points_per_group=20).probe_auc > 0.9


def test_more_groups_are_averaged_over_pairs():
    places = {"a": 0.0, "b": 1.0, "c": 5.0}
    groups = list(places) * 10
    found = dmharness.measure([places[group] for group in groups], groups, whiten=False)
    costs = [(u - v) ** 2 / 2 for u, v in combinations(places.values(), 2)]
    assert found.sinkhorn == pytest.approx(np.mean(costs))


def test_many_groups_cost_one_pair_each_and_estimate_the_mean_over_all_pairs(monkeypatch):
    calls, module = [], sys.modules["dmharness.evaluation.measure"]
    monkeypatch.setattr(module, "sinkhorn", lambda *pair: calls.append(pair) or sinkhorn(*pair))
    groups = np.arange(64).repeat(2)
    found = dmharness.measure(groups, groups, whiten=False)
    costs = [(u - v) ** 2 / 2 for u, v in combinations(range(64), 2)]
    assert found.sinkhorn == pytest.approx(np.mean(costs), rel=0.25)
    assert len(calls) == 2 * 64


WIDE = [(60, 768), (100, 100), (102, 100), (200, 100)]


@pytest.mark.parametrize(("count", "dimension"), WIDE)
def test_separated_groups_of_few_points_are_told_apart_in_any_units(count, dimension):
    points, groups = two_groups(count // 2, dimension)
    points += 3 * groups[:, None]
    found = dmharness.measure(points, groups, paper=True)
    assert (found.probe_auc, found.rank) == (1, min(count - 1, dimension))
    assert found.js_distance > 0.95
    assert found.sinkhorn > 3 * found.sinkhorn_null
    assert found.mmd > 10 * abs(found.mmd_null)
    rescaled = np.c_[points * np.geomspace(1e-6, 1e6, dimension), np.full(count, 0.1)]
    again = dmharness.measure(rescaled, groups, paper=True)
    assert asdict(again) == pytest.approx(asdict(found), rel=0.01)


@pytest.mark.parametrize(("count", "dimension"), WIDE)
def test_few_points_of_one_distribution_score_as_their_null(count, dimension):
    found = dmharness.measure(*two_groups(count // 2, dimension))
    assert found.probe_auc == pytest.approx(0.5, abs=0.15)
    assert found.js_distance < 0.2
    assert found.sinkhorn == pytest.approx(found.sinkhorn_null, rel=0.03)
    assert abs(found.mmd) < 0.01


@pytest.mark.parametrize("difference", ["one column", "spread", "low rank", "behind factors"])
def test_the_probe_finds_other_differences_among_few_points(difference):
    points, groups = two_groups(60, 400, shift=10 * (difference == "one column"))
    random, second = np.random.default_rng(1), groups[:, None]
    if difference == "spread":
        points *= 1 + second
    elif difference == "low rank":
        points = (points[:, :50] + second) @ random.normal(size=(50, 400))
    elif difference == "behind factors":
        points += second + 5 * random.normal(size=(120, 5)) @ random.normal(size=(5, 400))
    assert dmharness.measure(points, groups).probe_auc > 0.95


@pytest.mark.parametrize(("size", "dimension"), [(100, 400), (200, 16)])
def test_two_copies_of_a_sample_are_not_told_apart(size, dimension):
    sample = np.random.default_rng(0).normal(size=(size, dimension))
    found = dmharness.measure(np.r_[sample, sample], np.arange(2).repeat(size))
    assert found.probe_auc == pytest.approx(0.5, abs=0.08)
    assert [found.sinkhorn, found.js_distance] == pytest.approx([0, 0], abs=0.05)


def test_the_seed_alone_fixes_the_result():
    points, groups = two_groups(60, 3)
    state = torch.get_rng_state()
    found = dmharness.measure(points, groups, points_per_group=30)
    assert torch.equal(state, torch.get_rng_state())
    tensor, renamed = torch.tensor(points, requires_grad=True), np.array(["z", "a"])[groups]
    assert dmharness.measure(tensor, renamed, points_per_group=30) == found
    assert dmharness.measure(points, groups, points_per_group=30, seed=1).mmd != found.mmd
    assert [type(value) for value in asdict(found).values()] == [
        *[float] * 5,
        *(int, float, type(None), type(None)),
    ]


def test_a_collapsed_latent_has_rank_zero():
    found = dmharness.measure(np.full((40, 3), 0.1), [0, 1] * 20)
    assert (found.rank, found.probe_auc) == (0, 0.5)
    assert [found.sinkhorn, found.mmd, found.js_distance] == pytest.approx([0, 0, 0], abs=1e-6)


def test_groups_too_small_to_hold_out_have_no_probe():
    found = dmharness.measure(*two_groups(3, 2))
    assert math.isnan(found.probe_auc)
    assert found.sinkhorn > 0


@pytest.mark.parametrize(
    ("points", "groups", "options", "cause"),
    [
        ([0, 1, 2, math.nan], [0, 0, 1, 1], {}, "points holds NaN"),
        ([], [], {}, "non-empty"),
        ([0, 1, 2, 3], [0, 0, 1], {}, "one label for each"),
        ([0, 1, 2, 3], [0, 0, 0, 0], {}, "two groups"),
        ([0, 1, 2, 3], [0, 0, 0, 1], {}, "group 1 has one point"),
        ([0, 1, 2, 3], [0, 0, 1, 1], {"points_per_group": 1}, "at least 2"),
    ],
)
def test_bad_input_names_its_cause(points, groups, options, cause):
    with pytest.raises(ValueError, match=cause):
        dmharness.measure(points, groups, **options)
