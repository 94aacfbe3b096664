"""The parts of own data as `Data`, with a test split that no seed changes."""

import os
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray

from dmharness.contracts.data import Data, Domain, Rows
from dmharness.data.own.entry import OwnData
from dmharness.data.own.inputs import stored_reading
from dmharness.data.own.names import absent, name_key
from dmharness.data.own.part import Part
from dmharness.data.own.parts import PartReader
from dmharness.data.own.table import Mask
from dmharness.errors import DataError


def read_own_data(entry: OwnData, needed: Collection[str] = ()) -> tuple[Data, list[str]]:
    """The data, and what was understood of it. `needed` may name columns that tasks read."""
    _check_distinct_files(entry)
    source = PartReader(entry, needed).read()
    further = {
        role: PartReader(entry, needed, role, source).read()
        for role in ("test", "target")
        if getattr(entry, role) is not None
    }
    pa.default_memory_pool().release_unused()
    parts = [source, *further.values()]
    _check_dropped(entry, parts)
    summary = [line for part in parts for line in part.describe(with_columns=part is source)]
    columns = source.features if isinstance(source.features, dict) else {}
    dates = [name for name, column in columns.items() if column.kind == "date"]
    categories = {
        name: _all_categories(name, parts)
        for name, column in columns.items()
        if column.kind == "categorical"
    }

    classes, labels = source.labels.classes, source.labels.values
    if "test" in further:
        splits = [*_rows(source, categories), *_rows(further["test"], categories)]
    else:
        strata = labels if classes else np.zeros(len(labels), np.int64)
        splits = _rows(source, categories, held_out_for_test(strata, entry.test_fraction))
        summary.append(f"Held out for testing, whatever the seed: {len(splits[1].labels):,} rows")
    target = None
    if "target" in further:
        # Stratifying would let the target's labels choose the rows that are trained on.
        strata = np.zeros(len(further["target"].labels.values), np.int64)
        held_out = held_out_for_test(strata, entry.test_fraction)
        target = Domain("target", *_rows(further["target"], categories, held_out))
    reading = stored_reading(entry.reading, dates, source.habits)
    domain = Domain("source" if target else "all", *splits)
    return Data(classes, domain, target, reading=reading), summary


def held_out_for_test(strata: NDArray[np.int64], fraction: float) -> Mask:
    # Unlike a Generator's, RandomState's stream is the same in every numpy.
    order = np.random.RandomState(0).permutation(len(strata))
    order = order[np.argsort(strata[order].astype(np.int16), kind="stable")]
    held_out = np.zeros(len(strata), dtype=np.bool_)
    for rows in np.split(order, np.cumsum(np.bincount(strata))[:-1]):
        held_out[rows[: min(round(fraction * len(rows)), len(rows) - 1)]] = True
    return held_out


def _check_distinct_files(entry: OwnData) -> None:
    for role in ("test", "target"):
        other = getattr(entry, role)
        both_paths = isinstance(other, Path) and isinstance(entry.file, Path)
        if other is entry.file or (
            both_paths and os.path.realpath(other) == os.path.realpath(entry.file)
        ):
            raise DataError(f"`{role}` is the same as `file`. Its rows need a file of their own.")


def _check_dropped(entry: OwnData, parts: list[Part]) -> None:
    """A misspelt name would leave in the very column that must not be learnt from."""
    left_out = {name_key(name) for part in parts for name in part.left_out}
    source = parts[0]
    for name in entry.drop:
        if name_key(name) not in {*left_out, name_key(source.label_name)}:
            columns = source.features if isinstance(source.features, dict) else ()
            raise absent(name, [*columns, *source.left_out], source.origin, "column to `drop`,")


def _all_categories(name: str, parts: list[Part]) -> "pd.Index[Any]":
    columns = [part.features[name] for part in parts if isinstance(part.features, dict)]
    return pd.Index(list(dict.fromkeys(c for column in columns for c in column.known)))


def _rows(
    part: Part, categories: "dict[str, pd.Index[Any]]", held_out: Mask | None = None
) -> list[Rows]:
    """All its rows, or its training and its test rows. Each column is freed once it is split."""
    labels = part.labels.values
    splits = [np.arange(len(labels))]
    if held_out is not None:
        splits = [np.flatnonzero(~held_out), np.flatnonzero(held_out)]
    if isinstance(part.features, np.ndarray):
        return [Rows(part.features[rows], labels[rows]) for rows in splits]
    columns: list[dict[str, Any]] = [{} for _ in splits]
    # Sorted, so that the order of a file's columns cannot change a result.
    for name in sorted(part.features, key=lambda name: (name_key(name), name)):
        values = part.features.pop(name).values
        if isinstance(values, pd.Categorical):
            values = values.set_categories(categories[name])
        for split, rows in zip(columns, splits, strict=True):
            split[name] = values[rows]
    frames = [pd.DataFrame(split, copy=False) for split in columns]
    return [Rows(frame, labels[rows]) for frame, rows in zip(frames, splits, strict=True)]
