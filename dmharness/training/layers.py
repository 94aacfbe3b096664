"""Layers whose weights carry a leading replica axis."""

import math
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


def perceptron(
    widths: Sequence[int], randomness: Randomness, *, activate_last: bool = False
) -> nn.Sequential:
    """Linear layers of these widths, the input's first, with a ReLU between each two."""
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise(widths):
        layers += [Linear(inputs, outputs, randomness), nn.ReLU(inplace=True)]
    return nn.Sequential(*(layers if activate_last else layers[:-1]))


class Convolutions(nn.Module):
    """Images [R, n, c, h, w] to [R, n, outputs], by 5x5 convolutions of stride 2 with ReLUs."""

    KERNEL = 5

    def __init__(
        self, shape: Sequence[int], channels: Sequence[int], randomness: Randomness
    ) -> None:
        super().__init__()
        self.weights, self.biases = nn.ParameterList(), nn.ParameterList()
        for inputs, outputs in pairwise([shape[0], *channels]):
            fan_in = inputs * self.KERNEL**2
            # Stored channels last, the layout in which the CPU's convolutions are fastest.
            self.weights.append(
                _initial(randomness, fan_in, outputs, self.KERNEL, self.KERNEL, inputs)
            )
            self.biases.append(_initial(randomness, fan_in, outputs))
        stride = 2 ** len(channels)
        self.outputs = channels[-1] * math.prod(math.ceil(side / stride) for side in shape[1:])

    def forward(self, images: Tensor) -> Tensor:
        # A loop over replicas: one grouped convolution is slower on a CPU.
        maps = [replica.contiguous(memory_format=torch.channels_last) for replica in images]
        for weights, biases in zip(self.weights, self.biases, strict=True):
            maps = [
                functional.conv2d(
                    replica, weight.permute(0, 3, 1, 2), bias, stride=2, padding=self.KERNEL // 2
                ).relu_()
                for replica, weight, bias in zip(maps, weights, biases, strict=True)
            ]
        return torch.stack([replica.permute(0, 2, 3, 1) for replica in maps]).flatten(2)


def gaussian_log_density(standardised: Tensor, log_deviation: Tensor) -> Tensor:
    """The log density of a diagonal Gaussian, given (value - mean) / deviation on the last axis."""
    constant = 0.5 * math.log(2 * math.pi) * standardised.shape[-1]
    return -0.5 * standardised.square().sum(-1) - log_deviation.sum(-1) - constant
