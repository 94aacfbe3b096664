"""Choose the test rows of own data, so that no entity or copy of a row is also trained on.

No seed changes the test rows. Throughout, `files` holds the entry's `file`, and then its `test`
and its `target` if it has them, and `notes` collects sentences for the summary.
"""

from collections.abc import Mapping, Sequence
from typing import Any, get_args

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from dmharness.contracts.data import Domain, Rows
from dmharness.data import partition
from dmharness.data.names import listed, name_key, quoted
from dmharness.data.own import media
from dmharness.data.own.inference import FEW_VALUES, Evidence, distances
from dmharness.data.own.schema import ParsedFile, some_columns
from dmharness.data.own.table import RawColumn
from dmharness.data.partition import Integers, Mask
from dmharness.errors import DataError
from dmharness.text import counted

Files = Mapping[str, ParsedFile]
Part = tuple[str, Integers]
"""Some rows, as the role of their file and their positions in it."""
Hashes = NDArray[np.uint64]

LARGEST_ENTITY = 0.5
"""If one entity had a larger share of the rows, the splits could not resemble one another."""
COLUMNS_AT_A_TIME = 4
MOST_COLUMNS_WEIGHED = 256
"""Wider rows, and images, are never taken to be equal by chance."""
WINDOWS = 6
ROWS_SAMPLED = 1000
UNLIKELY = 0.001
"""This counts the further rows that chance would make equal to a given one."""
SHARE_OF_A_MODE = 0.1
"""A row that makes up a larger share of the data, such as one of zeros, may be a common value."""
_MIXER = np.uint64(0x9E3779B97F4A7C15)


def split(files: Files, fraction: float, notes: list[str]) -> list[Domain]:
    """Return the source, and then the target or the further domains."""
    source, test, target = files["file"], files.get("test"), files.get("target")
    tables: list[Any] = [each.features for each in files.values()]
    for name, column in source.schema.columns.items() if len(files) > 1 else ():
        if column.kind == "categorical":  # A category must have the same code in every file.
            every = list(dict.fromkeys(c for table in tables for c in table[name].categories))
            for table in tables:
                table[name] = table[name].set_categories(every)
    entities = _entities(files, notes)

    tested = None
    if test is not None:
        leaks = {_overlap(test): np.isin(entities["test"], entities["file"])} if entities else {}
        if source.time and test.time:
            cause = f"are no later in {quoted(source.time.name)} than the last training row"
            leaks[cause] = test.time.values <= source.time.values.max()
        tested = _unseen(test, leaks, notes)

    parts: dict[str, list[Part]]
    name, own = "source" if target else "all", entities.get("file")
    strata = source.labels.values if source.labels.classes else np.zeros(len(source.table))
    if source.domains is not None:
        parts = _domain_parts(files, source.domains, strata, own, tested, fraction, notes)
    elif tested is not None:
        parts = {name: [("file", np.arange(len(source.table))), ("test", tested)]}
    else:
        parts = {name: [("file", r) for r in _divided(source, strata, own, fraction, notes)]}
    if count := sum(len(rows) for _, (role, rows) in parts.values() if role == "file"):
        latest = f", the latest by {quoted(source.time.name)}" if source.time else ""
        notes.append(f"Held out for testing, whatever the seed: {counted(count, 'row')}{latest}.")
    if target is not None:
        of_target = _target_rows(target, entities, parts[name][0][1], fraction, notes)
        parts["target"] = [("target", rows) for rows in of_target]

    taken = {}
    for role, file in files.items():
        splits = [rows for pair in parts.values() for whose, rows in pair if whose == role]
        taken[role] = iter(_taken(file, splits, entities.get(role)))
    return [Domain(n, *(next(taken[role]) for role, _ in pair)) for n, pair in parts.items()]


