"""Finding the one-hot siblings of a column: the other columns that encode the same attribute."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from dmharness.data.own.names import words
from dmharness.data.partition import Mask

FIRST_ROWS = 1000
FEWEST_ROWS = 20
"""Among fewer rows, columns exclude each other by chance."""


def one_hot_siblings(columns: Mapping[str, Any], name: str, values: Any) -> list[str]:
    """The names of those `columns` that encode the attribute in the column `name`.

    Beside the indicator `race_White`, these are `race_Black` and `race` itself. Beside `race`, they
    are indicators such as `race_White` or `is_white`. A column that merely excludes the attribute,
    as `pregnant` excludes `male`, is no sibling.
    """
    if len(values) < FEWEST_ROWS:
        return []
    others = {other: each for other, each in columns.items() if other != name}
    flags = {other: on for other, each in others.items() if (on := _switched_on(each)) is not None}
    found = {other for other in flags if _derives_from(other, flags[other], name, values)}
    if (own := _switched_on(values)) is not None:
        found |= {other for other in others if _derives_from(name, own, other, others[other])}
        exclusive = {other: on for other, on in flags.items() if not (on & own).any()}
        # One level is often dropped, and then only the names show that the others belong together.
        found |= {other for other in exclusive if _share_a_stem(name, other)}
        covered = np.logical_or.reduce([own, *(exclusive[each] for each in found & set(exclusive))])
        found |= _completing(covered, exclusive, np.asarray(pd.isna(values)))
    return [other for other in others if other in found]


def _switched_on(values: Any) -> Mask | None:
    """Where a column of two values has the higher one, such as 1, True or yes."""
    series = pd.Series(values, copy=False)
    if series.iloc[:FIRST_ROWS].nunique() > 2 or len(both := series.dropna().unique()) != 2:
        return None
    higher = max(both, key=lambda value: value.casefold() if isinstance(value, str) else value)
    return _equal(series, higher)


def _equal(series: "pd.Series[Any]", value: Any) -> Mask:
    return np.asarray((series == value).to_numpy(np.bool_, na_value=False))


def _share_a_stem(first: str, second: str) -> bool:
    """`race_White` and `race_Black` do. `is_male` and `is_pregnant` do not."""
    one, other = (
        [word for word in words(name) if word not in ("is", "has")] for name in (first, second)
    )
    return min(len(one), len(other)) > 1 and one[0] == other[0]


def _derives_from(flag: str, on: Mask, name: str, values: Any) -> bool:
    """Whether the indicator marks exactly one value of a column, and is named after either."""
    series, own = pd.Series(values, copy=False), set(words(flag))
    level = series.iloc[int(on.argmax())]
    if pd.isna(level) or not any(set() < set(words(each)) <= own for each in (name, level)):
        return False
    return np.array_equal(on, _equal(series, level))


def _completing(covered: Mask, exclusive: Mapping[str, Mask], missing: Mask) -> set[str]:
    """The indicators with which every row has exactly one that is on, if there are such."""
    taken = set()
    for name in sorted(exclusive, key=lambda name: -exclusive[name].sum()):
        if not (covered & exclusive[name]).any():
            covered = covered | exclusive[name]
            taken.add(name)
    return taken if (covered | missing).all() else set()
