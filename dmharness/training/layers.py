"""Layers whose weights carry a leading replica axis."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from dmharness.training.randomness import Randomness


def _initial(randomness: Randomness, fan_in: int, *shape: int) -> nn.Parameter:
    return nn.Parameter((2 * randomness.uniform(*shape) - 1) / fan_in**0.5)


class Linear(nn.Module):
    """[R, n, inputs] to [R, n, outputs]."""

    def __init__(self, inputs: int, outputs: int, randomness: Randomness) -> None:
        super().__init__()
        self.weight = _initial(randomness, inputs, inputs, outputs)
        self.bias = _initial(randomness, inputs, 1, outputs)

    def forward(self, values: Tensor) -> Tensor:
        return torch.baddbmm(self.bias, values, self.weight)


def perceptron(widths: Sequence[int], randomness: Randomness) -> nn.Sequential:
    """Linear layers of these widths, the input's first, with a ReLU between each two."""
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise(widths):
        layers += [Linear(inputs, outputs, randomness), nn.ReLU(inplace=True)]
    return nn.Sequential(*layers[:-1])
