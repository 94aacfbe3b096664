"""Fit a `Preprocessor` on the training rows alone."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from dmharness.errors import DataError
from dmharness.preprocessing.preprocessors import (
    ArrayPreprocessor,
    Features,
    Positions,
    Preprocessor,
    TablePreprocessor,
    VectorPreprocessor,
    blocks,
    categories,
    numbers,
    vector_columns,
)
from dmharness.preprocessing.vectors import Vectors

MOST_FITTED_ROWS = 100_000
FEWEST_RAMPS, MOST_RAMPS = 2, 6
MOST_STEPS = 26
ROWS_PER_STEP = 300
ROWS_PER_INPUT = 4
MOST_NUMERIC_INPUTS = 512
"""This bounds all columns together, but each gets at least FEWEST_RAMPS."""
FEWEST_CATEGORIES, MOST_CATEGORIES = 16, 256
MOST_CATEGORY_INPUTS = 2048
"""This bounds all columns together, but each gets at least FEWEST_CATEGORIES."""
FEWEST_EMBEDDED = 32
SCALE_RATIO_OF_A_TABLE, MOST_SCALE_RATIO = 10, 100
MOST_CANDIDATES = 1024
MIN_ROWS_BESIDE_JUMP = 5
MIN_BITS_PER_JUMP = 3.0
"""A threshold must give this much information about the labels of all rows together."""
VECTOR_LENGTH = 4.0
"""The root mean square length of a column's centred vectors, whatever their width."""

Floats = NDArray[np.float64]


@dataclass
class _Inputs:
    """The inputs that one column becomes. Those that it has no use for exist, but are always 0."""

    fill: float
    ramps: list[tuple[float, float]] = field(default_factory=list)  # start, span
    indicators: list[tuple[float, float]] = field(default_factory=list)  # above, up to
    categories: tuple[str, ...] | None = None
    low: float = -np.inf
    high: float = np.inf
    pooled_share: float = 0.0
    """The share of new rows whose category can be expected to have no indicator."""


def fit_preprocessor(
    features: Features, labels: NDArray[Any], training: NDArray[np.bool_]
) -> Preprocessor:
    """Tables become centred ramps, steps and indicators. Arrays are standardised.

    Rows outside `training` only size the encoding, by adding inputs that are always 0: the seeds
    of a stack split the rows differently, yet must agree on the width.
    """
    sample = np.flatnonzero(training)
    if not len(sample):
        raise DataError("there are no training rows")
    if len(sample) > MOST_FITTED_ROWS:
        sample = np.sort(np.random.default_rng(0).choice(sample, MOST_FITTED_ROWS, replace=False))
    if not isinstance(features, pd.DataFrame):
        return _fit_array(features, sample)
    if not (vectors := vector_columns(features)):
        return _fit_table(features, labels, sample)
    others = features.loc[:, [str(name) not in vectors for name in features]]
    table = _fit_table(others, labels, sample) if (others.nunique(dropna=False) > 1).any() else None
    unchanged = np.array([[0], [1]], np.float32).repeat(table.shape[0] if table else 0, 1)
    mean, deviation = np.hstack([unchanged, *(_moments(each, sample) for each in vectors.values())])
    arrays = {**(table.arrays if table else {}), "mean": mean, "deviation": deviation}
    widths = {name: each.matrix.shape[1] for name, each in vectors.items()}
    return VectorPreprocessor(arrays, table.columns if table else {}, widths)


def _moments(vectors: Vectors, sample: Positions) -> NDArray[np.float32]:
    """Return the means and one deviation for all, which keeps distances in proportion."""
    known, width = sample[~vectors.isna()[sample]], vectors.matrix.shape[1]
    mean, squares = np.zeros(width), 0.0
    for block in blocks(len(known), width):
        values = vectors.values_at(known[block], width).astype(np.float64)
        mean += values.sum(0) / len(known)
        squares += np.square(values).sum() / len(known)
    variance = squares - mean @ mean
    # Vectors that are all the same, but for rounding, have taught the model nothing.
    deviation = math.sqrt(variance) / VECTOR_LENGTH if variance > 1e-10 * squares else np.inf
    return np.array([mean, np.full(width, deviation)], np.float32)


