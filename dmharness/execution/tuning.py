"""Hyperparameter proposals by Optuna's TPE, a round at a time."""

import math
import warnings
from collections.abc import Mapping, Sequence

import optuna
from optuna.distributions import BaseDistribution, FloatDistribution
from scipy.stats import qmc

from dmharness.contracts.options import Search
from dmharness.spec.cells import Hyperparameters


def propose(
    space: Mapping[str, Search], history: Sequence[tuple[Hyperparameters, float]], count: int
) -> list[Hyperparameters]:
    """The next trials, given each earlier one's values and score (NaN if it failed).

    The study is rebuilt on every call. The proposals thus depend on the history alone, and a
    resumed run makes the same ones as a run that was never stopped.
    """
    if not history:
        return _spread(space, count)
    distributions: dict[str, BaseDistribution] = {
        name: FloatDistribution(search.low, search.high, log=search.log)
        for name, search in space.items()
    }
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            sampler = optuna.samplers.TPESampler(
                seed=len(history), n_startup_trials=1, multivariate=True, constant_liar=True
            )
        study = optuna.create_study(direction="maximize", sampler=sampler)
        for values, score in history:
            # TPE ignores a NaN and so keeps returning to it; the worst score steers it away.
            value = -math.inf if math.isnan(score) else score
            study.add_trial(
                optuna.trial.create_trial(params=values, distributions=distributions, value=value)
            )
        return [study.ask(distributions).params for _ in range(count)]
    finally:
        optuna.logging.set_verbosity(verbosity)


def _spread(space: Mapping[str, Search], count: int) -> list[Hyperparameters]:
    """A Latin hypercube: a few random draws could leave a whole decade of weights untried."""
    design = qmc.LatinHypercube(len(space), scramble=False, optimization="random-cd", seed=0)
    return [
        {
            name: search.low * (search.high / search.low) ** share
            if search.log
            else search.low + (search.high - search.low) * share
            for (name, search), share in zip(space.items(), point, strict=True)
        }
        for point in design.random(count).tolist()
    ]
