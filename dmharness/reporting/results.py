"""Stored results as tables and rows."""

import json
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, get_args

import numpy as np
import pandas as pd
from pydantic import TypeAdapter, ValidationError

from dmharness import records
from dmharness.disk import refuse_newer_format
from dmharness.errors import UserError
from dmharness.records import CellRecord, Column, Manifest, Role, Status, TableRecord
from dmharness.reporting.sheets import TEXT_COLUMNS, damaged, read_results, read_text, without_paths
from dmharness.reporting.statistics import Floats, Mean, mean, search_variance

GUARD = re.compile(r"^'(?='*[=+\-@\t\r])")
"""The apostrophe that keeps a spreadsheet from taking a cell of text for a formula."""
LARGEST = 1e150
"""A larger value counts as undefined, like an infinite one, because its variance would overflow."""


@dataclass(frozen=True, eq=False)
class Row:
    """One row of a table: a method, a rival, the baseline, a reference or an oracle."""

    method: str
    role: Role
    status: str
    """`ok` if every seed finished, and otherwise `skipped`, `missing`, `failed` or `incomplete`."""
    reason: str
    runs: pd.DataFrame
    """The runs that finished, indexed by seed, so that arithmetic on two rows is paired."""
    hyperparameters: Mapping[str, float] = field(default_factory=dict)
    """The tuned values, by names such as `method.weight`."""
    listed: bool = True
    """False for a rival that the task added to the table."""
    caveats: Sequence[str] = ()
    trials: pd.DataFrame = field(default_factory=pd.DataFrame)
    """The finished trials of its search."""
    saved: "Row | None" = None
    """The model that it would save, as a row with one run. Results of format 1 have none."""
    _derived: dict[str, tuple[Floats, Floats]] = field(default_factory=dict, init=False, repr=False)
    _values: dict[str, "pd.Series[float]"] = field(default_factory=dict, init=False, repr=False)
    _means: dict[str, Mean] = field(default_factory=dict, init=False, repr=False)
    _searches: dict[str, tuple[float, float]] = field(default_factory=dict, init=False, repr=False)

    @property
    def label(self) -> str:
        return f"{self.method} ({self.role})" if self.role in ("rival", "oracle") else self.method

    @property
    def competes(self) -> bool:
        return self.role in ("method", "rival", "baseline")

    @property
    def slack(self) -> str:
        """The slack `delta` that the row was given in place of a weight, or an empty string."""
        delta = self.mean("delta")
        return f"{delta.value:.3g}" if delta.count else ""

    @cached_property
    def slack_misses(self) -> int:
        """The seeds that missed the slack. One marks the row, as any could be the model in use."""
        return int((self.values("delta_met") == 0).sum()) if self.slack else 0

    def values(self, column: str) -> "pd.Series[float]":
        """Return a metric by seed, with NaN where it is undefined or was not stored."""
        if column not in self._values:
            self._values[column] = _numbers(self.runs, column, records.RESULTS_FILE)
        return self._values[column]

    def mean(self, column: str) -> Mean:
        if column not in self._means:
            self._means[column] = mean(self.values(column))
        return self._means[column]

    def replicates(self, column: str) -> Floats:
        """Return a metric [seeds, 1 + blocks] on all rows, and then without each block of rows.

        There are no blocks unless every run has stored them for this metric.
        """
        if column in self._derived:
            return self._derived[column][0]
        whole = np.asarray(self.values(column), np.float64)[:, None]
        if not self._jackknives or not all(column in each for each in self._jackknives):
            return whole
        return np.hstack([whole, whole + [each[column] for each in self._jackknives]])

    def define(self, column: str, replicates: Floats, of_trials: Floats) -> None:
        """Add a metric that a report derives, for the runs as in `replicates`, and for `trials`."""
        self._derived[column] = replicates, of_trials
        self._values[column] = pd.Series(replicates[:, 0], self.runs.index)
        self._means.pop(column, None)
        self._searches.pop(column, None)

    def trial_values(self, column: str) -> Floats:
        if column in self._derived:
            return self._derived[column][1]
        return np.asarray(_numbers(self.trials, column, records.TRIALS_FILE), np.float64)

    def search_variance(self, column: Column) -> tuple[float, float]:
        """Return the variance that the luck of its search adds to a metric, and its degrees."""
        if "chance" not in self.trials:
            return 0.0, math.inf
        if column.name not in self._searches:
            over_seeds = self.mean(column.name)
            noise = over_seeds.error**2 * over_seeds.count if over_seeds.count > 1 else 0
            scores = column.sign * self.trial_values(column.name)
            chances = self.trial_values("chance")
            self._searches[column.name] = search_variance(scores, chances, noise)
        return self._searches[column.name]

    @cached_property
    def without_blocks(self) -> list["Row"]:
        """The row as it would be without each block of rows, if its runs have stored that."""
        names = set.intersection(*map(set, self._jackknives or [{}]))
        rows = [replace(self) for _ in range(records.BLOCKS if names else 0)]
        for name in names:
            for row, values in zip(rows, self.replicates(name).T[1:], strict=True):
                row._values[name] = pd.Series(values, self.runs.index)
        return rows

    @cached_property
    def _jackknives(self) -> list[dict[str, Floats]]:
        texts: Iterable[Any] = self.runs.get(records.JACKKNIFE, [])
        try:
            stored: list[Any] = [
                json.loads(text) if isinstance(text, str) else {} for text in texts
            ]
            return [
                {n: v[0] * np.array(v[1:], float).reshape(records.BLOCKS) for n, v in run.items()}
                for run in stored
            ]
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            cause = f"'{records.JACKKNIFE}' of {self.label}: {error}"
            raise damaged(records.RESULTS_FILE, cause) from None


