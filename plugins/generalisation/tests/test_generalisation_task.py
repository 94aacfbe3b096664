from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch

from dmharness import UNLABELLED, Batch, Data, DataError, Domain, Rows

TASK = {"task": "generalisation", "dataset": "shifted"}


def domain(name, count, agreement, shift=0.0):
    """`cause` tells of the label everywhere, and `proxy` by as much as it agrees with it here."""
    generator = np.random.default_rng(count)

    def rows(count):
        labels = generator.permutation(count) % 2
        table = pd.DataFrame({"cause": generator.normal(2.0 * labels + shift)})
        table["proxy"] = generator.normal(labels ^ (generator.random(count) > agreement), 0.1)
        return Rows(table.assign(kind=generator.choice(["plain", name], count)), labels)

    return Domain(name, rows(count), rows(count // 2))


def towns(target=None):
    others = (domain("oslo", 200, 0.8), domain("rome", 100, 0.9))
    return Data(
        ("no", "yes"), domain("bern", 300, 0.99), target or domain("kyiv", 240, 0.1), others
    )


@pytest.fixture
def task_of(cell_of):
    return lambda **options: cell_of("erm", TASK | options).table.default_task()


@pytest.mark.parametrize("method", ["erm", "jdot", "v-rex", "group-dro"])
def test_no_target_row_reaches_the_encoder_training_or_selection(cell_of, session_of, method):
    cell = cell_of(method, TASK, train={"steps": 15, "batch_size": 48})
    both = towns(), towns(domain("lima", 90, 1, shift=50))
    first, second = (session_of(cell, data=data) for data in both)
    for session in (first, second):
        session.trainer.fit()
    encoders = [session.problems[0].encoder for session in (first, second)]
    assert encoders[0].columns == encoders[1].columns
    np.testing.assert_equal(encoders[0].arrays, encoders[1].arrays)
    torch.testing.assert_close(
        *(s.trainer.network.state_dict() for s in (first, second)), atol=0, rtol=0
    )
    task = first.trainer.task
    assert len({task.score(*session.predictions("validation")) for session in (first, second)}) == 1
    metrics = [
        task.metrics(*s.predictions("validation"), *s.predictions("test")) for s in (first, second)
    ]
    assert metrics[0]["source_accuracy"] == metrics[1]["source_accuracy"]
    assert metrics[0]["nll"] != metrics[1]["nll"]


def test_the_oracle_reads_the_targets_labelled_training_rows_and_not_its_test_rows(task_of):
    data = towns()
    data.target.train.labels[:40] = UNLABELLED
    problem = task_of().prepare(data, 0, 0.2)
    assert problem.groups_in("test") == ("bern", "oslo", "rome", "kyiv")
    assert np.bincount(problem.test.groups).tolist() == [150, 100, 50, 120]
    expected = problem.encoder(data.target.train.features[40:])
    assert sorted(map(bytes, problem.withheld_rows.inputs)) == sorted(map(bytes, expected))
    data.target.train.labels[:] = UNLABELLED
    assert not task_of().prepare(data, 0, 0.2).has_oracle


def test_all_sources_are_matched_with_each_other_and_may_use_their_labels(task_of):
    latent, logits = torch.randn(2, 1, 9, 2)
    labels = torch.tensor([[0, 1, 1, 1, 1, 0, 0, 0, 0]])
    (clouds,) = task_of().clouds(Batch(latent, labels, latent, logits, None, [2, 3, 4]))
    assert [cloud.beliefs[0, :, 1].tolist() for cloud in clouds] == [[0, 1], [1] * 3, [0] * 4]


def test_the_options_pick_the_domains_and_name_the_table(cell_of):
    table = cell_of("erm", TASK | {"source": ["rome", "kyiv"], "target": "oslo"}).table
    problem = table.default_task().prepare(towns(), 0, 0.2)
    assert table.name == "generalisation-shifted-from-rome+kyiv-to-oslo"
    assert (problem.groups, problem.unseen_groups) == (("kyiv", "rome"), ("oslo",))


def test_unfit_domains_are_refused_with_the_cause(task_of):
    data = towns()
    with pytest.raises(DataError, match=r"two or more .* only 'rome'"):
        task_of(source="rome").prepare(data, 0, 0.2)
    with pytest.raises(DataError, match="names no target"):
        task_of().prepare(replace(data, target=None), 0, 0.2)
    data.target.test.labels[:] = UNLABELLED
    with pytest.raises(DataError, match="'kyiv' has no test labels"):
        task_of().prepare(data, 0, 0.2)


@pytest.mark.parametrize("task", ["adaptation", "generalisation"])
def test_the_default_metric_ignores_the_labels_of_a_target_that_is_the_largest_domain(
    cell_of, task
):
    def metric(rare):
        year = np.repeat([2020, 2021, 2022], [200, 200, 500])
        frame = pd.DataFrame({"x": np.random.default_rng(0).normal(size=900), "year": year})
        frame["y"] = np.arange(900) % np.where(np.isin(year, rare), 10, 2) == 0
        dataset = {"file": frame, "label": "y", "domain": "year"}
        table = cell_of("erm", {"task": task, "dataset": dataset, "target": 2022}).table
        return table.default_task().prepare(table.dataset().load({}), 0, 0.2).decision.metric

    assert (metric([2022]), metric([2020, 2021])) == ("accuracy", "balanced_accuracy")
