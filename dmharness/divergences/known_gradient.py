"""Gradients that are worked out by hand, and that raise an error if they are differentiated."""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd import Function

from dmharness.divergences.arrays import Array, tensor_view


class KnownGradient(Function):
    """`apply(value, gradients, *inputs)`, where each gradient has the shape of its input.

    `value` is a scalar, or has an entry for each index of the inputs' first axis.
    """

    @staticmethod
    def forward(ctx: Any, value: Array, gradients: list[Array], *inputs: Tensor) -> Tensor:
        ctx.save_for_backward(*map(tensor_view, gradients))
        # Only their place in the graph is needed, so the caller may still change them in place.
        ctx.inputs = inputs
        # autograd would forbid changing, in place, a tensor that it had passed in itself.
        return value.clone() if isinstance(value, Tensor) else tensor_view(value)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        upstream = _with_refusal(upstream, ctx.inputs)
        return None, None, *[_scaled(gradient, upstream) for gradient in ctx.saved_tensors]


def differentiable_once(value: Tensor, *inputs: Tensor) -> Tensor:
    """Return `value`, whose gradient raises an error if it is differentiated in `inputs`.

    Use it where detached tensors make the first derivative right and the second one wrong.
    """
    guarded: Tensor = _DifferentiableOnce.apply(value, inputs)
    return guarded


class _DifferentiableOnce(Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, inputs: Sequence[Tensor]) -> Tensor:
        ctx.inputs = inputs
        return value.clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        return _with_refusal(upstream, ctx.inputs), None


class _Refusal(Function):
    """A zero that depends on its inputs, and cannot be differentiated."""

    @staticmethod
    def forward(ctx: Any, *inputs: Tensor) -> Tensor:
        return inputs[0].new_zeros(())

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> NoReturn:
        raise RuntimeError(
            "cannot differentiate twice: this divergence computes its gradient in closed form, "
            "and has no second derivative"
        )


def _with_refusal(upstream: Tensor, inputs: Sequence[Tensor]) -> Tensor:
    # torch's `once_differentiable` raises only if `upstream` itself requires a gradient. Otherwise
    # it lets the gradient pass for a constant, and the second derivative is silently wrong.
    if not torch.is_grad_enabled():
        return upstream
    zero: Tensor = _Refusal.apply(*inputs)
    return upstream + zero.to(upstream.dtype)


def _scaled(gradient: Tensor, upstream: Tensor) -> Tensor:
    if upstream.dim():
        upstream = upstream.view(-1, *[1] * (gradient.dim() - 1))
    return gradient * upstream
