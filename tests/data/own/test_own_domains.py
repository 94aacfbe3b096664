"""Test and target rows, arrays and images, and inputs for a saved model."""

import numpy as np
import pandas as pd
import pytest

from dmharness.contracts.data import UNLABELLED
from dmharness.data.files import fingerprint
from dmharness.errors import DataError


def test_the_test_split_is_stratified_and_ignores_which_class_is_positive(read, loans):
    source = read(loans)[0].source
    counts = loans.y.value_counts()
    assert np.bincount(source.test.labels).tolist() == (0.2 * counts).round().tolist()
    assert sorted([*source.train.features.balance, *source.test.features.balance]) == sorted(
        loans.balance
    )
    flipped = read(loans, positive="paid")[0].source
    pd.testing.assert_frame_equal(flipped.test.features, source.test.features)


def test_target_labels_neither_become_inputs_nor_choose_the_split(read, loans):
    target = loans.rename(columns=str.upper).assign(CITY=["oslo", "Bern"] * 40)
    data, _ = read(loans, target=target)
    blind, summary = read(loans, target=target.drop(columns="Y"))
    assert list(data.target.train.features) == ["age", "balance", "city", "opened", "owner"]
    assert set(data.target.train.features.city) == {"Oslo", "Bern"}
    assert data.target.test.features.city.dtype == data.source.train.features.city.dtype
    pd.testing.assert_frame_equal(data.target.train.features, blind.target.train.features)
    assert set(data.target.train.labels) == {0, 1}
    assert {*blind.target.train.labels, *blind.target.test.labels} == {UNLABELLED}
    assert "label 'y': none" in summary


def test_a_target_keeps_its_rows_without_a_label(read, loans):
    few = loans.assign(balance=-loans.balance, y=loans.y.where(loans.index < 10))
    target = read(loans, target=few)[0].target
    labels = np.concatenate([target.train.labels, target.test.labels])
    assert (len(labels), (labels != UNLABELLED).sum()) == (80, 10)


@pytest.mark.parametrize("role", ["test", "target"])
def test_files_that_do_not_fit_the_source(read, loans, role):
    renamed = loans.assign(balance=-loans.balance).rename(columns={"age": "years"})
    with pytest.raises(DataError, match=r"differ: only the source .* 'age'; only .* has 'years'"):
        read(loans, **{role: renamed})
    assert (
        "age" not in read(loans, drop=["age", "years"], **{role: renamed})[0].source.test.features
    )
    with pytest.raises(DataError, match=r"'payed' is not a class .* The nearest is 'paid'"):
        read(loans, **{role: loans.assign(y="payed")})
    with pytest.raises(DataError, match=r"column 'age'.* 'old' is not a number"):
        read(loans, **{role: loans.assign(age="old")})


def test_a_test_file_needs_labels_and_rows_of_its_own(read, loans, saved):
    with pytest.raises(DataError, match="has no column 'y'"):
        read(loans, test=loans.drop(columns="y"))
    path = saved(loans.to_csv())
    for role in ("test", "target"):
        with pytest.raises(DataError, match=f"`{role}` is the same as `file`"):
            read(path, **{role: path})


def test_labels_may_come_beside_a_frame(read, loans):
    whole = fingerprint(read(loans)[0])
    features = loans.drop(columns="y")
    assert fingerprint(read(loans, label=loans.y)[0]) == whole
    unnamed, _ = read(loans, label=loans.y.to_numpy())
    assert fingerprint(unnamed) == whole
    assert fingerprint(read((features, loans.y.to_numpy()), label=None)[0]) == whole
    with pytest.raises(DataError, match="same index in different orders"):
        read(features, label=loans.y[::-1])
    with pytest.raises(DataError, match="one label for each row"):
        read(features, label=loans.y[1:])


@pytest.fixture
def vectors():
    return np.random.default_rng(0).normal(size=(40, 6)), np.array(["cat", "dog"] * 20)


def test_embeddings_from_a_file_and_from_memory(read, new_rows, vectors, tmp_path):
    x, y = vectors
    np.savez(tmp_path / "a.npz", emb=x, labels=y, ids=np.arange(40))
    np.savez(tmp_path / "b.npz", X=x + 1)
    data, summary = read(tmp_path / "a.npz", label=None, target=tmp_path / "b.npz")
    assert fingerprint(data) == fingerprint(read(x, label=y, target=x + 1)[0])
    assert "40 rows of the shape [6]" in summary
    rows = read(x, label=y, test=(-x[:9], y[:9]))[0].source.test
    np.testing.assert_array_equal(rows.features, -x[:9].astype(np.float32))
    np.testing.assert_array_equal(new_rows(data, tmp_path / "a.npz"), x.astype(np.float32))


