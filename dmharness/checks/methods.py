"""The checks of a method, whether it has a penalty on clouds, a `loss(step)`, or both."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from dmharness.checks import suite
from dmharness.checks.rehearsal import (
    CPU,
    GUARD,
    Breach,
    NotApplicable,
    Rehearsal,
    Subject,
    has_own_loss,
    on_clouds,
)
from dmharness.checks.suite import check, gradients
from dmharness.contracts.data import UNLABELLED
from dmharness.contracts.method import Conditions, Method, Need, Step, has_penalty
from dmharness.contracts.task import Batch
from dmharness.engine.loop import Replica
from dmharness.training.layers import evaluating
from dmharness.training.randomness import Randomness


class Probe:
    """One step on random latents and logits, which shows faults more sharply than training does.

    A replica's values depend on its seed alone, and so are the same in any stack.
    """

    def __init__(self, rehearsal: Rehearsal, replicas: Sequence[Replica] = ()) -> None:
        replicas = replicas or rehearsal.unlike_replicas
        self.rehearsal, self.trainer = rehearsal, rehearsal.trainer(replicas)
        (self.term,), (self._rows,) = self.trainer.terms, self.trainer.batches.draw(1)
        self._noise = Randomness([replica.seed for replica in replicas], "probe", CPU)
        self.batch = self.draw()

    def draw(self, apart: float = 1.0) -> Batch:
        """Return a batch in which the first group's latents differ in mean, spread and shape."""
        batches, needs = self.trainer.batches, self.term.copies[0].needs
        widths, first = self.trainer.network.head.weight.shape[1:], batches.sizes[0]
        latent, logits, density = (self._noise.normal(sum(batches.sizes), n) for n in (*widths, 1))
        latent[:, :first] += apart * (1 + latent[:, :first, :1].abs())
        latent[:, :first] *= 1 + apart
        # Real tables repeat rows, within a group and across groups.
        for values in (latent, logits):
            values[:, 1], values[:, -1] = values[:, 0], values[:, 0]
        outputs = latent.requires_grad_(), (2 * logits).requires_grad_()
        log_density = density[:, :, 0] if Need.POSTERIOR in needs else None
        return Batch(*batches.gather(self._rows), *outputs, log_density, batches.sizes, needs)

    def clouds(self, batch: Batch | None = None) -> Conditions:
        return self.trainer.task.clouds(batch or self.batch) if self.term.has_penalty else []

    def step(self) -> Step:
        batch, batches = self.batch, self.trainer.batches
        losses, outputs = self.trainer.objective(batch), (batch.latent, batch.logits)
        latent, logits = (each + self._noise.normal(*each.shape[1:]) / 2 for each in outputs)
        return Step(
            logits=batch.logits,
            latent=batch.latent,
            labels=batch.labels,
            groups=batches.groups.take(self._rows),
            rows=self._rows % batches.split_size,
            labelled=batches.labelled,
            unlabelled=batches.unlabelled,
            losses=losses,
            row_weights=batches.row_weights,
            task_loss=(losses * batches.row_weights).sum(1),
            progress=torch.tensor(0.9),
            weight=self.term.weights,
            penalty=partial(self.term.penalty, self.clouds()),
            second_view=lambda: (latent, logits),
        )

    def gradient(self, loss: Tensor) -> Tensor:
        """Return the gradient [R, n, latent + classes] in the model's outputs."""
        return torch.cat(gradients(loss, [self.batch.latent, self.batch.logits]), 2)

    def observe(self) -> dict[str, Tensor]:
        """Return each value that the engine would ask for, and the gradient that trains."""
        term, own = self.term, has_own_loss(type(self.term.copies[0]))
        name, clouds = "loss" if own else "penalty", self.clouds()
        found = {name: term.loss(self.step()) if own else term.penalty(clouds)}
        self._verify_shapes(found)
        gradient = self.gradient(found[name])
        with torch.no_grad(), evaluating(term):
            found["divergence"] = term.divergence(clouds)
            found |= {"loss on validation": term.loss(self.step())} if own else {}
        if term.copies[0].critic is not None:
            found["critic_loss"] = term.critic_loss(clouds)
        self._verify_shapes(found)
        return found | {"gradient": gradient}

    def _verify_shapes(self, losses: dict[str, Tensor]) -> None:
        replicas = self._noise.replicas
        for name, loss in losses.items():
            if not isinstance(loss, Tensor) or loss.shape != (replicas,):
                found = f"shape {list(loss.shape)}" if isinstance(loss, Tensor) else repr(loss)
                raise Breach(
                    f"for {replicas} replicas, {name} gave {found} and not a tensor [{replicas}]",
                    "Reduce over every axis but the first, which runs over replicas.",
                )


