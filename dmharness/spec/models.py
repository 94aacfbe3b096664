"""The shape of a spec. Names and options belong to plugins, so `resolve.plan` checks those."""

import re
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import (
    BeforeValidator,
    ConfigDict,
    Discriminator,
    Field,
    Tag,
    field_validator,
    model_validator,
)

from dmharness.contracts.options import Options
from dmharness.data.own.entry import OwnData
from dmharness.spec.document import Source, plain_copy


def _method_named(value: object) -> object:
    return {"method": value} if isinstance(value, str) else value


def _form(value: object) -> str:
    """Picks the member of a union, so that an error is about the form that was written."""
    if isinstance(value, Mapping | OwnData):
        return "<own>"
    return "<list>" if isinstance(value, list | tuple) else "<name>"


_Named = Annotated[str, Tag("<name>")]
_Own = Annotated[OwnData, Tag("<own>")]
_OneDataset = Annotated[
    _Named | _Own,
    Discriminator(_form, custom_error_type="string_type"),
]
_Several = Annotated[list[_OneDataset], Field(min_length=1), Tag("<list>")]


class MethodEntry(Options):
    """An item of `methods`. Its other keys are options of the method."""

    model_config = ConfigDict(extra="allow")

    method: str
    label: str | None = None
    """The name of its rows, so that a method can appear twice with other settings."""


class TaskEntry(Options):
    """An item of `tasks`. Its other keys are options of the task."""

    model_config = ConfigDict(extra="allow")

    task: str | Annotated[list[str], Field(min_length=1)]
    dataset: Annotated[_Named | _Own | _Several, Discriminator(_form)]
    model: dict[str, Any] = Field(default_factory=dict)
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
    seeds: Annotated[int, Field(ge=1, strict=True)] = 5
    """Final runs for each cell."""
    trials: Annotated[int, Field(ge=0, strict=True)] = 16
    """Tuning trials for each cell. With 0, the stated or default values are used."""
    methods: list[Annotated[MethodEntry, BeforeValidator(_method_named)]] = Field(min_length=1)
    tasks: list[TaskEntry] = Field(min_length=1)
    model: dict[str, Any] = Field(default_factory=dict)
    train: dict[str, Any] = Field(default_factory=dict)

    @model_validator(mode="before")
    @classmethod
    def _accept_any_containers(cls, given: object) -> object:
        return plain_copy(given, Source())

    @field_validator("name")
    @classmethod
    def _refuse_paths(cls, name: str) -> str:
        if not re.fullmatch(r'[^\x00-\x1f/\\:*?"<>|]{1,100}', name) or not name.strip(". "):
            raise ValueError(
                f"{name!r} cannot name a folder: use 1 to 100 characters, with none of "
                '/ \\ : * ? " < > |. To choose where results go, use --out'
            )
        return name
