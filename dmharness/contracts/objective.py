"""What a model learns apart from the matching: the L of the paper's Definition 1."""

from typing import TYPE_CHECKING, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from dmharness.training.layers import gaussian_log_density

if TYPE_CHECKING:
    from dmharness.contracts.task import Batch


class Objective(nn.Module):
    """The negative log-likelihood of the labels. A task may give a subclass in its place.

    Parameters of a subclass carry the replica axis first, and are trained with the model.
    It may change its state only while `self.training`, which is false on validation rows.
    """

    trains_head: ClassVar[bool] = True
    """If not, the head is fitted after training, by logistic regression on the frozen latent."""

    def forward(self, batch: "Batch") -> Tensor:
        """The loss [R, n] of each row. Unlabelled rows count for nothing, but must be finite."""
        if not batch.labels.is_floating_point():
            labels = batch.labels.clamp(min=0)
            return functional.cross_entropy(batch.logits.mT, labels, reduction="none")
        mean, log_deviation = batch.logits.split(1, dim=2)
        errors = (batch.labels.nan_to_num()[:, :, None] - mean) * torch.exp(-log_deviation)
        return -gaussian_log_density(errors.square(), log_deviation)
