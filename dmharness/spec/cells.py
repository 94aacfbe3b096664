"""A spec multiplied out: tables, and a cell for each row of each table."""

import hashlib
import json
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from dmharness.backbones.checkpoints import Checkpoint
from dmharness.contracts.data import Dataset
from dmharness.contracts.estimator import Estimator, PostProcessor
from dmharness.contracts.method import Method, Need, NoMatching, has_penalty
from dmharness.contracts.model import Model
from dmharness.contracts.options import Candidate, Circumstances, Search, Tunable
from dmharness.contracts.task import Problem, Task, lineage
from dmharness.data.splitting import fold_count
from dmharness.errors import SpecError
from dmharness.records import PartRecord, Role
from dmharness.spec.models import TrainOptions
from dmharness.spec.options import StatedKey, effective_settings

Hyperparameters = dict[str, float]
"""Values of tuned options, under keys such as `method.weight` and `train.learning_rate`."""
DEFAULT_FAMILY = "auto"
MAX_LENGTH = 120
"""The longest name of a table, which becomes part of file names."""
MOST_FOLDS = 10
MOST_VALUES_FOR_A_RIVAL = 50_000_000
"""On more encoded values than this, an estimator is no longer cheap enough to run unasked."""
MOST_FEATURES_FOR_TREES, MOST_FEATURES_FOR_A_LINEAR_RIVAL = 5_000_000, 500_000_000
"""The same for a backbone's dense features, on which trees are about a hundred times slower."""


@dataclass(frozen=True)
class Table:
    """One task on one dataset at one site, with all that its rows share."""

    name: str
    """`task-dataset[-site]`, then whichever options tell it from another such table."""
    task: type[Task]
    options: Tunable[Task.Options]
    dataset: type[Dataset]
    family: type[Model]
    model: Tunable[Model.Options]
    train: Tunable[TrainOptions]
    location: str = "spec"
    """Where the spec asks for it, for errors that show only once the data is loaded."""
    circumstances: Circumstances = field(default_factory=Circumstances)
    stated_keys: tuple[StatedKey, ...] = field(default=(), compare=False, repr=False)
    """The keys of the spec that set something for this table."""
    spec_folder: Path = field(default=Path(), compare=False)
    """Where a relative path to a backbone starts."""
    backbone: Checkpoint | None = None
    """What `model.backbone` names, once the run has found it."""
    part: PartRecord | None = None
    """Which larger table it is a column of, if any."""

    @property
    def data_key(self) -> str:
        """Equal for the tables that train on the same features."""
        return self.dataset.name + (f"@{self.backbone.revision}" if self.backbone else "")

    @property
    def fine_tunes(self) -> bool:
        return bool(self.model.values.fine_tune)

    @property
    def site(self) -> str:
        return str(getattr(self.options.values, "site", ""))

    @property
    def recorded_model(self) -> dict[str, Any]:
        """The model's options, as the manifest stores them."""
        return self.model.values.model_dump(mode="json")

    @property
    def folds(self) -> int:
        """The number of final runs that the saved model averages, if there are as many."""
        return min(fold_count(self.train.values.validation_fraction), MOST_FOLDS)

    def default_task(self) -> Task:
        """Build the task at its stated values, for all that does not depend on a trial."""
        return self.task([self.options.values], torch.device("cpu"))

    def with_precision(self, automatic: str) -> "Table":
        """Return the table with `precision: auto` settled, so that no worker decides it alone."""
        stated = self.train.values.precision
        chosen = automatic if stated == "auto" else stated
        update = {"precision": chosen if self.family.mixed_precision else "float32"}
        return replace(
            self, train=replace(self.train, values=self.train.values.model_copy(update=update))
        )

    def stack_width(self, wanted: int) -> int:
        """A backbone's activations would not fit in memory for several replicas."""
        return 1 if self.fine_tunes else wanted

    def with_data(self, problem: Problem) -> "Table":
        """Return the table with what its data shows, which may make some of its cells unsuited.

        Raises SpecError if the data does not suit the model, or leaves a key without effect.
        """
        train = problem.train
        splits = train, problem.validation, problem.test
        if self.fine_tunes and not all(split.media_columns for split in splits):
            raise SpecError(
                f"{self.location}: `model.fine_tune` cannot be used, because the task "
                f"'{self.task.name}' changes the inputs that the backbone gave."
            )
        modalities = {each.vectors.modality for each in train.media_columns if self.fine_tunes}
        known = Circumstances(
            input_shape=train.inputs.shape[1:],
            classes=problem.classes,
            labelled_groups=len(np.unique(train.groups[train.labelled])),
            rows=len(train.labels),
            is_scores=self.dataset.is_scores,
            fine_tuned=tuple(sorted(modalities)),
        )
        if cause := self.family.unsuited(known):
            raise SpecError(f"{self.location}: the model '{self.family.name}' {cause}.")
        self.check_stated_keys(known)
        return replace(self, circumstances=known)

    def check_stated_keys(self, circumstances: Circumstances) -> None:
        """Raise SpecError if this was the last table that one of its keys could have affected."""
        causes: dict[str, str] = {}
        for section in (self.options, self.model, self.train):
            causes |= section.values.keys_without_effect(circumstances)
        for key in self.stated_keys:
            section_name, _, option = key.name.rpartition(".")
            if key.name in causes:
                key.rule_out(self.name, causes[key.name])
            elif section_name == "model" and option not in self.family.Options.model_fields:
                key.rule_out(self.name, f"the model '{self.family.name}' has no such option")


