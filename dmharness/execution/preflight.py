"""The checks before training: which cells a run trains, and whether their data allows it."""

import re
import shlex
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

import numpy as np

from dmharness.contracts.data import Data
from dmharness.contracts.task import Problem
from dmharness.data import splitting
from dmharness.data.files import LoadedDataset, MissingData, load_datasets
from dmharness.data.names import quoted
from dmharness.data.own.dataset import OwnDataset
from dmharness.discovery import describe_failure
from dmharness.errors import DataError, PluginError, UserError, suggest
from dmharness.spec.cells import Cell, Table

MIN_ROWS_PER_GROUP = 5


def _names(cell: Cell) -> tuple[str, ...]:
    table = cell.table
    names = [table.name, *([table.part.of] if table.part else [])]
    cells = (f"{name}/{cell.label}" for name in names)
    return *cells, *names, table.task.name, table.dataset.name, cell.label


def chosen_cells(cells: Sequence[Cell], only: Sequence[str]) -> list[Cell]:
    """Return the cells that a pattern matches, with the baseline of each of their tables."""
    matched = set() if only else {cell.name for cell in cells}
    for pattern in only:
        hits = {c.name for c in cells if any(fnmatchcase(name, pattern) for name in _names(c))}
        if not hits:
            short_names = {name for cell in cells for name in _names(cell) if "/" not in name}
            raise UserError(f"--only '{pattern}' matches no cell. {suggest(pattern, short_names)}")
        matched |= hits
    tables = {cell.table.name for cell in cells if cell.name in matched}
    return [
        cell
        for cell in cells
        if cell.name in matched or (cell.role == "baseline" and cell.table.name in tables)
    ]


def data_for(
    cells: Sequence[Cell], data_dir: Path | None, say: Callable[[str], None]
) -> dict[str, LoadedDataset]:
    try:
        return load_datasets(dict.fromkeys(cell.table.dataset for cell in cells), data_dir, say)
    except MissingData as error:
        rest = (c.table.name for c in cells if c.table.dataset.name not in error.datasets)
        flags = " ".join(f"--only {shlex.quote(name)}" for name in dict.fromkeys(rest))
        advice = f"To run the rest, add: {flags}" if flags else "No cell can run without it."
        raise DataError(f"{error}\n{advice}") from None


def checked_problem(
    table: Table, data: Data, say: Callable[[str], None], seeds: range = range(1)
) -> Problem:
    """Return the first seed's problem. Raises DataError if any of these seeds' folds is unfit."""
    problem = _checked_fold(table, data, seeds[0])
    # Only folds of whole entities, or forward in time, differ in their sizes.
    if any(domain.train.is_constrained for domain in data.domains):
        for number, seed in enumerate(seeds[1:], 2):
            _checked_fold(table, data, seed, f"in fold {number} of {len(seeds)}, ")
    if issubclass(table.dataset, OwnDataset):
        say(_group_sizes(table, problem))
    return problem


def _checked_fold(table: Table, data: Data, seed: int, which: str = "") -> Problem:
    fraction = table.train.values.validation_fraction
    try:
        problem = splitting.prepare(table.default_task(), data, seed, fraction)
        _check_splits(problem, data)
    except DataError as error:
        cause = _explained(error, table, data)
        raise DataError(f"{table.location}: {table.name}: {which}{cause}") from None
    except Exception as error:
        cause = describe_failure(error)
        raise PluginError(
            f"{table.location}: {table.name} could not be prepared: {cause}"
        ) from error
    return problem


def _check_splits(problem: Problem, data: Data) -> None:
    for name in ("train", "validation", "test"):
        split, groups = getattr(problem, name), problem.groups_in(name)
        if not split.finite:
            raise DataError(f"the {name} features hold NaN or infinite values")
        counts = np.bincount(split.groups, minlength=len(groups))
        if counts.min() < MIN_ROWS_PER_GROUP:
            raise DataError(
                f"the group '{groups[counts.argmin()]}' has {counts.min()} {name} "
                f"rows, and needs at least {MIN_ROWS_PER_GROUP}"
            )
        may_lack_classes = problem.classes and data.source.train.is_constrained
        if may_lack_classes and np.ptp(split.labels[split.labelled]) == 0:
            raise DataError(f"all the {name} rows are of one class, so no metric is defined")


def _how_split(data: Data) -> str:
    """Say what keeps the rows from being split one by one, if anything does."""
    rows = data.source.train
    if rows.times is not None:
        return "The rows are split by `time`, so each group and class must occur throughout."
    if rows.entities is None:
        return ""
    return (
        f"Whole entities go to one split, and the training data has {len(set(rows.entities)):,}. "
        "Each group and class needs several. `split_by` says what an entity is."
    )


def _explained(error: DataError, table: Table, data: Data) -> str:
    """Add what the dataset knows: why it lacks a column, or why a split may lack rows."""
    absent = table.dataset.absent_columns
    reasons = [why for name, why in absent.items() if f"'{name}'".lower() in str(error).lower()]
    if re.search(r"(train|validation|test) rows", str(error)):
        reasons.append(_how_split(data))
    return "\n".join([str(error), *filter(None, reasons)])


def _group_sizes(table: Table, problem: Problem) -> str:
    splits, names = (problem.train, problem.validation, problem.test), problem.groups_in("test")
    counts = [np.bincount(split.groups, minlength=len(names)) for split in splits]
    groups = [
        f"  {quoted(name)}: {' / '.join(f'{count:,}' for count in sizes)}"
        for name, *sizes in zip(names, *counts, strict=True)
    ]
    heading = f"{table.name}: training / validation / test rows of each group"
    hidden = [f"  left out {quoted(name)}, {why}" for name, why in problem.left_out.items()]
    return "\n".join([heading, *groups, *hidden])
