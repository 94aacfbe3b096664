"""A column of a DataFrame that holds a vector in each row, such as a backbone's features."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pandas.api.extensions import ExtensionArray, ExtensionDtype, take
from pandas.api.indexers import check_array_indexer

MISSING = -1

Modality = Literal["image", "text"]


class VectorsDtype(ExtensionDtype):
    name = "vectors"
    type = str

    @classmethod
    def construct_array_type(cls) -> Any:
        return Vectors


class Vectors(ExtensionArray):
    """Each row points into one shared matrix, so selecting and joining rows copies no vector.

    A single value is a label such as "vector 7", so that it can never be taken for a number.
    """

    dtype = VectorsDtype()

    def __init__(
        self,
        matrix: NDArray[np.float32],
        codes: NDArray[np.int64],
        items: Sequence[str],
        modality: Modality,
    ) -> None:
        """`codes` holds each row's line of `matrix`, or MISSING. `items` holds the path or the
        text that each line was computed from."""
        self.matrix, self.codes, self.items, self.modality = matrix, codes, items, modality

    def _with_codes(self, codes: NDArray[np.int64]) -> Self:
        return type(self)(self.matrix, codes, self.items, self.modality)

    def values_at(self, rows: NDArray[np.int64], width: int) -> NDArray[np.float32]:
        """Return the vectors [n, width] of these rows. A missing one is NaN throughout."""
        codes = self.codes[rows]
        # Where every row is missing, the matrix is empty and cannot tell the width.
        if (codes == MISSING).all():
            return np.full((len(codes), width), np.nan, np.float32)
        values = self.matrix[codes]
        values[codes == MISSING] = np.nan
        return values

    @property
    def nbytes(self) -> int:
        return self.codes.nbytes + self.matrix.nbytes

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, int | np.integer):
            return np.nan if self.codes[key] == MISSING else f"vector {self.codes[key]}"
        return self._with_codes(self.codes[check_array_indexer(self.codes, key)])

    def __eq__(self, other: Any) -> Any:
        return np.asarray(self, object) == np.asarray(other, object)

    def isna(self) -> NDArray[np.bool_]:
        return np.asarray(self.codes == MISSING)

    def copy(self) -> Self:
        return self._with_codes(self.codes.copy())

    def take(self, indexer: Any, *, allow_fill: bool = False, fill_value: Any = None) -> Self:
        codes = take(self.codes, indexer, allow_fill=allow_fill, fill_value=MISSING)
        return self._with_codes(np.asarray(codes))

    @classmethod
    def _concat_same_type(cls, to_concat: Sequence[Self]) -> Self:
        matrix = to_concat[0].matrix
        if any(each.matrix is not matrix for each in to_concat):
            raise ValueError("vectors of different columns cannot be joined into one column")
        return to_concat[0]._with_codes(np.concatenate([each.codes for each in to_concat]))

    def _values_for_factorize(self) -> tuple[NDArray[np.int64], int]:
        return self.codes, MISSING

    @classmethod
    def _from_factorized(cls, values: NDArray[np.int64], original: Self) -> Self:
        return original._with_codes(values)

    def unique(self) -> Self:
        return self._with_codes(np.fromiter(dict.fromkeys(self.codes.tolist()), np.int64))


@dataclass(frozen=True)
class MediaColumn:
    """The photographs or the texts of some rows, and where their features lie in the inputs."""

    vectors: Vectors
    start: int
    deviation: float
    """What the features were divided by."""

    def where(self, rows: Any) -> "MediaColumn":
        return MediaColumn(self.vectors[rows], self.start, self.deviation)

    @staticmethod
    def joined(parts: Sequence["MediaColumn"]) -> "MediaColumn":
        vectors = Vectors._concat_same_type([part.vectors for part in parts])
        return MediaColumn(vectors, parts[0].start, parts[0].deviation)
