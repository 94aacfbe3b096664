"""The method contract: a penalty on point clouds, a loss of a training step, or both.

Shapes: R replicas, n points, d dimensions. Replicas are separate models that train side by side,
so no operation may mix values along the first axis.
"""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from enum import Enum
from typing import Annotated, Any, ClassVar, Self

import torch
from pydantic import Field, model_validator
from torch import Tensor, nn

from dmharness.contracts import options as base
from dmharness.divergences.clouds import may_hold_zeros, onto_support, support_first
from dmharness.metrics import compared_pairs
from dmharness.training.randomness import Randomness


class Need(Enum):
    """What a method may need beyond points. The value completes "needs ..." in a skip reason."""

    POSTERIOR = "a sampled latent and the inputs it encodes"
    CLASSES = "predicted class probabilities"


@dataclass(frozen=True)
class Posterior:
    """One draw of a Gaussian bottleneck, and what it was drawn from."""

    sample: Tensor  # [R, n, latent], not normalised
    log_density: Tensor  # [R, n], log q(sample | inputs)
    inputs: Tensor  # [R, n, features], in `Setup.dtype`


@dataclass(frozen=True)
class Cloud:
    """The weighted points of one group."""

    points: Tensor  # [R, n, d]
    weights: Tensor | None = None  # [R, n], summing to 1; None is uniform
    rows: Tensor | None = None  # [n]; points with one id, in any cloud, come from one data row
    posterior: Posterior | None = None
    probs: Tensor | None = None  # [R, n, classes], predicted for the row of each point
    beliefs: Tensor | None = None  # as `probs`, but one-hot where matching may use a true label

    def mean(self, values: Tensor) -> Tensor:
        """Return the weighted mean [R, ...] of values [R, n, ...] over the points, as float32."""
        if self.weights is None:
            return values.sum(1).float() / values.shape[1]
        return torch.einsum("rn...,rn->r...", values.float(), self.weights)

    def on_support(self) -> "Cloud":
        """Return the cloud with each point of weight 0 moved onto a point that has weight.

        Where it lay can then change no result. Neither it nor its weight gets a gradient.
        """
        weights = self.weights
        if weights is None or not may_hold_zeros(weights):
            return self
        points = onto_support(self.points, weights)
        return replace(self, points=points, weights=weights.masked_fill(weights == 0, 0))

    def sample(self, count: int) -> "Cloud":
        """Return the first `count` points that have weight, with their weights as they are.

        If there are too few, points of weight 0 fill the sample. Tasks put points in random order.
        """
        points, weights = self.points, self.weights
        if weights is None:
            return Cloud(points[:, :count])
        if not may_hold_zeros(weights):
            return Cloud(points[:, :count], weights[:, :count])
        chosen = support_first(weights)[:, :count]
        return Cloud(points.take_along_dim(chosen[:, :, None], 1), weights.gather(1, chosen))

    def has_weight(self) -> Tensor:
        """Return [R, n], which holds 1 for each point that has weight and 0 for the others."""
        if self.weights is None:
            return self.points.new_ones(self.points.shape[:2], dtype=torch.float32)
        return (self.weights != 0).float()

    def detach(self) -> "Cloud":
        """Return the cloud without gradients, and without its posterior."""
        held = {field.name: getattr(self, field.name) for field in fields(self)}
        return Cloud(**{k: v.detach() for k, v in held.items() if isinstance(v, Tensor)})  # type: ignore[arg-type]


Conditions = list[list[Cloud]]
"""For each condition, the clouds that should match."""


def shuffled(clouds: Sequence[Cloud], randomness: Randomness) -> list[Cloud]:
    """Permute the points among the clouds, so that the clouds differ by chance alone."""
    sizes = [cloud.points.shape[1] for cloud in clouds]
    order = randomness.uniform(sum(sizes), 1).argsort(1)

    def dealt(parts: Sequence[Tensor | None]) -> Sequence[Tensor | None]:
        given = [part for part in parts if part is not None]
        if len(given) < len(parts):
            return [None] * len(parts)
        return torch.split(torch.cat(given, 1).take_along_dim(order, 1), sizes, 1)

    if any(cloud.weights is not None or cloud.rows is not None for cloud in clouds):
        raise NotImplementedError("a task with weighted or paired clouds must define null_clouds")
    points, probs, beliefs = (
        dealt([getattr(cloud, name) for cloud in clouds]) for name in ("points", "probs", "beliefs")
    )
    return [
        Cloud(part, probs=probs[group], beliefs=beliefs[group])
        for group, part in enumerate(points)
        if part is not None
    ]


@dataclass(frozen=True)
class Setup:
    """What a method, a model or a task's objective is built from."""

    dimension: int
    """The width of the points for a method with a penalty, and otherwise that of the latent."""
    groups: int
    """The clouds of a condition for a method with a penalty, and otherwise the task's groups."""
    features: int
    """The number of values in one row of inputs."""
    randomness: Randomness
    """The source of initial weights and noise. The global generator would couple replicas."""
    dtype: torch.dtype = torch.float32
    """Clouds are float32. A method may cast to this on the way into its own layers."""
    classes: int = 0
    """The number of classes, or 0 for regression."""
    shape: tuple[int, ...] = ()
    """The shape of one row of inputs."""

    def per_replica(self, values: Sequence[float]) -> Tensor:
        """Return an option's values as a tensor [R] on the training device."""
        return torch.tensor(values, dtype=torch.float32, device=self.randomness.device)


