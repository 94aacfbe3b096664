"""The schema is fitted once on the training file, and then applied to every other file.

Test, target and prediction files all pass through `Schema.open` and `Schema.features`, so a value
gives the same input in whichever file it stands.
"""

from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from pydantic import ValidationError

from dmharness.contracts.data import Data
from dmharness.data.groups import one_hot_siblings
from dmharness.data.names import absent, listed, match_names, quoted, tidy
from dmharness.data.own import dates, images, inference, media, sources
from dmharness.data.own.categories import read_categories
from dmharness.data.own.domains import fit_domains, read_domains
from dmharness.data.own.entry import IN_MEMORY, Kind, OwnData, ReadOptions
from dmharness.data.own.inference import LeftOut
from dmharness.data.own.labels import Labels, fit_labels, read_labels, take_label, with_labels_only
from dmharness.data.own.numbers import read_numbers
from dmharness.data.own.scores import ScoreSchema, fit_scores, refuse_mismatch
from dmharness.data.own.table import (
    ColumnSchema,
    Floats,
    Habits,
    Media,
    RawColumn,
    RawTable,
    Values,
)
from dmharness.errors import DataError, suggest
from dmharness.preprocessing.preprocessors import Preprocessor, TablePreprocessor

Features = dict[str, Values] | NDArray[Any]

_LAYOUT_KEYS = ("separator", "header", "sheet", "encoding")
_HABIT_KEYS = ("decimal", "day_first")
"""If these were stated for the training file, a new file that plainly does otherwise wins."""
_STORED = ("kind", "unit", "fractions", "short_years", "local_times", "exact")
_NOT_FEATURES = "neither the features nor the label"


