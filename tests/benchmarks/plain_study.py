"""A whole fairness spec as a competent user runs it: the plain loop under Optuna."""

import time
from functools import cache

import optuna
import pandas as pd

from . import baseline
from .plain_evaluation import fairness_columns, predictions_of


def run(cells, data, trials, seeds):
    """A row for each trial and each final seed. The cells share one table."""
    table = cells[0].table
    task, rows = table.default_task(), []

    @cache
    def problem_of(seed):
        return task.prepare(data, seed, table.train.values.validation_fraction)

    def train_and_evaluate(cell, hyperparameters, seed):
        problem = problem_of(seed)
        started = time.perf_counter()
        network = baseline.Training(cell, hyperparameters, problem, seed, "cpu").fit()
        trained = time.perf_counter()
        validation, test = predictions_of(network, problem)
        row = {"method": cell.label, "seed": seed, "selection_score": task.score(validation)}
        row |= fairness_columns(validation, test)
        timing = {"train_seconds": trained - started}
        rows.append(row | timing | {"evaluate_seconds": time.perf_counter() - trained})
        return row["selection_score"]

    optuna.logging.set_verbosity(optuna.logging.WARNING)
    for cell in cells:

        def objective(trial, cell=cell):
            for name, search in cell.search_space.items():
                trial.suggest_float(name, search.low, search.high, log=search.log)
            # Trials share a seed that no final run has.
            return train_and_evaluate(cell, trial.params, seeds)

        sampler = optuna.samplers.TPESampler(seed=0, n_startup_trials=trials // 2)
        study = optuna.create_study(direction="maximize", sampler=sampler)
        study.optimize(objective, trials)
        for seed in range(seeds):
            train_and_evaluate(cell, study.best_params, seed)
    return pd.DataFrame(rows)
