"""The checks of a dataset."""

import re
from collections.abc import Iterator
from pathlib import PurePosixPath

import numpy as np
import pandas as pd

from dmharness.checks.suite import Breach, NotApplicable, Subject, Suite
from dmharness.checks.synthetic import EveryCloud, SquashedMeans
from dmharness.checks.training import short_cell
from dmharness.contracts.data import Data, Dataset, Rows
from dmharness.contracts.task import Split
from dmharness.data.files import MissingData, fingerprint, load_datasets

SUITE = Suite()


def load(dataset: type[Dataset], subject: Subject) -> Data:
    """Raises NotApplicable if files are absent, though not if they are wrong."""
    try:
        loaded = load_datasets([dataset], subject.data_dir, print, download=subject.download)
    except MissingData as error:
        causes = set(re.findall(r"cause: (.*)", str(error)))
        if causes == {"it is not in the data folder"} and not subject.download:
            raise NotApplicable(
                "its files are not at hand; give --data-dir or --download"
            ) from None
        mend = "State each file's address and the digest that `sha256sum FILE` prints."
        raise Breach(str(error), mend) from None
    return loaded[dataset.name].data


def _parts(data: Data) -> Iterator[tuple[str, Rows]]:
    for domain in data.domains:
        yield f"the training rows of '{domain.name}'", domain.train
        yield f"the test rows of '{domain.name}'", domain.test


@SUITE.check(
    "Give each DataFile a relative path and the digest that `sha256sum FILE` prints. `defaults` "
    'takes the keys "model" and "train", with values as in a spec.'
)
def declaration(subject: Subject) -> None:
    for file in subject.plugin.files:
        path = PurePosixPath(file.path)
        if path.is_absolute() or ".." in path.parts:
            raise Breach(f"the path '{path}' leads out of the data folder")
        if not re.fullmatch("[0-9a-f]{64}", file.sha256):
            raise Breach(f"the digest of '{path}' is not 64 lower-case hexadecimal digits")
    if unknown := subject.plugin.defaults.keys() - {"model", "train"}:
        raise Breach(f"`defaults` has the key '{min(unknown)}'")
    short_cell(SquashedMeans, EveryCloud, dataset=subject.plugin)


@SUITE.check(
    "Return Data(classes, Domain(name, Rows(features, labels), Rows(features, labels))), with a "
    "DataFrame or a finite array of features, and the same columns in every part."
)
def features_fit_together(subject: Subject) -> None:
    def layout(rows: Rows) -> object:
        if isinstance(rows.features, pd.DataFrame):
            numeric = set(rows.features.select_dtypes("number"))
            return {name: "numeric" if name in numeric else "text" for name in rows.features}
        return list(rows.features.shape[1:])

    data = load(subject.plugin, subject)
    for name, rows in _parts(data):
        if not 0 < len(rows.features) == len(rows.labels):
            raise Breach(f"{name} have {len(rows.features)} examples and {len(rows.labels)} labels")
        if layout(rows) != (first := layout(data.source.train)):
            raise Breach(f"{name} are laid out as {layout(rows)}, and the first part as {first}")
        if isinstance(rows.features, np.ndarray) and not np.isfinite(rows.features).all():
            raise Breach(f"{name} hold NaN or infinite values")


@SUITE.check(
    "Give labels as an int64 numpy array of indices into Data.classes, counted from 0. For "
    "regression, give finite floats and no classes."
)
def labels_fit_classes(subject: Subject) -> None:
    data = load(subject.plugin, subject)
    for name, rows in _parts(data):
        labels = rows.labels
        if not isinstance(labels, np.ndarray) or labels.ndim != 1:
            raise Breach(f"the labels of {name} are not a numpy array [n]")
        if not (labels.dtype == np.int64 if data.classes else labels.dtype.kind == "f"):
            raise Breach(f"the labels of {name} are {labels.dtype}")
        known = Split(np.empty(0, np.float32), labels, np.empty(0, np.int64)).labelled
        if not known.any() and rows is not data.source.train:
            continue
        fitting = np.isin(labels, range(len(data.classes))) if data.classes else np.isfinite(labels)
        if not fitting.all():
            raise Breach(
                f"{name} hold the label {labels[~fitting][0]}, with classes {data.classes}"
            )
    if len(np.unique(data.source.train.labels)) < 2:
        raise Breach("every training row has the same label")


@SUITE.check("Put each row in `train` or in `test`, never in both.")
def test_rows_are_unseen(subject: Subject) -> None:
    def digests(rows: Rows) -> "pd.Series[int]":
        if isinstance(rows.features, pd.DataFrame):
            return pd.util.hash_pandas_object(rows.features, index=False)
        return pd.Series([hash(row.tobytes()) for row in rows.features])

    for domain in load(subject.plugin, subject).domains:
        train = digests(domain.train)
        # Rows of a few coarse columns repeat by chance, as often within a part as across parts.
        chance, seen = train.duplicated(keep=False).mean(), digests(domain.test).isin(train).mean()
        if seen > chance + 0.2:
            raise Breach(f"{seen:.0%} of the test rows of '{domain.name}' are also training rows")


@SUITE.check("Seed any split or sample, as with numpy.random.default_rng(0).")
def same_rows_every_time(subject: Subject) -> None:
    if fingerprint(load(subject.plugin, subject)) != fingerprint(load(subject.plugin, subject)):
        raise Breach("two loads gave different rows")
