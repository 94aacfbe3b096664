"""The code of a run: a digest of it for the cache key, and a copy of it for workers to check.

The unit is a whole package, or a module outside any package. The core counts as one, and a plugin
counts with the packages that it imports: installed libraries by their version, and others by their
source.
"""

import ast
import dis
import hashlib
import importlib.util
import io
import os
import struct
import sys
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib import metadata
from importlib.machinery import SourceFileLoader
from itertools import accumulate
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

import cloudpickle
from pydantic import BaseModel
from torch import Tensor

from dmharness.data.names import listed
from dmharness.discovery import CORE_PACKAGE, AddedFile
from dmharness.errors import PluginError
from dmharness.spec.cells import Cell

CORE_LIBRARIES = (
    *("dmharness", "torch", "numpy", "numba", "scipy", "pandas", "scikit-learn"),
    *("llvmlite", "pillow", "pydantic", "safetensors", "threadpoolctl", "triton"),
)
NOT_IN_TRAINING = {"checks", "cli", "plugins", "reporting", "scaffold", "schema", "testing"}
"""The parts of the core package whose changes retrain nothing. Plugins have their own digests."""


@dataclass(frozen=True)
class Payload:
    """The code that a worker must run. A module `a.__init__` stands for the package `a`."""

    versions: dict[str, str]
    sources: dict[str, bytes]
    added: Sequence[AddedFile]

    def install(self, scratch: Path) -> None:
        """Prepare this worker, or raise PluginError if its code is not the coordinator's."""
        sys.path += [*(str(file.path.parent) for file in self.added), str(scratch)]
        for name in [name for name in self.sources if _package_of(name) is None]:
            if not name.startswith(f"{CORE_PACKAGE}."):
                path = scratch / f"{name.replace('.', '/')}.py"
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(self.sources[name])
        importlib.invalidate_caches()
        if differences := list(self._differences()):
            raise PluginError(f"its code is not that of this run: {listed(differences)}")
        for file in self.added:
            try:
                file.execute()
            except PluginError as error:
                raise PluginError(f"it cannot run {file.path.name}: {error}") from None

    def _differences(self) -> Iterator[str]:
        for name, wanted in self.versions.items():
            if (found := version(name)) != wanted:
                yield f"{name} is {found} and not {wanted}"
        packages = filter(None, set(map(_package_of, self.sources)))
        files = {name: path for each in packages for name, path in _files_of(*each).items()}
        for name, source in self.sources.items():
            if name not in files:
                yield f"the module {name} is missing"
            elif _read(files[name]) != source:
                yield f"{files[name]} differs"


