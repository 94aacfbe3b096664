"""AdamW with a learning rate and a weight decay for each replica."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.optim.adam import adam


class StackedAdamW:
    """Torch's fused Adam takes one rate for a whole tensor, so it runs at rate 1 on scratch
    tensors, and each replica then takes its own multiple of that update."""

    def __init__(
        self,
        parameters: Iterable[nn.Parameter],
        learning_rates: Tensor,
        weight_decays: Tensor,
        momentum: float = 0.9,
    ) -> None:
        self._momentum = momentum
        self.parameters = list(parameters)
        for parameter in self.parameters:
            if parameter.shape[:1] != learning_rates.shape:
                raise ValueError(
                    f"a parameter of shape {tuple(parameter.shape)} lacks the leading replica axis"
                    f" of {len(learning_rates)}; build layers with dmharness.training.layers"
                )
        shapes = [(-1, *[1] * (parameter.dim() - 1)) for parameter in self.parameters]
        self._learning_rates, self._scheduled = learning_rates, torch.empty_like(learning_rates)
        self._rates = [self._scheduled.view(shape) for shape in shapes]
        self._decays = [-weight_decays.view(shape) for shape in shapes]
        self._updates, self._means, self._squares = (
            [torch.zeros_like(parameter) for parameter in self.parameters] for _ in range(3)
        )
        self._steps = [parameter.new_zeros(()) for parameter in self.parameters]

    def step(self, losses: Tensor, schedule: Tensor) -> None:
        """Descend `losses` [R], at `schedule` times each replica's learning rate."""
        gradients = torch.autograd.grad(losses.sum(), self.parameters, materialize_grads=True)
        with torch.no_grad():
            torch.mul(self._learning_rates, schedule, out=self._scheduled)
            for parameter, decay, update in zip(
                self.parameters, self._decays, self._updates, strict=True
            ):
                torch.mul(parameter, decay, out=update)
            adam(
                self._updates,
                [gradient.contiguous() for gradient in gradients],
                self._means,
                self._squares,
                [],
                self._steps,
                fused=True,
                amsgrad=False,
                beta1=self._momentum,
                beta2=0.999,
                lr=1.0,
                weight_decay=0.0,
                eps=1e-8,
                maximize=False,
            )
            for parameter, rate, update in zip(
                self.parameters, self._rates, self._updates, strict=True
            ):
                parameter.addcmul_(update, rate)