def _domain_parts(
    files: Files,
    domains: pd.Categorical,
    strata: Any,
    entities: Integers | None,
    tested: Integers | None,
    fraction: float,
    notes: list[str],
) -> dict[str, list[Part]]:
    """Give each domain its training and test rows. Those of `file` make up for what `test` lacks.

    A task may train on one domain and test on another, so no entity has test rows in any domain
    and training rows in any.
    """
    source, codes = files["file"], domains.codes.astype(np.int64)
    given = [np.arange(0)] * len(domains.categories)
    if tested is not None and (of_test := files["test"].domains) is not None:
        given = [tested[of_test.codes[tested] == code] for code in range(len(given))]
    divided = np.flatnonzero(np.array([not len(rows) for rows in given])[codes])
    training, held_out = np.ones(len(codes), np.bool_), np.zeros(len(codes), np.bool_)
    own = np.arange(len(codes)) if entities is None else entities
    if source.time is not None:  # Each domain has its own cut, as one may begin where another ends.
        for code in np.unique(codes[divided]):
            rows = codes == code
            try:
                cut = partition.forward(source.time.values[rows], own[rows], fraction)
            except DataError as error:
                raise DataError(f"In {quoted(domains.categories[code])}, {error}.") from None
            training[rows], held_out[rows] = cut
    elif len(divided):
        pairs = pd.factorize(strata[divided])[0] * len(given) + codes[divided]
        held_out[divided] = _held_out(pairs, own[divided], fraction)
        training = ~held_out
    held_out &= ~np.isin(own, own[training])
    if lost := int((~training & ~held_out).sum()):
        notes.append(_lost(source, lost))

    parts, sizes = {}, []
    for code, name in enumerate(domains.categories):
        train, test = (np.flatnonzero(rows & (codes == code)) for rows in (training, held_out))
        parts[name] = [
            ("file", train),
            ("test", given[code]) if len(given[code]) else ("file", test),
        ]
        if not len(train) or not len(parts[name][1][1]):
            raise DataError(
                f"{source.table.origin}: the domain {quoted(name)} has "
                f"{counted(int((codes == code).sum()), 'row')}, of too few entities to both train "
                "and test on. Remove it, join it with another, or change `split_by`."
            )
        labels = "" if source.labels.known[train].any() else ", no labels"
        sizes.append(f"{quoted(name)} ({len(train):,} and {len(parts[name][1][1]):,}{labels})")
    notes.append(
        f"The domains, with their training and test rows, are {listed(sizes)}. The first has the "
        "most labels, and a task that reads one domain gets only that."
    )
    return parts


def _taken(file: ParsedFile, splits: list[Integers], entities: Integers | None) -> list[Rows]:
    """Return the file's rows at each set of positions. Each column is freed once it is split."""
    features: list[Any]
    if isinstance(file.features, np.ndarray):
        features = [file.features[rows] for rows in splits]
    else:
        columns: list[dict[str, Any]] = [{} for _ in splits]
        # The columns are sorted, so that their order in the file cannot change a result.
        for name in sorted(file.features, key=lambda name: (name_key(name), name)):
            values = file.features.pop(name)
            for each, rows in zip(columns, splits, strict=True):
                each[name] = values[rows]
        features = [pd.DataFrame(each, copy=False) for each in columns]
    per_row = file.labels.values, entities, file.time.values if file.time else None, file.weights
    taken: list[Any] = [[None if v is None else v[rows] for v in per_row] for rows in splits]
    return [Rows(own, *rest) for own, rest in zip(features, taken, strict=True)]


def _divided(
    file: ParsedFile, strata: Any, entities: Integers | None, fraction: float, notes: list[str]
) -> list[Integers]:
    if file.time is None:
        held_out = _held_out(strata, entities, fraction)
        return [np.flatnonzero(~held_out), np.flatnonzero(held_out)]
    earlier, later = partition.forward(file.time.values, entities, fraction)
    if lost := int((~earlier & ~later).sum()):
        notes.append(_lost(file, lost))
    return [np.flatnonzero(earlier), np.flatnonzero(later)]


def _lost(file: ParsedFile, count: int) -> str:
    advice = " With `split_by: []`, only time would divide them." if file.time else ""
    return (
        f"Left out {counted(count, 'row')} of {file.table.origin}, so that no entity is both "
        f"trained on and tested later.{advice}"
    )


def _held_out(strata: Any, entities: Integers | None, fraction: float) -> Mask:
    numbered = np.arange(len(strata)) if entities is None else pd.factorize(entities)[0]
    # Unlike a Generator's, RandomState's stream is the same in every numpy.
    order = np.random.RandomState(0).permutation(numbered.max() + 1)
    ranks = np.empty_like(order)
    ranks[order] = np.arange(len(order))
    # Strata are numbered as they occur, so that the choice of the positive class changes no split.
    strata = pd.factorize(strata)[0]
    return partition.stratified(strata, numbered, fraction, lambda own: order[np.sort(ranks[own])])


