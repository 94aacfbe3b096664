"""Turn a caller's two clouds into one pooled, weighted stack, and hand gradients back to them."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.autograd.function import once_differentiable

TensorLike = Tensor | ArrayLike


@dataclass(frozen=True)
class Clouds:
    """Two clouds side by side: R replicas of N = n + m points, those of x first.

    A table is a tensor [R, 2, N] that holds, for each point, one number about x and one about y.
    """

    points: Tensor  # [R, N, d], detached
    weights: Tensor  # [R, N], detached; each cloud's sum to 1
    split: int  # n
    stacked: bool  # whether the caller gave a replica axis
    live_points: Tensor  # the same points and weights, in the caller's autograd graph
    live_weights: Tensor

    @property
    def sides(self) -> tuple[slice, slice]:
        return slice(0, self.split), slice(self.split, self.points.shape[1])

    def replica(self, index: int) -> "Clouds":
        """One replica's detached points and weights, as a stack of one."""
        one = slice(index, index + 1)
        return replace(self, points=self.points[one], weights=self.weights[one])

    @cached_property
    def in_x(self) -> Tensor:
        return torch.arange(self.points.shape[1], device=self.points.device) < self.split

    def spread(self, terms: Tensor) -> Tensor:
        """The table that gives each point its cloud's column of `terms` [R, 2, 2]."""
        return torch.where(self.in_x, terms[..., :1], terms[..., 1:])

    def result(self, value: Tensor, by_points: Tensor | None, by_weights: Tensor | None) -> Tensor:
        """`value` [R] in the caller's shape and precision, with the given gradients."""
        value = value.to(self.live_points.dtype)
        if self.live_points.requires_grad or self.live_weights.requires_grad:
            value = _KnownGradient.apply(
                value, self.live_points, self.live_weights, by_points, by_weights
            )
        return value if self.stacked else value.squeeze(0)


class _KnownGradient(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        value: Tensor,
        points: Tensor,
        weights: Tensor,
        by_points: Tensor | None,
        by_weights: Tensor | None,
    ) -> Tensor:
        ctx.save_for_backward(by_points, by_weights)
        return value.clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        by_points, by_weights = ctx.saved_tensors
        for_points = by_points * upstream.view(-1, 1, 1) if ctx.needs_input_grad[1] else None
        for_weights = by_weights * upstream.view(-1, 1) if ctx.needs_input_grad[2] else None
        return None, for_points, for_weights, None, None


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
    _check_shapes(x, y)
    points = torch.cat([x, y], dim=-2)
    if points.dtype not in (torch.float32, torch.float64):
        points = points.float() if points.is_floating_point() else points.double()
    if x.dim() == 2:
        points = points.unsqueeze(0)
    precision = torch.float64 if double else points.dtype
    detached = points.detach().to(precision).contiguous()
    if check and not math.isfinite(detached.sum()):
        for name, cloud in (("x", x), ("y", y)):
            if not cloud.isfinite().all():
                raise ValueError(f"{name} holds NaN or infinite values")
    weights = torch.cat(
        [
            _normalised("x_weights", x_weights, x.shape[-2], detached, check),
            _normalised("y_weights", y_weights, y.shape[-2], detached, check),
        ],
        dim=1,
    )
    return Clouds(detached, weights.detach(), x.shape[-2], x.dim() == 3, points, weights)


def as_tensor(values: TensorLike) -> Tensor:
    # The copy accepts what torch alone refuses: read-only arrays and negative strides.
    return values if isinstance(values, Tensor) else torch.from_numpy(np.array(values))


def length_scales(name: str, values: TensorLike, like: Tensor, check: bool) -> Tensor:
    """A blur or bandwidths as a detached tensor with the precision and device of `like`."""
    if isinstance(values, Tensor):
        scales = values.detach().to(like)
        valid = not check or bool(((scales > 0) & scales.isfinite()).all())
    else:
        numbers = np.asarray(values, dtype=float)
        valid = not check or all(0 < number < np.inf for number in numbers.flat)
        # Filled in place, because building a tensor from numbers copies them from the host.
        scales = like.new_empty(numbers.shape)
        for index, number in np.ndenumerate(numbers):
            scales[index].fill_(float(number))
    if not valid:
        raise ValueError(f"{name} must be positive and finite, got {values!r}")
    return scales


def _check_shapes(x: Tensor, y: Tensor) -> None:
    for name, cloud in (("x", x), ("y", y)):
        if cloud.numel() == 0:
            raise ValueError(f"{name} is empty: its shape is {list(cloud.shape)}")
        if cloud.dim() not in (2, 3):
            raise ValueError(f"{name} must have shape [n, d] or [R, n, d], got {list(cloud.shape)}")
    if x.shape[-1] != y.shape[-1]:
        raise ValueError(f"x and y differ in dimension: {x.shape[-1]} and {y.shape[-1]}")
    if x.shape[:-2] != y.shape[:-2]:
        raise ValueError(f"x and y differ in replicas: shapes {list(x.shape)} and {list(y.shape)}")


def _normalised(
    name: str, given: TensorLike | None, size: int, points: Tensor, check: bool
) -> Tensor:
    replicas = points.shape[0]
    if given is None:
        return points.new_full((replicas, size), 1 / size)
    weights = as_tensor(given).to(points)
    if weights.shape not in ((size,), (replicas, size)):
        raise ValueError(
            f"{name} must have shape [{size}] or [{replicas}, {size}], got {list(weights.shape)}"
        )
    total = weights.sum(-1, keepdim=True)
    if check:
        if not total.isfinite().all():
            raise ValueError(f"{name} holds NaN or infinite values")
        if weights.min() < 0:
            raise ValueError(f"{name} holds negative values")
        if total.min() == 0:
            raise ValueError(f"{name} are all zero")
    return (weights / total).expand(replicas, size)
