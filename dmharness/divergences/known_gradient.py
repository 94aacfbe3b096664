"""Put a value into the autograd graph, with gradients that were worked out beside it."""

from typing import Any

from torch import Tensor
from torch.autograd import Function
from torch.autograd.function import once_differentiable

from dmharness.divergences.arrays import Array, tensor_view


class KnownGradient(Function):
    """`apply(value, gradients, *inputs)`, where each gradient has the shape of its input.

    `value` is a scalar, or has an entry for each index of the inputs' first axis.
    """

    @staticmethod
    def forward(ctx: Any, value: Array, gradients: list[Array], *inputs: Tensor) -> Tensor:
        ctx.save_for_backward(*map(tensor_view, gradients))
        # autograd would forbid changing, in place, a tensor that it had passed in itself.
        return value.clone() if isinstance(value, Tensor) else tensor_view(value)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *[_scaled(gradient, upstream) for gradient in ctx.saved_tensors]


def _scaled(gradient: Tensor, upstream: Tensor) -> Tensor:
    if upstream.dim():
        upstream = upstream.view(-1, *[1] * (gradient.dim() - 1))
    return gradient * upstream
