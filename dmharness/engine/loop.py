"""The one training loop, for every method and task."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from dmharness.backbones.fine_tuning import FineTuned
from dmharness.contracts.method import Conditions, Method, Need, Setup, Step
from dmharness.contracts.model import ParameterGroup
from dmharness.contracts.task import Batch, Objective, Split
from dmharness.engine.batches import Batches, labelled_mass
from dmharness.engine.network import Network
from dmharness.engine.terms import Term
from dmharness.spec.cells import Cell, Hyperparameters
from dmharness.training.augmentation import DRAWS_PER_IMAGE, RandomAffine
from dmharness.training.layers import automatic_precision, evaluating
from dmharness.training.optimiser import StackedAdamW
from dmharness.training.randomness import Randomness
from dmharness.training.replay import Replayed
from dmharness.training.stopping import EarlyStopping

CHECKS = 15
VALIDATION_BATCHES = 12
STEPS_PER_DRAW = 256
LEARNING_RATE_WARMUP = 0.05
BACKBONE_RATE = 2e-5
# A critic that lags behind the model sends the two round in circles.
CRITIC_PACE = 3.0
CRITIC_MOMENTUM = 0.5


@dataclass(frozen=True)
class Replica:
    seed: int
    hyperparameters: Hyperparameters
    split: int | None = None
    """The seed of its split, if that is not its own. Trials share the final runs' folds."""


class _View:
    """The noise of one pass through the network.

    The second view has streams of its own, so that asking for it does not change the first.
    """

    def __init__(self, seeds: Sequence[int], name: str, device: torch.device) -> None:
        self.latent, self.dropout, self.maps = (
            Randomness(seeds, name + purpose, device)
            for purpose in ("latent noise", "dropout", "augmentation")
        )


