"""A plain function's penalty alone, with no task loss, takes a constant forecast to the truth."""

import pytest
import torch

import dmharness
from dmharness.contracts.method import Setup
from dmharness.contracts.task import Batch
from dmharness.training.randomness import Randomness

CPU, ROWS, STEPS = torch.device("cpu"), 64, 300


@dmharness.divergence
def energy_with_item(x, y):
    across = torch.cdist(x, y).mean()
    return (2 * across - torch.cdist(x, x).mean() - torch.cdist(y, y).mean()) / across.item()


@pytest.fixture
def settled(installed):
    def settled(outputs, draw_labels):
        calibration = installed.tasks["calibration"].plugin
        task, plugin = calibration([calibration.Options()], CPU), energy_with_item.method
        method = plugin([plugin.Options()], Setup(0, 2, 2, Randomness([0], "test", CPU)))
        torch.manual_seed(0)
        logits = torch.zeros(outputs, requires_grad=True)
        optimiser, path = torch.optim.Adam([logits], 0.03, betas=(0.5, 0.999)), []
        for _ in range(STEPS):
            inputs = torch.randn(1, ROWS, 2)
            batch = Batch(inputs, draw_labels(), inputs, logits.expand(1, ROWS, -1), None, [ROWS])
            optimiser.zero_grad()
            method.penalty(*task.clouds(batch)).backward()
            optimiser.step()
            path.append(logits.detach().clone())
        return torch.stack(path[STEPS // 2 :]).mean(0)

    return settled


def test_of_several_classes(settled):
    truth = torch.tensor([0.6, 0.3, 0.1])
    logits = settled(3, lambda: truth[None].multinomial(ROWS, replacement=True))
    assert logits.softmax(0).tolist() == pytest.approx(truth.tolist(), abs=0.05)


def test_of_a_real_label(settled):
    mean, log_deviation = settled(2, lambda: 0.8 + 0.5 * torch.randn(1, ROWS))
    assert [mean.item(), log_deviation.exp().item()] == pytest.approx([0.8, 0.5], abs=0.08)
