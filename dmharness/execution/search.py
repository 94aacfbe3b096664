"""The runs of one cell: rounds of trials, the final seeds, and the average of their folds."""

import json
import math
from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import batched

from dmharness.contracts.task import Problem, Room
from dmharness.data.splitting import fold_count
from dmharness.engine.loop import Replica
from dmharness.execution.pool import Gpu
from dmharness.execution.store import run_keys
from dmharness.execution.tuning import DESIGN_SIZE, Trial, Tuner
from dmharness.execution.work import Outcome, Stack
from dmharness.records import Role
from dmharness.spec.cells import Cell, Hyperparameters, Table
from dmharness.training.randomness import seed_sequence

TRIALS_PER_STACK = 8
"""It is the same on every device, because the size of a round changes the proposals. The first
stack is halved, so that TPE runs even on a budget of one stack."""
SEEDS_PER_STACK = 5
MOST_SEEDS_ON_A_GPU = 32
GPU_BYTES_PER_REPLICA = 256 << 20
"""A generous allowance for a replica's weights, activations and pairwise costs."""
TUNING_SEED = 1_000_003
"""The trials' seeds count up from here, and so no final run shares a trial's luck."""
MOST_ATTEMPTS = 3


def seeds_per_stack(problem: Problem, gpu: Gpu | None) -> int:
    """A CPU gains nothing past a few replicas. A GPU takes as many as fit in half its memory."""
    if gpu is None:
        return SEEDS_PER_STACK
    # Each seed has its own copy of the data, and two while they are being joined.
    data = 2 * (problem.train.inputs.nbytes + problem.validation.inputs.nbytes)
    return max(1, min(MOST_SEEDS_ON_A_GPU, gpu.memory // 2 // (GPU_BYTES_PER_REPLICA + data)))


def first_seed(base: int, table: Table) -> int:
    """Return the seed of a cell's first final run. It starts a set of folds, far from others."""
    drawn = int(seed_sequence(base, "base seed").generate_state(1)[0]) >> 2 if base else 0
    return drawn - drawn % fold_count(table.train.values.validation_fraction)


@dataclass
class Row:
    """A row of a table, with its outcome for each seed."""

    label: str
    role: Role
    trial: int | None = None
    hyperparameters: Hyperparameters = field(default_factory=dict)
    outcomes: list[Outcome] = field(default_factory=list)
    chances: list[float] = field(default_factory=list)
    """How often a repeat of the search would select each trial."""
    average: Stack | None = None
    """What makes the saved model, if the row has one."""
    saved: Outcome = field(default_factory=Outcome)


@dataclass(eq=False)
class CellSearch:
    cell: Cell
    seeds: int
    trial_budget: int
    has_oracle: bool
    oracle_data: Sequence[str]
    seeds_per_stack: int
    first_seed: int = 0
    trials: list[tuple[Hyperparameters, Outcome]] = field(default_factory=list)
    rows: list[Row] = field(default_factory=list)
    repeated_runs: int = 0

    @property
    def trials_left(self) -> int:
        return self.trial_budget - len(self.trials) if self.cell.search_space else 0

    @property
    def most_runs(self) -> int:
        """An upper bound, until final runs are repeated. The oracle may need none of its own."""
        trials = self.trials_left + len(self.trials)
        rows = 1 + (self.has_oracle and trials > 0) + len(self.oracle_data)
        return trials + self.seeds * rows + self.repeated_runs

    def stages(self, known: Mapping[str, Outcome]) -> Iterator[list[Stack]]:
        """Yield lists of stacks that can run side by side, and fill `trials` and `rows`.

        The caller puts their outcomes into `known`, by `run_keys`, before it asks for more.
        """
        cell, folds = self.cell, self.cell.table.folds
        while self.trials_left:
            size = DESIGN_SIZE if len(self.trials) < TRIALS_PER_STACK else TRIALS_PER_STACK
            proposals = self._tuner().propose(min(self.trials_left, size))
            replicas = (
                Replica(self.first_seed + TUNING_SEED + n, values, self.first_seed + n % folds)
                for n, values in enumerate(proposals, len(self.trials))
            )
            rounds = batched(replicas, cell.table.stack_width(size))
            yield (tried := [Stack(cell, each, is_trial=True) for each in rounds])
            outcomes = _outcomes(tried, known)
            self.trials.extend(zip(proposals, outcomes, strict=True))
            if errors := [outcome for outcome in outcomes if outcome.log]:
                self.rows.append(Row(cell.label, cell.role, outcomes=errors[:1] * self.seeds))
                return

        members = min(self.seeds, folds)
        tuner = self._tuner(members=members)
        self.rows.append(selected := self._best(cell.role, tuner))
        if self.trials and selected.trial is None:
            cause = self.trials[0][1].failure or "the selection score is undefined"
            selected.outcomes = [Outcome(failure=f"every trial failed; {cause}")] * self.seeds
            return
        done: list[Stack] = []
        if cell.knob and any(trial.room for trial in tuner.trials):
            done = yield from self._land(selected, tuner, members, known)
        start = sum(len(stack.replicas) for stack in done)
        stacks = [done + self._final_stacks(selected, range(start, self.seeds), selected=True)]
        if self.has_oracle and self.trials:
            self.rows.append(oracle := self._best("oracle", self._tuner("oracle_score")))
            same = oracle.hyperparameters == selected.hyperparameters
            stacks.append([] if same else self._final_stacks(oracle, range(self.seeds)))
        for name in self.oracle_data:
            self.rows.append(Row(name, "oracle"))
            stacks.append(self._final_stacks(self.rows[-1], range(self.seeds), oracle_data=name))
        yield [stack for own in stacks for stack in own][len(done) :]
        for row, own in zip(self.rows, stacks, strict=True):
            row.outcomes = _outcomes(own or stacks[0], known)
        if not done and not any(outcome.failure for outcome in selected.outcomes):
            yield from self._average(selected, members, known)

    def _land(
        self, row: Row, tuner: Tuner, members: int, known: Mapping[str, Outcome]
    ) -> Generator[list[Stack], None, list[Stack]]:
        """Train the folds, and again with a corrected knob while they miss or pass the aim.

        It returns the stacks of the attempt that is kept: the nearest that meets the requirement.
        """
        attempts: list[tuple[Row, list[Stack], Room]] = []
        values: Hyperparameters | None = row.hyperparameters
        while values is not None and len(attempts) < MOST_ATTEMPTS:
            self.repeated_runs = members * len(attempts)
            attempt = replace(row, hyperparameters=values)
            yield (stacks := self._final_stacks(attempt, range(members), selected=True))
            if not any(outcome.failure for outcome in _outcomes(stacks, known)):
                yield from self._average(attempt, members, known)
            room = _room(attempt.saved)
            attempts.append((attempt, stacks, room or Room(math.nan, math.nan)))
            values = room and tuner.correct([(a.hyperparameters, r) for a, _, r in attempts])
        kept, stacks, _ = min(attempts, key=lambda each: _distance(each[2].value))
        row.hyperparameters, row.average, row.saved = kept.hyperparameters, kept.average, kept.saved
        return stacks

    def _average(
        self, row: Row, members: int, known: Mapping[str, Outcome]
    ) -> Iterator[list[Stack]]:
        replicas = self._replicas(row, range(members))
        row.average = Stack(self.cell, replicas[:1], keep_models=True, members=replicas)
        yield [row.average]
        (row.saved,) = _outcomes([row.average], known)

    def _tuner(self, column: str = "selection_score", members: int | None = None) -> Tuner:
        """Only the selection knows `members`, so that more seeds never change a trial."""
        cell, folds = self.cell, self.cell.table.folds
        trials = [
            Trial(values, n % folds, float(outcome.columns.get(column, math.nan)), _room(outcome))
            for n, (values, outcome) in enumerate(self.trials)
        ]
        headroom, widening = (
            cell.table.default_task().headroom(),
            (folds / (members or folds)) ** 0.5,
        )
        return Tuner(
            cell.search_space, trials, self.first_seed, cell.knob, headroom, folds, widening
        )

    def _best(self, role: Role, tuner: Tuner) -> Row:
        trial, values = (tuner.select() if self.trials else None) or (None, {})
        return Row(self.cell.label, role, trial, values, chances=tuner.chances() if values else [])

    def _replicas(self, row: Row, seeds: range) -> tuple[Replica, ...]:
        return tuple(Replica(self.first_seed + seed, row.hyperparameters) for seed in seeds)

    def _final_stacks(
        self, row: Row, seeds: range, selected: bool = False, oracle_data: str = ""
    ) -> list[Stack]:
        replicas = self._replicas(row, seeds)
        width = self.cell.table.stack_width(self.seeds_per_stack)
        with_references = selected and self.cell.role == "baseline"
        return [
            Stack(
                self.cell, replicas[first : first + width], with_references, oracle_data, selected
            )
            for first in range(0, len(seeds), width)
        ]


def _outcomes(stacks: Sequence[Stack], known: Mapping[str, Outcome]) -> list[Outcome]:
    return [known[key] for stack in stacks for key in run_keys(stack)]


def _room(outcome: Outcome) -> Room | None:
    columns = outcome.columns
    if "room" not in columns:
        return None
    parts = json.loads(str(columns.get("room_parts", "[]")))
    return Room(float(columns["room"]), float(columns["room_error"]), parts)


def _distance(room: float) -> tuple[bool, bool, float]:
    return math.isnan(room), room < 0, abs(room)
