"""The task contract: which rows form groups, what is matched, and how a model is judged."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.special import softmax
from torch import Tensor, nn
from torch.nn import functional

from dmharness.contracts import options as base
from dmharness.contracts.data import UNLABELLED as UNLABELLED, Data, Dataset, is_labelled
from dmharness.contracts.decision import Decision
from dmharness.contracts.method import Cloud, Conditions, Need, Posterior, Setup, shuffled
from dmharness.preprocessing.lazy import Inputs, LazyInputs, concatenate
from dmharness.preprocessing.preprocessors import Preprocessor
from dmharness.preprocessing.vectors import MediaColumn
from dmharness.records import Column
from dmharness.training.layers import gaussian_log_density
from dmharness.training.randomness import Randomness

Metrics = dict[str, float | str]
"""Columns of results.csv. Text holds a curve as JSON; NaN is a value that is undefined."""


@dataclass(frozen=True)
class Columns:
    """The columns of a table before they were encoded, which is the form that suits trees."""

    values: Inputs
    """[n, columns], with NaN where missing. A category is its number, or -1 if it is too rare."""
    categorical: tuple[bool, ...]
    encoded: Inputs
    """The inputs that they became. If a task replaces those, these columns are no longer used."""


@dataclass(frozen=True)
class Media:
    """The photographs and the texts behind a split's inputs, which fine-tuning reads again."""

    columns: tuple[MediaColumn, ...]
    encoded: Inputs
    """As in `Columns`."""


@dataclass(frozen=True)
class Split:
    """Encoded rows."""

    inputs: Inputs
    """[n, features] or [n, channels, height, width]. A large dataset's are encoded on demand: they
    have a length and a shape, and `np.asarray(inputs[rows])` is an array either way."""
    labels: NDArray[Any]  # [n], int64 or for regression float32; UNLABELLED or NaN if unknown
    groups: NDArray[np.int64]  # [n], indices into Problem.groups
    strata: NDArray[np.int64] | None = None
    """[n]: a batch holds equally many rows of each. Without it, of each group. A stratum is
    labelled throughout or not at all."""
    weights: NDArray[np.float64] | None = None  # [n], as in Rows
    units: NDArray[np.int64] | None = None
    """[n]: a number for each independent unit, which is a row or its entity, whatever the seed."""
    columns: Columns | None = None
    media: Media | None = None

    @property
    def labelled(self) -> NDArray[np.bool_]:
        return is_labelled(self.labels)

    @property
    def finite(self) -> bool:
        # An encoder refuses infinite values and fills in missing ones.
        return isinstance(self.inputs, LazyInputs) or bool(np.isfinite(self.inputs).all())

    @property
    def plain_columns(self) -> Columns | None:
        """The columns, unless the task has changed the inputs since they were encoded."""
        return self.columns if self.columns and self.columns.encoded is self.inputs else None

    @property
    def media_columns(self) -> tuple[MediaColumn, ...]:
        """The photographs and the texts, unless the task has changed the inputs since."""
        return self.media.columns if self.media and self.media.encoded is self.inputs else ()

    def where(self, rows: Any) -> "Split":
        """Return the rows at these positions or under this mask."""
        inputs, columns = self.inputs[rows], self.plain_columns
        columns = columns and Columns(columns.values[rows], columns.categorical, inputs)
        given = {name: getattr(self, name) for name in _OF_A_SPLIT}
        chosen = {name: values[rows] for name, values in given.items() if values is not None}
        media = Media(tuple(column.where(rows) for column in self.media_columns), inputs)
        return Split(inputs, **chosen, columns=columns, media=media)

    @staticmethod
    def joined(splits: Sequence["Split"]) -> "Split":
        """Concatenate splits that were made by one encoder."""
        inputs, columns = concatenate([split.inputs for split in splits]), None
        tables = [own for split in splits if (own := split.plain_columns)]
        if len(tables) == len(splits):
            values = concatenate([each.values for each in tables])
            columns = Columns(values, tables[0].categorical, inputs)
        shared = zip(*(split.media_columns for split in splits), strict=False)
        media = Media(tuple(map(MediaColumn.joined, shared)), inputs)
        return Split(inputs, **_joined(splits, *_OF_A_SPLIT), columns=columns, media=media)


_OF_A_SPLIT = ("labels", "groups", "strata", "weights", "units")


