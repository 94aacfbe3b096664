"""Arrays, lists and tensors as checked numpy arrays."""

from collections.abc import Hashable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

Floats = NDArray[np.float64]
Integers = NDArray[np.intp]


def group_members(groups: ArrayLike, rows: int) -> dict[Hashable, Integers]:
    """The row numbers of each group, in order of first appearance. Labels may be of any kind."""
    labels = as_array(groups)
    if labels.shape != (rows,):
        raise ValueError(f"groups must hold one label for each of {rows} rows, got {labels.shape}")
    members: dict[Hashable, list[int]] = {}
    for row, label in enumerate(labels.tolist()):
        members.setdefault(label, []).append(row)
    if any(isinstance(label, float) and np.isnan(label) for label in members):
        raise ValueError("groups holds NaN")
    return {label: np.array(numbers) for label, numbers in members.items()}


def class_indices(name: str, values: ArrayLike, rows: int, classes: int) -> Integers:
    indices = finite(name, values)
    if indices.shape != (rows,):
        raise ValueError(f"{name} must hold one class for each of {rows} rows, got {indices.shape}")
    if not np.isin(indices, np.arange(classes)).all():
        raise ValueError(f"{name} must be whole numbers from 0 to {classes - 1}")
    return indices.astype(np.intp)


def finite(name: str, values: ArrayLike) -> Floats:
    numbers = as_array(values).astype(np.float64)
    if not np.isfinite(numbers).all():
        raise ValueError(f"{name} holds NaN or infinite values")
    return numbers


def as_array(values: Any) -> NDArray[Any]:
    if hasattr(values, "detach"):
        values = values.detach().cpu()
        # numpy has no bfloat16.
        values = (values.double() if values.is_floating_point() else values).numpy()
    return np.asarray(values)
