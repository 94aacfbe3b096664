"""Import plugins from entry points and from `--add` files, and call their hooks.

pluggy's own loader is not used, because it keeps whichever duplicate it meets first and stops at
the first broken plugin. Nothing here imports torch.
"""

import hashlib
import inspect
import re
import sys
import traceback
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module, metadata
from pathlib import Path
from types import ModuleType
from typing import Any

from pluggy import PluginManager

from dmharness import hookspecs
from dmharness.errors import PluginError, suggest

CORE_PACKAGE = "dmharness"


@dataclass(frozen=True)
class Origin:
    """The package, or the added file, that a plugin comes from."""

    package: str
    version: str
    entry_point: str = ""


@dataclass(frozen=True)
class BrokenPlugin:
    name: str
    package: str
    error: str

    def __str__(self) -> str:
        return f"plugin '{self.name}' from {self.package} is broken: {self.error}"


def as_pip_reads(name: str) -> str:
    """Normalise a package's name, so that all of its spellings are equal."""
    return re.sub(r"[-_.]+", "-", name).lower()


def describe_failure(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"


def cause_of(error: BaseException) -> str:
    return str(error) if isinstance(error, PluginError) else describe_failure(error)


def load_entry_points[Contents](
    group: str, read: Callable[[ModuleType], Contents]
) -> tuple[list[tuple[Origin, Contents]], list[BrokenPlugin]]:
    """Import each plugin of the group and `read` it. Return those that worked, and the others.

    A plugin that is installed alone hides the bundled one of its name. It does so even when it is
    broken, because a run would otherwise use other code than the user installed.
    """
    modules = {
        Origin(point.dist.name, point.dist.version, point.name): point.module
        for point in metadata.entry_points(group=group)
        if point.dist is not None
    }
    outside = {origin.entry_point for origin in modules if origin.package != CORE_PACKAGE}
    loaded, broken = [], []
    for origin in sorted(modules, key=lambda each: (each.entry_point, each.package)):
        if origin.package == CORE_PACKAGE and origin.entry_point in outside:
            continue
        try:
            loaded.append((origin, read(import_module(modules[origin]))))
        except (Exception, SystemExit) as error:
            broken.append(BrokenPlugin(origin.entry_point, origin.package, cause_of(error)))
    return loaded, broken


def call_hooks(module: ModuleType, hooks: Collection[str]) -> dict[str, list[Any]]:
    """Return the items that a module gives for each of `hooks`. It may implement no others."""
    # Each module has a manager of its own, so that one plugin's fault cannot silence the others.
    manager = PluginManager("dmharness")
    manager.add_hookspecs(hookspecs)
    manager.register(module)
    for name, value in vars(module).items():
        marked = manager.parse_hookimpl_opts(module, name)
        if marked is None and name in hooks and inspect.isfunction(value):
            raise PluginError(f"'{name}' lacks the decorator @dmharness.hookimpl.")
        if marked is not None and (hook := marked.get("specname") or name) not in hooks:
            for group, of_group in hookspecs.GROUPS.items():
                if hook in of_group:
                    raise PluginError(
                        f"'{name}' belongs in a module that a package names in the entry-point "
                        f"group {group}."
                    )
            raise PluginError(f"'{name}' is not a hook. {suggest(name, hooks)}")

    items: dict[str, list[Any]] = {hook: [] for hook in hooks}
    for hook in hooks:
        for returned in getattr(manager.hook, hook)():
            if not isinstance(returned, Iterable):
                raise PluginError(f"{hook} must return a list of classes, not {returned!r}.")
            items[hook] += returned
    return items


@contextmanager
def adding(item: object) -> Iterator[None]:
    """Report any exception inside the block as a fault of the item that is being added."""
    try:
        yield
    except Exception as error:
        raise PluginError(f"Cannot add {item}: {cause_of(error)}") from error


@dataclass(frozen=True)
class AddedFile:
    """A file given with `--add`. It holds the source, so an edit cannot reach a run midway."""

    path: Path
    source: bytes

    @classmethod
    def read(cls, path: Path) -> "AddedFile":
        if not path.is_file():
            raise PluginError("there is no such file.")
        return cls(path.resolve(), path.read_bytes())

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.source).hexdigest()[:12]

    def execute(self) -> ModuleType:
        # Last on the path, so that a neighbour can be imported but cannot hide a library.
        if str(self.path.parent) not in sys.path:
            sys.path.append(str(self.path.parent))
        # Under its own name, a file called random.py would replace the standard library's.
        module = ModuleType(f"dmharness_added_{self.digest}")
        module.__file__ = str(self.path)
        sys.modules[module.__name__] = module
        code = compile(self.source, module.__file__, "exec", dont_inherit=True)
        try:
            exec(code, vars(module))
        except (Exception, SystemExit) as error:
            frames = traceback.extract_tb(error.__traceback__)
            line = [frame.lineno for frame in frames if frame.filename == module.__file__][-1]
            raise PluginError(f"line {line}: {describe_failure(error)}") from error
        return module
