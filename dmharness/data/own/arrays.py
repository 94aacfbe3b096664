"""Embeddings and images as arrays, from .npz files or from memory."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from dmharness.data.own.limits import MAX_BYTES, MAX_ROWS, check_limit, check_shape
from dmharness.data.own.names import absent, listed, match_names, name_key, quoted, tidy
from dmharness.data.own.sources import opening
from dmharness.errors import DataError

Array = NDArray[Any]
LABEL_NAMES = ("y", "label", "labels", "target")


def is_array_file(source: object) -> bool:
    return isinstance(source, Path) and source.suffix.lower() in (".npz", ".npy")


def read_archive(path: Path) -> dict[str, Array]:
    origin = tidy(path.name)
    with opening(path), path.open("rb") as stream:
        try:
            stored = np.load(stream, allow_pickle=False)
            if isinstance(stored, np.ndarray):
                return {"x": stored}
            unpacked = sum(part.file_size for part in stored.zip.infolist())
            check_limit(origin, unpacked, MAX_BYTES, "bytes unpacked")
            return {tidy(name): np.asarray(array) for name, array in stored.items()}
        except (ValueError, MemoryError):
            raise DataError(
                f"{origin} is damaged, or holds Python objects, which are never loaded because "
                "they can run code. Save numbers, and text as `labels.astype(str)`."
            ) from None


def label_name(arrays: Collection[str], label: str | None, origin: str) -> str | None:
    found = match_names(LABEL_NAMES if label is None else [label], arrays, origin)
    return next(iter(found.values()), None)


def features_in(arrays: Mapping[str, Array], name: str | None, origin: str) -> Array:
    if name is not None and (found := match_names([name], arrays, origin)):
        return arrays[found[name]]
    wide = [key for key, array in arrays.items() if array.ndim > 1 and array.size > len(array)]
    wide = wide or [key for key, array in arrays.items() if array.ndim > 1]
    if name is not None and len(arrays) > 1:
        raise absent(name, arrays, origin, "array")
    if not wide:
        raise DataError(f"{origin} has no array of features, of the shape [rows, features].")
    if len(wide) > 1:
        raise DataError(
            f"{origin}: {listed(map(quoted, wide))} could each be the features. "
            f"Name one, as in `features: {quoted(wide[0])}`."
        )
    return arrays[wide[0]]


def as_frame(arrays: Mapping[str, Array], features: Array, wanted: Collection[str]) -> pd.DataFrame:
    """Columns x0, x1..., and beside them the `wanted` arrays, such as a sensitive attribute."""
    frame = pd.DataFrame(features, columns=[f"x{index}" for index in range(features.shape[1])])
    return frame.assign(**{name: arrays[name] for name in columns_among(arrays, features, wanted)})


def columns_among(
    arrays: Mapping[str, Array], features: Array, wanted: Collection[str]
) -> list[str]:
    keys = set(map(name_key, wanted))
    return [
        n for n, array in arrays.items() if name_key(n) in keys and array.shape == (len(features),)
    ]


def model_inputs(array: Array, origin: str) -> NDArray[np.float32]:
    """[n, features], or [n, channels, height, width] with bytes scaled to 0..1."""
    if array.dtype.kind not in "biuf" or array.ndim not in (2, 3, 4) or 0 in array.shape[1:]:
        raise DataError(
            f"{origin}: the features must be numbers of the shape [rows, features], or images, "
            f"not {array.dtype.name} of the shape {list(array.shape)}."
        )
    check_limit(origin, len(array), MAX_ROWS, "rows")
    check_limit(origin, 4 * array.size, MAX_BYTES, "bytes of features")
    if array.ndim == 2:
        check_shape(origin, 0, array.shape[1])
    elif array.ndim == 3:
        array = array[:, None]
    elif array.shape[3] <= 4 < array.shape[1]:
        array = array.transpose(0, 3, 1, 2)
    with np.errstate(over="ignore"):
        inputs = np.array(array, dtype=np.float32, order="C")
    if array.ndim == 4 and array.dtype == np.uint8:
        inputs /= 255
    infinite = np.isinf(inputs).any(axis=tuple(range(1, inputs.ndim)))
    if infinite.any():
        raise DataError(f"{origin} has an infinite value, first at index {infinite.argmax()}.")
    return inputs


def check_same_shape(inputs: Array, shape: tuple[int, ...], origin: str) -> None:
    if inputs.shape[1:] != tuple(shape):
        raise DataError(
            f"{origin}: each row has the shape {list(inputs.shape[1:])}, and those of the "
            f"training data have {list(shape)}."
        )
