"""Digests of the code that a result depends on, so that a stored one is never stale."""

import ast
import hashlib
import importlib.util
import io
import sys
import sysconfig
import uuid
from collections.abc import Callable, Iterator
from functools import cache
from importlib import metadata
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle
from pydantic import BaseModel
from torch import Tensor

from dmharness.errors import PluginError

LIBRARIES = ("dmharness", "torch", "numpy", "numba", "scipy", "pandas", "scikit-learn", "optuna")
_LIBRARY_FOLDERS = {Path(sysconfig.get_path(kind)) for kind in ("stdlib", "purelib", "platlib")}

_first_seen: dict[str, tuple[object, bytes]] = {}
"""By module: its spec, which a reload replaces, and its source at the time."""


def library_versions() -> dict[str, str]:
    versions = {name: metadata.version(name) for name in LIBRARIES}
    return {"python": sys.version.split()[0], **versions}


def code_digest(definition: Callable[..., object]) -> str:
    """Covers a class or function, and the source or version of every module that it leads to."""
    described = io.BytesIO()
    describer = _Describer(described)
    try:
        wrapped = [getattr(definition, name, None) for name in ("function", "build")]
        describer.dump((definition, wrapped))
        description = described.getvalue()
    except Exception:
        # It holds something like an open file. With no source either, no change could be seen.
        description = definition.__qualname__.encode()
        if not _has_source(definition):
            description = uuid.uuid4().bytes

    contents: dict[str, bytes] = {}
    own_packages = {"dmharness", definition.__module__.partition(".")[0]}
    for module in describer.modules:
        _collect(module, own_packages, contents)
    parts = [description, *sorted(contents.values())]
    return hashlib.sha256(b"".join(hashlib.sha256(part).digest() for part in parts)).hexdigest()


def _has_source(definition: Callable[..., object]) -> bool:
    """False for a closure or a notebook's definition, which depend on values of the moment."""
    return "<locals>" not in definition.__qualname__ and definition.__module__ != "__main__"


class _Describer(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles alike in every process, for a digest only, and notes the modules that it meets."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.modules: set[str] = set()

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Tensor):  # its pickle holds a memory address
            return tuple, ([value.detach().cpu().numpy()],)
        if isinstance(value, ModuleType):
            self.modules.add(value.__name__)
        elif isinstance(value, type):
            self.modules.update(base.__module__ for base in value.__mro__)
            if value.__module__ != "builtins":  # cloudpickle would give a local class a random id
                members = {} if _has_source(value) or issubclass(value, BaseModel) else vars(value)
                own = {name: member for name, member in members.items() if name != "_abc_impl"}
                own.pop("__abstractmethods__", None)
                bases = [] if _has_source(value) else list(value.__bases__)
                return list, ([value.__qualname__],), None, iter([*bases, own])
        elif callable(value) and isinstance(home := getattr(value, "__module__", None), str):
            self.modules.add(home)
        return super().reducer_override(value)


def _collect(name: str, own_packages: set[str], contents: dict[str, bytes]) -> None:
    package = name.partition(".")[0]
    if name in contents or package in sys.stdlib_module_names:
        return
    root = _source_file(package)
    installed = root is not None and not _LIBRARY_FOLDERS.isdisjoint(root.parents)
    if installed and package not in own_packages:
        contents[package] = f"{package} {_installed_version(package)}".encode()
    elif (path := _source_file(name)) is not None:
        contents[name] = _source_in_use(name, path)
        parent = name if path.stem == "__init__" else name.rpartition(".")[0]
        for imported in _imports(ast.parse(contents[name]), parent):
            _collect(imported, own_packages, contents)


def _source_in_use(name: str, path: Path) -> bytes:
    source, spec = path.read_bytes(), getattr(sys.modules.get(name), "__spec__", None)
    if spec is not None:
        if _first_seen.get(name, (None,))[0] is not spec:
            _first_seen[name] = spec, source
        if _first_seen[name][1] != source:
            raise PluginError(
                f"{path} has changed since it was imported, so the old code would run. "
                f"Reload the module {name}, or restart Python."
            )
    return source


def _source_file(name: str) -> Path | None:
    location = getattr(sys.modules.get(name), "__file__", None)
    if location is None:
        try:
            location = getattr(importlib.util.find_spec(name), "origin", None)
        except (ImportError, ValueError):  # a function or a constant, not a module
            return None
    path = Path(str(location))
    return path if path.suffix == ".py" and path.is_file() else None


_distributions = cache(metadata.packages_distributions)


@cache
def _installed_version(package: str) -> str:
    return " ".join(metadata.version(name) for name in _distributions().get(package, ()))


def _imports(node: ast.AST, parent: str) -> Iterator[str]:
    """The names that a module imports, inside functions too. Not all of them are modules."""
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom) and (parent or not node.level):
        module = importlib.util.resolve_name("." * node.level + (node.module or ""), parent)
        yield module
        yield from (f"{module}.{alias.name}" for alias in node.names)
    elif not (isinstance(node, ast.If) and "TYPE_CHECKING" in ast.unparse(node.test)):
        for child in ast.iter_child_nodes(node):
            yield from _imports(child, parent)
