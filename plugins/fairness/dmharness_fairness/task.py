"""Demographic parity: match the groups of a sensitive column, which the model never sees."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, ClassVar, Literal

import numpy as np
import pandas as pd
import torch
from pydantic import Field

from dmharness import hookimpl, metrics
from dmharness.contracts.data import Data, Domain
from dmharness.contracts.method import Cloud, Need
from dmharness.contracts.task import Batch, Measured, Metrics, Predictions, Problem, Task
from dmharness.data.splitting import encoded_splits, validation_mask
from dmharness.errors import DataError, suggest
from dmharness.evaluation.scores import classification_metrics, constant_predictor
from dmharness.records import Column

from . import parity, selection


def _constant_accuracy(predictions: Predictions) -> float:
    """What the majority class scores, plus two standard errors: nearly constant is no better."""
    share = float(np.bincount(predictions.labels).max() / len(predictions.labels))
    return share + 2 * math.sqrt(share * (1 - share) / len(predictions.labels))


def _parity_metrics(test: Predictions) -> Metrics:
    ratio, error = parity.ratio_and_error(test)
    return {
        "accuracy": metrics.accuracy(test.probs, test.labels),
        "dp_ratio": ratio,
        "dp_ratio_error": error,
        "dp_gap": metrics.dp_gap(parity.decisions(test), test.groups),
    }


class Fairness(Task):
    """Classify accurately, with equal rates of positive predictions across groups."""

    name = "fairness"
    replayable = True
    columns = (
        Column(name="accuracy", title="Accuracy", better="higher"),
        Column(name="dp_ratio", title="DP ratio", better="higher"),
        Column(name="dp_gap", title="DP gap", better="lower"),
    )
    references: ClassVar = {
        "constant": "Always predicts the majority class.",
        "group-thresholds": "erm with a threshold for each group, set on validation. "
        "It needs the sensitive attribute at prediction time.",
    }

    defaults: ClassVar = {
        "model": {"latent": 16},
        "train": {"steps": 1200, "batch_size": 512, "ramp": 0.5},
    }

    class Options(Task.Options):
        sensitive: str | Annotated[tuple[str, ...], Field(min_length=1)] = "sex"
        """A column, or several whose combinations form the groups."""
        site: Literal["latent", "logit"] = "latent"
        min_dp_ratio: Annotated[float, Field(ge=0, le=1)] = 0.8
        margin: Annotated[float, Field(ge=0)] = 0.5
        """Standard errors by which a trial's validation ratio must clear `min_dp_ratio`."""

    def __init__(self, options: Sequence[Options], device: torch.device) -> None:
        super().__init__(options, device)
        self.options = options[0]

    def offers(self) -> frozenset[Need]:
        return frozenset(Need if self.options.site == "latent" else {Need.CLASSES})

    def selection_rule(self) -> str:
        return (
            f"the best validation accuracy among trials whose validation DP ratio is at least "
            f"{self.options.min_dp_ratio:g} plus {self.options.margin:g} x its standard error; "
            "if there is none, the fairest that beats the constant predictor"
        )

    def prepare(self, data: Data, seed: int, validation_fraction: float) -> Problem:
        train, test = data.source.train, data.source.test
        if not (
            isinstance(train.features, pd.DataFrame) and isinstance(test.features, pd.DataFrame)
        ):
            raise DataError("fairness needs a table with a sensitive column, and this is not one")
        if len(data.classes) != 2:
            raise DataError(f"fairness needs two classes, and there are {len(data.classes)}")
        sensitive = self.options.sensitive
        columns = [sensitive] if isinstance(sensitive, str) else list(dict.fromkeys(sensitive))
        for column in columns:
            if column not in train.features:
                advice = suggest(column, map(str, train.features))
                raise DataError(f"there is no column '{column}'. {advice}")

        grouped = pd.concat([train.features, test.features]).groupby(
            columns, observed=True, dropna=False
        )
        names = [" & ".join(map(str, key)) for key in grouped.size().index.to_frame().to_numpy()]
        if len(names) < 2:
            raise DataError(f"every row has the same {' and '.join(columns)}: there is one group")
        groups = np.array(grouped.ngroup(), dtype=np.int64)
        train_groups, test_groups = np.split(groups, [len(train.labels)])
        blind = Domain(
            data.source.name,
            replace(train, features=train.features.drop(columns=columns)),
            replace(test, features=test.features.drop(columns=columns)),
        )
        held_out = validation_mask(2 * train_groups + train.labels, validation_fraction, seed)
        splits, encoder = encoded_splits(blind, held_out, groups=(train_groups, test_groups))
        return Problem(*splits, classes=2, groups=tuple(names), encoder=encoder)

    def clouds(self, batch: Batch) -> list[list[Cloud]]:
        if self.options.site == "latent":
            return [batch.with_classes(batch.latent_clouds())]
        return [batch.with_classes([Cloud(probs) for probs in batch.by_group(batch.probs)])]

    def score(self, validation: Predictions) -> float:
        ratio, error = parity.ratio_and_error(validation)
        # The best of many trials is partly the luckiest, so its ratio falls on new rows.
        return selection.score(
            metrics.accuracy(validation.probs, validation.labels),
            max(ratio - self.options.margin * error, 0.0),
            _constant_accuracy(validation),
            self.options.min_dp_ratio,
        )

    def metrics(self, validation: Predictions, test: Predictions) -> Metrics:
        return {
            **classification_metrics(test),
            **_parity_metrics(test),
            **{f"validation_{name}": value for name, value in _parity_metrics(validation).items()},
            "validation_constant_accuracy": _constant_accuracy(validation),
        }

    def measured(self, validation: Predictions, test: Predictions) -> dict[str, Measured]:
        if self.options.site == "latent":
            return super().measured(validation, test)
        return {"": Measured(test.probs, test.groups, whiten=False)}

    def reference_metrics(self, validation: Predictions, test: Predictions) -> dict[str, Metrics]:
        # The same margin as the methods get, though thresholds cannot aim above parity.
        error = parity.ratio_and_error(parity.with_group_thresholds(validation, validation, 1))[1]
        aim = min(self.options.min_dp_ratio + self.options.margin * float(np.nan_to_num(error)), 1)
        return {
            "constant": _parity_metrics(constant_predictor(validation, test)),
            "group-thresholds": _parity_metrics(
                parity.with_group_thresholds(validation, test, aim)
            ),
        }


@hookimpl
def dmharness_tasks() -> list[type[Task]]:
    return [Fairness]