def test_an_array_that_a_task_names_makes_a_table(read, new_rows, vectors, tmp_path):
    x, y = vectors
    np.savez(tmp_path / "a.npz", x=x[:, :2], y=y, sex=np.repeat(["f", "m"], 20))
    data, _ = read(tmp_path / "a.npz", needed=["sex"])
    assert list(data.source.train.features) == ["sex", "x0", "x1"]
    np.testing.assert_array_equal(new_rows(data, tmp_path / "a.npz")[["x0", "x1"]], x[:, :2])


def test_bad_arrays_are_refused(read, vectors, tmp_path):
    x, y = vectors
    for arrays, message in [
        ({"x": x, "y": y.astype(object)}, "Python objects"),
        ({"x": x, "z": x, "y": y}, "'x', 'z' could each be the features"),
        ({"x": x, "yy": y}, "no array 'y'. The nearest is 'yy'"),
        ({"x": x, "y": y[1:]}, "one label for each row"),
        ({"x": x * np.where(np.arange(40) == 7, np.inf, 1)[:, None], "y": y}, "infinite.*index 7"),
        ({"x": x[:0], "y": y[:0]}, "no rows"),
    ]:
        np.savez(tmp_path / "a.npz", **arrays)
        with pytest.raises(DataError, match=message):
            read(tmp_path / "a.npz")
    with pytest.raises(DataError, match=r"the shape \[5\].* have \[6\]"):
        read(x, label=y, target=x[:, :5])


def test_inputs_are_cleaned_as_training_rows_were(read, inputs, new_rows, loans):
    text = "Title\n" + loans.to_csv(sep=";", decimal=",", date_format="%d/%m/%Y", index=False)
    data, trained = read(text, header=2, decimal=",")[0], inputs(text, header=2, decimal=",")
    for source in (text, loans, loans.iloc[:, ::-1].to_csv()):
        pd.testing.assert_frame_equal(new_rows(data, source), trained)

    # Alone, this row would be ambiguous twice.
    one = "Owner;AGE;balance;city;opened\nyes;?;1.234; OSLO;02/01/1970\n"
    row = new_rows(data, one).fillna({"age": -1}).iloc[0]
    assert row.tolist() == [-1, 1234, "Oslo", 1, "True"]


def test_inputs_keep_their_rows_and_unseen_categories(read, new_rows):
    data, _ = read("a,b,y\n1,NA,0\n2,EU,1\n")
    rows = new_rows(data, "b,junk,a\nna,inf,1\n,,\n\nAsia,x,3\n?,,\n,,\n")
    np.testing.assert_array_equal(rows.a, [1, np.nan, 3, np.nan])
    assert rows.b.astype(object).fillna("").tolist() == ["NA", "", "Asia", ""]
    assert new_rows(data, "a,b\n").shape == (0, 2)
    with pytest.raises(DataError, match=r"no column 'a'. The nearest is 'aa'"):
        new_rows(data, "aa,b\n1,EU\n")


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("a\n1\n\n3\n\n", [1, np.nan, 3]),
        ("a\n1,5\n2,25\n", [1.5, 2.25]),
        ("a\n-\n1\n", [np.nan, 1]),
        ("q,a\nGood,1\nAverage,2\n", [1, 2]),
        ("q,a\nGood,1\nGood,2\nTotal,3\n", [1, 2]),
        ("a,q\n1,Good\n(5),\n(2 rows),\n", [1, -5]),
        ("q,# a\nGood,1\n", [1]),
        ("q,a\n-,-\nGood,1\n", [1]),
        ("q,a\n-,-\nGood,1\n-,-\nGood,2\n", [np.nan, 1, np.nan, 2]),
        ("q,a\nGood,-\nAverage,1\n", [np.nan, 1]),
        ("q,a\nNovel,-\nAverage,1\n", [np.nan, 1]),
        ("q,a\n?,NA\nGood,1\n", [np.nan, 1]),
    ],
)
def test_no_input_row_is_taken_for_something_else(read, new_rows, text, values):
    data, _ = read("a,q,y\n1,Average,0\n2,Good,1\n" if "q" in text else "a,y\n1,0\n2,1\n")
    np.testing.assert_array_equal(new_rows(data, text).a, values)