def _penalty_probes(subject: Subject, *, weighted: bool) -> Iterator[Probe]:
    if not has_penalty(subject.plugin):
        raise NotApplicable("it has no penalty")
    probes = map(Probe, subject.rehearsals)
    return (each for each in probes if weighted == (each.clouds()[0][0].weights is not None))


def _penalty_trains(probe: Probe) -> bool:
    gradient = probe.gradient(probe.term.penalty(probe.clouds()))
    if not gradient.isfinite().all():
        raise Breach(f"the gradient is not finite on {probe.rehearsal.description}", GUARD)
    return bool(gradient.flatten(1).any(1).all())


def _acts_on_predictions(subject: Subject) -> bool:
    """Whether the penalty trains through `cloud.probs` alone, and not through the points."""
    probe = next(_penalty_probes(subject, weighted=False), None)
    if probe is None or Need.CLASSES not in subject.plugin.needs:
        return False
    return not gradients(probe.term.penalty(probe.clouds()), [probe.batch.latent])[0].any()


def _require_matching(subject: Subject) -> None:
    if _acts_on_predictions(subject) or not subject.plugin.matches:
        raise NotApplicable("it acts on predictions or is a rival, so it need not compare groups")


@check(
    "method",
    "Return one finite number for each replica, for groups of any sizes and any dimension. Give "
    "every option a default, and list in `needs` whatever a penalty reads beyond points and "
    "weights. A label may be UNLABELLED or a quantity, unless `suits` or `unsuited` bars it.",
)
def finite_scalar(subject: Subject) -> None:
    for rehearsal in (*subject.rehearsals, subject.rehearsals[0].in_bfloat16()):
        for name, loss in Probe(rehearsal).observe().items():
            if name != "gradient" and not loss.isfinite().all():
                raise Breach(f"{name} gave {loss.tolist()} on {rehearsal.description}", GUARD)


@check(
    "method",
    "Compute the value from the points, or from cloud.probs, with torch operations: detach, item, "
    "numpy, round, argmax and comparisons all stop the gradient.",
)
def gradient_through_points(subject: Subject) -> None:
    for probe in _penalty_probes(subject, weighted=False):
        if not _penalty_trains(probe):
            raise Breach(f"the gradient is zero on {probe.rehearsal.description}")


@check(
    "method",
    "Average with cloud.mean(values), or use cloud.weights where it is not None. On calibration "
    "only the weights depend on the model, so a method that ignores them trains as erm.",
)
def gradient_through_weights(subject: Subject) -> None:
    probe = next(_penalty_probes(subject, weighted=True), None)
    if probe is None:
        raise NotApplicable("no task that it suits has weighted clouds")
    if _penalty_trains(probe):
        return
    if _acts_on_predictions(subject):
        raise NotApplicable(
            "it acts on cloud.probs alone, which calibration holds constant. There it trains as "
            "erm, unless `suits` leaves that task out"
        )
    raise Breach(f"the gradient is zero on {probe.rehearsal.description}")


@check(
    "method", "Keep the critic's layers in self.critic, and compute critic_loss from its outputs."
)
def critic_learns(subject: Subject) -> None:
    probe = Probe(subject.rehearsals[0])
    if probe.term.copies[0].critic is None:
        if subject.plugin.critic_loss is Method.critic_loss:
            raise NotApplicable("it has no critic")
        raise Breach("it defines critic_loss but self.critic is None, so that is never called")
    slopes = gradients(probe.observe()["critic_loss"], probe.term.critic_parameters)
    if not all(slope.isfinite().all() for slope in slopes):
        raise Breach("the gradient of critic_loss is not finite", GUARD)
    if not any(slope.any() for slope in slopes):
        raise Breach("critic_loss has no gradient in the critic's parameters")


@check(
    "method", "Training minimises the value, so it must fall as the groups meet. Check its sign."
)
def larger_when_apart(subject: Subject) -> None:
    _require_matching(subject)
    probe = next(_penalty_probes(subject, weighted=False), None)
    if probe is None or subject.plugin.unknown_offset or list(probe.term.parameters()):
        raise NotApplicable("its value means something only after training")
    alike, apart = (probe.term.penalty(probe.clouds(probe.draw(gap))).mean() for gap in (0, 2))
    if not apart > alike:
        raise Breach(f"it gave {alike:.3g} for like groups, and {apart:.3g} for distant ones")


@check(
    "method",
    "The penalty is too faint beside a task loss of about 1. Scale it up, or declare a higher "
    "range, as in `weight: Annotated[float, Search(1, 1e4)] = 100` in Options.",
)
def differs_from_weight_0(subject: Subject) -> None:
    if has_own_loss(subject.plugin):
        raise NotApplicable("its own `loss` applies the weight")
    # Where no gradient reaches the model, the cause is not faintness, and other checks name it.
    trained = [each for each in subject.rehearsals if _penalty_trains(Probe(each))]
    if not trained:
        raise Breach("the penalty has no gradient on any task", gradient_through_points.mend)
    for rehearsal in trained:
        suite.verify_weight_has_effect(rehearsal)