@dataclass(frozen=True)
class Schema:
    options: ReadOptions
    habits: Habits = field(default_factory=Habits)
    columns: Mapping[str, ColumnSchema] = field(default_factory=dict)
    """The inputs of a table. Arrays and images have none."""
    shape: tuple[int, ...] = ()
    """The shape of one row of an array, or of one image."""
    dtype: str = "float32"
    pixels: images.PixelScale | None = None
    stated: Collection[str] = ()
    """The keys of `options` that were stated for the new file itself."""
    scores: ScoreSchema | None = None
    """If the inputs are another model's scores, how they are read. They become an array."""

    @staticmethod
    def of_scores(options: ReadOptions, habits: Habits, scores: ScoreSchema) -> "Schema":
        if scores.columns:  # They were found in a table, so no array has their name.
            options = options.model_copy(update={"features": None})
        columns = dict.fromkeys(scores.columns, ColumnSchema("numeric"))
        return Schema(options, habits, columns, scores=scores)

    @property
    def media(self) -> dict[str, Media]:
        return {name: column.media for name, column in self.columns.items() if column.media}

    @property
    def takes_a_list(self) -> bool:
        """Whether a row is one text, path or score, so that a list or a Series holds new rows."""
        return self.scores.width == 1 if self.scores else len(self.columns) == len(self.media) == 1

    def open(self, given: Any, role: str = "the") -> RawTable:
        """Open another file. It need not be laid out like the training file."""
        photographs = [name for name, kind in self.media.items() if kind == "image"]
        if photographs and isinstance(given, Path) and images.PICTURE.fullmatch(given.suffix):
            given = given if given.is_dir() else pd.Series([str(given)])
        if self.takes_a_list and getattr(given, "ndim", None) == 1:
            named = dict.fromkeys(self.columns, given)
            given = pd.DataFrame(named) if named else np.asarray(given)[:, None]
        expected = {n: None if c.media else c.categories for n, c in self.columns.items()}
        layout = {key: None for key in _LAYOUT_KEYS if key not in self.stated}
        unaided, table = self.options.model_copy(update=layout), None
        if unaided != self.options and self.options.header != 0:
            with suppress(DataError):
                table = sources.read_table(given, unaided, expected, role)
        if table is None or len(table.find(expected)) < len(expected):
            table = sources.read_table(given, self.options, expected, role)
        if table.habits.separator in (self.habits.separator, ""):
            table.habits.decimal = table.habits.decimal or self.habits.decimal
        if table.habits.day_first is None:
            table.habits.day_first = self.habits.day_first
        if self.scores:
            return table
        if photographs and table.files is not None:
            media.list_files(table, photographs[0])
        elif self.media and table.array is not None:
            raise DataError(
                f"{table.origin} has no names of columns. Give a table with "
                f"{listed(map(quoted, self.columns))}."
            )
        elif self.columns and (table.array is not None or table.files is not None):
            sources.spread_array(table, self.columns)
        return table

    def features(self, table: RawTable) -> Features:
        """Read the inputs of an opened file. Their columns are taken out of the table."""
        if self.scores:
            return self.scores.read(table)
        if self.columns:
            found = table.find(self.columns)
            if lacking := [name for name in self.columns if name not in found]:
                others = table.columns.keys() - found.values()
                raise absent(lacking[0], others or table.columns, table.origin)
            return {n: _read_column(table.take(found[n]), c) for n, c in self.columns.items()}
        channels = self.shape[0] - (self.pixels.transparent != "none") if self.pixels else 0
        if table.files is not None and channels in (1, 3):
            shape = (channels, *self.shape[1:])
            return images.read_images(table.files, shape, self.pixels, table.origin)[1]
        if table.array is None:
            folder = ", or a folder of images" if channels in (1, 3) else ""
            raise DataError(
                f"{table.origin} does not hold what the training data does. Give an array or an "
                f".npz file with rows of the shape {list(self.shape)}{folder}."
            )
        inputs = images.read_array(table, self.pixels, self.dtype)[1]
        if inputs.shape[1:] != self.shape:
            raise DataError(
                f"{table.origin}: each row has the shape {list(inputs.shape[1:])}, and those of "
                f"the training data have {list(self.shape)}."
            )
        return inputs

    def stored(self) -> dict[str, Any]:
        """Return the schema as JSON. That gets published, so it has no categories or ranges."""
        keys = self.options.model_dump(mode="json", exclude_defaults=True, exclude={"kinds"})
        habits = asdict(self.habits) | {key: keys.pop(key) for key in _HABIT_KEYS if key in keys}
        columns = {n: {key: getattr(c, key) for key in _STORED} for n, c in self.columns.items()}
        pixels = self.pixels and asdict(self.pixels)
        stored = {"keys": keys, "habits": habits, "columns": columns, "pixels": pixels}
        return stored | ({"scores": asdict(self.scores)} if self.scores else {})

    @staticmethod
    def restored(
        stored: Mapping[str, Any], fitted: Preprocessor, further: Mapping[str, Any]
    ) -> "Schema":
        """Rebuild a saved model's schema. `further` has the columns that only form its groups."""
        options, habits = ReadOptions(**stored.get("keys", {})), Habits(**stored.get("habits", {}))
        if "scores" in stored:
            return Schema.of_scores(options, habits, ScoreSchema(**stored["scores"]))
        lows, highs = fitted.arrays["low"], fitted.arrays["high"]
        described = stored.get("columns", {})
        embedded = {n: c for n, kept in described.items() if (c := ColumnSchema(**kept)).media}
        if embedded or isinstance(fitted, TablePreprocessor):
            columns, inputs = dict(embedded), []
            if isinstance(fitted, TablePreprocessor):
                inputs = [*zip(fitted.columns.items(), zip(lows, highs, strict=True), strict=True)]
            grouped = (((name, how["categories"]), how["range"]) for name, how in further.items())
            for (name, kept), (low, high) in (*inputs, *grouped):
                # The preprocessor also has a backbone's features, which no file does.
                if embedded and (name in embedded or name not in described):
                    continue
                kind = "numeric" if kept is None else "categorical"
                fields = {"kind": kind} | described.get(name, {})
                columns[name] = ColumnSchema(**fields, low=low, high=high, categories=kept or ())
            return Schema(options, habits, columns)
        pixels = None
        # A plugin's dataset stores no schema, and its images lie in 0..1.
        if len(fitted.shape) == 3:
            in_0_to_1 = {"divisors": {"float32": 1, "float64": 1, "uint8": 255}, "peak": highs[0]}
            pixels = images.PixelScale(**stored.get("pixels") or in_0_to_1)
        return Schema(options, habits, {}, fitted.shape, lows.dtype.name, pixels)

    def with_keys(self, keys: Mapping[str, Any]) -> "Schema":
        """Add the keys that the user states for a new file. They cannot change a column's kind."""
        valid = [key for key in ReadOptions.model_fields if key != "kinds"]
        for key in keys:
            if key not in valid:
                advice = suggest(tidy(key), valid)
                raise DataError(f"{quoted(key)} is no key for new rows. {advice}")
        try:
            changes = ReadOptions(**keys).model_dump(exclude_unset=True)
        except ValidationError as error:
            problem = error.errors()[0]
            raise DataError(f"`{problem['loc'][0]}` is not valid: {problem['msg']}.") from None
        if changes.get("missing"):
            changes["missing"] = (*self.options.no_category, *changes["missing"])
        return replace(self, options=self.options.model_copy(update=changes), stated=set(keys))


