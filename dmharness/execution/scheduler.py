"""Keeps every worker busy with the stacks of all cells, and saves each as it finishes."""

import math
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, zip_longest

from dmharness.execution.campaign import Campaign
from dmharness.execution.executors import Done, Executor, preparation
from dmharness.execution.progress import Progress
from dmharness.execution.store import Store
from dmharness.execution.work import Outcome, Stack

PREPARED_BOOST = 4
"""A stack whose data the free worker has prepared goes before one that is this much longer."""


@dataclass
class _Cell:
    """A campaign, and the stacks that it is waiting for."""

    campaign: Campaign
    key: str
    stacks: list[Stack] = field(default_factory=list)
    outcomes: list[list[Outcome | None]] = field(default_factory=list)
    rounds: list[Stack] = field(default_factory=list)
    seconds_per_run: float = math.inf
    log: str = ""

    def __post_init__(self) -> None:
        self.stages = self.campaign.stages()

    @property
    def seconds_left(self) -> float:
        """Unknown counts as longest, so that each cell's cost and faults show early."""
        return self.seconds_per_run * self.campaign.runs_in_sequence


class Scheduler:
    def __init__(
        self, executor: Executor, store: Store, progress: Progress, say: Callable[[str], None]
    ) -> None:
        self._executor, self._store, self._progress, self._say = executor, store, progress, say
        self._untrained: list[tuple[float, Stack]] = []
        self._owners: dict[int, tuple[_Cell, int]] = {}
        """For each stack that waits or runs, by its id: its cell, and its place in the stage."""

    def complete(self, campaigns: Sequence[Campaign], keys: Mapping[str, str]) -> None:
        """Workers are fed between any two steps of saving and tuning, so none waits for those."""
        by_table: dict[str, list[_Cell]] = defaultdict(list)
        for campaign in campaigns:
            by_table[campaign.cell.table.name].append(_Cell(campaign, keys[campaign.cell.name]))
        due = deque(filter(None, chain.from_iterable(zip_longest(*by_table.values()))))
        unsaved: deque[Done] = deque()
        while due or self._owners:
            while self._untrained and self._executor.has_room:
                self._executor.start(self._take_next())
            if unsaved:
                due.extend(self._record(unsaved.popleft()))
            elif due:
                due.extend(self._advance(due.popleft()))
            if self._owners:
                could_start = self._untrained and self._executor.has_room
                unsaved.extend(self._executor.finished(not (unsaved or due or could_start)))

    def _take_next(self) -> Stack:
        """The cell with the most left to do goes first, so that none is left to run alone."""
        prepared = self._executor.prepared
        ranks = [
            (seconds * PREPARED_BOOST, 1) if preparation(stack) in prepared else (seconds, 0)
            for seconds, stack in self._untrained
        ]
        return self._untrained.pop(ranks.index(max(ranks)))[1]

    def _advance(self, cell: _Cell) -> list[_Cell]:
        """Begin the cell's next stage. Returns the cell if all of that stage was stored."""
        campaign = cell.campaign
        try:
            if cell.stacks:
                cell.stacks = cell.stages.send([list(filter(None, o)) for o in cell.outcomes])
            else:
                cell.stacks = next(cell.stages)
        except StopIteration:
            self._finish(cell)
            return []
        cell.rounds += cell.stacks if campaign.is_tuning else []
        cell.outcomes = [self._store.load(cell.key, stack) for stack in cell.stacks]
        for place, (stack, stored) in enumerate(zip(cell.stacks, cell.outcomes, strict=True)):
            found = list(filter(None, stored))
            self._progress.advance(campaign.cell.name, len(found), None)
            self._note_cost(cell, found)
            if new := [r for r, old in zip(stack.replicas, stored, strict=True) if old is None]:
                rest = replace(stack, replicas=tuple(new))
                self._owners[id(rest)] = cell, place
                self._untrained.append((cell.seconds_left, rest))
        return _if_due(cell)

    def _record(self, done: Done) -> list[_Cell]:
        """A trial that diverged tells the search something. A failed final run is no result, and
        its stack is trained again whole, so that the rounding of its other runs stays the same."""
        cell, place = self._owners.pop(id(done.stack))
        first, name = done.outcomes[0], cell.campaign.cell.name
        if first.log:
            cell.log += first.log + "\n"
            path = self._store.log(cell.campaign.cell, cell.log)
            self._say(f"{name} failed: {first.failure} (see {path})")
        elif cell.campaign.is_tuning or not any(each.failure for each in done.outcomes):
            self._store.save(cell.key, done.stack, done.outcomes)
        fresh = iter(replace(outcome, model=b"") for outcome in done.outcomes)
        cell.outcomes[place] = [stored or next(fresh) for stored in cell.outcomes[place]]
        self._note_cost(cell, done.outcomes)
        self._progress.advance(name, len(done.outcomes), done.seconds, self._executor.size)
        return _if_due(cell)

    def _finish(self, cell: _Cell) -> None:
        if cell.campaign.rows[0].trial is None:
            # The search came to nothing, so its diverged trials are failures to try again.
            for stack in cell.rounds:
                self._store.forget(cell.key, stack)
        if not cell.log:
            self._store.log(cell.campaign.cell, "")
        self._progress.finish(cell.campaign.cell.name)

    @staticmethod
    def _note_cost(cell: _Cell, outcomes: Sequence[Outcome]) -> None:
        if outcomes:
            timings = (v for name, v in outcomes[0].columns.items() if name.endswith("_seconds"))
            cell.seconds_per_run = sum(map(float, timings))


def _if_due(cell: _Cell) -> list[_Cell]:
    return [cell] if all(map(all, cell.outcomes)) else []
