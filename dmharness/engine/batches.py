"""Batches with a fixed number of rows from each stratum, in each replica's own order."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dmharness.contracts.task import Split
from dmharness.preprocessing.lazy import MOST_DENSE_BYTES, Inputs, LazyInputs
from dmharness.preprocessing.preprocessors import TablePreprocessor
from dmharness.training.randomness import seed_sequence

MOST_BYTES_ON_A_CPU = 256 << 20
MOST_BYTES_ON_A_GPU = 2 << 30

Gather = Callable[[Tensor], Tensor]


def _epochs(
    rows: NDArray[np.int64],
    weights: NDArray[np.float64] | None,
    size: int,
    generator: np.random.Generator,
) -> Iterator[NDArray[np.int64]]:
    """Rows are drawn in proportion to their weights, so that every loss and cloud is weighted."""
    ends = None if weights is None else weights.cumsum() * len(rows) / weights.sum()
    while True:
        drawn = rows
        if ends is not None:  # Systematic resampling repeats a row no more often than it must.
            drawn = rows[np.searchsorted(ends[:-1], np.arange(len(rows)) + generator.random())]
        # An epoch's last rows are left out rather than joined to the next, where one could repeat.
        yield from generator.permutation(drawn)[: len(rows) // size * size].reshape(-1, size)


def _strata(split: Split) -> NDArray[np.int64]:
    return split.groups if split.strata is None else split.strata


def labelled_mass(*splits: Split) -> NDArray[np.float64]:
    """Return the total weight of each stratum's labelled rows in these splits."""
    masses = [s.labelled * (1.0 if s.weights is None else s.weights) for s in splits]
    strata = np.concatenate([*map(_strata, splits)])
    return np.asarray(np.bincount(strata, np.concatenate(masses)), dtype=np.float64)


