"""Domain adaptation: match the latents of a labelled source and an unlabelled target."""

from dataclasses import replace
from typing import ClassVar

import numpy as np
from scipy.spatial.distance import jensenshannon

from dmharness import hookimpl, metrics
from dmharness.contracts.data import Data, Domain
from dmharness.contracts.method import Cloud, Need
from dmharness.contracts.task import (
    UNLABELLED,
    Batch,
    Metrics,
    Predictions,
    Problem,
    Split,
    Task,
)
from dmharness.data.splitting import encoded_splits, validation_mask
from dmharness.errors import DataError
from dmharness.evaluation.scores import classification_metrics, constant_predictor
from dmharness.records import Column

from .consistency import neighbour_information

SOURCE, TARGET = 0, 1


def _target(data: Data) -> Domain:
    if data.target is None:
        raise DataError("adaptation needs a source and a target domain, and there is only one")
    return data.target


def _joined(source: Split, target: Split) -> Split:
    return Split(
        np.concatenate([source.inputs, target.inputs]),
        np.concatenate([source.labels, target.labels]),
        np.concatenate([source.groups, target.groups]),
    )


def _unlabelled(split: Split) -> Split:
    return replace(split, labels=np.full_like(split.labels, UNLABELLED))


def _domain(predictions: Predictions, domain: int) -> Predictions:
    return predictions.where(predictions.groups == domain)


def _accuracy(predictions: Predictions, domain: int) -> float:
    rows = _domain(predictions, domain)
    return metrics.accuracy(rows.probs, rows.labels)


class Adaptation(Task):
    """Classify a target domain for which there are no labels."""

    name = "adaptation"
    replayable = True
    columns = (
        Column(name="target_accuracy", title="Target accuracy", better="higher"),
        Column(name="source_accuracy", title="Source accuracy", better="higher"),
    )
    references: ClassVar = {
        "constant": "Always predicts the source's most common class.",
        "target-trained": "The same model trained on the target's labels, untuned.",
    }
    defaults: ClassVar = {
        "model": {"layer_norm": True, "dropout": 0.0},
        # On digits, bfloat16 saves a quarter of the time and can cost a point of accuracy.
        "train": {"steps": 2000, "batch_size": 128, "weight_decay": 0.1, "precision": "float32"},
    }

    def offers(self) -> frozenset[Need]:
        return frozenset({Need.POSTERIOR, Need.CLASSES})

    def selection_rule(self) -> str:
        return (
            "the highest source validation accuracy plus the mutual information, from 0 to 1, "
            "between the predictions for neighbouring target validation rows; no target label"
        )

    def prepare(self, data: Data, seed: int, validation_fraction: float) -> Problem:
        source, target = data.source, _target(data)
        held_out = validation_mask(source.train.labels, validation_fraction, seed)
        (train, validation, test), encoder = encoded_splits(source, held_out, groups=SOURCE)
        # Stratifying the target's split would let its labels shape training.
        held_out = validation_mask(np.zeros_like(target.train.labels), validation_fraction, seed)
        (target_train, target_validation, target_test), _ = encoded_splits(
            target, held_out, groups=TARGET, encoder=encoder
        )
        classes = len(data.classes)
        frequencies = [np.bincount(rows.labels, minlength=classes) for rows in (test, target_test)]
        return Problem(
            _joined(train, _unlabelled(target_train)),
            _joined(validation, _unlabelled(target_validation)),
            _joined(test, target_test),
            classes,
            groups=(source.name, target.name),
            withheld_labels=np.concatenate([validation.labels, target_validation.labels]),
            facts={"label_js_distance": float(jensenshannon(*frequencies, base=2))},
        )

    def clouds(self, batch: Batch) -> list[list[Cloud]]:
        return [batch.with_classes(batch.latent_clouds(), labelled=[SOURCE])]

    def score(self, validation: Predictions) -> float:
        # Source accuracy alone would pick no matching.
        target = _domain(validation, TARGET)
        classes = target.logits.shape[1]
        information = neighbour_information(target.inputs, target.logits.argmax(1), classes)
        return _accuracy(validation, SOURCE) + information

    def oracle_score(self, validation: Predictions) -> float:
        return _accuracy(validation, TARGET)

    def metrics(self, validation: Predictions, test: Predictions) -> Metrics:
        return {
            **classification_metrics(_domain(test, TARGET)),
            "target_accuracy": _accuracy(test, TARGET),
            "source_accuracy": _accuracy(test, SOURCE),
            "validation_source_accuracy": _accuracy(validation, SOURCE),
        }

    def reference_metrics(self, validation: Predictions, test: Predictions) -> dict[str, Metrics]:
        source = _domain(validation, SOURCE)
        constant = (constant_predictor(source, split) for split in (validation, test))
        return {"constant": self.metrics(*constant)}

    def oracle_data(self, data: Data) -> dict[str, Data]:
        # The true source stays as the test rows of the source, so both columns keep their meaning.
        labelled_target = replace(data.source, train=_target(data).train)
        return {"target-trained": replace(data, source=labelled_target)}


@hookimpl
def dmharness_tasks() -> list[type[Task]]:
    return [Adaptation]
