"""The shape of a spec. Names and options belong to plugins, so `resolve.plan` checks those."""

import math
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import (
    BeforeValidator,
    ConfigDict,
    Discriminator,
    Field,
    PositiveInt,
    Tag,
    field_validator,
    model_validator,
)

from dmharness.contracts.options import Circumstances, Options, Search
from dmharness.data.own.entry import OwnData
from dmharness.spec.document import Locator, plain_copy

FEWEST_STEPS_BY_EPOCHS = 100

# The limit is far above real use, so that a slip is refused before it asks for centuries.
Steps = Annotated[int, Field(gt=0, le=100_000_000)]


def _or_name_alone(key: str) -> BeforeValidator:
    """Accept a name in place of a mapping that has only this key."""
    return BeforeValidator(lambda value: {key: value} if isinstance(value, str) else value)


def _form(value: object) -> str:
    """Pick the member of a union, so that an error is about the form that was written."""
    if isinstance(value, Mapping | OwnData):
        return "<own>"
    return "<list>" if isinstance(value, list | tuple) else "<name>"


def _refuse_options(value: object) -> object:
    if isinstance(value, Mapping):
        raise ValueError("give only a label here. Options belong in the top-level `methods`")
    return value


_Label = Annotated[str, BeforeValidator(_refuse_options)]
ModelEntry = Annotated[dict[str, Any], _or_name_alone("family")]
_Named = Annotated[str, Tag("<name>")]
_Own = Annotated[OwnData, Tag("<own>")]
_OneDataset = Annotated[
    _Named | _Own,
    Discriminator(_form, custom_error_type="string_type"),
]
_Several = Annotated[list[_OneDataset], Field(min_length=1), Tag("<list>")]


class MethodEntry(Options):
    """An item of `methods`. Its other keys are the options of what it names."""

    model_config = ConfigDict(extra="allow")

    method: str
    """A method, an estimator or a post-processor, or several joined by +."""
    label: str | None = None
    """The name of its rows, so that a method can appear twice with other settings."""


class TaskEntry(Options):
    """An item of `tasks`. Its other keys are options of the task."""

    model_config = ConfigDict(extra="allow")

    task: str | Annotated[list[str], Field(min_length=1)]
    dataset: Annotated[_Named | _Own | _Several, Discriminator(_form)]
    methods: Annotated[list[_Label], Field(min_length=1)] | None = None
    """The labels of those of the spec's methods that run on this entry's tables, if not all."""
    table_suffix: Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]{1,40}$")] | None = None
    """Sets this entry's tables apart by name, so that they do not change the names of others."""
    model: ModelEntry = Field(default_factory=dict)
    train: dict[str, Any] = Field(default_factory=dict)


class Range(Options):
    """`{low, high, log}` in place of a value: the range over which it is tuned."""

    low: float
    high: float
    log: bool | None = None

    @model_validator(mode="after")
    def _refuse_empty(self) -> "Range":
        if self.low >= self.high:
            raise ValueError("low must be below high. To fix the option, give a single number")
        return self


class Spec(Options):
    """A benchmark: every method on every task."""

    name: str = "run"
    """Names the output folder. In a file it defaults to the file's stem."""
    seed: Annotated[int, Field(ge=0, strict=True)] = 0
    """The base seed. Another value repeats everything, the search and the folds included."""
    rivals: Annotated[bool, Field(strict=True)] = True
    """Whether each table also ranks its task's cheap rivals. Only a listed row is saved."""
    seeds: Annotated[int, Field(ge=1, strict=True)] = 5
    """Final runs for each cell."""
    trials: Annotated[int, Field(ge=0, strict=True)] = 16
    """Tuning trials for each cell. With 0, the stated or default values are used."""
    methods: list[Annotated[MethodEntry, _or_name_alone("method")]] = Field(min_length=1)
    tasks: list[TaskEntry] = Field(min_length=1)
    model: ModelEntry = Field(default_factory=dict)
    train: dict[str, Any] = Field(default_factory=dict)

    @model_validator(mode="before")
    @classmethod
    def _accept_any_containers(cls, given: object) -> object:
        return plain_copy(given, Locator())

    @field_validator("name")
    @classmethod
    def _refuse_paths(cls, name: str) -> str:
        if not re.fullmatch(r'[^\x00-\x1f/\\:*?"<>|]{1,100}', name) or not name.strip(". "):
            raise ValueError(
                f"{name!r} cannot name a folder: use 1 to 100 characters, with none of "
                '/ \\ : * ? " < > |. To choose where results go, use --out'
            )
        return name


