"""Where each file comes from, and its digest."""

from pathlib import Path

from dmharness.contracts.data import DataFile


def _bundled(name: str, sha256: str) -> DataFile:
    return DataFile(name, sha256, bundled=Path(__file__).parent / "bundled" / name)


def _mnist(name: str, sha256: str) -> DataFile:
    url = f"https://ossci-datasets.s3.amazonaws.com/mnist/{name}"
    return DataFile(f"MNIST/raw/{name}", sha256, url)


def _usps(name: str, sha256: str, rebuilt: str) -> DataFile:
    url = f"https://www.csie.ntu.edu.tw/~cjlin/libsvmtools/datasets/multiclass/{name}"
    description = "rebuilt from the ESL zip-code images; not byte-identical with LIBSVM's file"
    return DataFile(name, sha256, url, other_copies={rebuilt: description})


ADULT_TRAIN = _bundled(
    "adult.data.bz2", "c1d56183a7321d3e2e1b3c91df6b7665a4161e7dadeb26fdef28313f5305bdc6"
)
ADULT_TEST = _bundled(
    "adult.test.bz2", "822b0f708ffe3bfc5ea141f8775584a1e44c0fb940a392b1869d09139b5b32b5"
)
MNIST_SUBSET = _bundled(
    "mnist-subset.npz.xz", "4d94787326cea491c192b4a98b4fd0da074748d0c469bf1a32cb62daf02fce61"
)

MNIST_TRAIN_IMAGES = _mnist(
    "train-images-idx3-ubyte.gz", "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609"
)
MNIST_TRAIN_LABELS = _mnist(
    "train-labels-idx1-ubyte.gz", "3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c"
)
MNIST_TEST_IMAGES = _mnist(
    "t10k-images-idx3-ubyte.gz", "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6"
)
MNIST_TEST_LABELS = _mnist(
    "t10k-labels-idx1-ubyte.gz", "f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6"
)
MNIST = (MNIST_TRAIN_IMAGES, MNIST_TRAIN_LABELS, MNIST_TEST_IMAGES, MNIST_TEST_LABELS)

USPS_TRAIN = _usps(
    "usps.bz2",
    "3771e9dd6ba685185f89867b6e249233dd74652389f263963b3b741e994b034f",
    rebuilt="caec874fbcdcd11751576c8579376130f7555dd1ce150bc52e7a9727e4172409",
)
USPS_TEST = _usps(
    "usps.t.bz2",
    "a9c0164e797d60142a50604917f0baa604f326e9a689698763793fa5d12ffc4e",
    rebuilt="70ea41a0f9d2d701cfbc6c6111f7385a82c38d7b9354b365161aa38c587b2da8",
)
