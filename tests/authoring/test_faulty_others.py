"""Each check of a task, a dataset and an encoder catches a fault of its own."""

import hashlib
import re
import threading
from dataclasses import replace
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pytest
import torch
from torch import nn

from dmharness import encoder
from dmharness.checks.synthetic import EveryCloud, TwoClasses
from dmharness.checks.targets import SUITES
from dmharness.contracts.data import DataFile, Rows
from dmharness.contracts.method import Cloud
from dmharness.errors import DataError


def task(**body):
    return type("Faulty", (EveryCloud,), body)


def preparing(change):
    def prepare(self, data, seed, fraction):
        return change(EveryCloud.prepare(self, data, seed, fraction), seed)

    return task(prepare=prepare)


def clouds(change):
    def changed(self, batch):
        return [[change(cloud) for cloud in EveryCloud.clouds(self, batch)[0]]]

    return task(clouds=changed)


def points(change):
    return clouds(lambda cloud: replace(cloud, points=change(cloud.points)))


def refuse(*_):
    raise DataError("it wants sound")


def centred_on_test(problem, seed):
    inputs = problem.train.inputs - problem.test.inputs.mean(0)
    return replace(problem, train=replace(problem.train, inputs=inputs))


def weighted(total):
    return clouds(lambda c: replace(c, weights=c.points[:, :, 0].softmax(1) * total))


TASKS = [
    ("splits_stack", task(prepare=refuse), "accepts none .*it wants sound"),
    (
        "splits_stack",
        task(prepare=lambda self, data, seed, _: EveryCloud.prepare(self, data, 0, 0.2 + seed / 9)),
        "two seeds give train shapes",
    ),
    ("splits_stack", preparing(lambda p, _: replace(p, groups=("one",))), "not the indices"),
    ("test_rows_stay_out", preparing(lambda p, _: replace(p, validation=p.test)), "validation"),
    ("test_rows_stay_out", preparing(centred_on_test), "other train inputs"),
    ("clouds_as_offered", clouds(lambda cloud: Cloud(cloud.points)), "has no posterior"),
    ("clouds_as_offered", clouds(lambda cloud: replace(cloud, probs=None)), "lacks probs"),
    ("clouds_as_offered", weighted(2), "do not sum to 1"),
    ("clouds_as_offered", task(clouds=lambda _, batch: [[Cloud(batch.latent)]]), "two or more"),
    ("null_clouds_exist", weighted(1), "must define null_clouds"),
    ("differs_from_weight_0", points(torch.detach), "that of weight 0"),
    ("scores_and_metrics", task(score=lambda *_: np.nan), "the score is nan"),
    ("scores_and_metrics", task(metrics=lambda *_: {"acc": 1}), "column 'accuracy'"),
    ("scores_and_metrics", task(metrics=lambda *_: {"weight": 1}), "a column of every run"),
    ("scores_and_metrics", task(reference_metrics=lambda *_: {"best": {}}), "not in `references`"),
    ("stacked_equals_looped", points(lambda x: x + x.mean(0)), "in a stack and alone differ"),
    ("same_seed_same_result", points(lambda x: x * np.random.default_rng().random()), "two runs"),
    ("replayable_as_claimed", points(lambda x: x / x.std().item()), "stay on the device"),
]


def dataset(**body):
    return type("Faulty", (TwoClasses,), body)


def with_test_rows(change):
    def load(self, paths):
        data = TwoClasses.load(self, paths)
        return replace(data, source=replace(data.source, test=change(data.source)))

    return dataset(load=load)


def labelled(change):
    return with_test_rows(lambda source: replace(source.test, labels=change(source.test.labels)))


