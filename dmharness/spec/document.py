"""Read a spec as plain data within limits, and remember where each value was written."""

import math
import os
import re
import reprlib
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.extensions import ExtensionArray
from ruamel.yaml import YAML, tokens
from ruamel.yaml.error import MarkedYAMLError, YAMLWarning
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode
from ruamel.yaml.reader import ReaderError

import dmharness
from dmharness.data.own.entry import IN_MEMORY, SOURCE_KEYS, OwnData
from dmharness.errors import SpecError, suggest
from dmharness.text import printable

MAX_DEPTH = 16
MAX_VALUES = 10_000
MAX_CHARACTERS = 256_000
TOO_DEEP = f"nested more than {MAX_DEPTH} levels deep, which is the limit"

MAX_BYTES = 64_000

_STANDARD = "tag:yaml.org,2002:"
_PLAIN_TAGS = {"map", "seq", "str", "int", "float", "bool", "null", "merge"}
# ruamel.yaml still resolves these two, which are text in YAML 1.2.
_TEXT_TAGS = {"timestamp", "value"}
_OPENING = (
    *(tokens.BlockMappingStartToken, tokens.BlockSequenceStartToken),
    *(tokens.FlowMappingStartToken, tokens.FlowSequenceStartToken),
)
_CLOSING = (tokens.BlockEndToken, tokens.FlowMappingEndToken, tokens.FlowSequenceEndToken)


KeyPath = tuple[str | int, ...]


@dataclass(frozen=True)
class Locator:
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
        return SpecError(printable(f"{self.locate(path)}: {cause}"))


def walk[Item](
    root: Item,
    children: Callable[[KeyPath, Item], Iterable[tuple[str | int, Item]]],
    source: Locator,
) -> Iterator[tuple[KeyPath, Item]]:
    """Yield every item with its path. An alias counts at each use, and a cycle is too deep."""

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


def _holds_own_data(path: KeyPath) -> bool:
    """Whether the path leads to a key of a dataset entry that may hold data in memory."""
    match path:
        case ("tasks", _, "dataset", key) | ("tasks", _, "dataset", int(), key):
            return key in (*SOURCE_KEYS, "label")
    return False


def _is_list(value: object) -> bool:
    if isinstance(value, np.ndarray | pd.Series | pd.Index | ExtensionArray):
        return value.ndim == 1
    return isinstance(value, Sequence) and not isinstance(value, str | bytes | bytearray)


def _python_scalar(value: Any) -> Any:
    if isinstance(value, np.ndarray) and value.ndim == 0:
        value = value[()]
    if isinstance(value, np.floating):
        # The shortest decimal that identifies it: float32's 0.1 is meant as 0.1, not 0.10000000149.
        return float(np.format_float_scientific(value))
    return value.item() if isinstance(value, np.generic) and value.dtype.kind in "biuU" else value


def _members(path: KeyPath, value: Any) -> Iterable[tuple[Any, Any]]:
    if _holds_own_data(path):
        return ()
    if isinstance(value, Mapping):
        return ((_python_scalar(key), member) for key, member in value.items())
    if not _is_list(value):
        return ()
    return enumerate(value if isinstance(value, Sequence) else np.asarray(value))


def plain_copy(data: object, source: Locator) -> Any:
    """Copy a spec into dicts, lists and Python's own scalars, whatever it was made of.

    Own data in memory is neither copied nor looked into. Objects of other types are kept too, so
    that the later checks can name them.
    """
    copies: dict[KeyPath, Any] = {}
    for path, value in walk(data, _members, source):
        if not _holds_own_data(path) and (isinstance(value, Mapping) or _is_list(value)):
            copies[path] = {} if isinstance(value, Mapping) else []
        else:
            copies[path] = _python_scalar(value)
        if path and isinstance(parent := copies[path[:-1]], list):
            parent.append(copies[path])
        elif path:
            parent[path[-1]] = copies[path]
    return copies[()]


def check_plain_data(data: object, source: Locator) -> None:
    """Refuse what JSON could not hold in a `plain_copy`, since the manifest stores the spec.

    Own data may be in memory: the manifest has only its shape.
    """

    def children(path: KeyPath, value: object) -> Iterator[tuple[str | int, Any]]:
        for key, child in _members(path, value):
            if isinstance(value, dict) and not isinstance(key, str):
                raise source.error(path, f"a key must be text, not {show(key)}.")
            yield key, child

    plain = (dict, list, str, int, float, PathLike)
    characters = 0
    for path, value in walk(data, children, source):
        characters += sum(len(text) for text in (*path[-1:], value) if isinstance(text, str))
        if characters > MAX_CHARACTERS:
            cause = f"more than {MAX_CHARACTERS:,} characters once aliases are expanded"
            raise source.error(path[:1], f"{cause}, which is the limit.")
        if isinstance(value, str) and re.search(r"[\x00-\x08\x0e-\x1f\x7f-\x9f]", value):
            raise source.error(path, f"{show(value)} holds a control character.")
        if isinstance(value, int) and value.bit_length() > 63:
            raise source.error(path, "the number is too large.")
        if path[2:3] == ("dataset",) and isinstance(value, (*IN_MEMORY, OwnData)):
            continue
        if isinstance(value, float) and not math.isfinite(value):
            raise source.error(path, f"must be a finite number, not {value}.")
        if value is not None and not isinstance(value, plain) and not _holds_own_data(path):
            kind = f"{type(value).__module__}.{type(value).__name__}"
            raise source.error(path, f"must be text, a number, a list or a mapping, not {kind}.")


