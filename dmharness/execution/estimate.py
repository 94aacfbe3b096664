"""How long a run will take, from a few real steps of each cell."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby

import torch

from dmharness.contracts.data import Data
from dmharness.contracts.estimator import Estimator
from dmharness.contracts.options import Tunable
from dmharness.data import splitting
from dmharness.discovery import describe_failure
from dmharness.engine.fitting import fit
from dmharness.engine.loop import CHECKS, Replica, Trainer
from dmharness.errors import PluginError
from dmharness.execution.search import SEEDS_PER_STACK, TUNING_SEED, CellSearch
from dmharness.execution.work import evaluate, working_on
from dmharness.spec.cells import Cell

SAMPLE_STEPS = 10


def _seconds(work: Callable[[], object], device: torch.device) -> float:
    """Time a second call, since the first pays for imports and compilation."""
    for _ in range(2):
        started = time.perf_counter()
        work()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
    return time.perf_counter() - started


def worker_seconds(searches: Sequence[CellSearch], data: Data, device: torch.device) -> float:
    """Estimate the time for cells on one dataset, if none is stored and none stops early."""
    by_table = groupby(searches, lambda search: search.cell.table.name)
    with working_on(device):
        return sum(_table_seconds(list(own), data, device) for _, own in by_table)


def _table_seconds(searches: Sequence[CellSearch], data: Data, device: torch.device) -> float:
    table = searches[0].cell.table
    task, options = table.default_task(), table.train.values
    problem = splitting.prepare(task, data, TUNING_SEED, options.validation_fraction)
    train, validation = {TUNING_SEED: problem.train}, {TUNING_SEED: problem.validation}

    def seconds_of_a_run(cell: Cell) -> float:
        """Time a few steps of a network, and scale them up. Anything else is timed whole."""
        values = options.model_copy(update={"steps": 1})
        brief = replace(cell, table=replace(table, train=Tunable(values)))
        replicas = [Replica(TUNING_SEED, {})]

        def all_but_training() -> None:
            for each in filter(None, fit(brief, replicas, {TUNING_SEED: (task, problem)}, device)):
                evaluate(cell, task, problem, each, with_jackknife=False)

        if cell.parts_of(Estimator):
            return _seconds(all_but_training, device)
        if not evaluation:
            evaluation.append(_seconds(all_but_training, device))
        replicas *= table.stack_width(SEEDS_PER_STACK)
        trainer = Trainer(cell, replicas, train, validation, problem.classes, device)
        sample = 1 if table.fine_tunes else min(SAMPLE_STEPS, trainer.steps)
        training = _seconds(partial(trainer.advance, 0, sample), device) * trainer.steps / sample
        checks = 1 + CHECKS * (1 - options.ramp) * options.early_stopping
        training += _seconds(trainer.validation_objective, device) * checks
        return training / len(replicas) + evaluation[0]

    evaluation: list[float] = []
    total = 0.0
    for search in searches:
        try:
            total += search.most_runs * seconds_of_a_run(search.cell)
        except Exception as error:
            raise PluginError(
                f"{search.cell.name} would fail: {describe_failure(error)}"
            ) from error
    return total
