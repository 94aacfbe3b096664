"""Which rows belong together: those that share an identifier, and the copies of a row."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from dmharness.data.own.copies import copies
from dmharness.data.own.inference import Part
from dmharness.data.own.markers import no_number
from dmharness.data.own.names import counted, listed, quoted
from dmharness.data.own.table import Cells
from dmharness.data.partition import Integers
from dmharness.errors import DataError

LARGEST_ENTITY = 0.5
"""As a share of the rows. Beyond it, the splits could not resemble one another."""
_NOBODY = ("unknown", "guest", "anonymous")
_PLACEHOLDERS = ("0", "-1")


def find_entities(parts: Mapping[str, Part], notes: list[str]) -> dict[str, Integers]:
    """For the rows of each file, the number of their entity. Empty if every row stands alone.

    Two rows are of one entity if a chain of shared identifiers and copies connects them.
    """
    source, every = parts["file"], list(parts.values())
    count, ends = len(source.table), np.cumsum([len(part.table) for part in every])
    links = {name: _identifier_codes(name, every) for name in source.identifiers}
    links = {name: codes for name, codes in links.items() if _has_repeats(codes)}
    copied = _copy_codes(parts)
    if not links and not copied:
        return {}

    entities = _connected([*links.values(), *copied], ends[-1])
    if _largest_share(entities[:count]) > LARGEST_ENTITY:
        # First names and surnames repeat too, and together they chain everybody.
        links = {name: codes for name, codes in links.items() if source.evidence(name) != "values"}
        entities = _connected([*links.values(), *copied], ends[-1])
    names, share = listed(map(quoted, links)), _largest_share(entities[:count])
    is_as_stated = [source.evidence(name) for name in links] == ["stated"] and share < 1
    if links and share > LARGEST_ENTITY and not is_as_stated:
        raise DataError(
            f"{source.table.origin}: rows that share a value of {names} must stay in one split, "
            f"and that ties {share:.0%} of them together. Give `split_by` the one column whose "
            "values will be new when you predict, or write `split_by: []` if there is none."
        )
    if links:
        groups = f"{len(np.unique(entities[:count])):,} entities"
        notes.append(f"Rows that share a value of {names} stay in one split. They form {groups}")
    if copied:
        rows = counted(int((copied[0] >= 0).sum()), "row")
        notes.append(f"Copies of a row stay in one split. That concerns {rows}")
    return dict(zip(parts, np.split(entities, ends[:-1]), strict=True))


def _largest_share(entities: Integers) -> float:
    return float(np.bincount(entities).max() / len(entities))


def _has_repeats(codes: Integers) -> bool:
    return bool(np.bincount(codes[codes >= 0], minlength=1).max() > 1)


def _identifier_codes(name: str, parts: Sequence[Part]) -> Integers:
    """For the rows of all files, a number for each value of the identifier, or -1 for none."""
    columns = [part.identifiers.get(name) for part in parts]
    texts = [pa.nulls(0, pa.large_string()) if c is None else _identities(c) for c in columns]
    numbered = pa.concat_arrays(texts).dictionary_encode().indices.fill_null(-1).to_numpy()
    starts = np.cumsum([0, *map(len, texts)])
    codes = [
        np.full(len(part.table), -1) if cells is None else numbered[start + cells.distinct.codes]
        for part, cells, start in zip(parts, columns, starts, strict=False)
    ]
    evidence = parts[0].evidence(name)
    # Where each row has a value of its own, an equal one in another file may be counted anew.
    if evidence != "stated" and len(parts) > 1 and not _has_repeats(codes[0]):
        is_a_counter = evidence == "values" or _counts_the_rows(parts[0].identifiers[name])
        offset = len(numbered) * is_a_counter
        codes = [np.where(own < 0, -1, own + index * offset) for index, own in enumerate(codes)]
    return np.concatenate(codes).astype(np.int64)


def _identities(cells: Cells) -> pa.Array:
    """For each distinct cell, text that is equal for `007`, `7` and `7.0`. Null for nobody."""
    distinct = cells.distinct
    nobody = distinct.among([*no_number(cells.table.reading), *_NOBODY])
    nobody |= distinct.among(_PLACEHOLDERS) & (distinct.counts > 20 * np.median(distinct.counts))
    text = pc.replace_substring_regex(pc.utf8_lower(distinct.text), r"^0*(\d+?)(\.0+)?$", r"\1")
    return pc.if_else(pa.array(nobody), None, text)


def _counts_the_rows(cells: Cells) -> bool:
    found = pc.extract_regex(cells.distinct.text, r"(?P<number>\d{1,15})$").drop_null()
    numbers = found.field("number").cast(pa.int64()).to_numpy()
    return len(numbers) > 0 and bool(np.ptp(numbers) < 1.05 * len(numbers))


def _copy_codes(parts: Mapping[str, Part]) -> list[Integers]:
    """What `copies` gives for the rows of all files, if there are any."""
    every: list[Any] = [part.features for part in parts.values()]
    if isinstance(every[0], dict):
        features = [_stacked([each[name] for each in every]) for name in sorted(every[0])]
    else:
        features = _stacked(every)
    # The target's labels must have no say in which rows are trained on.
    labels = [
        np.where(part.labels.known & (role != "target"), part.labels.values, np.nan)
        for role, part in parts.items()
    ]
    found = copies(features, np.concatenate(labels), np.cumsum([len(each) for each in labels]))
    return [] if found is None else [found]


def _stacked(parts: list[Any]) -> Any:
    if len(parts) == 1:
        return parts[0]
    is_categorical = isinstance(parts[0], pd.Categorical)
    return pd.api.types.union_categoricals(parts) if is_categorical else np.concatenate(parts)


def _connected(links: Sequence[Integers], rows: int) -> Integers:
    """Number the components of the graph in which rows with one code in any link are adjacent."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    starts, ends = [np.arange(rows)], [np.arange(rows)]
    for codes in links:
        linked = np.flatnonzero(codes >= 0)
        one_row = np.zeros(codes.max() + 1, dtype=np.int64)
        one_row[codes[linked]] = linked
        starts.append(linked)
        ends.append(one_row[codes[linked]])
    edges = tuple(np.concatenate(nodes).astype(np.int32) for nodes in (starts, ends))
    graph = coo_array((np.ones(len(edges[0]), dtype=np.bool_), edges), shape=(rows, rows))
    return np.asarray(connected_components(graph, directed=False)[1], dtype=np.int64)
