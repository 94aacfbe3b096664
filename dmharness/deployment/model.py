"""A saved model, opened for use, and its predictions as CSV."""

import csv
import io
import math
import os
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import ArrayLike, NDArray
from pyarrow import compute
from scipy.special import expit

from dmharness.contracts.task import Columns, Media, Predictions, Split
from dmharness.data.groups import assign_groups
from dmharness.data.names import tidy
from dmharness.data.own.entry import ArrowStream
from dmharness.data.own.schema import Schema
from dmharness.data.own.sources import plain
from dmharness.deployment import stored
from dmharness.deployment.backbone import SavedBackbone
from dmharness.deployment.drift import Drift
from dmharness.deployment.migration import migrated
from dmharness.deployment.predictor import Predictor
from dmharness.errors import DataError, PredictionWarning, UserError
from dmharness.preprocessing.lazy import LazyInputs, RowReader
from dmharness.preprocessing.preprocessors import (
    ArrayPreprocessor,
    Features,
    Preprocessor,
    TablePreprocessor,
    VectorPreprocessor,
)
from dmharness.registry import Addable, Registry
from dmharness.text import without_formula

Source = str | os.PathLike[str] | pd.DataFrame | ArrowStream | ArrayLike
Say = Callable[[str], object]
Doubles = NDArray[np.float64]
Integers = NDArray[np.int64]

VALUES_PER_BLOCK = 1 << 19
MOST_ROWS_PER_BLOCK = 2048
BLOCKS_PER_CHUNK = 32


def load(
    folder: str | os.PathLike[str],
    add: Addable | Sequence[Addable] = (),
    keys: Mapping[str, Any] | None = None,
    backbone: str | os.PathLike[str] | None = None,
) -> "SavedModel":
    """Open a model that a run saved under `models/`. No code in the folder is run.

    Args:
        folder: Holds model.json and model.safetensors.
        add: The file or the class of any encoder, model, estimator or post-processor of your own.
        keys: What new files leave open, as in `{"encoding": "cp1252"}`.
        backbone: The folder of the model's backbone, if that has moved.
    """
    many = isinstance(add, Sequence) and not isinstance(add, str)
    moved_to = None if backbone is None else Path(backbone)
    return SavedModel(Path(folder), add if many else [add], keys, moved_to)  # type: ignore[arg-type, list-item]


