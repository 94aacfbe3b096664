"""Each check of a method catches a fault of its own, and lets unusual but sound methods pass."""

import random
import re
from collections import deque
from types import SimpleNamespace
from typing import Annotated

import numpy as np
import pytest
import torch
from torch import nn

from dmharness import divergence
from dmharness.checks.methods import SUITE
from dmharness.checks.suite import Subject
from dmharness.contracts.method import Cloud, Method, PairwiseMethod, Setup
from dmharness.contracts.options import Search
from dmharness.training.layers import Linear
from dmharness.training.randomness import Randomness


def gap(first, second, transform=torch.tanh):
    means = [cloud.mean(transform(cloud.points)) for cloud in (first, second)]
    return (means[0] - means[1]).square().sum(1)


def method(between, build=None, **body):
    """`between` takes the method and two clouds. `build(options, setup)` gives attributes."""

    def __init__(self, options, setup):
        PairwiseMethod.__init__(self, options, setup)
        for key, value in (build(options, setup) if build else {}).items():
            setattr(self, key, value)

    body |= {"name": "faulty", "between": between, "__init__": __init__}
    return type("Faulty", (PairwiseMethod,), body)


def sound(self, first, second):
    return gap(first, second)


def critic(options, setup):
    return {"critic": Linear(setup.dimension, 1, setup.randomness)}


class Scaled(Method.Options):
    scale: Annotated[float, Search(0.5, 2.0)] = 1.0


def counting(self, first, second):
    self.calls += 1
    return gap(first, second) * min(self.calls / 100, 1)


def strict(self, first, second):
    if first.points.isnan().any():
        raise ValueError("the points hold NaN")
    return gap(first, second)


@divergence
def equal_sizes(x, y):
    return (x - y).square().mean()


@divergence
def root_of_zero(x, y):
    return (x[:, None] - y).square().sum(2).sqrt().mean()


@divergence
def unseeded(x, y):
    return (x.mean(0) - y.mean(0)).square().sum() * np.random.default_rng().random()


def replayable(between, build=None):
    return method(between, build, replayable=True)


def remembering(remember, build=None, guarded=False, **body):
    """A method that calls `remember(self, means)` with the first cloud's means [R, d]."""

    def between(self, first, second):
        if self.training or not guarded:
            remember(self, first.mean(first.points).detach())
        return gap(first, second)

    return method(between, build, **body)


def zeros(setup):
    return torch.zeros(setup.randomness.replicas, setup.dimension)


def closure(options, setup):
    rows = []
    return {"keep": lambda means: rows.append(means)}


MEMORIES = {
    "self.bank": (lambda m, x: m.bank.append(x), lambda *_: {"bank": []}),
    "self.queue": (lambda m, x: m.queue.append(x), lambda *_: {"queue": deque(maxlen=2)}),
    "self.mean": (lambda m, x: m.mean.lerp_(x, 0.1), lambda _, s: {"mean": nn.Buffer(zeros(s))}),
    "self.centre": (
        lambda m, x: m.centre.data.copy_(x),
        lambda _, s: {"centre": nn.Parameter(zeros(s))},
    ),
    "self.helper.last": (
        lambda m, x: setattr(m.helper, "last", x.numpy()),
        lambda *_: {"helper": SimpleNamespace()},
    ),
    "self.calls": (lambda m, x: setattr(m, "calls", m.calls + 1), lambda *_: {"calls": 0}),
    "self.keep.rows": (lambda m, x: m.keep(x), closure),
}

BANK = []


@divergence
def banking(x, y):
    BANK.append(len(x))
    return (x.mean(0) - y.mean(0)).square().sum()


