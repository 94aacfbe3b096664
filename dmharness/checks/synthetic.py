"""Small datasets, a task and a method of the checks' own, on which plugins are tried."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import ClassVar, Literal

import numpy as np
import pandas as pd
import torch
from scipy.special import expit
from torch import Tensor
from torch.nn import functional

from dmharness.contracts.data import UNLABELLED, Data, Dataset, Domain, Rows
from dmharness.contracts.method import Cloud, Conditions, Need, PairwiseMethod
from dmharness.contracts.task import Batch, Metrics, Predictions, Problem, Task
from dmharness.data.splitting import encoded_splits, validation_mask
from dmharness.records import Column

ROWS_OF_LAST_GROUP = 17
"""Fewer than a group's share of a batch, so that the clouds differ in size."""


class TwoClasses(Dataset):
    """A table with two groups, in a source and in a shifted target."""

    name = "synthetic-classes"
    cuts: tuple[float, ...] = (0.5,)
    """The values of a real outcome at which the next class begins."""
    other_shifts: tuple[float, ...] = ()
    """The shift of each further domain."""

    def load(self, paths: Mapping[str, Path]) -> Data:
        generator = np.random.default_rng(0)

        def rows(count: int, shift: float) -> Rows:
            second = generator.random(count) < 0.5
            values = generator.normal(size=(count, 3)) + np.outer(second, [0, 2, 1]) + shift
            table = pd.DataFrame(values, columns=["a", "b", "c"])
            table["sex"] = np.where(second, "male", "female")
            outcome = 2 * values[:, 0] + second + generator.logistic(size=count)
            return Rows(table, np.digitize(outcome, self.cuts) if self.cuts else outcome)

        classes = tuple(map(str, range(len(self.cuts) + 1))) if self.cuts else ()
        source = Domain("source", rows(400, 0), rows(120, 0))
        target = Domain("target", rows(400, 0.5), rows(120, 0.5))
        others = (Domain(f"at {by}", rows(400, by), rows(120, by)) for by in self.other_shifts)
        return Data(classes, source, target, tuple(others))


class ThreeDomains(TwoClasses):
    name, other_shifts = "synthetic-three-domains", (-0.5,)


class FourClasses(TwoClasses):
    name, cuts = "synthetic-four-classes", (-1.5, 0.5, 2.5)


class RealLabels(TwoClasses):
    name, cuts = "synthetic-regression", ()


class Scores(Dataset):
    """The logits of an overconfident model of four classes."""

    name, is_scores = "synthetic-scores", True

    def load(self, paths: Mapping[str, Path]) -> Data:
        generator = np.random.default_rng(0)
        logits = generator.normal(size=(520, 4)).astype(np.float32)
        rows = Rows(4 * logits, (2 * logits + generator.gumbel(size=logits.shape)).argmax(1))
        train, test = rows.take(np.arange(400)), rows.take(np.arange(400, 520))
        return Data(tuple("abcd"), Domain("source", train, test), is_scores=True)


class EveryCloud(Task):
    """Gives a method each kind of cloud that the contract allows."""

    name = "synthetic"
    replayable = True
    columns = (Column(name="accuracy", title="Accuracy", better="higher"),)
    defaults: ClassVar = {"model": {"latent": 5}}

    class Options(Task.Options):
        site: Literal["latent", "logit", "forecast"] = "latent"
        input_shape: tuple[int, ...] = (6,)
        groups: Literal[2, 3] = 2
        unlabelled: bool = False
        """Whether the last group has no labels, like the target of an adaptation."""

    def __init__(self, options: Sequence[Options], device: torch.device) -> None:
        super().__init__(options, device)
        self.options = options[0]

    def offers(self) -> frozenset[Need]:
        return frozenset(Need if self.options.site == "latent" else [Need.CLASSES])

    def selection_rule(self) -> str:
        return "the highest validation accuracy"

    def prepare(self, data: Data, seed: int, validation_fraction: float) -> Problem:
        shape, last = self.options.input_shape, self.options.groups - 1
        mixing = np.random.default_rng(0).normal(size=(3, math.prod(shape))) / 2
        parts, groups = [], []
        for rows in (data.source.train, data.source.test):
            if data.is_scores:
                parts.append(rows)
                groups.append(np.arange(len(rows.labels)) % self.options.groups)
                continue
            table = pd.DataFrame(rows.features)
            inputs = expit(table[["a", "b", "c"]].to_numpy() @ mixing).astype(np.float32)
            groups.append(np.where(table["sex"] == "male", 1 + table.index % last, 0))
            hidden = (groups[-1] == last) & self.options.unlabelled
            labels = np.where(hidden, UNLABELLED, rows.labels)
            parts.append(Rows(inputs.reshape(-1, *shape), labels))
        held_out = validation_mask(groups[0], validation_fraction, seed)
        (train, validation, test), encoder = encoded_splits(
            Domain("source", *parts), held_out, groups=(groups[0], groups[1])
        )
        kept = (train.groups < last) | (np.cumsum(train.groups == last) <= ROWS_OF_LAST_GROUP)
        splits, names = (train.where(kept), validation, test), tuple(map(str, range(last + 1)))
        return Problem(*splits, len(data.classes), names, encoder=encoder, grouping={})

    def clouds(self, batch: Batch) -> Conditions:
        if self.options.site == "latent":
            return [batch.with_classes(batch.latent_clouds(), labelled=[0])]
        if self.options.site == "logit":
            return [batch.with_classes([Cloud(part) for part in batch.by_group(batch.probs)])]
        count, classes = batch.logits.shape[1:]
        rows = torch.arange(count, device=self.device)

        def labelled(labels: Tensor) -> Tensor:
            codes = functional.one_hot(labels, classes)
            return torch.cat([batch.inputs / 4, codes * 0.7], 2)

        guesses = [labelled(torch.full_like(batch.labels, label)) for label in range(classes)]
        forecast = Cloud(
            torch.stack(guesses, 2).flatten(1, 2),
            batch.probs.flatten(1) / count,
            rows[:, None].expand(-1, classes).flatten(),
        )
        truth = Cloud(labelled(batch.labels), rows=rows)
        if Need.CLASSES not in batch.needs:
            return [[forecast, truth]]
        probs = batch.probs.detach()
        pairs = (
            (forecast, probs[:, :, None].expand(-1, -1, classes, -1).flatten(1, 2)),
            (truth, probs),
        )
        return [[replace(cloud, probs=own, beliefs=own) for cloud, own in pairs]]

    def score(self, validation: Predictions) -> float:
        return float(np.mean(validation.logits.argmax(1) == validation.labels))

    def metrics(self, validation: Predictions, test: Predictions) -> Metrics:
        return {"accuracy": self.score(test)}


class SquashedMeans(PairwiseMethod):
    """A smooth penalty, so that any roughness in training is the task's or the model's."""

    name = "squashed-means"
    replayable = True

    def between(self, first: Cloud, second: Cloud) -> Tensor:
        gap = first.mean(first.points.tanh()) - second.mean(second.points.tanh())
        return gap.square().sum(1)