class Code:
    """All the code that trains some cells, as it was when the run began."""

    def __init__(self, added: Sequence[AddedFile]) -> None:
        self._added = {file.path: file for file in added}
        self._digests: dict[type, str] = {}
        self._reports = {point.module for point in metadata.entry_points(group="dmharness.reports")}
        versions = {name: version(name) for name in ("python", *CORE_LIBRARIES)}
        self._versions = {name: found for name, found in versions.items() if found != "missing"}
        self._sources = {
            name: _source_in_use(name, path)
            for name, path in _files_of(CORE_PACKAGE, Path(__file__).parents[1]).items()
            if name.split(".")[1] not in NOT_IN_TRAINING
        }
        self._core = _digest(self._versions, self._sources)

    def digests(self, cell: Cell) -> list[str]:
        """Return the digests of the core and of each plugin that trains the cell."""
        return [self._core, *map(self.digest, cell.plugins)]

    def digest(self, plugin: type) -> str:
        if plugin not in self._digests:
            definition, modules = _describe(plugin)
            self._digests[plugin] = _digest(*self._collect(modules, plugin), {"": definition})
        return self._digests[plugin]

    def versions(self) -> dict[str, str]:
        """Return, for the manifest, the versions of Python and of the libraries seen so far."""
        return self._versions | {"python": sys.version.split()[0], "optuna": version("optuna")}

    def payload(self, cells: Sequence[Cell]) -> Payload:
        for cell in cells:
            self.digests(cell)
        # A worker also imports these. Their code is in no key, and their libraries are not checked.
        modules = {cell.table.dataset.__module__ for cell in cells}
        modules.update(name for file in self._added.values() for name in _imports(file.source, ""))
        versions = dict(self._versions)
        self._collect(modules)
        self._versions = versions
        return Payload(versions, dict(self._sources), list(self._added.values()))

    def _collect(
        self, modules: Iterable[str], plugin: type | None = None
    ) -> tuple[dict[str, str], dict[str, bytes]]:
        """Return the versions and the sources of the packages that some modules lead to."""
        home = _package_of(plugin.__module__) if plugin else None
        versions: dict[str, str] = {}
        sources: dict[str, bytes] = {}
        pending, seen = set(modules), set[object]()
        while pending:
            wanted = pending.pop()
            package = _package_of(wanted)
            visit = wanted if wanted in self._reports else package
            if package is None or package[0] == CORE_PACKAGE or visit in seen:
                continue
            seen.add(visit)
            top, location = wanted.partition(".")[0], package[1]
            if top != CORE_PACKAGE and {"site-packages", "dist-packages"} & set(location.parts):
                versions |= {name: version(name) for name in _distributions().get(top, ())}
                if package != home:
                    continue
            for name, path in _files_of(*package).items():
                # A report draws pages, so it counts only if the training code imports it.
                if name in self._reports and name != wanted:
                    continue
                added = self._added.get(path)
                sources[name] = added.source if added else _source_in_use(name, path)
                pending.update(_imports(sources[name], name.rpartition(".")[0]))
                # Workers get a script's definitions by pickle, and added files by `Payload.added`.
                if name != "__main__" and path.stem == name.rpartition(".")[2]:
                    self._sources[name] = _read(path) if added else sources[name]
        self._versions |= dict(sorted(versions.items()))
        return versions, sources


def _digest(*parts: dict[str, Any]) -> str:
    return hashlib.sha256(repr([sorted(part.items()) for part in parts]).encode()).hexdigest()


_distributions = cache(metadata.packages_distributions)


def version(name: str) -> str:
    if name == "python":
        return f"{sys.version_info.major}.{sys.version_info.minor}"
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return "missing"


def _package_of(module: str) -> tuple[str, Path] | None:
    """Return the name and the place of the outermost package, or lone module, in a dotted name.

    Nothing is executed, because the folders above that package have no `__init__.py`.
    """
    names = list(accumulate(module.split("."), "{}.{}".format))
    if names[0] in sys.stdlib_module_names:
        return None
    for name in names[1:] if module.startswith(f"{CORE_PACKAGE}.plugins.") else names:
        file = getattr(sys.modules.get(name), "__dict__", {}).get("__file__")
        with suppress(ImportError, ValueError, AttributeError):
            if not file and (spec := importlib.util.find_spec(name)) and spec.has_location:
                file = spec.origin
        if file:
            return name, Path(file).parent if Path(file).stem == "__init__" else Path(file)
    return None


def _files_of(package: str, location: Path) -> dict[str, Path]:
    if not location.is_dir():
        return {package: location} if location.suffix == ".py" and location.is_file() else {}
    return {
        ".".join((package, *path.relative_to(location).with_suffix("").parts)): path
        for path in location.rglob("[!.]*.py")
    }


@cache
def _imports(source: bytes, package: str) -> set[str]:
    """Return the names that a module imports, also inside functions. Not all are modules."""
    names: set[str] = set()
    with suppress(SyntaxError):  # It cannot be imported either, which fails the cells that try.
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Import):
                names.update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                with suppress(ImportError):
                    base = importlib.util.resolve_name(
                        "." * node.level + (node.module or ""), package
                    )
                    names.update([base, *(f"{base}.{alias.name}" for alias in node.names)])
    return names


