"""Pairs of handwritten-digit domains, all at 16x16."""

import gzip
import io
import lzma
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

from dmharness import Data, Dataset, Domain, Rows

from . import files
from .splits import every_nth

SIDE = 16
CLASSES = tuple("0123456789")
MNIST_CREDIT = "MNIST: LeCun, Cortes and Burges, derived from NIST data, CC BY-SA 3.0."


class MnistToUsps(Dataset):
    """MNIST to USPS, each with its publisher's test split."""

    name = "mnist-usps"
    credit = f"{MNIST_CREDIT} USPS: Hull (1994) and Le Cun et al. (1990), through LIBSVM."
    files = (*files.MNIST, files.USPS_TRAIN, files.USPS_TEST)
    domains = ("mnist", "usps")

    def load(self, paths: Mapping[str, Path]) -> Data:
        return Data(CLASSES, _mnist(read_mnist(paths)), _usps(paths))


class UspsToMnist(MnistToUsps):
    """USPS to MNIST: the harder direction, with far fewer labelled images."""

    name = "usps-mnist"

    def load(self, paths: Mapping[str, Path]) -> Data:
        return Data(CLASSES, _usps(paths), _mnist(read_mnist(paths)))


class MnistToDigits(Dataset):
    """A bundled subset of MNIST to scikit-learn's 8x8 digits. It needs no download."""

    name = "mnist-digits"
    credit = (
        f"{MNIST_CREDIT} Digits: Alpaydin and Kaynak, Optical Recognition of Handwritten Digits, "
        "UCI, through scikit-learn."
    )
    files = (files.MNIST_SUBSET,)
    domains = ("mnist", "digits")

    def load(self, paths: Mapping[str, Path]) -> Data:
        archive = lzma.decompress(paths[files.MNIST_SUBSET.path].read_bytes())
        return Data(CLASSES, _mnist(np.load(io.BytesIO(archive))), _digits())


def read_mnist(paths: Mapping[str, Path]) -> dict[str, NDArray[np.uint8]]:
    """Read MNIST's four arrays. torchvision would need them unpacked, in a writable folder."""
    return {
        "train_images": _read_idx(paths[files.MNIST_TRAIN_IMAGES.path]),
        "train_labels": _read_idx(paths[files.MNIST_TRAIN_LABELS.path]),
        "test_images": _read_idx(paths[files.MNIST_TEST_IMAGES.path]),
        "test_labels": _read_idx(paths[files.MNIST_TEST_LABELS.path]),
    }


def _read_idx(path: Path) -> NDArray[np.uint8]:
    content = gzip.decompress(path.read_bytes())
    dimensions = content[3]
    shape = np.frombuffer(content, ">u4", count=dimensions, offset=4)
    return np.frombuffer(content, np.uint8, offset=4 + 4 * dimensions).reshape(tuple(shape))


def _mnist(arrays: Mapping[str, NDArray[np.uint8]]) -> Domain:
    train, test = (
        _rows(arrays[f"{split}_images"], arrays[f"{split}_labels"], full_ink=255)
        for split in ("train", "test")
    )
    return Domain("mnist", train, test)


def _usps(paths: Mapping[str, Path]) -> Domain:
    from torchvision.datasets import USPS

    train = USPS(paths[files.USPS_TRAIN.path].parent, train=True)
    test = USPS(paths[files.USPS_TEST.path].parent, train=False)
    return Domain("usps", *(_rows(s.data, s.targets, full_ink=255) for s in (train, test)))


def _digits() -> Domain:
    from sklearn.datasets import load_digits

    digits = load_digits()
    held_out = every_nth(3, digits.target)
    train, test = (
        _rows(digits.images[part], digits.target[part], full_ink=16)
        for part in (~held_out, held_out)
    )
    return Domain("digits", train, test)


def _rows(images: NDArray[Any], labels: ArrayLike, full_ink: int) -> Rows:
    """Resize each image whole. Cropping to the digit would do much of the adaptation by hand."""
    from torchvision.transforms.functional import resize

    pixels = torch.from_numpy(images.astype(np.float32)).unsqueeze(1).div_(full_ink)
    resized = resize(pixels, [SIDE, SIDE], antialias=True).clamp_(0, 1)
    return Rows(resized.numpy(), np.asarray(labels, np.int64))