@dataclass(frozen=True)
class Part[Plugin]:
    """A method, an estimator or a post-processor in a row, with its options."""

    plugin: type[Plugin]
    options: Tunable[Any]
    section: str = "method"
    """How its hyperparameters' keys start. In a row of several parts it is `method.NAME`."""

    @property
    def has_slack(self) -> bool:
        return getattr(self.options.values, "delta", None) is not None

    def with_tuned(self, tuned: Hyperparameters) -> Any:
        return self.options.with_tuned(tuned, self.section)


@dataclass(frozen=True)
class Cell:
    """One row of one table, with all of its trials and seeds."""

    table: Table
    label: str
    parts: tuple[Part[Candidate], ...]
    """The methods or the estimator, and then the post-processors in the order that they apply."""
    listed: bool = True
    """False for a rival that the task adds to its tables."""
    stratum_estimator: type[Estimator] | None = None

    @property
    def name(self) -> str:
        """What `--only` is matched against."""
        return f"{self.table.name}/{self.label}"

    @property
    def role(self) -> Role:
        if self.parts[0].plugin is NoMatching:
            return "baseline"
        return "method" if any(part.plugin.matches for part in self.parts) else "rival"

    def parts_of[Plugin](self, kind: Callable[..., Plugin]) -> list[Part[Plugin]]:
        """Return the parts of one kind. `erm` adds nothing to training, so it is never one."""
        parts: Any = (part for part in self.parts if part.plugin is not NoMatching)
        return [part for part in parts if kind in part.plugin.__mro__]

    @property
    def has_penalty(self) -> bool:
        return any(has_penalty(part.plugin) for part in self.parts_of(Method))

    @property
    def skip_reason(self) -> str:
        return next(filter(None, (*map(self._objection, self.parts), self._too_costly())), "")

    def _too_costly(self) -> str:
        data = self.table.circumstances
        trains = any(not part.plugin.instant for part in self.parts_of(Estimator))
        if self.listed or not trains or not (data.input_shape and data.rows):
            return ""
        values = data.rows * data.input_shape[0] * max(1, (data.classes or 0) - 1)
        most = MOST_VALUES_FOR_A_RIVAL
        if self.table.model.values.backbone:
            is_trees = self.parts_of(Estimator)[0].plugin.reads_columns
            most = MOST_FEATURES_FOR_TREES if is_trees else MOST_FEATURES_FOR_A_LINEAR_RIVAL
        if len(data.input_shape) == 1 and values <= most:
            return ""
        return f"{self.label} would be slow on this data, so it runs only if the spec lists it"

    @property
    def knob(self) -> str | None:
        """The tuned hyperparameter along which matching gets stronger, if the row has one.

        A post-processor that meets the requirement by itself leaves nothing for a knob to do.
        """
        if any(part.plugin.decides for part in self.parts_of(PostProcessor)):
            return None
        weights = (f"{p.section}.weight" for p in self.parts_of(Method) if p.plugin.matches)
        return next((name for name in weights if name in self.search_space), None)

    def _objection(self, part: Part[Candidate]) -> str:
        plugin, table = part.plugin, self.table
        name = self.label if len(self.parts) == 1 else plugin.name
        if plugin.suits is not None and not {*plugin.suits} & {*lineage(table.task)}:
            return f"{name} is made for {' and '.join(plugin.suits)}"
        if issubclass(plugin, Method):
            if part.has_slack and plugin.unknown_offset:
                return f"the loss of {name} has an unknown offset, so no slack can bound it"
            if unmet := plugin.needs - table.default_task().offers():
                where = f" at the {table.site} site" if table.site else ""
                needs = " and ".join(sorted(need.value for need in unmet))
                return f"{name} needs {needs}, which {table.task.name}{where} does not offer"
            if plugin.compares_views and self._views_are_alike:
                return f"{name} needs two views that differ: set `train.augment` or `model.dropout`"
        cause = table.circumstances.classes is not None and plugin.unsuited(table.circumstances)
        return f"{name} {cause}" if cause else ""

    @property
    def _views_are_alike(self) -> bool:
        """Whether nothing is random in a pass through the network. Data may be needed to tell."""
        table = self.table
        return table.family.rowwise and not (
            table.train.values.augments(table.circumstances)
            or table.model.values.dropout
            or "dropout" in table.model.ranges
            or any(Need.POSTERIOR in part.plugin.needs for part in self.parts_of(Method))
        )

    @property
    def search_space(self) -> dict[str, Search]:
        sections: dict[str, Tunable[Any]] = {part.section: part.options for part in self.parts}
        if not self.parts_of(Estimator):
            sections |= {"train": self.table.train, "model": self.table.model}
        # A task's tuned options shape the clouds, which only a penalty sees.
        if self.has_penalty:
            sections["task"] = self.table.options
        # These options change the scale of a divergence, and with it what a slack means.
        fixed = {name for part in self.parts if part.has_slack for name in (part.section, "task")}
        return {
            f"{section}.{name}": search
            for section, options in sections.items()
            for name, search in options.ranges.items()
            if section not in fixed or name in options.stated_ranges
        }

    @property
    def plugins(self) -> list[type]:
        """The plugin classes whose code takes part in fitting this cell."""
        helpers = [self.stratum_estimator] if self.stratum_estimator else []
        return [*(part.plugin for part in self.parts), *helpers, self.table.task, self.table.family]

    @property
    def recorded_options(self) -> dict[str, Any]:
        """The row's name and options, as the manifest stores them."""
        return {"method": "+".join(part.plugin.name for part in self.parts)} | {
            f"{part.section}.{key}".removeprefix("method."): value
            for part in self.parts
            for key, value in part.options.values.model_dump(mode="json").items()
        }

    @property
    def recorded_search(self) -> dict[str, dict[str, Any]]:
        """The search space, as the manifest stores it."""
        return {name: asdict(search) for name, search in self.search_space.items()}

    @property
    def identity(self) -> list[Any]:
        """Every setting that could change one of the cell's numbers, as JSON values."""
        sections = (self.table.options, self.table.model, self.table.train)
        shared = (section.values.model_dump(mode="json") for section in sections)
        return [self.table.task.name, *shared, self.recorded_options, self.recorded_search]

    def weight(self, tuned: Hyperparameters) -> float | None:
        """Return the weight of a replica's method, or None if the row has no single weight."""
        methods = (part.with_tuned(tuned) for part in self.parts if issubclass(part.plugin, Method))
        weights = [options.weight for options in methods if hasattr(options, "weight")]
        return weights[0] if len(weights) == 1 else None


