import numpy as np
import pandas as pd
import pytest

from dmharness.contracts.data import Rows
from dmharness.data.encoding import fit_encoder
from dmharness.data.splitting import validation_mask
from dmharness.errors import DataError


@pytest.fixture
def rows():
    generator = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "amount": generator.integers(200, size=2000) + 1e9,
            "kind": generator.choice(["a", "b", "c"], 2000),
            "constant": 5,
        }
    )
    frame.loc[0, "kind"] = "rare"
    return Rows(frame, (frame["amount"] == 1e9 + 77).to_numpy(np.int64))


def test_held_out_rows_do_not_shape_the_encoding(rows):
    training = np.arange(2000) >= 400
    altered = rows.features.copy()
    altered.loc[~training, "amount"] *= 3
    labels = np.where(training, rows.labels, 1 - rows.labels)
    encoded = fit_encoder(rows, training)(rows.features)
    assert (fit_encoder(Rows(altered, labels), training)(rows.features) == encoded).all()
    assert abs(encoded[training].mean(0)).max() < 1e-5


def test_every_split_gives_the_same_width(rows):
    masks = (np.arange(2000) >= 400, np.arange(2000) < 30)
    assert len({fit_encoder(rows, mask)(rows.features).shape for mask in masks}) == 1


def test_a_label_that_hangs_on_a_single_value_is_linear_in_the_encoding(rows):
    encoded = fit_encoder(rows, np.ones(2000, bool))(rows.features)
    design = np.c_[encoded, np.ones(2000)]
    assert design @ np.linalg.lstsq(design, rows.labels)[0] == pytest.approx(rows.labels, abs=1e-4)


def test_unseen_categories_and_values_stay_in_bounds(rows):
    encode = fit_encoder(rows, np.arange(2000) >= 400)
    new = pd.DataFrame({"amount": [-1e30, -1e30, 1e30], "kind": ["rare", "z", "a"], "constant": 6})
    encoded = encode(new)
    assert abs(encoded).max() <= 1
    assert (encoded[0] == encoded[1]).all()


@pytest.mark.parametrize("row", [0, 1999], ids=["held out", "training"])
def test_an_infinite_number_is_refused_by_name(rows, row):
    rows.features.loc[row, "amount"] = np.inf
    with pytest.raises(DataError, match="'amount' has infinite"):
        fit_encoder(rows, np.arange(2000) >= 400)(rows.features)


def test_seeds_hold_out_other_rows_but_as_many_of_each_stratum():
    strata = np.repeat([0, 1, 5], [101, 37, 12])
    masks = [validation_mask(strata, 0.2, seed) for seed in (0, 1, 0)]
    assert [np.bincount(strata[mask]).tolist() for mask in masks] == [[20, 7, 0, 0, 0, 2]] * 3
    assert (masks[0] != masks[1]).any()
    assert (masks[0] == masks[2]).all()
