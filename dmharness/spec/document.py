"""A spec as plain data, within limits, and where each of its values was written."""

import math
import reprlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from os import PathLike
from typing import Any, TypeVar

from dmharness.errors import SpecError

MAX_DEPTH = 16
MAX_VALUES = 10_000
TOO_DEEP = f"nested more than {MAX_DEPTH} levels deep, which is the limit"

KeyPath = tuple[str | int, ...]
Item = TypeVar("Item")


@dataclass(frozen=True)
class Source:
    """Turns a key path into a place that the user can find."""

    file: str | None = None
    lines: dict[KeyPath, int] = field(default_factory=dict)

    def locate(self, path: KeyPath) -> str:
        keys = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in path)
        if self.file is None:
            return f"spec{keys}"
        # A key that is missing, or merged in with `<<`, has only the line of its parent.
        while path and path not in self.lines:
            path = path[:-1]
        place = f"{self.file}, line {self.lines.get(path, 1)}"
        return f"{place}, {keys.removeprefix('.')}" if keys else place

    def error(self, path: KeyPath, cause: str) -> SpecError:
        return SpecError(f"{self.locate(path)}: {cause}")


def walk(
    root: Item,
    children: Callable[[KeyPath, Item], Iterable[tuple[str | int, Item]]],
    source: Source,
) -> Iterator[tuple[KeyPath, Item]]:
    """Every item with its path. An alias counts each time it is used, and a cycle is too deep."""

    def visit(path: KeyPath, item: Item) -> Iterator[tuple[KeyPath, Item]]:
        if len(path) > MAX_DEPTH:
            raise source.error(path, f"{TOO_DEEP}.")
        yield path, item
        for key, child in children(path, item):
            yield from visit((*path, key), child)

    for count, (path, item) in enumerate(visit((), root), start=1):
        if count > MAX_VALUES:
            cause = (
                f"more than {MAX_VALUES:,} values once aliases are expanded, which is the limit."
            )
            raise source.error(path[:1], cause)
        yield path, item


def check_plain_data(data: object, source: Source) -> None:
    """Refuse what JSON could not hold, since the spec is stored in the manifest."""

    def children(path: KeyPath, value: object) -> Iterator[tuple[str | int, Any]]:
        if isinstance(value, list | tuple):
            yield from enumerate(value)
        elif isinstance(value, Mapping):
            for key, child in value.items():
                if not isinstance(key, str):
                    raise source.error(path, f"a key must be text, not {show(key)}.")
                yield key, child

    plain = (Mapping, list, tuple, str, int, float, PathLike)
    for path, value in walk(data, children, source):
        if isinstance(value, float) and not math.isfinite(value):
            raise source.error(path, f"must be a finite number, not {value}.")
        if value is not None and not isinstance(value, plain):
            kind = f"{type(value).__module__}.{type(value).__name__}"
            raise source.error(path, f"must be text, a number, a list or a mapping, not {kind}.")


def show(value: object) -> str:
    """A value as a message quotes it: short, and in YAML's words."""
    if value is None:
        return "an empty value"
    if isinstance(value, bool):
        return str(value).lower()
    return f"the text {reprlib.repr(value)}" if isinstance(value, str) else reprlib.repr(value)