DATASETS = [
    ("declaration", dataset(files=(DataFile("../up.csv", "0" * 64),)), "out of the data folder"),
    ("declaration", dataset(files=(DataFile("a.csv", "md5:1"),)), "64 lower-case"),
    ("declaration", dataset(defaults={"training": {}}), "'training'"),
    ("declaration", dataset(defaults={"train": {"stpes": 1}}), "stpes"),
    ("features_fit_together", dataset(load=lambda *_: 1 / 0), "ZeroDivisionError.*line"),
    ("features_fit_together", labelled(lambda labels: labels[1:]), "120 examples and 119 labels"),
    (
        "features_fit_together",
        with_test_rows(lambda s: replace(s.test, features=s.test.features.astype({"a": str}))),
        "'a': 'text'",
    ),
    ("labels_fit_classes", labelled(lambda labels: labels + 1), "the label 2"),
    ("labels_fit_classes", labelled(lambda labels: labels * 1.0), "are float64"),
    (
        "test_rows_are_unseen",
        with_test_rows(lambda s: Rows(s.train.features[:50], s.train.labels[:50])),
        "100% of the test rows",
    ),
    (
        "same_rows_every_time",
        labelled(lambda y: np.random.default_rng().permutation(y)),
        "two loads",
    ),
]


def network(forward, extra=lambda: None):
    class Faulty(nn.Module):
        def __init__(self, shape):
            super().__init__()
            self.layer, self.extra = nn.Linear(shape[0], 8), extra()

        def forward(self, inputs):
            return forward(self, self.layer(inputs))

    return encoder(Faulty)


ENCODERS = [
    ("finite_output", network(lambda _, x: x.log()), "NaN"),
    ("finite_output", network(lambda _, x: (x, x)), r"for inputs \[12\], .*one tensor"),
    ("gradient_reaches_parameters", network(lambda _, x: x.detach()), "no parameter gets"),
    (
        "gradient_reaches_parameters",
        network(lambda m, x: m.extra[0](x), lambda: [nn.Linear(8, 8)]),
        "not among its parameters",
    ),
    ("rows_are_independent", network(lambda _, x: x - x.mean(0)), "another in a batch"),
    (
        "stacked_equals_looped",
        network(lambda m, x: x @ m.extra, lambda: torch.randn(8, 8)),
        "in a stack and alone differ",
    ),
    (
        "same_seed_same_result",
        network(lambda _, x: x * np.random.default_rng().random()),
        "two runs",
    ),
]
FAULTS = {"task": TASKS, "dataset": DATASETS, "encoder": ENCODERS}


@pytest.mark.parametrize(
    ("kind", "name", "plugin", "finding"),
    [pytest.param(kind, *each, id=f"{kind} {each[0]}") for kind in FAULTS for each in FAULTS[kind]],
)
def test_a_fault_is_found(verdict, kind, name, plugin, finding):
    found = verdict(kind, name, plugin)
    assert (found.status, bool(found.mend)) == ("failed", True)
    assert re.search(finding, found.finding), found.finding


@pytest.mark.parametrize(
    ("kind", "sound"),
    [("task", task()), ("dataset", dataset()), ("encoder", network(lambda _, x: x))],
)
def test_every_check_has_a_fault_to_find_and_passes_without_it(verdict, kind, sound):
    statuses = {check.name: verdict(kind, check.name, sound).status for check in SUITES[kind]}
    assert statuses == {fault[0]: "ok" for fault in FAULTS[kind]}


def test_files_are_downloaded_only_on_request_and_a_wrong_one_fails(verdict, tmp_path):
    (tmp_path / "served.csv").write_bytes(b"a,b\n")
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/served.csv"
        file = DataFile("checked/rows.csv", hashlib.sha256(b"a,b\n").hexdigest(), url)
        check = partial(
            verdict, "dataset", "labels_fit_classes", dataset(files=(file,)), data_dir=tmp_path
        )
        try:
            assert check().status == "skipped"
            assert not (tmp_path / file.path).exists()
            assert check(download=True).status == "ok"
        finally:
            server.shutdown()
    (tmp_path / file.path).write_bytes(b"other")
    assert (check().status, "has the sha256" in check().finding) == ("failed", True)
