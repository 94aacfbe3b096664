"""Settings, and the ranges over which they are tuned."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from pydantic import BaseModel, ConfigDict


@dataclass(frozen=True)
class Circumstances:
    """What is known about a table when the keys that a spec states for it are checked."""

    matches: bool = True
    """False if no method but `erm` runs in the table."""
    has_slack: bool = True
    """False if no method that runs in the table has a `delta`."""
    input_shape: tuple[int, ...] | None = None
    """The shape of one encoded row, or None before the data is read."""
    classes: int | None = None
    """The number of classes, 0 for regression, or None before the data is read."""


class Options(BaseModel):
    """Base of every group of settings: no unknown keys, no NaN and no infinity."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    def keys_without_effect(self, table: Circumstances) -> dict[str, str]:
        """Return the keys whose value cannot change this table's results, each with the cause.

        The options of a task, of `model` and of `train` are asked. The last two sections' keys are
        written as `model.dropout`. A spec that states a key which affects no table is refused.
        """
        return {}


@dataclass(frozen=True)
class Search:
    """Marks a float option as tuned: `blur: Annotated[float, Search(0.03, 1.0)] = 0.05`.

    Only floats can be tuned, because the trials of one stack share every tensor shape.
    """

    low: float
    high: float
    log: bool = True

    def __post_init__(self) -> None:
        if not self.low < self.high or (self.log and self.low <= 0):
            raise ValueError(f"{self}: low must be below high, and above 0 unless log=False")


OptionsT_co = TypeVar("OptionsT_co", bound=Options, covariant=True)


def declared_ranges(options: type[Options]) -> dict[str, Search]:
    """The search range of each tunable field."""
    return {
        name: mark
        for name, info in options.model_fields.items()
        for mark in info.metadata
        if isinstance(mark, Search)
    }


@dataclass(frozen=True)
class Tunable(Generic[OptionsT_co]):
    """Stated or default values, and the ranges of those that tuning may replace."""

    values: OptionsT_co
    ranges: Mapping[str, Search] = field(default_factory=dict)
    stated_ranges: frozenset[str] = frozenset()
    """The options whose range comes from the spec, and not from their declaration."""
