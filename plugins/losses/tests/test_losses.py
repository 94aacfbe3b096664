from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.neighbors import NearestNeighbors
from torch.distributions import Categorical
from torch.nn import functional
from torchvision.ops import sigmoid_focal_loss

from dmharness import Data, Domain, Rows, Setup, Step, metrics
from dmharness.training.randomness import Randomness


def step_of(logits, labels, groups, labelled=None):
    labelled = torch.ones(labels.shape[1], dtype=torch.bool) if labelled is None else labelled
    losses = functional.cross_entropy(logits.mT, labels, reduction="none")
    weights = labelled / labelled.sum()
    task_loss, one = (losses * weights).sum(1), torch.ones(())
    rows = torch.arange(labels.shape[1])
    known = rows[None], labelled, rows[~labelled]
    return Step(
        logits, logits, labels, groups, *known, losses, weights, task_loss, one, one, None, None
    )


@pytest.fixture
def rows():
    generator = torch.Generator().manual_seed(0)
    logits = (3 * torch.randn(1, 60, 2, generator=generator)).requires_grad_()
    return logits, *(torch.randint(count, (1, 60), generator=generator) for count in (2, 3))


@pytest.mark.parametrize("gamma", [0, 0.5, 2])
def test_focal_loss_equals_torchvisions(method_of, rows, gamma):
    logits, labels, _ = rows
    ours = method_of("focal", 2, gamma=gamma).loss(step_of(*rows))[0]
    theirs = sigmoid_focal_loss(logits.diff()[..., 0], labels.float(), -1, gamma, "mean")
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(loss, logits)[0] for loss in (ours, theirs)))


def test_focal_loss_has_a_gradient_where_the_model_is_certain(method_of):
    logits, zeros = torch.tensor([[[200.0, 0.0]]], requires_grad=True), torch.zeros(1, 1).long()
    loss = method_of("focal", 2, gamma=0.1).loss(step_of(logits, zeros, zeros))
    assert torch.autograd.grad(loss, logits)[0].isfinite().all()


def test_group_dro_moves_from_the_mean_of_the_groups_to_the_worst(method_of, rows):
    """The third group has no labels, so it never counts."""
    groups = rows[2]
    step = step_of(*rows, labelled=groups[0] != 2)
    means = torch.stack([step.losses[groups == group].mean() for group in (0, 1)])
    method = method_of("group-dro", 2, groups=3, step_size=0.01)
    losses = [method.loss(step).item() for _ in range(3000)]
    assert losses[0] == pytest.approx(means.mean().item(), abs=0.01)
    assert losses[-1] == pytest.approx(means.max().item(), abs=0.01)
    assert method.eval().loss(step).item() == pytest.approx(means.max().item())


def test_group_dro_serves_a_minority_that_erm_neglects(cell_of, session_of):
    """A shortcut gives the label away in the majority, and misleads in the minority."""
    generator = np.random.default_rng(0)

    def part(count):
        labels, minority = generator.integers(2, size=count), generator.random(count) < 0.05
        table = pd.DataFrame()
        table["skill"] = generator.normal(2.0 * labels)
        table["proxy"] = generator.normal(2.0 * (labels ^ minority), 0.3)
        return Rows(table.assign(sex=np.where(minority, "f", "m")), labels)

    data = Data(("no", "yes"), Domain("shortcut", part(3000), part(3000)))
    worst = {}
    for method in ("erm", "group-dro"):
        cell = cell_of(method, {"task": "fairness", "dataset": "toy"}, train={"steps": 200})
        session = session_of(cell, data=data)
        session.trainer.fit()
        (test,) = session.predictions("test")
        right = test.logits.argmax(1) == test.labels
        worst[method] = min(right[test.groups == group].mean() for group in (0, 1))
    # Without the shortcut, the best accuracy is 0.84.
    assert worst["erm"] < 0.5 < 0.72 < worst["group-dro"]


