"""Turn a caller's two clouds into one pooled, weighted stack, and hand gradients back to them."""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from dmharness.divergences.arrays import Array, detached, from_numbers, library, tensor_view, zeros
from dmharness.divergences.known_gradient import KnownGradient
from dmharness.weightless import may_hold_zeros, onto_support

TensorLike = Tensor | ArrayLike

# A point of weight 0 is kept within this distance of the others, so that no cost overflows.
FARTHEST_WEIGHTLESS = 1e9


class _Trained(NamedTuple):
    """A caller's tensor that wants a gradient."""

    tensor: Tensor
    side: slice
    total: Array = None  # for weights: what normalising divided them by


@dataclass
class Clouds:
    """Two clouds side by side: R replicas of N = n + m points, those of x first.

    A table is an array [R, 2, N] that holds, for each point, one number about x and one about y.
    """

    xp: Any  # the library of the arrays
    points: Array  # [R, N, d]
    support: Array  # as `points`, but each point of weight 0 lies on one that has weight
    weights: Array  # [R, N]; each cloud's sum to 1
    sides: tuple[slice, slice]  # where x and y lie among the N
    precision: torch.dtype  # of the arrays
    device: torch.device
    result_shape: tuple[int, ...]
    result_precision: torch.dtype
    trained_points: list[_Trained]
    trained_weights: list[_Trained]

    @property
    def split(self) -> int:
        return int(self.sides[0].stop)

    def replica(self, index: int) -> "Clouds":
        """One replica's points and weights, as a stack of one."""
        one = slice(index, index + 1)
        return replace(
            self, points=self.points[one], support=self.support[one], weights=self.weights[one]
        )

    def spread(self, terms: Array) -> Array:
        """The table that gives each point its cloud's column of `terms` [R, 2, 2]."""
        table = zeros(terms, len(terms), 2, self.points.shape[1])
        for column, side in enumerate(self.sides):
            table[..., side] = terms[..., column, None]
        return table

    def result(self, value: Array, by_points: Array, by_weights: Array) -> Tensor:
        """`value` [R] in the caller's shape and precision, with the given gradients.

        They are in the pooled points and weights, and may be None where nothing is trained.
        """
        inputs, gradients = [], []
        for tensor, side, _ in self.trained_points:
            inputs.append(tensor)
            gradients.append(by_points[:, side].reshape(tensor.shape))
        for tensor, side, total in self.trained_weights:
            # Normalising takes from every weight what it gives to one.
            mean = (by_weights[:, side] * self.weights[:, side]).sum(1)[:, None]
            inputs.append(tensor)
            gradients.append(((by_weights[:, side] - mean) / total).reshape(tensor.shape))
        value = value.reshape(self.result_shape)
        result = KnownGradient.apply(value, gradients, *inputs) if inputs else tensor_view(value)
        return (
            result.to(self.result_precision) if self.precision != self.result_precision else result
        )

    def length_scales(self, name: str, values: TensorLike, check: bool) -> Array:
        """A blur or bandwidths as an array like the points."""
        if isinstance(values, Tensor):
            numbers = scales = detached(values.to(self.device), self.precision)
        else:
            numbers = np.asarray(values, dtype=float)
            scales = from_numbers(self.points, numbers)
        if check and not _positive_and_finite(numbers):
            raise ValueError(f"{name} must be positive and finite, got {values!r}")
        return scales


