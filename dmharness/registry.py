"""The methods, tasks, datasets and encoders at hand, and the package that each comes from."""

import inspect
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, Generic, TypeAlias, TypeVar, cast

import pluggy

from dmharness import __version__, hookspecs
from dmharness.added import AddedFile
from dmharness.contracts.data import Dataset
from dmharness.contracts.encoder import Encoder, encoder_of
from dmharness.contracts.function import Divergence
from dmharness.contracts.method import Method, NoMatching
from dmharness.contracts.task import Task
from dmharness.entry_points import CORE_PACKAGE, BrokenPlugin, describe_failure, load_entry_points
from dmharness.errors import PluginError, suggest

NAME_PATTERN = r"\w[\w.+-]{0,63}"
"""Names become parts of file names and of `--only` patterns."""
NAME_RULE = "up to 64 letters, digits and _ . + -, with none of . + - first"

PluginClass = type[Method] | type[Task] | type[Dataset] | type[Encoder]
Addable: TypeAlias = str | os.PathLike[str] | PluginClass | Divergence | Callable[..., object]
Kind = TypeVar("Kind", Method, Task, Dataset, Encoder)

_HOOKS = {
    "dmharness_methods": Method,
    "dmharness_tasks": Task,
    "dmharness_datasets": Dataset,
    "dmharness_encoders": Encoder,
}


@dataclass(frozen=True)
class Entry(Generic[Kind]):
    plugin: type[Kind]
    package: str
    version: str
    entry_point: str = ""
    """The name under which its package declares the plugin."""

    @property
    def summary(self) -> str:
        return (self.plugin.__doc__ or "").strip().partition("\n")[0]


class Catalogue(Mapping[str, Entry[Kind]]):
    """Entries by name. A name with two providers is not listed, and looking it up is an error."""

    def __init__(self, kind: str) -> None:
        self.kind = kind
        self.providers: dict[str, list[Entry[Kind]]] = {}

    @property
    def conflicts(self) -> dict[str, str]:
        """A message for each name that has several providers."""
        return {
            name: f"the {self.kind} '{name}' comes from both "
            + " and ".join(f"{entry.package} ({entry.plugin.__module__})" for entry in entries)
            + ". Uninstall or rename one."
            for name, entries in self.providers.items()
            if len(entries) > 1
        }

    def __getitem__(self, name: str) -> Entry[Kind]:
        if len(self.providers[name]) > 1:
            raise PluginError(self.conflicts[name])
        return self.providers[name][0]

    def __contains__(self, name: object) -> bool:
        return name in list(self)

    def __iter__(self) -> Iterator[str]:
        return (name for name in sorted(self.providers) if len(self.providers[name]) == 1)

    def __len__(self) -> int:
        return sum(1 for _ in self)


class Registry:
    """`Registry()` knows only `erm`; `Registry.discover()` adds the installed plugins."""

    def __init__(self) -> None:
        self.methods: Catalogue[Method] = Catalogue("method")
        self.tasks: Catalogue[Task] = Catalogue("task")
        self.datasets: Catalogue[Dataset] = Catalogue("dataset")
        self.encoders: Catalogue[Encoder] = Catalogue("encoder")
        self.broken: list[BrokenPlugin] = []
        self.hidden_methods: set[str] = set()
        """Bundled ones whose names were taken by added ones."""
        self.added_files: list[AddedFile] = []
        self._register([NoMatching], CORE_PACKAGE, __version__)

    @classmethod
    def discover(cls) -> "Registry":
        registry = cls()
        plugins, registry.broken = load_entry_points("dmharness")
        for plugin in plugins:
            try:
                classes = _contributions(plugin.module)
            except Exception as error:
                registry.broken.append(BrokenPlugin(plugin.name, plugin.package, _cause(error)))
            else:
                registry._register(classes, plugin.package, plugin.version, plugin.name)
        return registry

    @property
    def catalogues(self) -> tuple[Catalogue[Any], ...]:
        """In the order of their hooks."""
        return self.methods, self.tasks, self.datasets, self.encoders

    @property
    def conflicts(self) -> list[str]:
        """A message for each name that cannot be used, because several plugins provide it."""
        return [message for each in self.catalogues for message in each.conflicts.values()]

    def add(self, item: Addable) -> list[str]:
        """Add a .py file, a class or a decorated function. Returns the names of its methods."""
        try:
            if isinstance(item, str | os.PathLike):
                file = _read_file(Path(item))
                classes = _contributions(file.execute())
                package, version = Path(item).name, file.digest
                self.added_files.append(file)
            else:
                classes = [as_plugin(item)]
                package, version = classes[0].__module__, "unversioned"
            for plugin in classes:
                self._hide_bundled_method(plugin)
                self._refuse_taken_name(plugin)
        except Exception as error:
            raise PluginError(f"Cannot add {item}: {_cause(error)}") from error
        self._register(classes, package, version)
        return [plugin.name for plugin in classes if issubclass(plugin, Method)]

    def _catalogue(self, plugin: PluginClass) -> Catalogue[Any]:
        kinds = zip(_HOOKS.values(), self.catalogues, strict=True)
        return next(catalogue for kind, catalogue in kinds if issubclass(plugin, kind))

    def _register(
        self, classes: Iterable[PluginClass], package: str, version: str, entry_point: str = ""
    ) -> None:
        for plugin in classes:
            entries = self._catalogue(plugin).providers.setdefault(plugin.name, [])
            if all(entry.plugin is not plugin for entry in entries):
                entries.append(Entry(plugin, package, version, entry_point))

    def _hide_bundled_method(self, plugin: PluginClass) -> None:
        """So that a user's `energy` does not stop working on the day that one is bundled."""
        entries = self.methods.providers.get(plugin.name, []) if issubclass(plugin, Method) else []
        if any(e.package == CORE_PACKAGE and e.plugin is not plugin for e in entries):
            entries[:] = [entry for entry in entries if entry.package != CORE_PACKAGE]
            self.hidden_methods.add(plugin.name)

    def _refuse_taken_name(self, plugin: PluginClass) -> None:
        catalogue = self._catalogue(plugin)
        for entry in catalogue.providers.get(plugin.name, []):
            if entry.plugin is not plugin:
                raise PluginError(
                    f"{entry.package} already has a {catalogue.kind} named '{plugin.name}'. "
                    "Give yours another name."
                )


