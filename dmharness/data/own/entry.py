"""The keys of `dataset: {file: ...}` in a spec."""

import codecs
import os
from pathlib import Path, PurePath
from typing import Annotated, Any, Literal, Protocol, runtime_checkable

import numpy as np
import pandas as pd
from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PlainSerializer,
    WithJsonSchema,
    field_validator,
    model_validator,
)

from dmharness.contracts.options import Options
from dmharness.data.names import name_key
from dmharness.errors import suggest


@runtime_checkable
class ArrowStream(Protocol):
    """A table or a column of polars, pyarrow or any other library that exports Arrow data."""

    def __arrow_c_stream__(self) -> object: ...


@runtime_checkable
class ArrowArray(Protocol):
    def __arrow_c_array__(self) -> object: ...


IN_MEMORY = (pd.DataFrame, pd.Series, np.ndarray, ArrowStream, ArrowArray)
SOURCE_KEYS = ("file", "test", "target")
COMPRESSED = (".gz", ".bz2", ".xz", ".zst", ".zip")
Kind = Literal["numeric", "categorical", "date", "identifier", "image", "text"]

NO_VALUE = ("?", "NA", "N/A", "NaN", "NaT", "NULL", "<NA>", "#N/A", r"\N")
NO_NUMBER = (
    *("None", "n.a.", "nil", "missing", ".", "..", "-", "--", "\u2013", "\u2014"),
    *("#DIV/0!", "#VALUE!", "#REF!", "#NUM!", "#NAME?", "#NULL!"),
)
"""These mark a missing value only among numbers and dates, since `None` may well be a category."""


def _as_text(value: object) -> object:
    """YAML reads the name 2024 and the marker -999 as numbers."""
    return str(value) if isinstance(value, int | float) else value


def _checked_data(value: Any) -> Any:
    parts = value if isinstance(value, tuple | list) and len(value) == 2 else [value]
    if all(isinstance(part, IN_MEMORY) for part in parts):
        return tuple(parts) if len(parts) == 2 else value
    if not isinstance(value, str | os.PathLike) or not str(value).strip() or "\0" in str(value):
        raise ValueError(
            "must be a path or, in Python, a pandas, polars or Arrow table, an array or a pair "
            "(features, labels)"
        )
    return value


def _checked_label(value: Any) -> Any:
    if not isinstance(value, (str, type(None), *IN_MEMORY)) or isinstance(value, pd.DataFrame):
        raise ValueError("must be the name of one column or, in Python, an array of labels")
    return value


def _for_manifest(value: Any) -> str | None:
    """Neither data nor this machine's folders belong in a file that gets published."""
    if isinstance(value, tuple):
        return " and ".join(str(_for_manifest(part)) for part in value)
    if isinstance(value, IN_MEMORY):
        shape = " x ".join(map(str, getattr(value, "shape", ())))
        return f"<{type(value).__name__}{shape and f' of {shape}'}>"
    path = PurePath(value)
    return path.name if path.anchor else path.as_posix()


Text = Annotated[
    str, BeforeValidator(_as_text), WithJsonSchema({"type": ["string", "number", "boolean"]})
]
Texts = Annotated[
    tuple[Text, ...],
    BeforeValidator(lambda value: [value] if isinstance(value, str | int | float) else value),
    WithJsonSchema({"type": ["array", "string", "number"]}),
]
PathOrData = Annotated[
    Any,
    AfterValidator(_checked_data),
    PlainSerializer(_for_manifest, when_used="json-unless-none"),
    WithJsonSchema({"type": "string"}),
]
Label = Annotated[
    Any,
    BeforeValidator(_as_text),
    AfterValidator(_checked_label),
    PlainSerializer(
        lambda v: _for_manifest(v) if isinstance(v, IN_MEMORY) else v, when_used="json"
    ),
    WithJsonSchema({"type": ["string", "number"]}),
]


