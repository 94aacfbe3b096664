"""Value and gradient of each divergence, against geomloss and plain torch, on one thread."""

from functools import partial

import geomloss
import pytest
import torch

from dmharness.divergences import mmd, sinkhorn

BANDWIDTHS = (0.5, 1.0, 2.0)
SIZES = [
    *[(size, dimension, False) for size in (64, 256, 1000) for dimension in (1, 32, 256)],
    (256, 32, True),
    (1000, 2, True),
    (2000, 32, False),
]
TRAINING_SHAPES = {
    "latent 128x128, 16-d": (128, 128, 16),
    "latent 128x128, 32-d": (128, 128, 32),
    "latent 64x64, 32-d": (64, 64, 32),
    "probabilities 128x128": (128, 128, 2),
    "calibration 256x128, 200-d": (256, 128, 200),
}
GEOMLOSS = geomloss.SamplesLoss("sinkhorn", backend="tensorized")


def geomloss_sinkhorn(x, y, a, b):
    return GEOMLOSS(a / a.sum(-1, keepdim=True), x, b / b.sum(-1, keepdim=True), y)


def plain_mmd(x, y, a, b):
    def form(u, v, u_weights, v_weights):
        squared = torch.cdist(u, v).square()
        kernel = sum((squared * (-0.5 / width**2)).exp() for width in BANDWIDTHS) / len(BANDWIDTHS)
        return (u_weights.unsqueeze(-2) @ kernel @ v_weights.unsqueeze(-1))[..., 0, 0]

    def within(points, weights):
        diagonal = weights.square().sum(-1)
        return (form(points, points, weights, weights) - diagonal) / (1 - diagonal)

    a, b = a / a.sum(-1, keepdim=True), b / b.sum(-1, keepdim=True)
    return within(x, a) + within(y, b) - 2 * form(x, y, a, b)


CONTESTS = {
    "sinkhorn against geomloss": (partial(sinkhorn, converge=False), geomloss_sinkhorn),
    "mmd against plain torch": (partial(mmd, bandwidths=BANDWIDTHS), plain_mmd),
}


def cloud(*shape, shift=0.0):
    return (torch.randn(shape) + shift) / shape[-1] ** 0.5


def backward(loss, trained):
    return lambda: torch.autograd.grad(loss().sum(), trained)


@pytest.mark.parametrize(("size", "dimension", "weighted"), SIZES)
@pytest.mark.parametrize("contest", CONTESTS)
def test_one_problem(compare, contest, size, dimension, weighted):
    x, y = cloud(size, dimension), cloud(size, dimension, shift=0.5)
    a, b = torch.rand(2, size) if weighted else torch.ones(2, size)
    trained = [x.requires_grad_(), y.requires_grad_()]
    weights = {"x_weights": a, "y_weights": b} if weighted else {}
    ours, theirs = CONTESTS[contest]
    ours, theirs = partial(ours, x, y, **weights), partial(theirs, x, y, a, b)
    torch.testing.assert_close(ours(), theirs(), rtol=1e-3, atol=1e-5)
    case = f"{size} points, {dimension}-d" + (", weighted" if weighted else "")
    compare(contest, case, backward(ours, trained), backward(theirs, trained))


@pytest.mark.parametrize("shape", TRAINING_SHAPES)
@pytest.mark.parametrize("contest", CONTESTS)
def test_a_stack_of_eight(compare, contest, shape):
    n, m, dimension = TRAINING_SHAPES[shape]
    x, y = cloud(8, n, dimension), cloud(8, m, dimension, shift=0.5)
    a, b, weights = torch.ones(8, n), torch.ones(8, m), {}
    if shape.startswith("probabilities"):
        x, y = x.softmax(-1), y.softmax(-1)
    if shape.startswith("calibration"):
        trained, weights = [a.uniform_().requires_grad_()], {"x_weights": a}
    else:
        trained = [x.requires_grad_(), y.requires_grad_()]
    ours, theirs = CONTESTS[contest]
    compare(
        f"{contest}, 8 replicas",
        shape,
        backward(partial(ours, x, y, check=False, **weights), trained),
        backward(partial(theirs, x, y, a, b), trained),
    )
