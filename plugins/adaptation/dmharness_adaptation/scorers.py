"""How good a model looks on a target that has no labels to check it against."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from scipy.special import entr, log_softmax, softmax

from dmharness import Predictions
from dmharness.data.domains import decision_score

from .importance import controlled_mean, importance_weights

NEIGHBOURS = 5
MOST_ROWS = 5000
"""The search for neighbours is quadratic, and more rows would hardly steady the result."""
MOST_SOURCE_ROWS = 2000
MOST_REMEMBERED = 512
"""Each seed has two searches for each block of the jackknife, and each takes at most 0.2 MB."""
TELLING = (0.25, 0.5)
"""Trust in neighbours rises from 0 to 1 between these shares of a label's entropy."""
PLAUSIBLE_SPREAD = 0.75
"""Predicted classes with this share of the source labels' entropy may be the target's true ones."""
MOST_DENSITY_ROWS = 2000
"""Here the memory is quadratic too."""
DENSITY_TEMPERATURE = 0.05

ScorerName = Literal[
    "neighbours", "information", "entropy", "density", "source_accuracy", "weighted_accuracy", "dev"
]


@dataclass(frozen=True)
class Scorer:
    score: Callable[[Predictions, Predictions], float]
    """Scores the source's and the target's rows, without target labels. Higher is better."""
    rule: str


def _sample(rows: Predictions, most: int = MOST_ROWS) -> NDArray[np.int64]:
    """Shuffle even if all rows fit, or a file sorted by class would leak it through ties."""
    return np.random.default_rng(0).permutation(len(rows.logits))[:most]


def _flat(values: Any, rows: NDArray[np.int64]) -> NDArray[np.float32]:
    return np.asarray(values[rows]).reshape(len(rows), -1)


_remembered: dict[tuple[tuple[int, ...], bytes], NDArray[np.int64]] = {}


def _nearest(points: NDArray[np.float32]) -> NDArray[np.int64]:
    """Return each point's neighbours. Every run of a seed asks about the same points."""
    from sklearn.neighbors import NearestNeighbors

    key = points.shape, hashlib.sha256(np.ascontiguousarray(points).data).digest()
    if key not in _remembered:
        if len(_remembered) == MOST_REMEMBERED:
            del _remembered[next(iter(_remembered))]
        search = NearestNeighbors(n_neighbors=min(NEIGHBOURS, len(points) - 1)).fit(points)
        _remembered[key] = search.kneighbors(return_distance=False)
    return _remembered[key]


def source_accuracy(source: Predictions, target: Predictions) -> float:
    """Return the metric that decisions are judged by, which is the accuracy unless stated."""
    return decision_score(source)


def _spread(classes: NDArray[np.int64]) -> float:
    return float(entr(np.bincount(classes) / len(classes)).sum())


def _shared(classes: NDArray[np.int64], nearest: NDArray[np.int64]) -> float:
    """Return the mutual information between the classes of rows and of their neighbours."""
    from sklearn.metrics import mutual_info_score

    own, theirs = classes.repeat(nearest.shape[1]), classes[nearest].ravel()
    return float(mutual_info_score(np.r_[own, theirs], np.r_[theirs, own]))


def neighbour_trust(source: Predictions) -> float:
    """Say from 0 to 1 how far the source's labels bear out that neighbours share a class."""
    rows = _sample(source, MOST_SOURCE_ROWS)
    labels = source.labels[rows]
    if not (spread := _spread(labels)):
        return 1.0
    told = _shared(labels, _nearest(_flat(source.inputs, rows))[:, :1])
    return float(np.interp(told / spread, TELLING, (0, 1)))


def neighbours(source: Predictions, target: Predictions) -> float:
    """Return the source accuracy plus the mutual information of neighbours' predicted classes.

    The second term is high only if similar rows get one class and all classes are used. Confidence
    would instead reward matching so strong that it splits a cluster to fill the source's shares.

    Where classes overlap, any smooth and even split raises that term, right or not. So it gives way
    to one that only faults a model for putting nearly the whole target into few classes.
    """
    rows, trust = _sample(target), neighbour_trust(source)
    decisions = target.decisions[rows]
    credit = (1 - trust) * min(_spread(decisions), PLAUSIBLE_SPREAD * _spread(source.labels))
    if trust:
        credit += trust * _shared(decisions, _nearest(_flat(target.inputs, rows)))
    return source_accuracy(source, target) + credit / float(np.log(target.logits.shape[1]))


def entropy(source: Predictions, target: Predictions) -> float:
    """Return minus the mean entropy of the target's predictions (Morerio et al. 2018)."""
    return -float(entr(target.probs).sum(1).mean())


def information(source: Predictions, target: Predictions) -> float:
    """Return the mutual information of a row and its predicted class (Shi and Sha 2012)."""
    return float(entr(target.probs.mean(0)).sum()) + entropy(source, target)


def density(source: Predictions, target: Predictions) -> float:
    """Soft neighbourhood density (Saito et al. 2021): over how many other rows a row's
    similarity is spread, as an entropy."""
    probs = target.probs[_sample(target, MOST_DENSITY_ROWS)]
    directions = probs / np.linalg.norm(probs, axis=1, keepdims=True)
    similarity = directions @ directions.T / DENSITY_TEMPERATURE
    np.fill_diagonal(similarity, -np.inf)
    return float(entr(softmax(similarity, axis=1)).sum(1).mean())


def weighted_accuracy(source: Predictions, target: Predictions) -> float:
    """Importance-weighted validation (Sugiyama et al. 2007), with weights that sum to 1."""
    rows = _sample(source)
    weights = importance_weights(_flat(source.inputs, rows), _flat(target.inputs, _sample(target)))
    return float(np.average(source.decisions[rows] == source.labels[rows], weights=weights))


def dev(source: Predictions, target: Predictions) -> float:
    """Deep embedded validation (You et al. 2019), of the log loss."""
    rows = _sample(source)
    weights = importance_weights(source.latent[rows], target.latent[_sample(target)])
    return -controlled_mean(-log_softmax(source.logits, axis=1)[rows, source.labels[rows]], weights)


SCORERS: dict[ScorerName, Scorer] = {
    "neighbours": Scorer(
        neighbours,
        "the best source validation score plus the mutual information, from 0 to 1, "
        "between the predictions for neighbouring target validation rows, as far as neighbours "
        "share a class in the source",
    ),
    "information": Scorer(
        information,
        "the highest mutual information between a target validation row and its predicted class",
    ),
    "entropy": Scorer(entropy, "the lowest entropy of the predictions for target validation rows"),
    "density": Scorer(
        density,
        "the highest soft neighbourhood density of the predictions for target validation rows",
    ),
    "source_accuracy": Scorer(source_accuracy, "the best source validation score"),
    "weighted_accuracy": Scorer(
        weighted_accuracy,
        "the highest source validation accuracy, with each row weighted by how typical its "
        "inputs are of the target",
    ),
    "dev": Scorer(
        dev,
        "the lowest source validation log loss, with each row weighted by how typical its latent "
        "is of the target (deep embedded validation)",
    ),
}
