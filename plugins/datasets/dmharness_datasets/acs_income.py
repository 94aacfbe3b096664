"""ACSIncome: does a working adult in the 2018 American Community Survey earn over $50,000?"""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pandas as pd

from dmharness import Data, Dataset, Domain

from .files import ACS_INCOME
from .splits import split_domain

QUANTITIES = {"AGEP": "age", "WKHP": "hours_per_week"}
CODES = {
    "COW": "class_of_worker",
    "SCHL": "education",
    "MAR": "marital_status",
    "OCCP": "occupation",
    "POBP": "birthplace",
    "RELP": "relationship",
}
SEXES = {1: "Male", 2: "Female"}
RACES = {1: "White", 2: "Black", 6: "Asian", 9: "Two or more"}
RACES |= dict.fromkeys((3, 4, 5, 7, 8), "Other")
"""In most states, each of the four codes for indigenous peoples has too few rows to be split."""


class AcsIncome(Dataset):
    """Income in Maryland, Mississippi (the target) and fourteen further states."""

    name = "acs-income"
    credit = (
        "ACSIncome: Ding, Hardt, Miller and Schmidt (2021), from the US Census Bureau's 2018 "
        "American Community Survey."
    )
    files = tuple(ACS_INCOME.values())
    domains = tuple(ACS_INCOME)

    def load(self, paths: Mapping[str, Path]) -> Data:
        # The states are joined first, so that a category has the same code in all of them.
        table = pd.concat({state: pd.read_csv(paths[f.path]) for state, f in ACS_INCOME.items()})
        features = table[list(QUANTITIES)].rename(columns=QUANTITIES)
        for code, name in CODES.items():
            features[name] = pd.Categorical(table[code].astype(np.int64)).rename_categories(str)
        features["sex"] = pd.Categorical(table["SEX"].map(SEXES))
        features["race"] = pd.Categorical(table["RAC1P"].map(RACES))

        def domain(state: str) -> Domain:
            own = pd.DataFrame(features.loc[state])
            labels = np.asarray(table["PINCP"][state], np.int64)
            groups = own["race"].cat.codes, own["sex"].cat.codes
            return split_domain(state, own, labels, labels, *groups)

        source, target, *others = map(domain, ACS_INCOME)
        return Data(("<=50K", ">50K"), source, target, tuple(others))
