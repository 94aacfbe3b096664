"""A saved model's way from encoded rows to logits, with the code that evaluated it in its run."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from dmharness.backbones.checkpoints import Checkpoint
from dmharness.backbones.fine_tuning import FineTuned
from dmharness.contracts.decision import Decision
from dmharness.contracts.method import Setup
from dmharness.contracts.task import Predictions, Split
from dmharness.deployment.packing import probe
from dmharness.deployment.stored import Arrays
from dmharness.discovery import describe_failure
from dmharness.engine.estimators import Estimated
from dmharness.engine.network import Network
from dmharness.engine.post_processing import processed
from dmharness.errors import PluginError
from dmharness.registry import Catalogue, Registry
from dmharness.spec.cells import DEFAULT_FAMILY
from dmharness.training.randomness import Randomness

PROBE_TOLERANCE = 0.02
"""A share of the largest logit. It is loose because a GPU's convolutions keep three digits."""


class Predictor:
    def __init__(
        self,
        description: Mapping[str, Any],
        tensors: Mapping[str, Arrays],
        registry: Registry,
        backbone: tuple[Checkpoint, torch.device] | None = None,
    ) -> None:
        """Raises PluginError if a plugin is absent, or no longer gives the stored outputs.

        Only a fine-tuned model needs its `backbone`, and the device to run that on.
        """
        self._backbone = backbone
        self._description, self._tensors, self._registry = description, tensors, registry
        self._seeds = [member["seed"] for member in description["members"]]
        self._scales = [tuple(member["label_scale"]) for member in description["members"]]
        self._names: list[str] = []
        self.decision = Decision(offsets=tuple(description["offsets"]))
        try:
            self.network = description["options"] and self._network(description["options"])
            self._estimators, self._stratum_models = map(
                self._estimated, ("estimator", "stratum_estimator")
            )
            self._processors = [
                (self._built(part), _unboxed(tensors[f"post_processor{number}"]))
                for number, part in enumerate(description["post_processors"])
            ]
            cause = self._difference() if "probe" in tensors else ""
        except _Absent as error:
            raise PluginError(str(error)) from None
        except Exception as error:
            raise self._changed(describe_failure(error)) from error
        if cause:
            raise self._changed(cause)

    @property
    def reads_inputs(self) -> bool:
        """Whether anything reads the encoded inputs, and not only the plain columns."""
        estimators = (*self._estimators, *self._stratum_models)
        return bool(self.network) or not all(each.reads_columns for each in estimators)

    def members(self, splits: Sequence[Split]) -> list[Predictions]:
        """Return each member's outputs for a split of its own, on the first one's label scale."""
        if self.network is None:
            outputs = [each.predict(s) for each, s in zip(self._estimators, splits, strict=True)]
        elif len({len(split.labels) for split in splits}) == 1:
            outputs = self.network.predict(dict(zip(self._seeds, splits, strict=True)), self._seeds)
        else:  # Folds of entities or in time may differ in size, so every member reads each.
            each = (
                self.network.predict(dict.fromkeys(self._seeds, s), self._seeds) for s in splits
            )
            outputs = [own[number] for number, own in enumerate(each)]
        for number, model in enumerate(self._stratum_models):
            probs = model.predict(splits[number]).probs
            outputs[number] = replace(outputs[number], stratum_probs=probs)
        scaled = zip(outputs, self._scales, strict=True)
        return [_rescaled(rows, scale, self._scales[0]) for rows, scale in scaled]

    def average(self, splits: Sequence[Split]) -> Predictions:
        """Average the members' logits for the same rows. The latent is the first member's."""
        first, *others = members = self.members(splits)
        if others and first.stratum_probs is not None:
            first = replace(first, stratum_probs=undiluted_strata(members))
        return first.with_logits(np.mean([each.logits for each in members], 0)) if others else first

    def __call__(self, splits: Sequence[Split]) -> Predictions:
        rows = self.average(splits)
        for processor, state in self._processors:
            rows = rows.with_logits(processed(processor, state, rows))
        return replace(rows, decision=self.decision)

    def _network(self, options: Mapping[str, Any]) -> Network:
        catalogue = self._registry.encoders if options["encoder"] else self._registry.models
        family = self._find(catalogue, options["encoder"] or options["family"] or DEFAULT_FAMILY)
        shape, count = tuple(self._description["input_shape"]), len(self._seeds)
        noise = Randomness([0] * count, "model", torch.device("cpu"))
        classes = len(self._description["classes"])
        setup = Setup(options["latent"], 1, math.prod(shape), noise, classes=classes, shape=shape)
        own = [family.Options(**options)] * count
        network = Network(family, own, setup, self._description["sampled"]).float()
        weights = [self._tensors[f"network{number}"] for number in range(count)]
        network.load_state_dict(
            {name: torch.tensor(np.stack([each[name] for each in weights])) for name in weights[0]}
        )
        if self._backbone and (blocks := own[0].fine_tune):
            checkpoint, device = self._backbone
            modalities = [*self._description["backbone"]["media"].values()]
            for number, seed in enumerate(self._seeds):
                network.backbones[seed] = FineTuned(checkpoint, modalities, blocks, device)
                network.backbones[seed].restore(self._tensors[f"backbone{number}"])
        return network

    def _estimated(self, role: str) -> list[Estimated]:
        if (part := self._description[role]) is None:
            return []
        estimator, reading = self._built(part), (part["classes"], part["reads_columns"])
        states = (self._tensors[f"{role}{number}"] for number in range(len(self._seeds)))
        return [Estimated(estimator, _unboxed(state), *reading) for state in states]

    def _built(self, part: Mapping[str, Any]) -> Any:
        plugin = self._find(self._registry.candidates, part["name"])
        return plugin(plugin.Options(**part["options"]))

    def _find(self, catalogue: Catalogue[Any], name: str) -> Any:
        if name not in catalogue.providers:
            cause = (
                f"This model needs the code of the {catalogue.kind} '{name}'. Install its package, "
                "or give its file with --add (in Python, add=)."
            )
            raise _Absent("\n  ".join([cause, *map(str, self._registry.broken)]))
        self._names.append(f"the {catalogue.kind} '{name}'")
        return catalogue[name].plugin

    def _difference(self) -> str:
        columns = len(self._description["members"][0]["columns"] or ())
        shape, classes = self._description["input_shape"], self._description["classes"]
        rows = probe(tuple(shape), columns, bool(classes))
        found, expected = self([rows] * len(self._seeds)).logits, self._tensors["probe"]["logits"]
        same = np.allclose(found, expected, 0, PROBE_TOLERANCE * np.abs(expected).max())
        return "" if same else "with the same weights it gives other outputs."

    def _changed(self, cause: str) -> PluginError:
        names = " or ".join(dict.fromkeys(self._names))
        return PluginError(f"The code of {names} is not what this model was trained with: {cause}")


