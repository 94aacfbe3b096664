"""Multiply a spec out into cells, refusing it before any training if a part is wrong."""

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain, product
from os import PathLike
from pathlib import Path
from typing import Any

from dmharness.contracts.estimator import Estimator, PostProcessor
from dmharness.contracts.method import Method, NoMatching, has_penalty
from dmharness.contracts.model import Model
from dmharness.contracts.options import Candidate, Circumstances, Search, Tunable, declared_ranges
from dmharness.contracts.task import Task
from dmharness.data.own.entry import OwnData
from dmharness.errors import DataError, PluginError, UserError, suggest
from dmharness.records import PartRecord
from dmharness.registry import NAME_PATTERN, NAME_RULE, Catalogue, Registry
from dmharness.spec.cells import DEFAULT_FAMILY, Cell, Part, Table, table_identity, table_names
from dmharness.spec.document import (
    KeyPath,
    Locator,
    check_plain_data,
    find_spec,
    plain_copy,
    read_yaml,
)
from dmharness.spec.models import MethodEntry, Spec, TaskEntry, TrainOptions
from dmharness.spec.options import (
    Section,
    Stated,
    effective_settings,
    no_effect,
    numeric_options,
    stated_in,
    stated_keys,
    validate,
)
from dmharness.spec.own_datasets import OwnDatasets

MAX_CELLS = 10_000
TOO_MANY_CELLS = f"methods x tasks makes more than {MAX_CELLS:,} cells, which is the limit."
MAX_RUNS = 1_000_000
TUNABLE_IN_TRAIN = (
    "learning_rate",
    "backbone_learning_rate",
    "weight_decay",
    "batch_size",
    "steps",
)
SELECTORS = ("family", "encoder")
"""The keys of `model` that choose the network. A task that states one overrides both."""

Defaults = Mapping[str, Mapping[str, object]]
HEAD_DEFAULTS: Defaults = {"model": {"latent": 64}, "train": {"max_epochs": 40}}
"""For a head on a backbone's features, which has many classes to tell apart and learns quickly.
The task's and the dataset's defaults override them."""
FINE_TUNING_DEFAULTS: Defaults = {
    "train": {"batch_size": 64, "max_epochs": 10, "backbone_learning_rate": Search(3e-6, 1e-4)}
}
"""These override the task's, since each row now passes through the backbone."""

SpecLike = str | PathLike[str] | Mapping[str, Any] | Spec


@dataclass(frozen=True)
class Plan:
    spec: Spec
    """The spec with its name filled in, and with the added methods among its own."""
    cells: tuple[Cell, ...]


def plan(
    spec: SpecLike,
    registry: Registry,
    *,
    added_methods: Sequence[str] = (),
    say: Callable[[str], None],
) -> Plan:
    """Make a cell for each row of each table, in the spec's order and with `erm` first."""
    written, source = _read(spec, say)
    named: set[str] = set()
    for index, entry in enumerate(written.methods):
        named.update(_part_names(entry, registry))
        if hidden := named & registry.hidden_methods:
            cause = f"'{min(hidden)}' is both bundled and added. Give yours another name."
            raise source.error(("methods", index), cause)
    added = [MethodEntry(method=name) for name in dict.fromkeys(added_methods) if name not in named]
    whole = written.model_copy(update={"methods": [*written.methods, *added]})
    own = OwnDatasets(Path(source.file or ".").parent, registry.datasets.providers)
    return Plan(whole, _Planner(whole, source, registry, own).cells(len(added)))


def _part_names(entry: MethodEntry, registry: Registry) -> list[str]:
    """Split a sum such as `mmd+coral`, unless one plugin has that whole name."""
    if entry.method in registry.candidates.providers:
        return [entry.method]
    return [name.strip() for name in entry.method.split("+")]


def _read(spec: SpecLike, say: Callable[[str], None]) -> tuple[Spec, Locator]:
    data: object
    if isinstance(spec, str | PathLike):
        path = find_spec(Path(spec), say)
        data, source = read_yaml(path)
        if isinstance(data, dict):
            data.setdefault("name", path.stem)
    else:
        source = Locator()
        # Defaults are left out, so that they do not count as keys that the user stated.
        given = spec.model_dump(exclude_unset=True) if isinstance(spec, Spec) else spec
        data = plain_copy(given, source)
    check_plain_data(data, source)
    return validate(Spec, data, source.error), source


def _is_set(key: str, stated: Mapping[str, Stated], *defaults: Defaults) -> bool:
    """Say whether a key of `model` is set, before the options are resolved. Later defaults win."""
    values = [each["model"][key] for each in defaults if key in each.get("model", {})]
    return bool(stated[key].value if key in stated else values and values[-1])


