"""Keeps every worker busy with the stacks of all cells, saves each one, and shows the progress."""

import math
import time
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from datetime import timedelta
from itertools import chain, zip_longest
from statistics import fmean
from typing import Any

from rich import progress
from rich.console import Console

from dmharness.execution.pool import Pool
from dmharness.execution.process import Crash
from dmharness.execution.search import CellSearch
from dmharness.execution.store import Store, run_keys
from dmharness.execution.work import Outcome, Stack
from dmharness.text import counted

PREPARED_BOOST = 4
"""A stack whose data the free worker has prepared goes before one that is this much longer."""


@dataclass(eq=False)
class _Cell:
    """The state of one cell's search."""

    search: CellSearch
    key: str
    is_finished: bool = False
    runs_done: int = 0
    known: dict[str, Outcome] = field(default_factory=dict)
    stacks_left: int = 0
    """The stacks of the present stage that wait or run."""
    seconds_per_run: float = math.inf
    log: str = ""

    def __post_init__(self) -> None:
        self.stages: Iterator[list[Stack]] = self.search.stages(self.known)

    @property
    def runs_left(self) -> int:
        return 0 if self.is_finished else self.search.most_runs - self.runs_done

    def count(self, stack: Stack, outcomes: Sequence[Outcome]) -> None:
        if stack.members:  # Averaging trains nothing.
            return
        self.runs_done += len(outcomes)
        if outcomes:
            timings = (v for name, v in outcomes[0].columns.items() if name.endswith("_seconds"))
            self.seconds_per_run = min(self.seconds_per_run, sum(map(float, timings)))


