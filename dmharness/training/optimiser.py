"""AdamW with a learning rate and a weight decay for each replica."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn
from torch.optim.adam import adam


class StackedAdamW:
    """Torch's fused Adam takes one rate for a whole tensor, so it runs at rate 1 on scratch
    tensors, and each replica then takes its own multiple of that update."""

    def __init__(
        self,
        groups: Sequence[tuple[Iterable[nn.Parameter], Tensor, Tensor]],
        momentum: float = 0.9,
        unstacked: Iterable[nn.Parameter] = (),
    ) -> None:
        """Each group has its parameters, its learning rates [R] and its weight decays [R].

        In a stack of one, the parameters in `unstacked` need no replica axis.
        """
        exempt = set(unstacked)
        self._momentum = momentum
        self._learning_rates = torch.stack([rates for _, rates, _ in groups])
        self._scheduled = torch.empty_like(self._learning_rates)
        self.parameters, self._rates, self._decays = [], [], []
        for (parameters, _, decays), rates in zip(groups, self._scheduled, strict=True):
            for parameter in (each for each in parameters if each.requires_grad):
                if parameter.shape[:1] != rates.shape and parameter not in exempt:
                    raise ValueError(
                        f"a parameter of shape {tuple(parameter.shape)} lacks the leading replica "
                        f"axis of {len(rates)}; build layers with dmharness.training.layers"
                    )
                shape = (-1, *[1] * (parameter.dim() - 1))
                self.parameters.append(parameter)
                self._rates.append(rates.view(shape))
                self._decays.append(-decays.view(shape))
        self._updates, self._means, self._squares = (
            [parameter.new_zeros(parameter.shape) for parameter in self.parameters]
            for _ in range(3)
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
