"""The rows that a criterion compares: one stratum for each class and group.

Strata are numbered by true class, then by group. Parity ignores the class.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from .options import Criterion

Integers = NDArray[np.int64]


@dataclass(frozen=True)
class Strata:
    criterion: Criterion
    classes: int

    @property
    def compared_classes(self) -> range:
        """The true classes within which groups are compared. Parity has none."""
        if self.criterion == "demographic_parity":
            return range(0)
        positive_only = self.criterion == "equal_opportunity" and self.classes == 2
        return range(1 if positive_only else 0, self.classes)

    def of_rows(self, labels: Integers, groups: Integers, group_count: int) -> Integers:
        return labels * group_count + groups if self.compared_classes else groups

    def conditions(self, labels: Integers) -> list[NDArray[np.bool_]]:
        """Return a mask of the rows of each condition."""
        everyone = np.ones(len(labels), dtype=np.bool_)
        return [labels == label for label in self.compared_classes] or [everyone]

    def group_count(self, strata: int) -> int:
        return strata // self.classes if self.compared_classes else strata

    def by_condition[Part](self, parts: Sequence[Part]) -> list[list[Part]]:
        """Regroup a part for each stratum into the groups' parts for each condition."""
        groups = self.group_count(len(parts))
        starts = [label * groups for label in self.compared_classes] or [0]
        return [list(parts[start : start + groups]) for start in starts]

    def comparable(self, labels: Integers, groups: Integers) -> Integers | slice:
        """Return rows among which every group has the same mix of the compared classes.

        Groups that match within each class still differ as wholes, wherever their mixes do.
        """
        if not self.compared_classes:
            return slice(None)
        order = np.random.default_rng(0).permutation(len(labels))
        chosen = []
        for condition in self.conditions(labels):
            rows = order[condition[order]]
            members = [rows[groups[rows] == group] for group in np.unique(groups)]
            chosen += [own[: min(map(len, members))] for own in members]
        return np.concatenate(chosen)
