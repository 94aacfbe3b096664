"""Each method really matches, on real data, and so does a plain function."""

from functools import cache

import numpy as np
import pytest
import torch

import dmharness
from dmharness.contracts.method import Cloud, Setup
from dmharness.contracts.options import declared_ranges
from dmharness.contracts.task import Batch
from dmharness.training.randomness import Randomness

TASKS = {
    "latent": {"task": "fairness", "dataset": "adult", "site": "latent"},
    "logit": {"task": "fairness", "dataset": "adult", "site": "logit"},
    "adaptation": {
        "task": "adaptation",
        "dataset": "mnist-digits",
        "model": {"channels": [8, 16]},
        "train": {"steps": 1000},
    },
}
HIGH_WEIGHT = {
    "mmd": {"weight": 30},
    "sinkhorn": {"weight": 20},
    "adversarial": {"weight": 3},
    "vaub": {"weight": 1, "beta": 10},
}
WITHOUT_SOLVER = ["mean-gap", "coral", "cmd", "energy", "hsic", "sliced-wasserstein"]
IN_FAMILIES = [*WITHOUT_SOLVER, "unbalanced-sinkhorn", "jdot", "wasserstein-critic", "cdan"]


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


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "task"), [(m, t) for m in HIGH_WEIGHT for t in TASKS if (m, t) != ("vaub", "logit")]
)
def test_a_high_weight_brings_the_groups_closer_than_erm(distance, method, task):
    matched, erm = distance(method, task), distance("erm", task)
    assert matched.mmd < 0.7 * erm.mmd
    assert matched.probe_auc < erm.probe_auc


@pytest.mark.parametrize("site", ["latent", "logit"])
@pytest.mark.parametrize("method", IN_FAMILIES)
def test_the_range_of_weights_runs_from_little_effect_to_near_parity(
    installed, cell_of, session_of, method, site
):
    search = declared_ranges(installed.methods[method].plugin.Options)["weight"]
    task = {"task": "fairness", "dataset": "toy", "site": site}
    train = {"steps": 150, "batch_size": 128, "learning_rate": 0.01, "early_stopping": False}
    # CDAN+E's reward for certainty stalls some seeds at the logits, whatever the weight.
    plain = {"entropy_weighting": False} if (method, site) == ("cdan", "logit") else {}
    cell = cell_of(
        {"method": method} | plain, task, train=train, model={"hidden": [16], "latent": 4}
    )
    session = session_of(cell, [(0, {"method.weight": w}) for w in (0, search.low, search.high)])
    session.trainer.fit()
    erm, low, high = (
        np.ptp([rows.probs[rows.groups == group, 1].mean() for group in (0, 1)])
        for rows in session.predictions("validation")
    )
    assert high < 0.25 * erm
    assert low > 0.5 * erm


@pytest.fixture
def built(installed):
    def built(method, dimension, replicas=1, **options):
        method = installed.methods[method].plugin if isinstance(method, str) else method
        randomness = Randomness([0] * replicas, "test", torch.device("cpu"))
        setup = Setup(dimension, 2, dimension, randomness, classes=2)
        return method([method.Options(**options)] * replicas, setup)

    return built


