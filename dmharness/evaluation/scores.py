"""Metrics that every task reports."""

import numpy as np

from dmharness import metrics
from dmharness.contracts.task import Metrics, Predictions


def classification_metrics(predictions: Predictions) -> Metrics:
    probs, labels = predictions.probs, predictions.labels
    return {
        "accuracy": metrics.accuracy(probs, labels),
        "nll": metrics.nll(probs, labels),
        "brier": metrics.brier(probs, labels),
        "ece": metrics.ece(probs, labels),
    }


def constant_predictor(labelled: Predictions, like: Predictions) -> Predictions:
    """Predicts the class frequencies of `labelled` for each row of `like`."""
    counts = np.bincount(labelled.labels, minlength=like.logits.shape[1]) + 0.5
    return like.with_logits(np.broadcast_to(np.log(counts), like.logits.shape))
