"""Statlog German credit: is an applicant a good risk?"""

from collections.abc import Mapping
from pathlib import Path
from typing import ClassVar

import numpy as np
import pandas as pd

from dmharness.contracts.data import Data, Dataset

from .files import GERMAN
from .splits import split_domain, with_categories

COLUMNS = (
    *("checking_account", "months", "credit_history", "purpose", "amount", "savings"),
    *("employed_since", "instalment_rate", "personal_status", "other_debtors", "resident_since"),
    *("property", "age", "other_instalments", "housing", "existing_credits", "job"),
    *("dependants", "telephone", "foreign_worker", "credit"),
)
WOMEN = ("A92", "A95")
GOOD = 1


class German(Dataset):
    """Credit risk, with `sex` and `age_group` in place of the columns that spell them out."""

    name = "german"
    credit = "German credit: Hofmann (1994), UCI, doi:10.24432/C5NC77, CC BY 4.0."
    files = (GERMAN,)
    defaults: ClassVar = {"train": {"steps": 300, "batch_size": 128, "weight_decay": 10.0}}

    def load(self, paths: Mapping[str, Path]) -> Data:
        table = pd.read_csv(paths[GERMAN.path], sep=" ", names=COLUMNS)
        labels = (table.pop("credit") == GOOD).to_numpy(np.int64)
        sex = np.where(table.pop("personal_status").isin(WOMEN), "Female", "Male")
        age_group = np.where(table.pop("age") > 25, "over 25", "25 or under")
        features = with_categories(table.assign(sex=sex, age_group=age_group))
        domain = split_domain(self.name, features, labels, labels, sex, age_group)
        return Data(("bad", "good"), domain)