def pool(
    x: TensorLike,
    y: TensorLike,
    x_weights: TensorLike | None,
    y_weights: TensorLike | None,
    *,
    check: bool,
    double: bool = False,
) -> Clouds:
    """Pool two clouds. Shapes are always checked; values only with `check`, which reads them."""
    x, y = as_tensor(x), as_tensor(y)
    _check_shapes(x.shape, y.shape)
    result_precision = _result_precision(x.dtype, y.dtype)
    precision = torch.float64 if double else result_precision
    halves = detached(x, precision), detached(y, precision)
    xp, (*stack, split, dimension) = library(halves[0]), x.shape
    size = split + y.shape[-2]
    points = xp.concatenate(halves, axis=-2).reshape(-1, size, dimension)
    if check and not xp.isfinite(points).all():
        raise ValueError(f"{'y' if x.isfinite().all() else 'x'} holds NaN or infinite values")

    sides = slice(0, split), slice(split, size)
    clouds = Clouds(
        xp,
        points,
        points,
        zeros(points, len(points), size),
        sides,
        precision,
        x.device,
        tuple(stack),
        result_precision,
        [
            _Trained(cloud, side)
            for cloud, side in zip((x, y), sides, strict=True)
            if _trains(cloud)
        ],
        [],
    )
    _set_weights(clouds, "x_weights", x_weights, sides[0], check)
    _set_weights(clouds, "y_weights", y_weights, sides[1], check)
    if x_weights is not None or y_weights is not None:
        _set_aside_weightless(clouds)
    return clouds


def as_tensor(values: TensorLike) -> Tensor:
    # The copy accepts what torch alone refuses: read-only arrays and negative strides.
    return values if isinstance(values, Tensor) else torch.from_numpy(np.array(values))


def _check_shapes(x: torch.Size, y: torch.Size) -> None:
    for name, shape in (("x", x), ("y", y)):
        if 0 in shape:
            raise ValueError(f"{name} is empty: its shape is {list(shape)}")
        if len(shape) not in (2, 3):
            raise ValueError(f"{name} must have shape [n, d] or [R, n, d], got {list(shape)}")
    if x[-1] != y[-1]:
        raise ValueError(f"x and y differ in dimension: {x[-1]} and {y[-1]}")
    if x[:-2] != y[:-2]:
        raise ValueError(f"x and y differ in replicas: shapes {list(x)} and {list(y)}")


def _result_precision(x: torch.dtype, y: torch.dtype) -> torch.dtype:
    common = x if x == y else torch.promote_types(x, y)
    return torch.float32 if common.is_floating_point and common != torch.float64 else torch.float64


def _set_weights(
    clouds: Clouds, name: str, given: TensorLike | None, side: slice, check: bool
) -> None:
    normalised = clouds.weights[:, side]
    replicas, size = normalised.shape
    if given is None:
        normalised += 1 / size
        return
    tensor = as_tensor(given)
    if tensor.shape not in ((size,), (replicas, size)):
        raise ValueError(
            f"{name} must have shape [{size}] or [{replicas}, {size}], got {list(tensor.shape)}"
        )
    if tensor.device != clouds.device:
        tensor = tensor.to(clouds.device)
    weights = detached(tensor, clouds.precision)
    total = weights.sum(-1, keepdims=True)
    if check and not (_positive_and_finite(total) and weights.min() >= 0):
        if not clouds.xp.isfinite(total).all():
            raise ValueError(f"{name} holds NaN or infinite values")
        raise ValueError(
            f"{name} {'holds negative values' if weights.min() < 0 else 'are all zero'}"
        )
    normalised[:] = weights / total
    if _trains(tensor):
        tensor = tensor if replicas == 1 or tensor.dim() == 2 else tensor.expand(replicas, size)
        clouds.trained_weights.append(_Trained(tensor, side, total))


def _set_aside_weightless(clouds: Clouds) -> None:
    weights = tensor_view(clouds.weights)
    if not may_hold_zeros(weights):
        return
    given = clouds.points
    support = detached(onto_support(tensor_view(given), weights), clouds.precision)
    clouds.points = clouds.support = support
    if clouds.trained_weights:
        # The gradient in a weight of 0 is the one result that depends on where its point lies.
        clouds.points = support + (given - support).clip(-FARTHEST_WEIGHTLESS, FARTHEST_WEIGHTLESS)


def _trains(tensor: Tensor) -> bool:
    return tensor.requires_grad and torch.is_grad_enabled()


def _positive_and_finite(few: Array) -> bool:
    return all(0 < number < math.inf for number in few.ravel().tolist())
