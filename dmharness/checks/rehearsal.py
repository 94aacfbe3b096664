"""The tables on which a plugin is tried, and a few steps of the real engine on each of them."""

import inspect
import re
import sysconfig
import traceback
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from dmharness.checks.synthetic import (
    EveryCloud,
    FourClasses,
    RealLabels,
    Scores,
    SquashedMeans,
    ThreeDomains,
    TwoClasses,
)
from dmharness.contracts.data import Data, Dataset
from dmharness.contracts.method import Method, has_penalty, loss_of
from dmharness.contracts.model import Encoder, Model
from dmharness.contracts.options import Candidate, IntegerSearch, Tunable
from dmharness.contracts.task import Problem, Split, Task
from dmharness.data import splitting
from dmharness.data.files import MissingData, load_datasets
from dmharness.discovery import describe_failure
from dmharness.engine.fitting import Fit, fit
from dmharness.engine.loop import Replica, Trainer
from dmharness.errors import DataError, UserError, suggest
from dmharness.registry import Registry, kind_of
from dmharness.spec.cells import Cell, Part
from dmharness.spec.resolve import plan

CPU = torch.device("cpu")
SHORT = {"steps": 8, "batch_size": 48, "precision": "float32", "early_stopping": False}
SHAPES = ((12,), (1, 16, 16), (3, 32, 32))
SEED = 1
"""It is not 0, because a saved model is rebuilt from seed 0 before its weights are loaded."""
UNLIKE = ((3, 0.25), (7, 0.5), (3, 0.75))
"""Seeds, and places in every search range, for replicas that a stack could confuse."""
GUARD = "Clamp the argument of each sqrt, log and division away from 0, and regularise inverses."
_NOT_THE_AUTHORS = (Path(__file__).parent.parent, Path(sysconfig.get_path("stdlib")))


class Breach(Exception):
    """What a check found, and the remedy if it is not the check's usual one."""

    def __init__(self, finding: str, mend: str = "") -> None:
        super().__init__(finding)
        self.mend = mend


class NotApplicable(Exception):
    """Why a check has nothing to say."""


@dataclass(frozen=True)
class Setting:
    """A table on which a plugin could be tried."""

    description: str
    dataset: type[Dataset] = TwoClasses
    options: Mapping[str, object] = field(default_factory=dict)
    task: type[Task] = EveryCloud


@dataclass(frozen=True)
class Rehearsal:
    """A cell with its data, which trains for a few steps."""

    description: str
    cell: Cell
    registry: Registry
    data: Data
    task: Task
    """As in a run, the instance that prepares the data also judges the models."""
    problems: dict[int, Problem] = field(default_factory=dict)

    @property
    def problem(self) -> Problem:
        return self.problem_for(SEED)

    @property
    def unlike_replicas(self) -> list[Replica]:
        """Replicas that differ in every tuned float. Those of one stack agree in their ints."""
        space = self.cell.search_space
        floats = [key for key in space if not isinstance(space[key], IntegerSearch)]
        return [Replica(seed, {key: space[key].at(at) for key in floats}) for seed, at in UNLIKE]

    def prepare(self, seed: int, data: Data | None = None) -> Problem:
        fraction = self.cell.table.train.values.validation_fraction
        return splitting.prepare(self.task, data or self.data, seed, fraction)

    def problem_for(self, seed: int) -> Problem:
        return self.problems.get(seed) or self.problems.setdefault(seed, self.prepare(seed))

    def in_bfloat16(self) -> "Rehearsal":
        table = self.cell.table
        values = table.train.values.model_copy(update={"precision": "bfloat16"})
        cell = replace(self.cell, table=replace(table, train=replace(table.train, values=values)))
        return replace(self, description=f"{self.description}, in bfloat16", cell=cell)

    def trainer(self, replicas: Sequence[Replica] = (), device: torch.device = CPU) -> Trainer:
        replicas = replicas or self.unlike_replicas
        train = {each.seed: self.problem_for(each.seed).train for each in replicas}
        validation = {seed: self.problem_for(seed).validation for seed in train}
        return Trainer(self.cell, replicas, train, validation, self.problem.classes, device)

    def fit(self, tuned: Mapping[str, float] = {}, further: Sequence[Split] = ()) -> Fit:
        return self.fit_stack([Replica(SEED, dict(tuned))], further)[0]

    def fit_stack(self, replicas: Sequence[Replica], further: Sequence[Split] = ()) -> list[Fit]:
        prepared = {each.seed: (self.task, self.problem_for(each.seed)) for each in replicas}
        fits = [each for each in fit(self.cell, replicas, prepared, CPU, further) if each]
        if len(fits) < len(replicas):
            raise Breach(f"the loss turned NaN or infinite on {self.description}", GUARD)
        return fits


