"""The Dataset classes of a spec's own data: one for each distinct entry, under a safe name."""

import os
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Literal, get_origin

from dmharness.contracts.data import Dataset
from dmharness.contracts.options import Options
from dmharness.data.own.dataset import own_dataset
from dmharness.data.own.entry import COMPRESSED, IN_MEMORY, OwnData

LONGEST_NAME = 40


class OwnDatasets:
    def __init__(self, folder: Path, installed: Collection[str]) -> None:
        """Paths are taken from `folder`. No dataset gets a name among the `installed`."""
        self.folder = folder
        self._installed = {name.casefold() for name in installed}
        self._names: set[str] = set()
        self._repeats: Counter[str] = Counter()
        self._made: dict[str, tuple[type[Dataset], set[str]]] = {}

    def dataset(self, written: OwnData, options: Options, backbone: bool) -> type[Dataset]:
        """Any free text among the task's options may name a column, which is then kept.

        For a `backbone`, photographs stay files, and columns of paths and of free text are kept.
        """
        entry = written.within(self.folder)
        identity = repr([backbone, *(_identity(value) for _, value in entry)])
        if identity not in self._made:
            needed: set[str] = set()
            made = own_dataset(self._new_name(entry), entry, needed, backbone=backbone)
            self._made[identity] = made, needed
        dataset, needed = self._made[identity]
        for key, info in type(options).model_fields.items():
            if get_origin(info.annotation) is not Literal:
                needed.update(_texts(getattr(options, key)))
        return dataset

    def _new_name(self, entry: OwnData) -> str:
        file = entry.file if isinstance(entry.file, Path) else Path()
        whole = file.stem if file.suffix.lower() in COMPRESSED else file.name
        # What `Path.stem` makes of leading dots depends on the version of Python.
        stem = entry.name or whole.rpartition(".")[0] or whole
        letters = "".join(
            c for c in unicodedata.normalize("NFKD", stem) if not unicodedata.combining(c)
        )
        stem = re.sub(r"[^A-Za-z0-9_-]+", "_", letters)[:LONGEST_NAME].strip("_-") or "data"
        # Reports would take a file adult.csv for the published Adult.
        stem += "-own" if stem.casefold() in self._installed else ""
        name = stem
        while name.casefold() in self._names or name.casefold() in self._installed:
            self._repeats[stem] += 1
            name = f"{stem}-{self._repeats[stem] + 1}"
        self._names.add(name.casefold())
        return name


def _identity(value: object) -> object:
    if isinstance(value, tuple):
        return [_identity(item) for item in value]
    if isinstance(value, Path):
        return os.path.abspath(value)
    return id(value) if isinstance(value, IN_MEMORY) else value


def _texts(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item)
