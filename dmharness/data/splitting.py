"""Split a domain into training, validation and test rows for one seed.

A task says what to stratify by. The data says which rows must stay together and whether the split
runs forward in time, and these functions honour that for every task. Consecutive seeds hold out
the folds of one partition, so that their models are cross-fitted.
"""

import math
import zlib
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from dmharness.contracts.data import Data, Domain, Rows
from dmharness.contracts.task import Columns, Media, Problem, Split, Task
from dmharness.data import partition
from dmharness.data.partition import Integers, Mask, fold_count as fold_count
from dmharness.errors import DataError
from dmharness.preprocessing.fitting import fit_preprocessor
from dmharness.preprocessing.lazy import MOST_DENSE_BYTES, LazyInputs, RowReader
from dmharness.preprocessing.preprocessors import Preprocessor, Reader, TablePreprocessor
from dmharness.training.randomness import seed_sequence

_preparing: ContextVar[tuple[Data, float, int] | None] = ContextVar("preparing", default=None)
"""The data, the validation fraction and the seed of the `Task.prepare` that is running."""


def prepare(task: Task, data: Data, seed: int, validation_fraction: float) -> Problem:
    """Call `task.prepare`, with `validation_mask` knowing the entities and times of the data."""
    token = _preparing.set((data, validation_fraction, seed))
    try:
        return task.prepare(data, seed, validation_fraction)
    finally:
        _preparing.reset(token)


def validation_mask(strata: NDArray[Any], fraction: float, seed: int) -> Mask:
    """Mark that fraction of each stratum of a domain's training rows, as `hold_out` does.

    The domain is the one of the data being prepared that has a training row for each of `strata`.
    """
    return hold_out(_as_published(Rows(strata, strata)), strata, fraction, seed)


def hold_out(rows: Rows, strata: NDArray[Any], fraction: float, seed: int) -> Mask:
    """Mark that fraction of each stratum for validation, as the fold that the seed stands for.

    Real values, such as the labels of a regression, are stratified by their quartiles. An entity is
    never divided, and unless entities differ much in size, the counts do not depend on the seed.
    Rows that have times are not stratified: they follow the rows trained on.
    """
    if rows.times is not None:
        return _forward(rows.times, rows.entities, fraction, seed)[1]
    entities = None if rows.entities is None else pd.factorize(rows.entities)[0]
    repeat, fold = divmod(seed, fold_count(fraction))
    generator = np.random.default_rng(seed_sequence(repeat, "split"))
    return partition.fold(_levels(strata), entities, fraction, fold, generator)


def _forward(
    times: NDArray[np.float64], entities: Integers | None, fraction: float, seed: int
) -> tuple[Mask, Mask]:
    """Mark a fold's training and validation rows. Each fold ends earlier than the one before.

    The last still sees more than half of the rows, so that no model is trained on very few.
    """
    folds = fold_count(fraction)
    end = np.quantile(times, 1 - seed % folds / (2 * folds), method="higher")
    seen = times <= max(end, np.unique(times)[:2].max())
    masks = np.zeros((2, len(times)), dtype=np.bool_)
    own = None if entities is None else entities[seen]
    masks[:, seen] = partition.forward(times[seen], own, fraction)
    return masks[0], masks[1]


def _levels(strata: NDArray[Any]) -> Integers:
    if strata.dtype.kind == "f":
        strata = np.digitize(strata, np.quantile(np.nan_to_num(strata), [0.25, 0.5, 0.75]))
    return np.asarray(pd.factorize(strata, sort=True)[0], dtype=np.int64)


def _twinned(rows: Rows) -> Rows | None:
    """If a task has rebuilt rows around the data's own labels, restore what it has left out."""
    preparing = _preparing.get()
    for domain in preparing[0].domains if preparing else ():
        for each in (domain.train, domain.test):
            if each.labels is rows.labels:
                return replace(each, **{k: v for k, v in vars(rows).items() if v is not None})
    return None