@pytest.mark.parametrize("smoothing", [0, 0.1, 0.6])
def test_label_smoothing_equals_torchs(method_of, rows, smoothing):
    logits, labels = torch.randn(1, 60, 3, requires_grad=True), rows[2]
    ours = method_of("label-smoothing", 2, smoothing=smoothing).loss(
        step_of(logits, labels, labels)
    )
    theirs = functional.cross_entropy(logits[0], labels[0], label_smoothing=smoothing)
    torch.testing.assert_close(ours[0], theirs)
    torch.testing.assert_close(*(torch.autograd.grad(loss, logits)[0] for loss in (ours, theirs)))


def test_reweighing_gives_the_weights_of_kamiran_and_calders(installed, rows):
    logits, labels, groups = rows
    plugin = installed.methods["reweighing"].plugin
    setup = Setup(2, 3, 1, Randomness([0], "test", torch.device("cpu")), classes=2)
    method, step = plugin([plugin.Options()], setup), step_of(logits, labels, groups)
    table = pd.DataFrame({"label": labels[0], "group": groups[0], "loss": step.losses[0].detach()})
    by_label, by_group, by_both = (
        table.groupby(keys)["loss"].transform("size")
        for keys in ("label", "group", ["label", "group"])
    )
    expected = (table["loss"] * by_label * by_group / by_both / len(table)).mean()
    assert method.loss(step).item() == pytest.approx(expected, rel=1e-4)
    # Validation rows must not change the frequencies.
    method.eval().loss(step_of(logits, 0 * labels, groups))
    assert method.loss(step).item() == pytest.approx(expected, rel=1e-4)


def test_reweighing_narrows_the_gap_between_the_groups(cell_of, session_of):
    gaps = {}
    for method in ("erm", "reweighing"):
        cell = cell_of(method, {"task": "fairness", "dataset": "toy"}, train={"steps": 100})
        session = session_of(cell)
        session.trainer.fit()
        (test,) = session.predictions("test")
        gaps[method] = metrics.dp_gap(test.decisions, test.groups)
    assert gaps["reweighing"] < 0.6 * gaps["erm"]


SOURCE_ROWS = 20


@pytest.fixture
def adapting():
    """A step of four classes, whose rows after the first 20 are the target's."""
    generator = torch.Generator().manual_seed(0)
    logits = (3 * torch.randn(1, 50, 4, generator=generator)).requires_grad_()
    labels, source = torch.randint(4, (1, 50), generator=generator), torch.arange(50) < SOURCE_ROWS
    step = step_of(logits, labels, (~source).long()[None], source)
    latent, noise = torch.randn(2, 1, 50, 4, generator=generator)
    return replace(step, latent=latent, second_view=lambda: (latent, logits + noise))


@pytest.fixture
def rival(installed):
    def rival(name, **options):
        plugin = installed.methods[name].plugin
        setup = Setup(4, 4, 1, Randomness([0], "test", torch.device("cpu")), classes=4)
        return plugin([plugin.Options(**options)], setup)

    return rival


def assert_adds(method, step, term):
    """The loss must be the task loss plus the weighted term, in value and in gradient."""
    losses = method.loss(replace(step, weight=torch.tensor([0.7]))), step.task_loss + 0.7 * term
    torch.testing.assert_close(*losses)
    slopes = (torch.autograd.grad(loss, step.logits, retain_graph=True)[0] for loss in losses)
    torch.testing.assert_close(*slopes)


@pytest.mark.parametrize("temperature", [1, 2.5])
def test_mcc_is_the_mass_off_the_diagonal_of_the_confusion_matrix(rival, adapting, temperature):
    probs = (adapting.logits[0, SOURCE_ROWS:] / temperature).softmax(1)
    weights = 1 + torch.exp(-Categorical(probs.detach()).entropy())
    confusion = probs.T @ torch.diag(len(probs) * weights / weights.sum()) @ probs
    term = sum(confusion[i, j] / confusion[i].sum() for i in range(4) for j in range(4) if i != j)
    assert_adds(rival("mcc", temperature=temperature), adapting, term / 4)


