"""The pairs of groups over which a divergence between two groups is averaged."""

import math
from functools import cache
from itertools import combinations, pairwise

import numpy as np

FEW_GROUPS = 10


@cache
def compared_pairs(groups: int, cycles: int = 2) -> tuple[tuple[int, int], ...]:
    """Return every pair of up to FEW_GROUPS groups, and for more a fixed sample of the pairs.

    The sample joins the neighbours in at least `cycles` shuffled cycles through all the groups. So
    it grows only linearly, every group counts equally, and no group can differ unnoticed. Training
    needs two cycles: along a single one, the groups could drift far apart in small steps.
    """
    if groups <= FEW_GROUPS:
        return tuple(combinations(range(groups), 2))
    random = np.random.default_rng(0)
    count = max(cycles, math.comb(FEW_GROUPS, 2) // groups)
    orders = [random.permutation(groups).tolist() for _ in range(count)]
    return tuple(pair for order in orders for pair in pairwise([*order, order[0]]))
