"""Fitted column transforms. They are plain data, so that a model can be saved without pickle."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from types import ModuleType
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from dmharness.errors import DataError
from dmharness.preprocessing.vectors import MediaColumn, Vectors

Features = pd.DataFrame | NDArray[Any]
Positions = NDArray[np.int64]
Reader = Callable[[Positions], NDArray[Any]]
"""Returns the rows at these positions, in the compact form that `Preprocessor.expand` takes."""

VALUES_PER_BLOCK = 1 << 17
"""This many values stay in a CPU's cache."""
TAIL = 4.0
"""A ramp goes at most this far past its end."""


def blocks(count: int, width: int) -> list[slice]:
    """Divide the rows into runs that are worked on together."""
    size = max(1, VALUES_PER_BLOCK // max(width, 1), 128 if width < 1 << 14 else 0)
    return [slice(start, start + size) for start in range(0, count, size)]


@dataclass(frozen=True, eq=False)
class Preprocessor(ABC):
    """Turns features into a model's float32 inputs. Each row is encoded by itself.

    Beside what the encoding needs, `arrays` describe the rows that it was fitted on: their number
    (`rows`), and for each column its `low` and `high` end and its `missing_share`.
    """

    arrays: Mapping[str, Any]

    @property
    @abstractmethod
    def shape(self) -> tuple[int, ...]:
        """The shape of the inputs of one row."""

    @abstractmethod
    def reader(self, features: Features) -> Reader:
        """Return a function that reads the features in place. Raises DataError on bad values."""

    @abstractmethod
    def expand(self, values: Any, library: ModuleType = np) -> Any:
        """Turn a reader's values into inputs [n, *shape]. `library` is numpy or torch."""

    def media(self, features: Features, rows: Positions) -> tuple[MediaColumn, ...]:
        """Return the photographs and the texts behind the inputs of these rows."""
        return ()

    def __call__(self, features: Features) -> NDArray[np.float32]:
        return self.encode(self.reader(features), np.arange(len(features)))

    def encode(self, read: Reader, rows: Positions) -> NDArray[np.float32]:
        inputs = np.empty((len(rows), *self.shape), dtype=np.float32)
        for block in blocks(len(rows), int(np.prod(self.shape))):
            inputs[block] = self.expand(read(rows[block]))
        return inputs

    def converted(self, convert: Callable[[NDArray[Any]], Any]) -> Self:
        """Return a copy whose arrays are in another library or on another device."""
        return replace(self, arrays={name: convert(array) for name, array in self.arrays.items()})


@dataclass(frozen=True, eq=False)
class ArrayPreprocessor(Preprocessor):
    """Standardises arrays by a `mean` and a `deviation`, of each column or of all together.

    `fill` stands in for a missing value.
    """

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.arrays["fill"].shape)

    def reader(self, features: Features) -> Reader:
        array = np.asarray(features)
        if array.shape[1:] != self.shape:
            raise DataError(f"rows have the shape {array.shape[1:]}, where {self.shape} is needed")
        if any(np.isinf(array[block]).any() for block in blocks(len(array), array[:1].size)):
            raise DataError("the features hold infinite values")
        return array.__getitem__

    def expand(self, values: Any, library: ModuleType = np) -> Any:
        known = library.where(library.isnan(values), self.arrays["fill"], values)
        inputs = (known - self.arrays["mean"]) / self.arrays["deviation"]
        return library.asarray(inputs, dtype=library.float32)


