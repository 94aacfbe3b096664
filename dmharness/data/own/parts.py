"""Any kind of source as a part of a dataset."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from dmharness.data.own import arrays, images
from dmharness.data.own.arrays import Array
from dmharness.data.own.entry import OwnData
from dmharness.data.own.frames import frame_table
from dmharness.data.own.labels import absent_labels, further_labels, source_labels
from dmharness.data.own.names import absent, counted, name_key, tidy, value_key
from dmharness.data.own.part import Part, check_has_rows, with_labels_only
from dmharness.data.own.sources import opening, read_further_table, read_table
from dmharness.data.own.table import Table
from dmharness.data.own.table_parts import further_part, source_part
from dmharness.errors import DataError

LABEL = "label"
"""The name of labels that come without one."""


@dataclass
class _Arrays:
    origin: str
    features: Array
    labels: Any = None
    label_name: str = LABEL
    others: dict[str, Array] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class PartReader:
    """`role` is the entry's key: file, test or target. `source` is what `file` gave."""

    entry: OwnData
    needed: Collection[str]
    role: str = "file"
    source: Part | None = None

    def read(self) -> Part:
        given, labels = getattr(self.entry, self.role), None
        if isinstance(given, tuple):
            given, labels = given
        elif self.source is None and not isinstance(self.entry.label, str):
            labels = self.entry.label
        if isinstance(given, Path) and labels is not None:
            raise DataError("With a file, `label` must be a name in it, not an array.")
        if isinstance(given, pd.Series):
            given = given.to_frame()

        if isinstance(given, np.ndarray):
            return self._from_arrays(_Arrays(f"the {self._word} array", given, labels))
        if arrays.is_array_file(given):
            return self._from_arrays(self._archive(given))
        if isinstance(given, Path) and given.is_dir():
            return self._from_arrays(self._folder(given))
        return self._from_table(given, labels)

    @property
    def _word(self) -> str:
        return "source" if self.source is None else self.role

    @property
    def _label(self) -> str | None:
        if self.source is not None:
            return self.source.label_name
        return self.entry.label if isinstance(self.entry.label, str) else None

    def _from_table(self, given: Path | pd.DataFrame, labels: Any, origin: str = "") -> Part:
        label, reading, role = self._label, self.entry.reading, f"the {self._word}"
        if labels is not None and isinstance(given, pd.DataFrame):
            given, label = self._with_labels(given, labels, origin or f"{role} DataFrame")
        if label is None:
            raise DataError("A table needs `label`: the name of the column to predict.")
        if self.source is None:
            table = read_table(given, reading, {label: None}, role)
            table.origin = origin or table.origin
            return source_part(table, self.entry, label, self.needed)
        if not isinstance(self.source.features, dict):
            raise DataError(f"{self.source.origin} is not a table, so `{self.role}` cannot be one.")
        expected = {name: column.known for name, column in self.source.features.items()}
        table = read_further_table(given, reading, expected, self.source.habits, role)
        table.origin = origin or table.origin
        return further_part(table, self.source, self.entry, needs_labels=self.role == "test")

    def _with_labels(
        self, frame: pd.DataFrame, labels: Any, origin: str
    ) -> tuple[pd.DataFrame, str]:
        """A column of the labels' own name is those labels, and must not stay as an input."""
        own_name = getattr(labels, "name", None)
        name = self._label or (own_name if isinstance(own_name, str) else LABEL)
        indexed = isinstance(labels, pd.Series) and not labels.index.equals(frame.index)
        if indexed and labels.index.sort_values().equals(frame.index.sort_values()):
            raise DataError(f"{origin} and its labels have the same index in different orders.")
        others = [name_key(column) != name_key(name) for column in frame.columns]
        return frame.loc[:, others].assign(**{name: _one_each(labels, len(frame), origin)}), name

    def _archive(self, path: Path) -> _Arrays:
        origin, stored = tidy(path.name), arrays.read_archive(path)
        stated = self.entry.label if isinstance(self.entry.label, str) else None
        name = arrays.label_name(stored, stated, origin)
        if name is None and self.role != "target":
            raise absent(self._label or "y", stored, origin, "array")
        labels = stored.pop(name) if name else None
        features = arrays.features_in(stored, self.entry.features, origin)
        others = {key: array for key, array in stored.items() if array is not features}
        return _Arrays(origin, features, labels, name or LABEL, others)

    def _folder(self, folder: Path) -> _Arrays:
        origin = f"the folder {tidy(folder.name)}"
        with opening(folder):
            files, skipped = images.image_files(folder)
            if self.source is None:
                shape = images.common_shape(files, self.entry.image_size)
            elif isinstance(self.source.features, dict) or self.source.features.ndim != 4:
                raise DataError(f"{self.source.origin} holds no images, and {origin} does.")
            else:
                shape = self.source.features.shape[1:]
            names = images.class_names(folder, files)
            if self.role != "target" and not any(names):
                raise DataError(f"Put the images of {origin} in a subfolder for each class.")
            # One subfolder that is no class, such as `unlabelled`, is only a place to keep them.
            if self.source and self.role == "target" and len(set(names)) == 1:
                classes = set(map(value_key, self.source.labels.classes))
                names = [name if value_key(name) in classes else None for name in names]
            features = images.read_images(files, shape, origin)
        notes = [f"left out {counted(skipped, 'other file')}"] if skipped else []
        return _Arrays(origin, features, np.array(names, dtype=object), "subfolder", notes=notes)

    def _from_arrays(self, given: _Arrays) -> Part:
        source, features, origin = self.source, given.features, given.origin
        if given.labels is None and self.role != "target":
            raise DataError(f"{origin} has no labels. Give a pair, (features, labels).")
        wanted = [*self.needed, *self.entry.kinds]
        named = arrays.columns_among(given.others, features, wanted)
        left_out = dict.fromkeys(given.others, "neither the features nor the label")
        as_table = isinstance(source.features, dict) if source else bool(named)
        if features.ndim == 2 and (as_table or features.dtype.kind in "OUS"):
            frame = arrays.as_frame(given.others, features, wanted)
            labels = given.labels
            if labels is not None:
                labels = pd.Series(_one_each(labels, len(frame), origin), name=given.label_name)
            part = self._from_table(frame, labels, origin)
            part.left_out |= {name: why for name, why in left_out.items() if name not in named}
            return part
        if source is not None and isinstance(source.features, dict):
            raise DataError(f"{source.origin} is a table, so `{self.role}` must be one too.")

        inputs = arrays.model_inputs(features, origin)
        table = self._label_table(given, len(inputs))
        cells = table.take(given.label_name)
        if source is None:
            stated_classes = isinstance(self.entry.file, Path) and self.entry.file.is_dir()
            labels = source_labels(cells, self.entry, stated_classes)
        else:
            assert isinstance(source.features, np.ndarray)
            arrays.check_same_shape(inputs, source.features.shape[1:], origin)
            labels = absent_labels(source.labels.classes, len(inputs))
            if given.labels is not None:
                labels = further_labels(cells, source.labels.classes)
        if self.role != "target" and not labels.known.all():
            inputs, labels = inputs[labels.known], with_labels_only(labels, cells)
        return Part(origin, inputs, labels, given.label_name, table.notes, left_out)

    def _label_table(self, given: _Arrays, rows: int) -> Table:
        labels = np.full(rows, np.nan) if given.labels is None else given.labels
        frame = pd.DataFrame({given.label_name: _one_each(labels, rows, given.origin)})
        table = replace(frame_table(frame, given.origin, self.entry.reading), notes=given.notes)
        check_has_rows(table)
        return table


def _one_each(labels: Any, rows: int, origin: str) -> Any:
    if labels.shape not in ((rows,), (rows, 1)):
        raise DataError(
            f"{origin} has {counted(rows, 'row')}, and labels of the shape {list(labels.shape)}. "
            "It needs one label for each row."
        )
    return labels.array if isinstance(labels, pd.Series) else np.asarray(labels).reshape(rows)