FAULTS = [
    ("validation_leaves_no_trace", banking.method, "function.BANK"),
    *(("validation_leaves_no_trace", remembering(*how), path) for path, how in MEMORIES.items()),
    ("validation_leaves_no_trace", remembering(MEMORIES["self.bank"][0], bank=[]), "self.bank"),
    (
        "finite_scalar",
        method(lambda _, a, b: gap(a, b).sum()),
        r"shape \[\] and not a tensor \[3\]",
    ),
    ("finite_scalar", method(lambda _, a, b: gap(a, b, torch.log)), "penalty gave .nan"),
    ("finite_scalar", equal_sizes, r"size of tensor a.*test_faulty_methods.py, line \d+"),
    ("finite_scalar", method(lambda _, a, b: a.probs.sum((1, 2))), "NoneType"),
    ("finite_scalar", method(sound, critic), "no critic_loss"),
    ("gradient_through_points", method(lambda _, a, b: gap(a.detach(), b.detach())), "is zero"),
    ("gradient_through_points", method(lambda _, a, b: gap(a, b, torch.round)), "is zero"),
    ("gradient_through_points", root_of_zero, "not finite.*coincide"),
    (
        "gradient_through_weights",
        method(lambda _, a, b: (a.points.mean(1) - b.points.mean(1)).square().sum(1)),
        "is zero on a weighted cloud",
    ),
    ("critic_learns", method(sound, critic, critic_loss=lambda _, c: gap(*c)), "no gradient"),
    ("critic_learns", method(sound, critic_loss=lambda _, c: gap(*c)), "self.critic is None"),
    ("larger_when_apart", method(lambda _, a, b: -gap(a, b)), "for distant ones"),
    ("differs_from_weight_0", method(lambda _, a, b: 1e-12 * gap(a, b)), "that of weight 0"),
    ("same_seed_same_result", unseeded, "two runs of seed 0"),
    (
        "stacked_equals_looped",
        method(lambda _, a, b: gap(a, b) / a.points.abs().max()),
        "penalty in a stack and alone differ",
    ),
    (
        "stacked_equals_looped",
        method(lambda m, a, b: m.scale * gap(a, b), lambda o, _: dict(o[0]), Options=Scaled),
        "penalty in a stack and alone differ",
    ),
    (
        "stacked_equals_looped",
        method(lambda _, a, b: gap(a, b, lambda points: points + torch.randn_like(points))),
        "penalty in a stack and alone differ",
    ),
    (
        "stacked_equals_looped",
        method(lambda m, a, b: gap(a, b, m.net), lambda _, s: {"net": nn.Linear(s.dimension, 4)}),
        "net.weight .* has no replica axis",
    ),
    ("nan_stays_in_its_replica", method(strict), "the points hold NaN"),
    ("nan_stays_in_its_replica", method(lambda _, a, b: gap(a, b) + 0 * a.points.max()), "spoiled"),
    ("three_groups", method(sound, penalty=lambda _, c: gap(*c[:2])), r"depend on clouds\[2\]"),
    ("three_groups", method(sound, penalty=lambda _, c: gap(*c)), "not callable"),
    (
        "replayable_as_claimed",
        replayable(lambda _, a, b: gap(a, b) / a.points.std().item()),
        "item",
    ),
    ("replayable_as_claimed", replayable(strict), "does not stay on the device"),
    (
        "replayable_as_claimed",
        replayable(lambda _, a, b: gap(a, b) + torch.linalg.eigvalsh(a.points.mT @ a.points)[:, 0]),
        "makes the host wait",
    ),
    (
        "replayable_as_claimed",
        replayable(lambda _, a, b: gap(a, b) * torch.tensor([2.0]).to(a.points)),
        "made on the host",
    ),
    (
        "replayable_as_claimed",
        replayable(lambda _, a, b: gap(a, b) * a.points.new_tensor([2.0])),
        "made on the host",
    ),
    (
        "replayable_as_claimed",
        replayable(lambda _, a, b: gap(a, b, lambda points: points[:, :, [0, 1]])),
        "made on the host",
    ),
    (
        "replayable_as_claimed",
        replayable(counting, lambda *_: {"calls": 0}),
        "different operations",
    ),
]


@pytest.mark.parametrize(("name", "plugin", "finding"), FAULTS, ids=[fault[0] for fault in FAULTS])
def test_a_fault_is_found_and_its_mend_is_told(verdict, name, plugin, finding):
    found = verdict("method", name, plugin)
    assert found.status == "failed"
    assert re.search(finding, found.finding), found.finding
    assert found.mend


def test_every_check_has_a_fault_to_find():
    assert {fault[0] for fault in FAULTS} == {check.name for check in SUITE}


@pytest.mark.parametrize("path", MEMORIES)
def test_state_that_changes_only_in_training_passes(verdict, path):
    plugin = remembering(*MEMORIES[path], guarded=True)
    assert verdict("method", "validation_leaves_no_trace", plugin).status == "ok"


@divergence
def with_item(x, y):
    return (x.mean(0) - y.mean(0)).square().sum() / (1 + x.std().item())


@divergence
def with_geomloss(x, y):
    return pytest.importorskip("geomloss").SamplesLoss("sinkhorn", blur=0.3, scaling=0.2)(x, y)


@divergence
def with_pot(x, y):
    ot = pytest.importorskip("ot")
    return ot.emd2(x.new_ones(len(x)) / len(x), y.new_ones(len(y)) / len(y), ot.dist(x, y))


@divergence
def with_global_generators(x, y):
    directions = torch.randn(x.shape[1], 4) + np.random.rand() + random.random()
    return ((x.mean(0) - y.mean(0)) @ directions).square().sum()


@pytest.mark.parametrize(
    "plugin",
    [each.method for each in (with_item, with_geomloss, with_pot, with_global_generators)],
    ids=lambda plugin: plugin.name,
)
def test_a_sound_function_passes(plugin):
    unpassed = {c.name: v.status for c in SUITE if (v := c(Subject(plugin))).status != "ok"}
    assert unpassed == {"critic_learns": "skipped", "replayable_as_claimed": "skipped"}


def test_a_function_draws_anew_at_each_call_and_leaves_the_global_streams_alone():
    plugin = with_global_generators.method
    setup = Setup(2, 2, 2, Randomness([0, 1, 0], "test", torch.device("cpu")))
    built, clouds = plugin([plugin.Options()] * 3, setup), torch.eye(2).expand(3, 2, 2).split(1, 1)
    before = torch.get_rng_state(), random.getstate()
    first, second = (built.between(*map(Cloud, clouds)) for _ in range(2))
    assert first[0] == first[2] != first[1]
    assert (first != second).all()
    assert torch.equal(before[0], torch.get_rng_state())
    assert before[1] == random.getstate()
