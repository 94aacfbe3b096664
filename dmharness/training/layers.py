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
    """[R, n, inputs] to [R, n, outputs], computed in the precision of the input."""

    def __init__(self, inputs: int, outputs: int, randomness: Randomness) -> None:
        super().__init__()
        self.weight = _initial(randomness, inputs, inputs, outputs)
        self.bias = _initial(randomness, inputs, 1, outputs)

    def forward(self, values: Tensor) -> Tensor:
        return torch.baddbmm(self.bias.to(values.dtype), values, self.weight.to(values.dtype))


def perceptron(
    widths: Sequence[int], randomness: Randomness, *, activate_last: bool = False, leak: float = 0.0
) -> nn.Sequential:
    """Linear layers of these widths, the input's first, with a ReLU between each two."""
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise(widths):
        activation = nn.LeakyReLU(leak, inplace=True) if leak else nn.ReLU(inplace=True)
        layers += [Linear(inputs, outputs, randomness), activation]
    return nn.Sequential(*(layers if activate_last else layers[:-1]))


class Convolutions(nn.Module):
    """Images [R, n, c, h, w] to [R, n, outputs]. Each block convolves, max-pools and normalises.

    Every image is normalised by itself: statistics of a batch would align domains on their own,
    and hide what the matching does.
    """

    def __init__(
        self, shape: Sequence[int], channels: Sequence[int], randomness: Randomness
    ) -> None:
        super().__init__()
        self.weights, self.biases = nn.ParameterList(), nn.ParameterList()
        for block, (inputs, outputs) in enumerate(pairwise([shape[0], *channels])):
            side = 3 if block else 5
            # Stored channels last, the layout in which a CPU's convolutions are fastest.
            self.weights.append(_initial(randomness, inputs * side**2, outputs, side, side, inputs))
            self.biases.append(_initial(randomness, inputs * side**2, outputs))
        stride = 2 ** len(channels)
        self.outputs = channels[-1] * math.prod(math.ceil(side / stride) for side in shape[1:])

    def forward(self, images: Tensor) -> Tensor:
        # A loop over replicas: one grouped convolution is slower on a CPU.
        maps = list(images.permute(0, 1, 3, 4, 2))
        for weights, biases in zip(self.weights, self.biases, strict=True):
            cast = weights.to(images.dtype), biases.to(images.dtype)
            maps = [_block(*replica) for replica in zip(maps, *cast, strict=True)]
        return torch.stack(maps).flatten(2)


def _block(maps: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """[n, h, w, inputs] to [n, h / 2, w / 2, outputs]."""
    first = (0, 3, 1, 2)
    maps = functional.conv2d(maps.permute(first), weight.permute(first), bias, padding="same")
    maps = functional.max_pool2d(maps, 2, ceil_mode=True).permute(0, 2, 3, 1)
    return functional.layer_norm(maps, maps.shape[1:]).relu_()


def gaussian_log_density(squares: Tensor, log_deviation: Tensor) -> Tensor:
    """Of a diagonal Gaussian, given the squares of (value - mean) / deviation on the last axis."""
    constant = 0.5 * math.log(2 * math.pi) * squares.shape[-1]
    return -0.5 * squares.sum(-1) - log_deviation.sum(-1) - constant
