"""Find a file's labels in whatever form they came, and read them as classes or as real numbers."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from dmharness.contracts.data import UNLABELLED
from dmharness.data.names import (
    absent,
    listed,
    match_names,
    name_key,
    quoted,
    tidy,
    value_key,
)
from dmharness.data.own import table as raw
from dmharness.data.own.categories import TRUTH, is_boolean, natural_order, read_categories
from dmharness.data.own.entry import OwnData
from dmharness.data.own.inference import FEW_VALUES, measured_column
from dmharness.data.own.numbers import read_numbers
from dmharness.data.own.sources import LABEL_NAMES
from dmharness.data.own.table import MAX_CLASSES, ColumnSchema, Floats, RawColumn, RawTable
from dmharness.data.partition import Mask
from dmharness.errors import DataError, suggest
from dmharness.text import counted

ROWS_OF_A_CLASS = 5
AS_THE_RARER = "as the rarer"
_SPLITS = ("train", "training", "val", "valid", "validation", "test", "testing")


@dataclass(frozen=True)
class Labels:
    name: str
    column: ColumnSchema
    values: NDArray[Any]
    """They are indices into `classes` or UNLABELLED, or for a regression numbers or NaN."""
    choice: str = ""
    """For the summary, a decision that the user can overrule."""

    @property
    def classes(self) -> tuple[str, ...]:
        return tuple(self.column.categories)

    @property
    def known(self) -> Mask:
        return np.asarray(self.values != UNLABELLED if self.classes else ~np.isnan(self.values))

    @property
    def named(self) -> pd.Categorical:
        classes: pd.Index[Any] = pd.Index(self.classes)
        return pd.Categorical.from_codes(self.values, classes)

    def describe(self) -> str:
        values = self.values[self.known]
        if not len(values):
            return "none"
        if not self.classes:
            return f"numbers from {values.min():g} to {values.max():g}"
        counts = zip(self.classes, np.bincount(values, minlength=len(self.classes)), strict=True)
        return listed((f"{quoted(name)} {count:,}" for name, count in counts), FEW_VALUES)


def take_label(
    table: RawTable,
    given: Any,
    beside: Any,
    stated: str | None,
    trained: str | None,
    required: bool,
) -> RawColumn | None:
    """Take the label out of the table, so that it cannot become an input under any spelling.

    `given` is what the table was read from, and `beside` the labels if they came separately.
    The label's name is the one that it had in training, or else the one that the spec states.
    """
    name = trained or stated
    if beside is not None:
        name = _attach(table, given, beside, name)
    elif table.files is not None:
        name = _attach_subfolders(table, given, table.files, required)
    elif isinstance(given, np.ndarray) and required:
        raise DataError(f"{table.origin} has no labels. Give a pair, (features, labels).")
    elif table.format == "archive":
        stored = [*table.columns, *table.misfits]
        wanted = filter(None, [*([stated] if stated else LABEL_NAMES), trained])
        found = list(match_names(wanted, stored, table.origin).values())
        if required and not found:
            raise absent(name or LABEL_NAMES[0], stored, table.origin, "array")
        if (name := found[0] if found else None) in table.misfits:
            _check_one_each(table.misfits[found[0]], table)
    elif name is None:
        raise DataError("A table needs `label`: the name of the column to predict.")
    if table.array is None and table.files is None and (empty := table.empty_rows()).any():
        table.notes.append(f"left out {counted(int(empty.sum()), 'empty row')}")
        table.keep(~empty)
    name = table.require(name) if name is not None and (required or table.find([name])) else None
    if name in table.repeated:
        raise DataError(f"{table.origin} has several columns {quoted(name)}, the label. Keep one.")
    if not len(table):
        raise DataError(f"{table.origin} has no rows of data.")
    return None if name is None else table.take(name)


def _attach(table: RawTable, given: Any, labels: Any, name: str | None) -> str:
    """Make a column of labels that came beside the features. It replaces one of its name."""
    if isinstance(given, Path):
        raise DataError("With a file, `label` must be a name in it, not an array.")
    if isinstance(labels, pd.Series) and isinstance(given, pd.DataFrame | pd.Series):
        ours, theirs = labels.index, given.index
        if not ours.equals(theirs) and ours.sort_values().equals(theirs.sort_values()):
            raise DataError(
                f"{table.origin} and its labels have the same index in different orders."
            )
    own_name = getattr(labels, "name", None)
    name = name or (own_name if isinstance(own_name, str) else "label")
    _check_one_each(labels.shape, table)
    values = labels.array if isinstance(labels, pd.Series) else np.asarray(labels).reshape(-1)
    table.columns = {k: v for k, v in table.columns.items() if name_key(k) != name_key(name)}
    table.columns[name] = raw.to_arrow(values, table.options)
    return name


def _attach_subfolders(table: RawTable, folder: Path, files: list[Path], required: bool) -> str:
    places = [file.relative_to(folder).parts for file in files]
    if all(len(place) > 2 and place[0].lower() in _SPLITS for place in places):
        raise DataError(
            f"The subfolders of {tidy(folder.name)} are splits, not classes. Name one of them, "
            f"such as {tidy(folder.name)}/{places[-1][0]}, and another as `test`."
        )
    subfolders = [tidy(place[0]) if len(place) > 1 else None for place in places]
    if required and not any(subfolders):
        raise DataError(f"Put the images of {table.origin} in a subfolder for each class.")
    table.columns["subfolder"] = pa.chunked_array([subfolders], pa.string())
    return "subfolder"


def _check_one_each(shape: tuple[int, ...], table: RawTable) -> None:
    if shape not in ((len(table),), (len(table), 1)):
        raise DataError(
            f"{table.origin} has {counted(len(table), 'row')}, and labels of the shape "
            f"{list(shape)}. It needs one label for each row."
        )


def fit_labels(cells: RawColumn, entry: OwnData, stated_classes: bool) -> Labels:
    """Read the labels of the training file, and decide between classes and a regression."""
    place = f"{cells.table.origin}: the label {quoted(cells.name)}"
    measured = read_numbers(cells) if entry.regression else None
    if entry.regression is None and not stated_classes:
        measured = measured_column(cells)
    if measured is not None:
        column, numbers = measured
        if column.kind == "date":
            raise DataError(f"{place} holds dates. For classes, add `regression: false`.")
        if entry.regression or _is_a_quantity(numbers):
            if entry.positive is not None:
                raise DataError(f"{place} holds real numbers, so none is `positive`.")
            if not len(known := numbers[~np.isnan(numbers)]) or not np.ptp(known):
                raise DataError(f"{place} has {'one value only' if len(known) else 'no values'}.")
            choice = "a regression; `regression: false` would make classes of them"
            return Labels(cells.name, column, numbers, "" if entry.regression else choice)
        # Among numbers, `-` and the like are no class.
        cells = replace(cells, values=pc.if_else(np.isnan(numbers), None, cells.values))

    advice = "Is it the right column? For numbers, add `regression: true`."
    # Spellings are not yet merged, so this only spares the work of merging millions.
    if len(cells.distinct.text) > 10 * MAX_CLASSES:
        raw.check_limit(place, len(cells.distinct.text), MAX_CLASSES, "classes", advice)
    column, values = read_categories(cells, declared=stated_classes)
    names = list(values.categories)
    raw.check_limit(place, len(names), MAX_CLASSES, "classes", advice)
    if len(names) < 2:
        held = f"one class only, {quoted(names[0])}" if names else "no values"
        marked = (values.codes < 0).any() and entry.missing is None
        hint = " If a cell such as NA is a class, add `missing: []`." if marked else ""
        raise DataError(f"{place} has {held}. At least two classes are needed.{hint}")
    if not stated_classes:
        _refuse_stray_classes(cells, values)
    choice = ""
    if len(names) == 2:
        positive, reason = positive_class(values, entry.positive, place)
        values = values.reorder_categories(sorted(names, key=positive.__eq__))
        choice = f"{quoted(positive)} is positive, {reason}"
    elif entry.positive is not None:
        raise DataError(
            f"{place} has {len(names)} classes ({listed(map(quoted, names))}), "
            "and `positive` needs two."
        )
    elif measured is not None:
        choice = "classes; `regression: true` would make numbers of them"
    column = replace(column, categories=list(values.categories))
    return Labels(cells.name, column, values.codes.astype(np.int64), choice)


def _refuse_stray_classes(cells: RawColumn, values: pd.Categorical) -> None:
    """One `yse` would turn yes and no into three classes, of which none is the positive one."""
    counts = np.bincount(values.codes[values.codes >= 0])
    rare = counts < ROWS_OF_A_CLASS
    if (~rare).sum() == 2 and 0 < counts[rare].sum() * FEW_VALUES <= counts[~rare].min():
        usual = " nor ".join(map(quoted, values.categories[~rare]))
        cells.refuse(
            np.isin(values.codes, np.flatnonzero(rare)),
            f"is neither {usual}, like the others. Correct it, add it to `missing`, or keep it as "
            f"a class with `kinds: {{{quoted(cells.name)}: categorical}}`.",
        )


def read_labels(cells: RawColumn | None, trained: Labels, rows: int, is_target: bool) -> Labels:
    """Read the labels of a test or target file, which may hold no class of its own."""
    if is_target and cells and cells.table.files and len(cells.distinct.text) == 1:
        # One subfolder that is no class, such as `unlabelled`, is only a place to keep the images.
        subfolder = value_key(cells.distinct.text[0].as_py())
        cells = cells if subfolder in map(value_key, trained.classes) else None
    if cells is None:
        values = np.full(rows, UNLABELLED if trained.classes else np.nan)
    elif not trained.classes:
        values = read_numbers(cells, trained.column)[1]
    else:
        named = read_categories(cells, trained.column)[1]
        values = named.codes.astype(np.int64)
        if (unknown := values >= len(trained.classes)).any():
            advice = suggest(tidy(named[int(unknown.argmax())]), trained.classes)
            cells.refuse(
                unknown,
                f"is not a class of the training data. {advice} If it stands for no label, add it "
                "to `missing`.",
            )
    return Labels(trained.name, trained.column, values)


def with_labels_only(labels: Labels, table: RawTable, spared: Mask | None = None) -> Labels:
    """Drop the rows without a label from the table too, before their cells can count as strays."""
    if not labels.known.any():
        raise DataError(f"{table.origin}: no row has a label in {quoted(labels.name)}.")
    known = labels.known if spared is None else labels.known | spared
    if not known.all():
        first = int(known.argmin())
        place = quoted(table.files[first].name) if table.files else table.place(first)
        rows = counted(int((~known).sum()), "row")
        table.notes.append(f"left out {rows} without a label, first at {place}")
        table.keep(known)
    return replace(labels, values=labels.values[known])


def _is_a_quantity(numbers: Floats) -> bool:
    values, counts = np.unique(numbers[~np.isnan(numbers)], return_counts=True)
    if len(values) <= 2:
        return False
    numbered = values[0] in (0, 1) and np.ptp(values) == len(values) - 1
    classes = numbered and counts.min() >= ROWS_OF_A_CLASS and len(values) <= MAX_CLASSES
    return bool((values % 1).any() or (len(values) > FEW_VALUES and not classes))


def positive_class(values: pd.Categorical, stated: str | None, place: str) -> tuple[str, str]:
    """Return the positive one of two classes, and the reason for that choice."""
    names = {value_key(name): name for name in values.categories}
    by_truth = {TRUTH.get(key): name for key, name in names.items() if is_boolean(names)}
    if stated is not None:
        if tidy(stated) in values.categories:
            return tidy(stated), "as stated"
        key = value_key(stated)
        if (name := names.get(key) or by_truth.get(TRUTH.get(key))) is None:
            advice = suggest(tidy(stated), names.values())
            raise DataError(f"{place} has no class {quoted(stated)} to be `positive`. {advice}")
        return name, "as stated"
    first, second = values.categories
    if by_truth or "positive" in names:
        name, reason = by_truth.get(True) or names["positive"], "by its name"
    elif np.isfinite(natural_order(second)[0]):
        name, reason = second, "as the higher"
    else:
        rarer = (values == first).sum() < (values == second).sum()
        name, reason = first if rarer else second, AS_THE_RARER
    return name, f"{reason} (`positive` can choose the other)"
