"""Repeatable predictions of a stack of trained models."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.special import ndtri

from dmharness.contracts.task import Predictions, Split
from dmharness.training.model import Model
from dmharness.training.randomness import seed_sequence

ROWS_PER_BLOCK = 512


def _scramble(keys: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64's finaliser: every bit of a key changes about half the bits of the result."""
    for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        keys = (keys ^ (keys >> np.uint64(shift))) * np.uint64(multiplier)
    return keys ^ (keys >> np.uint64(31))


def row_noise(inputs: NDArray[np.float32], seed: int, width: int) -> NDArray[np.float32]:
    """Standard normal noise [n, width] that depends on the seed and a row's features alone."""
    # Adding zero turns -0.0 into 0.0, whose bits differ.
    bits = (inputs.reshape(len(inputs), -1) + np.float32(0)).view(np.uint32).astype(np.uint64)
    salts = seed_sequence(seed, "row noise").generate_state(bits.shape[1] + width, np.uint64)
    keys = (bits * (salts[width:] | np.uint64(1))).sum(1)
    draws = _scramble(_scramble(keys)[:, None] + salts[:width]) >> np.uint64(40)
    return np.asarray(ndtri((draws + 0.5) / 2**24), dtype=np.float32)


@torch.no_grad()
def predict(model: Model, splits: dict[int, Split], seeds: Sequence[int]) -> list[Predictions]:
    """Each replica's predictions on its own seed's split."""
    device = model.head.weight.device

    def stacked(blocks: dict[int, NDArray[np.float32]]) -> torch.Tensor:
        return torch.from_numpy(np.stack([blocks[seed] for seed in seeds])).to(device)

    outputs = []
    for start in range(0, len(splits[seeds[0]].labels), ROWS_PER_BLOCK):
        inputs = {seed: s.inputs[start : start + ROWS_PER_BLOCK] for seed, s in splits.items()}
        noise = None
        if model.sampled:
            noise = stacked({s: row_noise(x, s, model.latent_width) for s, x in inputs.items()})
        outputs.append(model(stacked(inputs), noise))
    latents = torch.cat([output.latent for output in outputs], 1).cpu().numpy()
    logits = torch.cat([output.logits for output in outputs], 1).cpu().double().numpy()
    return [
        Predictions(split.inputs, logits[replica], latents[replica], split.labels, split.groups)
        for replica, split in enumerate(splits[seed] for seed in seeds)
    ]