def _target_rows(
    target: ParsedFile,
    entities: Mapping[str, Integers],
    trained_on: Integers,
    fraction: float,
    notes: list[str],
) -> list[Integers]:
    """They are not stratified, since the target's labels would then choose the rows to train on."""
    count, own = len(target.table), entities.get("target")
    seen = {} if own is None else {_overlap(target): np.isin(own, entities["file"][trained_on])}
    fresh = _unseen(target, seen, notes)
    if own is None or len(fresh) == count or target.time:
        train, test = _divided(target, np.zeros(count), own, fraction, notes)
        return [train, np.intersect1d(test, fresh)]
    if (share := fraction * count / len(fresh)) < 1:
        fresh = fresh[_held_out(np.zeros_like(fresh), own[fresh], share)]
    return [np.setdiff1d(np.arange(count), fresh), fresh]


def _overlap(file: ParsedFile) -> str:
    names = " or ".join(map(quoted, [*file.identifiers, *file.schema.media]))
    if file.schema.scores:
        return f"share their {names} with training rows"
    return "are copies of training rows" + (f" or share their {names}" if names else "")


def _unseen(file: ParsedFile, leaks: Mapping[str, Mask], notes: list[str]) -> Integers:
    """Return the positions of the rows that no mask marks. Each key says what its mask marks."""
    origin, unfit = file.table.origin, np.zeros(len(file.table), dtype=np.bool_)
    leaks = {cause: rows for cause, rows in leaks.items() if rows.any()}
    for cause, rows in leaks.items():
        unfit |= rows
        count, first = counted(int(rows.sum()), "row"), file.table.place(int(rows.argmax()))
        notes.append(f"No score rests on {count} of {origin} that {cause}, first at {first}.")
    if unfit.all():
        advice = " If each file numbers its entities anew, add `split_by: []`."
        raise DataError(
            f"All the rows of {origin} {', or '.join(leaks)}, so none is left to test on."
            + (advice if file.identifiers else "")
        )
    return np.flatnonzero(~unfit)


def _entities(files: Files, notes: list[str]) -> dict[str, Integers]:
    """Number the entity of each row of each file. Return nothing if every row stands alone.

    Two rows are of one entity if a chain of shared identifiers, media and copies connects them.
    """
    source, every = files["file"], list(files.values())
    count, ends = len(source.table), np.cumsum([len(file.table) for file in every])
    # A column of `split_by` has no evidence of its own, and `kinds` or a task may keep it.
    evidence = {name: why.evidence for name, why in source.left_out.items() if why.evidence}
    evidence = {name: evidence.get(name, "stated") for name in source.identifiers}
    links = {name: _identifier_codes(name, evidence[name], every) for name in evidence}
    links = {name: codes for name, codes in links.items() if _any_repeats(codes)}
    contents = {
        name: np.concatenate([media.contents(file.features[name], column) for file in every])
        for name, column in source.schema.columns.items()
        if column.media
    }
    copied, repeats = _copy_codes(files, contents, ends), _repeated_media(contents, notes)
    if not links and not repeats and copied is None:
        return {}

    entities, names = np.arange(ends[-1]), list[str]()
    entities = entities if copied is None else _joined(entities, copied)
    # The surest identifiers come first, and among those the ones with the most values.
    for name in sorted(
        links, key=lambda n: (get_args(Evidence).index(evidence[n]), -links[n].max())
    ):
        joined = _joined(entities, links[name])
        share = np.bincount(joined[:count]).max() / count
        cause = f"that would tie {share:.0%} of the rows together"
        if share <= LARGEST_ENTITY or (evidence[name] == "stated" and not names and share < 1):
            entities = joined
            names.append(quoted(name))
        elif evidence[name] in ("stated", "person"):
            raise DataError(
                f"{source.table.origin}: rows that share a value of "
                f"{listed([*names, quoted(name)])} should stay in one split, but {cause}. Give "
                "`split_by` the one column whose values will be new when you predict, or write "
                "`split_by: []` if there is none."
            )
        else:
            notes.append(f"Rows are not grouped by {quoted(name)}, since {cause}.")
    if names:
        found = f"They form {len(np.unique(entities[:count])):,} entities"
        notes.append(f"Rows that share a value of {listed(names)} stay in one split. {found}.")
    for name, codes in repeats.items():
        joined = _joined(entities, codes)
        # An entity that was stated may be large already, so only its growth counts.
        largest, before = (int(np.bincount(each[:count]).max()) for each in (joined, entities))
        if largest > max(LARGEST_ENTITY * count, before):
            cause = f"that would tie {largest / count:.0%} of the rows together"
            notes.append(f"Rows that repeat their {name} may fall in any split, since {cause}.")
        else:
            entities, rows = joined, counted(int((codes >= 0).sum()), "row")
            notes.append(f"Rows that repeat their {name} stay in one split. That concerns {rows}.")
    if copied is not None:
        rows = counted(int((copied >= 0).sum()), "row")
        notes.append(f"Copies of a row stay in one split. That concerns {rows}.")
    return dict(zip(files, np.split(entities, ends[:-1]), strict=True))


