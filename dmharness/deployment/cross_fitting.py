"""The model that a row saves: the average of its folds' models, finished on all training rows."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from dmharness.contracts.task import Predictions, Problem, Split, Task
from dmharness.deployment.packing import completed, members_of, probe_for
from dmharness.deployment.predictor import Predictor
from dmharness.deployment.stored import Stored
from dmharness.engine.fitting import described
from dmharness.engine.loop import Replica
from dmharness.engine.post_processing import Processed, post_process
from dmharness.registry import Registry
from dmharness.spec.cells import Cell


def cross_fit(
    cell: Cell,
    first: Replica,
    models: Sequence[Stored],
    task: Task,
    problems: Sequence[Problem],
    device: torch.device,
) -> tuple[Processed, Stored]:
    """Return the averaged model, with its predictions for the held-out and the test rows.

    Each training row is predicted by the one member that has not seen it. The post-processors, the
    threshold and the temperature are fitted once, on those predictions together.
    """
    registry = Registry()
    for plugin in cell.plugins:
        registry.add(plugin)
    description, sections = members_of(models)
    backbone = (cell.table.backbone, device) if cell.table.backbone else None
    predictor = Predictor(description, sections, registry, backbone)

    def known(rows: Predictions, split: Split) -> Predictions:
        return replace(described(rows, split, problems[0], None), stratum_probs=rows.stratum_probs)

    folds = [problem.validation for problem in problems]
    held_out = Predictions.joined([*map(known, predictor.members(folds), folds)])
    tests, probes = [each.test for each in problems], [probe_for(problems[0])] * len(problems)
    others = [known(predictor.average(splits), splits[0]) for splits in (tests, probes)]
    done = post_process(cell, first, task, held_out, others)
    temperature = task.temperature(done.predictions[0])
    return done, completed(description, sections, cell, first.hyperparameters, done, temperature)
