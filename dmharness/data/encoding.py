"""Fitting an encoding of features as float32 inputs, on training rows alone."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from dmharness.contracts.data import Rows
from dmharness.data.encoders import (
    ArrayEncoder,
    Positions,
    TableEncoder,
    blocks,
    categories,
    numbers,
)
from dmharness.data.encoders import Encoder as Encoder
from dmharness.data.thresholds import thresholds
from dmharness.errors import DataError

MOST_FITTED_ROWS = 100_000
FEWEST_RAMPS, MOST_RAMPS = 2, 6
MOST_STEPS = 26
ROWS_PER_STEP = 300
ROWS_PER_INPUT = 4
MOST_NUMERIC_INPUTS = 512
"""Of all columns together, unless that leaves one with less than FEWEST_RAMPS."""
FEWEST_CATEGORIES, MOST_CATEGORIES = 16, 256
MOST_CATEGORY_INPUTS = 2048
"""Likewise, unless that leaves one with less than FEWEST_CATEGORIES."""


@dataclass
class _Inputs:
    """What one column becomes. Inputs that it has no use for are there, but always 0."""

    fill: float
    ramps: list[tuple[float, float]] = field(default_factory=list)  # start, span
    indicators: list[tuple[float, float]] = field(default_factory=list)  # above, up to
    categories: tuple[str, ...] | None = None


def fit_encoder(rows: Rows, training: NDArray[np.bool_]) -> Encoder:
    """Tables become centred ramps, steps and indicators. Arrays are standardised as a whole.

    Rows outside `training` only size the encoding, by adding inputs that are always 0: the seeds
    of a stack split the rows differently, yet must agree on the width.
    """
    sample = np.flatnonzero(training)
    if not len(sample):
        raise DataError("there are no training rows")
    if len(sample) > MOST_FITTED_ROWS:
        sample = np.sort(np.random.default_rng(0).choice(sample, MOST_FITTED_ROWS, replace=False))
    if isinstance(rows.features, pd.DataFrame):
        return _fit_table(rows.features, rows.labels, sample)
    return _fit_array(rows.features, sample)


def _fit_array(features: NDArray[Any], sample: Positions) -> ArrayEncoder:
    parts = [sample[block] for block in blocks(len(sample), features[0].size)]
    counts, sums = np.zeros((2, *features.shape[1:]))
    for part in parts:
        values = features[part]
        known = np.isfinite(values)
        counts += known.sum(0)
        sums += values.sum(0, dtype=np.float64, where=known)
    count = max(counts.sum(), 1)
    mean = sums.sum() / count
    offsets = (features[part] - mean for part in parts)
    variance = sum(np.square(each).sum(where=np.isfinite(each)) for each in offsets) / count
    fitted = {
        "fill": np.where(counts, sums / np.maximum(counts, 1), mean),
        "mean": [mean],
        "deviation": [np.sqrt(variance) or 1.0],
    }
    dtype = np.result_type(features.dtype, np.float32)
    return ArrayEncoder({name: np.asarray(value, dtype) for name, value in fitted.items()})


def _fit_table(frame: pd.DataFrame, labels: NDArray[Any], sample: Positions) -> TableEncoder:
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

    columns, ramp_rows, indicator_rows, fill = {}, [], [], []
    for source, (name, column) in enumerate(frame.items()):
        if column.dtype.kind in "iuf":
            inputs = _numeric(numbers(column), labels, sample, ramps, steps)
        else:
            inputs = _categorical(column, sample, kept)
        columns[str(name)] = inputs.categories
        fill.append(inputs.fill)
        ramp_rows += [(source, *ramp) for ramp in inputs.ramps]
        indicator_rows += [(source, *indicator) for indicator in inputs.indicators]
        if column.hasnans:
            seen = column.iloc[sample].hasnans
            indicator_rows.append((frame.shape[1] + source, 0 if seen else np.inf, np.inf))
    if len(columns) < frame.shape[1]:
        raise DataError("two columns have the same name")
    if not ramp_rows and not indicator_rows:
        raise DataError("every column is constant, so there is nothing to predict from")

    ramp, indicator = (np.reshape(rows, (-1, 3, 1)) for rows in (ramp_rows, indicator_rows))
    arrays = {
        "fill": np.array(fill, dtype=np.float64)[:, None],
        "ramp_source": ramp[:, 0, 0].astype(np.int64),
        "start": ramp[:, 1].astype(np.float64),
        "span": ramp[:, 2].astype(np.float64),
        "indicator_source": indicator[:, 0, 0].astype(np.int64),
        "above": indicator[:, 1].astype(np.float64),
        "up_to": indicator[:, 2].astype(np.float64),
        "centre": np.zeros((len(ramp) + len(indicator), 1), dtype=np.float32),
    }
    uncentred = TableEncoder(arrays, columns)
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
        ramps=_padded([*zip(edges[:-1], np.diff(edges), strict=True)], ramps, (0, np.inf)),
        indicators=_padded([(cut, np.inf) for cut in cuts], steps, (np.inf, np.inf)),
    )


def _distinct(values: NDArray[Any], up_to: int) -> int:
    # The first rows usually settle it.
    for part in (values[:2048], values):
        if (count := int(np.count_nonzero(~np.isnan(pd.unique(part))))) >= up_to:
            return up_to
    return count


def _categorical(column: "pd.Series[Any]", sample: Positions, most: int) -> _Inputs:
    """An indicator for each of the commonest. Rare and unseen categories are pooled as none."""
    codes, names = categories(column)
    whole, fitted = (
        np.bincount(part.astype(np.intp) + 1, minlength=len(names) + 1)[1:]
        for part in (codes, codes[sample])
    )
    width = min(int(np.count_nonzero(whole)), most)
    seen = np.flatnonzero(fitted)
    # Ordered whatever the letter case, so that a file saved in capitals gives the same inputs.
    counted = zip(fitted[seen], names[seen].tolist(), strict=True)
    commonest = sorted((-count, name.casefold(), name) for count, name in counted)[:width]
    kept = tuple(name for _, name in sorted({each[1:] for each in commonest}))
    indicators = _padded([(code - 1, code) for code in range(len(kept))], width, (np.inf, np.inf))
    return _Inputs(fill=-1, indicators=indicators, categories=kept)


def _padded(
    used: list[tuple[float, float]], count: int, unused: tuple[float, float]
) -> list[tuple[float, float]]:
    return used + [unused] * (count - len(used))
