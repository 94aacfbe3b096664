"""Random numbers as a hash of a key and a count, for all replicas in a dozen operations.

On a GPU, a generator for each replica costs several launches each at every step.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

GOLDEN_GAMMA = 0x9E3779B97F4A7C15 - 2**64
MIXING = ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64))
"""SplitMix64 (Steele, Lea and Flood 2014), in signed integers. Its last round leaves the highest
bits as they are, and no others are used."""
BITS = 24


class CountingStreams:
    """A stream for each key. The state is a tensor, so a replayed CUDA graph moves it on."""

    def __init__(self, keys: Sequence[int], device: torch.device) -> None:
        self._keys = torch.tensor(keys, device=device)[:, None]
        self._states = self._keys.clone()

    def uniform(self, count: int) -> Tensor:
        """[R, count], on a grid in [0, 1)."""
        counts = torch.arange(1, count + 1, device=self._keys.device)
        bits = torch.add(self._states, counts, alpha=GOLDEN_GAMMA)
        self._states.copy_(bits[:, -1:] if count else self._states)
        for shift, multiplier in MIXING:
            # The mask undoes what an arithmetic shift does with the sign.
            bits ^= (bits >> shift).bitwise_and_(2 ** (64 - shift) - 1)
            bits *= multiplier
        return (bits >> (64 - BITS)).bitwise_and_(2**BITS - 1) * 2.0**-BITS

    def normal(self, count: int) -> Tensor:
        # Half a grid step keeps both ends off the poles of the inverse.
        return self.uniform(count).mul_(2).sub_(1 - 2.0**-BITS).erfinv_().mul_(2**0.5)

    def positions(self) -> list[Tensor]:
        return [self._states.clone()]

    def restore(self, positions: Sequence[Tensor]) -> None:
        self._states.copy_(positions[0])

    def start_apart(self) -> None:
        """Move to a fixed place that ordinary draws do not reach."""
        torch.bitwise_not(self._keys, out=self._states)