class ReadOptions(Options):
    """The keys that say how to read a file whose own contents leave that ambiguous."""

    separator: Annotated[str, Field(pattern=r"^[\t !#-~]$")] | None = None
    decimal: Literal[".", ","] | None = None
    encoding: str | None = None
    header: Annotated[int, Field(ge=0, le=1000)] | None = None
    """The line with the column names, from 1. With 0, the columns are named `column 1` and on."""
    sheet: Text | None = None
    kinds: dict[str, Kind] = Field(default_factory=dict)
    missing: Texts | None = None
    day_first: bool | None = None
    first_year: Annotated[int, Field(ge=1700, le=2100)] | None = None
    """Two-digit years lie in the hundred years that start with this one."""
    features: str | None = None
    """The array of an .npz file that holds the inputs."""

    @field_validator("separator", mode="before")
    @classmethod
    def _spell_tab(cls, separator: object) -> object:
        separator = "\t" if separator in ("tab", r"\t") else separator
        if isinstance(separator, str) and len(separator) != 1:
            raise ValueError("must be one character, or `tab`")
        return separator

    @field_validator("encoding")
    @classmethod
    def _know_encoding(cls, encoding: str | None) -> str | None:
        try:
            "a".encode(encoding or "utf-8")
        except (LookupError, ValueError):
            raise ValueError("must be a text encoding, such as utf-8, utf-16 or cp1252") from None
        return encoding and codecs.lookup(encoding).name

    @property
    def no_number(self) -> tuple[str, ...]:
        """The cells that stand for a missing number or date."""
        return ("", *NO_VALUE, *NO_NUMBER, *(self.missing or ()))

    @property
    def no_category(self) -> tuple[str, ...]:
        """The cells that stand for a missing category."""
        return ("", *(NO_VALUE if self.missing is None else self.missing))


class OwnData(ReadOptions):
    """Your own data. Paths are relative to the spec."""

    file: PathOrData
    label: Label = None
    test: PathOrData | None = None
    target: PathOrData | None = None
    drop: Texts = ()
    split_by: Texts | None = None
    """Rows that share a value in one of these columns stay in one split. By default, the
    columns that look like identifiers are used."""
    time: Text | None = None
    """A column of dates or numbers. The latest rows are tested on, and those before validate."""
    weights: Text | None = None
    """A column of positive numbers, by which the rows count in training and in every metric."""
    domain: Text | None = None
    """A column that names each row's domain, such as its hospital. It is no input."""
    logits: Texts | None = None
    """The scores of your own model: an array of an .npz file, or a column for each class."""
    probabilities: Texts | None = None
    """As `logits`, for scores that sum to 1. A single column is that of the positive class."""
    positive: Text | None = None
    regression: bool | None = None
    test_fraction: Annotated[float, Field(gt=0, lt=1)] | None = None
    """The share of the rows that is held out for testing. The default is 0.2."""
    image_size: Annotated[int, Field(ge=4, le=512)] | None = None
    name: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, keys: object) -> object:
        for key in keys if isinstance(keys, dict) else ():
            if key not in cls.model_fields:
                raise ValueError(f"unknown key {key!r}. {suggest(key, cls.model_fields)}")
        return keys

    @model_validator(mode="after")
    def _refuse_the_label_as_weights(self) -> "OwnData":
        if isinstance(self.label, str) and self.weights == self.label:
            raise ValueError(f"'{self.label}' is the label, so it cannot also be the `weights`")
        return self

    @model_validator(mode="after")
    def _refuse_keys_that_conflict(self) -> "OwnData":
        rivals = [("domain", "target"), ("logits", "probabilities")]
        for scores in ("logits", "probabilities"):
            rivals += [(scores, "features"), *([(scores, "regression")] if self.regression else [])]
            if getattr(self, scores) == ():
                raise ValueError(f"`{scores}` must name an array or some columns")
        for first, second in rivals:
            if getattr(self, first) is not None and getattr(self, second) is not None:
                raise ValueError(f"`{first}` and `{second}` exclude each other. Remove one")
        for key in ("label", "split_by", "time", "weights") if self.domain is not None else ():
            named = getattr(self, key)
            for name in named if isinstance(named, tuple) else [named]:
                if isinstance(name, str) and name_key(name) == name_key(self.domain):
                    raise ValueError(f"'{name}' is the `domain`, so `{key}` cannot name it too")
        return self

    @property
    def scores(self) -> tuple[str, ...]:
        """The array or the columns that `logits` or `probabilities` names."""
        return self.logits or self.probabilities or ()

    @property
    def options(self) -> ReadOptions:
        keys = {key: getattr(self, key) for key in ReadOptions.model_fields}
        return ReadOptions(**keys | {"features": next(iter(self.scores), self.features)})

    def within(self, folder: Path) -> "OwnData":
        """Return a copy whose relative paths start from `folder`."""
        sources = {key: getattr(self, key) for key in SOURCE_KEYS}
        paths = {
            key: folder / os.path.expanduser(source)
            for key, source in sources.items()
            if isinstance(source, str | os.PathLike)
        }
        return self.model_copy(update=paths)
