"""Read the logits or probabilities of a user's model, and match their columns with the classes."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from itertools import product, takewhile
from typing import Literal

import numpy as np
import pyarrow.compute as pc
from numpy.typing import NDArray
from scipy.special import log_softmax

from dmharness.data.names import listed, name_key, quoted, value_key, words
from dmharness.data.own.categories import TRUTH, is_boolean, read_categories
from dmharness.data.own.entry import OwnData
from dmharness.data.own.inference import FEW_VALUES, measured_column
from dmharness.data.own.labels import AS_THE_RARER, Labels, fit_labels, positive_class, read_labels
from dmharness.data.own.numbers import read_numbers, without_markers
from dmharness.data.own.table import (
    MAX_CLASSES,
    ColumnSchema,
    Floats,
    RawColumn,
    RawTable,
    check_limit,
)
from dmharness.data.partition import Mask
from dmharness.errors import DataError
from dmharness.text import counted

SUM_TOLERANCE = 0.005
"""Probabilities in half precision may miss 1 by this much."""
LOWEST_FLOOR, HIGHEST_FLOOR = 1e-12, 0.005
TINY = np.finfo(np.float64).tiny
MOST_RANKED = 5_000_000
MISMATCH_ERRORS = 4.5
"""Chance passes this many standard errors in one class of 300,000."""


@dataclass(frozen=True)
class ScoreSchema:
    """What the training file showed of a model's scores. Every other file's are read by it."""

    kind: Literal["logits", "probabilities"]
    columns: Sequence[str]
    """The columns of a table, as the spec lists them. An array has none."""
    width: int
    """How many scores a row has. A single one is that of the positive class."""
    swapped: bool = False
    """Whether the first of two scores is that of the positive class."""
    floors: Sequence[float] = ()
    """The lowest probability, for each of two classes or for all."""

    def read(self, table: RawTable) -> NDArray[np.float32]:
        """Return logits [n, classes]. Their columns are taken out of the table."""
        return self._logits(self._checked(table))

    def _checked(self, table: RawTable) -> Floats:
        """Return the scores as they are written, with a column for each class."""
        if table.array is None and self.columns:
            found = [table.take(table.require(name)) for name in self.columns]
            values = np.column_stack([_numbers(cells) for cells in found])
        elif table.array is None or table.array.dtype.kind not in "iuf":
            raise DataError(f"{table.origin} must hold the {self.kind} as an array of numbers.")
        elif table.array.shape[1:] != (self.width,):
            raise DataError(
                f"{table.origin} has {self.kind} of the shape {list(table.array.shape)}, and "
                f"needs the shape [rows, {self.width}]."
            )
        else:
            values = without_markers(table.array, table.options).astype(np.float64)

        def refuse(rows: Mask, cause: str) -> None:
            if rows.any():
                row, count = int(rows.argmax()), counted(int(rows.sum()), "row")
                shown = listed((f"{value:g}" for value in values[row]), 5)
                place = f"{table.origin}, {table.place(row)} ({count} in all)"
                raise DataError(f"{place}: the {self.kind} {shown} {cause}")

        is_finite = np.abs(values) <= np.finfo(np.float32).max
        refuse(~is_finite.all(1), "are missing or infinite. Correct or remove the row.")
        outside = ((values < -1e-6) | (values > 1 + 1e-6)).any(1)
        whole = np.column_stack([1 - values, values]) if self.width == 1 else values
        miss = np.abs(whole.sum(1) - 1) > _tolerance(values)
        if self.kind == "probabilities":
            refuse(outside, "do not lie between 0 and 1. For logits or logarithms, use `logits`.")
            refuse(miss, "do not sum to 1. Give a column for every class.")
            return np.asarray(whole.clip(0, 1))
        if len(values) >= FEW_VALUES and not (outside | miss).any():
            raise DataError(
                f"The logits of {table.origin} look like probabilities. Use `probabilities` in "
                "the spec, and give the same kind of scores in every file."
            )
        return np.column_stack([np.zeros_like(values), values]) if self.width == 1 else values

    def _logits(self, values: Floats) -> NDArray[np.float32]:
        if self.kind == "probabilities":
            values = np.maximum(values, self.floors)
            values = np.log(values / values.sum(1, keepdims=True))
        return np.ascontiguousarray(values[:, ::-1] if self.swapped else values, np.float32)

    def fitted(self, table: RawTable) -> tuple["ScoreSchema", NDArray[np.float32]]:
        """Read the training file's scores, and choose what a probability of 0 stands for.

        A zero is a value that was rounded away, so it lies just below the smallest that was not.
        Far lower, it would give a few rows a loss that outweighs all the others.
        """
        values, schema = self._checked(table), self
        if self.kind == "probabilities":
            # Floats are finer near 0 than near 1, so a single score has a floor for either end.
            axis = 0 if self.width == 1 else None
            # Half of the very smallest float would be 0.
            least = np.maximum(np.min(values, axis, where=values > 0, initial=1) / 2, TINY)
            highest = min(HIGHEST_FLOOR, 0.5 / self.width)
            floors = np.minimum(least, np.where((values == 0).any(axis), highest, LOWEST_FLOOR))
            schema = replace(self, floors=np.atleast_1d(floors).tolist())
            if zeros := int((values == 0).any(1).sum()):
                used = floors[(values == 0).any(0)] if self.width == 1 else [floors]
                shown = " or ".join(dict.fromkeys(f"{floor:.2g}" for floor in used))
                table.notes.append(f"in {counted(zeros, 'row')}, a probability of 0 is {shown}")
        return schema, schema._logits(values)


def refuse_mismatch(logits: NDArray[np.float32], labels: Labels, origin: str) -> None:
    """Raise DataError if a class gets lower scores on its own rows than on the others.

    No model does that, so the scores are another class's. The test is Mann and Whitney's.
    """
    from scipy.stats import rankdata  # It is slow to import, and only needed here.

    rows = np.flatnonzero(labels.known)
    rows = rows[:: max(len(rows) * logits.shape[1] // MOST_RANKED, 1)]
    own, count = labels.values[rows], len(rows)
    ranks = rankdata(log_softmax(logits[rows], axis=1), axis=0)[np.arange(count), own]
    sizes, excesses = (np.bincount(own, w) for w in (None, ranks - (count + 1) / 2))
    errors = np.sqrt(sizes * (count - sizes) * (count + 1) / 12)
    if (wrong := excesses < -MISMATCH_ERRORS * errors).any():
        raise DataError(
            f"{origin}: the score that was taken for {quoted(labels.classes[wrong.argmax()])} is "
            "lower on that class's rows than on the others, so it belongs to another class. List "
            "the scores in the order of the classes. A single score must be that of the "
            "`positive` one."
        )


def _numbers(cells: RawColumn) -> Floats:
    column, values = read_numbers(cells)
    return values / 100 if column.unit == "%" else values


def _tolerance(values: Floats) -> float:
    """Return how far rounding to the decimals that these scores have can move a row's sum."""
    for decimals in range(2, 7):
        if np.allclose(values.round(decimals), values, rtol=0, atol=1e-7):
            return float(SUM_TOLERANCE + values.shape[1] * 0.5 * 10.0**-decimals)
    return SUM_TOLERANCE


