"""Find a spec file and read it as YAML 1.2."""

import os
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

from ruamel.yaml import YAML, tokens
from ruamel.yaml.error import MarkedYAMLError, YAMLWarning
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode
from ruamel.yaml.reader import ReaderError

import dmharness
from dmharness.errors import SpecError, suggest
from dmharness.spec.document import MAX_DEPTH, TOO_DEEP, KeyPath, Source, show, walk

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


def find_spec(path: Path, say: Callable[[str], None]) -> Path:
    """The file itself, or else the installed copy of a shipped spec."""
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


def read_yaml(path: Path) -> tuple[object, Source]:
    try:
        with path.open("rb") as stream:
            content = stream.read(MAX_BYTES + 1)
    except OSError as error:
        raise SpecError(f"{path}: cannot be read ({error.strerror}).") from error
    if len(content) > MAX_BYTES:
        raise SpecError(f"{path}: larger than {MAX_BYTES:,} bytes, which is the limit.")

    source = Source(str(path))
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


def _parse(content: bytes, source: Source) -> object:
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


def _screen(content: bytes, source: Source) -> None:
    """Refuse nesting that would exhaust the parser's stack, and YAML 1.1, where `010` is 8."""
    depth = 0
    for token in YAML(typ="safe", pure=True).scan(content):
        depth += isinstance(token, _OPENING) - isinstance(token, _CLOSING)
        place = f"{source.file}, line {token.start_mark.line + 1}"
        if depth > MAX_DEPTH:
            raise SpecError(f"{place}: {TOO_DEEP}.")
        if isinstance(token, tokens.DirectiveToken) and token.value != (1, 2):
            raise SpecError(f"{place}: a spec is YAML 1.2. Remove this line.")


def _children(path: KeyPath, node: Node, source: Source) -> Iterator[tuple[str | int, Node]]:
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
