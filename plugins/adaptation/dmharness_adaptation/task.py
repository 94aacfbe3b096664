"""Domain adaptation: match the latents of labelled sources and an unlabelled target."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import permutations
from typing import Annotated, ClassVar, Literal, Self

import numpy as np
import torch
from pydantic import Field, model_validator

from dmharness import (
    UNLABELLED,
    Batch,
    Column,
    Conditions,
    Data,
    DataError,
    Dataset,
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
from dmharness.data.domains import SOURCE_ACCURACY, TARGET_ACCURACY, Text, in_target, source_rows
from dmharness.data.splitting import encoded_splits, hold_out
from dmharness.evaluation.scores import classification_metrics, constant_predictor, decision_columns
from dmharness.reporting import inline

from .scorers import SCORERS, ScorerName, neighbour_trust

LABEL_FREE = Column(name="label_free_score", title="Label-free score", better="higher")


def _unlabelled(split: Split) -> Split:
    return replace(split, labels=np.full_like(split.labels, UNLABELLED))


def _scored(chosen: domains.Transfer, whole: Split) -> Split:
    """Leave out the target rows of any entity whose labels a source trains on.

    Only a user's files number their entities across domains.
    """
    target = chosen.target
    if not chosen.reading or target.train.entities is None:
        return whole
    known = [each.train.entities for each in chosen.sources if each.train.entities is not None]
    fresh = ~np.isin(target.train.entities, np.concatenate(known))
    return whole.where(np.r_[fresh, np.ones(len(target.test.labels), np.bool_)])


class Adaptation(Task):
    """Classify a target domain for which there are no labels."""

    name = "adaptation"
    replayable = True
    columns = (TARGET_ACCURACY, SOURCE_ACCURACY)
    references: ClassVar = {
        "constant": "Always predicts the source's most common class.",
        "target-trained": "The same model trained on the target's labels, untuned.",
    }
    defaults: ClassVar = {
        "model": {"layer_norm": True, "dropout": 0.0},
        # On digits, bfloat16 saves a quarter of the time and can cost a point of accuracy.
        "train": {"steps": 2000, "batch_size": 128, "weight_decay": 0.1, "precision": "float32"},
    }

    class Options(domains.DomainOptions, DecisionOptions, Task.Options):
        scorer: ScorerName = "neighbours"
        """What selects a trial. None of them reads a target label."""
        evaluate_on: Literal["test", "all"] | None = None
        """The target rows that are scored: by default its test split. With `all`, the whole target
        is scored, and is also the unlabelled training set, as in most papers."""
        centre_domains: bool | None = None
        """Subtract from each domain's feature vectors the mean of its own training rows."""
        pairs: (
            Literal["all"] | Annotated[tuple[tuple[Text, Text], ...], Field(min_length=1)] | None
        ) = None
        """`all`, or a list of [source, target]: one table, with a column for each."""

        @model_validator(mode="after")
        def _refuse_other_domains(self) -> Self:
            if self.pairs and (self.source or self.target):
                raise ValueError("give `pairs`, or `source` and `target`, but not both")
            if isinstance(self.pairs, tuple) and len(set(self.pairs)) < len(self.pairs):
                raise ValueError("`pairs` lists a pair twice")
            return self

    @classmethod
    def parts(cls, options: Options, dataset: type[Dataset]) -> Mapping[str, Options]:
        pairs = options.pairs or ()
        if pairs == "all" and not (pairs := tuple(permutations(dataset.domain_names(), 2))):
            raise DataError(
                f"`pairs: all` needs several domains, and {dataset.name} names none. List the "
                "pairs, or for your own data name the `domain` column"
            )
        return {
            f"{a} → {b}": options.model_copy(update={"pairs": None, "source": a, "target": b})
            for a, b in pairs
        }

    def __init__(self, options: Sequence[Options], device: torch.device) -> None:
        super().__init__(options, device)
        self.options = options[0]
        self.scorer = SCORERS[self.options.scorer]
        self.transductive = self.options.evaluate_on == "all"

    def columns_for(self, problem: Problem | None) -> tuple[Column, ...]:
        if problem is not None and not problem.facts["labelled_target_rows"]:
            return LABEL_FREE, SOURCE_ACCURACY, TARGET_ACCURACY
        decision = problem.decision if problem else self.options.decision()
        return domains.target_columns(decision_columns(decision), inline)

    def references_for(self, problem: Problem | None) -> Mapping[str, str]:
        if not self.transductive:
            return self.references
        trained = (
            "The same model trained on the labels of the target's training split, untuned. "
            "Unlike the other rows, it is scored only on the target's test split."
        )
        return {**self.references, "target-trained": trained}

    def offers(self) -> frozenset[Need]:
        return frozenset({Need.POSTERIOR, Need.CLASSES})

    def selection_rule(self) -> str:
        rule = f"{self.scorer.rule}; no target label"
        return rule.replace("target validation row", "target row") if self.transductive else rule

    def prepare(self, data: Data, seed: int, validation_fraction: float) -> Problem:
        chosen = domains.choose(data, self.options.sources, self.options.target)
        sources, target, centre = chosen.sources, chosen.target, bool(self.options.centre_domains)
        (train, validation, test), encoder = domains.source_splits(
            sources, validation_fraction, seed, centre=centre
        )
        # Stratifying the target's split would let its labels shape training.
        unstratified = np.zeros_like(target.train.labels)
        held_out = hold_out(target.train, unstratified, validation_fraction, seed)

        def target_splits() -> Sequence[Split]:
            # The oracle has trained on target labels, so it keeps its test rows apart.
            if not self.transductive or chosen.is_oracle:
                return encoded_splits(target, held_out, groups=len(sources), encoder=encoder)[0]
            rows = domains.joined([target.train, target.test])
            whole = domains.encoded_whole(rows, len(sources), encoder)
            return whole, *[_scored(chosen, whole)] * 2

        if centre:  # The saved model keeps this encoder, since it is to predict target rows.
            encoder = domains.centred(encoder, target_splits()[0])
        target_train, target_validation, target_test = target_splits()
        has_oracle = (
            target_test.labelled.any()
            and not (self.transductive and chosen.is_oracle)
            and target_validation.labelled.sum() >= domains.MIN_LABELS_TO_SELECT
        )
        withheld = np.concatenate([validation.labels, target_validation.labels])
        return Problem(
            Split.joined([train, _unlabelled(target_train)]),
            Split.joined([validation, _unlabelled(target_validation)]),
            Split.joined([test, target_test]),
            len(data.classes),
            groups=tuple(domain.name for domain in (*sources, target)),
            withheld_labels=withheld if has_oracle else None,
            facts=domains.facts(test, target_test, len(data.classes)),
            encoder=encoder,
            decision=self.options.decision(chosen.as_one_source),
            domains=chosen.names,
        )

    def clouds(self, batch: Batch) -> Conditions:
        clouds = batch.latent_clouds()
        *sources, target = batch.with_classes(clouds, labelled=range(len(clouds) - 1))
        return [[source, target] for source in sources]

    def score(self, validation: Predictions) -> float:
        target = in_target(validation)
        if self.transductive:
            # Each fold of a saved model brings the whole target, and a row's copies would be its
            # nearest neighbours. So only the first fold's run of target rows is kept.
            target &= np.cumsum(np.diff(target, prepend=False)) == 1
        return self.scorer.score(source_rows(validation), validation.where(target))

    def oracle_score(self, validation: Predictions) -> float:
        return domains.decision_score(domains.labelled_target_rows(validation))

    def metrics(self, validation: Predictions, test: Predictions) -> Metrics:
        target = domains.labelled_target_rows(test)
        known, source = len(target.labels) > 0, source_rows(validation)
        by_neighbours = self.options.scorer == "neighbours"
        return {
            **(classification_metrics(target) if known else {LABEL_FREE.name: self.score(test)}),
            "target_accuracy": domains.accuracy(target),
            "source_accuracy": domains.accuracy(source_rows(test)),
            "validation_source_accuracy": domains.accuracy(source),
            **({"neighbour_trust": neighbour_trust(source)} if by_neighbours else {}),
        }

    def measured(self, validation: Predictions, test: Predictions) -> dict[str, Measured]:
        """Compare the pooled sources with the target, since no source is matched with another."""
        return {"": Measured(test.latent, in_target(test).astype(np.int64), whiten=True)}

    def reference_metrics(self, validation: Predictions, test: Predictions) -> dict[str, Metrics]:
        source = source_rows(validation)
        constant = (constant_predictor(source, split) for split in (validation, test))
        return {"constant": self.metrics(*constant)}

    def oracle_data(self, data: Data) -> dict[str, Data]:
        chosen = domains.choose(data, self.options.sources, self.options.target)
        return domains.target_trained(chosen)


@hookimpl
def dmharness_tasks() -> list[type[Task]]:
    return [Adaptation]
