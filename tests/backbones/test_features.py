"""Features are computed once, and reach the model as one dense block."""

import pickle
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import torch

from dmharness.backbones import towers
from dmharness.backbones.cache import FeatureCache
from dmharness.backbones.features import embedded_tables
from dmharness.backbones.inference import BatchedTower
from dmharness.errors import UserError
from dmharness.preprocessing.fitting import VECTOR_LENGTH, fit_preprocessor
from dmharness.preprocessing.vectors import Vectors


def test_only_new_items_are_computed(embedder, tiny, reviews, computed):
    first = embedder(tiny / "bert").cached("text", reviews[:20])
    assert computed() == 20
    second = embedder(tiny / "bert").cached("text", reviews[29:9:-1])
    assert computed() == 10
    np.testing.assert_array_equal(second[:9:-1], first[10:])
    np.testing.assert_allclose(first, embedder(tiny / "bert").computed("text", reviews[:20]))


def test_a_photograph_counts_by_its_content(embedder, tiny, photographs, tmp_path, computed):
    red, blue = (str(photographs / name / "0.png") for name in ("red", "blue"))
    vit, copy = embedder(tiny / "vit"), str(tmp_path / "copy.png")
    shutil.copy(red, copy)
    same = vit.cached("image", [red, copy])
    assert computed() == 1
    shutil.copy(blue, copy)
    assert not np.allclose(vit.cached("image", [copy])[0], same[1])


def test_a_backbone_counts_by_its_content(embedder, tiny, copy_of, computed):
    embedder(tiny / "bert").cached("text", ["good"])
    embedder(copy_of("bert")).cached("text", ["good"])
    assert computed() == 1
    embedder(copy_of("bert", {"config.json": {"hidden_act": "relu"}}, "b")).cached("text", ["good"])
    assert computed() == 1


def test_an_interrupted_run_keeps_its_batches(embedder, tiny, reviews, computed, monkeypatch):
    def once(cache, *batch, add=FeatureCache.add):
        add(cache, *batch)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(FeatureCache, "add", once)
        embedder(tiny / "bert").cached("text", reviews[:30])
    before = computed()
    embedder(tiny / "bert").cached("text", reviews[:30])
    assert (before, computed()) == (8, 22)


def test_a_kill_in_the_middle_of_a_write_spoils_nothing(embedder, tiny, reviews, feature_folder):
    before = embedder(tiny / "bert").cached("text", reviews)
    (file,) = feature_folder.iterdir()
    script = f"""if True:
        import os, sqlite3
        database = sqlite3.connect({str(file)!r})
        database.execute("PRAGMA cache_size = 1")
        database.execute("UPDATE features SET vector = zeroblob(4096)")
        os._exit(0)
    """
    intact = file.read_bytes()
    subprocess.run([sys.executable, "-c", script], check=True)
    assert file.read_bytes() != intact
    np.testing.assert_array_equal(embedder(tiny / "bert").cached("text", reviews), before)


def test_two_runs_at_once_get_the_same_features(embedder, tiny, reviews):
    runs = [embedder(tiny / "bert") for _ in range(2)]
    for each in runs:
        each.computed("text", ["Loading changes global settings, so it is done first."])
    with ThreadPoolExecutor(2) as threads:
        asked = reviews, reviews[::-1]
        first, second = threads.map(lambda run, texts: run.cached("text", texts), runs, asked)
    np.testing.assert_array_equal(first, second[::-1])


def test_a_cache_that_cannot_be_used_is_explained(embedder, tiny, feature_folder, monkeypatch):
    embedder(tiny / "bert").cached("text", ["good"])
    (file,) = feature_folder.iterdir()
    file.write_bytes(b"rubbish" * 999)
    with pytest.raises(UserError, match=r"is damaged.*Delete it"):
        embedder(tiny / "bert").cached("text", ["good"])
    monkeypatch.setenv("DMHARNESS_FEATURES", str(file / "inside"))
    with pytest.raises(UserError, match="set DMHARNESS_FEATURES"):
        embedder(tiny / "bert").cached("text", ["good"])


def test_only_a_few_batches_are_decoded_ahead(embedder, tiny, photographs, monkeypatch):
    decoded, read = [], towers.read_photograph
    monkeypatch.setattr(towers, "read_photograph", lambda path: decoded.append(path) or read(path))
    monkeypatch.setattr("loky.cpu_count", lambda: 4)
    tower = BatchedTower(embedder(tiny / "vit").checkpoint, "image", torch.device("cpu"))
    batches = tower.batches([str(file) for file in photographs.glob("*/*")])
    next(batches)
    time.sleep(0.3)
    assert tower.batch_size < len(decoded) <= 2 * tower.batch_size
    batches.close()


@pytest.fixture
def table():
    generator = np.random.default_rng(0)
    matrix = generator.normal(3, np.arange(1, 41), (200, 40)).astype(np.float32)
    frame = pd.DataFrame({"age": generator.normal(size=200), "town": ["a", "b"] * 100})
    return frame.assign(text=Vectors(matrix, np.r_[np.arange(199), -1], (), "text"))


def test_vectors_stay_one_block_beside_the_encoded_columns(table):
    labels, training = np.arange(200) % 2, np.arange(200) < 150
    inputs = fit_preprocessor(table, labels, training)(table)
    plain = table[["age", "town"]]
    np.testing.assert_array_equal(inputs[:, :-40], fit_preprocessor(plain, labels, training)(plain))
    centred = (matrix := table["text"].array.matrix)[:199] - matrix[:150].mean(0)
    expected = centred * VECTOR_LENGTH / np.sqrt(np.square(centred[:150]).sum(1).mean())
    np.testing.assert_allclose(inputs[:199, -40:], expected, atol=1e-5)
    assert not inputs[199, -40:].any()


def test_constant_columns_beside_vectors_are_left_out(table):
    table = table.assign(age=1.0, town="a")
    assert fit_preprocessor(table, np.arange(200) % 2, np.ones(200, bool)).shape == (40,)


def test_rows_of_vectors_share_one_matrix(table):
    joined = pd.concat([table.iloc[150:], table[table["town"] == "b"]], ignore_index=True)
    first, second = (each["text"].array for each in pickle.loads(pickle.dumps([table, joined])))
    assert first.matrix is second.matrix
    np.testing.assert_array_equal(second.values_at(np.array([0, 50]), 40), first.matrix[[150, 1]])
    with pytest.raises(ValueError, match="vector 0"):
        table[["text"]].to_numpy(float)


def test_equal_texts_are_embedded_once_and_blank_ones_never():
    def embed(modality, texts):
        assert texts == ["ab", "c"]
        return np.array([[2.0], [1.0]], np.float32)

    tables = [pd.DataFrame({"t": ["ab", None, "c"]}), pd.DataFrame({"t": [" ", "ab"]}, [7, 3])]
    first, second = embedded_tables(tables, {"t": "text"}, embed)
    found = pd.concat([first, second])["t"].array.values_at(np.arange(5), 1)
    np.testing.assert_array_equal(found[:, 0], [2, np.nan, 1, np.nan, 2])
    assert tables[0]["t"][0] == "ab"
