"""A training step as a CUDA graph: one launch, where the step itself makes hundreds."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

EAGER_CALLS = 3
"""Libraries pick algorithms and allocate workspaces on first use, which cannot be recorded."""


class ReplayedStep:
    """Calls `step` a few times, records it once, and from then on replays the recording.

    Every call is one real step. `step` must keep its shapes, read nothing back to the host, and
    draw random numbers only from `generators`.
    """

    def __init__(self, generators: Iterable[torch.Generator]) -> None:
        self._calls = 0
        self._stream = torch.cuda.Stream()
        self._graph = torch.cuda.CUDAGraph()
        for generator in generators:
            self._graph.register_generator_state(generator)
        self._arguments: list[Tensor] = []

    def __call__(self, step: Callable[..., None], *arguments: Tensor) -> None:
        """`step` is not kept: in a cycle with its owner, a graph would be freed by the garbage
        collector, perhaps in the middle of the next graph's recording, which that would ruin."""
        self._calls += 1
        if self._calls <= EAGER_CALLS:
            self._stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self._stream):
                step(*arguments)
            torch.cuda.current_stream().wait_stream(self._stream)
            return
        if not self._arguments:
            self._arguments = [argument.clone() for argument in arguments]
            with torch.cuda.graph(self._graph, stream=self._stream):
                step(*self._arguments)
        for recorded, argument in zip(self._arguments, arguments, strict=True):
            recorded.copy_(argument)
        self._graph.replay()
