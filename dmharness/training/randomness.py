"""Random numbers with a separate stream for each replica."""

import random
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor


def seed_sequence(seed: int, purpose: str) -> np.random.SeedSequence:
    """Entropy for one use of a seed, independent of its other uses."""
    return np.random.SeedSequence([seed, zlib.crc32(purpose.encode())])


@contextmanager
def seeded_globals(seeds: Sequence[int], device: torch.device) -> Iterator[None]:
    """For plugins that draw from the global generators. The caller's streams are put back."""
    state = int(np.random.SeedSequence(seeds).generate_state(1)[0])
    python_state, numpy_state = random.getstate(), np.random.get_state()
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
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


class Randomness:
    """Draws [R, ...] tensors in which a replica's values depend on its own seed alone."""

    def __init__(self, seeds: Sequence[int], purpose: str, device: torch.device) -> None:
        self.replicas = len(seeds)
        self.device = device
        self._states = [int(seed_sequence(seed, purpose).generate_state(1)[0]) for seed in seeds]
        # The meta device, which holds shapes without data, has no generator of its own.
        home = "cpu" if device.type == "meta" else device
        # The trials of a stack share one seed, so each distinct stream is drawn only once.
        self._generators = {
            state: torch.Generator(home).manual_seed(state) for state in self._states
        }

    @property
    def generators(self) -> list[torch.Generator]:
        return list(self._generators.values())

    @contextmanager
    def repeated(self) -> Iterator[None]:
        """Inside, the draws are the same every time. Afterwards, each stream goes on as before."""
        positions = [generator.get_state() for generator in self.generators]
        for state, generator in self._generators.items():
            generator.manual_seed(state + 1)
        try:
            yield
        finally:
            for generator, position in zip(self.generators, positions, strict=True):
                generator.set_state(position)

    def normal(self, *shape: int) -> Tensor:
        return self._draw(torch.randn, shape)

    def uniform(self, *shape: int) -> Tensor:
        """Values in [0, 1)."""
        return self._draw(torch.rand, shape)

    def _draw(self, sampler: Callable[..., Tensor], shape: tuple[int, ...]) -> Tensor:
        draws = {
            state: sampler(shape, generator=generator, device=self.device)
            for state, generator in self._generators.items()
        }
        return torch.stack([draws[state] for state in self._states])