def show(value: object) -> str:
    """Quote a value for a message, briefly and in YAML's words."""
    if value is None:
        return "an empty value"
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, IN_MEMORY):
        return "data in memory, which goes under `dataset: {file: ...}`"
    return f"the text {reprlib.repr(value)}" if isinstance(value, str) else reprlib.repr(value)


def find_spec(path: Path, say: Callable[[str], None]) -> Path:
    """Return the file itself, or else the installed copy of a shipped spec."""
    if os.path.exists(path):
        return path
    shipped = {
        Path("specs", file.name): file
        for root in dmharness.__path__
        for file in Path(root, "specs").glob("*.yaml")
    }
    if path in shipped:
        say(f"There is no {path} here; using the installed copy, {shipped[path]}")
        return shipped[path]
    known = {str(file) for file in (*shipped, *path.parent.glob("*.y*ml"))}
    advice = f" {suggest(path, known)}" if known else ""
    raise SpecError(f"{path}: there is no such file.{advice}")


def read_yaml(path: Path) -> tuple[object, Locator]:
    try:
        with path.open("rb") as stream:
            content = stream.read(MAX_BYTES + 1)
    except OSError as error:
        raise SpecError(f"{path}: cannot be read ({error.strerror}).") from error
    if len(content) > MAX_BYTES:
        raise SpecError(f"{path}: larger than {MAX_BYTES:,} bytes, which is the limit.")

    source = Locator(str(path))
    try:
        with warnings.catch_warnings(action="ignore", category=YAMLWarning):
            return _parse(content, source), source
    except MarkedYAMLError as error:
        raise SpecError(f"{path}, {_describe(error)}") from error
    except ReaderError as error:
        line = content[: error.position].count(b"\n") + 1
        raise SpecError(f"{path}, line {line}: {error.reason}. Save it as UTF-8 text.") from error
    except (OverflowError, ValueError) as error:  # An escape beyond Unicode, which has no mark.
        raise SpecError(f"{path}: not valid YAML: {error}.") from error


def _describe(error: MarkedYAMLError) -> str:
    mark = error.problem_mark or error.context_mark
    message = f"line {mark.line + 1}: not valid YAML: {error.problem}"
    if error.context and error.context_mark:
        message += f" ({error.context} at line {error.context_mark.line + 1})"
    return f"{message}."


def _parse(content: bytes, source: Locator) -> object:
    """Check the graph of nodes, where aliases are not yet expanded, and only then build values."""
    _screen(content, source)
    yaml = YAML(typ="safe", pure=True)
    root = yaml.compose(content)
    if root is None:
        raise source.error((), "the file is empty. A spec needs `methods` and `tasks`.")

    source.lines[()] = _line(root)
    for path, node in walk(root, lambda path, node: _children(path, node, source), source):
        tag = str(node.tag).removeprefix(_STANDARD)
        if tag in _TEXT_TAGS:
            node.tag = f"{_STANDARD}str"
        elif tag not in _PLAIN_TAGS:
            raise source.error(path, f"a spec holds plain values only, not the tag '{tag}'.")
        if isinstance(node, ScalarNode):
            try:
                yaml.constructor.construct_object(node, deep=True)
            except (LookupError, ValueError) as error:
                raise source.error(path, f"{show(node.value)} is not a valid {tag}.") from error
    return yaml.constructor.construct_document(root)


def _screen(content: bytes, source: Locator) -> None:
    """Refuse nesting that would exhaust the parser's stack, and YAML 1.1, where `010` is 8."""
    depth = 0
    for token in YAML(typ="safe", pure=True).scan(content):
        depth += isinstance(token, _OPENING) - isinstance(token, _CLOSING)
        place = f"{source.file}, line {token.start_mark.line + 1}"
        if depth > MAX_DEPTH:
            raise SpecError(f"{place}: {TOO_DEEP}.")
        if isinstance(token, tokens.DirectiveToken) and token.value != (1, 2):
            raise SpecError(f"{place}: a spec is YAML 1.2. Remove this line.")


def _children(path: KeyPath, node: Node, source: Locator) -> Iterator[tuple[str | int, Node]]:
    if isinstance(node, SequenceNode):
        for index, child in enumerate(node.value):
            source.lines[(*path, index)] = _line(child)
            yield index, child
    elif isinstance(node, MappingNode):
        for key, child in node.value:
            is_scalar = isinstance(key, ScalarNode)
            place = (*path, key.value if is_scalar else "?")
            first_line = source.lines.get(place)
            source.lines[place] = _line(key)
            if not is_scalar or key.tag not in (f"{_STANDARD}str", f"{_STANDARD}merge"):
                raise source.error(place, "a key must be text.")
            if first_line is not None:
                raise source.error(place, f"duplicate key; it is also on line {first_line}.")
            yield key.value, child


def _line(node: Node) -> int:
    return int(node.start_mark.line) + 1
