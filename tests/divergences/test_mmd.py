import math

import geomloss
import pytest
import torch

from dmharness.divergences import mmd


def by_definition(x, y, bandwidths, a, b, x_rows, y_rows):
    def mean_kernel(u, v, u_weights, v_weights, u_rows, v_rows):
        squared = (u[:, None] - v).double().square().sum(-1)
        kernel = sum((-squared / (2 * width**2)).exp() for width in bandwidths) / len(bandwidths)
        weights = torch.outer(u_weights, v_weights).double() * (u_rows[:, None] != v_rows)
        return (weights * kernel).sum() / weights.sum()

    return (
        mean_kernel(x, x, a, a, x_rows, x_rows)
        + mean_kernel(y, y, b, b, y_rows, y_rows)
        - 2 * mean_kernel(x, y, a, b, x_rows, y_rows)
    )


@pytest.mark.parametrize("with_rows", [False, True])
@pytest.mark.parametrize(
    ("n", "m", "dimension", "bandwidths"),
    [
        (4, 3, 1, [1.0]),
        (70, 45, 67, [0.5, 1, 2]),
        (300, 33, 6, [0.7, 0.3, 1.4]),
        (32, 64, 2, [2.0**power for power in range(-5, 3)]),
    ],
)
def test_agrees_with_the_definition(
    n, m, dimension, bandwidths, with_rows, backend, relative_error
):
    inputs = [
        torch.randn(n, dimension) / dimension**0.5,
        (torch.randn(m, dimension) + 1) / dimension**0.5,
        torch.rand(n) * (torch.arange(n) % 4 > 0),
        torch.rand(m) + 0.1,
    ]
    x, y, a, b = (tensor.requires_grad_() for tensor in inputs)
    rows = {"x_rows": torch.arange(n), "y_rows": torch.arange(n, n + m)}
    if with_rows:
        rows = {"x_rows": torch.arange(n) // 2 * 10**10 - 5, "y_rows": torch.arange(m) * 10**10 - 5}
    found = mmd(x, y, bandwidths, x_weights=a, y_weights=b, **(rows if with_rows else {}))
    expected = by_definition(x, y, bandwidths, a, b, **rows)
    assert relative_error(found, expected) < 1e-4
    gradients = torch.autograd.grad(found, inputs), torch.autograd.grad(expected, inputs)
    for ours, theirs in zip(*gradients, strict=True):
        assert relative_error(ours, theirs) < 1e-4


def test_biased_value_is_twice_geomloss(backend):
    assert mmd([[0]], [[1]], 1, unbiased=False) == pytest.approx(2 * 0.3935, abs=1e-4)
    x, y = torch.randn(2, 40, 3).double()
    expected = 2 * geomloss.SamplesLoss("gaussian", blur=0.8, backend="tensorized")(x, y)
    assert mmd(x, y, 0.8, unbiased=False) == pytest.approx(expected.item(), rel=1e-10)


def test_only_the_biased_value_has_a_floor():
    x, y = torch.randn(100, 32), torch.randn(50, 32)
    assert mmd(x, y, 1, unbiased=False) == pytest.approx(1 / 100 + 1 / 50, rel=1e-3)
    assert abs(mmd(x, y, 1)) < 1e-5


def test_points_far_from_the_origin(backend):
    x = torch.full((3, 8), 4096.0)
    assert mmd(x, x + 1 / 16, 1) == pytest.approx(2 - 2 * math.exp(-8 / 16**2 / 2), rel=1e-4)


def test_median_bandwidth_ignores_equal_points():
    x, y = [[0], [0], [0]], [[0], [0], [0], [0], [3], [3]]
    assert mmd(x, y) == pytest.approx(mmd(x, y, 3).item())
    assert mmd([[0], [0], [0]], [[0], [1]]).isfinite()
    assert mmd(x, x) == pytest.approx(0, abs=1e-12)


def test_median_bandwidth_follows_each_replicas_scale():
    x, y = torch.randn(400, 2), torch.randn(300, 2) + 1
    small, large = mmd(torch.stack([x, 100 * x]), torch.stack([y, 100 * y]))
    assert small > 0.1
    assert large == pytest.approx(small.item(), rel=1e-4)


def test_each_replica_has_its_own_bandwidths(backend):
    x, y = torch.randn(2, 3, 40, 50) / 7
    bandwidths = torch.tensor([[0.5, 1, 2], [0.3, 1, 1.1], [4, 2, 0.9]])
    alone = torch.stack([mmd(x[r], y[r], bandwidths[r]) for r in range(3)])
    torch.testing.assert_close(mmd(x, y, bandwidths), alone, rtol=0, atol=1e-6)


def test_dropping_same_row_pairs_makes_the_true_forecast_optimal():
    features, labels = torch.randn(100, 50) / 8, (torch.arange(100) < 70).long()
    rows, one_hot = torch.arange(100), 3 * torch.eye(2)
    observed = torch.cat([features, one_hot[labels]], dim=1)
    forecast = torch.cat([features.repeat_interleave(2, dim=0), one_hot.repeat(100, 1)], dim=1)
    chances = torch.linspace(0.5, 0.9, 21)
    values = mmd(
        forecast.expand(21, -1, -1),
        observed.expand(21, -1, -1),
        1.0,
        x_weights=torch.stack([1 - chances, chances], dim=1).repeat(1, 100),
        x_rows=rows.repeat_interleave(2),
        y_rows=rows,
    )
    assert chances[values.argmin()] == pytest.approx(0.7)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"bandwidths": [1, 0]}, "bandwidths must be positive"),
        ({"bandwidths": []}, "non-empty"),
        ({"bandwidths": torch.ones(3, 2)}, "of shape"),
        ({"x_weights": [1, 0]}, "no pairs"),
        ({"x_rows": [4, 4], "y_rows": [0, 1]}, "no pairs"),
        ({"x_rows": [0, 1]}, "together"),
        ({"x_rows": [0, 1], "y_rows": [0, 1], "unbiased": False}, "together"),
        ({"x_rows": [0.5, 1], "y_rows": [0, 1]}, "x_rows must hold 2 integers"),
    ],
)
def test_bad_options_name_their_cause(options, cause):
    with pytest.raises(ValueError, match=cause):
        mmd([[0], [1]], [[1], [2]], **options)
