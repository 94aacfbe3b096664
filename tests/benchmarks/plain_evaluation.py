"""How a competent user evaluates one of the baseline's models, with the usual libraries."""

import geomloss
import numpy as np
import torch
from fairlearn.metrics import MetricFrame, selection_rate
from sklearn import metrics
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_predict
from torchmetrics.functional.classification import multiclass_calibration_error

from dmharness.contracts.task import Predictions

POINTS_PER_GROUP = 500
BANDWIDTHS = (1.0, 5.0, 10.0, 15.0, 20.0, 25.0)
SINKHORN = geomloss.SamplesLoss("sinkhorn", backend="tensorized")
GAUSSIANS = [geomloss.SamplesLoss("gaussian", blur=b, backend="tensorized") for b in BANDWIDTHS]


@torch.no_grad()
def predictions_of(network, problem):
    """On validation and on test."""

    def on(split):
        logits, latent, _ = network(torch.from_numpy(split.inputs))
        outputs = logits.double().numpy(), latent.numpy()
        return Predictions(split.inputs, *outputs, split.labels, split.groups)

    return on(problem.validation), on(problem.test)


def fairness_columns(validation, test):
    probs, labels = test.probs, test.labels
    ece = multiclass_calibration_error(torch.tensor(probs), torch.tensor(labels), 2)
    return {
        "nll": metrics.log_loss(labels, probs),
        "brier": metrics.brier_score_loss(labels, probs[:, 1]),
        "ece": float(ece),
        **parity(test),
        **{f"validation_{name}": value for name, value in parity(validation).items()},
        **separation(test.latent, test.groups),
    }


def parity(predictions):
    labels, decisions = predictions.labels, predictions.logits.argmax(1)
    rates = MetricFrame(
        metrics=selection_rate,
        y_true=labels,
        y_pred=decisions,
        sensitive_features=predictions.groups,
    )
    return {
        "accuracy": metrics.accuracy_score(labels, decisions),
        "dp_ratio": rates.ratio(),
        "dp_gap": rates.difference(),
    }


def zca(points):
    centred = points - points.mean(0)
    variances, axes = np.linalg.eigh(np.cov(centred.T))
    return centred @ (axes / np.sqrt(variances.clip(min=1e-12))) @ axes.T


def separation(latent, groups):
    """How far apart two groups lie, and how far two random halves of the same points do."""
    points, random = zca(latent), np.random.default_rng(0)
    subsamples = [random.permutation(points[groups == g])[:POINTS_PER_GROUP] for g in (0, 1)]
    pooled = torch.from_numpy(np.vstack(subsamples)).float()
    columns = {}
    for suffix, ordered in {"": pooled, "_null": pooled[random.permutation(len(pooled))]}.items():
        x, y = ordered.chunk(2)
        columns[f"sinkhorn{suffix}"] = float(SINKHORN(x, y))
        columns[f"mmd{suffix}"] = max(2 * float(loss(x, y)) for loss in GAUSSIANS)
    probe = LogisticRegression(class_weight="balanced")
    scores = cross_val_predict(probe, points, groups, cv=3, method="decision_function")
    return columns | {"probe_auc": metrics.roc_auc_score(groups, scores)}
