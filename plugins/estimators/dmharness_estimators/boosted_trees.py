"""Gradient-boosted trees, from scikit-learn's HistGradientBoostingClassifier."""

from typing import Annotated

import numpy as np
from numpy.typing import ArrayLike, NDArray
from pydantic import Field

import dmharness
from dmharness import Estimator, Search, Split

from .link import Arrays, labelled, probabilities

NODE_FIELDS = (
    *("is_leaf", "feature_idx", "num_threshold", "missing_go_to_left", "left", "right", "value"),
)
PRIOR_ROWS = 20
"""A category's class frequencies are drawn towards the overall ones by this many rows."""


class BoostedTrees(Estimator):
    """Histogram-based gradient boosting, the usual first choice for a table."""

    name = "boosted-trees"
    reads_columns = True

    class Options(dmharness.Options):
        iterations: Annotated[int, Field(gt=0), Search(30, 300)] = 80
        leaves: Annotated[int, Field(gt=1), Search(4, 32)] = 12
        learning_rate: Annotated[float, Field(gt=0)] = 0.1
        column_share: Annotated[float, Field(gt=0, le=1)] = 0.4
        """The share of the columns among which each split chooses."""

    def fit(self, train: Split, validation: Split, classes: int) -> Arrays:
        from sklearn.ensemble import HistGradientBoostingClassifier

        inputs, labels, weights = labelled(train)
        categorical = np.flatnonzero(train.columns.categorical if train.columns else ())
        coding: Arrays = {
            "categorical": categorical,
            "ranks": _ranks(inputs[:, categorical], labels),
        }
        # Its early stopping would split the rows anew, and know nothing of entities or times.
        model = HistGradientBoostingClassifier(
            max_iter=self.options.iterations,
            max_leaf_nodes=self.options.leaves,
            learning_rate=self.options.learning_rate,
            l2_regularization=1.0,
            max_features=self.options.column_share,
            early_stopping=False,
        )
        coded = _coded(inputs, coding)
        coded[:, np.isnan(coded).all(0)] = 0  # scikit-learn cannot bin a column without values.
        model.fit(coded, labels, weights)
        # scikit-learn has no public way to export these trees, other than pickle.
        trees = [tree.nodes for iteration in model._predictors for tree in iteration]
        return {name: np.concatenate([tree[name] for tree in trees]) for name in NODE_FIELDS} | {
            "roots": np.cumsum([0, *map(len, trees[:-1])]),
            "baseline": model._baseline_prediction.ravel(),
            "seen": np.isin(range(classes), model.classes_),
            **coding,
        }

    def predict_proba(self, fitted: Arrays, inputs: NDArray[np.float32]) -> ArrayLike:
        from .trees import add_leaves  # It imports numba, which takes a while.

        scores = np.tile(fitted["baseline"], (len(inputs), 1))
        nodes = (fitted[name] for name in NODE_FIELDS)
        add_leaves(scores, _coded(inputs, fitted), fitted["roots"], *nodes)
        return probabilities(scores, fitted["seen"])


def _slots(codes: NDArray[np.float32], count: int) -> NDArray[np.int64]:
    """Put missing values first, then the rare and unseen categories, and then the others."""
    known = (codes >= 0) & (codes < count - 2)
    return np.where(known, codes + 2, ~np.isnan(codes)).astype(np.int64)


def _ranks(codes: NDArray[np.float32], labels: NDArray[np.int64]) -> NDArray[np.float32]:
    """Order each column's categories along the main axis of their class frequencies.

    A tree then finds the best division of the categories among its thresholds. With two classes
    that is exact (Fisher 1958), and with more it is Coppersmith, Hong and Hosking's (1999) rule.
    """
    count, shares = int(np.nanmax(codes, initial=-1)) + 3, np.bincount(labels) / len(labels)
    ranks = np.empty((codes.shape[1], count), np.float32)
    for column, own in zip(_slots(codes, count).T, ranks, strict=True):
        cells = np.bincount(column * len(shares) + labels, minlength=count * len(shares))
        table = cells.reshape(count, -1)
        sizes = table.sum(1, keepdims=True)
        offsets = (table - sizes * shares) / (sizes + PRIOR_ROWS)
        axis = np.linalg.eigh(offsets.T @ (sizes * offsets))[1][:, -1]
        own[:] = offsets @ axis * np.sign(axis[np.abs(axis).round(9).argmax()])
    return ranks


def _coded(inputs: NDArray[np.float32], coding: Arrays) -> NDArray[np.float32]:
    columns, ranks, coded = coding["categorical"], coding["ranks"], inputs.copy()
    coded[:, columns] = ranks[np.arange(len(columns)), _slots(inputs[:, columns], ranks.shape[1])]
    return coded
