"""Multiply a spec out into cells, refusing it before any training if a part is wrong."""

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain, product
from os import PathLike
from pathlib import Path
from typing import Any

from dmharness.contracts.method import Method, NoMatching
from dmharness.contracts.options import Circumstances, Tunable, declared_ranges
from dmharness.contracts.task import Task
from dmharness.data.own.entry import OwnData
from dmharness.errors import PluginError, suggest
from dmharness.registry import NAME_PATTERN, NAME_RULE, Catalogue, Kind, Registry
from dmharness.spec.cells import Cell, Table
from dmharness.spec.document import KeyPath, Source, check_plain_data, plain_copy
from dmharness.spec.effects import no_effect, stated_keys
from dmharness.spec.loading import find_spec, read_yaml
from dmharness.spec.models import MethodEntry, Spec, TaskEntry
from dmharness.spec.naming import table_identity, table_names
from dmharness.spec.own_datasets import OwnDatasets
from dmharness.spec.sections import Section, Stated, effective_settings, float_options, stated_in
from dmharness.spec.settings import ModelOptions, TrainOptions
from dmharness.spec.validation import validate

MAX_CELLS = 10_000
MAX_RUNS = 1_000_000
TUNABLE_IN_TRAIN = ("learning_rate", "weight_decay")
"""The rest of `train` is shared by all the replicas of a stack."""

SpecLike = str | PathLike[str] | Mapping[str, Any] | Spec


@dataclass(frozen=True)
class Plan:
    spec: Spec
    """With its name filled in, and the added methods among its own."""
    cells: tuple[Cell, ...]


def plan(
    spec: SpecLike,
    registry: Registry,
    *,
    added_methods: Sequence[str] = (),
    say: Callable[[str], None],
) -> Plan:
    """Every table with every method, in the spec's order, `erm` first in each table."""
    written, source = _read(spec, say)
    named = {entry.method for entry in written.methods}
    for index, entry in enumerate(written.methods):
        if entry.method in registry.hidden_methods:
            cause = f"'{entry.method}' is both bundled and added. Give yours another name."
            raise source.error(("methods", index), cause)
    added = [MethodEntry(method=name) for name in dict.fromkeys(added_methods) if name not in named]
    whole = written.model_copy(update={"methods": [*written.methods, *added]})
    own = OwnDatasets(Path(source.file or ".").parent, registry.datasets.providers)
    return Plan(whole, _Planner(whole, source, registry, own).cells())


def _read(spec: SpecLike, say: Callable[[str], None]) -> tuple[Spec, Source]:
    data: object
    if isinstance(spec, str | PathLike):
        path = find_spec(Path(spec), say)
        data, source = read_yaml(path)
        if isinstance(data, dict):
            data.setdefault("name", path.stem)
    else:
        source = Source()
        # Defaults are left out, so that they do not count as keys that the user stated.
        given = spec.model_dump(exclude_unset=True) if isinstance(spec, Spec) else spec
        data = plain_copy(given, source)
    check_plain_data(data, source)
    return validate(Spec, data, source.error), source


@dataclass(frozen=True)
class _Row:
    """A method as the spec sets it up, which is the same in every table."""

    label: str
    method: type[Method]
    options: Tunable[Method.Options]
    path: KeyPath