class SavedModel:
    """Each method takes a table, an array or the path of a file, and answers for every row.

    It gives a `PredictionWarning` if the rows are unlike the training data, if part of a file was
    left out, or if the model did not meet its requirement.
    """

    def __init__(
        self,
        folder: Path,
        add: Sequence[Addable] = (),
        keys: Mapping[str, Any] | None = None,
        backbone: Path | None = None,
    ) -> None:
        model, self.provenance = stored.read(folder)
        description, tensors = migrated(model)
        self.class_names: tuple[str, ...] = tuple(description["classes"])
        """Empty for a regression."""
        self.classes = _typed(self.class_names)
        """What `predict` chooses from, in the order of the columns of `predict_proba`."""
        self.temperature: float = description["temperature"]
        self._grouping = description["grouping"]
        self._encoders = [
            _preprocessor(tensors[f"encoding{number}"], member)
            for number, member in enumerate(description["members"])
        ]
        further = self._grouping["columns"] if self._grouping else {}
        schema = Schema.restored(description["reading"], _widest(self._encoders), further)
        self._backbone = None
        if used := description.get("backbone"):
            self._backbone = SavedBackbone(used, folder, backbone)
        elif backbone is not None:
            raise UserError("This model has no backbone, so --backbone has no effect.")
        self._schema = schema.with_keys(keys or {})
        registry = Registry.discover()
        for item in add:
            registry.add(item)
        on_device = self._backbone.on_device if self._backbone else None
        self._predictor = Predictor(description, tensors, registry, on_device)

    @property
    def columns(self) -> tuple[str, ...]:
        """The columns that a table must have. A model of arrays or images has none."""
        return tuple(self._schema.columns)

    @property
    def threshold(self) -> float | None:
        """With two classes, the probability of the second above which it is predicted."""
        if len(self.class_names) != 2:
            return None
        return float(expit(self._predictor.decision.log_odds / self.temperature))

    def predict(self, data: Source) -> NDArray[Any]:
        """Return the class [n] that the model decides on, or for a regression the forecast mean."""
        decisions, forecasts = self._forecasts(data)
        return self.classes[decisions] if self.class_names else forecasts[:, 0]

    def predict_proba(self, data: Source) -> Doubles:
        """Return the probability [n, classes] of each of `classes`."""
        if not self.class_names:
            raise UserError("A regression has no classes. Use predict and predict_deviation.")
        return self._forecasts(data)[1]

    def predict_deviation(self, data: Source) -> Doubles:
        """For a regression, return the standard deviation [n] of the Gaussian forecast."""
        if self.class_names:
            raise UserError("Only a regression has a deviation. Use predict_proba.")
        return self._forecasts(data)[1][:, 1]

    def transform(self, data: Source) -> NDArray[np.float32]:
        """Return the latent [n, width] of the first fold's model, on which groups were matched."""
        if (network := self._predictor.network) is None:
            raise UserError("This model is an estimator, which has no latent. Use predict_proba.")
        doubts: list[str] = []
        blocks = self._outputs(self.read(data, doubts.append)[0], doubts.append)
        latents = [rows.latent for rows in blocks]
        _warn(doubts, stacklevel=2)
        return np.concatenate([np.empty((0, network.latent_width), np.float32), *latents])

    def read(self, data: Source, say: Say) -> tuple[Features, Sequence[str] | None]:
        """Read features as the training data was read, and for a folder, the images' names too.

        There is a row for each of the source's, in order. `say` is told what was left out.
        Photographs and texts become their backbone's features.
        """
        given = plain(data)
        if not isinstance(given, Path) and len(given.shape) < 2 - self._schema.takes_a_list:
            raise DataError(
                "Give a DataFrame, a path, or an array of the shape [rows, features]: not this "
                f"{type(data).__name__} of the shape {list(given.shape)}."
            )
        if not isinstance(given, Path) and not self._schema.columns:
            given = np.asarray(given)
        table = self._schema.open(given)
        for note in table.notes:
            say(f"{table.origin}: {note}")
        features = self._schema.features(table)
        names = [tidy(file.relative_to(given).as_posix()) for file in table.files or ()] or None
        if not isinstance(features, dict):
            return features, names
        frame = pd.DataFrame(features, index=pd.RangeIndex(len(table)), copy=False)
        return self._backbone.features(frame, say) if self._backbone else frame, names

    def forecast_blocks(self, features: Features, say: Say) -> Iterator[tuple[Integers, Doubles]]:
        """Yield each block's decisions, with its probabilities or its means and deviations."""
        for rows in self._outputs(features, say):
            # With rows along the last axis, a sum over a few classes vectorises.
            logits = np.ascontiguousarray(rows.logits.T)
            if self.class_names:
                odds = np.exp((logits - logits.max(0)) / self.temperature)
                yield rows.decisions, (odds / sum(odds)).T
            else:
                centre, scale = rows.label_scale
                deviation = np.exp(logits[1]) * scale * self.temperature
                yield rows.decisions, np.column_stack([centre + scale * logits[0], deviation])

    def _forecasts(self, data: Source) -> tuple[Integers, Doubles]:
        doubts: list[str] = []
        blocks = list(self.forecast_blocks(self.read(data, doubts.append)[0], doubts.append))
        _warn(doubts, stacklevel=3)
        return _joined(
            [(np.empty(0, np.int64), np.empty((0, len(self.class_names) or 2))), *blocks]
        )

    def _outputs(self, features: Features, say: Say) -> Iterator[Predictions]:
        if self.provenance.get("requirement_met") is False:
            say(
                "This model did not meet the requirement of its table. It was saved as the nearest "
                "miss: see its leaderboard before you rely on it."
            )
        dates = {name for name, column in self._schema.columns.items() if column.kind == "date"}
        first = self._encoders[0]
        drift, shape = Drift(_plain(first), dates), first.shape
        watched = len(first.columns) if isinstance(first, VectorPreprocessor) else None
        readers, groups = [each.reader(features) for each in self._encoders], None
        if self._grouping:
            groups = assign_groups(self._grouping, pd.DataFrame(features))
        size = max(1, min(MOST_ROWS_PER_BLOCK, VALUES_PER_BLOCK // math.prod(shape)))
        for start in range(0, len(features), size):
            rows = np.arange(start, min(start + size, len(features)))
            own = np.zeros_like(rows) if groups is None else groups[rows]
            labels = np.zeros(len(rows), np.int64 if self.class_names else np.float32)
            splits: list[Split] = []
            for encoder, read in zip(self._encoders, readers, strict=True):
                values = read(rows)
                if not splits:
                    drift.observe(values[:, :watched])
                inputs: Any = LazyInputs((RowReader(read, len(features), encoder),), rows, shape)
                inputs = encoder.expand(values) if self._predictor.reads_inputs else inputs
                columns = Columns(values, (), inputs)
                media = Media(encoder.media(features, rows), inputs)
                splits.append(Split(inputs, labels, own, columns=columns, media=media))
            yield self._predictor(splits)
        for finding in drift.findings():
            say(f"The input is unlike the training data: {finding}.")


def _preprocessor(arrays: stored.Arrays, member: Mapping[str, Any]) -> Preprocessor:
    if (columns := member.get("other_columns", member["columns"])) is None:
        return ArrayPreprocessor(arrays)
    kinds = {name: None if kept is None else tuple(kept) for name, kept in columns.items()}
    if "vectors" in member:
        return VectorPreprocessor(arrays, kinds, member["vectors"])
    return TablePreprocessor(arrays, kinds)


def _plain(encoder: Preprocessor) -> Preprocessor:
    """Return the part that describes the values in a file, which a backbone's features are not."""
    if not isinstance(encoder, VectorPreprocessor):
        return encoder
    nothing = dict.fromkeys(("low", "high", "missing_share"), np.empty(0))
    return encoder.table or TablePreprocessor(nothing, {})


def _widest(encoders: Sequence[Preprocessor]) -> Preprocessor:
    """Return a stand-in with the ranges and the categories of all members, to read files by."""
    encoders = [*map(_plain, encoders)]
    first = encoders[0]
    low, high = ([each.arrays[end] for each in encoders] for end in ("low", "high"))
    ends = {"low": np.fmin.reduce(low), "high": np.fmax.reduce(high)}
    widest = replace(first, arrays={**first.arrays, **ends})
    if not isinstance(widest, TablePreprocessor):
        return widest
    tables = [each.columns for each in encoders if isinstance(each, TablePreprocessor)]
    columns = {
        name: None if kept is None else tuple({c: c for t in tables for c in t[name] or ()})
        for name, kept in widest.columns.items()
    }
    return replace(widest, columns=columns)


def _joined(blocks: Sequence[tuple[Integers, Doubles]]) -> tuple[Integers, Doubles]:
    decisions, forecasts = map(np.concatenate, zip(*blocks, strict=True))
    return decisions, forecasts


def _warn(doubts: Sequence[str], stacklevel: int) -> None:
    for doubt in doubts:
        warnings.warn(doubt, PredictionWarning, stacklevel=stacklevel + 1)


def _typed(names: Sequence[str]) -> NDArray[Any]:
    """Return the labels as numbers or booleans if all of them are, as pandas would read them."""
    if names and all(name.lower() in ("true", "false") for name in names):
        return np.array([name.lower() == "true" for name in names])
    for kind in (int, float):
        with suppress(ValueError):
            if all(str(kind(name)) == name for name in names):
                return np.array([kind(name) for name in names])
    return np.array(names, dtype=object)


def csv_chunks(model: SavedModel, data: Source, say: Say = lambda note: None) -> Iterator[bytes]:
    """The header, and then a line for each row. Bad data is refused before the first chunk."""
    features, files = model.read(data, say)
    blocks = model.forecast_blocks(features, say)
    taken = list(islice(blocks, BLOCKS_PER_CHUNK))
    titles = [f"probability_{name}" for name in model.class_names] or ["deviation"]
    header = ["prediction", *titles, *([] if files is None else ["file"])]
    yield (",".join(map(_cell, header)) + "\n").encode()

    labels, done = _cells(model.class_names), 0
    while taken:
        decisions, forecasts = _joined(taken)
        # Arrow writes the shortest text that reads back exactly, ten times as fast as pandas.
        columns = [pa.array(column).cast(pa.string()) for column in forecasts.T]
        if model.class_names:
            columns.insert(0, labels.take(decisions))
        if files is not None:
            columns.append(_cells(files[done : done + len(forecasts)]))
        lines = compute.binary_join_element_wise(*columns, ",")
        text = compute.binary_join(pa.ListArray.from_arrays([0, len(lines)], lines), "\n")
        yield text[0].as_buffer().to_pybytes() + b"\n"
        taken, done = list(islice(blocks, BLOCKS_PER_CHUNK)), done + len(forecasts)


def _cells(texts: Sequence[str]) -> pa.Array:
    return pa.array([_cell(text).encode(errors="replace") for text in texts], pa.string())


def _cell(text: str) -> str:
    line = io.StringIO()
    csv.writer(line).writerow([without_formula(text)])
    return line.getvalue().removesuffix("\r\n")