def _fault_of_sum(plugins: Sequence[type[Candidate]]) -> str:
    """Return why these cannot form one row, or else ""."""
    fitted = [plugin for plugin in plugins if not issubclass(plugin, PostProcessor)]
    replacing = [p.name for p in fitted if issubclass(p, Method) and p.replaces_task_loss]
    if len(set(plugins)) < len(plugins):
        return "has one part twice"
    if fitted != list(plugins[: len(fitted)]):
        return "has a post-processor before a method. Write the post-processors last"
    if len(fitted) > 1 and any(issubclass(plugin, Estimator) for plugin in fitted):
        return "adds to an estimator, which trains itself. Only post-processors can follow one"
    return f"replaces the task loss twice, by {' and '.join(replacing)}" if replacing[1:] else ""


@dataclass(frozen=True)
class _Row:
    """An item of `methods` as the spec sets it up, which is the same in every table."""

    label: str
    parts: tuple[Part[Candidate], ...]
    path: KeyPath
    stratum_estimator: type[Estimator] | None = None

    def cell(self, table: Table, listed: bool = True) -> Cell:
        return Cell(table, self.label, self.parts, listed, self.stratum_estimator)


@dataclass(frozen=True)
class _Planner:
    spec: Spec
    source: Locator
    registry: Registry
    own: OwnDatasets

    def cells(self, added: int) -> tuple[Cell, ...]:
        """The last `added` methods are not written in the spec, and so run on every table."""
        rows = self._rows()
        left_out = self._left_out(rows[1 : len(rows) - added])
        tables, entries = zip(*self._tables(len(rows)), strict=True)
        runs = len(tables) * len(rows) * (self.spec.seeds + self.spec.trials)
        if runs > MAX_RUNS:
            raise self.source.error(
                ("seeds" if self.spec.seeds > self.spec.trials else "trials",),
                f"cells x (seeds + trials) makes more than {MAX_RUNS:,} runs, which is the limit.",
            )
        references = {name: table.task.name for table in tables for name in table.task.references}
        for index, row in enumerate(rows):
            if row.label not in references:
                continue
            alone = row.parts[0].plugin
            if row.label != alone.name or not issubclass(alone, PostProcessor):
                cause = f"{references[row.label]} has a row '{row.label}' of its own."
                raise self.source.error(row.path, f"{cause} Use another `label`.")
            rows[index] = replace(row, label=f"{NoMatching.name}+{row.label}")
        cells = []
        for table, entry in zip(tables, entries, strict=True):
            own = [row for row in rows if row.path not in left_out[entry]]
            cells.append([*(row.cell(table) for row in own), *self._rivals(table, own)])
        self._refuse_keys_without_effect(cells)
        return tuple(chain.from_iterable(cells))

    def _left_out(self, rows: Sequence[_Row]) -> dict[KeyPath, set[KeyPath]]:
        """Return for each task entry the items of `methods` that its own `methods` lacks."""
        labels, left_out = [NoMatching.name, *(row.label for row in rows)], {}
        for index, entry in enumerate(self.spec.tasks):
            path: KeyPath = ("tasks", index)
            for each in Stated(entry.methods or [], (*path, "methods")).each():
                if each.value not in labels:
                    raise self.source.error(
                        each.path,
                        f"the top-level `methods` has no '{each.value}'. Add it there, or give "
                        f"one of its labels: {', '.join(labels)}.",
                    )
            left_out[path] = {r.path for r in rows if r.label not in (entry.methods or labels)}
        for row in rows:
            if all(row.path in each for each in left_out.values()):
                cause = "the `methods` of every task leave it out"
                raise no_effect(self.source.locate(row.path), row.label, cause)
        return left_out

    def _rivals(self, table: Table, rows: Sequence[_Row]) -> Iterator[Cell]:
        """Yield the task's cheap rivals that are installed, and that the spec does not list."""
        taken = {row.label.casefold() for row in rows}
        taken |= {"+".join(part.plugin.name for part in row.parts) for row in rows}
        for name in table.task.rivals if self.spec.rivals else ():
            entry = MethodEntry(method=name)
            # An added method may have taken the name of a bundled rival.
            if name not in taken and not self.registry.hidden_methods & {*name.split("+")}:
                with suppress(UserError):
                    yield self._row(entry, ("rivals",)).cell(table, listed=False)

    def _refuse_keys_without_effect(self, by_table: Sequence[Sequence[Cell]]) -> None:
        """Refuse the keys that the spec alone shows to be idle. The data may show more later."""
        tuned = False
        for baseline, *others in by_table:
            run = [cell for cell in others if not cell.skip_reason]
            has_slack = any(part.has_slack for cell in run for part in cell.parts)
            matches = any(cell.has_penalty for cell in run)
            baseline.table.check_stated_keys(Circumstances(matches, has_slack))
            tuned = tuned or any(cell.search_space for cell in (baseline, *run))
        if "trials" in self.spec.model_fields_set and self.spec.trials and not tuned:
            cause = "every option that could be tuned has a fixed value"
            raise no_effect(self.source.locate(("trials",)), "trials", cause)

    def _look_up[Kind](self, catalogue: Catalogue[Kind], name: Stated) -> type[Kind]:
        try:
            return catalogue[name.value].plugin
        except PluginError as error:
            raise PluginError(f"{self.source.locate(name.path)}: {error}") from None
        except KeyError:
            advice = suggest(name.value, catalogue.providers)
            lines = [f"unknown {catalogue.kind} '{name.value}'. {advice}", *self.registry.broken]
            raise self.source.error(name.path, "\n  ".join(map(str, lines))) from None

    def _rows(self) -> list[_Row]:
        rows = [_Row(NoMatching.name, (Part(NoMatching, Tunable(NoMatching.Options())),), ())]
        by_label: dict[str, KeyPath] = {}
        by_settings: dict[str, KeyPath] = {}
        for index, entry in enumerate(self.spec.methods):
            row = self._row(entry, ("methods", index))
            advice = "To run a method twice, give each its own `label` and other settings."
            settings = repr([(p.plugin.name, effective_settings(p.options)) for p in row.parts])
            self._refuse_repeat(by_label, row.label.casefold(), row.path, "method", advice)
            self._refuse_repeat(by_settings, settings, row.path, "method", advice)
            if row.parts[0].plugin is not NoMatching:
                rows.append(row)
        return rows

    def _row(self, entry: MethodEntry, path: KeyPath) -> _Row:
        names, candidates = _part_names(entry, self.registry), self.registry.candidates
        plugins = [self._look_up(candidates, Stated(name, path)) for name in names]
        written = "+".join(names)
        label = written if entry.label is None else entry.label
        if plugins == [NoMatching] and (entry.model_extra or label != written):
            raise self.source.error(path, f"{written} is the baseline, and takes no settings.")
        if not re.fullmatch(NAME_PATTERN, label):
            raise self.source.error((*path, "label"), f"must be {NAME_RULE}.")
        if label.casefold() in candidates.keys() - {written}:
            raise self.source.error((*path, "label"), f"'{label}' is the name of another method.")
        if cause := _fault_of_sum(plugins):
            raise self.source.error(path, f"'{written}' {cause}.")

        plugins = [plugin for plugin in plugins if plugin is not NoMatching] or plugins
        parts = []
        for plugin, stated in self._stated_by_part(plugins, entry, path).items():
            tunable = numeric_options(plugin.Options)
            section = Section(plugin.Options, tunable, self.source, path, MethodEntry.model_fields)
            key = "method" if len(plugins) == 1 else f"method.{plugin.name}"
            parts.append(Part(plugin, section.resolve(stated), key))
        slacks = [part.plugin for part in parts if part.has_slack]
        if len(slacks) > 1 or not all(issubclass(s, Method) and has_penalty(s) for s in slacks):
            raise self.source.error(path, "a row can have one `delta`, on a method with a penalty.")
        helpers = {getattr(plugin, "stratum_estimator", None) for plugin in plugins} - {None}
        if len(helpers) > 1:
            raise self.source.error(path, "its post-processors need different stratum estimators.")
        found = (self._look_up(self.registry.estimators, Stated(name, path)) for name in helpers)
        return _Row(label, tuple(parts), path, next(found, None))

    def _stated_by_part(
        self, plugins: Sequence[type[Candidate]], entry: MethodEntry, path: KeyPath
    ) -> dict[type[Candidate], dict[str, Stated]]:
        """Give each option to the part under whose name it stands, or to the one that has it."""
        by_part: dict[type[Candidate], dict[str, Stated]] = {plugin: {} for plugin in plugins}
        named = {plugin.name: plugin for plugin in plugins}
        for key, stated in stated_in(entry.model_extra, path).items():
            owners = [plugin for plugin in plugins if key in plugin.Options.model_fields]
            if key in named and not owners and isinstance(stated.value, Mapping):
                owner, given = named[key], stated_in(stated.value, stated.path)
            elif len(owners) == 1 or len(plugins) == 1:
                owner, given = (owners or plugins)[0], {key: stated}
            else:
                whose = "several parts have" if owners else "no part has"
                example = f"`{(owners or plugins)[0].name}: {{{key if owners else 'OPTION'}: ...}}`"
                cause = f"{whose} the option '{key}'. Name the part, as in {example}."
                raise self.source.error(stated.path, cause)
            if twice := by_part[owner].keys() & given:
                raise self.source.error(stated.path, f"'{min(twice)}' is given twice.")
            by_part[owner] |= given
        return by_part

    def _tables(self, rows: int) -> list[tuple[Table, KeyPath]]:
        """Return each table with the path of its task entry."""
        # A wrong top-level value is an error even where every task overrides it.
        self._model(stated_in(self.spec.model, ("model",)), {}, ("model",))
        self._train(("train",)).resolve(stated_in(self.spec.train, ("train",)))

        wholes: list[tuple[Table, dict[str, Stated], KeyPath]] = []
        for index, entry in enumerate(self.spec.tasks):
            path: KeyPath = ("tasks", index)
            named = Stated(entry.task, (*path, "task")).each()
            tasks = [self._look_up(self.registry.tasks, name) for name in named]
            self._refuse_unused_target(tasks, entry, path)
            for task in tasks:
                room = MAX_CELLS // rows - len(wholes)
                wholes += [(*each, path) for each in self._multiply(task, entry, path, room)]

        tables: list[Table] = []
        stated: list[dict[str, Stated]] = []
        paths: list[KeyPath] = []
        seen: dict[str, KeyPath] = {}
        names = table_names([whole for whole, _, _ in wholes])
        for name, (whole, values, path) in zip(names, wholes, strict=True):
            for table in self._parts(whole, name, path):
                advice = f"{table.task.name} on {table.dataset.name} has the same settings twice."
                self._refuse_repeat(seen, table_identity(table), path, "table", advice)
                tables.append(table)
                stated.append(values)
                paths.append(path)
            if len(tables) * rows > MAX_CELLS:
                raise self.source.error(path, TOO_MANY_CELLS)
        names = table_names(tables)
        keys = stated_keys(dict(zip(names, stated, strict=True)), self.source)
        return [
            (replace(table, name=name, stated_keys=tuple(keys[name])), path)
            for table, name, path in zip(tables, names, paths, strict=True)
        ]

    def _parts(self, whole: Table, name: str, path: KeyPath) -> list[Table]:
        """Return a table for each column that the task divides this one into, or else itself."""
        try:
            parts = whole.task.parts(whole.options.values, whole.dataset)
        except DataError as error:
            raise self.source.error(path, f"{str(error).removesuffix('.')}.") from None
        return [
            replace(
                whole,
                options=replace(whole.options, values=values),
                part=PartRecord(of=name, title=title),
            )
            for title, values in parts.items()
        ] or [whole]

    def _refuse_unused_target(
        self, tasks: Sequence[type[Task]], entry: TaskEntry, path: KeyPath
    ) -> None:
        for dataset in Stated(entry.dataset, (*path, "dataset")).each():
            has_target = isinstance(dataset.value, OwnData) and dataset.value.target is not None
            if has_target and all(task.source_only for task in tasks):
                cause = f"{tasks[0].name} reads only `file`, and scores on `test` if that is given"
                raise no_effect(self.source.locate((*dataset.path, "target")), "target", cause)
            has_domains = isinstance(dataset.value, OwnData) and dataset.value.domain is not None
            reads_one = next((task for task in tasks if task.source_only), None)
            if has_domains and reads_one and "source" not in (entry.model_extra or {}):
                can_choose = "source" in reads_one.Options.model_fields
                raise self.source.error(
                    (*dataset.path, "domain"),
                    f"{reads_one.name} would read only one of the domains. "
                    + ("Name it as the task's `source`, or remove" if can_choose else "Remove")
                    + " `domain` to use all rows.",
                )

    def _train(self, path: KeyPath) -> Section[TrainOptions]:
        return Section(TrainOptions, TUNABLE_IN_TRAIN, self.source, path)

    def _model_section(self, family: type[Model], path: KeyPath) -> Section[Model.Options]:
        return Section(family.Options, numeric_options(family.Options), self.source, path)

    def _family_with(self, key: str, stated: Mapping[str, Any]) -> type[Model]:
        """Return a model that has this option, preferably one that `stated` names."""
        named = [each.value for each in Stated(stated.get("family") or DEFAULT_FAMILY, ()).each()]
        models = sorted(self.registry.models.items(), key=lambda item: item[0] not in named)
        owners = (entry.plugin for _, entry in models if key in entry.plugin.Options.model_fields)
        return next(owners, Model)

    def _model(
        self, stated: Mapping[str, Stated], defaults: Mapping[str, object], path: KeyPath
    ) -> tuple[type[Model], Tunable[Model.Options]]:
        """Choose the family, and resolve the options that it has. Other tables may use the rest."""
        choice = {key: Stated(defaults[key], path) for key in SELECTORS if key in defaults}
        if any(key in stated for key in SELECTORS):
            choice = {key: stated[key] for key in SELECTORS if key in stated}
        chosen = Section(Model.Options, (), self.source, path).resolve(choice).values
        family: type[Model]
        if chosen.encoder is None:
            name = Stated(
                chosen.family or DEFAULT_FAMILY, choice["family"].path if chosen.family else path
            )
            family = self._look_up(self.registry.models, name)
        elif chosen.family is None:
            family = self._look_up(self.registry.encoders, choice["encoder"])
        else:
            raise self.source.error(choice["encoder"].path, "give `family` or `encoder`, not both.")

        own = family.Options.model_fields

        def is_anothers(key: str) -> bool:
            return key not in own and self._family_with(key, {}) is not Model

        kept = {key: value for key, value in stated.items() if not is_anothers(key)} | choice
        defaults = {k: v for k, v in defaults.items() if not is_anothers(k) and k not in SELECTORS}
        return family, self._model_section(family, path).resolve(kept, defaults)

    def _multiply(
        self, task: type[Task], entry: TaskEntry, path: KeyPath, room: int
    ) -> Iterator[tuple[Table, dict[str, Stated]]]:
        """Yield the entry's tables, named only by their suffix, each with its stated values.

        They are counted before any is built.
        """
        tunable = declared_ranges(task.Options)
        own = Section(task.Options, tunable, self.source, path, TaskEntry.model_fields)
        train, model_path = self._train((*path, "train")), (*path, "model")
        axes = {}
        for key, given in stated_in(entry.model_extra, path).items():
            axes["task", key] = own.alternatives(key, given)
        for key, given in stated_in(entry.model, model_path).items():
            family = self._family_with(key, self.spec.model | entry.model)
            axes["model", key] = self._model_section(family, model_path).alternatives(key, given)
        for key, given in stated_in(entry.train, train.path).items():
            axes["train", key] = train.alternatives(key, given)
        datasets = Stated(entry.dataset, (*path, "dataset")).each()
        if len(datasets) * math.prod(map(len, axes.values())) > room:
            raise self.source.error(path, TOO_MANY_CELLS)

        for dataset, *choices in product(datasets, *axes.values()):
            stated = {
                "task": {},
                "model": stated_in(self.spec.model, ("model",)),
                "train": stated_in(self.spec.train, ("train",)),
            }
            if entry.model.keys() & SELECTORS:
                stated["model"] = {k: v for k, v in stated["model"].items() if k not in SELECTORS}
            for (name, key), choice in zip(axes, choices, strict=True):
                stated[name][key] = choice
            options = own.resolve(stated["task"])
            if isinstance(dataset.value, OwnData):
                has_backbone = _is_set("backbone", stated["model"], task.defaults)
                data = self.own.dataset(dataset.value, options.values, has_backbone)
            else:
                data = self._look_up(self.registry.datasets, dataset)
                has_backbone = _is_set("backbone", stated["model"], task.defaults, data.defaults)
            variant = task.for_dataset(data)
            options = replace(own, options=variant.Options).resolve(stated["task"])
            fine_tunes = _is_set("fine_tune", stated["model"], variant.defaults, data.defaults)
            layers = (
                HEAD_DEFAULTS if has_backbone else {},
                variant.defaults,
                FINE_TUNING_DEFAULTS if fine_tunes else {},
                data.defaults,
            )
            defaults = {
                name: {key: value for each in layers for key, value in each.get(name, {}).items()}
                for name in ("model", "train")
            }
            by_dataset = data.defaults.get("train", {})
            if "steps" in {*stated["train"], *by_dataset} and "max_epochs" not in by_dataset:
                defaults["train"].pop("max_epochs", None)
            family, model = self._model(stated["model"], defaults["model"], model_path)
            table = Table(
                name=entry.table_suffix or "",
                task=variant,
                options=options,
                dataset=data,
                family=family,
                model=model,
                train=train.resolve(stated["train"], defaults["train"]),
                location=self.source.locate(path),
                spec_folder=self.own.folder,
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
