"""Calibration as matching (Marx et al. 2023): the forecast label should be distributed as the
true one, given a condition."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray

from dmharness import (
    Batch,
    Column,
    Conditions,
    Data,
    DataError,
    Dataset,
    Estimator,
    Measured,
    Metrics,
    Model,
    Need,
    PostProcessor,
    Predictions,
    Problem,
    Split,
    Task,
    hookimpl,
)
from dmharness.data.domains import shifted
from dmharness.data.groups import Groups, form_groups, require_rows
from dmharness.data.splitting import encoded_splits, validation_mask
from dmharness.evaluation.scores import constant_predictor
from dmharness.training.randomness import Randomness

from .clouds import forecast_and_truth, with_drawn_labels
from .forecasts import Probabilities, kind_of
from .judging import Judge
from .options import CalibrationOptions
from .recalibrator import GivenScores, Recalibrator
from .scaling import Isotonic, Platt, Temperature

QUARTILES = (0.25, 0.5, 0.75)


class Calibration(Task):
    """Forecast probabilities that are right, given the inputs, the forecast or a group."""

    name = "calibration"
    replayable = True
    source_only = True
    columns = Judge(Probabilities()).columns()
    references: ClassVar = Judge(Probabilities()).references()

    scales: ClassVar[bool] = True
    """Whether forecasts are also judged, and then saved, with a temperature."""
    rivals = ("boosted-trees", "temperature")
    defaults: ClassVar[Mapping[str, Mapping[str, object]]] = {"train": {"max_epochs": 40}}

    class Options(CalibrationOptions):
        pass

    def __init__(self, options: Sequence[Options], device: torch.device) -> None:
        super().__init__(options, device)
        self.options = options[0]
        scales = [replica.input_scale for replica in options]
        self.input_scale = torch.tensor(scales, device=device)[:, None, None]

    @classmethod
    def for_dataset(cls, dataset: type[Dataset]) -> type[Task]:
        from .recalibration import Recalibration  # It derives from this class.

        return Recalibration if dataset.is_scores and cls is Calibration else cls

    def columns_for(self, problem: Problem | None) -> tuple[Column, ...]:
        if problem is None:
            return self.columns
        return self._judge(problem.train.labels).columns(problem.decision, problem.classes)

    def references_for(self, problem: Problem | None) -> Mapping[str, str]:
        return self._judge(problem.train.labels).references() if problem else self.references

    def offers(self) -> frozenset[Need]:
        return frozenset({Need.CLASSES})

    def selection_rule(self) -> str:
        return "the lowest validation NLL before temperature scaling, by a smooth fit to all trials"

    def prepare(self, data: Data, seed: int, validation_fraction: float) -> Problem:
        options = self.options
        source, names = shifted(data, options)
        labels = source.train.labels
        if not data.classes and options.condition == "top_label":
            raise DataError("`condition: top_label` needs classes, and this label is a quantity")
        levels = labels if data.classes else np.digitize(labels, np.quantile(labels, QUARTILES))
        groups = Groups.whole(source)
        if options.group is not None:
            groups = form_groups(source, options.group, options)
        held_out = validation_mask(
            levels * len(groups.names) + groups.train, validation_fraction, seed
        )
        if options.group is not None:
            require_rows(groups, held_out)
        splits, encoder = encoded_splits(
            source, held_out, groups=(groups.train, groups.test), standardise=not data.is_scores
        )
        problem = Problem(
            *splits, len(data.classes), groups.names, encoder=encoder, grouping=groups.rule
        )
        problem = replace(
            problem, decision=options.decision(replace(data, source=source)), domains=names
        )
        if options.group is not None and options.condition != "group":
            # Groups that are only reported on leave the batches as they are.
            problem = _with_splits(problem, lambda s: replace(s, strata=np.zeros_like(s.groups)))
        return problem if data.classes else self._standardised(problem)

    def clouds(self, batch: Batch) -> Conditions:
        return [forecast_and_truth(batch, self.options, self.input_scale)]

    def null_clouds(self, batch: Batch, randomness: Randomness) -> Conditions:
        return self.clouds(with_drawn_labels(batch, randomness))

    def score(self, validation: Predictions) -> float:
        # Not the calibration error, which a constant forecast wins.
        return -kind_of(validation.labels).nll(validation)

    def temperature(self, validation: Predictions) -> float:
        return self._judge(validation.labels).temperature(validation)

    def metrics(self, validation: Predictions, test: Predictions) -> Metrics:
        return self._judge(test.labels).metrics(validation, test, test.label_scale[1])

    def measured(self, validation: Predictions, test: Predictions) -> dict[str, Measured]:
        return self._judge(test.labels).measured(validation, test)

    def reference_metrics(self, validation: Predictions, test: Predictions) -> dict[str, Metrics]:
        constant = (constant_predictor(validation, split) for split in (validation, test))
        return {
            "constant": self.metrics(*constant),
            "perfect-calibration": self._judge(test.labels).errors_by_chance(validation, test),
        }

    def _judge(self, labels: NDArray[Any]) -> Judge:
        return Judge(
            kind_of(labels), self.options.condition, self.options.group is not None, self.scales
        )

    def _standardised(self, problem: Problem) -> Problem:
        mean, deviation = float(problem.train.labels.mean()), float(problem.train.labels.std())
        if not deviation > 0:
            raise DataError(
                "every training row has the same label, so there is nothing to forecast"
            )
        problem = _with_splits(
            problem, lambda s: replace(s, labels=((s.labels - mean) / deviation).astype(np.float32))
        )
        return replace(problem, label_scale=(mean, deviation))


def _with_splits(problem: Problem, change: Callable[[Split], Split]) -> Problem:
    train, validation, test = map(change, (problem.train, problem.validation, problem.test))
    return replace(problem, train=train, validation=validation, test=test)


@hookimpl
def dmharness_tasks() -> list[type[Task]]:
    return [Calibration]


@hookimpl
def dmharness_post_processors() -> list[type[PostProcessor]]:
    return [Temperature, Platt, Isotonic]


@hookimpl
def dmharness_models() -> list[type[Model]]:
    return [Recalibrator]


@hookimpl
def dmharness_estimators() -> list[type[Estimator]]:
    return [GivenScores]