@dataclass(frozen=True)
class Subject:
    """A plugin's class, and what its checks may need beside it."""

    plugin: Any
    options: Mapping[str, object] = field(default_factory=dict)
    """The plugin's options, as in a spec."""
    registries: Sequence[Registry] = field(default_factory=lambda: [Registry.discover()])
    dataset: type[Dataset] | None = None
    """The data for a task, or for the tasks that the plugin suits."""
    input_shape: tuple[int, ...] | None = None
    data_dir: Path | None = None
    download: bool = False

    def at_hand(self, kind: str) -> dict[str, Any]:
        """Return the plugins of one kind by name. An earlier registry hides a later one."""
        found: dict[str, Any] = {}
        for catalogue in (each for registry in self.registries for each in registry.catalogues):
            for name, entry in catalogue.items() if catalogue.kind == kind else ():
                found.setdefault(name, entry.plugin)
        return found

    def load(self, dataset: type[Dataset]) -> Data:
        """Raises NotApplicable if files are absent, and Breach if they are wrong."""
        try:
            loaded = load_datasets([dataset], self.data_dir, print, download=self.download)
        except MissingData as error:
            causes = set(re.findall(r"cause: (.*)", str(error)))
            if causes == {"it is not in the data folder"} and not self.download:
                cause = "its files are not at hand; give --data-dir or --download"
                raise NotApplicable(cause) from None
            mend = "State each file's address and the digest that `sha256sum FILE` prints."
            raise Breach(str(error), mend) from None
        return loaded[dataset.name].data

    def own_frames(self, error: BaseException) -> list[traceback.FrameSummary]:
        """Return the author's own lines that led to the error."""
        home = getattr(inspect.getmodule(self.plugin), "__file__", None)
        frames = traceback.extract_tb((error.__cause__ or error).__traceback__)
        return [frame for frame in frames if frame.filename == home] or [
            frame
            for frame in frames
            if not any(map(Path(frame.filename).is_relative_to, _NOT_THE_AUTHORS))
            and "site-packages" not in frame.filename
        ]

    def explain(self, error: BaseException) -> str:
        own = self.own_frames(error)
        cause = str(error) if isinstance(error, UserError) else describe_failure(error)
        return f"{cause} ({own[-1].filename}, line {own[-1].lineno})" if own else cause

    def plan(self, setting: Setting) -> tuple[Cell, Registry]:
        """Plan the plugin's cell from a spec, so that its options are judged as in a run."""
        plugin, kind, models = self.plugin, kind_of(self.plugin), self.at_hand("model")
        method = plugin if issubclass(plugin, Candidate) else SquashedMeans
        row, model = {"method": method.name}, {}
        table = {"task": setting.task.name, "dataset": setting.dataset.name, **setting.options}
        if issubclass(plugin, Model):
            model = {"encoder" if kind == "encoder" else "family": plugin.name}
            models = {plugin.name: plugin} if kind == "model" else models
        elif getattr(plugin, "compares_views", False):
            model = {"dropout": 0.5}
        entry: Any = row if method is plugin else model or table
        entry.update(self.options)
        registry = Registry()
        helper = self.at_hand("estimator").get(getattr(plugin, "stratum_estimator", ""))
        for each in (
            *models.values(),
            *filter(None, [helper]),
            method,
            setting.task,
            setting.dataset,
            plugin,
        ):
            registry.add(each)
        spec: dict[str, Any] = {"methods": [row], "tasks": [table], "model": model, "train": SHORT}
        spec["rivals"] = False
        return plan(spec, registry, say=print).cells[-1], registry

    def rehearse(self, alternatives: Sequence[Setting]) -> Rehearsal | list[str]:
        """Return a rehearsal on the first table that suits the plugin, or why each does not."""
        refusals, is_encoder = [], issubclass(self.plugin, Encoder)
        for setting in alternatives:
            try:
                data = self.load(setting.dataset)
            except (NotApplicable, Breach, DataError):
                refusals.append(f"{setting.description}: it cannot be loaded")
                continue
            cell, registry = self.plan(setting)
            found = Rehearsal(setting.description, cell, registry, data, cell.table.default_task())
            try:
                cause = replace(cell, table=cell.table.with_data(found.problem)).skip_reason
                # An encoder has no `unsuited`, and shows what it cannot take by an error.
                if is_encoder:
                    found.trainer()
            except Exception as error:
                if not (is_encoder or isinstance(error, UserError)):
                    raise
                cause = self.explain(error)
            if not cause:
                return found
            refusals.append(f"{setting.description}: {cause}")
        return refusals

    @cached_property
    def rehearsals(self) -> list[Rehearsal]:
        """A rehearsal for each kind of table that suits the plugin, the most usual first."""
        tried = [self.rehearse(alternatives) for alternatives in _settings(self)]
        if found := [each for each in tried if isinstance(each, Rehearsal)]:
            return [*found, _demanding(found[0])] if issubclass(self.plugin, Task) else found
        refusals = dict.fromkeys(line for each in tried if isinstance(each, list) for line in each)
        raise Breach(
            f"it accepts none of the data at hand ({'; '.join(refusals)})",
            "Size the layers by the input shape, and return one tensor. If it is made for one "
            "shape, state that with --input-shape, or input_shape in a test."
            if issubclass(self.plugin, Model)
            else "Provide a dataset that suits it: in the same file, with --add, or as `dataset` "
            "in a test.",
        )


