"""The dataset contract: files with digests, and the rows read from them."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from dmharness.preprocessing.vectors import Modality

UNLABELLED = -1


def is_labelled(labels: NDArray[Any]) -> NDArray[np.bool_]:
    return np.asarray(~np.isnan(labels) if labels.dtype.kind == "f" else labels != UNLABELLED)


@dataclass(frozen=True)
class Rows:
    """Examples as published, before any fitted preprocessing."""

    features: pd.DataFrame | NDArray[Any]
    """A table of numeric and categorical columns, float32 vectors [n, d], or float32 images
    [n, c, h, w] in 0..1. Values may be missing."""
    labels: NDArray[Any]
    """int64 indices into `Data.classes`, or float64 values if there are no classes.

    A row of a target whose label nobody has holds UNLABELLED, or NaN if there are no classes.
    """
    entities: NDArray[np.int64] | None = None
    """Rows with the same number, such as one patient's, stay on one side of every split."""
    times: NDArray[np.float64] | None = None
    """If these are given, validation rows are later than the rows that are trained on."""
    weights: NDArray[np.float64] | None = None
    """Positive numbers, such as survey weights, by which rows count in training and in metrics."""

    @property
    def is_constrained(self) -> bool:
        """Whether entities or times keep these rows from being split one by one."""
        return self.entities is not None or self.times is not None

    def take(self, rows: NDArray[Any]) -> "Rows":
        """Return the rows at these positions or under this mask, with all that is known of them."""
        features = self.features
        optional: tuple[Any, ...] = self.entities, self.times, self.weights
        return Rows(
            features.iloc[rows] if isinstance(features, pd.DataFrame) else features[rows],
            self.labels[rows],
            *(each if each is None else each[rows] for each in optional),
        )


@dataclass(frozen=True)
class Domain:
    """One population. Validation rows are taken from `train`; `test` is the same for every seed."""

    name: str
    train: Rows
    test: Rows


@dataclass(frozen=True)
class Data:
    """A loaded dataset. Of two classes the second is the positive one; none means regression."""

    classes: tuple[str, ...]
    source: Domain
    target: Domain | None = None
    others: tuple[Domain, ...] = ()
    """Further domains, from which a task may take its sources and its target."""
    reading: Mapping[str, Any] = field(default_factory=dict)
    """For a user's own data, the schema as JSON. A saved model reads new files by it."""
    media: Mapping[str, Modality] = field(default_factory=dict)
    """The columns that hold free text, or absolute paths of photographs. A backbone reads them."""
    is_scores: bool = False
    """Whether the features are another model's logits [n, classes], in the order of `classes`."""

    @property
    def domains(self) -> tuple[Domain, ...]:
        return (self.source, *([self.target] if self.target else []), *self.others)


@dataclass(frozen=True)
class DataFile:
    """A file that a dataset reads."""

    path: str
    """Where it lies inside the data folder, with forward slashes."""
    sha256: str
    """The publisher's digest. A download must match it."""
    url: str | None = None
    bundled: Path | None = None
    """A copy that comes with the plugin. It is used as it is, and nothing is downloaded."""
    other_copies: Mapping[str, str] = field(default_factory=dict)
    """Digest and description of each other copy that is accepted when it is already on disk."""
    members: tuple[str, ...] = ()
    """If `url` is a zip archive, the file's name in it, after those of any nested archives.

    `sha256` is then the digest of that member.
    """
    mirrors: tuple[str, ...] = ()
    """Further addresses of what `url` gives. They are tried in turn if it fails."""
    pattern: str | None = None
    """If this is given, as in `*/*.jpg`, then `path` is a folder of the files that match it.

    `sha256` is then the digest of what `sha256sum` prints for those files, sorted by their paths in
    the folder. `url` is a zip archive, and the last of `members` names the folder in it.
    """


class Dataset(ABC):
    """A named source of data. The core finds, downloads and checks `files` before `load`."""

    name: ClassVar[str]
    credit: ClassVar[str] = ""
    defaults: ClassVar[Mapping[str, Mapping[str, object]]] = {}
    """Values under "model" and "train" that suit this data. They override the task's."""
    files: ClassVar[tuple[DataFile, ...]] = ()
    is_scores: ClassVar[bool] = False
    """`Data.is_scores`, for what must be settled before the data is read."""
    absent_columns: ClassVar[Mapping[str, str]] = {}
    """Columns that users expect and the data lacks, each with what to tell whoever names it."""
    domains: ClassVar[tuple[str, ...]] = ()
    """The names of its domains, if it has several. `pairs: all` needs them before it is read."""

    @classmethod
    def domain_names(cls) -> tuple[str, ...]:
        return cls.domains

    @abstractmethod
    def load(self, paths: Mapping[str, Path]) -> Data:
        """Read the data. `paths` maps each `DataFile.path` to a checked, read-only file."""