@dataclass(frozen=True, eq=False)
class TableResults:
    """All that is stored about one table."""

    manifest: Manifest
    record: TableRecord
    rows: list[Row]
    trials: pd.DataFrame

    def finished(self, method: str, *roles: Role) -> Row | None:
        """Return the row of that name if every seed finished. By default, oracles do not count."""
        roles = roles or ("method", "rival", "baseline", "reference")
        named = (row for row in self.rows if row.method == method and row.role in roles)
        return next((row for row in named if row.status == "ok"), None)

    @property
    def contestants(self) -> list[Row]:
        """The rows that can be ranked. A mean over the seeds that survived would flatter a row."""
        return [row for row in self.rows if row.competes and row.status == "ok"]

    @property
    def baseline(self) -> Row | None:
        return next((row for row in self.contestants if row.role == "baseline"), None)

    @cached_property
    def subject(self) -> str:
        """The dataset's name, with what tells this table from the task's others on that dataset."""
        own, tables = self.record, self.manifest.tables
        siblings = [each for each in tables if (each.task, each.dataset) == (own.task, own.dataset)]
        details = _distinguishing(own, siblings)
        if sum(_distinguishing(other, siblings) == details for other in siblings) > 1:
            details = [own.name]  # They differ in something that no record holds, such as a range.
        return own.dataset + (f" ({', '.join(details)})" if details else "")

    def column(self, name: str) -> Column:
        """Return one of the columns that the task shows."""
        for column in self.record.columns:
            if column.name == name:
                return column
        raise UserError(
            f"In {records.MANIFEST_FILE}, table {self.record.name} has no column '{name}', which "
            "its report needs. If the file was edited, restore it. If the task shows other columns "
            "than the one that it derives from, give it a report of its own."
        )

    def option(self, name: str, kind: Any) -> Any:
        """Return one of the task's options, which must be stored and have the type `kind`."""
        where = f"the option '{name}' of table {self.record.name}"
        if name not in self.record.options:
            raise damaged(records.MANIFEST_FILE, f"{where} is absent")
        try:
            return TypeAdapter(kind).validate_python(self.record.options[name], strict=True)
        except ValidationError as error:
            raise damaged(records.MANIFEST_FILE, f"{where}: {error.errors()[0]['msg']}") from None

    def lacks(self, column: Column) -> bool:
        """Tell whether no finished row has this metric, as when a target has no labels."""
        finished = [row for row in self.rows if len(row.runs)]
        return bool(finished) and not any(row.mean(column.name).count for row in finished)

    def trials_with(self, *columns: str, role: Role = "method") -> pd.DataFrame:
        """Return the finished tuning trials in which all of these columns are defined."""
        trials = self.trials
        if absent := [column for column in columns if column not in trials]:
            trials = trials.assign(**dict.fromkeys(absent, math.nan))
        defined = [_numbers(trials, column, records.TRIALS_FILE).notna() for column in columns]
        return trials[np.all([trials["role"] == role, trials["status"] == "ok", *defined], axis=0)]


