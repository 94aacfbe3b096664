from dataclasses import replace
from itertools import product

import numpy as np
import pytest
from dmharness.plugins.fairness.dmharness_fairness import parity
from fairlearn.metrics import demographic_parity_ratio

from dmharness.contracts.task import Predictions
from dmharness.errors import DataError


@pytest.fixture
def task_of(cell_of):
    def task_of(**options):
        entry = {"task": "fairness", "dataset": "toy", **options}
        return cell_of("erm", entry).table.default_task()

    return task_of


def predictions(margins, labels, groups):
    logits = np.c_[np.zeros(len(margins)), margins]
    return Predictions(logits, logits, logits, np.asarray(labels), np.asarray(groups))


def test_the_sensitive_column_is_not_an_input(task_of, dataset):
    data = dataset("toy")
    test = data.source.test
    swapped = test.features.assign(sex=test.features["sex"].map({"m": "f", "f": "m"}))
    altered = replace(data, source=replace(data.source, test=replace(test, features=swapped)))
    first, second = (task_of().prepare(each, 0, 0.2).test for each in (data, altered))
    assert (first.inputs == second.inputs).all()
    assert (first.groups == 1 - second.groups).all()


def test_groups_are_named_after_their_values(task_of, dataset):
    data = dataset("toy")
    problem = task_of(sensitive=["sex", "region"]).prepare(data, 0, 0.2)
    frame = data.source.test.features
    expected = frame["sex"] + " & " + frame["region"]
    assert [problem.groups[group] for group in problem.test.groups] == expected.tolist()


def test_adult_keeps_its_official_test_split_for_every_seed(task_of, dataset):
    first, second = (task_of().prepare(dataset("adult"), seed, 0.2) for seed in (0, 1))
    assert np.bincount(first.test.labels).tolist() == [12435, 3846]
    assert (first.test.labels == second.test.labels).all()
    assert (first.validation.labels != second.validation.labels).any()


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [("toy", {"sensitive": "Sexx"}, "nearest is 'sex'"), ("shifted", {}, "needs a table")],
)
def test_unfit_data_is_refused(task_of, dataset, name, options, message):
    with pytest.raises(DataError, match=message):
        task_of(**options).prepare(dataset(name), 0, 0.2)


def test_selection_prefers_accurate_to_fair_to_unfair_to_constant(task_of):
    groups, rank = np.repeat([0, 1], 5000), np.tile(np.arange(5000), 2) / 5000
    labels = (rank < np.where(groups, 0.4, 0.1)).astype(int)

    def score(*rates):
        margins = np.where(rank < np.array(rates)[groups], 1.0, -1.0)
        return task_of(min_dp_ratio=0.8).score(predictions(margins, labels, groups))

    meets, wastefully_fair, lucky, unfair = (0.18, 0.2), (0.5, 0.5), (0.321, 0.4), (0.1, 0.4)
    scores = [score(*rates) for rates in (meets, (0.45, 0.45), lucky, unfair, (0, 0))]
    assert (np.diff(scores) < 0).all()
    assert score(*wastefully_fair) == score(0.002, 0.002) == score(1, 1) == score(0, 0)


def test_the_standard_error_of_the_ratio_is_its_spread_over_samples():
    generator, groups = np.random.default_rng(0), np.repeat([0, 1], [1000, 2000])
    samples = [generator.random(3000) < np.where(groups, 0.25, 0.15) for _ in range(400)]
    ratios, errors = np.transpose(
        [parity.ratio_and_error(predictions(s - 0.5, groups, groups)) for s in samples]
    )
    assert ratios[0] == pytest.approx(
        demographic_parity_ratio(groups, samples[0], sensitive_features=groups)
    )
    assert errors.mean() == pytest.approx(ratios.std(), rel=0.1)


@pytest.mark.parametrize("seed", range(3))
def test_group_thresholds_equal_an_exhaustive_search(seed):
    generator, groups = np.random.default_rng(seed), np.repeat([0, 1], 50)
    margins = generator.normal(2 * groups - 1)
    labels = (margins + generator.logistic(size=100) > 0).astype(int)
    scored = predictions(margins, labels, groups)
    best = 0
    for cuts in product(*([-np.inf, *margins[groups == group]] for group in (0, 1))):
        decided = margins > np.array(cuts)[groups]
        low, high = sorted(np.bincount(groups, decided))
        if low >= 0.81 * high:
            best = max(best, (decided == labels).mean())
    decided = parity.decisions(parity.with_group_thresholds(scored, scored, 0.81))
    assert (decided == labels).mean() == pytest.approx(best)
    assert demographic_parity_ratio(labels, decided, sensitive_features=groups) >= 0.81
