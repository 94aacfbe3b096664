"""Fit the replicas of any row: its network or its estimator, and then its post-processors."""

import weakref
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from dmharness.contracts.estimator import Estimator
from dmharness.contracts.task import Predictions, Problem, Split, Task
from dmharness.engine.estimators import Estimated
from dmharness.engine.loop import Replica, Trainer
from dmharness.engine.post_processing import Processed, post_process
from dmharness.spec.cells import Cell
from dmharness.training.randomness import seeded_globals

CPU = torch.device("cpu")


@dataclass(frozen=True)
class Fit:
    """One fitted replica."""

    predictions: list[Predictions]
    """For the validation split, the test split, any withheld rows, and any further split."""
    state: Any
    """The network's weights by name, or the `Estimated`."""
    sampled: bool = False
    columns: dict[str, float] = field(default_factory=dict)
    """What training adds to the replica's row of results.csv."""
    backbone: Mapping[str, Any] = field(default_factory=dict)
    """The weights of the backbone that were fine-tuned."""
    stratum_model: Estimated | None = None
    processed: Processed | None = None


def fit(
    cell: Cell,
    replicas: Sequence[Replica],
    prepared: Mapping[int, tuple[Task, Problem]],
    device: torch.device,
    further: Sequence[Split] = (),
) -> list[Fit | None]:
    """Fit each replica on its seed's problem. One whose training diverged gives None."""
    problems = {seed: problem for seed, (_, problem) in prepared.items()}
    fits: dict[int, Fit | None] = {}
    if cell.parts_of(Estimator):
        for index, replica in enumerate(replicas):
            fits[index] = _fit_estimator(cell, replica, problems[replica.seed], further)
    else:
        for indices in _stackable(replicas, problems):
            stack = [replicas[index] for index in indices]
            fits.update(zip(indices, _train(cell, stack, problems, device, further), strict=True))
    return [
        each and _finish(cell, replica, each, *prepared[replica.seed], further)
        for replica, (_, each) in zip(replicas, sorted(fits.items()), strict=True)
    ]


def _predicted(problem: Problem, further: Sequence[Split]) -> list[Split]:
    withheld = [] if problem.withheld_rows is None else [problem.withheld_rows]
    return [problem.validation, problem.test, *withheld, *further]


def _stackable(replicas: Sequence[Replica], problems: Mapping[int, Problem]) -> list[list[int]]:
    """Group the replicas of one shape. A tuned int may set it, and so may an uneven fold."""
    stacks = defaultdict(list)
    for index, replica in enumerate(replicas):
        integers = (each for each in replica.hyperparameters.items() if isinstance(each[1], int))
        splits = problems[replica.seed].train, problems[replica.seed].validation
        sizes = (tuple(np.bincount(s.groups if s.strata is None else s.strata)) for s in splits)
        stacks[frozenset(integers), *sizes].append(index)
    return list(stacks.values())


def _train(
    cell: Cell,
    replicas: Sequence[Replica],
    problems: Mapping[int, Problem],
    device: torch.device,
    further: Sequence[Split],
) -> list[Fit | None]:
    seeds = [replica.seed for replica in replicas]
    train, validation = (
        {seed: getattr(problems[seed], name) for seed in seeds} for name in ("train", "validation")
    )
    with seeded_globals(seeds, device):
        trainer = Trainer(cell, replicas, train, validation, problems[seeds[0]].classes, device)
        stopping = trainer.fit()
        network, slacks = trainer.network, trainer.slack_columns()
        del trainer  # Its batches would add to the peak of memory.
        splits = zip(*(_predicted(problems[seed], further) for seed in seeds), strict=True)
        by_split = [network.predict(dict(zip(seeds, each, strict=True)), seeds) for each in splits]
    weights = {
        name: (values.float() if values.dtype == torch.bfloat16 else values).cpu().numpy()
        for name, values in network.state_dict().items()
    }
    fits: list[Fit | None] = []
    for index, predictions in enumerate(zip(*by_split, strict=True)):
        finite = all(np.isfinite(each.logits).all() for each in predictions[:2])
        columns = {"steps": int(stopping.steps[index]), **slacks[index]}
        state = {name: values[index] for name, values in weights.items()}
        backbone = network.backbones.get(seeds[index])
        tuned = backbone.state if backbone else {}
        fitted = Fit([*predictions], state, network.sampled, columns, tuned)
        fits.append(fitted if finite and not stopping.diverged[index] else None)
    return fits


def _fit_estimator(cell: Cell, replica: Replica, problem: Problem, further: Sequence[Split]) -> Fit:
    (part,) = cell.parts_of(Estimator)
    with seeded_globals([replica.seed], CPU):
        estimator = part.plugin(part.with_tuned(replica.hyperparameters))
        fitted = Estimated.of(estimator, problem.train, problem.validation, problem.classes)
        return Fit([*map(fitted.predict, _predicted(problem, further))], fitted)


_stratum_models: dict[tuple[int, type], Estimated] = {}
"""These have no tuned option, so all the runs on one problem share them, by its identity."""


def _stratum_model(plugin: type[Estimator], problem: Problem) -> Estimated:
    if (key := (id(problem), plugin)) not in _stratum_models:
        train, validation = (
            replace(split, labels=split.groups if split.strata is None else split.strata)
            for split in (problem.train, problem.validation)
        )
        with seeded_globals([0], CPU):
            strata = int(train.labels.max()) + 1
            _stratum_models[key] = Estimated.of(plugin(plugin.Options()), train, validation, strata)
        weakref.finalize(problem, _stratum_models.pop, key)
    return _stratum_models[key]


def described(
    rows: Predictions, split: Split, problem: Problem, stratum_model: Estimated | None
) -> Predictions:
    """Add to a model's outputs what else is known of the rows."""
    return replace(
        rows,
        label_scale=problem.label_scale,
        weights=split.weights,
        units=split.units,
        decision=problem.decision,
        stratum_probs=stratum_model.predict(split).probs if stratum_model else None,
    )


def _finish(
    cell: Cell, replica: Replica, base: Fit, task: Task, problem: Problem, further: Sequence[Split]
) -> Fit:
    helper = _stratum_model(cell.stratum_estimator, problem) if cell.stratum_estimator else None
    splits = zip(base.predictions, _predicted(problem, further), strict=True)
    validation, *others = (described(rows, split, problem, helper) for rows, split in splits)
    done = post_process(cell, replica, task, replace(validation, folds=cell.table.folds), others)
    return replace(base, predictions=done.predictions, stratum_model=helper, processed=done)
