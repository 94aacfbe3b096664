"""The checks of a task, and of a dataset."""

import math
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import PurePosixPath

import numpy as np
import pandas as pd

from dmharness import records
from dmharness.checks import suite
from dmharness.checks.methods import Probe
from dmharness.checks.rehearsal import Breach, Setting, Subject
from dmharness.checks.suite import check
from dmharness.contracts.data import Data, Domain, Rows, is_labelled
from dmharness.contracts.method import Conditions, Need
from dmharness.contracts.task import Batch
from dmharness.data.files import fingerprint
from dmharness.execution import scoring


@check(
    "task",
    "Split with dmharness.data.splitting: the seeds of a stack must agree on every shape, and "
    "each split needs float32 inputs and rows of every group. Raise DataError for unfit data.",
)
def splits_stack(subject: Subject) -> None:
    first, second = map(subject.rehearsals[0].prepare, (0, 1))
    # Folds of whole entities, or forward in time, differ in size through no fault of the task.
    may_be_uneven = any(each.train.is_constrained for each in subject.rehearsals[0].data.domains)
    for name in ("train", "validation", "test"):
        splits = getattr(first, name), getattr(second, name)
        groups = first.groups_in(name)
        for split in splits:
            if split.inputs.dtype != np.float32 or not np.isfinite(split.inputs).all():
                raise Breach(f"the {name} inputs are not all finite and float32")
            if set(split.groups.tolist()) != set(range(len(groups))):
                raise Breach(f"the {name} groups are not the indices of {groups}")
        sizes = [(split.inputs.shape, np.bincount(split.groups).tolist()) for split in splits]
        if sizes[0] != sizes[1] and not may_be_uneven:
            raise Breach(f"two seeds give {name} shapes and group sizes {sizes[0]} and {sizes[1]}")


@check("task", "Fit encodings on training rows, and take validation rows from `train` alone.")
def test_rows_stay_out(subject: Subject) -> None:
    def redrawn(domain: Domain) -> Domain:
        count = len(domain.test.labels)
        rows = np.random.default_rng(0).integers(count, size=count)
        return replace(domain, test=domain.test.take(rows))

    rehearsal = subject.rehearsals[0]
    data = rehearsal.data
    changed = replace(
        data,
        source=redrawn(data.source),
        target=data.target and redrawn(data.target),
        others=tuple(map(redrawn, data.others)),
    )
    usual, again = rehearsal.prepare(0), rehearsal.prepare(0)
    if not np.array_equal(usual.train.inputs, again.train.inputs):
        raise Breach("one seed gave two splits", "Make every random choice from `seed`.")
    other = rehearsal.prepare(0, changed)
    for name in ("train", "validation"):
        for part in ("inputs", "labels", "groups"):
            first, second = (getattr(getattr(problem, name), part) for problem in (usual, other))
            if not np.array_equal(first, second, equal_nan=True):
                raise Breach(f"other test rows gave other {name} {part}")


def _verify_clouds(conditions: Conditions, batch: Batch) -> None:
    if not conditions or not all(isinstance(c, list | tuple) and len(c) > 1 for c in conditions):
        raise Breach("the clouds are not a list of conditions, each a list of two or more clouds")
    for clouds in conditions:
        for cloud in clouds:
            shape = cloud.points.shape
            if len(shape) != 3 or shape[::2] != (len(batch.logits), clouds[0].points.shape[2]):
                raise Breach(f"a cloud's points are {list(shape)}, not [R, n, d] with one d")
            if cloud.weights is not None and (cloud.weights.sum(1) - 1).abs().max() > 1e-3:
                raise Breach("a cloud's weights do not sum to 1 in each replica")
            if Need.POSTERIOR in batch.needs and cloud.posterior is None:
                raise Breach("it offers Need.POSTERIOR, but a cloud has no posterior")
            if Need.CLASSES in batch.needs and (cloud.probs is None or cloud.beliefs is None):
                raise Breach("it offers Need.CLASSES, but a cloud lacks probs or beliefs")


@check(
    "task",
    "Return [[a Cloud for each group] for each condition]. batch.latent_clouds() and "
    "batch.with_classes() fill in what `offers` promises.",
)
def clouds_as_offered(subject: Subject) -> None:
    probe = Probe(subject.rehearsals[-1])
    _verify_clouds(probe.clouds(), probe.batch)


@check(
    "task",
    "Define null_clouds, to return clouds like those of `clouds` that differ by chance alone. "
    "A spec that gives a slack `delta` needs them.",
)
def null_clouds_exist(subject: Subject) -> None:
    probe = Probe(subject.rehearsals[-1])
    null = probe.trainer.task.null_clouds(probe.batch, probe.term.noise)
    _verify_clouds(null, replace(probe.batch, needs=probe.batch.needs - {Need.POSTERIOR}))


@check("task", "Make the clouds' points or weights from batch.latent or batch.logits, undetached.")
def differs_from_weight_0(subject: Subject) -> None:
    suite.verify_weight_has_effect(subject.rehearsals[0])


