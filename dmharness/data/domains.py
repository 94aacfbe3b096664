"""What tasks with several domains share: choosing the sources and the target, and their rows."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Annotated

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from pydantic import Field
from scipy.spatial.distance import jensenshannon

from dmharness.contracts.data import UNLABELLED, Data, Domain, Rows, is_labelled
from dmharness.contracts.options import Options
from dmharness.contracts.task import Predictions, Split
from dmharness.data.own.entry import Text as Text
from dmharness.data.splitting import encoded_splits, hold_out
from dmharness.errors import DataError, suggest
from dmharness.preprocessing.preprocessors import ArrayPreprocessor, Preprocessor, blocks
from dmharness.records import Column

TARGET_ACCURACY = Column(name="target_accuracy", title="Target accuracy", better="higher")
SOURCE_ACCURACY = Column(name="source_accuracy", title="Source accuracy", better="higher")

MIN_LABELS_TO_SELECT = 5
MIN_LABELS_TO_TRAIN_PER_CLASS = 10
"""With fewer target labels than these, an oracle would be no upper bound, and is left out."""


class DomainOptions(Options):
    """Options of a task that learns from some domains and is tested on another."""

    source: Text | Annotated[tuple[Text, ...], Field(min_length=1)] | None = None
    """A domain, or a list of several to learn from together. Each task has its own default."""
    target: Text | None = None
    """The domain to test on."""

    @property
    def sources(self) -> tuple[str, ...]:
        return (self.source,) if isinstance(self.source, str) else self.source or ()

    @property
    def site(self) -> str:
        """The pair of domains, which tells this table's name from the default pair's."""
        roles = {"from": "+".join(self.sources), "to": self.target}
        return "-".join(f"{word}-{names}" for word, names in roles.items() if names)


@dataclass(frozen=True)
class Transfer(Data):
    """Data whose roles are settled: every domain but the target is a labelled source."""

    target: Domain
    oracle_of: "Transfer | None" = None
    """The true data, if the source's training rows here are the target's, with their labels."""

    @property
    def is_oracle(self) -> bool:
        return self.oracle_of is not None

    @property
    def sources(self) -> tuple[Domain, ...]:
        return (self.source, *self.others)

    @property
    def as_one_source(self) -> Data:
        """The data with its sources pooled. A default metric follows their labels alone, and
        the oracle must decide by the same metric as the rows that it is set against."""
        return replace(self, source=pooled((self.oracle_of or self).sources), others=())

    @property
    def names(self) -> tuple[str, str]:
        """For `Problem.domains`."""
        return "+".join(source.name for source in self.sources), self.target.name


def choose(data: Data, sources: Sequence[str], target: str | None) -> Transfer:
    """Settle the roles. The default target is the dataset's, and the sources are the others."""
    if isinstance(data, Transfer):
        return data
    if not data.classes:
        raise DataError(
            "the task needs classes, and this dataset's label is a real number. "
            "Cut it into levels, or use it for calibration"
        )
    if len(data.domains) < 2:
        raise DataError("the task needs a source and a target domain, and there is only one")
    by_name = {domain.name: domain for domain in data.domains}
    if len(by_name) < len(data.domains):
        raise DataError("two of the dataset's domains have the same name")
    if target is None:
        if data.target is None:
            raise DataError(f"the dataset names no target. Set `target` to one of {list(by_name)}")
        target = data.target.name
    for option, name in [("target", target), *(("source", name) for name in sources)]:
        named(data, option, name)
    if target in sources:
        raise DataError(
            f"'{target}' is both a source and the target. Set `target` to another domain"
        )
    # In the dataset's order, so that the order of the list cannot change a result.
    first, *others = (
        _source(domain, by_name[target])
        for name, domain in by_name.items()
        if name != target and (name in sources or not sources)
    )
    chosen = replace(
        Transfer(**vars(data)), source=first, target=by_name[target], others=(*others,)
    )
    if len(np.unique(np.concatenate([source.train.labels for source in chosen.sources]))) < 2:
        raise DataError("the training rows of the source hold one class only")
    return chosen