class TrainOptions(Options):
    steps: Steps = 1500
    max_epochs: Annotated[float, Field(gt=0)] | None = None
    """Cuts `steps` short on few rows, which a model would learn by heart, but not below 100. A
    task's default for it lapses once the spec or the dataset states `steps`."""
    batch_size: Annotated[int, Field(ge=4)] = 256
    """The rows of a batch, over all groups."""
    learning_rate: Annotated[float, Field(gt=0), Search(1e-3, 1e-2)] = 3e-3
    backbone_learning_rate: Annotated[float, Field(gt=0)] | None = None
    """The learning rate of the weights that `model.fine_tune` trains, which do not decay. Unless it
    is stated or tuned, it is 0.00002."""
    weight_decay: Annotated[float, Field(ge=0)] = 1.0
    ramp: Annotated[float, Field(ge=0, le=1)] = 0.2
    """The share of the steps over which the matching weight rises from 0."""
    augment: Literal["affine"] | None = None
    """Rotate, zoom, shear and shift each training image a little, at random."""
    multiplier_cap: Annotated[float, Field(gt=0)] | None = None
    """The most weight that a slack may reach. Without it, the top of the method's range."""
    early_stopping: bool = True
    patience: PositiveInt = 5
    """Checks of the validation objective without a gain before a replica stops."""
    validation_fraction: Annotated[float, Field(gt=0, lt=1)] = 0.2
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    """Weights, losses, divergences and predictions are float32 whatever this says."""
    cuda_graphs: bool = True
    """On a GPU, replay each step as one graph where the method and the task allow it."""

    def keys_without_effect(self, table: Circumstances) -> dict[str, str]:
        causes = {}
        if not self.early_stopping:
            causes["train.patience"] = "`train.early_stopping` is false"
        elif self.ramp == 1:
            cause = "early stopping waits for the ramp to end, and `train.ramp` is 1"
            causes["train.patience"] = causes["train.early_stopping"] = cause
        if not self.early_stopping and not table.matches:
            causes["train.ramp"] = "only erm runs, and `train.early_stopping` is false"
        if self.augment and table.input_shape and not self.augments(table):
            causes["train.augment"] = (
                "only pixel arrays [channels, height, width] and the photographs of a fine-tuned "
                f"backbone can be augmented, and the inputs have the shape {[*table.input_shape]}"
            )
        if table.input_shape and not table.fine_tuned:
            causes["train.backbone_learning_rate"] = "`model.fine_tune` is not set"
        if not table.has_slack:
            causes["train.multiplier_cap"] = "no method that runs has a slack (`delta`)"
        if self.steps <= FEWEST_STEPS_BY_EPOCHS:
            causes["train.max_epochs"] = (
                f"it never cuts a run below {FEWEST_STEPS_BY_EPOCHS} steps, "
                f"and `train.steps` is {self.steps}"
            )
        return causes

    def augments(self, table: Circumstances) -> bool:
        """Say whether there are images to augment, or may be until the data is read."""
        shape = table.input_shape
        return bool(self.augment) and (not shape or len(shape) == 3 or "image" in table.fine_tuned)

    def steps_for(self, rows: int) -> int:
        """Return the number of steps to take on that many training rows."""
        if self.max_epochs is None:
            return self.steps
        allowed = math.ceil(self.max_epochs * rows / self.batch_size)
        return min(self.steps, max(allowed, FEWEST_STEPS_BY_EPOCHS))