@check(
    "task",
    "Return a finite float from `score`, and from `metrics` a number for each of `columns`. "
    "Describe the score in `selection_rule`, and each extra row in `references`.",
)
def scores_and_metrics(subject: Subject) -> None:
    rehearsal = subject.rehearsals[0]
    task, problem, fitted = rehearsal.task, rehearsal.problem, rehearsal.fit()
    splits = fitted.predictions[0], fitted.predictions[1]
    if not (task.columns_for(problem) and task.selection_rule().strip()):
        raise Breach("`columns` or the selection rule is empty")
    if taken := task.metrics(*splits).keys() & {*records.CELL_COLUMNS, *records.RUN_COLUMNS}:
        raise Breach(f"the metric '{min(taken)}' is a column of every run", "Give it another name.")
    row = scoring.scores(task, problem, *splits) | scoring.intrinsic(task, *splits)
    if not math.isfinite(float(row["selection_score"])):
        raise Breach(f"the score is {row['selection_score']}")
    for column in task.columns_for(problem):
        if not isinstance(row.get(column.name), int | float | np.number):
            raise Breach(f"`metrics` gives no number for the column '{column.name}'")
    extra = {*task.reference_metrics(*splits), *task.oracle_data(rehearsal.data)}
    if unlisted := extra - task.references_for(problem).keys():
        raise Breach(f"the row '{min(unlisted)}' is not in `references`")


def _parts(data: Data) -> Iterator[tuple[str, Rows]]:
    for domain in data.domains:
        yield f"the training rows of '{domain.name}'", domain.train
        yield f"the test rows of '{domain.name}'", domain.test


@check(
    "dataset",
    "Give each DataFile a relative path and the digest that `sha256sum FILE` prints. `defaults` "
    'takes the keys "model" and "train", with values as in a spec.',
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
    subject.plan(Setting("its defaults", subject.plugin))


@check(
    "dataset",
    "Return Data(classes, Domain(name, Rows(features, labels), Rows(features, labels))), with a "
    "DataFrame or a finite array of features, and the same columns in every part.",
)
def features_fit_together(subject: Subject) -> None:
    def layout(rows: Rows) -> object:
        if isinstance(rows.features, pd.DataFrame):
            numeric = set(rows.features.select_dtypes("number"))
            return {name: "numeric" if name in numeric else "text" for name in rows.features}
        return list(rows.features.shape[1:])

    data = subject.load(subject.plugin)
    for name, rows in _parts(data):
        if not 0 < len(rows.features) == len(rows.labels):
            raise Breach(f"{name} have {len(rows.features)} examples and {len(rows.labels)} labels")
        if layout(rows) != (first := layout(data.source.train)):
            raise Breach(f"{name} are laid out as {layout(rows)}, and the first part as {first}")
        if isinstance(rows.features, np.ndarray) and not np.isfinite(rows.features).all():
            raise Breach(f"{name} hold NaN or infinite values")


@check(
    "dataset",
    "Give labels as an int64 numpy array of indices into Data.classes, counted from 0. For "
    "regression, give finite floats and no classes.",
)
def labels_fit_classes(subject: Subject) -> None:
    data = subject.load(subject.plugin)
    for name, rows in _parts(data):
        labels = rows.labels
        if not isinstance(labels, np.ndarray) or labels.ndim != 1:
            raise Breach(f"the labels of {name} are not a numpy array [n]")
        if not (labels.dtype == np.int64 if data.classes else labels.dtype.kind == "f"):
            raise Breach(f"the labels of {name} are {labels.dtype}")
        if not is_labelled(labels).any() and rows is not data.source.train:
            continue
        fitting = np.isin(labels, range(len(data.classes))) if data.classes else np.isfinite(labels)
        if not fitting.all():
            raise Breach(
                f"{name} hold the label {labels[~fitting][0]}, with classes {data.classes}"
            )
    if len(np.unique(data.source.train.labels)) < 2:
        raise Breach("every training row has the same label")


@check("dataset", "Put each row in `train` or in `test`, never in both.")
def test_rows_are_unseen(subject: Subject) -> None:
    def digests(rows: Rows) -> "pd.Series[int]":
        if isinstance(rows.features, pd.DataFrame):
            return pd.util.hash_pandas_object(rows.features, index=False)
        return pd.Series([hash(row.tobytes()) for row in rows.features])

    for domain in subject.load(subject.plugin).domains:
        train = digests(domain.train)
        # Rows of a few coarse columns repeat by chance, as often within a part as across parts.
        chance, seen = train.duplicated(keep=False).mean(), digests(domain.test).isin(train).mean()
        if seen > chance + 0.2:
            raise Breach(f"{seen:.0%} of the test rows of '{domain.name}' are also training rows")


@check("dataset", "Seed any split or sample, as with numpy.random.default_rng(0).")
def same_rows_every_time(subject: Subject) -> None:
    if fingerprint(subject.load(subject.plugin)) != fingerprint(subject.load(subject.plugin)):
        raise Breach("two loads gave different rows")
