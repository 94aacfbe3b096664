"""What the two divergences share: inputs, weights, autograd and devices."""

from functools import partial

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from dmharness.divergences import mmd, sinkhorn

TRAINING_LOSSES = {
    "annealed": partial(sinkhorn, converge=False),
    "annealed p=1": partial(sinkhorn, p=1, converge=False),
    "mmd": partial(mmd, bandwidths=(0.5, 1, 2)),
    "median mmd": mmd,
}
DIVERGENCES = {**TRAINING_LOSSES, "converged": sinkhorn}
NAN, INF = float("nan"), float("inf")
TWO = [[0.0], [1.0]]


@pytest.fixture(params=DIVERGENCES)
def divergence(request):
    return DIVERGENCES[request.param]


@pytest.mark.parametrize(
    ("x", "y", "options", "cause"),
    [
        ([[NAN], [0]], TWO, {}, "x holds NaN"),
        (TWO, [[-INF], [0]], {}, "y holds NaN or infinite"),
        (np.zeros((0, 1)), TWO, {}, "x is empty"),
        (TWO, [], {}, "y is empty"),
        ([0, 1], TWO, {}, r"x must have shape \[n, d\]"),
        ([[0, 1]], TWO, {}, "differ in dimension"),
        ([TWO, TWO], [TWO], {}, "differ in replicas"),
        (TWO, TWO, {"x_weights": [0, 0]}, "x_weights are all zero"),
        (TWO, TWO, {"y_weights": [2, -1]}, "y_weights holds negative"),
        (TWO, TWO, {"y_weights": [1, NAN]}, "y_weights holds NaN"),
        (TWO, TWO, {"x_weights": [1, 1, 1]}, "x_weights must have shape"),
    ],
)
def test_bad_input_names_its_cause(divergence, x, y, options, cause):
    with pytest.raises(ValueError, match=cause):
        divergence(x, y, **options)


def test_lists_integers_and_array_views_are_accepted(divergence):
    x, y = np.arange(12).reshape(6, 2), np.arange(8).reshape(4, 2) ** 2
    expected = divergence(torch.tensor(x).double(), torch.tensor(y).double())
    assert expected.shape == ()
    assert divergence(x.tolist(), y) == expected
    assert divergence(x[::-1], np.asfortranarray(y)) == pytest.approx(expected.item(), rel=1e-3)
    half = divergence(torch.tensor(x).bfloat16(), torch.tensor(y).bfloat16())
    assert half.dtype == torch.float32
    assert half == pytest.approx(expected.item(), rel=1e-3)


@pytest.mark.parametrize("name", ["annealed", "converged", "mmd"])
def test_weights_are_normalised_and_zeros_drop_points(name, backend):
    x, y = torch.randn(12, 2), torch.randn(9, 2) + 1
    # The extra points lie inside the bounding box, so that the schedule stays the same.
    padded = torch.cat([y, x[:3]])
    found = DIVERGENCES[name](x, padded, x_weights=[40] * 12, y_weights=[7] * 9 + [0] * 3)
    assert found == pytest.approx(DIVERGENCES[name](x, y).item(), rel=1e-3)


def test_gradient_reaches_the_weights_alone(divergence, backend):
    x, y = torch.randn(2, 2, 12, 3)
    weights = torch.rand(12, requires_grad=True)
    alone = torch.autograd.grad(divergence(x, y, x_weights=weights).sum(), weights)
    with_points = divergence(x.requires_grad_(), y, x_weights=weights).sum()
    assert alone[0].norm() > 0
    torch.testing.assert_close(alone, torch.autograd.grad(with_points, weights))


def test_gradient_is_scaled_for_each_replica(divergence):
    x, y = torch.randn(2, 8, 3, requires_grad=True), torch.randn(2, 8, 3)
    value, scales = divergence(x, y), torch.tensor([0.0, -3.0])
    (plain,) = torch.autograd.grad(value.sum(), x, retain_graph=True)
    torch.testing.assert_close(
        torch.autograd.grad(value, x, scales)[0], plain * scales[:, None, None]
    )


