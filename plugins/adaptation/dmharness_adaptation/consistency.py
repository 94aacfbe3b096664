"""How good predictions look when there are no labels to check them against."""

import numpy as np
from numpy.typing import NDArray

NEIGHBOURS = 5
MOST_ROWS = 5000
"""The search for neighbours is quadratic, and more rows would hardly steady the result."""


def neighbour_information(
    inputs: NDArray[np.float32], predicted: NDArray[np.int64], classes: int
) -> float:
    """What a row's predicted class tells about those of its nearest inputs, from 0 to 1.

    It is high only if similar rows get one class and all classes are used. Confidence would
    instead reward matching so strong that it splits a cluster to fill the source's class shares.
    """
    from sklearn.metrics import mutual_info_score
    from sklearn.neighbors import NearestNeighbors

    rows = np.random.default_rng(0).permutation(len(inputs))[:MOST_ROWS]
    search = NearestNeighbors(n_neighbors=NEIGHBOURS).fit(inputs[rows].reshape(len(rows), -1))
    own = predicted[rows]
    theirs = own[search.kneighbors(return_distance=False)].ravel()
    own = np.repeat(own, NEIGHBOURS)
    return float(mutual_info_score(np.r_[own, theirs], np.r_[theirs, own]) / np.log(classes))