def default_reading(data: Data) -> dict[str, Any]:
    """Return the stored schema of a plugin's data, if its preprocessor will not tell enough."""
    features = data.source.train.features
    if data.is_scores:
        return {"scores": asdict(ScoreSchema("logits", (), len(data.classes)))}
    if not data.media or not isinstance(features, pd.DataFrame):
        return {}
    numeric = dict.fromkeys(features.select_dtypes("number"), "numeric")
    kinds = dict.fromkeys(features, "categorical") | numeric | dict(data.media)
    return {"columns": {name: {"kind": kind} for name, kind in kinds.items()}}


def _read_column(cells: RawColumn, column: ColumnSchema) -> Values:
    if column.media:
        return media.read_media(cells, column)
    if column.kind == "categorical":
        return read_categories(cells, column)[1]
    if column.kind == "date":
        return dates.read_dates(cells, column)[1]
    serials = dates.as_serials(cells, column)
    return read_numbers(cells, column)[1] if serials is None else serials


class Times(NamedTuple):
    name: str
    column: ColumnSchema
    values: Floats


@dataclass
class ParsedFile:
    """The training file, the test file or the target of a dataset, once it is read."""

    table: RawTable
    schema: Schema
    labels: Labels
    features: Features = field(default_factory=dict)
    left_out: dict[str, LeftOut] = field(default_factory=dict)
    identifiers: dict[str, RawColumn] = field(default_factory=dict)
    """The columns by which rows may belong together, under their names in the training file."""
    time: Times | None = None
    weights: Floats | None = None
    domains: pd.Categorical | None = None


