"""Logistic regression on the same encoded inputs as the network's."""

from typing import Annotated

import numpy as np
from numpy.typing import ArrayLike, NDArray
from pydantic import Field

import dmharness
from dmharness import Estimator, Search, Split

from .link import Arrays, labelled, probabilities


class LogisticRegression(Estimator):
    """Logistic regression with an L2 penalty."""

    name = "logistic-regression"

    class Options(dmharness.Options):
        C: Annotated[float, Field(gt=0), Search(0.01, 100.0)] = 1.0
        """The inverse of the penalty's strength, as in scikit-learn."""

    def fit(self, train: Split, validation: Split, classes: int) -> Arrays:
        from sklearn import linear_model

        model, inverse = linear_model.LogisticRegression(max_iter=1000), self.options.C
        # scikit-learn 1.10 deprecates C in favour of alpha.
        has_alpha = "alpha" in model.get_params()
        model.set_params(**({"alpha": 1 / inverse} if has_alpha else {"C": inverse}))
        model.fit(*labelled(train))
        seen = np.isin(range(classes), model.classes_)
        return {"weight": model.coef_.T.astype(np.float64), "bias": model.intercept_, "seen": seen}

    def predict_proba(self, fitted: Arrays, inputs: NDArray[np.float32]) -> ArrayLike:
        return probabilities(inputs @ fitted["weight"] + fitted["bias"], fitted["seen"])