def fit_scores(cells: RawColumn, entry: OwnData) -> tuple[ScoreSchema, Labels]:
    """Find the scores in the table of these labels, and the class that each of them is for."""
    table, names = cells.table, entry.scores
    kind: Literal["logits", "probabilities"] = "logits" if entry.logits else "probabilities"
    if table.array is None:
        columns = [table.require(name) for name in names]
        if len(set(columns)) < len(columns):
            raise DataError(f"`{kind}` names a column twice.")
        schema = ScoreSchema(kind, columns, len(columns))
    elif len(names) > 1 or table.array.ndim != 2 or not table.array.shape[1]:
        raise DataError(f"{table.origin}: `{kind}` must name one array [rows, classes].")
    else:
        schema = ScoreSchema(kind, (), table.array.shape[1])
    check_limit(table.origin, schema.width, MAX_CLASSES, "classes")
    if schema.width == 1:
        return schema, _labels_of_one_score(cells, entry, names[0])

    if measured := measured_column(cells):  # Among numbers, `-` and the like are no class.
        cells = replace(cells, values=pc.if_else(np.isnan(measured[1]), None, cells.values))
    classes, how = _classes(cells, schema)
    if len(classes) == 2:
        labels = read_labels(cells, _labels(cells, classes), len(table), is_target=False)
        positive, reason = positive_class(labels.named, entry.positive, _place(cells))
        schema = replace(schema, swapped=positive == classes[0])
        classes = sorted(classes, key=positive.__eq__)
        how += f"; {quoted(positive)} is positive, {reason}"
    elif entry.positive is not None:
        raise DataError(f"{_place(cells)} has {len(classes)} classes, and `positive` needs two.")
    labels = read_labels(cells, _labels(cells, classes), len(table), is_target=False)
    if len(np.unique(labels.values[labels.known])) == 1:
        raise DataError(f"{_place(cells)} has one class only. At least two must occur.")
    return schema, replace(labels, choice=how)