def _read(path: Path) -> bytes:
    # git may check text out with Windows line endings.
    return path.read_bytes().replace(b"\r\n", b"\n")


def _source_in_use(name: str, path: Path) -> bytes:
    """Return a module's source, or raise PluginError if it was edited after its import.

    Otherwise the old code would run, and its results would be stored under the key of the new.
    """
    source, name = _read(path), name.removesuffix(".__init__")
    spec = getattr(sys.modules.get(name), "__spec__", None)
    if spec is None:
        return source
    # A reload replaces the spec, and with it this note of what an earlier run saw.
    seen = getattr(spec, "dmharness_source", None)
    edited = seen is not None and seen != source
    if seen is None and type(spec.loader) is SourceFileLoader and not sys.dont_write_bytecode:
        # The import wrote the file's time and size into the header of its .pyc file (PEP 552).
        with suppress(OSError, struct.error), open(spec.cached, "rb") as cached:
            by_hash, *stamp = struct.unpack("<4xIII", cached.read(16))
            is_current = not by_hash and os.access(Path(spec.cached).parent, os.W_OK)
            edited = is_current and stamp != [int(path.stat().st_mtime), path.stat().st_size]
    if edited:
        raise PluginError(
            f"{path} has changed since it was imported, so the old code would run. "
            f"Reload the module {name}, or restart Python."
        )
    spec.dmharness_source = source
    return source


def _describe(plugin: type) -> tuple[bytes, set[str]]:
    """Return bytes that change with the plugin's definition, and the modules that it refers to."""
    pickler = _StablePickler(pickled := io.BytesIO())
    if _is_importable(plugin):
        # Its module may hold others that it imported by a computed name.
        held = [m for m in vars(sys.modules[plugin.__module__]).values() if type(m) is ModuleType]
        pickler.modules |= {m.__name__ for m in held if m.__package__ != plugin.__module__}
    try:
        pickler.dump(plugin)
    except Exception:
        # It holds something like an open file. No change in that could be seen, so none is assumed.
        return uuid.uuid4().bytes, pickler.modules
    return pickled.getvalue(), pickler.modules


def _is_importable(definition: type) -> bool:
    """Say whether a class's module and name identify it. They do not for a closure, a class made
    in a loop or a notebook's class, which depend on the values of the moment."""
    found: object = sys.modules.get(definition.__module__)
    for name in definition.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is definition and definition.__module__ != "__main__"


class _StablePickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Gives the same bytes in every process, for a digest, and notes the modules that it meets."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.modules: set[str] = set()

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Tensor):  # Its pickle holds a memory address.
            return tuple, ([value.detach().cpu().numpy()],)
        if isinstance(value, CodeType):
            # A notebook's function has no source file in which its imports could be found.
            module = ""
            for step in dis.get_instructions(value):
                if step.opname == "IMPORT_NAME":
                    self.modules.add(module := step.argval)
                elif step.opname == "IMPORT_FROM":
                    self.modules.add(f"{module}.{step.argval}")
            # Jupyter names a cell's file after the kernel's process.
            return self.dispatch_table[CodeType](value.replace(co_filename="", co_firstlineno=1))
        if isinstance(value, ModuleType):
            self.modules.add(value.__name__)
        elif isinstance(value, type) and value.__module__ != "builtins":
            # cloudpickle would give a local class a random identifier.
            self.modules.update(base.__module__ for base in value.__mro__)
            if _is_importable(value):
                return str, (f"{value.__module__}.{value.__qualname__}",)
            members = {} if issubclass(value, BaseModel) else vars(value)
            own = {
                k: v for k, v in members.items() if k not in ("_abc_impl", "__abstractmethods__")
            }
            return list, ([value.__qualname__],), None, iter([*value.__bases__, own])
        elif callable(value) and isinstance(home := getattr(value, "__module__", None), str):
            self.modules.add(home)
        return super().reducer_override(value)