@dataclass(frozen=True)
class Step:
    """What `Method.loss` sees of one batch of n rows."""

    logits: Tensor  # [R, n, classes]; for regression, a mean and a log deviation
    latent: Tensor  # [R, n, latent]
    labels: Tensor  # [R, n]; UNLABELLED, or NaN for regression, where a row has none
    groups: Tensor  # [R, n]
    rows: Tensor  # [R, n], each row's position in its split, for a memory bank
    labelled: Tensor  # [n], boolean
    unlabelled: Tensor  # [m], the positions of the other rows; unlike a mask, they can be replayed
    losses: Tensor  # [R, n], each row's task loss, which means nothing if it is unlabelled
    row_weights: Tensor  # [n]; they undo the balancing of batches, and are 0 if unlabelled
    task_loss: Tensor  # [R], the mean of `losses`
    progress: Tensor  # [], the share of the steps that is done
    weight: Tensor  # [R], the method's `weight` times the ramp; only the ramp if it has none
    penalty: Callable[[], Tensor]
    """Returns the method's own penalty [R] on the task's clouds."""
    second_view: Callable[[], tuple[Tensor, Tensor]]
    """Runs the model on the same rows with fresh noise and a fresh augmentation, and returns the
    latent and the logits. On validation rows, only this view is augmented."""

    def mean(self, values: Tensor) -> Tensor:
        """Return the mean [R] of values [R, n] over the labelled rows, as for `task_loss`."""
        return (values * self.row_weights).sum(1)


class Method(nn.Module, base.Candidate, ABC):
    """A way to train the shared network. It defines `penalty`, `loss`, or both.

    The engine owns the loop, the optimisers and the weight. Parameters carry the replica axis
    first. Those under `critic` are trained on `critic_loss`, all others together with the model.
    A method may change its state only while `self.training`, which is false on validation rows.
    """

    matches: ClassVar[bool] = True
    needs: ClassVar[frozenset[Need]] = frozenset()
    replaces_task_loss: ClassVar[bool] = False
    """Whether `loss` leaves `step.task_loss` out. A sum of methods can hold only one such."""
    replayable: ClassVar[bool] = False
    """Whether a step can be recorded once and replayed: it runs the same tensor operations every
    time, reads no value back to the host, and takes its noise from `Setup.randomness`."""
    compares_views: ClassVar[bool] = False
    """Whether it is of no use in a table where `Step.second_view` cannot differ from the first."""
    unknown_offset: ClassVar[bool] = False
    """Whether `divergence` holds a constant that nobody knows, so that no slack can bound it."""
    critic_steps: int = 1
    """The steps that `critic` takes on each batch before the model takes its one."""

    class Options(base.Options):
        weight: Annotated[float, Field(ge=0), base.Search(0.01, 100.0)] = 1.0
        delta: Annotated[float, Field(ge=0)] | None = None
        """A slack in place of the weight: the divergence that may remain, above chance."""

        @model_validator(mode="after")
        def _refuse_weight_beside_slack(self) -> Self:
            if self.delta is not None and "weight" in self.model_fields_set:
                raise ValueError("give `weight` or `delta`, not both: a slack finds its own weight")
            return self

    def __init__(self, options: Sequence[Any], setup: Setup) -> None:
        """`options` has an entry for each replica. They differ only in tuned floats."""
        super().__init__()
        self.critic: nn.Module | None = None

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        # torch keeps submodules where the method `loss` would hide `self.loss = SamplesLoss()`.
        if name == "loss":
            vars(self)[name] = value

    def loss(self, step: Step) -> Tensor:
        """Return the training loss [R]. Early stopping tracks its value on validation rows."""
        return step.task_loss + step.weight * step.penalty()

    def penalty(self, clouds: Sequence[Cloud]) -> Tensor:
        """Return the loss [R] that pulls the clouds of one condition together."""
        raise NotImplementedError(f"method '{self.name}' has no penalty")

    def divergence(self, clouds: Sequence[Cloud]) -> Tensor:
        """Return the estimate [R] that early stopping tracks, if the penalty is a surrogate."""
        return self.penalty(clouds)

    def critic_loss(self, clouds: Sequence[Cloud]) -> Tensor:
        """Return the loss [R] of `critic`, on detached clouds."""
        raise NotImplementedError(f"method '{self.name}' has a critic but no critic_loss")


def has_penalty(method: type[Method]) -> bool:
    return method.penalty is not Method.penalty


def loss_of(method: type[Method]) -> Callable[[Method, Step], Tensor]:
    """Return the class's `loss(step)`. A helper of that name with other arguments is not one."""
    own = inspect.getattr_static(method, "loss")
    takes_a_step = inspect.isfunction(own) and len(inspect.signature(own).parameters) == 2
    return own if takes_a_step else Method.loss


class PairwiseMethod(Method):
    """A method defined on two clouds, and averaged over the pairs of groups in `compared_pairs`."""

    @abstractmethod
    def between(self, first: Cloud, second: Cloud) -> Tensor:
        """Return the divergence [R] of two clouds."""

    def penalty(self, clouds: Sequence[Cloud]) -> Tensor:
        pairs = compared_pairs(len(clouds))
        return torch.stack([self.between(clouds[i], clouds[j]) for i, j in pairs]).mean(0)


class NoMatching(Method):
    """Empirical risk minimisation: the same model, trained on the task loss alone."""

    name = "erm"
    matches = False

    class Options(Method.Options):
        weight: float = 0.0

    def loss(self, step: Step) -> Tensor:
        return step.task_loss
