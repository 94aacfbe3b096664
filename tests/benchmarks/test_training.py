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
# The cheaper a step, the more of them it takes to keep set-up small beside them. A GPU takes the
# default number, over which a captured graph pays off as it does in a run.
CPU_STEPS = {
    ("fairness", "erm"): 600,
    ("fairness", "mmd"): 200,
    ("fairness", "sinkhorn"): 100,
    ("fairness", "adversarial"): 200,
    ("fairness", "vaub"): 200,
    ("fairness", "plain_energy"): 100,
    ("calibration", "mmd"): 120,
    ("calibration", "sinkhorn"): 60,
    ("digits", "erm"): 80,
    ("digits", "mmd"): 80,
    ("digits", "sinkhorn"): 80,
    ("digits", "adversarial"): 80,
    ("digits", "vaub"): 80,
}


@dmharness.divergence
def plain_energy(x, y):
    return 2 * torch.cdist(x, y).mean() - torch.cdist(x, x).mean() - torch.cdist(y, y).mean()


@pytest.fixture(scope="module", autouse=True)
def _with_a_plain_function(installed):
    installed.add(plain_energy)


@pytest.mark.parametrize(("table", "method"), CPU_STEPS)
@pytest.mark.parametrize("device", DEVICES)
def test_each_model(compare, contest_of, pytestconfig, device, table, method):
    contest = contest_of(table, method, REPLICAS[device], device)
    if device == "cpu" and not pytestconfig.getoption("--default-steps"):
        contest = contest.shortened(CPU_STEPS[table, method])
    contest.warm_up()
    compare(
        f"{table} training for each model against the baseline, {device}",
        method,
        contest.ours,
        contest.theirs,
        models=(REPLICAS[device], 1),
        rounds=2 if device == "cpu" else 1,
        note=str(contest),
    )


def test_a_narrow_stack(compare, contest_of):
    contest = contest_of("fairness", "adversarial", seeds=3)
    contest.warm_up()
    table = "training for each model at the default steps, in a stack of 3"
    compare(table, "fairness, adversarial", contest.ours, contest.theirs, models=(3, 1), rounds=1)