def _joined(parts: Sequence[Any], *names: str) -> dict[str, Any]:
    """Concatenate these fields. Rows without weights count 1, and any other gap gives None."""
    fields: dict[str, Any] = {}
    for name in names:
        given = [getattr(part, name) for part in parts]
        if name == "weights" and any(each is not None for each in given):
            given = [np.ones(len(p.labels)) if p.weights is None else p.weights for p in parts]
        fields[name] = None if any(each is None for each in given) else np.concatenate(given)
    return fields


@dataclass(frozen=True)
class Problem:
    """The data of one seed. Seeds train as one stack if their strata have the same sizes."""

    train: Split
    validation: Split
    test: Split
    classes: int
    """0 for regression, where the two logits are a Gaussian's mean and log deviation."""
    groups: tuple[str, ...]
    withheld_labels: NDArray[np.int64] | None = None
    """Validation labels with the UNLABELLED ones filled in. Only the oracle score sees them."""
    facts: Mapping[str, float] = field(default_factory=dict)
    """Properties of the data that reports cite."""
    encoder: Preprocessor | None = None
    """The preprocessor that made the inputs. Without it, no model can be saved."""
    label_scale: tuple[float, float] = (0.0, 1.0)
    """For regression, the mean and deviation by which the labels were standardised."""
    left_out: Mapping[str, str] = field(default_factory=dict)
    """Columns that the task keeps from the model, each with the reason."""
    grouping: Mapping[str, Any] | None = None
    """`Groups.rule`, by which a saved model finds a new row's group if a post-processor asks."""
    decision: Decision = field(default_factory=Decision)
    """The metric that decisions are made for. The engine fits a threshold to it."""
    unseen_groups: tuple[str, ...] = ()
    """Groups that only the test split has. They are numbered after `groups`."""
    withheld_rows: Split | None = None
    """Further rows that only the oracle score sees, in place of `withheld_labels`."""

    @property
    def has_oracle(self) -> bool:
        return self.withheld_labels is not None or self.withheld_rows is not None

    def groups_in(self, split: str) -> tuple[str, ...]:
        """Return the names of the groups that the split of this name must have."""
        return self.groups + self.unseen_groups if split == "test" else self.groups

    domains: tuple[str, str] = ("", "")
    """The names of the source and of the target, if the task tests on another domain."""


@dataclass(frozen=True)
class Batch:
    """The model's view of one step: R replicas, and n rows ordered by stratum."""

    model_inputs: Tensor  # [R, n, ...], in the precision of training
    labels: Tensor  # [R, n]
    latent: Tensor  # [R, n, latent]
    logits: Tensor  # [R, n, classes]
    log_density: Tensor | None  # [R, n], where the latent is sampled
    sizes: Sequence[int]  # rows of each stratum
    needs: frozenset[Need] = frozenset(Need)  # the method's; a task may leave out the rest

    @property
    def inputs(self) -> Tensor:
        """The inputs [R, n, features], flattened and in float32."""
        return self.model_inputs.flatten(2).float()

    @property
    def probs(self) -> Tensor:
        # A softmax along a short last axis does not vectorise.
        return self.logits.mT.softmax(1).mT

    def latent_clouds(self) -> list[Cloud]:
        """Return a cloud for each stratum, of the latent scaled to a mean squared norm of 1.

        Left as it is, the latent could meet any geometric penalty by shrinking.
        """
        centred = self.latent - self.latent.mean(1, keepdim=True)
        variance = centred.square().mean(1, keepdim=True)
        points = centred * torch.rsqrt((variance + 1e-12) * centred.shape[2])
        if self.log_density is None:
            return [Cloud(part) for part in self.by_group(points)]
        wholes = (points, self.latent, self.log_density, self.model_inputs.flatten(2))
        return [
            Cloud(part, posterior=Posterior(*drawn))
            for part, *drawn in zip(*map(self.by_group, wholes), strict=True)
        ]

    def with_classes(self, clouds: Sequence[Cloud], labelled: Sequence[int] = ()) -> list[Cloud]:
        """Add what `Need.CLASSES` asks for to the strata's clouds.

        Matching may use the true labels of the strata in `labelled`.
        """
        if Need.CLASSES not in self.needs:
            return list(clouds)
        probs = self.by_group(self.probs)
        beliefs = list(probs)
        classes = torch.arange(self.logits.shape[2], device=self.logits.device)
        for stratum in labelled:
            beliefs[stratum] = (self.by_group(self.labels)[stratum][:, :, None] == classes).float()
        return [
            replace(cloud, probs=predicted, beliefs=believed)
            for cloud, predicted, believed in zip(clouds, probs, beliefs, strict=True)
        ]

    def by_group(self, values: Tensor) -> Sequence[Tensor]:
        return torch.split(values, list(self.sizes), dim=1)


