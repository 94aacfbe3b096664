"""Settings, and the ranges over which they are tuned."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from pydantic import BaseModel, ConfigDict


class Options(BaseModel):
    """Base of every group of settings: no unknown keys, no NaN and no infinity."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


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