def _cause(error: BaseException) -> str:
    return str(error) if isinstance(error, PluginError) else describe_failure(error)


def _read_file(path: Path) -> AddedFile:
    if not path.is_file():
        raise PluginError("there is no such file.")
    return AddedFile(path.resolve(), path.read_bytes())


def _contributions(module: ModuleType) -> list[PluginClass]:
    """What a module's hooks return, and its decorated functions."""
    manager = pluggy.PluginManager("dmharness")
    manager.add_hookspecs(hookspecs)
    manager.register(module)
    for name, value in vars(module).items():
        marked = manager.parse_hookimpl_opts(module, name)
        if marked is not None and (marked.get("specname") or name) not in _HOOKS:
            raise PluginError(f"'{name}' is not a hook. {suggest(name, _HOOKS)}")
        if marked is None and name in _HOOKS and inspect.isfunction(value):
            raise PluginError(f"'{name}' lacks the decorator @dmharness.hookimpl.")

    classes = [
        as_plugin(value)
        for value in vars(module).values()
        if isinstance(value, Divergence) or encoder_of(value)
    ]
    for hook, kind in _HOOKS.items():
        for returned in getattr(manager.hook, hook)():
            if not isinstance(returned, Iterable):
                raise PluginError(f"{hook} must return a list of classes, not {returned!r}.")
            classes += [as_plugin(item, (kind,)) for item in returned]
    if not classes:
        raise PluginError(
            "it provides nothing. Put @dmharness.divergence on a function, or return classes "
            f"from a hook ({', '.join(_HOOKS)})."
        )
    return list(dict.fromkeys(classes))


def as_plugin(item: object, kinds: tuple[type, ...] = tuple(_HOOKS.values())) -> PluginClass:
    """The class that a class or a decorated function stands for, if it can be registered."""
    plugin: Any = item.method if isinstance(item, Divergence) else encoder_of(item) or item
    if not (isinstance(plugin, type) and issubclass(plugin, kinds)):
        expected = " or ".join(kind.__name__ for kind in kinds)
        hint = " Put @dmharness.divergence on it." if inspect.isfunction(item) else ""
        raise PluginError(f"{item!r} is not a subclass of {expected}.{hint}")
    name = getattr(plugin, "name", None)
    if not (isinstance(name, str) and re.fullmatch(NAME_PATTERN, name)):
        raise PluginError(f"{plugin.__name__}.name must be {NAME_RULE}, not {name!r}.")
    if name == NoMatching.name and plugin is not NoMatching:
        raise PluginError(f"the name '{name}' belongs to the baseline.")
    if missing := sorted(getattr(plugin, "__abstractmethods__", ())):
        raise PluginError(f"{plugin.__name__} does not implement {', '.join(missing)}.")
    return cast(PluginClass, plugin)
