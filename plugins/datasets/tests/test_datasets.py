import bz2
import gzip
import hashlib
import struct

import numpy as np
import pytest
from dmharness.plugins.datasets.dmharness_datasets import (
    Adult,
    MnistToDigits,
    MnistToUsps,
    UspsToMnist,
    files,
)
from sklearn.datasets import load_digits
from sklearn.neighbors import NearestCentroid
from torchvision.datasets import MNIST, USPS

from dmharness.data.files import load_datasets


def load_offline(dataset):
    return load_datasets([dataset], None, pytest.fail)[dataset.name].data


@pytest.fixture(scope="module")
def adult():
    return load_offline(Adult)


@pytest.fixture(scope="module")
def digits():
    return load_offline(MnistToDigits)


@pytest.mark.parametrize(
    ("file", "sha256"),
    [
        (files.ADULT_TRAIN, "5b00264637dbfec36bdeaab5676b0b309ff9eb788d63554ca0a249491c86603d"),
        (files.ADULT_TEST, "a2a9044bc167a35b2361efbabec64e89d69ce82d9790d2980119aac5fd7e9c05"),
    ],
)
def test_adult_unpacks_to_the_publishers_bytes(file, sha256):
    assert hashlib.sha256(bz2.decompress(file.bundled.read_bytes())).hexdigest() == sha256


def test_adult_has_the_official_split_and_labels(adult):
    assert adult.classes == ("<=50K", ">50K")
    assert np.bincount(adult.source.train.labels).tolist() == [24_720, 7_841]
    assert np.bincount(adult.source.test.labels).tolist() == [12_435, 3_846]


def test_adult_columns(adult):
    train, test = adult.source.train.features, adult.source.test.features
    numeric = ["age", "education-num", "capital-gain", "capital-loss", "hours-per-week"]
    assert list(test.select_dtypes("number")) == numeric
    assert test.shape[1] == len(numeric) + test.select_dtypes("category").shape[1] == 13
    assert list(test["sex"].cat.categories) == ["Female", "Male"]
    assert test.loc[0, ["age", "race"]].tolist() == [25, "Black"]
    assert train.dtypes.equals(test.dtypes)
    assert [(table == "?").any(axis=1).sum() for table in (train, test)] == [2_399, 1_221]


def test_the_digit_splits_are_stratified_images(digits):
    splits = [rows for d in (digits.source, digits.target) for rows in (d.train, d.test)]
    assert [len(rows.labels) for rows in splits] == [16_000, 2_500, 1_198, 599]
    for rows in splits:
        assert rows.features.shape == (len(rows.labels), 1, 16, 16)
        assert (rows.features.dtype, rows.labels.dtype) == (np.float32, np.int64)
        assert (rows.features.min(), rows.features.max()) == (0, pytest.approx(1))
    mnist = np.array([5923, 6742, 5958, 6131, 5842, 5421, 5918, 6265, 5851, 5949])
    assert np.bincount(splits[0].labels) == pytest.approx(mnist * 16 / 60, abs=1)
    assert np.bincount(splits[3].labels) == pytest.approx(
        np.bincount(load_digits().target) / 3, abs=1
    )


@pytest.mark.filterwarnings("ignore:self.within_class_std_dev_")
@pytest.mark.parametrize("side", ["source", "target"])
def test_digit_labels_fit_their_images_and_splits_do_not_overlap(digits, side):
    domain = getattr(digits, side)
    train, test = (rows.features.reshape(-1, 256) for rows in (domain.train, domain.test))
    assert NearestCentroid().fit(train, domain.train.labels).score(test, domain.test.labels) > 0.75
    assert not {row.tobytes() for row in train} & {row.tobytes() for row in test}


def test_downloads_are_the_files_that_torchvision_uses():
    expected = {f"https://ossci-datasets.s3.amazonaws.com/mnist/{n}" for n, _ in MNIST.resources}
    expected |= {url for url, _, _ in USPS.split_list.values()}
    assert {file.url for file in MnistToUsps.files} == expected


def test_mnist_usps_reads_the_publishers_formats(tmp_path):
    def idx(array):
        header = struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape)
        return gzip.compress(header + array.astype(np.uint8).tobytes())

    def libsvm(label, value):
        pixels = " ".join(f"{index}:{value}" for index in range(1, 257))
        return bz2.compress(f"{label} {pixels}\n".encode())

    stripes, corner = np.zeros((2, 1, 28, 28))
    stripes[..., ::2] = corner[:, :7, :14] = 255
    made_up = (idx(stripes), idx(np.array([3])), idx(corner), idx(np.array([7])))
    made_up += (libsvm(1, -1.0), libsvm(10, 1.0))
    # Some files may lie in the data folder and others in the cache.
    paths = {f.path: tmp_path / str(n) / f.path for n, f in enumerate(MnistToUsps.files)}
    for path, content in zip(paths.values(), made_up, strict=True):
        path.parent.mkdir(parents=True)
        path.write_bytes(content)

    data = MnistToUsps().load(paths)

    splits = [rows for d in (data.source, data.target) for rows in (d.train, d.test)]
    assert [rows.labels.tolist() for rows in splits] == [[3], [7], [0], [9]]
    stripes, corner, blank, full = (rows.features[0, 0] for rows in splits)
    assert stripes[:, 1:-1] == pytest.approx(0.5, abs=0.1), "antialiased"
    assert corner[:3, :7] == pytest.approx(1)
    assert corner.mean() == pytest.approx(1 / 8, abs=0.01), "resized whole, not cropped"
    assert (blank.max(), full.min()) == (0, 1)
    back = UspsToMnist().load(paths)
    assert [(d.name, d.test.labels[0]) for d in back.domains] == [("usps", 9), ("mnist", 7)]
    assert {path for path in tmp_path.rglob("*") if path.is_file()} == set(paths.values())