def _loss_rehearsals(subject: Subject) -> list[Rehearsal]:
    if not has_own_loss(subject.plugin):
        raise NotApplicable("it has no `loss` of its own")
    return subject.rehearsals


@check(
    "method",
    "Return step.task_loss plus a term of your own, or another loss with `replaces_task_loss = "
    "True`. Compute it from step.logits, step.latent or step.losses, without detaching them.",
)
def loss_changes_training(subject: Subject) -> None:
    changes = False
    for probe in map(Probe, _loss_rehearsals(subject)):
        probe.observe()  # A memory bank may be empty at the first call.
        step = probe.step()
        loss = probe.term.loss(step)
        own, usual = probe.gradient(loss), probe.gradient(step.task_loss)
        if not own.isfinite().all():
            raise Breach(f"the gradient is not finite on {probe.rehearsal.description}", GUARD)
        if not (subject.plugin.replaces_task_loss or gradients(loss, [step.task_loss])[0].any()):
            raise Breach("the loss leaves step.task_loss out, but `replaces_task_loss` is false")
        changes |= bool(own.any() and (own - usual).norm() > 1e-6 * usual.norm())
    if not changes:
        raise Breach("the loss has no gradient, or that of the task loss, so it adds nothing")


@check(
    "method",
    "Average whatever uses labels or step.losses with step.mean(values), or mask it with "
    "step.labelled. The target's rows of an adaptation have the label UNLABELLED, which is -1.",
)
def unlabelled_rows_are_no_class(subject: Subject) -> None:
    def loss(label: int, added: float = 0.0) -> Tensor:
        probe = Probe(partly[0])
        step = probe.step()
        labels = step.labels.where(step.labelled, label)
        step = replace(step, labels=labels, losses=step.losses + added * ~step.labelled)
        return probe.term.loss(step).detach()

    partly = [each for each in _loss_rehearsals(subject) if not each.problem.train.labelled.all()]
    if not partly:
        raise NotApplicable("no task that it suits has unlabelled rows")
    if not torch.allclose(loss(UNLABELLED), loss(UNLABELLED, added=1.0)):
        raise Breach("the loss counts the task loss of rows that have no label")
    suite.verify_unlabelled_is_no_class(loss, partly[0].problem.classes)


@check(
    "method",
    "Never reduce over the first axis. Read a tuned option with setup.per_replica and not from "
    "options[0], take layers from dmharness.training.layers and noise from setup.randomness, and "
    "keep nothing between calls of a plain function.",
)
def stacked_equals_looped(subject: Subject) -> None:
    def observed(probe: Probe) -> dict[str, Tensor]:
        probe.observe()  # The second call shows what the method has carried over from the first.
        return probe.observe()

    for rehearsal in subject.rehearsals:
        stacked = observed(Probe(rehearsal))
        for index, replica in list(enumerate(rehearsal.unlike_replicas))[1:]:
            for name, alone in observed(Probe(rehearsal, [replica])).items():
                gap = (stacked[name][index] - alone[0]).norm().item()
                if gap > 1e-3 * alone.norm().item() + 1e-5:
                    where = f"differ by {gap:.2g}, on {rehearsal.description}"
                    raise Breach(f"a replica's {name} in a stack and alone {where}")


@check(
    "method",
    "Let NaN pass through to that replica's value alone: do not raise on it, and take no maximum, "
    "mean or stopping rule over the whole stack.",
)
def nan_stays_in_its_replica(subject: Subject) -> None:
    probe = Probe(subject.rehearsals[0])
    probe.batch.latent.detach()[0] = probe.batch.logits.detach()[0] = torch.nan
    for name, values in probe.observe().items():
        if not values[1:].isfinite().all():
            raise Breach(f"NaN in one replica's outputs spoiled the {name} of the others")


@check(
    "method",
    "Use every cloud in the list, and size layers by setup.groups. A PairwiseMethod needs only "
    "`between`, and is averaged over pairs of groups.",
)
def three_groups(subject: Subject) -> None:
    _require_matching(subject)
    rehearsal = subject.rehearse(on_clouds("three groups", groups=3))
    if not isinstance(rehearsal, Rehearsal):
        raise NotApplicable("it is made for certain tasks, and is tried on their groups")
    if not _penalty_trains(Probe(rehearsal)):
        raise Breach("the gradient is zero on three groups")
    for group in range(3):
        probe, twin = Probe(rehearsal), Probe(rehearsal)
        (clouds,), (others,) = twin.clouds(), twin.clouds(twin.draw())
        clouds[group] = others[group]
        if torch.equal(probe.term.penalty(probe.clouds()), twin.term.penalty([clouds])):
            raise Breach(f"with three groups, the penalty does not depend on clouds[{group}]")