def load(folder: Path) -> tuple[Manifest, list[TableResults]]:
    """Read the manifest and both CSV files. Raises UserError if one is absent or damaged."""
    manifest = _read_manifest(folder / records.MANIFEST_FILE)
    runs = _read_sheet(folder / records.RESULTS_FILE, records.RESULT_COLUMNS, "seed", manifest)
    trials = _read_sheet(folder / records.TRIALS_FILE, records.TRIAL_COLUMNS, "trial", manifest)
    trials = trials.sort_values(["method", "trial"], kind="stable")
    by_table = ((table, trials[trials["table"] == table.name]) for table in manifest.tables)
    return manifest, [
        TableResults(manifest, table, _rows(table, runs, own, manifest.seeds), own)
        for table, own in by_table
    ]


def _read_manifest(path: Path) -> Manifest:
    try:
        stored = json.loads(read_text(path))
        refuse_newer_format(stored, records.FORMAT_VERSION, path)
        manifest = Manifest.model_validate(stored)
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"])) or "top level"
        raise damaged(path, f"{where}: {first['msg']}") from None
    except (ValueError, RecursionError) as error:
        raise damaged(path, error) from None
    names = [table.name for table in manifest.tables]
    for table in manifest.tables:
        if names.count(table.name) > 1:
            raise damaged(path, f"two tables are named {table.name}")
        if not table.columns:
            raise damaged(path, f"table {table.name} has no columns to show")
    return manifest


def _read_sheet(path: Path, required: Sequence[str], key: str, manifest: Manifest) -> pd.DataFrame:
    """Read a CSV file and check it against the manifest. `key` numbers the rows of a cell."""
    frame = read_results(path.parent, path.name)
    if absent := [name for name in required if name not in frame]:
        raise damaged(path, f"it has no column '{absent[0]}'")
    numeric = {*required, *(column.name for table in manifest.tables for column in table.columns)}
    labels = {cell.method for table in manifest.tables for cell in table.cells}
    for name, values in frame.items():
        if name in TEXT_COLUMNS:
            unguarded = [text if text in labels else GUARD.sub("", text) for text in values]
            frame[name] = pd.Series(unguarded, dtype=object)
        elif values.dtype != bool and (name in numeric or values.dtype.kind in "if"):
            try:
                frame[name] = values.astype(float).where(lambda numbers: numbers.abs() < LARGEST)
            except ValueError as error:
                raise damaged(path, f"column '{name}': {error}") from None

    tables = [table.name for table in manifest.tables]
    for name, valid in (("table", tables), ("role", get_args(Role)), ("status", get_args(Status))):
        if unknown := sorted(set(frame[name]) - set(valid)):
            known = f"the tables in {records.MANIFEST_FILE}: " if name == "table" else ""
            raise damaged(path, f"{name} '{unknown[0]}' is not one of {known}{', '.join(valid)}")
    if not (frame[key] % 1 == 0).all():
        raise damaged(path, f"column '{key}' must hold a whole number in every row")
    if frame.duplicated(["table", "method", "role", key]).any():
        raise damaged(path, f"a cell has two rows for one {key}")
    # The copy joins the columns into a few blocks, which are much faster to slice.
    return frame.copy()