class _Absent(Exception):
    """A plugin that the model needs is not at hand."""


def undiluted_strata(members: Sequence[Predictions]) -> Any:
    """Give each row the stratum probabilities of the one member whose logit is the median.

    Post-processors were fitted on single members' probabilities. An average is less noisy, so fewer
    rows would cross their thresholds, and the model would be less fair than was certified.
    """
    order = np.argsort([each.logits[:, -1] for each in members], axis=0, kind="stable")
    chosen = order[len(members) // 2]
    return np.array([each.stratum_probs for each in members])[chosen, np.arange(len(chosen))]


def _rescaled(rows: Predictions, own: tuple[float, ...], common: tuple[float, ...]) -> Predictions:
    """Each fold standardises a regression's labels by its own training rows."""
    rows = replace(rows, label_scale=(common[0], common[1]))
    if own == common:
        return rows
    shift, factor = (own[0] - common[0]) / common[1], own[1] / common[1]
    logits = rows.logits * [factor, 1] + [shift, math.log(factor)]
    return replace(rows, logits=logits, labels=rows.labels * factor + shift)


def _unboxed(arrays: Arrays) -> dict[str, Any]:
    """Turn the arrays that stand for single numbers back into numbers."""
    return {name: array if array.ndim else array.item() for name, array in arrays.items()}
