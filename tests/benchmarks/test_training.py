"""The time to train each model, in a stack of different seeds, against the plain loop.

Both clocks cover set-up, every step and the validation checks, on splits that are already encoded.
The baseline trains one model; our time is that of the stack, divided by its width.
"""

import pytest
import torch

import dmharness

from .contest import STACK

REPLICAS = {"cpu": STACK, "cuda": 32}
DEVICES = [
    "cpu",
    pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")),
]
# How many times fewer steps than the default a CPU takes. The cheaper a step, the more of them it
# takes to keep set-up small beside them. A GPU takes them all.
SHORTENING = {
    ("fairness", "erm"): 2,
    ("fairness", "mmd"): 6,
    ("fairness", "sinkhorn"): 12,
    ("fairness", "adversarial"): 6,
    ("fairness", "vaub"): 6,
    ("fairness", "energy"): 12,
    ("calibration", "mmd"): 12,
    ("calibration", "sinkhorn"): 24,
    ("digits", "erm"): 24,
    ("digits", "mmd"): 24,
    ("digits", "sinkhorn"): 24,
    ("digits", "adversarial"): 24,
    ("digits", "vaub"): 24,
}


@dmharness.divergence
def energy(x, y):
    return 2 * torch.cdist(x, y).mean() - torch.cdist(x, x).mean() - torch.cdist(y, y).mean()


@pytest.fixture(scope="module", autouse=True)
def _with_a_plain_function(installed):
    installed.add(energy)


@pytest.mark.parametrize(("table", "method"), SHORTENING)
@pytest.mark.parametrize("device", DEVICES)
def test_each_model(compare, contest_of, device, table, method):
    contest = contest_of(table, method, REPLICAS[device], device)
    if device == "cpu":
        contest = contest.shortened(SHORTENING[table, method])
    contest.warm_up()
    compare(
        f"{table} training for each model against the baseline, {device}",
        method,
        contest.ours,
        contest.theirs,
        models=(REPLICAS[device], 1),
        rounds=2,
        note=f"{contest.options.steps} steps",
    )
