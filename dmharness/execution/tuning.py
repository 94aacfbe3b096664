"""Hyperparameter proposals by Optuna's TPE, a round at a time."""

import math
import warnings
from collections.abc import Mapping, Sequence
from functools import cache
from itertools import combinations

import optuna
from optuna.distributions import BaseDistribution, FloatDistribution
from scipy.stats import qmc

from dmharness.contracts.options import Search
from dmharness.spec.cells import Hyperparameters

TRIALS_PER_STACK = 8
"""On every device, because a round's size is part of the search."""


def propose(
    space: Mapping[str, Search], history: Sequence[tuple[Hyperparameters, float]], count: int
) -> list[Hyperparameters]:
    """The next trials, given each earlier one's values and score (NaN if it failed).

    The study is rebuilt on every call. The proposals thus depend on the history alone, and a
    resumed run makes the same ones as a run that was never stopped. A larger `count` only adds
    to them, so that more trials need not repeat the earlier ones.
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
    return [
        {
            name: search.low * (search.high / search.low) ** share
            if search.log
            else search.low + (search.high - search.low) * share
            for (name, search), share in zip(space.items(), point, strict=True)
        }
        for point in _design(len(space))[:count]
    ]


@cache
def _design(dimensions: int) -> list[list[float]]:
    """A Latin hypercube: a few random draws could leave a whole decade of weights untried.

    It is ordered so that its first half, quarter and so on are each spread as evenly as can be.
    """
    cube = qmc.LatinHypercube(dimensions, scramble=False, optimization="random-cd", seed=0)
    points: list[list[float]] = cube.random(TRIALS_PER_STACK).tolist()
    size = TRIALS_PER_STACK
    while size := size // 2:
        halves = combinations(points[: 2 * size], size)
        best = min(halves, key=lambda half: round(qmc.discrepancy(half), 9))
        points.sort(key=lambda point: point not in best)
    return points