def named(data: Data, option: str, name: str) -> Domain:
    by_name = {domain.name: domain for domain in data.domains}
    if name not in by_name:
        raise DataError(f"{option}: there is no domain '{name}'. {suggest(name, by_name)}")
    return by_name[name]


def shifted(data: Data, options: DomainOptions) -> tuple[Domain, tuple[str, str]]:
    """Return the sources' training rows beside the target's test rows, and `Problem.domains`.

    Without a source, the dataset's first domain is taken. Without a target, the sources are.
    """
    if not options.site:
        return data.source, ("", "")
    sources = [named(data, "source", name) for name in sorted({*options.sources})] or [data.source]
    tested = pooled(sources) if options.target is None else named(data, "target", options.target)
    trained, test = pooled([_source(each, tested) for each in sources]), labelled(tested.test)
    if not len(test.labels):
        raise DataError(f"'{tested.name}' has no labelled test rows, so nothing can be measured")
    names = ("", "") if tested.name == trained.name else (trained.name, tested.name)
    return Domain(trained.name, trained.train, test), names


def target_trained(chosen: Transfer) -> dict[str, Data]:
    """Return the data of the oracle that trains on the target's labels, if there are enough."""
    train = labelled(chosen.target.train)
    enough = MIN_LABELS_TO_TRAIN_PER_CLASS * max(2, len(np.unique(train.labels)))
    if len(train.labels) < enough or (chosen.target.test.labels == UNLABELLED).all():
        return {}
    # The true sources stay as the source's test rows, so both columns keep their meaning.
    source = replace(pooled(chosen.sources), train=train)
    return {"target-trained": replace(chosen, source=source, others=(), oracle_of=chosen)}


def source_splits(
    sources: Sequence[Domain], validation_fraction: float, seed: int, *, centre: bool = False
) -> tuple[Sequence[Split], Preprocessor]:
    """Return the three splits, with a group for each source, and the encoder fitted on them.

    With `centre`, each source is encoded around the mean of its own training rows.
    """
    masks = [hold_out(s.train, s.train.labels, validation_fraction, seed) for s in sources]
    numbers = np.arange(len(sources))
    groups = (
        numbers.repeat([len(source.train.labels) for source in sources]),
        numbers.repeat([len(source.test.labels) for source in sources]),
    )
    splits, encoder = encoded_splits(pooled(sources), np.concatenate(masks), groups=groups)
    if not centre:
        return splits, encoder
    by_source = []
    for group, (source, held_out) in enumerate(zip(sources, masks, strict=True)):
        own = centred(encoder, splits[0].where(splits[0].groups == group))
        by_source.append(encoded_splits(source, held_out, groups=group, encoder=own)[0])
    return [Split.joined(parts) for parts in zip(*by_source, strict=True)], encoder


def centred(encoder: Preprocessor, encoded: Split) -> Preprocessor:
    """Return the encoder, shifted so that these rows, which it encoded, would have a mean of 0."""
    if not isinstance(encoder, ArrayPreprocessor) or len(encoder.shape) != 1:
        kind = "images" if isinstance(encoder, ArrayPreprocessor) else "a table"
        raise DataError(f"`centre_domains` needs an array of feature vectors, and not {kind}")
    inputs, (mean, deviation) = (
        encoded.inputs,
        map(encoder.arrays.__getitem__, ("mean", "deviation")),
    )
    parts = blocks(len(inputs), *encoder.shape)
    shift = sum(np.asarray(inputs[part]).sum(0, np.float64) for part in parts) / len(inputs)
    # A constant column has an infinite deviation, and its input is already 0.
    own = mean + shift * np.where(np.isfinite(deviation), deviation, 0)
    return replace(encoder, arrays={**encoder.arrays, "mean": own.astype(mean.dtype)})


def encoded_whole(rows: Rows, group: int, encoder: Preprocessor) -> Split:
    """Encode rows as one split, whatever their entities and times."""
    none = np.arange(0)
    # Test rows are never divided, so these go in as the test rows of an otherwise empty domain.
    domain = Domain("", replace(rows.take(none), entities=none, times=None), rows)
    return encoded_splits(domain, none.astype(np.bool_), groups=group, encoder=encoder)[0][2]


