"""Random numbers with a separate stream for each replica."""

import math
import random
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from dmharness.training.counting import CountingStreams


def seed_sequence(seed: int, purpose: str) -> np.random.SeedSequence:
    """Entropy for one use of a seed, independent of its other uses."""
    return np.random.SeedSequence([seed, zlib.crc32(purpose.encode())])


@contextmanager
def seeded_globals(seeds: Sequence[int], device: torch.device) -> Iterator[None]:
    """For plugins that draw from the global generators. The caller's streams are put back."""
    state = int(np.random.SeedSequence(seeds).generate_state(1)[0])
    python_state, numpy_state = random.getstate(), np.random.get_state()
    # By default cuDNN rounds to 10 bits, and picks algorithms whose results vary from run to run.
    repeatable = torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False)
    with repeatable, torch.random.fork_rng([device] if device.type == "cuda" else []):
        torch.default_generator.manual_seed(state)
        if device.type == "cuda":
            torch.cuda.manual_seed(state)
        random.seed(state)
        np.random.seed(state)
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)


class _GeneratorStreams:
    """A generator for each distinct key: the trials of a stack share one seed."""

    def __init__(self, keys: Sequence[int]) -> None:
        self._keys = keys
        self._generators = {key: torch.Generator().manual_seed(key) for key in keys}

    def uniform(self, count: int) -> Tensor:
        return self._draw(torch.rand, count)

    def normal(self, count: int) -> Tensor:
        return self._draw(torch.randn, count)

    def positions(self) -> list[Tensor]:
        return [generator.get_state() for generator in self._generators.values()]

    def restore(self, positions: Sequence[Tensor]) -> None:
        for generator, position in zip(self._generators.values(), positions, strict=True):
            generator.set_state(position)

    def start_apart(self) -> None:
        for key, generator in self._generators.items():
            generator.manual_seed(key + 1)

    def _draw(self, sampler: Callable[..., Tensor], count: int) -> Tensor:
        draws = {key: sampler(count, generator=own) for key, own in self._generators.items()}
        return torch.stack([draws[key] for key in self._keys])


class Randomness:
    """Draws [R, ...] tensors in which a replica's values depend on its own seed alone."""

    def __init__(self, seeds: Sequence[int], purpose: str, device: torch.device) -> None:
        self.replicas = len(seeds)
        self.device = device
        keys = [int(seed_sequence(seed, purpose).generate_state(1)[0]) for seed in seeds]
        on_cpu = device.type == "cpu"
        self._streams = _GeneratorStreams(keys) if on_cpu else CountingStreams(keys, device)

    @contextmanager
    def repeated(self) -> Iterator[None]:
        """Inside, the draws are the same every time. Afterwards, each stream goes on as before."""
        positions = self._streams.positions()
        self._streams.start_apart()
        try:
            yield
        finally:
            self._streams.restore(positions)

    def normal(self, *shape: int) -> Tensor:
        return self._streams.normal(math.prod(shape)).view(self.replicas, *shape)

    def uniform(self, *shape: int) -> Tensor:
        """Values in [0, 1)."""
        return self._streams.uniform(math.prod(shape)).view(self.replicas, *shape)