def read_file(
    entry: OwnData,
    role: str,
    needed: Collection[str],
    training: ParsedFile | None = None,
    backbone: bool = False,
) -> ParsedFile:
    """Read the entry's `file` and fit the schema, or its `test` or `target` by that schema.

    `needed` may name columns that a task reads, which stay inputs whatever they look like. For a
    `backbone`, free text and paths of photographs are inputs, and a folder is a column of paths.
    """
    source, stated = getattr(entry, role), entry.label if isinstance(entry.label, str) else None
    if training is None and isinstance(entry.label, IN_MEMORY) and not isinstance(source, tuple):
        source = source, entry.label
    is_a_pair = isinstance(source, tuple)
    given, beside = map(sources.plain, source) if is_a_pair else (sources.plain(source), None)
    if training is None:
        schema, name = Schema(entry.options), None
        expected = {stated: ()} if stated else {}
        table = sources.read_table(given, entry.options, expected, "the source")
    else:
        schema, name = training.schema, training.labels.name
        table = schema.open(given, f"the {role}")
    cells = take_label(table, given, beside, stated, name, required=role != "target")

    if training is not None:
        found = read_labels(cells, training.labels, len(table), role == "target")
        found = found if role == "target" else with_labels_only(found, table)
        return _apply(ParsedFile(table, schema, found), entry, role, training)
    assert cells is not None
    of_the_label = match_names(entry.kinds, [cells.name], table.origin)
    are_classes = table.files is not None or "categorical" in map(entry.kinds.get, of_the_label)
    if entry.scores:
        scores, found = fit_scores(cells, entry)
        schema = Schema.of_scores(entry.options, table.habits, scores)
    else:
        found = fit_labels(cells, entry, are_classes)
    domains, spared = None, None
    if entry.domain is not None:
        domains, spared = fit_domains(table.cells(table.require(entry.domain)), found)
    file = ParsedFile(table, schema, with_labels_only(found, table, spared), domains=domains)
    kinds = {name: kind for name, kind in entry.kinds.items() if name not in of_the_label}
    if backbone and table.files is not None:
        media.list_files(table, media.FOLDER_COLUMN)
        kinds[media.FOLDER_COLUMN], table.files = "image", None
    return _fit(file, entry, kinds, needed, backbone)


def _fit(
    file: ParsedFile,
    entry: OwnData,
    kinds: Mapping[str, Kind],
    needed: Collection[str],
    backbone: bool,
) -> ParsedFile:
    """Decide which columns of the training file are inputs, and fit the schema on them."""
    table, scores = file.table, file.schema.scores
    if scores:
        scores, table.array = scores.fitted(table)
        refuse_mismatch(table.array, file.labels, table.origin)
    file.left_out = dict.fromkeys(table.misfits, LeftOut(_NOT_FEATURES))
    aside = dict.fromkeys(table.columns if table.array is not None else (), _NOT_FEATURES)
    aside |= dict.fromkeys(table.index, "the index")
    domain = None if entry.domain is None else table.require(entry.domain)
    # An array is meant as a table if it holds text, or if a task or a key names a column.
    if not scores and table.array is not None and (own := sources.array_column_names(table)):
        inputs = [*needed, *(name for name, kind in entry.kinds.items() if kind != "identifier")]
        named = [*inputs, *entry.kinds, *entry.drop, *(entry.split_by or ()), entry.time or ""]
        named.append(entry.weights or "")
        holds_text = table.array.dtype.kind in "OUS"
        further = set(table.find(inputs).values()) - {domain}
        if match_names(named, own, table.origin) or further or holds_text:
            sources.spread_array(table)

    kinds = {table.require(name): kind for name, kind in kinds.items()}
    read_by_tasks = set(table.find(needed).values())
    if scores and (wanted := read_by_tasks - {domain}):
        raise DataError(
            f"{table.origin}: a task names the column {quoted(min(wanted))}, but with "
            f"`{scores.kind}` it gets only the scores. Remove `{scores.kind}` to use the table."
        )
    kept = set() if scores else (read_by_tasks | set(kinds)) - {domain}
    file.identifiers = {n: table.cells(n) for n in map(table.require, entry.split_by or ())}
    splitting = dict.fromkeys(file.identifiers, "`split_by` names it")
    if entry.time is not None:
        cells = table.cells(table.require(entry.time))
        measured = None if kinds.get(cells.name) == "date" else inference.measured_column(cells)
        file.time = _times(cells, *measured or dates.read_dates(cells), is_training=True)
        splitting[cells.name] = "`time` names it"
    if entry.weights is not None:
        cells = table.cells(table.require(entry.weights))
        file.weights, splitting[cells.name] = _weights(cells), "`weights` names it"
    if domain is not None:
        splitting[domain] = "`domain` names it"
    unused = {name: why for name, why in aside.items() if name not in kept}
    unused |= dict.fromkeys(table.find(entry.drop).values(), "as asked")
    unused |= {name: why for name, why in splitting.items() if name not in kept}
    fitted = _fit_columns(file, kinds, kept, unused, splitting, entry.split_by is None, backbone)

    pixels: images.PixelScale | None
    if scores:
        schema = replace(file.schema, scores=scores)
        return replace(file, schema=schema, features=np.asarray(table.array))
    if table.files is not None:
        shape = images.common_shape(table, entry.image_size)
        pixels, array = images.read_images(table.files, shape, None, table.origin)
    elif table.array is not None:
        pixels, array = images.read_array(table)
    else:
        values = {name: each for name, (_, each) in fitted.items()}
        originals = {name: each for name, each in values.items() if name in read_by_tasks}
        if domain is not None and file.domains is not None:
            originals[domain] = file.domains
        file.left_out |= _giveaways(values, file.labels, kept, originals)
        columns = {name: each for name, (each, _) in fitted.items() if name not in file.left_out}
        if not columns:
            why = listed(f"{quoted(name)} ({each.reason})" for name, each in file.left_out.items())
            raise DataError(f"{table.origin} has no column to predict from. {why}".strip())
        schema = Schema(entry.options, table.habits, columns)
        return replace(file, schema=schema, features={name: values[name] for name in columns})
    schema = Schema(entry.options, table.habits, {}, array.shape[1:], array.dtype.name, pixels)
    return replace(file, schema=schema, features=array)


