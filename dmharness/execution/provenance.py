"""Digests of the code that a result depends on, so that a stored one is never stale."""

import ast
import hashlib
import importlib.util
import sys
import sysconfig
from collections.abc import Iterator
from functools import cache
from importlib import metadata
from pathlib import Path

import cloudpickle

LIBRARIES = ("dmharness", "torch", "numpy", "numba", "scipy", "pandas", "scikit-learn", "optuna")
_LIBRARY_FOLDERS = {Path(sysconfig.get_path(kind)) for kind in ("stdlib", "purelib", "platlib")}


def library_versions() -> dict[str, str]:
    versions = {name: metadata.version(name) for name in LIBRARIES}
    return {"python": sys.version.split()[0], **versions}


def code_digest(definition: object) -> str:
    """Covers the module of a class or function, and every module of its own that it imports."""
    definition = getattr(definition, "function", definition)
    home = definition.__module__
    contents: dict[str, bytes] = {}
    _collect(home, {"dmharness", home.partition(".")[0]}, contents)
    # An importable definition pickles as its name. Any other, such as a notebook's or a closure,
    # pickles with its code and the values that it refers to.
    parts = [cloudpickle.dumps(definition), *sorted(contents.values())]
    return hashlib.sha256(b"".join(hashlib.sha256(part).digest() for part in parts)).hexdigest()


def _collect(name: str, own_packages: set[str], contents: dict[str, bytes]) -> None:
    package = name.partition(".")[0]
    if name in contents or (package in sys.stdlib_module_names and name != "__main__"):
        return
    root = _source_file(package)
    installed = root is not None and not _LIBRARY_FOLDERS.isdisjoint(root.parents)
    if installed and package not in own_packages:
        contents[package] = f"{package} {_installed_version(package)}".encode()
    elif (path := _source_file(name)) is not None:
        contents[name] = path.read_bytes()
        parent = name if path.stem == "__init__" else name.rpartition(".")[0]
        for imported in _imports(ast.parse(contents[name]), parent):
            _collect(imported, own_packages, contents)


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