class Objective(nn.Module):
    """The negative log-likelihood of the labels. A task may give a subclass in its place.

    Parameters of a subclass carry the replica axis first, and are trained with the model.
    It may change its state only while `self.training`, which is false on validation rows.
    """

    trains_head: ClassVar[bool] = True
    """If not, the head is fitted after training, by logistic regression on the frozen latent."""

    def forward(self, batch: Batch) -> Tensor:
        """Return each row's loss [R, n]. An unlabelled row's is ignored, but must be finite."""
        if not batch.labels.is_floating_point():
            labels = batch.labels.clamp(min=0)
            return functional.cross_entropy(batch.logits.mT, labels, reduction="none")
        mean, log_deviation = batch.logits.split(1, dim=2)
        errors = (batch.labels.nan_to_num()[:, :, None] - mean) * torch.exp(-log_deviation)
        return -gaussian_log_density(errors.square(), log_deviation)


@dataclass(frozen=True)
class Predictions:
    """The outputs of one trained model on one split."""

    inputs: Inputs  # [n, ...], as in Split
    logits: NDArray[np.float64]  # [n, classes]
    latent: NDArray[np.float32]  # [n, latent]
    labels: NDArray[Any]
    groups: NDArray[np.int64]
    label_scale: tuple[float, float] = (0.0, 1.0)  # as in Problem
    weights: NDArray[np.float64] | None = None  # as in Split
    units: NDArray[np.int64] | None = None  # as in Split
    decision: Decision = field(default_factory=Decision)
    stratum_probs: NDArray[np.float64] | None = None
    """[n, strata], predicted from the inputs, if a post-processor names a `stratum_estimator`."""
    folds: int = 1
    """The rows are one of this many folds, which the saved model will be judged on together."""

    @property
    def labelled(self) -> NDArray[np.bool_]:
        return is_labelled(self.labels)

    @property
    def probs(self) -> NDArray[np.float64]:
        # A softmax along a short last axis does not vectorise.
        return np.asarray(softmax(np.ascontiguousarray(self.logits.T), axis=0).T)

    @property
    def decisions(self) -> NDArray[np.int64]:
        """The predicted classes, which are the likeliest unless a threshold has been fitted."""
        return self.decision.classes(self.logits)

    def with_logits(self, logits: NDArray[np.float64]) -> "Predictions":
        return replace(self, logits=logits)

    def where(self, rows: NDArray[np.bool_]) -> "Predictions":
        given = {name: getattr(self, name) for name in _BY_ROW}
        chosen = {name: values[rows] for name, values in given.items() if values is not None}
        # Lazy inputs stay so, because most callers never read them.
        lazy = isinstance(inputs := self.inputs, LazyInputs) and inputs.subset(rows)
        return replace(self, inputs=inputs[rows] if lazy is False else lazy, **chosen)

    @staticmethod
    def joined(parts: Sequence["Predictions"]) -> "Predictions":
        """Concatenate the predictions that several models made, each for its own rows."""
        inputs = concatenate([part.inputs for part in parts], lazily=True)
        return replace(parts[0], inputs=inputs, **_joined(parts, *_BY_ROW))


_BY_ROW = ("logits", "latent", "labels", "groups", "weights", "units", "stratum_probs")


class Room(NamedTuple):
    """How a model stands to a task's requirement, in the units of that requirement."""

    value: float
    """By how much it does more than it must. It is NaN for a model that is of no use."""
    error: float
    """The standard error of that value, on the rows of all folds together."""
    parts: Sequence[tuple[float, float]] = ()
    """If the value is the least of several, each of those, with the most that matching can make it.

    The least of noisy values is biased, so tuning smooths each of them and then takes the least.
    """


@dataclass(frozen=True)
class Measured:
    """The points on which the intrinsic measures are taken."""

    points: NDArray[np.floating]
    groups: NDArray[np.int64]
    whiten: bool


