"""The checks of a method."""

from collections.abc import Callable
from dataclasses import replace

import torch

from dmharness.checks import probe, replaying
from dmharness.checks.probe import Case, Probe, gradients
from dmharness.checks.suite import CPU, Breach, NotApplicable, Subject, Suite
from dmharness.checks.synthetic import EveryCloud, Site, TwoClasses
from dmharness.checks.training import Rehearsal, short_cell, unlike_replicas
from dmharness.contracts.method import Method, Need
from dmharness.spec.cells import Cell

SUITE = Suite()
GUARD = "Clamp the argument of each sqrt, log and division away from 0, and regularise inverses."


def _cell(subject: Subject, site: Site = "latent") -> Cell:
    options = {"site": site}
    return short_cell(
        subject.plugin, EveryCloud, method_options=subject.options, task_options=options
    )


def _probe(subject: Subject, case: Case, device: torch.device = CPU) -> Probe:
    cell = _cell(subject)
    return Probe(cell, unlike_replicas(cell), case, device)


def _cases(subject: Subject) -> list[Case]:
    if Need.POSTERIOR in subject.plugin.needs:
        return [probe.LATENTS]
    return [probe.LATENTS, probe.PROBABILITIES, probe.FORECASTS]


@SUITE.check(
    "Return one finite number for each replica, for clouds of any two sizes and any dimension. "
    "Give every option a default, and list in `needs` whatever you read beyond points and weights."
)
def finite_scalar(subject: Subject) -> None:
    for case in (*_cases(subject), probe.BFLOAT16):
        for name, loss in _probe(subject, case).losses().items():
            if not loss.isfinite().all():
                raise Breach(f"{name} gave {loss.tolist()} on {case.description}", GUARD)


def _verify_gradient(subject: Subject, case: Case) -> None:
    tried = _probe(subject, case)
    gradient = tried.gradient(tried.losses()["penalty"])
    if not gradient.isfinite().all():
        raise Breach(f"the gradient is not finite on {case.description}", GUARD)
    if not gradient.flatten(1).any(1).all():
        raise Breach(f"the gradient is zero on {case.description}")


@SUITE.check(
    "Compute the value from the points with torch operations: detach, item, numpy, round, argmax "
    "and comparisons all stop the gradient."
)
def gradient_through_points(subject: Subject) -> None:
    for case in _cases(subject):
        if case is not probe.FORECASTS:
            _verify_gradient(subject, case)


@SUITE.check(
    "Average with cloud.mean(values), or use cloud.weights where it is not None. On calibration "
    "only the weights depend on the model, so a method that ignores them trains as erm."
)
def gradient_through_weights(subject: Subject) -> None:
    if probe.FORECASTS not in _cases(subject):
        raise NotApplicable("it needs a sampled latent, whose clouds have no weights")
    _verify_gradient(subject, probe.FORECASTS)


@SUITE.check("Keep the critic's layers in self.critic, and compute critic_loss from its outputs.")
def critic_learns(subject: Subject) -> None:
    tried = _probe(subject, probe.LATENTS)
    if tried.method.critic is None:
        if subject.plugin.critic_loss is Method.critic_loss:
            raise NotApplicable("it has no critic")
        raise Breach("it defines critic_loss but self.critic is None, so that is never called")
    slopes = gradients(tried.losses()["critic_loss"], list(tried.method.critic.parameters()))
    if not all(slope.isfinite().all() for slope in slopes):
        raise Breach("the gradient of critic_loss is not finite", GUARD)
    if not any(slope.any() for slope in slopes):
        raise Breach("critic_loss has no gradient in the critic's parameters")


@SUITE.check("Training minimises the value, so it must fall as the groups meet. Check its sign.")
def larger_when_apart(subject: Subject) -> None:
    tried = _probe(subject, replace(probe.LATENTS, sizes=(64, 64)))
    if subject.plugin.unknown_offset or list(tried.method.parameters()):
        raise NotApplicable("its value means something only after training")
    alike, apart = (
        tried.losses(tried.clouds(tried.draw(gap)))["penalty"].mean().item() for gap in (0.0, 2.0)
    )
    if not apart > alike:
        raise Breach(f"it gave {alike:.3g} for like groups, and {apart:.3g} for distant ones")