def _demanding(rehearsal: Rehearsal) -> Rehearsal:
    """Return the rehearsal with a method that needs all that the task offers, and has a slack."""
    method = type("Demanding", (SquashedMeans,), {"needs": rehearsal.task.offers()})
    part: Part[SquashedMeans] = Part(method, Tunable(SquashedMeans.Options(delta=0.1)))
    return replace(rehearsal, cell=replace(rehearsal.cell, parts=(part,)))


def has_own_loss(plugin: type) -> bool:
    return issubclass(plugin, Method) and loss_of(plugin) is not Method.loss


def on_clouds(description: str, **options: object) -> list[Setting]:
    return [Setting(description, dataset, options) for dataset in (FourClasses, TwoClasses)]


def _settings(subject: Subject) -> Iterator[list[Setting]]:
    """Yield lists of alternatives. The plugin is tried on the first that it accepts from each."""
    plugin = subject.plugin
    if issubclass(plugin, Model):
        shapes = [subject.input_shape] if subject.input_shape else SHAPES
        sized = [Setting(f"inputs {list(s)}", options={"input_shape": s}) for s in shapes]
        if issubclass(plugin, Encoder):
            yield sized
        else:
            yield [sized[0], Setting("logits", Scores)]
            yield from ([each] for each in sized[1:])
    elif issubclass(plugin, Task) or plugin.suits is not None:
        choices = [
            [TwoClasses, RealLabels, ThreeDomains, Scores, *subject.at_hand("dataset").values()]
        ]
        choices += [] if issubclass(plugin, Task) else [[FourClasses], [RealLabels]]
        for task in [plugin] if issubclass(plugin, Task) else _suited_tasks(subject):
            for datasets in [[subject.dataset]] if subject.dataset else choices:
                yield [Setting(f"{task.name} on {each.name}", each, task=task) for each in datasets]
    else:
        penalises = issubclass(plugin, Method) and has_penalty(plugin)
        if penalises:
            yield on_clouds("latents of 24 and 17 points, some of which coincide")
            yield on_clouds("class probabilities, whose covariance is singular", site="logit")
            yield on_clouds("a weighted cloud that shares points with the other", site="forecast")
        if not penalises or has_own_loss(plugin):
            yield [Setting("two classes")]
            yield on_clouds("three groups, one without labels", groups=3, unlabelled=True)
            yield [Setting("a label that is a quantity", RealLabels)]


def _suited_tasks(subject: Subject) -> list[type[Task]]:
    tasks, suits = subject.at_hand("task"), subject.plugin.suits
    if suited := [tasks[name] for name in suits if name in tasks]:
        return suited
    raise Breach(
        f"`suits` names no task that is at hand. {suggest(next(iter(suits), ''), tasks)}",
        "Correct the name, or provide the task: installed, in the same file, or with --add.",
    )
