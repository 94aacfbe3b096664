"""The unit of work: fit one stack of replicas and evaluate each, the same way in any process."""

import json
import time
import traceback
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from threadpoolctl import threadpool_limits

from dmharness.contracts.data import Data
from dmharness.contracts.estimator import Estimator
from dmharness.contracts.task import Metrics, Problem, Task
from dmharness.data import splitting
from dmharness.deployment.cross_fitting import cross_fit
from dmharness.deployment.packing import pack, probe_for
from dmharness.deployment.stored import Stored
from dmharness.engine.batches import most_bytes
from dmharness.engine.fitting import Fit, fit
from dmharness.engine.loop import Replica
from dmharness.execution import scoring
from dmharness.spec.cells import Cell, Table
from dmharness.training.randomness import seeded_globals

MOST_CACHED = 128


@dataclass(frozen=True)
class Stack:
    cell: Cell
    replicas: tuple[Replica, ...]
    with_references: bool = False
    oracle_data: str = ""
    """The key in `Task.oracle_data` of the data to train on, if it is not the dataset itself."""
    keep_models: bool = False
    is_trial: bool = False
    members: tuple[Replica, ...] = ()
    """If there are any, nothing is trained: these finished runs are averaged into one model."""
    models: tuple[bytes, ...] = ()
    """The members' packed models, which the scheduler adds from the store."""


@dataclass(frozen=True)
class Outcome:
    """One replica's columns of results.csv, or why there are none."""

    columns: Metrics = field(default_factory=dict)
    references: dict[str, Metrics] = field(default_factory=dict)
    failure: str = ""
    log: str = ""
    """The traceback, if the failure is an error that took the whole stack."""
    model: bytes = b""
    """The packed model, if the stack keeps its models."""


def failed(stack: Stack, error: BaseException) -> list[Outcome]:
    summary = f"{type(error).__name__}: {' '.join(str(error).split())}"
    outcome = Outcome(failure=summary, log="".join(traceback.format_exception(error)))
    return [outcome] * len(stack.replicas)


def perform(stack: Stack, data: Data, device: str) -> list[Outcome]:
    """Return an outcome for each replica. An error is an outcome too, and is never raised."""
    on = torch.device(device)
    try:
        with working_on(on), seeded_globals([replica.seed for replica in stack.replicas], on):
            return [*map(_as_stored, (average if stack.members else run_stack)(stack, data, on))]
    # A plugin that calls sys.exit has failed, but it has not ended the run.
    except (Exception, SystemExit) as error:
        return failed(stack, error)


def run_stack(stack: Stack, data: Data, device: torch.device) -> list[Outcome]:
    cell, replicas = stack.cell, stack.replicas
    prepared = {
        r.seed: prepare(
            cell.table, data, stack.oracle_data, r.seed if r.split is None else r.split, device
        )
        for r in replicas
    }
    further = [probe_for(prepared[replicas[0].seed][1])] if stack.keep_models else []

    started = time.perf_counter()
    fits = fit(cell, replicas, prepared, device, further)
    trained = time.perf_counter()
    outcomes = []
    for replica, fitted in zip(replicas, fits, strict=True):
        if fitted is None:
            outcomes.append(Outcome(failure="training diverged: the loss turned NaN or infinite"))
            continue
        (task, problem), (validation, test, *_) = prepared[replica.seed], fitted.predictions
        columns = evaluate(cell, task, problem, fitted, with_jackknife=not stack.is_trial)
        references = task.reference_metrics(validation, test) if stack.with_references else {}
        packed = b""
        if stack.keep_models:
            packed = pack(cell, replica, fitted, data, problem, task.temperature(validation)).pack()
        outcomes.append(Outcome({**columns, **fitted.columns}, references, model=packed))

    # Replicas work side by side, so each is charged an equal share.
    timing = {
        "train_seconds": round((trained - started) / len(replicas), 3),
        "evaluate_seconds": round((time.perf_counter() - trained) / len(replicas), 3),
    }
    return [replace(outcome, columns=outcome.columns | timing) for outcome in outcomes]


def evaluate(
    cell: Cell, task: Task, problem: Problem, fitted: Fit, with_jackknife: bool
) -> Metrics:
    validation, test, *_ = fitted.predictions
    columns = scoring.scores(task, problem, validation, test, is_trial=not with_jackknife)
    if problem.withheld_rows is not None:
        columns["oracle_score"] = task.oracle_score(fitted.predictions[2])
    shown = scoring.shown(task, problem, columns)
    if with_jackknife:
        columns |= scoring.jackknife(task, validation, test, columns, shown)
    if fitted.processed and (before := fitted.processed.undecided):
        # These give the end of the row's trade-off curve at which nothing is required.
        found, on_test = task.metrics(*before[:2]), (n for n in shown if "validation_" not in n)
        columns |= {f"unprocessed_{name}": found[name] for name in on_test}
    return columns | ({} if cell.parts_of(Estimator) else scoring.intrinsic(task, validation, test))


