"""Whether a step could be recorded as a CUDA graph, found without a GPU.

Tensors on the meta device have shapes and no values, so reading one back raises an error.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from dmharness.checks.suite import Breach, NotApplicable, explain

META = torch.device("meta")
MEND = (
    "Keep .item(), .numpy(), `if` on a tensor, boolean masks and Python-side counters out of the "
    "step, and make constant tensors in __init__. Or set replayable = False, which costs only "
    "speed on a GPU."
)
_WAIT_FOR_THE_DEVICE = {"_linalg_check_errors", "_linalg_eigh", "_linalg_svd"}


class _Recording(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.operations: list[object] = []

    def __torch_dispatch__(
        self, operation: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, given = operation.overloadpacket.__name__, tree_leaves((args, kwargs))
        arrays = [each for each in given if isinstance(each, Tensor) and each.dim()]
        if name in _WAIT_FOR_THE_DEVICE:
            raise RuntimeError(f"{name.strip('_')} makes the host wait for a GPU")
        if any(array.is_cpu for array in arrays):
            raise RuntimeError("a tensor is made on the host")
        numbers = [each for each in given if isinstance(each, int | float)]
        self.operations.append((name, [array.shape for array in arrays], repr(numbers)))
        return operation(*args, **(kwargs or {}))


class _NoLiterals(TorchFunctionMode):
    """Python's numbers reach a GPU by a copy, which the meta device skips unseen."""

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **(kwargs or {}))
        copied = False
        if function in (torch.tensor, torch.as_tensor, Tensor.new_tensor):
            copied = result.is_meta and not isinstance(args[-1] if args else None, Tensor)
        elif function in (Tensor.__getitem__, Tensor.__setitem__):
            indices = args[1] if isinstance(args[1], tuple) else [args[1]]
            copied = any(isinstance(index, list) for index in indices)
        if copied:
            raise RuntimeError("a tensor is made on the host, from Python's numbers")
        return result


def verify_replayable(plugin: Any, prepare: Callable[[], Callable[[], object]]) -> None:
    """`prepare` builds all that it needs on the meta device, and returns the step."""
    if not plugin.replayable:
        raise NotApplicable("it does not claim to be replayable")
    try:
        step = prepare()
    except (RuntimeError, TypeError) as error:
        raise NotApplicable(f"it cannot be built without values: {error}") from None
    recordings = []
    try:
        # As in training, the first call may set things up.
        step()
        for _ in range(2):
            with _NoLiterals(), _Recording() as recording:
                step()
            recordings.append(recording.operations)
    except (RuntimeError, TypeError) as error:
        raise Breach(f"a step does not stay on the device: {explain(error, plugin)}") from error
    if recordings[0] != recordings[1]:
        raise Breach("two steps ran different operations, and a replay would repeat the first")