@dataclass(frozen=True, eq=False)
class TablePreprocessor(Preprocessor):
    """Encodes a table as ramps and then indicators, and subtracts their `centre`.

    The sources of a row are its C columns, a category being its position in the column's list, and
    then C flags that say whether each was missing and so took the value of `fill`. A ramp rises
    from 0 at `start` to 1 at `start + span`. An indicator is 1 if `above < source <= up_to`.

    A column's outermost ramps, at `tail_ramp`, go on past the training range, so that values out
    there keep their order. `tail_floor` and `tail_ceiling` are 0 on a side without a tail, and
    otherwise infinite.
    """

    columns: Mapping[str, tuple[str, ...] | None]
    """The categories that have an input, or None for a numeric column."""

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.arrays["centre"]),)

    @cached_property
    def _indexes(self) -> "dict[str, pd.Index[str]]":
        return {name: pd.Index(kept) for name, kept in self.columns.items() if kept is not None}

    def reader(self, features: Features) -> Reader:
        if not isinstance(features, pd.DataFrame):
            raise DataError("the features are an array, where a table is needed")
        given = {str(name): column for name, column in features.items()}
        if absent := [name for name in self.columns if name not in given]:
            raise DataError(f"there is no column '{absent[0]}'")
        stored: list[tuple[NDArray[Any], NDArray[np.float64] | None]] = []
        for name, kept in self.columns.items():
            if kept is None:
                stored.append((numbers(given[name]), None))
            else:
                codes, names = categories(given[name])
                stored.append((codes, np.r_[self._indexes[name].get_indexer(names), np.nan]))

        def read(rows: Positions) -> NDArray[np.float64]:
            values = np.empty((len(stored), len(rows)))
            for line, (column, meanings) in zip(values, stored, strict=True):
                line[:] = column[rows] if meanings is None else meanings.take(column[rows])
            return values.T

        return read

    def expand(self, values: Any, library: ModuleType = np) -> Any:
        # With rows along the last axis, every operation runs over long stretches of memory.
        fitted, missing = self.arrays, library.isnan(values.T)
        sources = library.concatenate([library.where(missing, fitted["fill"], values.T), missing])
        ramps = sources[fitted["ramp_source"]]
        ramps -= fitted["start"]
        ramps /= fitted["span"]
        compared = sources[fitted["indicator_source"]]
        indicators = (compared > fitted["above"]) & (compared <= fitted["up_to"])
        tails, clipped = fitted["tail_ramp"], ramps.clip(0, 1)
        excess = (ramps[tails] - clipped[tails]).clip(fitted["tail_floor"], fitted["tail_ceiling"])
        if library is not np or excess.any():  # A GPU would have to wait for that answer.
            # The curve starts with the ramp's slope and flattens slowly, so an outlier cannot
            # swamp the other inputs. Square roots round alike in every library.
            root = library.sqrt(library.sqrt(1 + abs(excess)))
            clipped[tails] += library.sign(excess) * (TAIL - TAIL / root)
        inputs = library.concatenate([library.asarray(clipped, dtype=library.float32), indicators])
        inputs -= fitted["centre"]
        return inputs.T


@dataclass(frozen=True, eq=False)
class VectorPreprocessor(ArrayPreprocessor):
    """Makes one array of a table that has columns of `Vectors`, and standardises that.

    The other columns come first, as `table` encodes them. Each vector follows as one dense block,
    with one `deviation` throughout. A missing vector takes the `mean`.
    """

    columns: Mapping[str, tuple[str, ...] | None]
    """The other columns, as in `TablePreprocessor`."""
    vectors: Mapping[str, int]
    """The width of each column that holds vectors."""

    @cached_property
    def table(self) -> TablePreprocessor | None:
        return TablePreprocessor(self.arrays, self.columns) if self.columns else None

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.arrays["mean"].shape)

    def reader(self, features: Features) -> Reader:
        table = features if isinstance(features, pd.DataFrame) else pd.DataFrame()
        given = vector_columns(table)
        if absent := [name for name in self.vectors if name not in given]:
            raise DataError(f"there is no column '{absent[0]}' of a backbone's features")
        readers: list[Reader] = [self.table.reader(table)] if self.table else []
        readers += [partial(given[n].values_at, width=width) for n, width in self.vectors.items()]
        return lambda rows: np.hstack([read(rows) for read in readers])

    def media(self, features: Features, rows: Positions) -> tuple[MediaColumn, ...]:
        given, widths = vector_columns(pd.DataFrame(features)), list(self.vectors.values())
        starts = (self.shape[0] - sum(widths[number:]) for number in range(len(widths)))
        return tuple(
            MediaColumn(given[name][rows], start, float(self.arrays["deviation"][start]))
            for name, start in zip(self.vectors, starts, strict=True)
        )

    def expand(self, values: Any, library: ModuleType = np) -> Any:
        vectors = library.asarray(values[:, len(self.columns) :], dtype=library.float32)
        parts = [self.table.expand(values[:, : len(self.columns)], library)] if self.table else []
        centred = library.concatenate([*parts, vectors], 1) - self.arrays["mean"]
        return library.where(library.isnan(centred), 0, centred / self.arrays["deviation"])


def vector_columns(frame: pd.DataFrame) -> dict[str, Vectors]:
    return {str(name): c.array for name, c in frame.items() if isinstance(c.array, Vectors)}


def numbers(column: "pd.Series[Any]") -> NDArray[Any]:
    """Return a column's numbers, NaN where missing. They are not copied if numpy holds them."""
    if isinstance(column.dtype, np.dtype) and column.dtype.kind in "iuf":
        values = column.to_numpy()
    else:
        try:
            values = column.to_numpy(np.float64, na_value=np.nan)
        except (TypeError, ValueError):
            raise DataError(f"the column '{column.name}' should hold numbers") from None
    if np.isinf(values).any():
        raise DataError(f"the column '{column.name}' has infinite values")
    return values


def categories(column: "pd.Series[Any]") -> "tuple[NDArray[np.signedinteger], pd.Index[str]]":
    """Return each row's code, -1 where missing, and the name of each code."""
    coded = column.array if isinstance(column.array, pd.Categorical) else pd.Categorical(column)
    return coded.codes, coded.categories.astype(str)