@SUITE.check(
    "The penalty is too faint beside a task loss of about 1. Scale it up, or declare a higher "
    "range, as in `weight: Annotated[float, Search(1, 1e4)] = 100` in Options."
)
def differs_from_weight_0(subject: Subject) -> None:
    for case in _cases(subject):
        Rehearsal(_cell(subject, case.site), TwoClasses().load({})).verify_effect()


@SUITE.check(
    "Draw from setup.randomness, or in a plain function from the global generators of torch, numpy "
    "or random. A library with its own generator, such as POT, needs a seed drawn from those: "
    "`seed=random.getrandbits(31)`. Keep no state in a class or a module."
)
def same_seed_same_result(subject: Subject) -> None:
    Rehearsal(_cell(subject), TwoClasses().load({})).verify_repeatable()


@SUITE.check(
    "Update a memory bank, a running statistic, a counter or any other state only while "
    "self.training is true. It is false on validation rows."
)
def validation_leaves_no_trace(subject: Subject) -> None:
    for case in _cases(subject):
        rehearsal = Rehearsal(_cell(subject, case.site), TwoClasses().load({}))
        rehearsal.verify_validation_leaves_no_trace()


@SUITE.check(
    "Never reduce over the first axis. Read a tuned option with setup.per_replica and not from "
    "options[0], take layers from dmharness.training.layers and noise from setup.randomness, and "
    "keep nothing between calls of a plain function."
)
def stacked_equals_looped(subject: Subject) -> None:
    def observed(tried: Probe) -> dict[str, torch.Tensor]:
        # The second call shows what the method has carried over from the first.
        tried.losses()
        losses = tried.losses()
        return losses | {"gradient": tried.gradient(losses["penalty"])}

    cell = _cell(subject)
    replicas = unlike_replicas(cell)
    for case in _cases(subject):
        stack = Probe(cell, replicas, case)
        for name, parameter in stack.method.named_parameters():
            if parameter.shape[:1] != (len(replicas),):
                raise Breach(f"the parameter {name} {list(parameter.shape)} has no replica axis")
        stacked = observed(stack)
        for index in (1, 2):
            for name, alone in observed(Probe(cell, [replicas[index]], case)).items():
                gap = (stacked[name][index] - alone[0]).norm().item()
                if gap > 1e-3 * alone.norm().item() + 1e-5:
                    raise Breach(
                        f"a replica's {name} in a stack and alone differ by {gap:.2g}, "
                        f"on {case.description}"
                    )


@SUITE.check(
    "Let NaN pass through to that replica's value alone: do not raise on it, and take no maximum, "
    "mean or stopping rule over the whole stack."
)
def nan_stays_in_its_replica(subject: Subject) -> None:
    tried = _probe(subject, probe.LATENTS)
    tried.batch.latent.detach()[0] = torch.nan
    losses = tried.losses()
    for name, values in (losses | {"gradient": tried.gradient(losses["penalty"])}).items():
        if not values[1:].isfinite().all():
            raise Breach(f"NaN in one replica's points spoiled the {name} of the others")


@SUITE.check(
    "Use every cloud in the list, and size layers by setup.groups. A PairwiseMethod needs only "
    "`between`, and is averaged over pairs of groups."
)
def three_groups(subject: Subject) -> None:
    def penalty(redrawn: int | None) -> torch.Tensor:
        tried = _probe(subject, probe.THREE_GROUPS)
        clouds, others = tried.clouds(tried.batch), tried.clouds(tried.draw())
        if redrawn is not None:
            clouds[redrawn] = others[redrawn]
        return tried.losses(clouds)["penalty"]

    _verify_gradient(subject, probe.THREE_GROUPS)
    usual = penalty(None)
    for group in range(3):
        if torch.equal(penalty(group), usual):
            raise Breach(f"with three groups, the penalty does not depend on clouds[{group}]")


@SUITE.check(replaying.MEND)
def replayable_as_claimed(subject: Subject) -> None:
    def prepare() -> Callable[[], object]:
        probes = [_probe(subject, case, replaying.META) for case in _cases(subject)]
        return lambda: [tried.gradient(tried.losses()["penalty"]) for tried in probes]

    replaying.verify_replayable(subject.plugin, prepare)
