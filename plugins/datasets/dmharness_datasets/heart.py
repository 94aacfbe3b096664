"""Heart disease in four hospitals, which differ in their patients and in what they recorded."""

from collections.abc import Mapping
from pathlib import Path
from typing import ClassVar

import numpy as np
import pandas as pd

from dmharness import Data, Dataset, Domain

from .files import HEART
from .splits import split_domain

COLUMNS = (
    *("age", "sex", "cp", "trestbps", "chol", "fbs", "restecg", "thalach", "exang", "oldpeak"),
    *("slope", "ca", "thal", "num"),
)
CATEGORIES = {
    "sex": {0: "Female", 1: "Male"},
    "cp": {1: "typical angina", 2: "atypical angina", 3: "non-anginal pain", 4: "asymptomatic"},
    "fbs": {0: "no", 1: "yes"},
    "restecg": {0: "normal", 1: "ST-T abnormality", 2: "hypertrophy"},
    "exang": {0: "no", 1: "yes"},
    "slope": {1: "up", 2: "flat", 3: "down"},
    "thal": {3: "normal", 6: "fixed defect", 7: "reversible defect"},
}
NEVER_ZERO = ("trestbps", "chol")
"""A blood pressure or cholesterol of 0 stands for one that was not measured."""


class Heart(Dataset):
    """Heart disease in Cleveland, Hungary (the target), Switzerland and Long Beach."""

    name = "heart"
    credit = (
        "Heart disease: Janosi, Steinbrunn, Pfisterer and Detrano (1989), UCI, "
        "doi:10.24432/C52P4X, CC BY 4.0."
    )
    files = tuple(HEART.values())
    domains = tuple(HEART)
    defaults: ClassVar = {
        "model": {"layer_norm": False},
        "train": {"steps": 300, "batch_size": 128, "weight_decay": 10.0},
    }

    def load(self, paths: Mapping[str, Path]) -> Data:
        source, target, *others = (_hospital(name, paths[f.path]) for name, f in HEART.items())
        return Data(("healthy", "disease"), source, target, tuple(others))


def _hospital(name: str, path: Path) -> Domain:
    table = pd.read_csv(path, names=COLUMNS, na_values="?", dtype=np.float64)
    labels = (table.pop("num") > 0).to_numpy(np.int64)
    for column in NEVER_ZERO:
        table[column] = table[column].mask(table[column] == 0)
    for column, meanings in CATEGORIES.items():
        table[column] = pd.Categorical(table[column].map(meanings), list(meanings.values()))
    return split_domain(name, table, labels, labels, table["sex"].cat.codes)
