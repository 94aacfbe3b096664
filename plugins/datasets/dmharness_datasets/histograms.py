"""Datasets of four domains each, whose rows are histograms of words or of visual words."""

from collections.abc import Mapping
from pathlib import Path
from typing import ClassVar

import numpy as np

from dmharness import Data, DataFile, Dataset, Domain

from .files import AMAZON, OFFICE_CALTECH
from .splits import split_domain

OBJECTS = (
    *("backpack", "bike", "calculator", "headphones", "keyboard", "laptop", "monitor", "mouse"),
    *("mug", "projector"),
)


class OfficeCaltech(Dataset):
    """SURF features of ten objects, from Amazon, Caltech (the target), a DSLR and a webcam."""

    name = "office-caltech"
    credit = (
        "Office-Caltech10 SURF: Gong, Shi, Sha and Grauman (2012), from Saenko et al. (2010) "
        "and Griffin et al. (2007)."
    )
    files = tuple(OFFICE_CALTECH.values())
    domains = tuple(OFFICE_CALTECH)
    defaults: ClassVar = {
        "model": {"layer_norm": False},
        "train": {"steps": 400, "batch_size": 128, "weight_decay": 3.0},
    }

    def load(self, paths: Mapping[str, Path]) -> Data:
        return _data(OBJECTS, OFFICE_CALTECH, paths, first_label=1)


class Amazon(Dataset):
    """Sentiment in reviews of books, kitchenware (the target), DVDs and electronics."""

    name = "amazon"
    credit = "Amazon reviews: Blitzer, Dredze and Pereira (2007); Chen et al. (2012)."
    files = tuple(AMAZON.values())
    domains = tuple(AMAZON)
    defaults: ClassVar = {
        "model": {"layer_norm": False},
        "train": {"steps": 400, "batch_size": 128, "weight_decay": 10.0},
    }

    def load(self, paths: Mapping[str, Path]) -> Data:
        return _data(("negative", "positive"), AMAZON, paths, first_label=0)


def _data(
    classes: tuple[str, ...],
    files: Mapping[str, DataFile],
    paths: Mapping[str, Path],
    first_label: int,
) -> Data:
    source, target, *others = (
        _domain(name, paths[file.path], first_label) for name, file in files.items()
    )
    return Data(classes, source, target, tuple(others))


def _domain(name: str, path: Path, first_label: int) -> Domain:
    """Each row becomes the roots of its shares, which no other row and no domain can affect.

    Shares remove the length of a text or the size of an image, and roots keep the most common
    words from deciding every distance.
    """
    from scipy.io import loadmat
    from sklearn.preprocessing import normalize

    content = loadmat(path)
    features = np.sqrt(normalize(content["fts"].astype(np.float64), norm="l1"))
    labels = content["labels"].ravel().astype(np.int64) - first_label
    return split_domain(name, np.ascontiguousarray(features, np.float32), labels)
