"""`train.augment`: the maps themselves, and what they may and may not change in training."""

import numpy as np
import pytest
import torch
from scipy import ndimage

from dmharness import Data, Domain, Rows
from dmharness.checks.rehearsal import Rehearsal
from dmharness.checks.suite import _repeats_its_operations
from dmharness.errors import SpecError
from dmharness.training import augmentation
from dmharness.training.augmentation import DRAWS_PER_IMAGE, RandomAffine

TASK = {"task": "adaptation", "dataset": "shifted"}
PLAIN = {"steps": 12, "batch_size": 16, "learning_rate": 0.01}
AUGMENTED = PLAIN | {"augment": "affine"}


@pytest.fixture(scope="module")
def bars():
    generator = np.random.default_rng(0)

    def rows(count):
        labels, images = np.arange(count) % 2, generator.random((count, 1, 8, 8), np.float32) / 2
        images[labels == 0, :, 3], images[labels == 1, :, :, 3] = 1, 1
        return Rows(images, labels)

    return Data(("flat", "upright"), *(Domain(name, rows(60), rows(20)) for name in "ab"))


@pytest.fixture
def logits(cell_of, session_of, bars):
    def logits(method, train=AUGMENTED, seeds=(0,), **model):
        cell = cell_of(method, TASK, train=train, model=model)
        session = session_of(cell, [(seed, {}) for seed in seeds], bars)
        session.trainer.fit()
        return session.predictions("test")[-1].logits

    return logits


def test_an_oblong_image_moves_as_scipy_moves_it_over_its_own_background():
    generator = torch.Generator().manual_seed(0)
    images = torch.full((1, 3, 2, 9, 14), -0.4)
    images[..., 1:-1, 1:-1] = torch.rand(1, 3, 2, 7, 12, generator=generator)
    draws = torch.rand(1, 3, DRAWS_PER_IMAGE, generator=generator)
    moved = RandomAffine((2, 9, 14), torch.device("cpu"))(images, draws)
    for image, own, found in zip(images[0], 2 * draws[0].numpy() - 1, moved[0], strict=True):
        angle, centre = np.radians(augmentation.MOST_DEGREES * own[0]), np.array([6.5, 4])
        turn = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
        stretch = np.diag(augmentation.MOST_ZOOM ** own[2:4])
        stretch[0, 1] = augmentation.MOST_SHEAR * own[1]
        matrix, shift = turn @ stretch, augmentation.MOST_SHIFT * own[4:] * [14, 9]
        offset, outside = centre + shift - matrix @ centre, {"mode": "grid-constant", "cval": -0.4}
        expected = ndimage.affine_transform(image[1].T, matrix, offset, order=1, **outside).T
        assert found[1].numpy() == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("method", "dropout"), [("mmd", 0), ("consistency", 0), ("consistency", 0.5)]
)
def test_erm_is_still_a_method_at_weight_0(logits, method, dropout):
    """Without dropout `erm` skips the target's rows, and a second view draws further noise."""
    idle = logits({"method": method, "weight": 0}, dropout=dropout)
    assert logits("erm", dropout=dropout) == pytest.approx(idle, abs=1e-3)
    assert np.abs(logits("erm", PLAIN, dropout=dropout) - idle).max() > 0.05


def test_a_replica_does_not_depend_on_its_stack(logits):
    alone = logits("consistency", seeds=[3])
    assert logits("consistency", seeds=[1, 3]) == pytest.approx(alone, abs=1e-3)
    assert np.abs(logits("erm", seeds=[3]) - alone).max() > 0.01


def test_validation_rows_are_not_augmented_and_their_second_view_repeats(cell_of, session_of, bars):
    def objectives(method, train):
        trainer = session_of(cell_of(method, TASK, train=train), data=bars).trainer
        return trainer.validation_objective(), trainer.validation_objective()

    plain, _ = objectives("erm", PLAIN)
    assert torch.equal(objectives("erm", AUGMENTED)[0], plain)
    first, second = objectives("consistency", AUGMENTED)
    assert torch.equal(first, second)
    assert (first > plain).all()


def test_a_step_can_be_replayed(cell_of, installed, bars):
    cell = cell_of("consistency", TASK, train=AUGMENTED)
    assert _repeats_its_operations(Rehearsal("", cell, installed, bars, cell.table.default_task()))


def test_inputs_that_are_not_pixels_are_refused(cell_of, dataset):
    table = cell_of("erm", TASK, train=AUGMENTED).table
    problem = table.default_task().prepare(dataset("shifted"), 0, 0.2)
    with pytest.raises(SpecError, match=r"only pixel arrays .* the shape \[5\]"):
        table.with_data(problem)


def test_a_row_whose_views_cannot_differ_is_skipped(cell_of):
    assert "needs two views that differ" in cell_of("consistency", TASK).skip_reason
    assert not cell_of("consistency", TASK, train=AUGMENTED).skip_reason
    assert not cell_of("consistency", TASK, model={"dropout": 0.2}).skip_reason
    assert not cell_of("vaub+consistency", TASK).skip_reason
