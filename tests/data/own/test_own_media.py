import json
import shutil

import numpy as np
import pandas as pd
import pytest
from PIL import Image, ImageFile

from dmharness.data.files import fingerprint
from dmharness.data.own.dataset import own_dataset
from dmharness.data.own.schema import Schema
from dmharness.data.own.sources import plain
from dmharness.data.splitting import hold_out
from dmharness.errors import DataError
from dmharness.preprocessing.fitting import fit_preprocessor

WORDS = "the kettle broke after one week and nobody at this shop would ever answer"


def sentences(count, seed=0):
    generator = np.random.default_rng(seed)
    return [" ".join(generator.choice(WORDS.split(), 8)).capitalize() for _ in range(count)]


def reviews(texts, name="review"):
    rows = np.arange(len(texts))
    return pd.DataFrame({name: texts, "price": rows + 0.5, "y": rows % 2})


def photograph(path, seed, side=80):
    path.parent.mkdir(parents=True, exist_ok=True)
    pixels = np.random.default_rng(seed).integers(256, size=(4, 4, 3), dtype=np.uint8)
    Image.fromarray(pixels).resize((side, side)).save(path)
    return path


@pytest.fixture
def folder(tmp_path):
    for index in range(30):
        photograph(tmp_path / "pets" / ("cat", "dog")[index % 2] / f"{index}.png", index)
    return tmp_path / "pets"


@pytest.fixture
def listing(folder):
    files = sorted(folder.glob("*/*"))
    paths = [file.relative_to(folder.parent).as_posix() for file in files]
    return pd.DataFrame({"photo": paths, "sex": ["F", "M"] * 15, "y": [0] * 15 + [1] * 15})


@pytest.fixture
def embeddable(entry):
    def embeddable(file, **keys):
        dataset = own_dataset("own", entry(file, **keys), (), backbone=True)()
        return dataset.load({}), dataset.summary

    return embeddable


def whole(domain):
    return pd.concat([domain.train.features, domain.test.features])


def predicted(data, source):
    """Read new rows as a saved model does, whose preprocessor saw the backbone's features."""
    rows = data.source.train
    table = rows.features.drop(columns=list(data.media))
    embedded = table.assign(e0=rows.labels * 1.0) if table.shape[1] else np.eye(len(table))
    fitted = fit_preprocessor(embedded, rows.labels, np.ones(len(table), bool))
    schema = Schema.restored(json.loads(json.dumps(data.reading)), fitted, {})
    return pd.DataFrame(schema.features(schema.open(plain(source))))


def test_a_folder_becomes_paths_and_no_pixel_is_read(embeddable, folder, monkeypatch):
    for role in ("test", "target"):
        for index in range(10):
            inner = "cat" if role == "test" else "."
            photograph(folder.parent / role / inner / f"{index}.jpg", [len(role), index])
    monkeypatch.setattr(ImageFile.ImageFile, "load", pytest.fail)
    further = {role: folder.parent / role for role in ("test", "target")}
    data, summary = embeddable(folder, label=None, **further)
    assert (data.media, data.classes) == ({"image": "image"}, ("cat", "dog"))
    train = data.source.train
    assert train.features["image"].tolist() == [str(f) for f in sorted(folder.glob("*/*"))]
    assert train.labels.tolist() == [0] * 15 + [1] * 15
    assert set(data.source.test.features["image"]) == set(map(str, further["test"].glob("*/*")))
    assert set(whole(data.target)["image"]) == set(map(str, further["target"].iterdir()))
    assert "photographs, for the backbone" in summary


def test_large_pictures_are_not_shrunk_unasked(read, embeddable, folder):
    with pytest.raises(DataError, match=r"80 x 80 pixels.*backbone: .*`image_size: 32`"):
        read(folder, label=None)
    assert read(folder, label=None, image_size=8)[0].source.test.features.shape[1:] == (3, 8, 8)
    with pytest.raises(DataError, match="`image_size` has no effect, because the backbone"):
        embeddable(folder, label=None, image_size=8)
    for index, file in enumerate(sorted(folder.glob("*/*"))[1:]):
        photograph(file, 100 + index, side=20)
    assert "up to 80 pixels a side, and are resized to 32 x 32" in read(folder, label=None)[1]


@pytest.mark.parametrize("slash", ["/", "\\"])
def test_paths_start_from_the_tables_file(embeddable, listing, tmp_path, slash):
    data, _ = embeddable(listing.to_csv(index=False).replace("/", slash))
    assert data.media == {"photo": "image"}
    assert set(whole(data.source)["photo"]) == {str(tmp_path / path) for path in listing["photo"]}
    assert list(data.source.train.features["sex"].cat.categories) == ["F", "M"]


@pytest.mark.parametrize(
    ("cell", "cause"),
    [
        ("pets/cat/gone.png", "line 5, column 'photo': 'pets/cat/gone.png' is not a file"),
        ("", "line 5, column 'photo'.* every row needs a photograph"),
        ("file.csv", "file.csv is damaged, or is in a format that is not read"),
    ],
)
def test_a_row_without_its_photograph_is_an_error(embeddable, listing, cell, cause):
    listing.loc[3, "photo"] = cell
    with pytest.raises(DataError, match=cause):
        embeddable(listing.to_csv(index=False))


def test_paths_may_be_objects_or_a_pandas_category(embeddable, listing, tmp_path):
    files = [tmp_path / path for path in listing["photo"]]
    for column in (files, pd.Categorical([*map(str, files)])):
        data, _ = embeddable(listing.assign(photo=column))
        assert set(whole(data.source)["photo"]) == set(map(str, files))


