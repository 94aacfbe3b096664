"""Fixtures for the core's tests and the plugins': small datasets, and training without a spec."""

import os
import sys
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import integrate, stats
from threadpoolctl import threadpool_limits

from dmharness.contracts.data import Data, Dataset, Domain, Rows
from dmharness.contracts.method import Setup
from dmharness.data.files import load_datasets
from dmharness.data.splitting import prepare
from dmharness.engine.loop import Replica, Trainer
from dmharness.registry import Registry
from dmharness.spec.resolve import plan
from dmharness.training.randomness import Randomness

# Triton reads this when it is first imported, which torch may do during any test.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"


def toy_datasets():
    """Local classes, so that they reach worker processes by value."""

    class Toy(Dataset):
        """`proxy` gives away `sex`, and the label depends on both."""

        name = "toy"

        def load(self, paths):
            generator = np.random.default_rng(0)

            def rows(count):
                male = generator.random(count) < 0.65
                skill, proxy = generator.normal(size=count), generator.normal(2.0 * male, 0.7)
                frame = pd.DataFrame({"skill": skill, "proxy": proxy})
                frame["sex"] = np.where(male, "m", "f")
                frame["region"] = generator.choice(["north", "south", "east"], count)
                labels = 2 * skill + 2 * male + generator.logistic(size=count) > 1.5
                return Rows(frame, labels.astype(np.int64))

            return Data(("no", "yes"), Domain("toy", rows(1500), rows(600)))

    class Shifted(Dataset):
        """Three clusters, which the target moves sideways."""

        name = "shifted"

        def load(self, paths):
            generator = np.random.default_rng(0)

            def rows(count, shift):
                labels = generator.integers(3, size=count)
                points = 3 * np.eye(3, 5)[labels] + generator.normal(size=(count, 5)) + shift
                return Rows(points.astype(np.float32), labels)

            source = Domain("here", rows(800, 0), rows(200, 0))
            shift = np.array([2, 0, 0, 2, 0])
            return Data(
                ("a", "b", "c"), source, Domain("there", rows(600, shift), rows(200, shift))
            )

    return [Toy, Shifted]


@pytest.fixture(scope="session", autouse=True)
def _one_thread():
    torch.set_num_threads(1)
    # Each core has a test process already, and the libraries' further threads would only spin.
    if "PYTEST_XDIST_WORKER" in os.environ:
        os.environ["OMP_NUM_THREADS"] = "1"
        threadpool_limits(1)


@pytest.fixture(autouse=True)
def _own_import_path():
    """An added file puts its folder on the path, where a later test would find its neighbours."""
    before = list(sys.path)
    yield
    sys.path[:] = before


@pytest.fixture
def install_report(tmp_path, monkeypatch):
    """Installs a package whose report plugin is this source."""

    def install_report(name, source):
        site, module = tmp_path / "site", f"report_{name}"
        (info := site / f"{name}-1.dist-info").mkdir(parents=True)
        (info / "METADATA").write_text(f"Name: {name}\nVersion: 1\n")
        (info / "entry_points.txt").write_text(f"[dmharness.reports]\n{name} = {module}\n")
        (site / f"{module}.py").write_text(source)
        monkeypatch.syspath_prepend(site)
        monkeypatch.delitem(sys.modules, module, raising=False)

    return install_report


@pytest.fixture
def recommend(monkeypatch):
    """So short a run would leave the recommendation to chance."""

    def recommend(method):
        chosen = property(lambda standings: standings.table.finished(method))
        monkeypatch.setattr("dmharness.reporting.standings.Standings.recommended", chosen)

    return recommend


@pytest.fixture(scope="session")
def toys():
    return toy_datasets()


@pytest.fixture(scope="session")
def installed(toys):
    registry = Registry.discover()
    for dataset in toys:
        registry.add(dataset)
    return registry


@pytest.fixture(scope="session")
def dataset(installed):
    @cache
    def load(name):
        return load_datasets([installed.datasets[name].plugin], None, pytest.fail)[name].data

    return load


@pytest.fixture(scope="session")
def cell_of(installed):
    def cell_of(method, task, **sections):
        spec = {"methods": [method], "tasks": [task], "rivals": False, **sections}
        return plan(spec, installed, say=pytest.fail).cells[-1]

    return cell_of


@dataclass
class Session:
    """A trainer with its data."""

    trainer: Trainer
    problems: dict
    seeds: list

    def predictions(self, split):
        splits = {seed: getattr(problem, split) for seed, problem in self.problems.items()}
        predicted = self.trainer.network.predict(splits, self.seeds)
        scales = (self.problems[seed].label_scale for seed in self.seeds)
        return [replace(p, label_scale=s) for p, s in zip(predicted, scales, strict=True)]


@pytest.fixture(scope="session")
def session_of(dataset):
    def session_of(cell, replicas=((0, {}),), data=None, device="cpu"):
        data = data or dataset(cell.table.dataset.name)
        seeds = [seed for seed, _ in replicas]
        problems = {seed: prepare(cell.table.default_task(), data, seed, 0.2) for seed in seeds}
        trainer = Trainer(
            cell,
            [Replica(*replica) for replica in replicas],
            {seed: problem.train for seed, problem in problems.items()},
            {seed: problem.validation for seed, problem in problems.items()},
            len(data.classes),
            torch.device(device),
        )
        return Session(trainer, problems, seeds)

    return session_of


@pytest.fixture(scope="session")
def method_of(installed):
    def method_of(name, dimension, groups=2, features=1, **options):
        method = installed.methods[name].plugin
        setup = Setup(dimension, groups, features, Randomness([0], "test", torch.device("cpu")))
        return method([method.Options(**options)], setup)

    return method_of


@pytest.fixture(scope="session")
def gaussian_jsd():
    """By quadrature, in nats, for two normal distributions of one deviation."""

    def gaussian_jsd(gap, deviation):
        first, second = stats.norm(0, deviation), stats.norm(gap, deviation)

        def integrand(z):
            return first.pdf(z) * np.log(2 * first.pdf(z) / (first.pdf(z) + second.pdf(z)))

        return integrate.quad(integrand, -8 * deviation, 8 * deviation)[0]

    return gaussian_jsd
