"""Domain generalisation: match the sources with each other, and test on a domain never seen."""

from collections.abc import Sequence
from typing import ClassVar

import numpy as np
import torch

from dmharness import (
    UNLABELLED,
    Batch,
    Column,
    Conditions,
    Data,
    DataError,
    DecisionOptions,
    Measured,
    Metrics,
    Need,
    Predictions,
    Problem,
    Split,
    Task,
    hookimpl,
)
from dmharness.data import domains
from dmharness.data.domains import SOURCE_ACCURACY, TARGET_ACCURACY
from dmharness.evaluation.scores import classification_metrics, constant_predictor, decision_columns
from dmharness.reporting import inline

MOST_ORACLE_ROWS = 10_000
"""Every run predicts these rows, and more would hardly change the oracle's choice."""
MOST_MEASURED_SOURCES = 3
"""Each pair of sources takes about a second to measure, in every run."""


class Generalisation(Task):
    """Classify a domain of which not even the inputs were seen in training."""

    name = "generalisation"
    replayable = True
    columns = (TARGET_ACCURACY, SOURCE_ACCURACY)
    references: ClassVar = {
        "constant": "Always predicts the sources' most common class.",
        "target-trained": "The same model trained on the target's labels, untuned.",
    }
    # A batch is shared among all the sources, and a divergence needs some rows of each.
    defaults: ClassVar = {"train": {"steps": 1000, "max_epochs": 40, "batch_size": 512}}

    class Options(domains.DomainOptions, DecisionOptions, Task.Options):
        pass

    def __init__(self, options: Sequence[Options], device: torch.device) -> None:
        super().__init__(options, device)
        self.options = options[0]

    def columns_for(self, problem: Problem | None) -> tuple[Column, ...]:
        decision = problem.decision if problem else self.options.decision()
        return domains.target_columns(decision_columns(decision), inline)

    def offers(self) -> frozenset[Need]:
        return frozenset({Need.POSTERIOR, Need.CLASSES})

    def selection_rule(self) -> str:
        return "the best score on the sources' validation rows; no target row"

    def prepare(self, data: Data, seed: int, validation_fraction: float) -> Problem:
        chosen = self._choose(data)
        sources, target = chosen.sources, chosen.target
        (train, validation, test), encoder = domains.source_splits(
            sources, validation_fraction, seed
        )
        known = np.random.RandomState(0).permutation(len(target.train.labels))
        known = known[target.train.labels[known] != UNLABELLED][:MOST_ORACLE_ROWS]
        target_test, withheld = (
            domains.encoded_whole(rows, len(sources), encoder)
            for rows in (target.test, target.train.take(known))
        )
        has_oracle = len(known) >= domains.MIN_LABELS_TO_SELECT and not chosen.is_oracle
        return Problem(
            train,
            validation,
            Split.joined([test, target_test]),
            len(data.classes),
            groups=tuple(source.name for source in sources),
            unseen_groups=(target.name,),
            withheld_rows=withheld if has_oracle else None,
            facts=domains.facts(test, target_test, len(data.classes)),
            encoder=encoder,
            decision=self.options.decision(chosen.as_one_source),
            domains=chosen.names,
        )

    def _choose(self, data: Data) -> domains.Transfer:
        chosen = domains.choose(data, self.options.sources, self.options.target)
        if len(chosen.sources) < 2 and not chosen.is_oracle:
            raise DataError(
                "generalisation matches the sources with each other, so it needs two or more "
                f"beside the target, and there is only '{chosen.source.name}'"
            )
        if (chosen.target.test.labels == UNLABELLED).all():
            raise DataError(
                f"the target '{chosen.target.name}' has no test labels, so nothing can be measured "
                "on it. Set `target` to a domain that has some, or use adaptation"
            )
        return chosen

    def clouds(self, batch: Batch) -> Conditions:
        clouds = batch.latent_clouds()
        return [batch.with_classes(clouds, labelled=range(len(clouds)))]

    def score(self, validation: Predictions) -> float:
        return domains.decision_score(validation)

    def oracle_score(self, validation: Predictions) -> float:
        return domains.decision_score(validation)

    def metrics(self, validation: Predictions, test: Predictions) -> Metrics:
        target = domains.labelled_target_rows(test)
        return {
            **classification_metrics(target),
            "target_accuracy": domains.accuracy(target),
            "source_accuracy": domains.accuracy(domains.source_rows(test)),
            "validation_source_accuracy": domains.accuracy(validation),
        }

    def measured(self, validation: Predictions, test: Predictions) -> dict[str, Measured]:
        """Compare the sources with each other, which is what training has matched."""
        sources = test.where(~domains.in_target(test) & (test.groups < MOST_MEASURED_SOURCES))
        # The oracle that trains on the target has a single source, and so nothing to compare.
        if not sources.groups.any():
            return {}
        return {"": Measured(sources.latent, sources.groups, whiten=True)}

    def reference_metrics(self, validation: Predictions, test: Predictions) -> dict[str, Metrics]:
        constant = (constant_predictor(validation, split) for split in (validation, test))
        return {"constant": self.metrics(*constant)}

    def oracle_data(self, data: Data) -> dict[str, Data]:
        return domains.target_trained(self._choose(data))


@hookimpl
def dmharness_tasks() -> list[type[Task]]:
    return [Generalisation]
