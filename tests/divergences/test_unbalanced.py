import numpy as np
import pytest
import torch
from geomloss import SamplesLoss

from dmharness.divergences import sinkhorn


def weighted_clouds():
    x, y = torch.randn(40, 3).double(), torch.randn(30, 3).double() + 0.7
    a, b = torch.rand(40).double() + 0.1, torch.rand(30).double() + 0.1
    return x.requires_grad_(), y, a / a.sum(), b / b.sum()


def primal_cost(x, y, a, b, epsilon, rho):
    """The objective of the plan that plain scaling iterations reach; differentiable by Danskin."""
    costs = (x[:, None] - y).square().sum(2) / 2
    with torch.no_grad():
        kernel, u, v = torch.exp(-costs / epsilon), torch.ones_like(a), torch.ones_like(b)
        for _ in range(1500):
            u = (kernel @ (b * v)) ** (-rho / (rho + epsilon))
            v = (kernel.T @ (a * u)) ** (-rho / (rho + epsilon))
        plan = (a * u)[:, None] * kernel * (b * v)

    def kl(p, q):
        return (torch.xlogy(p, p) - p * q.log() - p + q).sum()

    marginals = kl(plan.sum(1), a) + kl(plan.sum(0), b)
    return (plan * costs).sum() + epsilon * kl(plan, a[:, None] * b) + rho * marginals


@pytest.mark.parametrize("reach", [0.4, 2.0])
@pytest.mark.parametrize("p", [1, 2])
def test_the_training_loss_is_geomloss_s(backend, p, reach, relative_error):
    x, y, a, b = weighted_clouds()
    expected = SamplesLoss(p=p, blur=0.1, reach=reach, backend="tensorized")(a, x, b, y)
    found = sinkhorn(x, y, p, 0.1, False, reach=reach, x_weights=a, y_weights=b)
    assert relative_error(found, expected) < 1e-4
    # geomloss's gradient falls short of its own value's by this factor.
    factor = (reach**p + 0.1**p / 2) / (reach**p + 0.1**p)
    gradient, theirs = (torch.autograd.grad(value, x)[0] for value in (found, expected))
    assert relative_error(factor * gradient, theirs) < 1e-3


@pytest.mark.parametrize("reach", [0.5, 3.0])
def test_the_converged_value_and_gradients_are_those_of_the_primal(reach, relative_error):
    x, y, a, b = weighted_clouds()
    shares = a.requires_grad_() / a.sum()
    expected = sum(
        sign * primal_cost(*problem, 0.4**2, reach**2)
        for sign, problem in [
            (1, (x, y, shares, b)),
            (-0.5, (x, x, shares, shares)),
            (-0.5, (y, y, b, b)),
        ]
    )
    found = sinkhorn(x, y, blur=0.4, reach=reach, x_weights=a, y_weights=b)
    assert relative_error(found, expected) < 0.01
    for ours, theirs in zip(
        *(torch.autograd.grad(v, (x, a)) for v in (found, expected)), strict=True
    ):
        assert relative_error(ours, theirs) < 0.02


@pytest.mark.parametrize("reach", [0.1, 1.0, 30.0])
def test_two_points_give_the_closed_form(reach):
    price = 2 * reach**2 + 0.05**2
    expected = -price * np.expm1(-4.5 / price)
    assert sinkhorn([[0.0]], [[3.0]], reach=reach).item() == pytest.approx(expected, rel=0.01)


def test_each_replica_has_its_own_reach(backend):
    x, y, reaches = torch.randn(2, 20, 2), torch.randn(2, 25, 2) + 1, torch.tensor([0.3, 3.0])
    alone = [sinkhorn(x[r], y[r], converge=False, reach=float(reaches[r])) for r in range(2)]
    assert torch.allclose(sinkhorn(x, y, converge=False, reach=reaches), torch.stack(alone))


@pytest.mark.parametrize("reach", [0.0, -1.0, float("inf")])
def test_a_bad_reach_is_named(reach):
    with pytest.raises(ValueError, match="reach must be positive and finite"):
        sinkhorn([[0.0]], [[3.0]], reach=reach)


@pytest.mark.parametrize("reach", [None, 1.0])
def test_without_debiasing_it_is_geomloss_s_plain_cost(backend, reach, relative_error):
    x, y, a, b = weighted_clouds()
    expected = SamplesLoss(blur=0.05, reach=reach, debias=False, backend="tensorized")(a, x, b, y)
    found = sinkhorn(x, y, converge=False, reach=reach, debias=False, x_weights=a, y_weights=b)
    assert relative_error(found, expected) < 1e-4
    assert relative_error(*(torch.autograd.grad(value, x)[0] for value in (found, expected))) < 3e-3


def test_without_debiasing_the_converged_value_is_the_primal(relative_error):
    x, y, a, b = weighted_clouds()
    found = sinkhorn(x, y, blur=0.4, reach=1.0, debias=False, x_weights=a, y_weights=b)
    assert relative_error(found, primal_cost(x, y, a, b, 0.4**2, 1.0)) < 0.01