class Batches:
    """Holds one split of every seed in a stack on the device."""

    def __init__(
        self,
        splits: Mapping[int, Split],
        seeds: Sequence[int],
        batch_size: int,
        device: torch.device,
        *,
        labelled_only: bool = False,
        dtype: torch.dtype = torch.float32,
        mass: NDArray[np.float64] | None = None,
    ) -> None:
        """`seeds` has an entry for each replica, and `splits` one for each distinct seed.

        `mass` says how much each stratum counts in the loss. The default is the first split's.
        """
        self._seeds, self._device = seeds, device
        first = splits[seeds[0]]
        counts = np.bincount(_strata(first))
        labelled = labelled_mass(first) if mass is None else mass[: len(counts)] * (counts > 0)
        per_stratum = np.minimum(counts, max(2, batch_size // len(counts)))
        # Counted over every stratum, so that skipping some does not change the number of batches.
        self.per_epoch = int(max(counts // per_stratum.clip(1)))
        groups = np.flatnonzero(labelled if labelled_only else counts)
        sizes = per_stratum[groups]
        self.sizes: list[int] = sizes.tolist()
        self.whole_size = int(per_stratum.sum())
        """The rows that a batch would have if no stratum were skipped."""
        drawn = np.isin(np.arange(len(counts)).repeat(per_stratum), groups)
        self.places = torch.from_numpy(np.flatnonzero(drawn)).to(device)
        """Where each row of a batch would lie among those."""
        self.split_size = len(first.labels)
        self.media = first.media_columns

        # Groups are drawn equally, so each row stands for its group's share of the population.
        weights = np.repeat(labelled[groups] / labelled.sum() / sizes, sizes)
        self.row_weights = torch.tensor(weights, dtype=torch.float32, device=device)
        self.labelled = self.row_weights > 0
        self.unlabelled = torch.from_numpy(np.flatnonzero(weights == 0)).to(device)
        self.groups = torch.from_numpy(np.concatenate([s.groups for s in splits.values()])).to(
            device
        )

        self._inputs = gatherer(
            {s: each.inputs for s, each in splits.items()}, seeds, device, dtype
        )
        labels = torch.from_numpy(np.concatenate([split.labels for split in splits.values()]))
        self._labels = (labels.float() if labels.is_floating_point() else labels).to(device)
        self._streams = {
            seed: [
                _epochs(
                    np.flatnonzero(_strata(split) == group) + position * len(first.labels),
                    None if split.weights is None else split.weights[_strata(split) == group],
                    size,
                    np.random.default_rng(seed_sequence(seed, f"order of group {group}")),
                )
                for group, size in zip(groups, self.sizes, strict=True)
            ]
            for position, (seed, split) in enumerate(splits.items())
        }

    def draw(self, count: int) -> Tensor:
        """Return the row numbers [count, R, n] of the next batches, sent to the device at once."""
        rows = {
            seed: np.hstack([[next(stream) for _ in range(count)] for stream in streams])
            for seed, streams in self._streams.items()
        }
        return torch.from_numpy(np.stack([rows[seed] for seed in self._seeds], 1)).to(self._device)

    def gather(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Return the inputs [R, n, ...] and the labels [R, n] of these rows."""
        return self._inputs(rows), self._labels.take(rows)


def most_bytes(device: torch.device) -> int:
    """Return how much memory encoded inputs may take. A GPU has one worker, and so more room."""
    return MOST_BYTES_ON_A_CPU if device.type == "cpu" else MOST_BYTES_ON_A_GPU


def gatherer(
    inputs: Mapping[int, Inputs], seeds: Sequence[int], device: torch.device, dtype: torch.dtype
) -> Gather:
    """Return a function from row numbers [R, n] to inputs [R, n, ...] that stays on the device.

    The inputs are encoded once if they fit in memory, and otherwise batch by batch.
    Rows are numbered through all of `inputs`, one seed's after another's. Replicas of one seed must
    ask for the same rows.
    """
    first = inputs[seeds[0]]
    size = len(inputs) * math.prod(first.shape) * dtype.itemsize
    lazy = {seed: each for seed, each in inputs.items() if isinstance(each, LazyInputs)}
    if size <= most_bytes(device) or len(lazy) < len(inputs):
        dense = _encoded(list(inputs.values()), device, dtype)
        return lambda rows: dense.index_select(0, rows.flatten()).unflatten(0, rows.shape)

    sources = {
        seed: _on_host(each) if device.type == "cpu" else on_device(each, device, dtype)
        for seed, each in lazy.items()
    }

    def gather(rows: Tensor) -> Tensor:
        own = rows % len(first)
        blocks = {seed: source(own[seeds.index(seed)]) for seed, source in sources.items()}
        return torch.stack([blocks[seed].to(dtype) for seed in seeds])

    return gather


def _encoded(inputs: Sequence[Inputs], device: torch.device, dtype: torch.dtype) -> Tensor:
    count, *shape = inputs[0].shape
    dense = torch.empty(len(inputs), count, *shape, device=device, dtype=dtype)
    size = max(1, MOST_DENSE_BYTES // (4 * math.prod(shape)))
    for target, source in zip(dense, inputs, strict=True):
        for start in range(0, count, size):
            block = np.asarray(source[start : start + size])
            target[start : start + size] = torch.from_numpy(block).to(device)
    return dense.flatten(0, 1)


def _on_host(inputs: LazyInputs) -> Gather:
    return lambda rows: torch.from_numpy(np.asarray(inputs[rows.numpy()]))


def on_device(inputs: LazyInputs, device: torch.device, dtype: torch.dtype) -> Gather:
    """Put a table's columns on the device, since they are far narrower than their encoding."""
    encoder = inputs.parts[0].preprocessor
    if not isinstance(encoder, TablePreprocessor) or any(
        p.preprocessor is not encoder for p in inputs.parts
    ):
        dense = _encoded([inputs], device, dtype)
        return lambda rows: dense.index_select(0, rows)
    values = np.empty((len(encoder.columns), len(inputs)))
    for part, places, rows in inputs.by_part():
        values[:, places] = part.read(rows).T
    columns = torch.from_numpy(values).to(device)
    moved = encoder.converted(lambda array: torch.tensor(array, device=device))
    return lambda rows: moved.expand(columns.index_select(1, rows).T, torch)
