"""Everything that an object holds, in a form in which two moments can be compared."""

import pickle
from collections import deque
from collections.abc import Iterator, Mapping
from logging import Logger
from types import FunctionType, ModuleType

import torch
from torch import Tensor, nn

_REGISTERS = ("_parameters", "_buffers", "_modules")
"""Where a torch module keeps what its author knows as plain attributes."""
_BANKS = (list, dict, deque, Tensor)


def state_of(value: object, name: str) -> dict[str, object]:
    """A comparable copy of each value that can be reached from `value`, by its path from `name`."""
    return dict(_leaves(value, name, {}))


def changed(before: Mapping[str, object], after: Mapping[str, object]) -> list[str]:
    """The paths whose values differ, or that only one of the two states has."""
    return [path for path in {**before, **after} if before.get(path) != after.get(path)]


def _leaves(value: object, path: str, seen: dict[int, object]) -> Iterator[tuple[str, object]]:
    if isinstance(value, Tensor):
        # As bytes, because NaN differs from itself.
        flat = value.detach().to_dense().flatten().clone(memory_format=torch.contiguous_format)
        yield path, (value.shape, flat.view(torch.uint8).numpy().tobytes())
    elif isinstance(value, torch.Generator):
        yield from _leaves(value.get_state(), path, seen)
    elif (parts := _parts(value)) is None:
        yield path, _pickled(value)
    elif id(value) not in seen:
        seen[id(value)] = value  # holding it keeps its id from going to another object
        yield path, len(parts)
        for step, part in parts.items():
            yield from _leaves(part, path + step, seen)


def _parts(value: object) -> dict[str, object] | None:
    """What a container holds, by the step that leads to each part. None for a plain value."""
    if isinstance(value, Mapping):
        return {f"[{key!r}]": part for key, part in value.items()}
    if isinstance(value, list | tuple | deque):
        return {f"[{index}]": part for index, part in enumerate(value)}
    if isinstance(value, FunctionType):
        cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
        held = {name: cell.cell_contents for name, cell in cells}
        # A plain function has nowhere but its module to keep a memory bank.
        used = {name: value.__globals__.get(name) for name in value.__code__.co_names}
        held |= {name: part for name, part in used.items() if isinstance(part, _BANKS)}
        return {f".{name}": part for name, part in held.items()}
    if isinstance(value, type | ModuleType | Logger) or not hasattr(value, "__dict__"):
        return None
    attributes = _class_attributes(value) | vars(value)
    if isinstance(value, nn.Module):
        for register in _REGISTERS:
            attributes |= vars(value)[register]
            del attributes[register]
    return {f".{name}": part for name, part in attributes.items()}


def _class_attributes(value: object) -> dict[str, object]:
    """A list in the body of a class is changed through `self` as easily as any other."""
    return {
        name: part
        for base in reversed(type(value).__mro__ if isinstance(value, nn.Module) else ())
        for name, part in vars(base).items()
        if not (name.startswith("__") or callable(part))
    }


def _pickled(value: object) -> object:
    try:
        return pickle.dumps(value)
    except Exception:  # such as a lock or an open file, which holds no rows
        return type(value)
