"""Options, the ranges over which they are tuned, and the tables that a plugin suits."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import ClassVar

from pydantic import BaseModel, ConfigDict


@dataclass(frozen=True)
class Circumstances:
    """What is known about a table. The fields that depend on data are None until it is read."""

    matches: bool = True
    """False if no method with a penalty runs in the table."""
    has_slack: bool = True
    """False if no method that runs in the table has a `delta`."""
    input_shape: tuple[int, ...] | None = None
    """The shape of one encoded row."""
    classes: int | None = None
    """The number of classes, or 0 for regression."""
    labelled_groups: int | None = None
    """The number of groups that have labelled training rows."""
    rows: int | None = None
    """The number of training rows."""
    is_scores: bool | None = None
    """Whether the data is another model's logits."""
    fine_tuned: tuple[str, ...] = ()
    """What a backbone that is being fine-tuned reads: "image", "text" or both."""


class Options(BaseModel):
    """The base of every group of options. It refuses unknown keys, NaN and infinity."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    def keys_without_effect(self, table: Circumstances) -> dict[str, str]:
        """Return the keys whose value cannot change this table's results, each with the cause.

        The options of a task, of `model` and of `train` are asked. The last two sections' keys are
        written as `model.dropout`. A spec that states a key which affects no table is refused.
        """
        return {}


class Candidate:
    """What methods, estimators and post-processors share: each can be part of a table's row."""

    name: ClassVar[str]
    Options: ClassVar[type[Options]] = Options
    matches: ClassVar[bool] = False
    """Whether it matches distributions. A row in which nothing does has the role `rival`."""
    suits: ClassVar[tuple[str, ...] | None] = None
    """The tasks that it is made for, their subclasses included. None means every task."""
    caveat: ClassVar[str] = ""
    """A sentence that must accompany a recommendation of its row."""

    @classmethod
    def unsuited(cls, table: Circumstances) -> str:
        """Return why its row is skipped in this table, as in "needs classes", or else ""."""
        return ""


@dataclass(frozen=True)
class Search:
    """Marks a float or an int option as tuned: `blur: Annotated[float, Search(0.03, 1)] = 0.05`."""

    low: float
    high: float
    log: bool = True

    def __post_init__(self) -> None:
        if not self.low < self.high or (self.log and self.low <= 0):
            raise ValueError(f"{self}: low must be below high, and above 0 unless log=False")

    def at(self, share: float) -> float:
        """Return the value that lies this share of the way from `low` to `high`."""
        if self.log:
            return float(self.low * (self.high / self.low) ** share)
        return self.low + (self.high - self.low) * share

    def share(self, value: float) -> float:
        """Return how far along the range a value lies, which is the inverse of `at`."""
        scale = math.log if self.log else float
        return (scale(value) - scale(self.low)) / (scale(self.high) - scale(self.low))


class IntegerSearch(Search):
    """The range of an int option. An int may set a shape, so replicas that differ in it train
    in separate stacks."""

    def at(self, share: float) -> int:
        return round(super().at(share))


def search_for(options: type[Options], name: str, search: Search) -> Search:
    """Return the range in the form that fits the option's type."""
    if options.model_fields[name].annotation not in (int, int | None):
        return search
    return IntegerSearch(round(search.low), round(search.high), search.log)


def declared_ranges(options: type[Options]) -> dict[str, Search]:
    return {
        name: search_for(options, name, mark)
        for name, info in options.model_fields.items()
        for mark in info.metadata
        if isinstance(mark, Search)
    }


@dataclass(frozen=True)
class Tunable[OptionsT: Options]:
    """Stated or default values, and the ranges of those that tuning may replace."""

    values: OptionsT
    ranges: Mapping[str, Search] = field(default_factory=dict)
    stated_ranges: frozenset[str] = frozenset()
    """The options whose range comes from the spec, and not from their declaration."""

    def with_tuned(self, tuned: Mapping[str, float], section: str) -> OptionsT:
        """Return one replica's options, given hyperparameters with keys such as `section.blur`."""
        own = {
            key.rpartition(".")[2]: v
            for key, v in tuned.items()
            if key.rpartition(".")[0] == section
        }
        return self.values.model_copy(update=own)
