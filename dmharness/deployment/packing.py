"""The fitted parts of a row on their way into a saved model.

A model has one member or several. Each has its own encoding and its own network or estimator. The
post-processors, the threshold and the temperature follow the average of the members.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from dmharness.contracts.data import Data
from dmharness.contracts.estimator import PostProcessor
from dmharness.contracts.task import Columns, Problem, Split
from dmharness.data.own.schema import default_reading
from dmharness.deployment.stored import Stored
from dmharness.engine.estimators import Estimated
from dmharness.engine.fitting import Fit
from dmharness.engine.loop import Replica
from dmharness.engine.post_processing import Processed
from dmharness.preprocessing.preprocessors import (
    Preprocessor,
    TablePreprocessor,
    VectorPreprocessor,
)
from dmharness.spec.cells import Cell, Hyperparameters

OF_A_MEMBER = ("encoding", "backbone", "network", "estimator", "stratum_estimator")
"""The sections of tensors that each member has, with its number after the name."""


def probe(shape: tuple[int, ...], columns: int, has_classes: bool) -> Split:
    """Return two made-up rows. A model stores its logits for them, to show a change of code."""

    def made_up(*sides: int) -> Any:
        positions = np.arange(2 * math.prod(sides)).reshape(2, *sides)
        return np.asarray((positions**2 % 17 - 8) / 8, dtype=np.float32)

    inputs, zeros = made_up(*shape), np.zeros(2, np.int64)
    plain = Columns(made_up(columns).round(), (False,) * columns, inputs)
    return Split(inputs, zeros if has_classes else zeros.astype(np.float32), zeros, columns=plain)


def probe_for(problem: Problem) -> Split:
    columns = problem.encoder.columns if isinstance(problem.encoder, TablePreprocessor) else ()
    return probe(problem.train.inputs.shape[1:], len(columns), bool(problem.classes))


def pack(
    cell: Cell, replica: Replica, fit: Fit, data: Data, problem: Problem, temperature: float
) -> Stored:
    """Return a replica as a saved model. Its last predictions must be those for `probe_for`."""
    preprocessor, shape = problem.encoder, problem.train.inputs.shape[1:]
    if not isinstance(preprocessor, Preprocessor) or preprocessor.shape != shape:
        return Stored.refusal("its task gives `Problem` no encoder")
    reads_groups = any(part.plugin.reads_groups for part in cell.parts_of(PostProcessor))
    if reads_groups and problem.grouping is None:
        return Stored.refusal("it needs each row's group, and its task gives `Problem` no grouping")

    tuned, is_network = replica.hyperparameters, not isinstance(fit.state, Estimated)
    model = cell.table.model.with_tuned(tuned, "model").model_dump(mode="json")
    named = len(data.classes) == problem.classes
    member = {
        "seed": replica.seed,
        "label_scale": [float(value) for value in problem.label_scale],
        "columns": preprocessor.columns if isinstance(preprocessor, TablePreprocessor) else None,
    }
    backbone = None
    if isinstance(preprocessor, VectorPreprocessor) and (used := cell.table.backbone):
        # The key `columns` stays None, because estimators read such a table encoded.
        member |= {"other_columns": preprocessor.columns, "vectors": preprocessor.vectors}
        media = {column: data.media[column] for column in preprocessor.vectors}
        backbone = used.record.model_dump() | {"is_local": used.is_local, "media": media}
    description: dict[str, Any] = {
        # A task that makes classes of its own has no names for them.
        "classes": data.classes if named else [*map(str, range(problem.classes))],
        "members": [member],
        "options": model if is_network else None,
        "sampled": fit.sampled,
        "grouping": problem.grouping if reads_groups else None,
        "reading": dict(data.reading) or default_reading(data),
        "input_shape": shape,
        "backbone": backbone,
    }
    sections = {"encoding0": preprocessor.arrays, "backbone0": fit.backbone}
    sections |= {"network0": fit.state} if is_network else {}
    estimators = {"estimator": None if is_network else fit.state}
    for role, each in (estimators | {"stratum_estimator": fit.stratum_model}).items():
        if each is not None and not _is_numeric(each.state):
            return _refusal(each.estimator.name)
        sections[f"{role}0"] = (each and each.state) or {}
        description[role] = each and {
            "name": each.estimator.name,
            "options": each.estimator.options.model_dump(mode="json"),
            "classes": each.classes,
            "reads_columns": each.reads_columns,
        }
    assert fit.processed is not None, "`fit` post-processes every replica"
    return completed(description, sections, cell, tuned, fit.processed, temperature)


def members_of(models: Sequence[Stored]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the description and the tensors of these single models' average, unprocessed."""
    members = [member for model in models for member in model.description["members"]]
    sections = {
        f"{name}{number}": own[f"{name}0"]
        for number, own in enumerate(model.sections() for model in models)
        for name in OF_A_MEMBER
    }
    return models[0].description | {"members": members, "post_processors": []}, sections


def completed(
    description: Mapping[str, Any],
    sections: Mapping[str, Any],
    cell: Cell,
    tuned: Hyperparameters,
    processed: Processed,
    temperature: float,
) -> Stored:
    """Add to the members what was fitted on their held-out predictions."""
    if not 0 < temperature < math.inf:
        raise ValueError(f"a task's temperature must be positive, not {temperature}")
    probed, parts = processed.predictions[-1], cell.parts_of(PostProcessor)
    sections = {**sections, "probe": {"logits": probed.logits}}
    for number, (part, state) in enumerate(zip(parts, processed.states, strict=True)):
        if not _is_numeric(state):
            return _refusal(part.plugin.name)
        sections[f"post_processor{number}"] = state or {}
    fitted = {
        "post_processors": [
            {"name": part.plugin.name, "options": part.with_tuned(tuned).model_dump(mode="json")}
            for part in parts
        ],
        "offsets": [float(each) for each in probed.decision.offsets],
        "temperature": float(temperature),
    }
    return Stored.of({**description, **fitted}, sections)


def _refusal(name: str) -> Stored:
    return Stored.refusal(f"`fit` of {name} returns no dict of numeric arrays and numbers")


def _is_numeric(state: object) -> bool:
    return state is None or (
        isinstance(state, dict)
        and all(
            isinstance(name, str)
            and isinstance(value, np.ndarray | np.generic | int | float)
            and np.asarray(value).dtype.kind in "biuf"
            for name, value in state.items()
        )
    )