class Task(ABC):
    """A use of distribution matching."""

    name: ClassVar[str]
    columns: ClassVar[tuple[Column, ...]]
    """The test metrics that its table shows. The table is ranked by the first."""
    references: ClassVar[Mapping[str, str]] = {}
    """Name and description of the rows from `reference_metrics` and `oracle_data`."""
    rivals: ClassVar[tuple[str, ...]] = ()
    """Cheap rows, as a spec would name them, that its tables get unless `rivals` is false."""
    defaults: ClassVar[Mapping[str, Mapping[str, object]]] = {}
    """Values under "model" and "train" that suit this task. Anything in the spec overrides them."""
    replayable: ClassVar[bool] = False
    """Whether `clouds` and the objective meet the conditions of `Method.replayable`."""
    source_only: ClassVar[bool] = False
    """Whether it reads no domain but `Data.source`. A `target` file is then refused."""

    class Options(base.Options):
        """A field named `site` becomes part of the table's name."""

    def __init__(self, options: Sequence[Options], device: torch.device) -> None:
        """`options` has an entry for each replica. They differ only in tuned floats."""
        self.device = device

    @classmethod
    def parts(cls, options: Any, dataset: type[Dataset]) -> Mapping[str, Options]:
        """Return the title and the options of each column, if this table is made of several.

        Each is then run as a table of its own, and the leaderboard also ranks their mean.
        """
        return {}

    @classmethod
    def for_dataset(cls, dataset: type[Dataset]) -> type["Task"]:
        """Return the task itself, or a subclass whose defaults and rules suit this kind of data."""
        return cls

    def columns_for(self, problem: Problem | None) -> tuple[Column, ...]:
        """Return the columns for these options and this data, which is None if it is unread."""
        return self.columns

    def references_for(self, problem: Problem | None) -> Mapping[str, str]:
        """Return the reference rows for these options and this data."""
        return self.references

    def offers(self) -> frozenset[Need]:
        """Return what its clouds can hold beyond points and weights."""
        return frozenset()

    def objective(self, setup: Setup) -> Objective:
        """Return the task loss. `setup.dimension` is the width of the latent."""
        return Objective()

    @abstractmethod
    def selection_rule(self) -> str:
        """Describe `score` in words, for the leaderboard."""

    @abstractmethod
    def prepare(self, data: Data, seed: int, validation_fraction: float) -> Problem:
        """Split and encode the data. Raises DataError if it does not suit the task.

        The task says what to stratify by, and `dmharness.data.splitting` chooses the rows.
        """

    @abstractmethod
    def clouds(self, batch: Batch) -> Conditions:
        """Return, for each condition, the clouds that should match."""

    def null_clouds(self, batch: Batch, randomness: Randomness) -> Conditions:
        """Return clouds that differ by chance alone. A slack is counted from their divergence."""
        return [shuffled(clouds, randomness) for clouds in self.clouds(batch)]

    @abstractmethod
    def score(self, validation: Predictions) -> float:
        """Return the selection score, of which higher is better."""

    def room(self, validation: Predictions) -> Room | None:
        """Return how a model stands to the task's requirement, if there is one.

        Tuning then seeks the best score among the models whose room is not negative.
        """
        return None

    def headroom(self) -> float:
        """Return the room that tuning aims for, in standard errors. Final runs land around it."""
        return 0.5

    def oracle_score(self, validation: Predictions) -> float:
        """Return the selection score on `Problem.withheld_labels` or `Problem.withheld_rows`."""
        raise NotImplementedError(f"task '{self.name}' withholds labels but has no oracle_score")

    @abstractmethod
    def metrics(self, validation: Predictions, test: Predictions) -> Metrics:
        """Return test metrics, and any on validation under names that start with `validation_`."""

    def temperature(self, validation: Predictions) -> float:
        """Return what a saved model divides its logits by, or multiplies its deviation by."""
        return 1.0

    def measured(self, validation: Predictions, test: Predictions) -> dict[str, Measured]:
        """Return what the intrinsic measures compare, by the suffix that their columns get."""
        return {"": Measured(test.latent, test.groups, whiten=True)}

    def reference_metrics(self, validation: Predictions, test: Predictions) -> dict[str, Metrics]:
        """Return the metrics of the reference rows, which are derived from the baseline."""
        return {}

    def oracle_data(self, data: Data) -> dict[str, Data]:
        """Return the data of each oracle row, on which the baseline is trained once more."""
        return {}


def lineage(task: type[Task]) -> list[str]:
    """Return the task's name, then the names of the tasks that it derives from, nearest first."""
    return [vars(each)["name"] for each in task.__mro__ if "name" in vars(each)]