class Scheduler:
    def __init__(self, pool: Pool, store: Store, console: Console) -> None:
        self._pool, self._store, self._console = pool, store, console
        self._tables: dict[str, list[_Cell]] = defaultdict(list)
        self._due: deque[_Cell] = deque()
        """The cells that can begin their next stage."""
        self._waiting: list[tuple[float, _Cell, Stack]] = []
        self._running: dict[Future[Any], tuple[_Cell, Stack, float]] = {}
        self._unsaved: deque[tuple[_Cell, Stack, list[Outcome], float]] = deque()
        self._trained, self._time_left = 0, ""
        self._bars = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TextColumn("{task.fields[note]}"),
            console=console,
            disable=not console.is_terminal,
        )

    def complete(self, searches: Sequence[CellSearch], keys: Mapping[str, str]) -> None:
        """Workers are fed between any two steps of saving and tuning, so none waits for those."""
        started = time.monotonic()
        self._say(
            f"{counted(len(searches), 'cell')}, {self._pool.size} at a time on "
            f"{self._pool.hardware.name}"
        )
        for each in searches:
            self._tables[each.cell.table.name].append(_Cell(each, keys[each.cell.name]))
        self._cells = list(filter(None, chain.from_iterable(zip_longest(*self._tables.values()))))
        self._due.extend(self._cells)
        for name in (*self._tables, "all runs"):
            self._bars.add_task(name, note="")
        with self._bars:
            while self._due or self._waiting or self._running or self._unsaved:
                while self._can_submit():
                    self._submit_next()
                if self._unsaved:
                    self._save(*self._unsaved.popleft())
                elif self._due:
                    self._advance(self._due.popleft())
                self._redraw()
                if self._waiting or self._running:
                    self._collect(block=not (self._unsaved or self._due or self._can_submit()))
        elapsed = timedelta(seconds=round(time.monotonic() - started))
        stored = _count(self._cells)[0] - self._trained
        self._say(f"Trained {self._trained} runs in {elapsed}; {stored} were already stored.")

    def _can_submit(self) -> bool:
        return bool(self._waiting) and len(self._running) < self._pool.size

    def _submit_next(self) -> None:
        """The cell with the most left to do goes first, so that none is left to run alone."""
        ranks = [
            (seconds * PREPARED_BOOST, 1) if self._pool.has_prepared(stack) else (seconds, 0)
            for seconds, _, stack in self._waiting
        ]
        _, cell, stack = self._waiting.pop(ranks.index(max(ranks)))
        try:
            self._running[self._pool.submit(stack)] = cell, stack, time.perf_counter()
        except Crash as crash:
            self._unsaved.append((cell, stack, _failed(stack, crash), 0.0))

    def _collect(self, block: bool) -> None:
        for future in self._pool.ended(list(self._running), block):
            cell, stack, started = self._running.pop(future)
            try:
                outcomes = self._pool.outcomes(future)
            except Crash as crash:
                outcomes = _failed(stack, crash)
            self._unsaved.append((cell, stack, outcomes, time.perf_counter() - started))

    def _advance(self, cell: _Cell) -> None:
        """Begin the cell's next stage, and queue the runs of it that are not stored."""
        search = cell.search
        cell.known.update(self._store.outcomes(cell.key) | cell.known)
        if (stacks := next(cell.stages, None)) is None:
            cell.is_finished = True
            if search.trials and search.rows[0].trial is None:
                # No trial succeeded, so the next run tries the diverged ones again.
                self._store.forget_failures(cell.key)
            if not cell.log:
                self._store.log(search.cell, "")
            return
        # The final stacks can run side by side, so only one of them counts.
        runs_in_sequence = search.trials_left + min(search.seeds, search.seeds_per_stack)
        for stack in stacks:
            keys = run_keys(stack)
            cell.count(stack, [cell.known[key] for key in keys if key in cell.known])
            if new := [
                r for r, key in zip(stack.replicas, keys, strict=True) if key not in cell.known
            ]:
                # An unknown cost counts as the longest, so each cell's cost and errors show early.
                seconds = cell.seconds_per_run * runs_in_sequence
                members = run_keys(Stack(stack.cell, stack.members, keep_models=True))
                models = tuple(self._store.model(cell.key, key) or b"" for key in members)
                due = replace(stack, replicas=tuple(new), models=models)
                self._waiting.append((seconds, cell, due))
                cell.stacks_left += 1
        if not cell.stacks_left:
            self._due.append(cell)

    def _save(self, cell: _Cell, stack: Stack, outcomes: list[Outcome], seconds: float) -> None:
        """A diverged trial informs the search, so it is stored. A stack with a failed final run
        is not: it is trained again whole, so that the rounding of its other runs stays the same."""
        first, name = outcomes[0], stack.cell.name
        if first.log:
            cell.log += first.log + "\n"
            self._say(
                f"{name} failed: {first.failure} (see {self._store.log(stack.cell, cell.log)})"
            )
        elif stack.is_trial or not any(each.failure for each in outcomes):
            self._store.save(cell.key, stack, outcomes)
        for key, outcome in zip(run_keys(stack), outcomes, strict=True):
            cell.known.setdefault(key, replace(outcome, model=b""))
        cell.count(stack, outcomes)
        cell.stacks_left -= 1
        if not cell.stacks_left:
            self._due.append(cell)

        if stack.members:
            return
        self._trained += len(outcomes)
        left = timedelta(seconds=round(self._worker_seconds() / max(1, self._pool.size)))
        self._time_left = f"about {left} left"
        if not self._console.is_terminal:
            done, total = _count(self._cells)
            line = f"{name}: {len(outcomes)} runs in {seconds:.1f} s, {self._time_left}"
            self._say(f"[{done}/{total}] {line}")

    def _worker_seconds(self) -> float:
        """Cells differ a hundredfold in cost, so each is judged by its own runs once it has any,
        and until then by the other cells of its table."""
        usual, total = _mean_cost(self._cells, 0.0), 0.0
        for cells in self._tables.values():
            alike = _mean_cost(cells, usual)
            total += sum(_mean_cost([cell], alike) * cell.runs_left for cell in cells)
        return total

    def _redraw(self) -> None:
        if self._console.is_terminal:
            groups = (*self._tables.values(), self._cells)
            for bar, cells in zip(self._bars.task_ids, groups, strict=True):
                done, total = _count(cells)
                note = self._time_left if cells is self._cells else ""
                self._bars.update(bar, completed=done, total=total, note=note)

    def _say(self, line: str) -> None:
        self._console.out(line, highlight=False)


def _failed(stack: Stack, crash: Crash) -> list[Outcome]:
    log = f"{stack.cell.name} failed: {crash.summary}.\n{crash.log}"
    return [Outcome(failure=crash.summary, log=log)] * len(stack.replicas)


def _count(cells: Sequence[_Cell]) -> tuple[int, int]:
    """Return the number of runs that are done, and the most that there may be in all."""
    done = sum(cell.runs_done for cell in cells)
    return done, done + sum(cell.runs_left for cell in cells)


def _mean_cost(cells: Sequence[_Cell], default: float) -> float:
    costs = [cell.seconds_per_run for cell in cells if cell.seconds_per_run < math.inf]
    return fmean(costs) if costs else default