def test_information_maximisation_is_minus_the_mutual_information(rival, adapting):
    probs = adapting.logits[0, SOURCE_ROWS:].softmax(1)
    information = torch.distributions.kl_divergence(Categorical(probs), Categorical(probs.mean(0)))
    assert_adds(rival("information-maximisation"), adapting, -information.mean())


def test_self_training_is_the_cross_entropy_of_confident_guesses(rival, adapting):
    logits = adapting.logits[0, SOURCE_ROWS:]
    sure = [row for row in logits if row.softmax(0).max() > 0.8]
    assert 0 < len(sure) < len(logits)
    term = sum(functional.cross_entropy(row, row.argmax()) for row in sure) / len(logits)
    assert_adds(rival("self-training", threshold=0.8), adapting, term)


def test_consistency_is_the_squared_gap_between_the_views(rival, adapting):
    views = [x[0, SOURCE_ROWS:].softmax(1) for x in (adapting.logits, adapting.second_view()[1])]
    assert_adds(rival("consistency"), adapting, 4 * functional.mse_loss(*views))


def test_neighbour_consistency_finds_neighbours_among_earlier_batches(rival, adapting):
    method = rival("neighbour-consistency", neighbours=3, decay=2)
    earlier = replace(adapting, rows=adapting.rows + 100, latent=adapting.latent.roll(1, 2))
    earlier = replace(earlier, logits=-adapting.logits)
    # A row that comes again must replace its entry, and validation rows must leave none.
    for step in (earlier, replace(adapting, logits=2 * adapting.logits)):
        method.loss(step)
    method.eval().loss(replace(adapting, rows=adapting.rows + 200))
    latents = torch.cat([step.latent[0, SOURCE_ROWS:] for step in (adapting, earlier)])
    bank = torch.cat([step.logits[0, SOURCE_ROWS:] for step in (adapting, earlier)]).softmax(1)
    nearest = NearestNeighbors(metric="cosine").fit(latents).kneighbors(None, 3, False)
    pull = sum(bank[i] @ bank[j].detach() for i in range(30) for j in nearest[i])
    push = sum(bank[i] @ bank[j] for i in range(30) for j in range(30) if i != j)
    halfway = replace(adapting, progress=torch.tensor(0.5))
    assert_adds(method.train(), halfway, (push / 6**2 - pull) / 30)


def test_v_rex_is_the_variance_of_the_labelled_groups_risks(rival, adapting):
    groups = torch.tensor([[0] * 4 + [1] * 6 + [2] * 10 + [3] * 30])
    risks = torch.stack([adapting.losses[groups == group].mean() for group in range(3)])
    assert_adds(rival("v-rex"), replace(adapting, groups=groups), risks.var(correction=0))


@pytest.mark.parametrize("name", ["mcc", "information-maximisation", "self-training"])
def test_a_class_that_no_row_is_given_leaves_the_gradient_finite(rival, name):
    logits = torch.tensor([[[900.0, 0, 0, 0]] * 6], requires_grad=True)
    zeros = torch.zeros(1, 6).long()
    loss = rival(name).loss(step_of(logits, zeros, zeros, torch.arange(6) < 3))
    assert torch.autograd.grad(loss, logits)[0].isfinite().all()


@pytest.mark.parametrize("method", ["information-maximisation", "jdot+mcc"])
def test_a_loss_on_the_target_moves_the_boundary_into_the_gap(cell_of, session_of, method):
    accuracy = {}
    for each in ("erm", method):
        cell = cell_of(each, {"task": "adaptation", "dataset": "shifted"}, train={"steps": 100})
        session = session_of(cell)
        session.trainer.fit()
        (test,) = session.predictions("test")
        accuracy[each] = (test.decisions == test.labels)[test.groups == 1].mean()
    assert accuracy[method] > accuracy["erm"] + 0.05