def table_identity(table: Table) -> str:
    """Return text that is equal for two tables only if they would train the same models."""
    # The settings hold only the last part of a backbone's absolute path.
    whole = {"model.backbone": table.model.values.backbone}
    return json.dumps(_settings(table) | whole, sort_keys=True)


def table_names(tables: Sequence[Table]) -> list[str]:
    """Name distinct tables as briefly as tells them apart, even where file names ignore case.

    Any name that a table has so far is its suffix.
    """
    stems = [
        _safe("-".join(filter(None, (table.task.name, table.dataset.name, table.site, table.name))))
        for table in tables
    ]
    settings = [_settings(table) for table in tables]

    def peers(table: Table, stem: str, key: str) -> tuple[str, str, bool]:
        # Fine-tuning brings its own defaults for training, which would only lengthen a name.
        return stem, key, table.fine_tunes and key.startswith("train.")

    values_seen: defaultdict[tuple[str, str, bool], set[str]] = defaultdict(set)
    for table, stem, own in zip(tables, stems, settings, strict=True):
        for key, value in own.items():
            values_seen[peers(table, stem, key)].add(repr(value))

    names = [
        stem
        + "".join(
            f"-{key}={_text(value)}"
            for key, value in own.items()
            if len(values_seen[peers(table, stem, key)]) > 1 and value not in (None, {})
        )
        for table, stem, own in zip(tables, stems, settings, strict=True)
    ]
    uses = Counter(name.casefold() for name in names)
    return [
        name if uses[name.casefold()] == 1 and len(name) <= MAX_LENGTH else _digested(name, table)
        for name, table in zip(names, tables, strict=True)
    ]


def _settings(table: Table) -> dict[str, Any]:
    sections = {"": table.options, "model.": table.model, "train.": table.train}
    return {"task": table.task.name, "dataset": table.dataset.name} | {
        prefix + key: value
        for prefix, section in sections.items()
        for key, value in effective_settings(section).items()
    }


def _text(value: object) -> str:
    if isinstance(value, Mapping):
        return "+".join(f"{_text(key)}_{_text(item)}" for key, item in value.items())
    if isinstance(value, list):
        return "+".join(map(_text, value)) or "none"
    return _safe(value if isinstance(value, str) else json.dumps(value))


def _safe(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9._+-]|\.$", "_", text)


def _digested(name: str, table: Table) -> str:
    digest = hashlib.sha256(table_identity(table).encode()).hexdigest()[:8]
    return f"{name[: MAX_LENGTH - len(digest) - 1]}-{digest}"