def _any_repeats(codes: Integers) -> bool:
    return bool(np.bincount(codes[codes >= 0], minlength=1).max() > 1)


def _repeated_media(contents: dict[str, NDArray[Any]], notes: list[str]) -> dict[str, Integers]:
    """Number the texts and photographs that repeat, under their columns' names. Others get -1."""
    repeats = {}
    for columns, codes in media.repeats(contents).items() if contents else ():
        name = " and ".join(map(quoted, columns))
        counts = np.where(codes < 0, 0, np.bincount(codes + 1)[codes + 1])
        # New data will have its share of a stock phrase or a placeholder, but no other repeat.
        common = counts > max(SHARE_OF_A_MODE * len(codes), FEW_VALUES)
        common &= 2 * len(np.unique(codes[common])) <= len(np.unique(codes[~common]))
        if common.any():
            rows = counted(int(common.sum()), "row")
            notes.append(f"{rows} have a very common {name}, and may fall in any split.")
        if (tied := (counts > 1) & ~common).any():
            repeats[name] = np.where(tied, codes, -1)
    return repeats


def _joined(entities: Integers, codes: Integers) -> Integers:
    """Merge the entities that have rows with the same code. The code -1 links nothing."""
    from scipy.sparse import coo_array, csgraph

    linked, count = codes >= 0, entities.max() + 1
    edges = entities[linked].astype(np.int32), (count + codes[linked]).astype(np.int32)
    graph = coo_array((linked[linked], edges), shape=(count + codes.max() + 1,) * 2)
    return np.asarray(csgraph.connected_components(graph, directed=False)[1][entities], np.int64)


def _identifier_codes(name: str, evidence: Evidence, files: Sequence[ParsedFile]) -> Integers:
    """Number the values of an identifier in the rows of all files. A row without one gets -1."""
    is_stated = evidence == "stated"
    columns, nothing = (
        [file.identifiers.get(name) for file in files],
        pa.nulls(0, pa.large_string()),
    )
    texts = [nothing if cells is None else _identities(cells, is_stated) for cells in columns]
    numbered = pa.concat_arrays(texts).dictionary_encode().indices.fill_null(-1).to_numpy()
    starts = np.cumsum([0, *map(len, texts)])
    codes = [
        np.full(len(file.table), -1) if cells is None else numbered[start + cells.distinct.codes]
        for file, cells, start in zip(files, columns, starts, strict=False)
    ]
    # Where nearly every row has a value of its own, another file may number its rows anew.
    own = codes[0][codes[0] >= 0]
    # Texts and photographs cannot show who resembles whom, so a name for a person is believed.
    is_sure = is_stated or (evidence == "person" and not some_columns(files[0].features))
    if not is_sure and len(files) > 1 and len(np.unique(own)) > 0.9 * len(own):
        for index, file in enumerate(files[1:], start=1):
            if not _namesakes_are_alike(files[0], codes[0], file, codes[index]):
                codes[index] = np.where(codes[index] < 0, -1, codes[index] + index * len(numbered))
    return np.concatenate(codes).astype(np.int64)


def _identities(cells: RawColumn, is_stated: bool) -> pa.Array:
    """Spell the distinct cells so that `007`, `7` and `7.0` are equal. Placeholders become null."""
    distinct, options = cells.distinct, cells.table.options
    if is_stated:  # NA may be North America.
        nobody = distinct.among(set(options.no_category) - {"NA"})
    else:
        nobody = distinct.among([*options.no_number, "unknown", "guest", "anonymous"])
        nobody |= distinct.among(["0", "-1"]) & (distinct.counts > 20 * np.median(distinct.counts))
    text = pc.replace_substring_regex(pc.utf8_lower(distinct.text), r"^0*(\d+?)(\.0+)?$", r"\1")
    return pc.if_else(pa.array(nobody), None, text)


