"""The contracts of what is fitted outside the training loop: estimators and post-processors.

Both return what they have learnt from `fit`, and get it back to predict. If that is a dict of
numeric arrays and numbers, their row can be saved as a model, without pickle.
"""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dmharness.contracts.options import Candidate, Circumstances
from dmharness.contracts.task import Predictions, Split, Task


class Estimator(Candidate, ABC):
    """A classifier that trains itself, on the same splits as every other row of its table."""

    reads_columns: ClassVar[bool] = False
    """Whether its inputs are a table's `Columns.values`, in place of their encoding. Where that is
    so, the splits that `fit` gets have `columns`. Arrays and images have none."""
    instant: ClassVar[bool] = False
    """Whether it takes no time to fit, so that as a task's rival it runs on data of any size."""

    def __init__(self, options: Any) -> None:
        self.options = options

    @abstractmethod
    def fit(self, train: Split, validation: Split, classes: int) -> Any:
        """Return the fitted classifier. The global random generators are seeded.

        Each split's inputs are an array [n, features]. On adaptation the splits include the
        target's rows, which `Split.labelled` leaves out. `Split.weights` may weight the rows.
        """

    @abstractmethod
    def predict_proba(self, fitted: Any, inputs: NDArray[np.float32]) -> ArrayLike:
        """Return the probabilities [n, classes] of inputs [n, features]."""

    @classmethod
    def unsuited(cls, table: Circumstances) -> str:
        return "needs classes, and this label is a quantity" if table.classes == 0 else ""


class PostProcessor(Candidate, ABC):
    """A change to the predictions of any row, which a spec writes as `mmd+NAME`."""

    reads_groups: ClassVar[bool] = False
    """Whether `apply` sees each row's group. A saved model then needs the group's columns."""
    stratum_estimator: ClassVar[str | None] = None
    """The estimator that predicts each row's stratum from its inputs, for `stratum_probs`."""
    decides: ClassVar[bool] = False
    """Whether it only moves the decision threshold, so as to meet the task's requirement.

    No threshold is fitted after it, and it is judged on the rows that it was fitted to. So it must
    have few parameters, and leave the room that `Task.room` asks for.
    """

    def __init__(self, options: Any) -> None:
        self.options = options

    @abstractmethod
    def fit(self, held_out: Predictions, task: Task) -> Any:
        """Return what is learnt from predictions for rows that the model was not trained on.

        On adaptation they include the target's rows, which `Predictions.labelled` leaves out.
        """

    @abstractmethod
    def apply(self, fitted: Any, rows: Predictions) -> ArrayLike:
        """Return new logits, of the same shape. The labels of `rows` are hidden."""
