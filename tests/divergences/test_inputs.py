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


WITH_OPTIONS = {
    **DIVERGENCES,
    "unbalanced": partial(sinkhorn, converge=False, reach=1.0),
    "converged unbalanced": partial(sinkhorn, blur=0.3, reach=1.0),
    "biased mmd": partial(mmd, unbiased=False),
}


@pytest.mark.parametrize("trained", [False, True], ids=["fixed weights", "trained weights"])
@pytest.mark.parametrize("name", WITH_OPTIONS)
def test_points_of_weight_0_change_no_value_and_no_gradient(name, trained, backend, relative_error):
    x, y = torch.randn(12, 2), torch.randn(9, 2) + 1

    def results(extra):
        count = len(extra)
        first, second = torch.cat([extra, x]).requires_grad_(), torch.cat([y, -extra])
        a = torch.tensor([0.0] * count + [40.0] * 12, requires_grad=trained)
        value = WITH_OPTIONS[name](first, second, x_weights=a, y_weights=[7] * 9 + [0] * count)
        gradients = torch.autograd.grad(value, [first, a] if trained else [first])
        assert not gradients[0][:count].any()
        assert all(gradient.isfinite().all() for gradient in gradients)
        return value, *(gradient[count:] for gradient in gradients)

    expected = results(x[:0])
    for distance in (7, 1e5, 1e30):
        for found, wanted in zip(results(distance * torch.randn(20, 2)), expected, strict=True):
            assert relative_error(found, wanted) < 2e-3


def test_the_median_bandwidth_samples_each_replicas_points_of_positive_weight():
    x, y = torch.randn(2, 700, 2).double(), torch.randn(2, 300, 2).double() + 1
    kept = torch.rand(2, 700) < torch.tensor([[0.1], [0.9]])
    expected = torch.stack([mmd(x[replica, kept[replica]], y[replica]) for replica in (0, 1)])
    torch.testing.assert_close(mmd(x, y, x_weights=kept), expected)


def test_the_gradient_in_a_weight_of_0_is_the_slope_of_the_value():
    x, y = torch.randn(2, 6, 2).double()
    weights = torch.tensor([0.0, 1, 1, 1, 1, 1], dtype=torch.float64, requires_grad=True)
    value = mmd(x, y, 1.0, x_weights=weights)
    raised = mmd(x, y, 1.0, x_weights=weights.detach().clamp(min=1e-7))
    slope = torch.autograd.grad(value, weights)[0][0]
    assert slope.item() == pytest.approx((raised - value).item() / 1e-7, rel=1e-4)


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


@pytest.mark.parametrize("power", [1, 2])
@pytest.mark.parametrize("second", [0, 1], ids=["points", "weights"])
@pytest.mark.parametrize("first", [0, 1], ids=["points", "weights"])
def test_second_derivatives_are_refused(divergence, first, second, power):
    leaves = torch.randn(5, 2, requires_grad=True), torch.randn(5, requires_grad=True)
    value = divergence(leaves[0].tanh(), torch.randn(4, 2), x_weights=leaves[1].softmax(0))
    (gradient,) = torch.autograd.grad(value**power, leaves[first], create_graph=True)
    with pytest.raises(RuntimeError, match="differentiate twice"):
        torch.autograd.grad(gradient.square().sum(), leaves[second])


def test_a_gradient_can_still_be_differentiated_in_a_factor_on_the_value(divergence):
    x, y, direction = torch.randn(3, 5, 2)
    _, slope = torch.autograd.functional.jvp(lambda x: divergence(x, y), x, direction)
    (gradient,) = torch.autograd.grad(divergence(x.requires_grad_(), y), x)
    torch.testing.assert_close(slope, (gradient * direction).sum())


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