def _labels(cells: RawColumn, classes: Sequence[str]) -> Labels:
    return Labels(cells.name, ColumnSchema("categorical", categories=classes), np.empty(0))


def _place(cells: RawColumn) -> str:
    return f"{cells.table.origin}: the label {quoted(cells.name)}"


def _labels_of_one_score(cells: RawColumn, entry: OwnData, name: str) -> Labels:
    """A single score is that of the positive class, which must therefore be no guess."""
    labels = fit_labels(cells, entry.model_copy(update={"regression": False}), False)
    if len(labels.classes) != 2:
        raise DataError(
            f"{_place(cells)} has {len(labels.classes):,} classes, and a single score needs two. "
            "Give a score for each class."
        )
    if entry.positive is not None:
        return labels
    spaced = f" {' '.join(words(name))} "
    named = [c for c in labels.classes if f" {' '.join(words(value_key(c)))} " in spaced]
    # Of `spam` and `not spam`, the column `p_not_spam` is for the longer.
    named = [c for c in named if not any({*words(c)} < {*words(other)} for other in named)]
    if AS_THE_RARER not in labels.choice:
        if named != [labels.classes[0]]:
            return labels
    elif len(named) == 1:
        stated = entry.model_copy(update={"regression": False, "positive": named[0]})
        choice = f"{quoted(named[0])} is positive, as {quoted(name)} names it"
        return replace(fit_labels(cells, stated, False), choice=choice)
    first, second = map(quoted, labels.classes)
    raise DataError(
        f"{cells.table.origin}: {quoted(name)} could be the score of {first} or of {second}. Say "
        f"which, as in `positive: {second}`."
    )


def _classes(cells: RawColumn, schema: ScoreSchema) -> tuple[list[str], str]:
    """Return the class of each score, and for the summary, how they were matched."""
    found = list(read_categories(cells)[1].categories)
    if not found:
        raise DataError(f"{_place(cells)} has no values.")
    positions = [str(position) for position in range(schema.width)]
    keys = set(map(value_key, found))
    named = _named_classes(schema.columns, found)
    if keys <= set(positions):
        if named is None or list(map(value_key, named)) == positions:
            return positions, "each label is the position of its score, from 0"
        raise DataError(
            f"{_place(cells)} could count the columns of `{schema.kind}` from 0, or go by their "
            "names. List them in the order of their classes, and number them from 0."
        )
    if named is not None:
        return named, "each class has the score that is named after it"
    if not schema.columns and schema.width == 2 and is_boolean(found):
        return sorted(found, key=lambda name: TRUTH[value_key(name)]), "the second score is for yes"
    rule = f"Labels must be the positions of their scores, from 0 to {schema.width - 1}"
    if schema.columns:
        rule += f", or be named by the columns {listed(map(quoted, schema.columns))}"
    odd = [name for name in found if value_key(name) not in positions]
    odd = [name for name in odd if _named_classes(schema.columns, [name]) is None] or odd
    cause = f"has {listed(map(quoted, odd))}, which cannot be matched with the scores"
    raise DataError(f"{_place(cells)} {cause}. {rule}.")


def _named_classes(columns: Sequence[str], found: Collection[str]) -> list[str] | None:
    """Return the classes, if they are what differs between names such as `p_cat` and `p_dog`."""
    truth = TRUTH if is_boolean(found) else {}

    def key_of(name: str) -> object:
        return truth.get(value_key(name), name_key(value_key(name)))

    spellings = {key_of(name): name for name in found}
    start, end = (_shared_letters([name[::way] for name in columns]) for way in (1, -1))
    for before, after in product(range(start + 1), range(end + 1)):
        stems = [name[before : len(name) - after].strip("_ ") for name in columns]
        keys = list(map(key_of, stems))
        if len(set(keys)) == len(keys) and len(found) == len(spellings.keys() & keys):
            return [spellings.get(key, stem) for key, stem in zip(keys, stems, strict=True)]
    return None


def _shared_letters(names: Sequence[str]) -> int:
    """Count the letters at the start that all the names have in common."""
    return len(list(takewhile(lambda letters: len({*letters}) == 1, zip(*names, strict=False))))
