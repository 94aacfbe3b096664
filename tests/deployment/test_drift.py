"""A saved model says when it should be doubted, and is otherwise silent."""

import warnings

import numpy as np
import pandas as pd
import pytest

import dmharness
from dmharness.errors import PredictionWarning


def said(model, data):
    with warnings.catch_warnings(
        record=True, action="always", category=PredictionWarning
    ) as caught:
        model.predict(data)
    assert all(warning.filename == __file__ for warning in caught)
    return [str(warning.message) for warning in caught]


@pytest.fixture(scope="module")
def model_of(train, tmp_path_factory):
    def model_of(**dataset):
        task = {"task": "calibration", "dataset": dataset}
        return dmharness.load(train(tmp_path_factory.mktemp("drift"), task, ["erm"], seeds=1))

    return model_of


@pytest.fixture(scope="module")
def model(model_of, loans):
    return model_of(file=loans(500, 0), label="paid")


@pytest.mark.parametrize("count", [20, 300, 20_000])
def test_rows_like_the_training_rows_raise_no_doubt(model, loans, count):
    assert [line for seed in range(1, 6) for line in said(model, loans(count, seed))] == []


def test_each_unlike_column_is_named_with_its_share(model, loans):
    rows = loans(1000, 1)
    rows["amount"] = np.repeat([1e6, np.nan, 5200], [300, 100, 600])
    rows.loc[:249, "region"] = "west"
    amount, region = said(model, rows)
    assert "in 'amount', 30% are out of range (" in amount
    assert amount.endswith("and 10% are missing.")
    assert "in 'region', 25% are unseen" in region
    few = loans(100, 1).assign(amount=5200.0)
    few.loc[:3, ["amount", "region"]] = 1e6, "west"
    assert [line.count(" 4% are") for line in said(model, few.assign(income=0))] == [1, 1]
    assert "in 'income', 100% are missing" in said(model, loans(50, 1).assign(income=None))[0]
    assert "'amount', 100% are out of range" in said(model, rows[:1].assign(region="east"))[0]


@pytest.mark.parametrize(
    ("shape", "finding"),
    [((3,), "in 'x0', 100%"), ((64,), "of all values, 100%"), ((6, 6), "of all values, 100%")],
    ids=["columns", "embeddings", "images"],
)
def test_arrays_are_compared_too(model_of, shape, finding):
    old, new = np.random.default_rng(0).normal(size=(2, 300, *shape))
    model = model_of(file=(old, np.arange(300) % 2))
    assert said(model, new) == []
    assert finding in said(model, new - 20)[0]


def test_one_column_of_many_dates_and_a_long_tail(model_of):
    generator = np.random.default_rng(0)
    old, new = generator.normal(size=(2, 300, 64))
    new[:, 5] += 100
    (line,) = said(model_of(file=(old, np.arange(300) % 2)), new)
    assert "in 'x5', 100%" in line

    def rows(count):
        cities = [f"city {number}" for number in generator.zipf(1.3, count) % 600]
        when = pd.to_datetime(np.arange(count) % 10, unit="D")
        return pd.DataFrame({"city": cities, "when": when, "y": generator.random(count) < 0.5})

    model = model_of(file=rows(1500), label="y")
    assert said(model, rows(5000)) == []
    assert "(1970-01-01 to 1970-01-10)" in said(model, rows(99).assign(when="2001-01-01"))[0]


def test_a_model_of_the_first_format_knows_its_range_and_its_miss(format_1, loans):
    model = dmharness.load(format_1)
    (missed,) = said(model, loans(500, 1))
    assert "did not meet the requirement" in missed
    assert "'income', 100% are out of range" in said(model, loans(9, 1).assign(income=50))[1]
