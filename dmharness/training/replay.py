"""Record work as a CUDA graph, which needs one launch where the work itself makes hundreds."""

from collections.abc import Callable
from functools import cache
from typing import cast

import torch
from torch import Tensor

EAGER_CALLS = 2
"""Libraries pick algorithms and allocate workspaces on first use, which cannot be recorded."""


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """All graphs share one stream, because libraries keep a workspace for each stream."""
    return torch.cuda.Stream(device)


class Replayed[Result: Tensor | None]:
    """Calls `work` a few times, records it once, and from then on replays the recording.

    Every call does the work once. It must keep its shapes and read nothing back to the host.
    """

    def __init__(self, enabled: bool) -> None:
        """If not `enabled`, every call is an ordinary one."""
        self.enabled = enabled
        self._calls = 0
        self._graph: torch.cuda.CUDAGraph | None = None
        self._arguments: list[Tensor] = []
        self._result: Result

    def __call__(self, work: Callable[..., Result], *arguments: Tensor) -> Result:
        """`work` is not kept: in a cycle with its owner, a graph would be freed by the garbage
        collector, perhaps in the middle of the next graph's recording, which that would ruin."""
        if not self.enabled:
            return work(*arguments)
        if self._graph is None:
            self._calls += 1
            stream = _side_stream(arguments[0].device)
            if self._calls <= EAGER_CALLS:
                stream.wait_stream(torch.cuda.current_stream())
                with torch.cuda.stream(stream):
                    result = work(*arguments)
                torch.cuda.current_stream().wait_stream(stream)
                return result
            self._arguments = [argument.clone() for argument in arguments]
            self._graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self._graph, stream=stream):
                self._result = work(*self._arguments)
        for recorded, argument in zip(self._arguments, arguments, strict=True):
            recorded.copy_(argument)
        self._graph.replay()
        return self._result if self._result is None else cast(Result, self._result.clone())