class Trainer:
    """Trains the replicas of one cell as a stack. It never sees test rows or withheld labels."""

    def __init__(
        self,
        cell: Cell,
        replicas: Sequence[Replica],
        train: Mapping[int, Split],
        validation: Mapping[int, Split],
        classes: int,
        device: torch.device,
    ) -> None:
        """`train` and `validation` hold a split for each distinct seed."""
        table = cell.table.with_precision(automatic_precision(device))
        seeds, tuned = [r.seed for r in replicas], [r.hyperparameters for r in replicas]
        train_options = [table.train.with_tuned(each, "train") for each in tuned]
        model_options = [table.model.with_tuned(each, "model") for each in tuned]
        parts, first = cell.parts_of(Method), train[seeds[0]]
        self.options, self._train, self._seeds = train_options[0], train, seeds
        self.steps = self.options.steps_for(len(first.labels))
        self.task = table.task([table.options.with_tuned(each, "task") for each in tuned], device)
        self._needs = frozenset(need for part in parts for need in part.plugin.needs)
        self._has_penalty = cell.has_penalty

        self._first, self._second = (_View(seeds, name, device) for name in ("", "second "))
        self.noise = self._first.latent
        self._model_noise = Randomness(seeds, "model", device)
        dtype, shape = getattr(torch, self.options.precision), first.inputs.shape[1:]
        widths = model_options[0].latent, int(first.groups.max()) + 1, math.prod(shape)
        setup = Setup(*widths, self._model_noise, dtype, classes, shape)
        self.network = Network(table.family, model_options, setup, Need.POSTERIOR in self._needs)
        self.objective = self.task.objective(setup).to(device)
        has_pixels = self.options.augment and len(shape) == 3
        self._augment = RandomAffine(shape, device) if has_pixels else None
        self._backbone: FineTuned | None = None
        if table.backbone and (blocks := model_options[0].fine_tune):
            (seed,) = seeds
            modalities = [column.vectors.modality for column in first.media_columns]
            self._backbone = FineTuned(table.backbone, modalities, blocks, device)
            self.network.backbones[seed] = self._backbone
        self._unstacked = [*self._backbone.parameters.values()] if self._backbone else []

        # The baseline trains on the batches of the methods, so that the penalty is all that sets
        # them apart. It skips the unlabelled rows only where they cannot change its training.
        rowwise = table.family.rowwise and type(self.objective) is Objective
        skips = not parts and rowwise and not self.network.has_dropout
        # Folds of equal sizes differ in their weights. Those of all rows are the same for each
        # replica, whose result must not depend on the first of its stack.
        mass = None if first.weights is None else labelled_mass(first, validation[seeds[0]])
        size = self.options.batch_size
        self.batches, self.validation = (
            Batches(each, seeds, size, device, labelled_only=skips, dtype=dtype, mass=mass)
            for each in (train, validation)
        )
        # A slack's verdict needs a standard error, and so several batches even from few rows.
        has_slack = any(part.has_slack for part in parts)
        self.validation_rows = self.validation.draw(
            VALIDATION_BATCHES if has_slack else min(VALIDATION_BATCHES, self.validation.per_epoch)
        )

        conditions = []
        if self._has_penalty:
            with torch.no_grad(), evaluating(*self._modules()):
                conditions = self._clouds(self._forward(self.validation, self.validation_rows[0]))
        self.terms: list[Term] = []
        for number, part in enumerate(parts):
            noise = Randomness(seeds, f"method {number}" if number else "method", device)
            options = [part.with_tuned(each) for each in tuned]
            term = Term(part.plugin, options, replace(setup, randomness=noise), conditions)
            if part.has_slack:
                term.hold_within_slack(self.options.multiplier_cap, self.steps)
            self.terms.append(term)
        self._slack_term = next((term for term in self.terms if term.slack), None)

        rates = setup.per_replica([options.learning_rate for options in train_options])
        decays = setup.per_replica([options.weight_decay for options in train_options])
        groups = [
            (g.parameters, g.learning_rate * rates, g.weight_decay * decays) for g in self._groups()
        ]
        own_rates = setup.per_replica(
            [each.backbone_learning_rate or BACKBONE_RATE for each in train_options]
        )
        groups.append((self._unstacked, own_rates, 0 * decays))
        self.optimiser = StackedAdamW(groups, unstacked=self._unstacked)
        self._critics = {
            term: StackedAdamW([(own, CRITIC_PACE * rates, 0 * decays)], CRITIC_MOMENTUM)
            for term in self.terms
            if (own := term.critic_parameters)
        }

        plugins: tuple[Any, ...] = (self.task, table.family, *(part.plugin for part in parts))
        replay = device.type == "cuda" and self.options.cuda_graphs and not self._backbone
        self.replayed_step: Replayed[None] = Replayed(replay and all(p.replayable for p in plugins))
        self._replayed_measure: Replayed[Tensor] = Replayed(self.replayed_step.enabled)

    def fit(self) -> EarlyStopping:
        """Train, and leave each replica of `network` at its stopping point."""
        steps = self.steps
        kept = [*self.network.state_dict().values(), *(p.detach()[None] for p in self._unstacked)]
        if self._slack_term is not None:
            # A slack's report is measured afterwards, by the critic of the same moment.
            kept += self._slack_term.state_of_replicas()
        stopping = EarlyStopping(kept, len(self._seeds), self.options.patience)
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
        if not self.objective.trains_head:
            self.network.fit_linear_probe(self._train, self._seeds)
        return stopping

    def slack_columns(self) -> list[dict[str, float]]:
        """Return what became of the slack, if there is one, in each replica of a fitted stack."""
        slack = self._slack_term and self._slack_term.slack
        return slack.report(self._validate()[1]) if slack else [{} for _ in self._seeds]

    def advance(self, start: int, end: int) -> None:
        """Take the steps from `start` up to `end`."""
        for first in range(start, end, STEPS_PER_DRAW):
            count = min(STEPS_PER_DRAW, end - first)
            progress = (torch.arange(first, first + count) + 0.5) / self.steps
            warmup = (progress / LEARNING_RATE_WARMUP).clamp(max=1)
            schedule = warmup * torch.cos(progress * math.pi / 2) ** 2
            ramp = (progress / self.options.ramp).clamp(max=1)
            paces = torch.stack([schedule, ramp, progress], 1).to(self.noise.device)
            for rows, pace in zip(self.batches.draw(count), paces, strict=True):
                self.replayed_step(self.step, rows, pace)

    def step(self, rows: Tensor, pace: Tensor) -> None:
        """Update every replica once. Nothing in here waits for the device.

        `pace` holds the shares of the learning rate, of the weights and of the steps so far.
        """
        schedule, ramp, progress = pace
        batch = self._forward(self.batches, rows)
        losses, conditions = self.objective(batch), self._clouds(batch)
        for term in self.terms:
            if term.slack is not None:
                # This is a measurement, and its shuffled groups must not enter a method's state.
                with evaluating(term):
                    term.slack.step(self._excess(term, batch, conditions), schedule * ramp)
            if term in self._critics:
                for _ in range(term.copies[0].critic_steps):
                    self._critics[term].step(term.critic_loss(conditions), schedule)
        penalties = [(ramp * t.weights, partial(t.penalty, conditions)) for t in self.terms]
        loss = self._loss(self.batches, rows, batch, losses, progress, penalties)
        self.optimiser.step(loss, schedule)

    def validation_objective(self) -> Tensor:
        """Return the loss [batches, R] on validation, with divergences in place of penalties."""
        losses, excesses = self._validate()
        slack = self._slack_term and self._slack_term.slack
        return losses + slack.penalty(excesses) if slack else losses

    def _loss(
        self,
        batches: Batches,
        rows: Tensor,
        batch: Batch,
        losses: Tensor,
        progress: Tensor,
        penalties: Sequence[tuple[Tensor, Callable[[], Tensor]]],
    ) -> Tensor:
        """Return the task loss [R], plus the amount by which each method's loss departs from it."""
        total = task_loss = (losses * batches.row_weights).sum(1)
        for term, (weight, penalty) in zip(self.terms, penalties, strict=True):
            step = Step(
                logits=batch.logits,
                latent=batch.latent,
                labels=batch.labels,
                groups=batches.groups.take(rows),
                rows=rows % batches.split_size,
                labelled=batches.labelled,
                unlabelled=batches.unlabelled,
                losses=losses,
                row_weights=batches.row_weights,
                task_loss=task_loss,
                progress=progress,
                weight=weight,
                penalty=penalty,
                second_view=partial(self._second_view, batches, rows),
            )
            own = term.loss(step)
            if not isinstance(own, Tensor) or own.shape != task_loss.shape:
                name = term.copies[0].name
                raise TypeError(f"the loss of '{name}' must give one value for each replica")
            total = own if total is task_loss else total + (own - task_loss)
        return total

    @torch.no_grad()
    def _validate(self) -> tuple[Tensor, Tensor]:
        """Return losses and a slack's excesses [batches, R], always on the same rows and noise."""
        with evaluating(*self.terms, *self._modules()), ExitStack() as streams:
            own = self.noise, self._second.latent, self._second.maps, self._model_noise
            for noise in (*own, *(term.noise for term in self.terms)):
                streams.enter_context(noise.repeated())
            each = [self._replayed_measure(self._measure, rows) for rows in self.validation_rows]
        losses, excesses = torch.stack(each, 1)
        return losses, excesses

    def _measure(self, rows: Tensor) -> Tensor:
        batch = self._forward(self.validation, rows)
        losses, conditions = self.objective(batch), self._clouds(batch)
        zeros = losses.new_zeros(len(losses))
        # A slack's weight moves, so its divergence is charged apart, by `DualAscent.penalty`.
        penalties = [
            (zeros, zeros.clone)
            if term.slack
            else (term.weights, partial(term.divergence, conditions))
            for term in self.terms
        ]
        loss = self._loss(self.validation, rows, batch, losses, zeros.new_ones(()), penalties)
        term = self._slack_term
        return torch.stack([loss, self._excess(term, batch, conditions) if term else zeros])

    def _groups(self) -> list[ParameterGroup]:
        """Return the model's own parameter groups, after a group of all the other parameters."""
        own = [
            replace(g, parameters=[*g.parameters]) for g in self.network.model.parameter_groups()
        ]
        taken = [id(parameter) for group in own for parameter in group.parameters]
        if len(set(taken)) < len(taken):
            raise ValueError("a parameter is in two of the model's parameter groups")
        trained = [*self.network.parameters(), *self.objective.parameters()]
        trained += [parameter for term in self.terms for parameter in term.shared_parameters]
        return [ParameterGroup([each for each in trained if id(each) not in taken]), *own]

    def _modules(self) -> list[nn.Module]:
        """Return the network, the objective, and any module that the task holds."""
        held = (self.network, self.objective, self.task, *vars(self.task).values())
        return [each for each in held if isinstance(each, nn.Module)]

    def _clouds(self, batch: Batch) -> Conditions:
        return self.task.clouds(batch) if self._has_penalty else []

    def _excess(self, term: Term, batch: Batch, conditions: Conditions) -> Tensor:
        return term.excess(conditions, partial(self.task.null_clouds, batch, term.noise))

    def _second_view(self, batches: Batches, rows: Tensor) -> tuple[Tensor, Tensor]:
        again = self._forward(batches, rows, second=True)
        return again.latent, again.logits

    def _forward(self, batches: Batches, rows: Tensor, second: bool = False) -> Batch:
        inputs, labels = batches.gather(rows)
        view, training = self._second if second else self._first, batches is self.batches
        draws = None
        if self.options.augment and (training or second):
            # Skipped rows get their draws too, so that `erm` sees the images that a method sees.
            draws = view.maps.uniform(batches.whole_size, DRAWS_PER_IMAGE)
            draws = draws.index_select(1, batches.places)
            inputs = self._augment(inputs, draws) if self._augment else inputs
        seen = inputs
        if self._backbone:
            media = [column.where(rows[0].cpu().numpy()) for column in batches.media]
            seen = self._backbone.in_training(inputs[0], media, draws)[None]
        width = self.network.latent_width
        drawn = view.latent.normal(rows.shape[1], width) if self.network.sampled else None
        dropout = view.dropout if training else None
        latent, logits, log_density = self.network(seen, drawn, dropout)
        return Batch(inputs, labels, latent, logits, log_density, batches.sizes, self._needs)
