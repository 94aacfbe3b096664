"""Training, validation and test rows for one seed."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dmharness.contracts.data import Domain
from dmharness.contracts.task import Split
from dmharness.data.encoding import Encoder, fit_encoder
from dmharness.data.lazy import MOST_DENSE_BYTES, Inputs, LazyInputs, Part
from dmharness.training.randomness import seed_sequence

Integers = NDArray[np.int64]


def validation_mask(strata: NDArray[Any], fraction: float, seed: int) -> NDArray[np.bool_]:
    """Marks that fraction of each stratum. The counts do not depend on the seed.

    Real values, such as the labels of a regression, are stratified by their quartiles.
    """
    if strata.dtype.kind == "f":
        strata = np.digitize(strata, np.quantile(np.nan_to_num(strata), [0.25, 0.5, 0.75]))
    generator = np.random.default_rng(seed_sequence(seed, "split"))
    held_out = np.zeros(len(strata), dtype=np.bool_)
    for stratum in np.unique(strata):
        rows = generator.permutation(np.flatnonzero(strata == stratum))
        held_out[rows[: round(fraction * len(rows))]] = True
    return held_out


def encoded_splits(
    domain: Domain,
    held_out: NDArray[np.bool_],
    *,
    groups: tuple[Integers, Integers] | int = 0,
    encoder: Encoder | None = None,
) -> tuple[tuple[Split, Split, Split], Encoder]:
    """The training, validation and test splits, and the encoder that made their inputs.

    `groups` holds the group of each training and each test row, or one group for them all.
    Unless an encoder is given, one is fitted on the rows that are not held out.
    """
    train, test = domain.train, domain.test
    if isinstance(groups, int):
        groups = np.full(len(train.labels), groups), np.full(len(test.labels), groups)
    encoder = encoder or fit_encoder(train, ~held_out)
    size = 4 * (len(train.labels) + len(test.labels)) * math.prod(encoder.shape)

    def inputs(part: Part, rows: Integers) -> Inputs:
        lazy = LazyInputs((part,), rows, encoder.shape)
        return lazy if size > MOST_DENSE_BYTES else np.asarray(lazy)

    known, unseen = (
        Part(encoder.reader(r.features), len(r.labels), encoder) for r in (train, test)
    )
    fitted, validation = (
        Split(inputs(known, rows), train.labels[rows], groups[0][rows])
        for rows in (np.flatnonzero(~held_out), np.flatnonzero(held_out))
    )
    tested = Split(inputs(unseen, np.arange(unseen.count)), test.labels, groups[1])
    return (fitted, validation, tested), encoder
