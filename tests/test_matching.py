"""Each method really matches, on real data, and so does a plain function."""

from functools import cache

import numpy as np
import pytest
import torch

import dmharness
from dmharness.contracts.method import Cloud, Setup
from dmharness.contracts.task import Batch
from dmharness.training.randomness import Randomness

TASKS = {
    "latent": {"task": "fairness", "dataset": "adult", "site": "latent"},
    "logit": {"task": "fairness", "dataset": "adult", "site": "logit"},
    "adaptation": {"task": "adaptation", "dataset": "mnist-digits", "train": {"steps": 1000}},
}
HIGH_WEIGHT = {
    "mmd": {"weight": 30},
    "sinkhorn": {"weight": 20},
    "adversarial": {"weight": 3},
    "vaub": {"weight": 1, "beta": 10},
}


@pytest.fixture(scope="module")
def distance(cell_of, session_of):
    @cache
    def distance(method, task):
        entry = {"method": method, **HIGH_WEIGHT.get(method, {})}
        session = session_of(cell_of(entry, TASKS[task], train={"steps": 400}))
        session.trainer.fit()
        (validation,) = session.predictions("validation")
        compared = session.trainer.task.measured(validation, validation)[""]
        return dmharness.measure(compared.points, compared.groups, compared.whiten)

    return distance


@pytest.mark.parametrize(
    ("method", "task"), [(m, t) for m in HIGH_WEIGHT for t in TASKS if (m, t) != ("vaub", "logit")]
)
def test_a_high_weight_brings_the_groups_closer_than_erm(distance, method, task):
    matched, erm = distance(method, task), distance("erm", task)
    assert matched.mmd < 0.7 * erm.mmd
    assert matched.probe_auc < erm.probe_auc


@dmharness.divergence
def energy(x, y):
    return 2 * torch.cdist(x, y).mean() - torch.cdist(x, x).mean() - torch.cdist(y, y).mean()


@pytest.fixture
def forecast_after(installed):
    """Where the penalty alone takes a constant forecast, when 70% of the labels are 1."""

    def forecast_after(method, start, dimension, rows=64, **options):
        calibration = installed.tasks["calibration"].plugin
        task = calibration([calibration.Options()], torch.device("cpu"))
        setup = Setup(dimension + 2, 2, dimension, Randomness([0], "test", torch.device("cpu")))
        method = method([method.Options(**options)], setup)
        torch.manual_seed(0)
        log_odds = torch.tensor(start).logit().requires_grad_()
        optimiser = torch.optim.Adam([log_odds], 0.03, betas=(0.5, 0.999))
        critic = method.critic and torch.optim.Adam(method.critic.parameters(), 3e-3, (0.5, 0.999))
        path = []
        for _ in range(500):
            inputs, labels = torch.randn(1, rows, dimension), (torch.rand(1, rows) < 0.7).long()
            logits = (log_odds * torch.tensor([0.0, 1.0])).expand(1, rows, 2)
            (clouds,) = task.clouds(Batch(inputs, labels, inputs, logits, None, [rows]))
            if critic:
                critic.zero_grad()
                method.critic_loss([cloud.detach() for cloud in clouds]).backward()
                critic.step()
            optimiser.zero_grad()
            method.penalty(clouds).backward()
            optimiser.step()
            path.append(log_odds.sigmoid().item())
        return np.mean(path[250:])

    return forecast_after


@pytest.mark.parametrize("start", [0.2, 0.97])
@pytest.mark.parametrize("name", ["sinkhorn", "adversarial", "energy"])
def test_the_penalty_alone_moves_a_forecast_toward_the_truth(
    installed, forecast_after, name, start
):
    method = energy.method if name == "energy" else installed.methods[name].plugin
    assert abs(forecast_after(method, start, dimension=4) - 0.7) < 0.08


@pytest.mark.parametrize("start", [0.2, 0.97])
@pytest.mark.parametrize("dimension", [2, 300])
@pytest.mark.parametrize("bandwidth", [0.25, 1.0])
def test_mmd_lands_on_the_truth(installed, forecast_after, start, dimension, bandwidth):
    mmd = installed.methods["mmd"].plugin
    assert forecast_after(mmd, start, dimension, bandwidth=bandwidth) == pytest.approx(
        0.7, abs=0.015
    )


def function_method(function, replicas=1):
    method = dmharness.divergence(function).method
    randomness = Randomness(range(replicas), "test", torch.device("cpu"))
    return method([method.Options()] * replicas, Setup(2, 2, 2, randomness))


def test_a_decorated_function_is_still_the_function_and_sees_one_replica_at_a_time():
    x, y = torch.randn(2, 3, 6, 2, generator=torch.Generator().manual_seed(0))
    x[1, 0, 0] = torch.nan
    values = function_method(energy.function, 3).penalty([Cloud(x), Cloud(y)])
    expected = torch.stack([energy(*pair) for pair in zip(x, y, strict=True)])
    torch.testing.assert_close(values, expected, equal_nan=True)
    assert values.isnan().tolist() == [False, True, False]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x, y: (x - y).sum(0), r"one element, not shape \(2,\)"),
        (lambda x, y: (x - y).sum().item(), "one element, not <class 'float'>"),
        (lambda x, y: (x - y).sum().detach(), "no gradient"),
    ],
)
def test_a_function_that_cannot_train_is_refused(function, message):
    clouds = [Cloud(torch.ones(1, 3, 2, requires_grad=True)), Cloud(torch.zeros(1, 3, 2))]
    with pytest.raises(TypeError, match=message):
        function_method(function).penalty(clouds)
