"""Random numbers with a separate stream for each replica."""

import zlib
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor


def seed_sequence(seed: int, purpose: str) -> np.random.SeedSequence:
    """Entropy for one use of a seed, independent of its other uses."""
    return np.random.SeedSequence([seed, zlib.crc32(purpose.encode())])


class Randomness:
    """Draws [R, ...] tensors in which a replica's values depend on its own seed alone."""

    def __init__(self, seeds: Sequence[int], purpose: str, device: torch.device) -> None:
        self.replicas = len(seeds)
        self.device = device
        self._states = [int(seed_sequence(seed, purpose).generate_state(1)[0]) for seed in seeds]
        # The meta device, which holds shapes without data, has no generator of its own.
        home = "cpu" if device.type == "meta" else device
        # The trials of a stack share one seed, so each distinct stream is drawn only once.
        self._generators = {state: torch.Generator(home) for state in self._states}
        self.rewind()

    @property
    def generators(self) -> list[torch.Generator]:
        return list(self._generators.values())

    def rewind(self) -> None:
        """Start every stream again."""
        for state, generator in self._generators.items():
            generator.manual_seed(state)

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
