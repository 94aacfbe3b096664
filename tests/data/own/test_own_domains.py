"""Test and target rows, arrays and images, and inputs for a saved model."""

import json

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from dmharness.contracts.data import UNLABELLED
from dmharness.data.files import fingerprint
from dmharness.data.own.inputs import read_array_inputs, read_table_inputs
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
    target = read(loans, target=loans.assign(y=loans.y.where(loans.index < 10)))[0].target
    labels = np.concatenate([target.train.labels, target.test.labels])
    assert (len(labels), (labels != UNLABELLED).sum()) == (80, 10)


@pytest.mark.parametrize("role", ["test", "target"])
def test_files_that_do_not_fit_the_source(read, loans, role):
    renamed = loans.rename(columns={"age": "years"})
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


def test_embeddings_from_a_file_and_from_memory(read, vectors, tmp_path):
    x, y = vectors
    np.savez(tmp_path / "a.npz", emb=x, labels=y, ids=np.arange(40))
    np.savez(tmp_path / "b.npz", X=x + 1)
    data, summary = read(tmp_path / "a.npz", label=None, target=tmp_path / "b.npz")
    assert fingerprint(data) == fingerprint(read(x, label=y, target=x + 1)[0])
    assert "40 rows of the shape [6]" in summary
    rows = read(x, label=y, test=(x[:9], y[:9]))[0].source.test
    np.testing.assert_array_equal(rows.features, x[:9].astype(np.float32))
    inputs, names = read_array_inputs(tmp_path / "a.npz", (6,), data.reading)
    np.testing.assert_array_equal(inputs, x.astype(np.float32))
    assert names is None


def test_an_array_that_a_task_names_makes_a_table(read, vectors, tmp_path):
    x, y = vectors
    np.savez(tmp_path / "a.npz", x=x[:, :2], y=y, sex=np.repeat(["f", "m"], 20))
    data, _ = read(tmp_path / "a.npz", needed=["sex"])
    assert list(data.source.train.features) == ["sex", "x0", "x1"]
    inputs = read_table_inputs(x[:, :2], {"x0": None, "x1": None}, data.reading)
    np.testing.assert_array_equal(inputs, x[:, :2])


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


@pytest.fixture
def pixels(tmp_path):
    pixels = np.random.default_rng(0).integers(256, size=(10, 8, 6, 3), dtype=np.uint8)
    for index, image in enumerate(pixels):
        for folder in (tmp_path / "pets" / ("cat" if index < 5 else "dog"), tmp_path / "new"):
            folder.mkdir(parents=True, exist_ok=True)
            Image.fromarray(image).save(folder / f"{index}.png")
    (tmp_path / "pets" / "cat" / "._0.png").write_text("what macOS leaves")
    return pixels


def test_an_image_folder_gives_the_pixels_of_its_files(read, pixels, tmp_path):
    data, _ = read(tmp_path / "pets", label=None, target=tmp_path / "new")
    same, _ = read(pixels, label=np.repeat(["cat", "dog"], 5), target=pixels.copy())
    assert fingerprint(data) == fingerprint(same)
    inputs, names = read_array_inputs(tmp_path / "new", (3, 8, 6))
    np.testing.assert_allclose(inputs, pixels.transpose(0, 3, 1, 2) / 255, atol=1e-7)
    assert names == [f"{index}.png" for index in range(10)]


def test_images_of_other_sizes_and_depths(read, pixels, tmp_path):
    Image.fromarray(np.full((90, 70), 257 * 51, np.uint16)).save(tmp_path / "pets/dog/deep.png")
    assert read(tmp_path / "pets")[0].source.train.features.shape[1:] == (3, 32, 32)
    np.testing.assert_allclose(read_array_inputs(tmp_path / "pets", (1, 4, 4))[0][-1], 0.2)


def test_bad_images_are_refused(read, pixels, tmp_path):
    with pytest.raises(DataError, match="a subfolder for each class"):
        read(tmp_path / "new")
    (tmp_path / "pets/dog/bad.ppm").write_bytes(b"P5 9000 9000 255 ")
    with pytest.raises(DataError, match=r"dog/bad.ppm has 81,000,000 pixels"):
        read(tmp_path / "pets")
    (tmp_path / "pets/dog/bad.ppm").write_bytes(b"P5 8 8 255 ")
    with pytest.raises(DataError, match=r"dog/bad.ppm is damaged"):
        read(tmp_path / "pets")
    (tmp_path / "split").mkdir()
    (tmp_path / "pets").rename(tmp_path / "split/train")
    with pytest.raises(DataError, match="are splits, not classes"):
        read(tmp_path / "split")


def test_inputs_are_cleaned_as_training_rows_were(read, loans, saved):
    text = "Title\n" + loans.to_csv(sep=";", decimal=",", date_format="%d/%m/%Y", index=False)
    data, _ = read(text, test=text, header=2, decimal=",")
    trained = data.source.train.features
    columns = {
        n: list(c.cat.categories) if c.dtype == "category" else None for n, c in trained.items()
    }
    reading = json.loads(json.dumps(data.reading))
    for source in (saved(text), loans, saved(loans.iloc[:, ::-1].to_csv(), "other.csv")):
        pd.testing.assert_frame_equal(read_table_inputs(source, columns, reading), trained)

    # Alone, this row would be ambiguous twice.
    one = saved("Owner;AGE;balance;city;opened\nyes;?;1.234; OSLO;02/01/1970\n")
    row = read_table_inputs(one, columns, reading).fillna({"age": -1}).iloc[0]
    assert row.tolist() == [-1, 1234, "Oslo", 1, "True"]


def test_inputs_keep_their_rows_and_unseen_categories(saved):
    columns = {"a": None, "b": ["NA", "EU"]}
    inputs = read_table_inputs(saved("b,junk,a\nna,inf,1\n,,\n\nAsia,x,3\n?,,\n,,\n"), columns)
    np.testing.assert_array_equal(inputs.a, [1, np.nan, 3, np.nan])
    assert inputs.b.astype(object).fillna("").tolist() == ["NA", "", "Asia", ""]
    assert read_table_inputs(saved("a,b\n"), columns).shape == (0, 2)
    with pytest.raises(DataError, match=r"no column 'a'. The nearest is 'aa'"):
        read_table_inputs(saved("aa,b\n1,EU\n"), columns)


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("a\n1\n\n3\n\n", [1, np.nan, 3]),
        ("a\n1,5\n2,25\n", [1.5, 2.25]),
        ("q,a\nGood,1\nAverage,2\n", [1, 2]),
        ("q,a\nGood,1\nGood,2\nTotal,3\n", [1, 2]),
        ("a,q\n1,Good\n(5),\n(2 rows),\n", [1, -5]),
        ("q,# a\nGood,1\n", [1]),
    ],
)
def test_no_input_row_is_taken_for_something_else(saved, text, values):
    columns = {"a": None} | ({"q": ["Average", "Good"]} if "q" in text else {})
    np.testing.assert_array_equal(read_table_inputs(saved(text), columns).a, values)


def test_new_rows_keep_the_unit_of_training(read, saved):
    data, _ = read("w,y\n5 kg,0\n7 kg,1\n")
    columns = {"w": None}
    assert read_table_inputs(saved("W\n6 KG\n8\n"), columns, data.reading).w.tolist() == [6, 8]
    with pytest.raises(DataError, match="'6 lbs' is not in the unit of the training data, 'kg'"):
        read_table_inputs(saved("W\n6 lbs\n"), columns, data.reading)