def _namesakes_are_alike(source: ParsedFile, codes: Integers, other: ParsedFile, own: Any) -> bool:
    """A sign test asks whether rows are nearer to their namesakes than to those of other rows."""
    shared, rows, other_rows = np.intersect1d(codes, own, return_indices=True)
    rows, other_rows = rows[shared >= 0], other_rows[shared >= 0]
    pairs = zip(some_columns(source.features), some_columns(other.features), strict=True)
    # The codes follow the order of the source, so a trend along both files favours neither row.
    gains = (
        distances(first, np.roll(rows, 1), second, other_rows)
        - distances(first, rows, second, other_rows)
        for first, second in pairs
    )
    by_row = np.sum(list(map(np.sign, gains)), axis=0)
    # A few shared values are no numbering that starts anew.
    return bool(len(rows) < FEW_VALUES or by_row.sum() > 4 * np.linalg.norm(by_row))


def _copy_codes(
    files: Files, contents: Mapping[str, NDArray[Any]], ends: Integers
) -> Integers | None:
    """Give each row a number that its copies share, or -1. Return None if no row has a copy.

    Oversampling or a double export makes copies. Rows of a few coarse columns are also equal by
    chance. Those are different cases that look alike, and new data will hold them too, so they
    must stay free to fall in any split.
    """

    def stacked(parts: list[Any]) -> Any:
        is_categorical = isinstance(parts[0], pd.Categorical)
        join = pd.api.types.union_categoricals if is_categorical else np.concatenate
        return join(parts) if len(parts) > 1 else parts[0]

    if files["file"].schema.scores:  # A model gives many different cases the same scores.
        return None
    parts: list[Any] = [file.features for file in files.values()]
    every: Any
    if names := sorted(files["file"].schema.columns):
        if len(names) == len(contents):
            return None
        every = [
            pd.Categorical(contents[name])
            if name in contents
            else stacked([p[name] for p in parts])
            for name in names
        ]
        weighed, compared = len(every) <= MOST_COLUMNS_WEIGHED, every
    else:
        flat = stacked(parts).reshape(ends[-1], -1)
        every, weighed = flat.T, parts[0].ndim == 2 and flat.shape[1] <= MOST_COLUMNS_WEIGHED
        digests = (hash(row.astype(np.float32).tobytes()) for row in flat)
        compared = every if weighed else [pd.factorize(np.fromiter(digests, np.int64))[0]]
    if (patterns := _patterns(compared)) is None:
        return None
    counts, firsts = np.bincount(patterns), np.unique(patterns, return_index=True)[1]
    repeated = counts > 1
    for common in np.flatnonzero(counts > max(SHARE_OF_A_MODE * len(patterns), 20)):
        # A row of zeros, gaps or defaults does not have several different fractions.
        row = [column[firsts[common]] for column in every]
        fractions = {v for v in row if isinstance(v, float | np.floating) and v % 1 > 0}
        repeated[common] = len(fractions) > 1
    # Chance is ruled out if several columns each tell nearly all rows apart.
    fine = (len(pd.unique(column[firsts[:ROWS_SAMPLED]])) > 0.95 * ROWS_SAMPLED for column in every)
    if weighed and sum(fine) <= 3:
        chance = _expected_by_chance([column[firsts] for column in every], len(patterns))
        # The target's labels must have no say in which rows are trained on.
        labels = [
            np.where(file.labels.known & (role != "target"), file.labels.values, np.nan)
            for role, file in files.items()
        ]
        by_pattern = pd.Series(np.concatenate(labels)).groupby(patterns)
        disputed = np.asarray(by_pattern.max() > by_pattern.min())  # No mere copy has two labels.
        judged, odds = np.where(disputed, np.inf, chance), np.zeros(len(counts))
        for own in map(np.unique, np.split(patterns, ends[:-1])):
            odds[own] = np.maximum(odds[own], _odds_of_a_copy(repeated[own], judged[own]))
        # A repeated row is a copy if that explains it better than chance does.
        repeated &= chance < np.where(disputed, odds * UNLIKELY, odds)
    return np.where(repeated[patterns], patterns, -1) if repeated.any() else None