def test_without_a_backbone_media_are_left_out(read, listing):
    table = listing.assign(review=sentences(30), tag=["a", "b", "c"] * 10)
    data, summary = read(table.to_csv(index=False), kinds={"tag": "text"})
    assert (list(data.source.train.features), data.media) == (["sex"], {})
    assert summary.count("`model: {backbone: ...}`") == 3


@pytest.mark.parametrize("name", ["review", "subject", "email", "patient_name"])
@pytest.mark.parametrize("form", ["csv", "frame"])
def test_text_is_kept_as_written(embeddable, name, form):
    odd = ["NA", "007", "1,5", " SO Bad. ", 'two\nlines, "quoted"', "so bad", "1e3"]
    table = reviews(pd.Series([*odd, np.nan, *sentences(40)], dtype=object), name)
    data, summary = embeddable(table.to_csv(index=False, quoting=1) if form == "csv" else table)
    assert data.media == {name: "text"}
    assert whole(data.source).sort_values("price")[name].tolist() == [*odd, "", *sentences(40)]
    assert "free text, for the backbone, 1 missing" in summary


def test_names_and_categories_are_not_text_unless_stated(embeddable):
    table = reviews(sentences(120)).assign(
        customer_name=[f"Ann Lee{chr(97 + i % 24)}{chr(97 + i // 24)}" for i in range(120)],
        job=sentences(4) * 30,
        link=[f"https://example.org/{index}.jpg" for index in range(120)],
    )
    data, _ = embeddable(table)
    assert list(data.source.train.features) == ["job", "price", "review"]
    assert data.media == {"review": "text"}
    data, _ = embeddable(table, kinds={"customer_name": "text", "review": "categorical"})
    assert data.media == {"customer_name": "text"}


def assert_stay_together(domain, key):
    train, test = (rows.features.apply(key, axis=1) for rows in (domain.train, domain.test))
    assert len(test)
    assert not set(train) & set(test)
    for seed in range(3):
        held_out = hold_out(domain.train, domain.train.labels, 0.2, seed)
        assert held_out.any()
        assert not set(train[held_out]) & set(train[~held_out])


def test_repeated_texts_stay_on_one_side(embeddable):
    texts = sentences(40)
    data, _ = embeddable(reviews([*texts, *texts, *map(str.lower, texts)]))
    assert len(whole(data.source)) == 120
    assert_stay_together(data.source, lambda row: row["review"].lower())


def test_common_titles_and_stock_phrases_tie_nothing(embeddable):
    bodies = [*sentences(60) * 2, *["Nothing was written about this product"] * 30, *[""] * 10]
    table = reviews(bodies).assign(title=[f"Title {index % 7}" for index in range(160)])
    data, summary = embeddable(table, kinds={"title": "text"})
    assert np.bincount(data.source.train.entities).max() <= 5
    assert "30 rows have a very common 'review'" in summary
    train, test = (set(rows.features["review"]) for rows in (data.source.train, data.source.test))
    assert not train & test & set(bodies[:60])


def test_identical_files_stay_on_one_side(embeddable, folder):
    for file in list(folder.glob("*/*")):
        shutil.copy(file, file.with_stem(f"{file.stem}_again"))
    data, _ = embeddable(folder, label=None)
    assert len(whole(data.source)) == 60
    assert_stay_together(data.source, lambda row: row["image"].replace("_again", ""))


def test_a_test_file_loses_the_texts_that_were_trained_on(embeddable):
    test = reviews([*sentences(3), *sentences(20, seed=1)]).assign(price=-1.0)
    data, summary = embeddable(reviews(sentences(40)), test=test)
    assert data.source.test.features["review"].tolist() == sentences(20, seed=1)
    assert "No score rests on 3 rows" in summary


def test_the_last_texts_of_a_target_are_no_footnotes(embeddable):
    target = pd.DataFrame({"review": sentences(30, seed=1), "y": None}).to_csv(index=False)
    data, _ = embeddable(reviews(sentences(40)).drop(columns="price"), target=target)
    assert set(whole(data.target)["review"]) == set(sentences(30, seed=1))


def test_the_fingerprint_follows_the_content_of_photographs(embeddable, folder):
    first = fingerprint(embeddable(folder, label=None)[0])
    moved = folder.rename(folder.with_name("moved"))
    assert fingerprint(embeddable(moved, label=None)[0]) == first
    photograph(moved / "cat" / "0.png", 99)
    assert fingerprint(embeddable(moved, label=None)[0]) != first


def test_new_photographs_in_every_form(embeddable, folder, listing, saved, monkeypatch):
    data, _ = embeddable(listing.drop(columns="sex").to_csv(index=False))
    files = sorted(folder.glob("*/*"))
    table, expected = saved(listing.to_csv(index=False), "new.csv"), [str(f) for f in files]
    for source in (folder, table, files, np.array(expected), pd.Series(expected, name="other")):
        assert predicted(data, source).to_dict("list") == {"photo": expected}
    assert predicted(data, files[0])["photo"].tolist() == expected[:1]
    monkeypatch.chdir(folder.parent)
    assert predicted(data, listing)["photo"].tolist() == expected
    with pytest.raises(DataError, match="no column 'sex'"):
        predicted(embeddable(listing)[0], folder)


def test_new_texts_in_every_form(embeddable, saved):
    texts = ["12", "Fine, I think", "Average"]
    alone, _ = embeddable(reviews(sentences(40)).drop(columns="price"))
    table = pd.DataFrame({"Review": texts, "price": [1.0, 2.0, None]})
    file = saved(table.to_csv(index=False), "new.csv")
    for source in (texts, table, file):
        assert predicted(alone, source).to_dict("list") == {"review": texts}
    beside, _ = embeddable(reviews(sentences(40)))
    assert predicted(beside, file).equals(table.rename(columns=str.lower))
    with pytest.raises(DataError, match="no column 'review'"):
        predicted(beside, texts)