def _fit_array(features: NDArray[Any], sample: Positions) -> ArrayPreprocessor:
    parts = [sample[block] for block in blocks(len(sample), features[0].size)]
    counts, sums, squares = np.zeros((3, *features.shape[1:]))
    low, high = np.full((2, *features.shape[1:]), np.nan)
    for part in parts:
        values = features[part]
        known = np.isfinite(values)
        counts += known.sum(0)
        sums += values.sum(0, dtype=np.float64, where=known)
        low, high = np.fmin(low, np.fmin.reduce(values)), np.fmax(high, np.fmax.reduce(values))
    total = max(counts.sum(), 1)
    mean = sums.sum() / total
    means = np.where(counts, sums / np.maximum(counts, 1), mean)
    for part in parts:
        offsets = features[part] - means
        squares += np.square(offsets).sum(0, where=np.isfinite(offsets))
    deviations = np.sqrt(squares / np.maximum(counts, 1))

    fitted = {"fill": means, "missing_share": 1 - counts / len(sample), "rows": [len(sample)]}
    if features.ndim > 2 or _is_an_embedding(means, deviations, low, high):
        variance = (squares + counts * np.square(means - mean)).sum() / total
        fitted |= {"mean": [mean], "deviation": [np.sqrt(variance) or 1.0]}
        if features.ndim > 2:
            low, high = (np.fmin.reduce(low, None)[None], np.fmax.reduce(high, None)[None])
    else:
        # A constant column has taught the model nothing, so its input stays 0.
        fitted |= {"mean": means, "deviation": np.where(high > low, deviations, np.inf)}
    fitted |= {"low": low, "high": high}
    dtype = np.result_type(features.dtype, np.float32)
    return ArrayPreprocessor({name: np.asarray(value, dtype) for name, value in fitted.items()})


def _is_an_embedding(means: Floats, deviations: Floats, low: Floats, high: Floats) -> bool:
    """Return whether many columns share one scale, so that distances between rows have a meaning.

    The more columns, the more their scales may differ: principal components fade, and language
    models have a few very large dimensions. Counts or flags beside fractions suggest a table.
    """
    ranges, varying = high - low, high > low
    if len(ranges) < FEWEST_EMBEDDED or not varying.any():
        return False
    means, deviations, ranges = means[varying], deviations[varying], ranges[varying]
    whole = ((low % 1 == 0) & (high % 1 == 0))[varying]
    is_mixed = whole.any() and not whole.all()
    tolerance = SCALE_RATIO_OF_A_TABLE if is_mixed else min(len(varying), MOST_SCALE_RATIO)
    usual = np.median(ranges)
    reach = ranges + np.abs(means - np.median(means))
    # A pixel in a corner has a small range because it is rarely lit, not because of its unit.
    dense = deviations > ranges / 10
    return bool(reach.max() < tolerance * usual and (ranges[dense] > usual / tolerance).all())


