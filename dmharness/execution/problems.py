"""Prepared data, kept by each worker: every method of a table needs the same for each seed."""

import weakref
from dataclasses import dataclass

import torch

from dmharness.contracts.data import Data
from dmharness.contracts.task import Problem, Task
from dmharness.data import splitting
from dmharness.spec.cells import Table
from dmharness.training.randomness import seeded_globals

MOST_BYTES_ON_A_CPU = 256 << 20
MOST_BYTES_ON_A_GPU = 2 << 30
"""A GPU has one worker, for which preparing can take longer than training."""
MOST_ENTRIES = 128


@dataclass(frozen=True, eq=False)
class Prepared:
    task: Task
    """The one that prepared it, and may remember something of that."""
    problem: Problem
    data: "weakref.ref[Data]"
    key: tuple[object, ...]

    @property
    def nbytes(self) -> int:
        splits = (self.problem.train, self.problem.validation, self.problem.test)
        return sum(split.inputs.nbytes for split in splits)


_kept: list[Prepared] = []
"""The latest to be used comes last."""


def prepare(
    table: Table, data: Data, oracle_data: str, seed: int, device: torch.device
) -> Prepared:
    fraction = table.train.values.validation_fraction
    key = (table.task, seed, fraction, oracle_data, table.options.values)
    found = next((each for each in _kept if each.data() is data and each.key == key), None)
    if found is None:
        task = table.default_task()
        # With its own streams, so that what follows is the same whether it was kept or not.
        with seeded_globals([seed], torch.device("cpu")):
            given = task.oracle_data(data)[oracle_data] if oracle_data else data
            problem = splitting.prepare(task, given, seed, fraction)
        found = Prepared(task, problem, weakref.ref(data, _forget), key)
    most = MOST_BYTES_ON_A_CPU if device.type == "cpu" else MOST_BYTES_ON_A_GPU
    _kept[:] = [*(each for each in _kept if each is not found), found][-MOST_ENTRIES:]
    while sum(each.nbytes for each in _kept) > most:
        del _kept[0]
    return found


def _forget(_: object) -> None:
    _kept[:] = [each for each in _kept if each.data() is not None]
