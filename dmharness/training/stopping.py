"""Early stopping, with its own stopping point for each replica."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor, nn


class EarlyStopping:
    """Keeps each replica's best weights. A replica that has stopped still rides along in the
    stack, but nothing that happens to it afterwards is kept."""

    def __init__(self, parameters: Iterable[nn.Parameter], replicas: int, patience: int) -> None:
        self._parameters = list(parameters)
        self._kept = [parameter.detach().clone() for parameter in self._parameters]
        self._patience = patience
        self._best = np.full(replicas, np.inf)
        self._waited = np.zeros(replicas, dtype=np.int64)
        self.steps = np.zeros(replicas, dtype=np.int64)
        self.diverged = np.zeros(replicas, dtype=np.bool_)

    @property
    def _running(self) -> "np.typing.NDArray[np.bool_]":
        return (self._waited < self._patience) & ~self.diverged

    def observe(self, objectives: Tensor, step: int) -> bool:
        """Note the validation objectives [R], and say whether every replica has now stopped."""
        values = objectives.cpu().numpy()
        self.diverged |= self._running & ~np.isfinite(values)
        improved = self._running & (values < self._best)
        self._waited = np.where(improved, 0, self._waited + 1)
        self._best[improved], self.steps[improved] = values[improved], step
        replicas = torch.from_numpy(np.flatnonzero(improved)).to(objectives.device)
        for kept, parameter in zip(self._kept, self._parameters, strict=True):
            kept[replicas] = parameter.detach()[replicas]
        return not self._running.any()

    def restore(self) -> None:
        for kept, parameter in zip(self._kept, self._parameters, strict=True):
            parameter.detach().copy_(kept)
