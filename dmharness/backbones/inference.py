"""Run a tower over many photographs or texts, of which only a few batches are in memory."""

import warnings
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, nullcontext
from itertools import islice
from typing import Any

import loky
import numpy as np
import torch
from numpy.typing import NDArray

from dmharness.backbones.checkpoints import Checkpoint, Modality
from dmharness.backbones.towers import Inputs, Tower, explaining, load_tower

BATCH_ON_A_CPU, BATCH_ON_A_GPU = 8, 64
MOST_DECODERS = 8


class BatchedTower:
    """The weights are read when they are first needed."""

    def __init__(self, checkpoint: Checkpoint, modality: Modality, device: torch.device) -> None:
        self.checkpoint, self.modality, self.device = checkpoint, modality, device
        self.batch_size = BATCH_ON_A_CPU if device.type == "cpu" else BATCH_ON_A_GPU
        # A tokenizer cannot serve two threads, and one decoder keeps up with a few cores.
        cores = loky.cpu_count() // (4 if device.type == "cpu" else 1)
        self._threads = 1 if modality == "text" else min(max(cores, 1), MOST_DECODERS)
        self._tower: Tower | None = None

    def load(self) -> Tower:
        if self._tower is None:
            # This layout makes convolutions about a quarter faster on a CPU.
            layout: Any = {"memory_format": torch.channels_last}
            self._tower = load_tower(self.checkpoint, self.modality).to(self.device, **layout)
        return self._tower

    def batches(self, items: Sequence[str]) -> Iterator[tuple[list[int], NDArray[np.float32]]]:
        """Yield the positions of some of the items with their features, until all have come."""
        order, size, tower = list(range(len(items))), self.batch_size, self.load()
        if self.modality == "text":
            # Texts of one length need no padding. The longest go first, in case memory runs out.
            order.sort(key=lambda position: -len(items[position]))
        parts = [order[start : start + size] for start in range(0, len(order), size)]
        with self.decoders() as decoders:
            submitted = (decoders.submit(tower.preprocess, [items[i] for i in p]) for p in parts)
            ahead = deque(islice(submitted, self._threads))
            for part in parts:
                ahead.extend(islice(submitted, 1))
                yield part, self._features(ahead.popleft().result())

    @contextmanager
    def decoders(self) -> Iterator[ThreadPoolExecutor]:
        """Give threads to preprocess on. A failure inside is reported as this backbone's."""
        with ExitStack() as stack:
            stack.enter_context(explaining(self.checkpoint, "failed on this data"))
            # Decoding changes the warning filters, and threads may not restore them in order.
            stack.enter_context(warnings.catch_warnings())
            decoders = ThreadPoolExecutor(self._threads)
            stack.callback(decoders.shutdown, cancel_futures=True)
            yield decoders

    def sent(self, inputs: Inputs) -> Inputs:
        return {name: each.to(self.device) for name, each in inputs.items()}

    def _features(self, inputs: Inputs) -> NDArray[np.float32]:
        # A GPU's convolutions keep three digits by default, and all devices share one cache.
        exact = torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False)
        with exact if self.device.type == "cuda" else nullcontext(), torch.inference_mode():
            output = self.load()(self.sent(inputs))
        if not output.isfinite().all():
            raise self.checkpoint.error("gives NaN or infinite features")
        return np.asarray(output.cpu().numpy(), np.float32)
