"""The plugins at hand, by kind and name, and where each comes from."""

import inspect
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from types import ModuleType
from typing import Any, cast

from dmharness import __version__
from dmharness.contracts.data import Dataset
from dmharness.contracts.estimator import Estimator, PostProcessor
from dmharness.contracts.function import Divergence
from dmharness.contracts.method import Method, NoMatching, has_penalty, loss_of
from dmharness.contracts.model import Encoder, Model, encoder_of
from dmharness.contracts.options import Candidate
from dmharness.contracts.task import Task, lineage
from dmharness.discovery import (
    CORE_PACKAGE,
    AddedFile,
    BrokenPlugin,
    Origin,
    adding,
    call_hooks,
    load_entry_points,
)
from dmharness.errors import PluginError, suggest
from dmharness.hookspecs import ADDED_HOOKS, HOOKS, PLUGIN_GROUP, REPORTS_HOOK
from dmharness.records import ReportRecord
from dmharness.reporting import sections
from dmharness.reporting.contract import TaskReport

NAME_PATTERN = r"\w[\w.+-]{0,63}"
"""Names become parts of file names and of `--only` patterns."""
NAME_RULE = "up to 64 letters, digits and _ . + -, with none of . + - first"

PluginClass = type[Candidate] | type[Model] | type[Task] | type[Dataset]
type Addable = (
    str | os.PathLike[str] | PluginClass | type[TaskReport] | Divergence | Callable[..., object]
)

BASES: dict[str, type] = {
    "method": Method,
    "estimator": Estimator,
    "post-processor": PostProcessor,
    "model": Model,
    "task": Task,
    "dataset": Dataset,
    "encoder": Encoder,
}


@dataclass(frozen=True, kw_only=True)
class Entry[Kind](Origin):
    plugin: type[Kind]

    @property
    def summary(self) -> str:
        return (self.plugin.__doc__ or "").strip().partition("\n")[0]


