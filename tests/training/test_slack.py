import pytest
import torch

from dmharness.contracts.method import Cloud, shuffled
from dmharness.errors import SpecError
from dmharness.training.randomness import Randomness
from dmharness.training.slack import DualAscent

LOGIT = {"task": "fairness", "dataset": "toy", "site": "logit"}
SHORT = {"steps": 300, "batch_size": 128}


def test_dual_ascent_finds_the_multiplier_of_a_known_problem():
    """Minimising (x - 1)² + w x² gives x = 1 / (1 + w), so x² <= delta needs w = delta^-0.5 - 1."""
    deltas = torch.tensor([0.25, 0.01, 1e-8, 2.0])
    ascent = DualAscent(torch.ones(4), deltas, cap=100.0, steps=2000)
    for _ in range(2000):
        ascent.step((1 + ascent.weights) ** -2, torch.tensor(1.0))
    assert ascent.weights.tolist() == pytest.approx([1, 9, 100, 0], rel=0.03, abs=1e-3)


def test_training_holds_the_divergence_at_each_slack(cell_of, session_of):
    cell = cell_of({"method": "sinkhorn", "delta": 1}, LOGIT, train=SHORT)
    trainer = session_of(cell, [(0, {"method.delta": d}) for d in (0.005, 0.02, 1.0)]).trainer
    trainer.fit()
    tight, loose, idle = trainer.slack_columns()
    for held in (tight, loose):
        assert held["excess"] == pytest.approx(held["delta"], abs=0.01)
    assert idle["excess"] > 0.035
    assert tight["weight"] > loose["weight"] > 100 * idle["weight"]
    assert idle["delta_met"] == 1


def test_a_slack_out_of_reach_of_the_cap_is_reported(cell_of, session_of):
    train = SHORT | {"multiplier_cap": 0.01}
    trainer = session_of(cell_of({"method": "mmd", "delta": 0.001}, LOGIT, train=train)).trainer
    trainer.fit()
    (report,) = trainer.slack_columns()
    assert report["weight"] == pytest.approx(0.01)
    assert report["delta_met"] == 0


def test_the_slack_counts_from_the_null(method_of):
    """Two samples of one distribution are far apart for Sinkhorn, and no farther than by chance."""
    points = torch.randn(2, 1, 200, 16, generator=torch.Generator().manual_seed(0))
    clouds, method = [Cloud(part) for part in points], method_of("sinkhorn", 16)
    dealt = shuffled(clouds, Randomness([0], "test", torch.device("cpu")))
    assert not torch.equal(dealt[0].points, clouds[0].points)
    assert method.divergence(clouds).item() > 5
    assert method.divergence(dealt).item() == pytest.approx(method.divergence(clouds).item(), 0.05)


def test_a_slack_fixes_the_options_that_scale_the_divergence(cell_of):
    calibration = {"task": "calibration", "dataset": "toy"}
    cell = cell_of({"method": "sinkhorn", "delta": 0.1}, calibration)
    assert list(cell.search_space) == ["train.learning_rate"]
    stated = {"method": "sinkhorn", "delta": 0.1, "blur": {"low": 0.2, "high": 0.3}}
    assert "method.blur" in cell_of(stated, calibration).search_space


def test_a_loss_with_an_unknown_offset_is_skipped(cell_of):
    cell = cell_of({"method": "vaub", "delta": 0.1}, {"task": "fairness", "dataset": "toy"})
    assert "unknown offset" in cell.skip_reason


def test_a_weight_beside_a_slack_is_refused(cell_of):
    with pytest.raises(SpecError, match="`weight` or `delta`, not both"):
        cell_of({"method": "mmd", "delta": 0.1, "weight": 1}, LOGIT)