def average(stack: Stack, data: Data, device: torch.device) -> list[Outcome]:
    """Return the outcome of the model that the row would save."""
    models = [Stored.unpack(packed) for packed in stack.models]
    if refused := next((model for model in models if "refusal" in model.description), None):
        return [Outcome(model=refused.pack())]
    prepared = [prepare(stack.cell.table, data, "", each.seed, device) for each in stack.members]
    (task, first), problems = prepared[0], [problem for _, problem in prepared]
    done, model = cross_fit(stack.cell, stack.members[0], models, task, problems, device)
    validation, test, _ = done.predictions
    columns = scoring.scores(task, replace(first, withheld_labels=None), validation, test)
    columns |= scoring.jackknife(
        task, validation, test, columns, scoring.shown(task, first, columns)
    )
    sizes = {"members": len(models), "validation_rows": _distinct_rows(problems)}
    return [Outcome(columns | sizes, model=model.pack())]


def _distinct_rows(problems: list[Problem]) -> int:
    """Count the rows that these folds hold out. Folds may overlap, most of all under `time`."""
    folds = [problem.validation for problem in problems]
    if any(fold.units is None for fold in folds):
        return sum(len(fold.labels) for fold in folds)
    rows: Counter[tuple[int, int]] = Counter()
    for fold in folds:
        rows |= Counter(zip(np.asarray(fold.units).tolist(), fold.groups.tolist(), strict=True))
    return rows.total()


@dataclass(frozen=True, eq=False)
class _Prepared:
    task: Task
    """The instance that prepared the problem, and that may remember something of it."""
    problem: Problem
    data: "weakref.ref[Data]"
    key: tuple[object, ...]

    @property
    def nbytes(self) -> int:
        splits = (self.problem.train, self.problem.validation, self.problem.test)
        return sum(split.inputs.nbytes for split in splits)


_cache: list[_Prepared] = []
"""Every row of a table needs the same splits for a seed. The latest to be used comes last."""


def prepare(
    table: Table, data: Data, oracle_data: str, seed: int, device: torch.device
) -> tuple[Task, Problem]:
    """Split and encode the data for one seed, or take that from this process's cache."""
    fraction = table.train.values.validation_fraction
    key = (table.task, seed, fraction, oracle_data, table.options.values)
    found = next((each for each in _cache if each.data() is data and each.key == key), None)
    if found is None:
        task = table.default_task()
        # It has its own random streams, so that what follows is the same after a cache hit.
        with seeded_globals([seed], torch.device("cpu")):
            given = task.oracle_data(data)[oracle_data] if oracle_data else data
            problem = splitting.prepare(task, given, seed, fraction)
        found = _Prepared(task, problem, weakref.ref(data, _forget), key)
    _cache[:] = [*(each for each in _cache if each is not found), found][-MOST_CACHED:]
    while sum(each.nbytes for each in _cache) > most_bytes(device):
        del _cache[0]
    return found.task, found.problem


def _forget(_: object) -> None:
    _cache[:] = [each for each in _cache if each.data() is not None]


@contextmanager
def working_on(device: torch.device) -> Iterator[None]:
    """Use one thread, and torch's own defaults, whatever a notebook or a plugin has set.

    More threads would round differently, so results would depend on `--jobs`.
    """
    # Adam's moments for a dead unit decay into denormal numbers, which CPUs handle very slowly.
    torch.set_flush_denormal(True)
    try:
        with (
            _held(torch.get_num_threads, torch.set_num_threads, 1),
            _held(torch.get_default_dtype, torch.set_default_dtype, torch.float32),
            _held(_matmul_precision, torch.set_float32_matmul_precision, "highest"),
            torch.enable_grad(),
            threadpool_limits(1),
            torch.cuda.device(device if device.type == "cuda" else -1),
        ):
            yield
    finally:
        torch.set_flush_denormal(False)


@contextmanager
def _held[Value](
    read: Callable[[], Value], write: Callable[[Value], None], value: Value
) -> Iterator[None]:
    # Only where it differs: writing the matmul precision also overwrites that of each backend.
    if (before := read()) != value:
        write(value)
    try:
        yield
    finally:
        if read() != before:
            write(before)


def _matmul_precision() -> str:
    try:
        return torch.get_float32_matmul_precision()
    except RuntimeError:  # it was lowered for one backend, through `fp32_precision`
        return "high"


def _as_stored(outcome: Outcome) -> Outcome:
    """Pass the metrics through JSON, so that they have the same digits as after a resume."""
    try:
        text = json.dumps([outcome.columns, outcome.references], default=float)
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(f"a metric must be one number or a text ({error})") from None
    columns, references = json.loads(text)
    return replace(outcome, columns=columns, references=references)