def _as_published(rows: Rows) -> Rows:
    """Give training rows that a task has rebuilt the entities and times of their domain."""
    preparing, rows = _preparing.get(), _twinned(rows) or rows
    domains = [domain.train for domain in preparing[0].domains] if preparing else []
    if rows.is_constrained or not any(each.is_constrained for each in domains):
        return rows
    same = [each for each in domains if len(each.labels) == len(rows.labels)]
    if not same:
        raise DataError(
            "some rows of this data must stay together or in order of time, and the task splits "
            "rows that are not a whole domain. It must choose them with `Rows.take`, and split "
            "them with `dmharness.data.splitting.hold_out`"
        )
    return replace(rows, entities=same[0].entities, times=same[0].times)


def _without_leaks(rows: Rows, held_out: Mask, groups: Integers) -> tuple[Mask, Mask]:
    """Mark the training and validation rows. A mask that would leak is replaced by one as large."""
    preparing = _preparing.get()
    if rows.times is not None:
        fraction, seed = preparing[1:] if preparing else (float(held_out.mean()), 0)
        return _forward(rows.times, rows.entities, fraction, seed)
    entities = rows.entities
    if entities is not None and np.isin(entities[held_out], entities[~held_out]).any():
        strata = _levels(rows.labels) * (groups.max() + 1) + groups
        fraction, seed = float(held_out.mean()), zlib.crc32(held_out.tobytes())
        if preparing and math.isclose(fraction, preparing[1], rel_tol=0.1):
            fraction, seed = preparing[1:]  # The seeds then hold out the folds of one partition.
        held_out = hold_out(rows, strata, fraction, seed)
    return ~held_out, held_out


def encoded_splits(
    domain: Domain,
    held_out: NDArray[np.bool_],
    *,
    groups: tuple[Integers, Integers] | int = 0,
    encoder: Preprocessor | None = None,
    standardise: bool = True,
) -> tuple[tuple[Split, Split, Split], Preprocessor]:
    """Return the training, validation and test splits, and the preprocessor of their inputs.

    `groups` holds the group of each training and each test row, or one group for them all.
    Unless `encoder` gives a preprocessor, one is fitted on the rows that are trained on. Without
    `standardise`, an array keeps its values, as logits must.
    """
    train, test = _as_published(domain.train), _twinned(domain.test) or domain.test
    if isinstance(groups, int):
        groups = np.full(len(train.labels), groups), np.full(len(test.labels), groups)
    training, held_out = _without_leaks(train, held_out, groups[0])
    encoder = encoder or fit_preprocessor(train.features, train.labels, training)
    if not standardise:
        unchanged = {"mean": np.zeros(1, np.float32), "deviation": np.ones(1, np.float32)}
        encoder = replace(encoder, arrays={**encoder.arrays, **unchanged})
    size = 4 * (len(train.labels) + len(test.labels)) * math.prod(encoder.shape)

    def splits(whole: Rows, own_groups: Integers, *parts: Integers) -> Iterator[Split]:
        read, count, units = encoder.reader(whole.features), len(whole.labels), _units(whole)
        encoded, plain = RowReader(read, count, encoder), RowReader(partial(_single, read), count)
        for rows in parts:
            lazy, columns = LazyInputs((encoded,), rows, encoder.shape), None
            inputs = lazy if size > MOST_DENSE_BYTES else np.asarray(lazy)
            if isinstance(encoder, TablePreprocessor):
                kinds = tuple(kept is not None for kept in encoder.columns.values())
                columns = Columns(LazyInputs((plain,), rows, (len(kinds),)), kinds, inputs)
            weights = None if whole.weights is None else whole.weights[rows]
            labels, media = whole.labels[rows], Media(encoder.media(whole.features, rows), inputs)
            yield Split(
                inputs, labels, own_groups[rows], None, weights, units[rows], columns, media
            )

    fitted, validation = splits(train, groups[0], *map(np.flatnonzero, (training, held_out)))
    (tested,) = splits(test, groups[1], np.arange(len(test.labels)))
    return (fitted, validation, tested), encoder


def _single(read: Reader, rows: Integers) -> NDArray[np.float32]:
    return read(rows).astype(np.float32)


def _units(rows: Rows) -> Integers:
    """Number the entities in a fixed random order, so that any stride of them is a fair sample."""
    codes = np.arange(len(rows.labels)) if rows.entities is None else pd.factorize(rows.entities)[0]
    # Unlike a Generator's, RandomState's stream is the same in every numpy.
    return np.asarray(np.random.RandomState(1).permutation(codes.max(initial=0) + 1)[codes])
