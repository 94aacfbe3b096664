"""Keeps every worker busy with the stacks of all cells, and saves each as it finishes."""

import time
from collections import defaultdict, deque
from collections.abc import Sequence
from itertools import chain, zip_longest

from dmharness.execution.campaign import Campaign
from dmharness.execution.progress import Progress
from dmharness.execution.store import Store
from dmharness.execution.work import Outcome, Stack
from dmharness.execution.workers import Workers


class _Stage:
    """The stacks that one cell is waiting for."""

    def __init__(self, campaign: Campaign) -> None:
        self.stages = campaign.stages()
        self.stacks = next(self.stages)
        self.outcomes: dict[int, list[Outcome]] = {}

    def record(self, stack: Stack, outcomes: list[Outcome]) -> list[Stack] | None:
        """The stacks that this one sets free, or None once the cell is done."""
        self.outcomes[id(stack)] = outcomes
        if len(self.outcomes) < len(self.stacks):
            return []
        try:
            self.stacks = self.stages.send([self.outcomes.pop(id(s)) for s in self.stacks])
        except StopIteration:
            return None
        return self.stacks


def complete(
    campaigns: Sequence[Campaign], workers: Workers, store: Store, progress: Progress
) -> None:
    """First in, first out, with tables taking turns: each one's cost and faults show early."""
    stages = {campaign.cell.name: _Stage(campaign) for campaign in campaigns}
    by_table: dict[str, list[Stack]] = defaultdict(list)
    for campaign in campaigns:
        by_table[campaign.cell.table.name] += stages[campaign.cell.name].stacks
    unchecked = deque(filter(None, chain.from_iterable(zip_longest(*by_table.values()))))
    untrained: deque[Stack] = deque()
    started: dict[int, float] = {}

    def record(stack: Stack, outcomes: list[Outcome], seconds: float | None) -> None:
        progress.advance(stack, seconds)
        freed = stages[stack.cell.name].record(stack, outcomes)
        if freed is None:
            progress.finish(stack.cell.name)
        unchecked.extend(freed or [])

    while unchecked or untrained or started:
        if unchecked:
            stack = unchecked.popleft()
            if (stored := store.load(stack)) is None:
                untrained.append(stack)
            else:
                record(stack, stored, None)
        elif untrained and workers.idle:
            stack = untrained.popleft()
            started[id(stack)] = time.perf_counter()
            workers.start(stack)
        else:
            stack, outcomes = workers.next_finished()
            store.save(stack, outcomes)
            record(stack, outcomes, time.perf_counter() - started.pop(id(stack)))
