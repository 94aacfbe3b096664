"""Rebuild the bundled MNIST subset. From the root of a checkout:

    python -m plugins.datasets.rebuild_mnist_subset DATA_DIR

DATA_DIR holds MNIST/raw/*.gz. The digest that is printed belongs in dmharness_datasets/files.py.
"""

import hashlib
import io
import lzma
import sys
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .dmharness_datasets import files
from .dmharness_datasets.digits import read_mnist

# As many as keep all bundled data under 3 MB.
SIZES = {"train": 16_000, "test": 2_500}


def stratified_subset(labels: NDArray[np.uint8], size: int) -> NDArray[np.intp]:
    """Evenly spaced rows of each class, in the proportions and the order of the whole."""
    by_class = np.argsort(labels, kind="stable")
    return np.sort(by_class[np.arange(size) * len(labels) // size])


def main(data_dir: Path) -> None:
    whole = read_mnist({file.path: data_dir / file.path for file in files.MNIST})
    subset: dict[str, Any] = {}
    for split, size in SIZES.items():
        rows = stratified_subset(whole[f"{split}_labels"], size)
        for name in (f"{split}_images", f"{split}_labels"):
            subset[name] = whole[name][rows]
    archive = io.BytesIO()
    np.savez(archive, **subset)
    content = lzma.compress(archive.getvalue())
    assert files.MNIST_SUBSET.bundled is not None
    files.MNIST_SUBSET.bundled.write_bytes(content)
    print(hashlib.sha256(content).hexdigest())


if __name__ == "__main__":
    main(Path(sys.argv[1]))
