"""UCI Adult: does a person earn more than 50,000 dollars a year?"""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pandas as pd

from dmharness.contracts.data import Data, Dataset, Domain, Rows

from .files import ADULT_TEST, ADULT_TRAIN

COLUMNS = (
    *("age", "workclass", "fnlwgt", "education", "education-num", "marital-status", "occupation"),
    *("relationship", "race", "sex", "capital-gain", "capital-loss", "hours-per-week"),
    *("native-country", "income"),
)
CLASSES = ("<=50K", ">50K")


class Adult(Dataset):
    """The official split, with `?` as a category and without the census weight `fnlwgt`."""

    name = "adult"
    credit = "Adult: Becker and Kohavi (1996), UCI, doi:10.24432/C5XW20, CC BY 4.0."
    files = (ADULT_TRAIN, ADULT_TEST)

    def load(self, paths: Mapping[str, Path]) -> Data:
        train, test = _read(paths[ADULT_TRAIN.path]), _read(paths[ADULT_TEST.path])
        return Data(CLASSES, Domain(self.name, train, test))


def _read(path: Path) -> Rows:
    # The test file opens with a line that starts with "|", and its labels end in a full stop.
    table = pd.read_csv(path, names=COLUMNS, skipinitialspace=True, comment="|", na_filter=False)
    labels = table["income"].str.removesuffix(".").map(CLASSES.index).to_numpy(np.int64)
    features = table.drop(columns=["fnlwgt", "income"])
    text = features.select_dtypes(exclude="number").columns
    return Rows(features.astype(dict.fromkeys(text, "category")), labels)