def _rows(record: TableRecord, runs: pd.DataFrame, trials: pd.DataFrame, seeds: int) -> list[Row]:
    runs = runs[runs["table"] == record.name]
    cells = {(cell.method, cell.role): cell for cell in record.cells}
    stored = dict(iter(runs.set_index("seed").groupby(["method", "role"], sort=False)))
    searches = dict(iter(trials[trials["status"] == "ok"].groupby(["method", "role"], sort=False)))
    rows = []
    for method, role in dict.fromkeys([*cells, *zip(runs["method"], runs["role"], strict=True)]):
        own, cell = stored.get((method, role), runs[:0]).sort_index(), cells.get((method, role))
        status, reason = _status(cell, own, seeds)
        finished = own if status == "ok" else own[own["status"] == "ok"]
        row = Row(method, role, status, reason, finished)
        if cell is not None:
            row = replace(
                row,
                hyperparameters=cell.hyperparameters,
                listed=cell.listed,
                caveats=cell.caveats,
                trials=searches[method, role] if (method, role) in searches else trials[:0],
                saved=replace(row, runs=pd.DataFrame([cell.saved])) if cell.saved else None,
            )
        rows.append(row)
    return rows


def _status(cell: CellRecord | None, runs: pd.DataFrame, seeds: int) -> tuple[str, str]:
    statuses = [*runs["status"], *([cell.status] if cell else [])]
    reason = without_paths(next(filter(None, [*runs["reason"], cell.reason if cell else ""]), ""))
    finished = f"{(runs['status'] == 'ok').sum()} of {seeds} seeds finished"
    if "failed" in statuses:
        return "failed", f"{finished}; {reason or 'no reason was stored'}"
    if "skipped" in statuses:
        return "skipped", reason or "no reason was stored"
    if runs.empty or "missing" in statuses:
        return "missing", reason or "it has not been run"
    complete = len(runs) == seeds and list(runs.index) == list(range(seeds))
    return ("ok", "") if complete else ("incomplete", finished)


def _numbers(frame: pd.DataFrame, column: str, file: str) -> "pd.Series[float]":
    if column not in frame:
        return pd.Series(math.nan, index=frame.index)
    if frame[column].dtype != float:
        raise damaged(file, f"column '{column}' holds text where numbers belong")
    return frame[column]


def _distinguishing(record: TableRecord, siblings: list[TableRecord]) -> list[str]:
    """List the site and the settings that tell a table from its siblings."""
    details = [record.site] if record.site else []
    told_apart: list[tuple[str | None, ...]] = [()] * len(siblings)
    for section in ("task", "model", "train"):
        theirs = [fixed_settings(other, section) for other in siblings]
        for key, text in fixed_settings(record, section).items():
            values = [settings.get(key) for settings in theirs]
            further = [(*known, value) for known, value in zip(told_apart, values, strict=True)]
            if key != "site" and len(set(further)) > len(set(told_apart)):
                told_apart = further
                # A value that most of the siblings share is not worth naming. Nor is one
                # that is unset, or the domains, which the site gives.
                is_rare = 2 * values.count(text) <= len(values)
                is_told = text == "none" or (record.site and key in records.DOMAIN_COLUMNS)
                if is_rare and not is_told and (section, key) != ("model", "fine_tune"):
                    details.append(f"{key}: {text}")
    # Even a table without siblings says this, or it would be taken for a frozen one.
    if blocks := record.model.get("fine_tune"):
        part = {"all": "whole backbone", 1: "last block"}.get(blocks, f"last {blocks} blocks")
        details.append(f"{part} fine-tuned")
    return details


def fixed_settings(record: TableRecord, section: str) -> dict[str, str]:
    """Return a section's options as text, without the tuned ones, whose defaults are stored."""
    stated = {"task": record.options, "model": record.model, "train": record.train}[section]
    tuned = {name for cell in record.cells for name in cell.search}
    return {key: _text(value) for key, value in stated.items() if f"{section}.{key}" not in tuned}


def _text(value: Any) -> str:
    if value in (None, [], {}):
        return "none"
    if isinstance(value, list):
        return " + ".join(map(_text, value))
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
