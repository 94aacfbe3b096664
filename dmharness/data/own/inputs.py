"""New rows for a saved model, cleaned by the code that cleaned its training rows."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from os import PathLike
from pathlib import Path
from types import MappingProxyType
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from pydantic import ValidationError

from dmharness.data.own import arrays, images
from dmharness.data.own.entry import Kind, Reading
from dmharness.data.own.kinds import read_as
from dmharness.data.own.markers import no_category
from dmharness.data.own.names import absent, quoted, tidy
from dmharness.data.own.sources import opening, read_further_table
from dmharness.data.own.table import Expected, Habits
from dmharness.errors import DataError, suggest

_NO_KEYS: Mapping[str, Any] = MappingProxyType({})
_NONE_STATED = Reading()


def stored_reading(reading: Reading, dates: Sequence[str], habits: Habits) -> dict[str, Any]:
    """`Data.reading`: the keys that were stated, and what the training file showed."""
    keys = reading.model_dump(mode="json", exclude_defaults=True)
    # As habits, these give way to a new file that plainly writes numbers or dates otherwise.
    stated = {key: keys.pop(key) for key in ("decimal", "day_first") if key in keys}
    return keys | {"kinds": dict.fromkeys(dates, "date"), "habits": asdict(habits) | stated}


def stated_reading(keys: Mapping[str, Any]) -> Reading:
    """Keys for new rows. The kind of each column is the model's to say."""
    valid = [key for key in Reading.model_fields if key != "kinds"]
    for key in keys:
        if key not in valid:
            raise DataError(f"{quoted(key)} is no key for new rows. {suggest(tidy(key), valid)}")
    try:
        return Reading(**keys)
    except ValidationError as error:
        problem = error.errors()[0]
        raise DataError(f"`{problem['loc'][0]}` is not valid: {problem['msg']}.") from None


def _restored(stored: Mapping[str, Any], stated: Reading) -> tuple[Reading, Habits]:
    keys = dict(stored)
    try:
        habits = Habits(**keys.pop("habits", {}))
        reading = Reading(**keys)
    except (TypeError, ValidationError) as error:
        raise DataError(f"The keys for reading the data are not valid: {tidy(error)}") from None
    changes = stated.model_dump(exclude_unset=True)
    if stated.missing:
        changes["missing"] = (*no_category(reading), *stated.missing)
    return reading.model_copy(update=changes), habits


def read_table_inputs(
    source: str | PathLike[str] | pd.DataFrame | NDArray[Any],
    columns: Expected,
    reading: Mapping[str, Any] = _NO_KEYS,
    stated: Reading = _NONE_STATED,
    say: Callable[[str], object] = lambda note: None,
) -> pd.DataFrame:
    """Exactly `columns`, which maps each name to its known categories, or to None if numeric.

    There is a row for each of the source's, in order. A row of empty cells counts if data follows
    it. Blank lines, a title, totals and footnotes do not, and `say` is told of such lines.
    """
    keys, habits = _restored(reading, stated)
    path_or_frame = _path_or_frame(source, list(columns), keys)
    table = read_further_table(
        path_or_frame, keys, columns, habits, its_own=stated.model_fields_set
    )
    for note in table.notes:
        say(f"{table.origin}: {note}")
    found = table.find(columns)
    values = {}
    for name in columns:
        if name not in found:
            others = table.columns.keys() - found.values()
            raise absent(name, others or table.columns, table.origin)
    for name, known in columns.items():
        kind: Kind = keys.kinds.get(name, "numeric") if known is None else "categorical"
        values[name] = read_as(table.take(found[name]), kind, known or ()).values
    return pd.DataFrame(values, index=pd.RangeIndex(len(table)), copy=False)


def _path_or_frame(source: Any, names: list[str], keys: Reading) -> Path | pd.DataFrame:
    if isinstance(source, pd.DataFrame):
        return source
    if isinstance(source, np.ndarray):
        stored, origin = {"x": source}, "the array"
    elif arrays.is_array_file(path := Path(source)):
        stored, origin = arrays.read_archive(path), tidy(path.name)
    else:
        return path
    features = arrays.features_in(stored, keys.features, origin)
    if features.ndim != 2:
        raise DataError(f"{origin} holds images, where a table is needed.")
    return arrays.as_frame(stored, features, names)


def read_array_inputs(
    source: str | PathLike[str] | NDArray[Any],
    shape: tuple[int, ...],
    reading: Mapping[str, Any] = _NO_KEYS,
    stated: Reading = _NONE_STATED,
) -> tuple[NDArray[np.float32], list[str] | None]:
    """Rows of that `shape` and, for a folder of images, the name of each within the folder."""
    keys, _ = _restored(reading, stated)
    if not isinstance(source, str | PathLike):
        features, origin = np.asarray(source), "the array"
    elif arrays.is_array_file(path := Path(source)):
        origin = tidy(path.name)
        features = arrays.features_in(arrays.read_archive(path), keys.features, origin)
    else:
        with opening(path):
            if not path.is_dir() or len(shape) != 3 or shape[0] not in (1, 3):
                needed = "an .npz file" + (" or a folder of images" if len(shape) == 3 else "")
                raise DataError(f"{tidy(path.name)}: this model needs {needed}.")
            files, _ = images.image_files(path)
            names = [tidy(file.relative_to(path).as_posix()) for file in files]
            return images.read_images(files, tuple(shape), tidy(path.name)), names
    inputs = arrays.model_inputs(features, origin)
    arrays.check_same_shape(inputs, shape, origin)
    return inputs, None