def target_columns(columns: Sequence[Column], inline: Callable[[str], str]) -> tuple[Column, ...]:
    """Title these columns as the target's, and put the source accuracy second.

    `inline` fits a title into a sentence, as `dmharness.reporting.inline` does.
    """
    first, *rest = (
        TARGET_ACCURACY
        if each.name == "accuracy"
        else each.model_copy(update={"title": f"Target {inline(each.title)}"})
        for each in columns
    )
    return first, SOURCE_ACCURACY, *rest


def facts(source: Split, target: Split, classes: int) -> dict[str, float]:
    """Return what reports say about the labels of these test rows."""
    known = target.labels[target.labelled]
    found = {"labelled_target_rows": float(len(known))}
    if len(known):
        counts = [np.bincount(labels, minlength=classes) for labels in (source.labels, known)]
        found["label_js_distance"] = float(jensenshannon(*counts, base=2))
    return found


def in_target(predictions: Predictions) -> NDArray[np.bool_]:
    """Mark the target's rows in a split that has some. The target is the last group."""
    return np.asarray(predictions.groups == predictions.groups.max())


def source_rows(predictions: Predictions) -> Predictions:
    return predictions.where(~in_target(predictions))


def labelled_target_rows(predictions: Predictions) -> Predictions:
    return predictions.where(in_target(predictions) & predictions.labelled)


def accuracy(rows: Predictions) -> float:
    return rows.decision.value(rows, "accuracy") if len(rows.labels) else math.nan


def decision_score(rows: Predictions) -> float:
    """Return the metric that decisions are judged by, signed so that higher is better."""
    return rows.decision.column.sign * rows.decision.value(rows) if len(rows.labels) else math.nan


def labelled(rows: Rows) -> Rows:
    known = is_labelled(rows.labels)
    return rows if known.all() else rows.take(known)


def pooled(domains: Sequence[Domain]) -> Domain:
    """Concatenate the rows of these domains."""
    if len(domains) == 1:
        return domains[0]
    train, test = joined([d.train for d in domains]), joined([d.test for d in domains])
    return Domain("+".join(domain.name for domain in domains), train, test)


def joined(parts: Sequence[Rows]) -> Rows:
    """Concatenate rows that share no entity."""
    labels = np.concatenate([part.labels for part in parts])
    tables = [part.features for part in parts if isinstance(part.features, pd.DataFrame)]
    features = (
        pd.concat(tables, ignore_index=True)
        if tables
        else np.concatenate([part.features for part in parts])
    )
    times = [part.times for part in parts if part.times is not None]
    entities = None
    if any(part.entities is not None for part in parts):
        # Each domain numbers its own entities, so the numbers are interleaved to stay apart.
        own = (np.arange(len(p.labels)) if p.entities is None else p.entities for p in parts)
        entities = np.concatenate([each * len(parts) + i for i, each in enumerate(own)])
    weights = None
    if any(part.weights is not None for part in parts):
        each = (np.ones(len(p.labels)) if p.weights is None else p.weights for p in parts)
        weights = np.concatenate([*each])
    when = np.concatenate(times) if len(times) == len(parts) else None
    return Rows(features, labels, entities, when, weights)


def _source(domain: Domain, target: Domain) -> Domain:
    own, targets = _layout(domain.train), _layout(target.train)
    if own != targets:
        differing = ", ".join(sorted(own ^ targets))
        raise DataError(f"'{domain.name}' and '{target.name}' differ in their inputs: {differing}")
    source = replace(domain, train=labelled(domain.train), test=labelled(domain.test))
    if not len(source.train.labels):
        raise DataError(
            f"'{domain.name}' has no labels, so it cannot be a source. Set `source` to others"
        )
    return source


def _layout(rows: Rows) -> set[str]:
    if isinstance(rows.features, pd.DataFrame):
        return {f"column '{name}'" for name in rows.features}
    return {f"shape {list(rows.features.shape[1:])}"}