@pytest.mark.parametrize("moved", ["points", "weights"])
@pytest.mark.parametrize("method", WITHOUT_SOLVER)
def test_the_gradient_is_the_slope_of_the_value(built, method, moved):
    torch.manual_seed(0)
    x, y = torch.randn(1, 12, 3) / 2, torch.randn(1, 6, 3) / 2 + 0.4
    start = {"points": x, "weights": torch.randn(1, 12)}

    def penalty(values):
        given = start | {moved: values}
        first = Cloud(given["points"], given["weights"].softmax(1), torch.arange(12) // 2)
        return built(method, 3).penalty([first, Cloud(y, rows=torch.arange(6))])

    here = start[moved].clone().requires_grad_()
    (gradient,) = torch.autograd.grad(penalty(here), here)
    for direction in (gradient / gradient.norm(), torch.randn_like(gradient) / 3):
        ahead, behind = (penalty(start[moved] + step * direction) for step in (0.003, -0.003))
        slope, expected = (ahead - behind).item() / 0.006, (gradient * direction).sum().item()
        assert slope == pytest.approx(expected, abs=0.02 * gradient.norm().item())


@pytest.mark.parametrize("dimension", [1, 2])
@pytest.mark.parametrize("other", [0.0, 1.0], ids=["equal", "opposite"])
@pytest.mark.parametrize("method", IN_FAMILIES)
def test_saturated_predictions_give_finite_gradients(built, method, other, dimension):
    def cloud(positive, count):
        probs = torch.tensor([positive, 1 - positive]).repeat(1, count, 1)
        points = probs[:, :, :dimension].clone().requires_grad_()
        return Cloud(points, probs=probs, beliefs=probs)

    method, clouds = built(method, dimension), [cloud(0.0, 5), cloud(other, 8)]
    method.penalty(clouds).backward()
    if method.critic is not None:
        method.critic_loss([cloud.detach() for cloud in clouds]).backward()
    else:
        assert (method.divergence(clouds).abs().item() > 1e-3) == bool(other)
    leaves = [*method.parameters(), *(cloud.points for cloud in clouds)]
    assert all(leaf.grad.isfinite().all() for leaf in leaves)


@dmharness.divergence
def plain_energy(x, y):
    return 2 * torch.cdist(x, y).mean() - torch.cdist(x, x).mean() - torch.cdist(y, y).mean()


@pytest.fixture
def forecast_after(installed, built):
    """Where the penalty alone takes a constant forecast from each start, if 70% of labels are 1."""

    def forecast_after(method, starts, dimension, rows=64, **options):
        calibration, count = installed.tasks["calibration"].plugin, len(starts)
        task = calibration([calibration.Options()] * count, torch.device("cpu"))
        method = built(method, dimension + 2, count, **options)
        torch.manual_seed(0)
        log_odds = torch.tensor(starts).logit().requires_grad_()
        optimiser = torch.optim.Adam([log_odds], 0.03, betas=(0.5, 0.999))
        critic = method.critic and torch.optim.Adam(method.critic.parameters(), 3e-3, (0.5, 0.999))
        path = []
        for _ in range(500):
            inputs = torch.randn(1, rows, dimension).expand(count, -1, -1)
            labels = (torch.rand(1, rows) < 0.7).long().expand(count, -1)
            logits = (log_odds[:, None, None] * torch.tensor([0.0, 1.0])).expand(count, rows, 2)
            (clouds,) = task.clouds(Batch(inputs, labels, inputs, logits, None, [rows]))
            if critic:
                critic.zero_grad()
                method.critic_loss([cloud.detach() for cloud in clouds]).sum().backward()
                critic.step()
            optimiser.zero_grad()
            method.penalty(clouds).sum().backward()
            optimiser.step()
            path.append(log_odds.sigmoid().tolist())
        return np.mean(path[250:], axis=0)

    return forecast_after


@pytest.mark.slow
@pytest.mark.parametrize(
    "method",
    [
        *("sinkhorn", "unbalanced-sinkhorn", "jdot", "adversarial", "wasserstein-critic", "cdan"),
        pytest.param(plain_energy.method, id="function"),
    ],
)
def test_the_penalty_alone_moves_a_forecast_toward_the_truth(forecast_after, method):
    assert forecast_after(method, [0.2, 0.97], dimension=4) == pytest.approx(0.7, abs=0.08)


@pytest.mark.slow
@pytest.mark.parametrize("dimension", [2, 300])
@pytest.mark.parametrize("bandwidth", [0.25, 1.0])
def test_mmd_lands_on_the_truth(forecast_after, dimension, bandwidth):
    forecasts = forecast_after("mmd", [0.2, 0.97], dimension, bandwidth=bandwidth)
    assert forecasts == pytest.approx(0.7, abs=0.015)


@pytest.mark.slow
@pytest.mark.parametrize(("start", "dimension"), [(0.2, 2), (0.97, 100)])
@pytest.mark.parametrize("method", WITHOUT_SOLVER)
def test_a_method_without_a_solver_lands_on_the_truth(forecast_after, method, start, dimension):
    assert forecast_after(method, [start], dimension) == pytest.approx(0.7, abs=0.02)


def function_method(function, replicas=1):
    method = dmharness.divergence(function).method
    randomness = Randomness(range(replicas), "test", torch.device("cpu"))
    return method([method.Options()] * replicas, Setup(2, 2, 2, randomness))


def test_a_decorated_function_is_still_the_function_and_sees_one_replica_at_a_time():
    x, y = torch.randn(2, 3, 6, 2, generator=torch.Generator().manual_seed(0))
    x[1, 0, 0] = torch.nan
    values = function_method(plain_energy.function, 3).penalty([Cloud(x), Cloud(y)])
    expected = torch.stack([plain_energy(*pair) for pair in zip(x, y, strict=True)])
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
