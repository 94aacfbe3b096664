import numpy as np
import pytest
import torch

from dmharness.registry import Registry

FAIRNESS = {"task": "fairness", "dataset": "toy"}
TASKS = {
    "latent": FAIRNESS,
    "logit": FAIRNESS | {"site": "logit"},
    "six groups": FAIRNESS | {"sensitive": ["sex", "region"]},
    "calibration": {"task": "calibration", "dataset": "toy"},
    "adaptation": {"task": "adaptation", "dataset": "mnist-digits"},
    "augmented": {"task": "adaptation", "dataset": "mnist-digits", "train": {"augment": "affine"}},
}
CELLS = [
    (method, task)
    for method in ("erm", "mmd", "sinkhorn", "adversarial", "vaub")
    for task in TASKS
    if task != "augmented"
    if method != "vaub" or task not in ("logit", "calibration")
]
METHODS = {name: entry.plugin for name, entry in Registry.discover().methods.items()}
OTHER_METHODS = sorted(
    {name for name, plugin in METHODS.items() if plugin.replayable} - {name for name, _ in CELLS}
)
ON_A_TARGET = {name for name, plugin in METHODS.items() if plugin.suits == ("adaptation",)}
ALL_CELLS = CELLS + [
    (method, task)
    for method in (*OTHER_METHODS, "mmd+coral")
    for task in (("augmented",) if method in ON_A_TARGET else ("six groups", "calibration"))
]
OWN_OPTION = {"mmd": "bandwidth", "sinkhorn": "blur", "vaub": "noise"}
SHORT = {"steps": 12, "batch_size": 48, "precision": "float32"}
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def unlike_replicas(method, task):
    def replica(seed, scale):
        tuned = {"train.learning_rate": 0.002 * scale, "train.weight_decay": 0.1 * scale}
        if method not in ("erm", "focal", "group-dro"):
            tuned["method.weight"] = 0.5 * scale
        if method in OWN_OPTION:
            tuned[f"method.{OWN_OPTION[method]}"] = 0.3 * scale
        if task == "calibration":
            tuned["task.input_scale"] = 0.4 * scale
        return seed, tuned

    return [replica(3, 2.0), replica(7, 1.0), replica(3, 0.5)]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])
@pytest.mark.parametrize(("method", "task"), CELLS)
def test_a_replica_in_a_stack_equals_the_same_replica_alone(
    cell_of, session_of, method, task, device
):
    cell, replicas = cell_of(method, TASKS[task], train=SHORT), unlike_replicas(method, task)
    stack = session_of(cell, replicas, device=device)
    before = stack.predictions("validation")
    stopped = stack.trainer.fit().steps
    after = stack.predictions("validation")
    for index in (1, 2):
        alone = session_of(cell, [replicas[index]], device=device)
        assert alone.trainer.fit().steps[0] == stopped[index]
        (expected,) = alone.predictions("validation")
        # A GPU picks its kernels by the stack's width, and Adam magnifies their rounding.
        tolerance = 1e-4 if device == "cpu" else 2e-3
        assert after[index].logits == pytest.approx(expected.logits, abs=tolerance)
        assert abs(after[index].logits - before[index].logits).max() > 1e-2


@pytest.mark.parametrize("method", ["mmd", "sinkhorn", "adversarial", "vaub"])
def test_a_replica_that_turns_nan_fails_alone(cell_of, session_of, method):
    cell = cell_of(method, FAIRNESS, train=SHORT)
    stack = session_of(cell, [(0, {"train.learning_rate": 1e30}), (0, {})])
    alone = session_of(cell)
    assert stack.trainer.fit().diverged.tolist() == [True, False]
    alone.trainer.fit()
    expected = alone.predictions("test")[0].logits
    assert stack.predictions("test")[1].logits == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("method", "task"),
    [*CELLS, ("focal", "calibration"), ("group-dro", "six groups"), ("mmd+adversarial", "latent")],
)
@pytest.mark.slow
def test_a_step_reads_no_value_back_from_the_device(cell_of, session_of, method, task, monkeypatch):
    """Meta tensors hold no data, so reading one raises. They have no fused Adam, either."""
    monkeypatch.setattr("dmharness.training.optimiser.adam", lambda *_, **__: None)
    cell = cell_of(method, TASKS[task], train=SHORT)
    trainer = session_of(cell, unlike_replicas(method, task), device="meta").trainer
    rows = trainer.batches.draw(1)[0]
    trainer.step(rows, torch.ones(3, device="meta"))
    with pytest.raises((RuntimeError, NotImplementedError), match="meta"):
        trainer.validation_objective().sum().item()


@needs_cuda
@pytest.mark.parametrize(("method", "task"), ALL_CELLS)
def test_a_step_never_synchronises_a_gpu(cell_of, session_of, method, task):
    cell = cell_of(method, TASKS[task], train=SHORT)
    trainer = session_of(cell, unlike_replicas(method, task), device="cuda").trainer
    rows, pace = trainer.batches.draw(2), torch.ones(3, device="cuda")
    trainer.step(rows[0], pace)
    torch.cuda.set_sync_debug_mode("error")
    try:
        trainer.step(rows[1], pace)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert trainer.validation_objective().isfinite().all()


@needs_cuda
@pytest.mark.parametrize(("method", "task"), ALL_CELLS)
def test_a_replayed_step_equals_the_step_itself(cell_of, session_of, method, task):
    logits = []
    for graphs in (True, False):
        cell = cell_of(method, TASKS[task], train=SHORT | {"cuda_graphs": graphs})
        session = session_of(cell, unlike_replicas(method, task), device="cuda")
        assert session.trainer.replayed_step.enabled == graphs
        session.trainer.fit()
        logits.append(session.predictions("validation")[0].logits)
    assert logits[0] == pytest.approx(logits[1], abs=1e-4)


@pytest.mark.parametrize(("method", "task"), CELLS)
@pytest.mark.slow
def test_bfloat16_tracks_float32_in_a_stack_or_alone(cell_of, session_of, method, task):
    """Over a few steps only, because training amplifies any rounding until the paths part."""

    def movement(precision, replicas):
        cell = cell_of(method, TASKS[task], train=SHORT | {"steps": 3, "precision": precision})
        session = session_of(cell, replicas)
        before = session.predictions("validation")[-1].logits
        session.trainer.fit()
        return session.predictions("validation")[-1].logits - before

    replicas = unlike_replicas(method, task)
    stacked = movement("bfloat16", replicas)
    for other in (movement("bfloat16", replicas[-1:]), movement("float32", replicas)):
        assert np.linalg.norm(stacked - other) < 0.05 * np.linalg.norm(other)


def test_every_method_starts_from_the_same_weights_and_batches(cell_of, session_of):
    erm, vaub = (session_of(cell_of(method, FAIRNESS)).trainer for method in ("erm", "vaub"))
    for name, weights in erm.network.state_dict().items():
        assert torch.equal(weights, vaub.network.state_dict()[name])
    assert torch.equal(erm.batches.draw(3), vaub.batches.draw(3))


def test_validation_repeats_its_noise_and_leaves_training_alone(cell_of, session_of):
    cell = cell_of({"method": "vaub", "noise": 0.5, "weight": 1}, FAIRNESS, train=SHORT)
    checked, unchecked = (session_of(cell).trainer for _ in range(2))
    assert torch.equal(checked.validation_objective(), checked.validation_objective())
    for trainer in (checked, unchecked):
        trainer.advance(0, 3)
    assert torch.equal(checked.network.head.weight, unchecked.network.head.weight)
