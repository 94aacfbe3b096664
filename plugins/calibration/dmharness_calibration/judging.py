"""The columns of a calibration table, before and after scaling on validation."""

import json
import math
from dataclasses import dataclass, replace
from statistics import fmean

import numpy as np

from dmharness import Column, Decision, Measured, Metrics, Predictions
from dmharness.evaluation.scores import decision_columns

from .forecasts import NLL, POSITIVE_ECE, Kind, lower
from .options import Condition

SIMULATED_TEST_SETS = 50


@dataclass(frozen=True)
class Judge:
    kind: Kind
    condition: Condition = "inputs"
    by_group: bool = False
    scales: bool = True

    def temperature(self, validation: Predictions) -> float:
        return self.kind.temperature(validation) if self.scales else 1.0

    def columns(self, decision: Decision | None = None, classes: int = 2) -> tuple[Column, ...]:
        kind = self.kind
        errors = [kind.error, POSITIVE_ECE if classes == 2 else None]
        errors.append(kind.conditional_errors.get(self.condition))
        errors += [self._worst_group] if self.by_group else []
        scaled = (lower(f"{c.name}_scaled", f"{c.title}, scaled") for c in (NLL, kind.error))
        guesses = decision_columns(decision or Decision()) if classes else (kind.sharpness,)
        return NLL, *guesses, *filter(None, errors), *(scaled if self.scales else ())

    def references(self) -> dict[str, str]:
        return {"constant": self.kind.constant, "perfect-calibration": self.kind.perfect}

    def metrics(self, validation: Predictions, test: Predictions, unit: float) -> Metrics:
        """`unit` is the deviation by which a regression's labels were divided, or else 1."""
        temperature = self.temperature(validation)
        columns: Metrics = {
            "temperature": temperature,
        }
        for suffix, forecasts in self._stages(validation, temperature).items():
            columns[f"validation_nll{suffix}"] = self.kind.nll(forecasts) + math.log(unit)
        for suffix, forecasts in self._stages(test, temperature).items():
            own = self.kind.metrics(forecasts, unit) | self._errors(forecasts)
            columns |= {name + suffix: value for name, value in own.items()}
            curve = self.kind.curve(forecasts).round(5).tolist()
            columns[f"reliability{suffix}"] = json.dumps(curve, separators=(",", ":"))
        return columns

    def errors_by_chance(self, validation: Predictions, test: Predictions) -> Metrics:
        """Return the mean errors that sampling noise alone would give calibrated forecasts."""
        columns: Metrics = {}
        for suffix, forecasts in self._stages(test, self.temperature(validation)).items():
            random = np.random.default_rng(0)
            draws = (self.kind.drawn_labels(forecasts, random) for _ in range(SIMULATED_TEST_SETS))
            errors = [self._errors(replace(forecasts, labels=labels)) for labels in draws]
            columns |= {name + suffix: fmean(each[name] for each in errors) for name in errors[0]}
        return columns

    def measured(self, validation: Predictions, test: Predictions) -> dict[str, Measured]:
        """Alternate rows carry a forecast label or the true one, so the samples are independent."""
        truthful, compared = np.arange(len(test.labels)) % 2, {}
        for suffix, forecasts in self._stages(test, self.temperature(validation)).items():
            drawn = self.kind.drawn_labels(forecasts, np.random.default_rng(0))
            mixed = replace(forecasts, labels=np.where(truthful, test.labels, drawn))
            compared[suffix] = Measured(self.kind.points(mixed), truthful, whiten=False)
        return compared

    @property
    def _worst_group(self) -> Column:
        error = self.kind.error
        return lower(f"worst_group_{error.name}", f"{error.title} in the worst group")

    def _stages(self, test: Predictions, temperature: float) -> dict[str, Predictions]:
        return {"": test} | (
            {"_scaled": self.kind.scaled(test, temperature)} if self.scales else {}
        )

    def _errors(self, forecasts: Predictions) -> dict[str, float]:
        errors = self.kind.errors(forecasts, self.condition)
        if self.by_group:
            # No error reads the inputs or the latent, which would be large to copy.
            nothing = np.empty((len(forecasts.labels), 0), dtype=np.float32)
            light = replace(forecasts, inputs=nothing, latent=nothing)
            parts = (light.where(light.groups == group) for group in np.unique(light.groups))
            by_group = (self.kind.errors(part, "group")[self.kind.error.name] for part in parts)
            errors[self._worst_group.name] = max(by_group)
        return errors
