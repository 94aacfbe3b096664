"""Detached arrays: numpy's on the CPU, and torch's on other devices.

On small problems the time goes to calls rather than arithmetic, and a numpy call costs a fraction
of a torch one. Code for both keeps to what the two libraries spell alike, and calls whichever is in
use `xp`. What they spell differently is here.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

Array = Any

NUMPY_ON_CPU = True


def detached(tensor: Tensor, precision: torch.dtype) -> Array:
    """The tensor's values, without a copy if they have that precision already."""
    tensor = tensor.detach()
    if tensor.dtype != precision:
        tensor = tensor.to(precision)
    return tensor.numpy() if NUMPY_ON_CPU and tensor.is_cpu else tensor


def tensor_view(array: Array) -> Tensor:
    return array if isinstance(array, Tensor) else torch.from_numpy(array)


def library(array: Array) -> Any:
    return np if isinstance(array, np.ndarray) else torch


def zeros(like: Array, *shape: int) -> Array:
    return np.zeros(shape, like.dtype) if isinstance(like, np.ndarray) else like.new_zeros(shape)


def arange(like: Array, start: int, stop: int) -> Array:
    if isinstance(like, np.ndarray):
        return np.arange(start, stop, dtype=like.dtype)
    return torch.arange(start, stop, dtype=like.dtype, device=like.device)


def from_numbers(like: Array, numbers: Array) -> Array:
    """A few numbers from a numpy array, with the precision and device of `like`."""
    if isinstance(like, np.ndarray):
        return numbers.astype(like.dtype)
    # Filled in place, because building a tensor from numbers copies them from the host.
    tensor = like.new_empty(numbers.shape)
    for index, number in np.ndenumerate(numbers):
        tensor[index].fill_(float(number))
    return tensor
