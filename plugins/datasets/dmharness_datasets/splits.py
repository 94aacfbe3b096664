"""Test splits for data whose publisher gives none."""

from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray

from dmharness import Domain, Rows


def every_nth(n: int, *strata: ArrayLike) -> NDArray[np.bool_]:
    """Mark every nth row, sorted by the first of `strata`, then the next, then its position.

    No random generator's version can change this split.
    """
    order = np.lexsort([np.asarray(stratum) for stratum in reversed(strata)])
    held_out = np.zeros(len(order), bool)
    held_out[order[n - 1 :: n]] = True
    return held_out


def split_domain(
    name: str,
    features: pd.DataFrame | NDArray[Any],
    labels: NDArray[Any],
    *strata: ArrayLike,
    entities: NDArray[np.int64] | None = None,
    every: int = 3,
) -> Domain:
    """Hold out every third row, stratified by the labels unless `strata` are given.

    The rows of one of the `entities` count as one, and go where the first of them does.
    """
    numbered = np.arange(len(labels)) if entities is None else entities
    _, firsts, positions = np.unique(numbered, return_index=True, return_inverse=True)
    of_firsts = (np.asarray(stratum)[firsts] for stratum in strata or [labels])
    held_out = every_nth(every, *of_firsts)[positions]

    def rows(part: NDArray[np.bool_]) -> Rows:
        own = None if entities is None else entities[part]
        if isinstance(features, pd.DataFrame):
            return Rows(features[part].reset_index(drop=True), labels[part], own)
        return Rows(features[part], labels[part], own)

    return Domain(name, rows(~held_out), rows(held_out))


def with_categories(table: pd.DataFrame) -> pd.DataFrame:
    """Make text columns categorical. Call it before splitting, so that all splits share codes."""
    return table.astype(dict.fromkeys(table.select_dtypes(exclude="number"), "category"))