def _fit_columns(
    file: ParsedFile,
    kinds: Mapping[str, Kind],
    kept: Collection[str],
    unused: Mapping[str, str],
    splitting: Collection[str],
    finds_identifiers: bool,
    backbone: bool,
) -> dict[str, inference.Fitted]:
    """Return the columns that are inputs. The others go to `left_out` and `identifiers`."""
    inputs: dict[str, inference.Fitted] = {}
    doubtful: list[tuple[RawColumn, LeftOut]] = []

    def leave_out(cells: RawColumn, why: LeftOut) -> None:
        inputs.pop(cells.name, None)
        file.left_out[cells.name] = replace(why, reason=unused.get(cells.name, why.reason))
        if why.evidence == "stated" or (why.evidence and finds_identifiers):
            file.identifiers[cells.name] = cells

    for name in list(file.table.columns):
        cells, kind = file.table.take(name), kinds.get(name)
        fitted: inference.Fitted | LeftOut | None
        if name not in unused:
            fitted = inference.fit_column(cells, kind, name in kept, backbone)
        else:  # Dropping an identifier does not make its rows independent, so it is still found.
            fitted = LeftOut("") if name in splitting else inference.as_left_out(cells, kind)
        if isinstance(fitted, tuple):
            inputs[name] = fitted
        else:
            leave_out(cells, fitted or LeftOut(""))
        is_settled = isinstance(fitted, LeftOut) or name in kept or (fitted and fitted[0].media)
        if not is_settled and (doubt := inference.doubtful_identifier(cells)):
            doubtful.append((cells, doubt))

    for cells, doubt in doubtful:
        others = {name: values for name, (_, values) in inputs.items() if name != cells.name}
        array = file.table.array
        if inference.rows_are_alike(cells, some_columns(others if array is None else array)):
            leave_out(cells, doubt)
    return inputs


def is_missing(values: Values) -> NDArray[np.bool_]:
    return np.asarray(values == "" if values.dtype == object else pd.isna(values))


