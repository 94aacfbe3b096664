"""Default of credit card clients in Taiwan: does a client miss the next month's payment?"""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pandas as pd

from dmharness import Data, Dataset

from .files import TAIWAN_CREDIT
from .splits import split_domain, with_categories

CATEGORIES = {
    "sex": {1: "Male", 2: "Female"},
    "education": {1: "graduate school", 2: "university", 3: "high school"},
    "marriage": {1: "married", 2: "single"},
}
"""Any further code is the publisher's `other`, or one that it does not explain."""


class TaiwanCredit(Dataset):
    """Default on a credit card, from six months of bills and payments."""

    name = "taiwan-credit"
    credit = "Default of credit card clients: Yeh and Lien (2009), UCI."
    files = (TAIWAN_CREDIT,)

    def load(self, paths: Mapping[str, Path]) -> Data:
        table = pd.read_csv(paths[TAIWAN_CREDIT.path]).rename(columns=str.lower)
        labels = table.pop("default payment").to_numpy(np.int64)
        for column, meanings in CATEGORIES.items():
            table[column] = [meanings.get(code, "other") for code in table[column]]
        domain = split_domain(self.name, with_categories(table), labels, labels, table["sex"])
        return Data(("no default", "default"), domain)
