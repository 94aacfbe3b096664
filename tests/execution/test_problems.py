import gc
from dataclasses import replace

import numpy as np
import pytest
import torch

from dmharness.execution import problems

CPU = torch.device("cpu")


@pytest.fixture
def data(dataset):
    return replace(dataset("toy"))


@pytest.fixture
def table_of(cell_of):
    def table_of(method="mmd", train=None, **options):
        task = {"task": "fairness", "dataset": "toy", **options}
        return cell_of(method, task, train=train or {}).table

    return table_of


def test_only_the_same_request_gets_the_same_problem(table_of, data):
    first = problems.prepare(table_of(), data, "", 0, CPU)
    others = [
        problems.prepare(table_of(), data, "", 1, CPU),
        problems.prepare(table_of(), replace(data), "", 0, CPU),
        problems.prepare(table_of(sensitive="region"), data, "", 0, CPU),
        problems.prepare(table_of(train={"validation_fraction": 0.3}), data, "", 0, CPU),
    ]
    assert first not in others
    assert problems.prepare(table_of("sinkhorn"), data, "", 0, CPU) is first


def test_the_least_recently_used_makes_room(table_of, data, monkeypatch):
    table = table_of()
    first = [problems.prepare(table, data, "", seed, CPU) for seed in (0, 1, 0)]
    monkeypatch.setattr(problems, "MOST_BYTES_ON_A_CPU", 2 * first[0].nbytes)
    problems.prepare(table, data, "", 2, CPU)
    assert problems.prepare(table, data, "", 0, CPU) is first[0]
    assert problems.prepare(table, data, "", 1, CPU) is not first[1]


def test_nothing_outlives_its_data(table_of, dataset):
    data = replace(dataset("toy"))
    prepared = problems.prepare(table_of(), data, "", 0, CPU)
    del data
    gc.collect()
    assert prepared not in problems._kept


def test_preparing_leaves_the_global_streams_alone(table_of, data):
    table = table_of()

    class Drawing(table.task):
        def prepare(self, *arguments):
            return replace(super().prepare(*arguments), facts={"drawn": np.random.random()})

    np.random.seed(0)
    problems.prepare(replace(table, task=Drawing), data, "", 0, CPU)
    assert np.random.random() == np.random.RandomState(0).random()
