"""Progress with an estimate of the time left: bars on a terminal, plain lines elsewhere."""

import time
from collections import Counter, defaultdict
from collections.abc import Mapping
from datetime import timedelta
from statistics import fmean

from rich import progress
from rich.console import Console


def _table_of(cell: str) -> str:
    return cell.rpartition("/")[0]


class Progress:
    def __init__(self, runs: Mapping[str, int], console: Console) -> None:
        """`runs` is the most runs that each cell may need, by the cell's name."""
        self._left: dict[str, Counter[str]] = defaultdict(Counter)
        for cell, most in runs.items():
            self._left[_table_of(cell)][cell] = most
        self._done = Counter[str]()
        self._costs: dict[str, dict[str, float]] = defaultdict(dict)
        self._console, self._estimate = console, ""
        self._trained, self._started = 0, time.monotonic()
        self.bars = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TextColumn("{task.fields[note]}"),
            console=console,
            disable=not console.is_terminal,
        )
        totals = {table: left.total() for table, left in self._left.items()}
        self._bar_of = {
            name: self.bars.add_task(name or "all runs", total=total, note="")
            for name, total in (totals | {"": sum(runs.values())}).items()
        }

    def advance(self, cell: str, runs: int, seconds: float | None, workers: int = 1) -> None:
        """`seconds` is None for runs that were found stored."""
        table = _table_of(cell)
        self._left[table][cell] -= runs
        self._done[table] += runs
        if seconds is not None:
            self._trained += runs
            costs = self._costs[table]
            costs[cell] = min(seconds / runs, costs.get(cell, seconds))
            left = timedelta(seconds=round(self._worker_seconds() / max(1, workers)))
            self._estimate = f"about {left} left"
            if not self._console.is_terminal:
                count = "{}/{}".format(*self._count(""))
                line = f"[{count}] {cell}: {runs} runs in {seconds:.1f} s, {self._estimate}"
                self._console.out(line, highlight=False)
        self._redraw(table)

    def finish(self, cell: str) -> None:
        self._left[_table_of(cell)][cell] = 0
        self._redraw(_table_of(cell))

    def summary(self) -> str:
        elapsed = timedelta(seconds=round(time.monotonic() - self._started))
        stored = self._done.total() - self._trained
        return f"Trained {self._trained} runs in {elapsed}; {stored} were already stored."

    def _worker_seconds(self) -> float:
        """Cells differ a hundredfold in cost, so each is judged by its own runs once it has any."""
        usual = fmean([cost for costs in self._costs.values() for cost in costs.values()])
        total = 0.0
        for table, left in self._left.items():
            costs = self._costs[table]
            alike = fmean(costs.values()) if costs else usual
            total += sum(costs.get(cell, alike) * runs for cell, runs in left.items())
        return total

    def _count(self, table: str) -> tuple[int, int]:
        """Runs done, and in all. The table with no name stands for every one."""
        tables = [table] if table else list(self._left)
        done = sum(self._done[each] for each in tables)
        return done, done + sum(self._left[each].total() for each in tables)

    def _redraw(self, table: str) -> None:
        for name, note in ((table, ""), ("", self._estimate)):
            done, total = self._count(name)
            self.bars.update(self._bar_of[name], completed=done, total=total, note=note)
