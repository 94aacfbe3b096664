"""The one training loop, for every method and task."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from dmharness.contracts.method import Cloud, Need, NoMatching, Setup
from dmharness.contracts.task import Batch, Split
from dmharness.spec.cells import Cell, Hyperparameters
from dmharness.training import precision
from dmharness.training.batches import Batches
from dmharness.training.model import Model
from dmharness.training.optimiser import StackedAdamW
from dmharness.training.randomness import Randomness
from dmharness.training.replay import ReplayedStep
from dmharness.training.stopping import EarlyStopping

CHECKS = 15
VALIDATION_BATCHES = 12
STEPS_PER_DRAW = 256
LEARNING_RATE_WARMUP = 0.05
# A critic that lags behind the model sends the two round in circles.
CRITIC_PACE = 3.0
CRITIC_MOMENTUM = 0.5

Conditions = list[list[Cloud]]


@dataclass(frozen=True)
class Replica:
    seed: int
    hyperparameters: Hyperparameters


def _mean_over(conditions: Conditions, loss: Callable[[Sequence[Cloud]], Tensor]) -> Tensor:
    return torch.stack([loss(clouds) for clouds in conditions]).mean(0)


class Trainer:
    """Trains the replicas of one cell as a stack. It never sees test rows or withheld labels."""

    def __init__(
        self,
        cell: Cell,
        replicas: Sequence[Replica],
        train: dict[int, Split],
        validation: dict[int, Split],
        classes: int,
        device: torch.device,
    ) -> None:
        """`train` and `validation` hold a split for each distinct seed."""
        seeds = [replica.seed for replica in replicas]
        method_options, task_options, train_options = zip(
            *(cell.settings(replica.hyperparameters) for replica in replicas), strict=True
        )
        self.options = cell.table.train.values
        self.task = cell.table.task(task_options, device)
        self.matches = cell.method is not NoMatching
        dtype = getattr(torch, precision.resolve(self.options.precision, device))
        self.batches, self.validation = (
            Batches(
                splits,
                seeds,
                self.options.batch_size,
                device,
                labelled_only=not self.matches,
                dtype=dtype,
            )
            for splits in (train, validation)
        )
        self.validation_rows = self.validation.draw(
            min(VALIDATION_BATCHES, self.validation.per_epoch)
        )
        self.noise = Randomness(seeds, "latent noise", device)
        self.dropout = Randomness(seeds, "dropout", device)
        self.method_noise = Randomness(seeds, "method", device)

        input_shape = train[seeds[0]].inputs.shape[1:]
        sampled = Need.POSTERIOR in cell.method.needs
        self.model = Model(
            cell.table.model, input_shape, classes, sampled, Randomness(seeds, "model", device)
        )
        _, batch = self._forward(self.validation, self.validation_rows[0])
        clouds = self.task.clouds(batch)[0]
        setup = Setup(
            dimension=clouds[0].points.shape[2],
            groups=len(clouds),
            features=math.prod(input_shape),
            randomness=self.method_noise,
            dtype=dtype,
        )
        self.method = cell.method(method_options, setup).to(device)

        self.weights = setup.per_replica([options.weight for options in method_options])
        rates = setup.per_replica([options.learning_rate for options in train_options])
        decays = setup.per_replica([options.weight_decay for options in train_options])
        critic = list(self.method.critic.parameters()) if self.method.critic is not None else []
        shared = [p for p in self.method.parameters() if all(p is not other for other in critic)]
        self.optimiser = StackedAdamW([*self.model.parameters(), *shared], rates, decays)
        self.critic_optimiser = None
        if critic:
            self.critic_optimiser = StackedAdamW(
                critic, CRITIC_PACE * rates, 0 * decays, momentum=CRITIC_MOMENTUM
            )

        self.replayed_step = None
        replayable = self.task.replayable and self.method.replayable
        if device.type == "cuda" and self.options.cuda_graphs and replayable:
            sources = (self.noise, self.dropout, self.method_noise)
            generators = [generator for source in sources for generator in source.generators]
            self.replayed_step = ReplayedStep(generators)

    def fit(self) -> EarlyStopping:
        """Train, and leave each replica of `model` at its stopping point."""
        steps = self.options.steps
        stopping = EarlyStopping(self.model.parameters(), len(self.weights), self.options.patience)
        interval = math.ceil(steps / CHECKS)
        for start in range(0, steps, interval):
            end = min(start + interval, steps)
            self.advance(start, end)
            # While the weight still rises, the model is not yet solving the objective that is
            # tracked, and a critic is too weak for its estimate to mean anything.
            tracking = self.options.early_stopping and end >= self.options.ramp * steps
            if (tracking or end == steps) and stopping.observe(self.validation_objective(), end):
                break
        stopping.restore()
        return stopping

    def advance(self, start: int, end: int) -> None:
        """Take the steps from `start` up to `end`."""
        for first in range(start, end, STEPS_PER_DRAW):
            count = min(STEPS_PER_DRAW, end - first)
            progress = (torch.arange(first, first + count) + 0.5) / self.options.steps
            warmup = (progress / LEARNING_RATE_WARMUP).clamp(max=1)
            schedule = warmup * torch.cos(progress * math.pi / 2) ** 2
            ramp = (progress / self.options.ramp).clamp(max=1)
            paces = torch.stack([schedule, ramp], 1).to(self.weights.device)
            for rows, pace in zip(self.batches.draw(count), paces, strict=True):
                if self.replayed_step is None:
                    self.step(rows, pace)
                else:
                    self.replayed_step(self.step, rows, pace)

    def step(self, rows: Tensor, pace: Tensor) -> None:
        """One update of every replica. Nothing in it waits for the device.

        `pace` holds the shares of the learning rate and of the matching weight that apply.
        """
        schedule, ramp = pace
        losses, batch = self._forward(self.batches, rows)
        if self.matches:
            conditions = self.task.clouds(batch)
            if self.critic_optimiser is not None:
                detached = [[cloud.detach() for cloud in clouds] for clouds in conditions]
                self.critic_optimiser.step(_mean_over(detached, self.method.critic_loss), schedule)
            losses = losses + ramp * self.weights * _mean_over(conditions, self.method.penalty)
        self.optimiser.step(losses, schedule)

    @torch.no_grad()
    def validation_objective(self) -> Tensor:
        """Task loss plus weighted divergence [batches, R], on the same rows and noise each time."""
        with self.noise.repeated(), self.method_noise.repeated():
            return torch.stack([self._objective(rows) for rows in self.validation_rows])

    def _objective(self, rows: Tensor) -> Tensor:
        losses, batch = self._forward(self.validation, rows)
        if not self.matches:
            return losses
        return losses + self.weights * _mean_over(self.task.clouds(batch), self.method.divergence)

    def _forward(self, batches: Batches, rows: Tensor) -> tuple[Tensor, Batch]:
        """The task loss [R], and what the task needs to form clouds."""
        inputs, labels = batches.gather(rows)
        width = self.model.latent_width
        drawn = self.noise.normal(rows.shape[1], width) if self.model.sampled else None
        dropout = self.dropout if batches is self.batches else None
        latent, logits, log_density = self.model(inputs, drawn, dropout)
        # Unlabelled rows have weight 0, so any class will do for them.
        errors = functional.cross_entropy(logits.mT, labels.clamp(min=0), reduction="none")
        batch = Batch(inputs, labels, latent, logits, log_density, batches.sizes)
        return (errors * batches.row_weights).sum(1), batch