def test_gradients_come_back_in_the_shape_and_precision_of_each_input(divergence, backend):
    x, y = torch.randn(3, 2, 9).mT.bfloat16(), torch.randn(7, 2).double().expand(3, 7, 2)
    inputs = [tensor.requires_grad_() for tensor in (x, y, torch.rand(9), torch.rand(3, 7))]

    def gradients(x, y, a, b):
        value = divergence(x, y, x_weights=a, y_weights=b)
        value *= torch.tensor([1.0, -2.0, 3.0])
        return torch.autograd.grad(value.sum(), inputs)

    x, y, a, b = inputs
    plain = x.double().contiguous(), y.contiguous(), a.double().repeat(3, 1), b.double()
    torch.testing.assert_close(gradients(*inputs), gradients(*plain))


def test_second_derivatives_are_refused(divergence):
    x = torch.randn(5, 2, requires_grad=True)
    (gradient,) = torch.autograd.grad(divergence(x, x.detach() + 1) ** 2, x, create_graph=True)
    with pytest.raises(RuntimeError, match="differentiate twice"):
        gradient.sum().backward()


def test_grad_mode_is_untouched(divergence):
    x = torch.randn(5, 2, requires_grad=True)
    with torch.no_grad():
        value = divergence(x, x + 1)
        assert not torch.is_grad_enabled()
    assert not value.requires_grad
    with torch.inference_mode():
        assert divergence(x, x + 1) == value


def test_autocast_does_not_lower_the_precision(divergence, backend):
    x, y = torch.randn(2, 12, 3)
    with torch.autocast("cpu", dtype=torch.bfloat16):
        found = divergence(x, y)
    assert found == divergence(x, y)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("fault", [NAN, INF, -INF])
def test_unchecked_faults_stay_in_their_replica(divergence, fault, backend):
    x, y, weights = torch.randn(5, 10, 3), torch.randn(5, 7, 3), torch.rand(5, 10)

    def value_and_gradient():
        points = x.clone().requires_grad_()
        value = divergence(points, y, x_weights=weights, check=False)
        return value, torch.autograd.grad(value.sum(), points)[0]

    healthy = value_and_gradient()
    x[0, 3, 1], y[1, 6, 0], weights[2, 4], weights[3] = fault, fault, fault, 0
    value, gradient = value_and_gradient()
    assert value[:4].isnan().all()
    assert value[4] == healthy[0][4]
    assert torch.equal(gradient[4], healthy[1][4])


class NoHostTensors(TorchDispatchMode):
    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        for leaf in tree_leaves((args, kwargs, result)):
            assert not (isinstance(leaf, torch.Tensor) and leaf.is_cpu), operation
        return result


@pytest.mark.parametrize("name", [*TRAINING_LOSSES, "blur tensor", "rows"])
def test_unchecked_training_losses_stay_on_the_device(name):
    # Meta tensors hold no values, so any read raises; the mode catches copies from the host.
    with torch.device("meta"):
        x, y = torch.empty(3, 20, 4, requires_grad=True), torch.empty(3, 10, 4)
        weights, scales = torch.empty(3, 20, requires_grad=True), torch.empty(3, 2)
        rows = {"x_rows": torch.arange(20), "y_rows": torch.arange(10)}
    losses = {
        **TRAINING_LOSSES,
        "blur tensor": partial(sinkhorn, blur=scales[:, 0], converge=False),
        "rows": partial(mmd, bandwidths=scales, **rows),
    }
    with NoHostTensors():
        losses[name](x, y, x_weights=weights, check=False).sum().backward()
    assert x.grad.shape == x.shape
    assert weights.grad.shape == weights.shape


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA card")
@pytest.mark.parametrize("check", [True, False])
def test_cuda_agrees_with_the_cpu(divergence, check, relative_error):
    x, y = torch.randn(3, 60, 8, requires_grad=True), torch.randn(3, 50, 8) + 1
    expected, found = divergence(x, y), divergence(x.cuda(), y.cuda(), check=check).cpu()
    assert relative_error(found, expected) < 1e-3
    gradients = (torch.autograd.grad(value.sum(), x)[0] for value in (found, expected))
    assert relative_error(*gradients) < 1e-2


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA card")
@pytest.mark.parametrize("name", TRAINING_LOSSES)
def test_cuda_training_losses_never_synchronise(name):
    x, y = torch.randn(2, 3, 60, 8, device="cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        TRAINING_LOSSES[name](x.requires_grad_(), y, check=False).sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert x.grad.isfinite().all()
