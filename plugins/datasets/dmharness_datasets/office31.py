"""Office-31: photographs of 31 kinds of office goods, from a shop and from two cameras."""

from collections.abc import Mapping
from pathlib import Path
from typing import ClassVar

import numpy as np
import pandas as pd

from dmharness import Data, Dataset, Domain
from dmharness.data.files import file_digest

from .files import OFFICE31
from .splits import split_domain

DOMAINS = ("amazon", "dslr", "webcam")


class Office31(Dataset):
    """Photographs of office goods from Amazon, a DSLR (the target) and a webcam, for a backbone."""

    name = "office31"
    credit = "Office-31: Saenko, Kulis, Fritz and Darrell (2010)."
    files = (OFFICE31,)
    domains = DOMAINS
    # With so few photographs of each class, a linear head that decays fast does best.
    defaults: ClassVar = {
        "model": {"hidden": (), "layer_norm": False},
        "train": {"weight_decay": 3.0},
    }

    def load(self, paths: Mapping[str, Path]) -> Data:
        folder = paths[OFFICE31.path].absolute()
        files = sorted(folder.glob(str(OFFICE31.pattern)), key=Path.as_posix)
        domains = np.array([file.relative_to(folder).parts[0] for file in files])
        classes, labels = np.unique([file.parent.name for file in files], return_inverse=True)
        # The shop shows some products several times with the same file.
        entities = pd.factorize(np.array([file_digest(file) for file in files]))[0]
        table = pd.DataFrame({"image": [str(file) for file in files]})

        def domain(name: str) -> Domain:
            own = domains == name
            return split_domain(name, table[own], labels[own], entities=entities[own])

        source, target, *others = map(domain, DOMAINS)
        return Data(
            tuple(classes.tolist()), source, target, tuple(others), media={"image": "image"}
        )
