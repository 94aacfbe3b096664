"""Cells as categories, with the spellings of one value brought together."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from dmharness.data.own import markers
from dmharness.data.own.names import listed, quoted, tidy, value_key
from dmharness.data.own.table import Cells


def natural_order(name: str) -> tuple[float, str]:
    """Numbers by size, then text whatever its case."""
    key = value_key(name)
    try:
        number = float(key)
    except ValueError:
        number = np.inf
    return (number if np.isfinite(number) else np.inf, key)


def read_categories(cells: Cells, known: Sequence[str] = ()) -> pd.Categorical:
    """The `known` categories come first, as they are spelt. A new one gets its usual spelling."""
    distinct, reading = cells.distinct, cells.table.reading
    spellings = [tidy(text) for text in distinct.text.to_pylist()]
    keys = [value_key(spelling) for spelling in spellings]
    names = {value_key(name): name for name in known}

    gaps = {value_key(marker) for marker in markers.no_category(reading)} - names.keys()
    if not known and reading.missing is None and "NA" in spellings:
        others = {text for text, key in zip(spellings, keys, strict=True) if key not in gaps}
        gaps -= {"na"} if markers.na_is_a_code(others) else set()
    booleans = markers.are_booleans(names.keys() or set(keys) - gaps)
    by_truth = {markers.truth(key): name for key, name in names.items()} if booleans else {}

    usual_first = sorted(range(len(keys)), key=lambda i: (-distinct.counts[i], spellings[i]))
    for index in usual_first:
        key, name = keys[index], spellings[index]
        if key not in gaps and key not in names:
            truth = markers.truth(key) if booleans else None
            names[key] = name if truth is None else by_truth.setdefault(truth, name)

    categories = [*known, *sorted(set(names.values()) - set(known), key=natural_order)]
    position = {name: index for index, name in enumerate(categories)}
    # A model from a plugin's dataset may know two categories that differ only in case.
    exact = {name: name for name in known}
    chosen = [exact.get(text, names.get(key)) for text, key in zip(spellings, keys, strict=True)]
    _note_respellings(cells, spellings, chosen)
    codes = np.array([-1 if name is None else position[name] for name in chosen], dtype=np.int32)
    levels: pd.Index[Any] = pd.Index(categories)
    return pd.Categorical.from_codes(codes[distinct.codes], levels)


def _note_respellings(cells: Cells, spellings: list[str], chosen: list[str | None]) -> None:
    changes = dict.fromkeys(
        f"{quoted(spelling)} as {quoted(name)}"
        for spelling, name in zip(spellings, chosen, strict=True)
        if name not in (None, spelling)
    )
    if changes:
        cells.table.notes.append(f"in {quoted(cells.name)}, read {listed(changes, 4)}")


def is_boolean(values: pd.Categorical) -> bool:
    return markers.are_booleans([value_key(name) for name in values.categories])