def some_columns(features: Features) -> list[Any]:
    """Return a table's numbers and categories, or up to 64 evenly spaced columns of an array."""
    if isinstance(features, dict):
        return [values for values in features.values() if values.dtype != object]
    flat = features.reshape(len(features), -1)
    sample = flat[:, :: flat.shape[1] // 64 + 1].T
    return list(sample.astype(np.float64)) if flat.dtype.kind in "biuf" else []


def _giveaways(
    values: dict[str, Values], label: Labels, kept: Collection[str], originals: Mapping[str, Any]
) -> dict[str, LeftOut]:
    """A second label would give the answer away, and a copy of the `originals` the group."""
    free = {name: each for name, each in values.items() if name not in kept}
    known: Any = slice(None) if label.known.all() else label.known
    reasons = {}
    if label.classes:
        labelled = {name: each[known] for name, each in free.items() if each.dtype != object}
        siblings = one_hot_siblings(labelled, label.name, label.named[known], cautious=True)
        reasons = dict.fromkeys(siblings, f"a one-hot sibling of {quoted(label.name)}")
    for name, each in free.items():
        copied = [label.name] if inference.is_a_copy(each[known], label.values[known]) else []
        copied += [n for n, other in originals.items() if inference.is_a_copy(each, other)]
        if copied:
            reasons[name] = f"a copy of {quoted(copied[0])}"
    return {name: LeftOut(f"{reason} (`kinds` can keep it)") for name, reason in reasons.items()}


def _times(cells: RawColumn, column: ColumnSchema, values: Any, is_training: bool) -> Times:
    if is_training and column.kind == "numeric" and dates.look_like_dates(values):
        cells.refuse(
            ~np.isnan(values),
            "looks like a date with the year last, which as a number is out of order. Write it as "
            "2024-01-31 or 2024-01.",
        )
    cells.refuse(np.isnan(values), "is missing, and `time` needs a value in every row.")
    return Times(cells.name, column, values)


def _weights(cells: RawColumn) -> Floats:
    values = read_numbers(cells)[1]
    cells.refuse(np.isnan(values), "is missing, and `weights` needs a value in every row.")
    cells.refuse(values <= 0, "is not positive, as a weight must be. Correct or remove its row.")
    return np.asarray(values, dtype=np.float64)


def _apply(file: ParsedFile, entry: OwnData, role: str, training: ParsedFile) -> ParsedFile:
    """Check that a test or target file has the training file's columns, and read them."""
    table, schema = file.table, file.schema
    for name in [*(entry.split_by or ()), *([entry.time] if entry.time else [])]:
        if not table.find([name]):
            cause = f"{quoted(name)}, by which the rows are split, so its rows cannot be checked"
            if role == "test":
                raise DataError(f"{table.origin} has no column {cause} against the training rows.")
            table.notes.append(f"there is no column {cause}")
    file.identifiers = {n: table.cells(own) for n, own in table.find(training.identifiers).items()}
    if (time := training.time) and (found := table.find([time.name])):
        cells = table.cells(found[time.name])
        file.time = _times(cells, time.column, _read_column(cells, time.column), is_training=False)
    if entry.weights is not None:
        if role == "test" or table.find([entry.weights]):
            file.weights = _weights(table.cells(table.require(entry.weights)))
        else:
            table.notes.append(f"there is no column {quoted(entry.weights)}, so rows count equally")
    if entry.domain is not None and training.domains is not None:
        file.domains = read_domains(table.cells(table.require(entry.domain)), training.domains)
    for name in table.find(entry.drop).values():
        file.left_out[name] = LeftOut("as asked")
        del table.columns[name]

    if schema.columns and not schema.scores and table.format != "archive":
        # A column of its own is an error, unless the training file would have left it out too.
        found = table.find([*schema.columns, *training.left_out])
        lacking, extra = [name for name in schema.columns if name not in found], []
        shared = {*found.values(), *table.index}
        for name in [name for name in table.columns if name not in shared]:
            # With a backbone, training would have read its text or its photographs.
            left_out = inference.as_left_out(table.take(name))
            if left_out and not (left_out.media and schema.media):
                file.left_out[name] = left_out
            else:
                extra.append(name)
        sides = (training.table.origin, lacking), (table.origin, extra)
        if only := [f"only {side} has {listed(map(quoted, own))}" for side, own in sides if own]:
            raise DataError(
                f"The columns of {training.table.origin} and {table.origin} differ: "
                f"{'; '.join(only)}. Rename them, or add them to `drop`."
            )
    file.features = schema.features(table)
    for name, values in file.features.items() if isinstance(file.features, dict) else ():
        if is_missing(values).all():
            table.notes.append(f"{quoted(name)} has no value here, so the model cannot use it")
    return file