def _fit_table(frame: pd.DataFrame, labels: NDArray[Any], sample: Positions) -> TablePreprocessor:
    if frame.columns.empty:
        raise DataError("no column is left to predict from")
    numeric = sum(dtype.kind in "iuf" for dtype in frame.dtypes)
    # A narrow encoding suits few rows, and keeps many columns affordable.
    affordable = len(frame) // ROWS_PER_INPUT
    share = min(affordable, MOST_NUMERIC_INPUTS) // max(numeric, 1)
    ramps = min(max(share, FEWEST_RAMPS), MOST_RAMPS)
    steps = min(max(share - ramps, 0), len(frame) // ROWS_PER_STEP, MOST_STEPS)
    share = min(affordable, MOST_CATEGORY_INPUTS) // max(frame.shape[1] - numeric, 1)
    kept = min(max(share, FEWEST_CATEGORIES), MOST_CATEGORIES)

    ramp_rows: list[tuple[float, ...]] = []
    columns, indicator_rows, tail_rows, profile = {}, [], [], []
    for source, (name, column) in enumerate(frame.items()):
        if column.dtype.kind in "iuf":
            inputs = _numeric(numbers(column), labels, sample, ramps, steps)
        else:
            inputs = _categorical(column, sample, kept)
        columns[str(name)] = inputs.categories
        missing_share = column.iloc[sample].isna().mean() if column.hasnans else 0.0
        profile.append((inputs.fill, inputs.low, inputs.high, missing_share, inputs.pooled_share))
        last = sum(span < np.inf for _, span in inputs.ramps) - 1
        tail_rows += [
            (len(ramp_rows) + end, -np.inf if end == 0 else 0, np.inf if end == last else 0)
            for end in range(last + 1)
            if end in (0, last)
        ]
        ramp_rows += [(source, *ramp) for ramp in inputs.ramps]
        indicator_rows += [(source, *indicator) for indicator in inputs.indicators]
        if column.hasnans:
            indicator_rows.append((frame.shape[1] + source, 0 if missing_share else np.inf, np.inf))
    if len(columns) < frame.shape[1]:
        raise DataError("two columns have the same name")
    if not ramp_rows and not indicator_rows:
        raise DataError("every column is constant, so there is nothing to predict from")

    ramp, indicator, tail = (
        np.reshape(rows, (-1, 3, 1)) for rows in (ramp_rows, indicator_rows, tail_rows)
    )
    fill, low, high, missing_shares, pooled_shares = np.array(profile, dtype=np.float64).T
    arrays = {
        "rows": np.array([len(sample)]),
        "low": low,
        "high": high,
        "missing_share": missing_shares,
        "pooled_share": pooled_shares,
        "fill": fill[:, None],
        "tail_ramp": tail[:, 0, 0].astype(np.int64),
        "tail_floor": tail[:, 1].astype(np.float64),
        "tail_ceiling": tail[:, 2].astype(np.float64),
        "ramp_source": ramp[:, 0, 0].astype(np.int64),
        "start": ramp[:, 1].astype(np.float64),
        "span": ramp[:, 2].astype(np.float64),
        "indicator_source": indicator[:, 0, 0].astype(np.int64),
        "above": indicator[:, 1].astype(np.float64),
        "up_to": indicator[:, 2].astype(np.float64),
        "centre": np.zeros((len(ramp) + len(indicator), 1), dtype=np.float32),
    }
    uncentred = TablePreprocessor(arrays, columns)
    read, parts = uncentred.reader(frame), blocks(len(sample), *uncentred.shape)
    sums = np.sum([uncentred.expand(read(sample[part])).sum(0) for part in parts], 0, np.float64)
    centre = np.asarray(sums / len(sample), dtype=np.float32)
    return replace(uncentred, arrays=arrays | {"centre": centre[:, None]})


def _numeric(
    values: NDArray[Any], labels: NDArray[Any], sample: Positions, ramps: int, steps: int
) -> _Inputs:
    """Ramps between quantiles (Gorishniy et al. 2022) carry a column's trend. Steps carry its
    jumps, such as single amounts of a capital gain."""
    gaps = _distinct(values, up_to=max(ramps, steps) + 1) - 1
    # With two values, a step would repeat the ramp.
    ramps, steps = min(ramps, max(gaps, 0)), min(steps, gaps if gaps > 1 else 0)
    sample = sample[~np.isnan(values[sample])]
    known = values[sample].astype(np.float64)
    ordered = np.sort(known) if len(known) else np.zeros(1)
    edges = np.unique(ordered[np.linspace(0, len(ordered) - 1, ramps + 1).round().astype(int)])
    cuts = thresholds(known, labels[sample], steps)
    return _Inputs(
        fill=ordered[len(ordered) // 2],
        low=ordered[0],
        high=ordered[-1],
        ramps=_padded([*zip(edges[:-1], np.diff(edges), strict=True)], ramps, (0, np.inf)),
        indicators=_padded([(cut, np.inf) for cut in cuts], steps, (np.inf, np.inf)),
    )


def thresholds(values: NDArray[np.float64], labels: NDArray[Any], most: int) -> list[float]:
    """Return the thresholds of a decision tree on this column alone, in ascending order.

    The tree sees a weighted row for each bin of values and class. That is far quicker than every
    row, and it spares the values the tree's rounding to float32.
    """
    real = labels.dtype.kind == "f"
    labelled = ~np.isnan(labels) if real else labels >= 0
    values, labels = values[labelled], labels[labelled]
    if not most or len(values) <= 2 * MIN_ROWS_BESIDE_JUMP:
        return []
    from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

    known, counts = np.unique(values, return_counts=True)
    if len(known) > MOST_CANDIDATES:
        # A value is binned by the middle of its rows, so that a common one has a bin to itself.
        quantiles = (counts.cumsum() - counts / 2) * MOST_CANDIDATES // len(values)
        firsts = np.flatnonzero(np.diff(quantiles)) + 1
    else:
        firsts = np.arange(1, len(known))
    candidates = known[firsts - 1] / 2 + known[firsts] / 2
    bins = np.searchsorted(known[firsts], values, side="right")

    limits = {
        "max_leaf_nodes": most + 1,
        "min_weight_fraction_leaf": (MIN_ROWS_BESIDE_JUMP - 0.5) / len(values),
        "random_state": 0,
    }
    gain = MIN_BITS_PER_JUMP / len(values)
    if real:
        weights = np.bincount(bins)
        standardised = (labels - labels.mean()) / (labels.std() or 1)
        bins, targets = np.arange(len(weights)), np.bincount(bins, standardised) / weights
        # For Gaussian labels, a small fall in the variance is worth 1 / (2 ln 2) as many bits.
        tree = DecisionTreeRegressor(min_impurity_decrease=2 * math.log(2) * gain, **limits)
    else:
        classes = int(labels.max()) + 1
        pairs, weights = np.unique(bins * classes + labels, return_counts=True)
        bins, targets = np.divmod(pairs, classes)
        tree = DecisionTreeClassifier(criterion="entropy", min_impurity_decrease=gain, **limits)
    nodes = tree.fit(bins[:, None], targets, sample_weight=weights).tree_
    return sorted(candidates[nodes.threshold[nodes.feature >= 0].astype(int)].tolist())


def _distinct(values: NDArray[Any], up_to: int) -> int:
    # The first rows usually settle it.
    for part in (values[:2048], values):
        if (count := int(np.count_nonzero(~np.isnan(pd.unique(part))))) >= up_to:
            return up_to
    return count


def _categorical(column: "pd.Series[Any]", sample: Positions, most: int) -> _Inputs:
    """Give each of the commonest categories an indicator. Rare and unseen ones get none."""
    codes, names = categories(column)
    whole, fitted = (
        np.bincount(part.astype(np.intp) + 1, minlength=len(names) + 1)[1:]
        for part in (codes, codes[sample])
    )
    width = min(int(np.count_nonzero(whole)), most)
    seen = np.flatnonzero(fitted)
    # The order ignores letter case, so that a file saved in capitals gives the same inputs.
    counted = zip(fitted[seen], names[seen].tolist(), strict=True)
    commonest = sorted((-count, name.casefold(), name) for count, name in counted)[:width]
    kept = tuple(name for _, name in sorted({each[1:] for each in commonest}))
    indicators = _padded([(code - 1, code) for code in range(len(kept))], width, (np.inf, np.inf))
    # By Good and Turing, new categories are about as common as those that were seen once.
    pooled = (fitted.sum() + sum(n for n, *_ in commonest if n < -1)) / len(sample)
    return _Inputs(fill=-1, indicators=indicators, categories=kept, pooled_share=pooled)


def _padded(
    used: list[tuple[float, float]], count: int, unused: tuple[float, float]
) -> list[tuple[float, float]]:
    return used + [unused] * (count - len(used))
