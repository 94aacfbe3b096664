"""Progress with an estimate of the time left: bars on a terminal, plain lines elsewhere."""

import time
from collections import Counter, defaultdict
from collections.abc import Mapping
from datetime import timedelta
from statistics import fmean

from rich import progress
from rich.console import Console

from dmharness.execution.work import Stack


def _table_of(cell: str) -> str:
    return cell.rpartition("/")[0]


class Progress:
    def __init__(self, runs: Mapping[str, int], workers: int, console: Console) -> None:
        """`runs` is the most runs that each cell may need, by the cell's name."""
        self._left, self._done = Counter(runs), Counter[str]()
        self._costs: dict[str, list[float]] = defaultdict(list)
        self._workers, self._console = workers, console
        self._trained, self._started = 0, time.monotonic()
        self.bars = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TextColumn("{task.fields[note]}"),
            console=console,
            disable=not console.is_terminal,
        )
        names = [*dict.fromkeys(map(_table_of, runs)), ""]
        self._bar_of = {name: self.bars.add_task(name or "all runs", note="") for name in names}
        self._redraw()

    def advance(self, stack: Stack, seconds: float | None) -> None:
        """`seconds` is None for a stack that was found stored."""
        cell, runs = stack.cell.name, len(stack.replicas)
        self._left[cell] -= runs
        self._done[cell] += runs
        if seconds is not None:
            self._trained += runs
            self._costs[cell].append(seconds / runs)
            if not self._console.is_terminal:
                count = f"{self._done.total()}/{self._done.total() + self._left.total()}"
                line = f"[{count}] {cell}: {runs} runs in {seconds:.1f} s, {self._estimate()}"
                self._console.out(line, highlight=False)
        self._redraw()

    def finish(self, cell: str) -> None:
        self._left[cell] = 0
        self._redraw()

    def summary(self) -> str:
        elapsed = timedelta(seconds=round(time.monotonic() - self._started))
        stored = self._done.total() - self._trained
        return f"Trained {self._trained} runs in {elapsed}; {stored} were already stored."

    def _estimate(self) -> str:
        """Cells differ a hundredfold in cost, so each is judged by its own runs once it has any."""
        known = {cell: min(costs) for cell, costs in self._costs.items()}
        if not known:
            return ""

        def cost(cell: str) -> float:
            alike = [known[other] for other in known if _table_of(other) == _table_of(cell)]
            return known.get(cell) or fmean(alike or known.values())

        seconds = sum(cost(cell) * runs for cell, runs in self._left.items()) / self._workers
        return f"about {timedelta(seconds=round(seconds))} left"

    def _redraw(self) -> None:
        for name, bar in self._bar_of.items():
            cells = [cell for cell in self._left if name in ("", _table_of(cell))]
            done = sum(self._done[cell] for cell in cells)
            total = done + sum(self._left[cell] for cell in cells)
            self.bars.update(
                bar, completed=done, total=total, note="" if name else self._estimate()
            )
