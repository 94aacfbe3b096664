"""Read the column that names each row's domain."""

import numpy as np
import pandas as pd

from dmharness.data.names import listed, quoted
from dmharness.data.own.categories import read_categories
from dmharness.data.own.labels import Labels
from dmharness.data.own.table import ColumnSchema, RawColumn, check_limit
from dmharness.data.partition import Mask
from dmharness.errors import DataError, suggest

MAX_DOMAINS = 1000
_NEEDED = "is missing, and `domain` needs a value in every row."


def fit_domains(cells: RawColumn, labels: Labels) -> tuple[pd.Categorical, Mask]:
    """Return the domain of each row that is kept, and which rows those are.

    A domain without any label keeps its rows. Any other keeps its labelled rows, since a task may
    train on it. The domain with the most of those comes first.
    """
    place = f"{cells.table.origin}: the column {quoted(cells.name)}"
    check_limit(place, len(cells.distinct.text), MAX_DOMAINS, "domains", "Is it the right one?")
    domains = read_categories(cells)[1]
    cells.refuse((domains.codes < 0) & labels.known, _NEEDED)
    names = list(domains.categories)
    if len(names) < 2:
        held = listed(map(quoted, names))
        raise DataError(f"{place} has only the value {held}, and `domain` needs two or more.")
    labelled = np.bincount(domains.codes[labels.known], minlength=len(names))
    kept = labels.known | np.isin(domains.codes, np.flatnonzero(labelled == 0))
    source = names[labelled.argmax()]
    return domains[kept].reorder_categories(sorted(names, key=source.__ne__)), kept


def read_domains(cells: RawColumn, trained: pd.Categorical) -> pd.Categorical:
    """Read the domains of a test file, which may have none of its own."""
    names = list(trained.categories)
    domains = read_categories(cells, ColumnSchema("categorical", categories=names))[1]
    cells.refuse(domains.codes < 0, _NEEDED)
    if (unknown := domains.codes >= len(names)).any():
        advice = suggest(str(domains[int(unknown.argmax())]), names)
        cells.refuse(unknown, f"is not a domain of `file`, where its rows belong. {advice}".strip())
    return domains