def _hashes(column: Any) -> Hashes:
    values = column.codes if isinstance(column, pd.Categorical) else column
    # A copy may have passed through a workbook or a float32, which lose the last digits.
    with np.errstate(over="ignore"):
        return pd.util.hash_array(np.asarray(values, dtype=np.float32) + np.float32(0))


def _patterns(columns: Sequence[Any]) -> Integers | None:
    """Number the distinct rows, or return None if all rows are distinct."""
    count = len(columns[0])
    rows, keys = np.arange(count), np.zeros(count, dtype=np.uint64)
    # Measurements soon tell most rows apart, and the other columns are then read for few of them.
    ordered = sorted(columns, key=lambda column: isinstance(column, pd.Categorical))
    for start in range(0, len(ordered), COLUMNS_AT_A_TIME):
        for column in ordered[start : start + COLUMNS_AT_A_TIME]:
            keys = keys * _MIXER + _hashes(column[rows])
        alike = pd.Series(keys).duplicated(keep=False).to_numpy()
        rows, keys = rows[alike], keys[alike]
        if not len(rows):
            return None
    patterns = np.arange(count)
    patterns[rows] = count + pd.factorize(keys)[0]
    return np.asarray(pd.factorize(patterns)[0], dtype=np.int64)


def _others_alike(keys: NDArray[Any]) -> Integers:
    codes = pd.factorize(keys, use_na_sentinel=False)[0]
    return np.asarray(np.bincount(codes)[codes] - 1)


def _expected_by_chance(columns: Sequence[Any], rows: int) -> NDArray[np.float64]:
    """Estimate for each distinct row how many further rows chance would make equal to it.

    One estimate takes the columns to be independent, and so is too low where they are not. The
    others count near misses: rows that differ from it only in one column, or only within a third
    of the columns. Where rows are equal by chance, near misses are commoner still.
    """
    distinct, width = len(columns[0]), len(columns)

    def salted(index: int) -> Hashes:
        return pd.util.hash_array(_hashes(columns[index]) + np.uint64(index))

    whole = sum(map(salted, range(width)), np.zeros(distinct, np.uint64))
    starts = np.unique(np.arange(WINDOWS) * width // WINDOWS)
    thirds = np.zeros((len(starts), distinct), np.uint64)
    independent, near = np.full(distinct, float(rows)), np.zeros(distinct)
    for index, column in enumerate(columns):
        hashes = salted(index)
        alike = _others_alike(hashes)
        independent *= (alike + _fullness(column)) / distinct
        near = np.maximum(near, _others_alike(whole - hashes) * alike / distinct)
        thirds[3 * ((index - starts) % width) < width] += hashes
    for inside in thirds:
        near = np.maximum(near, _others_alike(whole - inside) * _others_alike(inside) / distinct)
    return np.asarray(np.maximum(independent, near))


def _fullness(column: Any) -> float:
    """Return the share of the values that a column's resolution allows that occur in it."""
    if isinstance(column, pd.Categorical):
        return 1.0
    gaps = np.diff(np.unique(column[~np.isnan(column)]))
    if not len(gaps):
        return 1.0
    share = float(gaps.min() / np.median(gaps))
    # On a grid, the least gap recurs. Otherwise it only bounds a resolution that is far finer.
    is_a_grid = len(gaps) < 20 or (gaps < 1.01 * gaps.min()).sum() > 2
    return share if is_a_grid else share**3


def _odds_of_a_copy(repeated: Mask, chance: NDArray[np.float64]) -> float:
    """Estimate the odds that a distinct row has a copy, from rows that chance would not repeat.

    The estimate for any one row is rough, so a few surprises among many coincidences show nothing.
    Coarser columns have no very unlikely rows, and there it takes more surprises.
    """
    for limit in (UNLIKELY, 10 * UNLIKELY, 100 * UNLIKELY):
        unlikely = chance < limit
        surprises = int((repeated & unlikely).sum())
        are_most = surprises > max(repeated.sum() / 2, 50 * chance[unlikely].sum())
        if are_most or surprises > 5 * limit * unlikely.sum() + 2:
            others = int(unlikely.sum()) - surprises
            return max(surprises / others, limit) if others else np.inf
    return 0.0