class Catalogue[Kind](Mapping[str, Entry[Kind]]):
    """Maps names to entries. A name with two providers is not listed, and cannot be looked up."""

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
        self.estimators: Catalogue[Estimator] = Catalogue("estimator")
        self.post_processors: Catalogue[PostProcessor] = Catalogue("post-processor")
        self.models: Catalogue[Model] = Catalogue("model")
        self.tasks: Catalogue[Task] = Catalogue("task")
        self.datasets: Catalogue[Dataset] = Catalogue("dataset")
        self.encoders: Catalogue[Encoder] = Catalogue("encoder")
        self.broken: list[BrokenPlugin] = []
        self.hidden_methods: set[str] = set()
        """The names of bundled methods that added ones have taken."""
        self.added_files: list[AddedFile] = []
        self.added_reports = sections.AddedReports()
        self._register([NoMatching], Origin(CORE_PACKAGE, __version__))

    @classmethod
    def discover(cls) -> "Registry":
        registry = cls()
        loaded, registry.broken = load_entry_points(
            PLUGIN_GROUP, lambda module: _contents(module, tuple(HOOKS.values()))[0]
        )
        for origin, classes in loaded:
            registry._register(classes, origin)
        return registry

    @property
    def catalogues(self) -> tuple[Catalogue[Any], ...]:
        return tuple(each for each in vars(self).values() if isinstance(each, Catalogue))

    @property
    def candidates(self) -> Catalogue[Candidate]:
        """Methods, estimators and post-processors, which share one list in a spec."""
        merged: Catalogue[Any] = Catalogue("method")
        for catalogue in (self.methods, self.estimators, self.post_processors):
            for name, entries in catalogue.providers.items():
                merged.providers.setdefault(name, []).extend(entries)
        return merged

    @property
    def namespaces(self) -> tuple[Catalogue[Any], ...]:
        """The catalogues within which each name must be unique."""
        return self.candidates, self.models, self.tasks, self.datasets, self.encoders

    @property
    def conflicts(self) -> list[str]:
        """A message for each name that cannot be used, because several plugins provide it."""
        return [message for each in self.namespaces for message in each.conflicts.values()]

    def add(self, item: Addable) -> list[str]:
        """Add a .py file, a class or a decorated function. Return the names of its candidates."""
        with adding(item):
            if isinstance(item, str | os.PathLike):
                file = AddedFile.read(Path(item))
                classes, reports = _contents(file.execute(), ADDED_HOOKS)
                origin = Origin(Path(item).name, file.digest)
                self.added_reports.add(reports, origin.package)
                self.added_files.append(file)
            elif isinstance(item, type) and issubclass(item, TaskReport):
                self.added_reports.add([item], item.__module__)
                return []
            else:
                classes = [as_plugin(item)]
                origin = Origin(classes[0].__module__, "unversioned")
            for plugin in classes:
                self._claim_name(plugin)
        self._register(classes, origin)
        return [plugin.name for plugin in classes if issubclass(plugin, Candidate)]

    def reports_for(self, tasks: Iterable[type[Task]]) -> dict[str, ReportRecord | None]:
        """Return each task's own report, or else that of the nearest task that it derives from."""
        known = {
            name
            for entries in self.tasks.providers.values()
            for entry in entries
            for name in lineage(entry.plugin)
        }
        for name, added in self.added_reports.items():
            if name not in known:
                raise PluginError(
                    f"The report from {added.record.source} is for '{name}', which is no task. "
                    + suggest(name, known)
                )
        with self.added_reports.in_use():
            found = sections.at_hand()
        return {task.name: self._report_for(task, found) for task in tasks}

    def _report_for(self, task: type[Task], found: sections.Sections) -> ReportRecord | None:
        for name in lineage(task):
            if name in found.provided:
                return found.provided[name].record
            for entry, broken in product(self.tasks.providers.get(name, []), found.broken):
                # The bundled plugins share one package, and differ in their entry points' names.
                own = entry.package != CORE_PACKAGE or entry.entry_point == broken.name
                if entry.package == broken.package and own:
                    raise PluginError(f"Task '{task.name}' cannot be judged: the report {broken}.")
        return None

    def _catalogue(self, plugin: PluginClass) -> Catalogue[Any]:
        return next(each for each in self.catalogues if each.kind == kind_of(plugin))

    def _register(self, classes: Iterable[PluginClass], origin: Origin) -> None:
        for plugin in classes:
            entries = self._catalogue(plugin).providers.setdefault(plugin.name, [])
            if all(entry.plugin is not plugin for entry in entries):
                entries.append(Entry(**vars(origin), plugin=plugin))

    def _claim_name(self, plugin: PluginClass) -> None:
        """Refuse an added plugin whose name is taken, unless that is by a bundled method.

        A user's `energy` must not stop working on the day that one is bundled.
        """
        is_candidate = issubclass(plugin, Candidate)
        namespace = self.candidates if is_candidate else self._catalogue(plugin)
        for entry in namespace.providers.get(plugin.name, []):
            catalogue = self._catalogue(entry.plugin)
            if entry.plugin is plugin:
                continue
            if not is_candidate or entry.package != CORE_PACKAGE:
                raise PluginError(
                    f"{entry.package} already has the {catalogue.kind} '{plugin.name}'. "
                    "Give yours another name."
                )
            catalogue.providers[plugin.name].remove(entry)
            if not catalogue.providers[plugin.name]:
                del catalogue.providers[plugin.name]
            self.hidden_methods.add(plugin.name)


def kind_of(plugin: type) -> str:
    # The search runs backwards because an encoder is a model too.
    return next(kind for kind, base in reversed(BASES.items()) if issubclass(plugin, base))


def _contents(module: ModuleType, hooks: tuple[str, ...]) -> tuple[list[PluginClass], list[object]]:
    """Return a module's plugin classes, those of its decorated functions too, and its reports."""
    items = call_hooks(module, hooks)
    classes = [
        as_plugin(value)
        for value in vars(module).values()
        if isinstance(value, Divergence) or encoder_of(value)
    ]
    classes += [as_plugin(item, (BASES[kind],)) for kind in HOOKS for item in items[HOOKS[kind]]]
    if not classes and not items.get(REPORTS_HOOK):
        raise PluginError(
            "it provides nothing. Put @dmharness.divergence on a function, or return classes "
            f"from a hook ({', '.join(hooks)})."
        )
    return list(dict.fromkeys(classes)), items.get(REPORTS_HOOK, [])


def as_plugin(item: object, kinds: tuple[type, ...] = tuple(BASES.values())) -> PluginClass:
    """Return the class that a class or a decorated function stands for, if it is a valid one."""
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
    if issubclass(plugin, Method) and not has_penalty(plugin) and loss_of(plugin) is Method.loss:
        raise PluginError(f"{plugin.__name__} does not implement penalty or loss(step).")
    if issubclass(plugin, Candidate) and isinstance(plugin.suits, str):
        raise PluginError(f"{plugin.__name__}.suits must be a tuple, as in ('{plugin.suits}',).")
    return cast(PluginClass, plugin)
