"""Individual calibration (Marx et al. 2023): match (x, forecast label) with (x, true label)."""

import json
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, ClassVar

import numpy as np
import torch
from pydantic import Field

from dmharness import hookimpl, metrics
from dmharness.contracts.data import Data
from dmharness.contracts.method import Cloud, Need
from dmharness.contracts.options import Search
from dmharness.contracts.task import Batch, Measured, Metrics, Predictions, Problem, Task
from dmharness.data.splitting import encoded_splits, validation_mask
from dmharness.evaluation.scores import classification_metrics, constant_predictor
from dmharness.records import Column
from dmharness.training.randomness import Randomness

SIMULATED_TEST_SETS = 50


def _scaled(validation: Predictions, test: Predictions) -> tuple[Predictions, float]:
    temperature = metrics.fit_temperature(validation.logits, validation.labels)
    return test.with_logits(test.logits / temperature), temperature


def _forecast_labels(
    test: Predictions, generator: np.random.Generator
) -> "np.typing.NDArray[np.int64]":
    """A label for each row, drawn from its forecast."""
    return np.asarray((test.logits + generator.gumbel(size=test.logits.shape)).argmax(1))


def _curve(test: Predictions) -> str:
    bins = np.column_stack(metrics.reliability(test.probs, test.labels))
    return json.dumps(bins[bins[:, 0] > 0].round(5).tolist(), separators=(",", ":"))


def _forecast_against_truth(test: Predictions) -> Measured:
    """Alternate rows carry a forecast label or the true one, so the two samples are independent."""
    truthful = np.arange(len(test.labels)) % 2
    labels = np.where(truthful, test.labels, _forecast_labels(test, np.random.default_rng(0)))
    points = np.hstack([test.probs, np.eye(test.logits.shape[1])[labels]])
    return Measured(points, truthful, whiten=False)


def _calibrated_ece(test: Predictions) -> float:
    """The mean ECE of these forecasts if they were exactly right: sampling noise alone."""
    generator, probs = np.random.default_rng(0), test.probs
    draws = (_forecast_labels(test, generator) for _ in range(SIMULATED_TEST_SETS))
    return float(np.mean([metrics.ece(probs, labels) for labels in draws]))


class Calibration(Task):
    """Forecast probabilities that are right for each input."""

    name = "calibration"
    replayable = True
    columns = (
        Column(name="nll", title="NLL", better="lower"),
        Column(name="accuracy", title="Accuracy", better="higher"),
        Column(name="ece", title="ECE", better="lower"),
        Column(name="nll_scaled", title="NLL, scaled", better="lower"),
        Column(name="ece_scaled", title="ECE, scaled", better="lower"),
    )
    references: ClassVar = {
        "constant": "Always forecasts the class frequencies.",
        "perfect-calibration": "The ECE that a perfectly calibrated model with erm's "
        "confidences would score on this many test rows.",
    }

    class Options(Task.Options):
        input_scale: Annotated[float, Field(gt=0), Search(0.1, 2.0)] = 0.5
        """The root mean square norm of the inputs, where two different labels lie 1 apart."""

    def __init__(self, options: Sequence[Options], device: torch.device) -> None:
        super().__init__(options, device)
        scales = [replica.input_scale for replica in options]
        self.input_scale = torch.tensor(scales, device=device)[:, None, None]

    def offers(self) -> frozenset[Need]:
        return frozenset({Need.CLASSES})

    def selection_rule(self) -> str:
        return "the lowest validation NLL before temperature scaling"

    def prepare(self, data: Data, seed: int, validation_fraction: float) -> Problem:
        held_out = validation_mask(data.source.train.labels, validation_fraction, seed)
        splits, encoder = encoded_splits(data.source, held_out)
        return Problem(
            *splits, classes=len(data.classes), groups=(data.source.name,), encoder=encoder
        )

    def clouds(self, batch: Batch) -> list[list[Cloud]]:
        replicas, count, classes = batch.logits.shape
        inputs = batch.inputs
        inputs = inputs - inputs.mean(1, keepdim=True)
        # Without this, kernels would vanish as the number of features grows.
        norm = torch.linalg.matrix_norm(inputs, keepdim=True) / math.sqrt(count)
        inputs = inputs * (self.input_scale / norm.clamp(min=1e-12))
        codes = torch.eye(classes, device=self.device) / math.sqrt(2)
        rows = torch.arange(count, device=self.device)

        # Each row stands once for every label, weighted by its forecast: no label is sampled.
        grid = (replicas, count, classes, -1)
        points = torch.cat([inputs[:, :, None].expand(grid), codes.expand(grid)], 3)
        forecast = Cloud(
            points.flatten(1, 2),
            weights=batch.probs.flatten(1) / count,
            rows=rows[:, None].expand(count, classes).flatten(),
        )
        truth = Cloud(torch.cat([inputs, codes[batch.labels]], 2), rows=rows)
        if Need.CLASSES in batch.needs:
            probs = batch.probs.detach()
            repeated = probs[:, :, None].expand(grid).flatten(1, 2)
            forecast = replace(forecast, probs=repeated, beliefs=repeated)
            truth = replace(truth, probs=probs, beliefs=probs)
        return [[forecast, truth]]

    def null_clouds(self, batch: Batch, randomness: Randomness) -> list[list[Cloud]]:
        below = batch.probs.cumsum(2)[:, :, :-1] <= randomness.uniform(batch.labels.shape[1], 1)
        return self.clouds(replace(batch, labels=below.sum(2)))

    def temperature(self, validation: Predictions) -> float:
        return metrics.fit_temperature(validation.logits, validation.labels)

    def score(self, validation: Predictions) -> float:
        # Not ECE, which a constant forecast wins.
        return -metrics.nll(validation.probs, validation.labels)

    def metrics(self, validation: Predictions, test: Predictions) -> Metrics:
        scaled, temperature = _scaled(validation, test)
        return {
            **classification_metrics(test),
            **{f"{name}_scaled": value for name, value in classification_metrics(scaled).items()},
            "temperature": temperature,
            "validation_nll": -self.score(validation),
            "reliability": _curve(test),
            "reliability_scaled": _curve(scaled),
        }

    def measured(self, validation: Predictions, test: Predictions) -> dict[str, Measured]:
        return {
            "": _forecast_against_truth(test),
            "_scaled": _forecast_against_truth(_scaled(validation, test)[0]),
        }

    def reference_metrics(self, validation: Predictions, test: Predictions) -> dict[str, Metrics]:
        constant = (constant_predictor(validation, split) for split in (validation, test))
        return {
            "constant": self.metrics(*constant),
            "perfect-calibration": {
                "ece": _calibrated_ece(test),
                "ece_scaled": _calibrated_ece(_scaled(validation, test)[0]),
            },
        }


@hookimpl
def dmharness_tasks() -> list[type[Task]]:
    return [Calibration]