@dataclass(frozen=True)
class _Planner:
    spec: Spec
    source: Source
    registry: Registry
    own: OwnDatasets

    def cells(self) -> tuple[Cell, ...]:
        rows = self._rows()
        tables = self._tables(len(rows))
        runs = len(tables) * len(rows) * (self.spec.seeds + self.spec.trials)
        if runs > MAX_RUNS:
            raise self.source.error(
                ("seeds" if self.spec.seeds > self.spec.trials else "trials",),
                f"cells x (seeds + trials) makes more than {MAX_RUNS:,} runs, which is the limit.",
            )
        for table, row in product(tables, rows):
            if row.label in table.task.references:
                cause = (
                    f"{table.task.name} has a row '{row.label}' of its own. Use another `label`."
                )
                raise self.source.error(row.path, cause)
        cells = [
            [
                Cell(table, row.label, row.method, row.options, "method" if index else "baseline")
                for index, row in enumerate(rows)
            ]
            for table in tables
        ]
        self._refuse_keys_without_effect(cells)
        return tuple(chain.from_iterable(cells))

    def _refuse_keys_without_effect(self, by_table: Sequence[Sequence[Cell]]) -> None:
        """Refuse those that the spec alone shows. The data may show more, once it is read."""
        tuned = False
        for baseline, *others in by_table:
            run = [cell for cell in others if not cell.skip_reason]
            has_slack = any(cell.options.values.delta is not None for cell in run)
            baseline.table.check_stated_keys(Circumstances(bool(run), has_slack))
            tuned = tuned or any(cell.search_space for cell in (baseline, *run))
        if "trials" in self.spec.model_fields_set and self.spec.trials and not tuned:
            cause = "every option that could be tuned has a fixed value"
            raise no_effect(self.source.locate(("trials",)), "trials", cause)

    def _look_up(self, catalogue: Catalogue[Kind], name: Stated) -> type[Kind]:
        try:
            return catalogue[name.value].plugin
        except PluginError as error:
            raise PluginError(f"{self.source.locate(name.path)}: {error}") from None
        except KeyError:
            advice = suggest(name.value, catalogue.providers)
            lines = [f"unknown {catalogue.kind} '{name.value}'. {advice}", *self.registry.broken]
            raise self.source.error(name.path, "\n  ".join(map(str, lines))) from None

    def _rows(self) -> list[_Row]:
        rows = [_Row(NoMatching.name, NoMatching, Tunable(NoMatching.Options()), ())]
        by_label: dict[str, KeyPath] = {}
        by_settings: dict[str, KeyPath] = {}
        for index, entry in enumerate(self.spec.methods):
            row = self._row(entry, ("methods", index))
            advice = "To run a method twice, give each its own `label` and other settings."
            settings = repr((entry.method, effective_settings(row.options)))
            self._refuse_repeat(by_label, row.label.casefold(), row.path, "method", advice)
            self._refuse_repeat(by_settings, settings, row.path, "method", advice)
            if row.method is not NoMatching:
                rows.append(row)
        return rows

    def _row(self, entry: MethodEntry, path: KeyPath) -> _Row:
        method = self._look_up(self.registry.methods, Stated(entry.method, path))
        label = entry.method if entry.label is None else entry.label
        if method is NoMatching and (entry.model_extra or label != entry.method):
            raise self.source.error(path, f"{method.name} is the baseline, and takes no settings.")
        if not re.fullmatch(NAME_PATTERN, label):
            raise self.source.error((*path, "label"), f"must be {NAME_RULE}.")
        if label.casefold() in self.registry.methods.keys() - {entry.method}:
            raise self.source.error((*path, "label"), f"'{label}' is the name of another method.")
        tunable = {*float_options(method.Options), *declared_ranges(method.Options)}
        section = Section(method.Options, tunable, self.source, path, MethodEntry.model_fields)
        return _Row(label, method, section.resolve(stated_in(entry.model_extra, path)), path)

    def _tables(self, rows: int) -> list[Table]:
        # A wrong top-level value is an error even where every task overrides it.
        for name, section in self._shared_sections(()).items():
            section.resolve(stated_in(getattr(self.spec, name), (name,)))

        tables: list[Table] = []
        stated: list[dict[str, Stated]] = []
        seen: dict[str, KeyPath] = {}
        for index, entry in enumerate(self.spec.tasks):
            path = ("tasks", index)
            named = Stated(entry.task, (*path, "task")).each()
            tasks = [self._look_up(self.registry.tasks, name) for name in named]
            self._refuse_unused_target(tasks, entry, path)
            for task in tasks:
                room = MAX_CELLS // rows - len(tables)
                for table, values in self._multiply(task, entry, path, room):
                    advice = f"{task.name} on {table.dataset.name} has the same settings twice."
                    self._refuse_repeat(seen, table_identity(table), path, "table", advice)
                    tables.append(table)
                    stated.append(values)
        names = table_names(tables)
        keys = stated_keys(dict(zip(names, stated, strict=True)), self.source)
        return [
            replace(table, name=name, stated_keys=tuple(keys[name]))
            for table, name in zip(tables, names, strict=True)
        ]

    def _refuse_unused_target(
        self, tasks: Sequence[type[Task]], entry: TaskEntry, path: KeyPath
    ) -> None:
        for dataset in Stated(entry.dataset, (*path, "dataset")).each():
            has_target = isinstance(dataset.value, OwnData) and dataset.value.target is not None
            if has_target and all(task.source_only for task in tasks):
                cause = f"{tasks[0].name} reads only `file`, and scores on `test` if that is given"
                raise no_effect(self.source.locate((*dataset.path, "target")), "target", cause)

    def _shared_sections(self, path: KeyPath) -> dict[str, Section[Any]]:
        return {
            "model": Section(ModelOptions, (), self.source, (*path, "model")),
            "train": Section(TrainOptions, TUNABLE_IN_TRAIN, self.source, (*path, "train")),
        }

    def _multiply(
        self, task: type[Task], entry: TaskEntry, path: KeyPath, room: int
    ) -> Iterator[tuple[Table, dict[str, Stated]]]:
        """Yield the entry's tables, not yet named, each with the values that are stated for it.

        They are counted before any is built.
        """
        tunable = declared_ranges(task.Options)
        own = Section(task.Options, tunable, self.source, path, TaskEntry.model_fields)
        sections = {"task": own, **self._shared_sections(path)}
        written = {"task": entry.model_extra, "model": entry.model, "train": entry.train}
        axes = {
            (name, key): section.alternatives(key, stated)
            for name, section in sections.items()
            for key, stated in stated_in(written[name], section.path).items()
        }
        datasets = Stated(entry.dataset, (*path, "dataset")).each()
        if len(datasets) * math.prod(map(len, axes.values())) > room:
            cause = f"methods x tasks makes more than {MAX_CELLS:,} cells, which is the limit."
            raise self.source.error(path, cause)

        for dataset, *choices in product(datasets, *axes.values()):
            stated = {
                "task": {},
                "model": stated_in(self.spec.model, ("model",)),
                "train": stated_in(self.spec.train, ("train",)),
            }
            for (name, key), choice in zip(axes, choices, strict=True):
                stated[name][key] = choice
            options = own.resolve(stated["task"])
            if isinstance(dataset.value, OwnData):
                data = self.own.dataset(dataset.value, options.values)
            else:
                data = self._look_up(self.registry.datasets, dataset)
            defaults = {
                name: {**task.defaults.get(name, {}), **data.defaults.get(name, {})}
                for name in ("model", "train")
            }
            by_dataset = data.defaults.get("train", {})
            if "steps" in {*stated["train"], *by_dataset} and "max_epochs" not in by_dataset:
                defaults["train"].pop("max_epochs", None)
            model = sections["model"].resolve(stated["model"], defaults["model"]).values
            encoder = None
            if model.encoder is not None:
                named = stated["model"].get("encoder", Stated(model.encoder, path))
                encoder = self._look_up(self.registry.encoders, named)
            table = Table(
                name="",
                task=task,
                options=options,
                dataset=data,
                model=model,
                train=sections["train"].resolve(stated["train"], defaults["train"]),
                location=self.source.locate(path),
                encoder=encoder,
            )
            shared = {f"{name}.{key}": v for name in defaults for key, v in stated[name].items()}
            yield table, stated["task"] | shared

    def _refuse_repeat(
        self, seen: dict[str, KeyPath], identity: str, path: KeyPath, what: str, advice: str
    ) -> None:
        if identity in seen:
            first = self.source.locate(seen[identity])
            raise self.source.error(path, f"repeats the {what} at {first}. {advice}")
        seen[identity] = path
