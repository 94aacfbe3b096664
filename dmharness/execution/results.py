"""The rows of results.csv and trials.csv, and the manifest that describes them.

They come from the cells that this run trains, and from the folder's earlier results for the cells
that `--only` leaves out.
"""

import json
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np

from dmharness import records
from dmharness.backbones.checkpoints import LIBRARIES, as_folder
from dmharness.contracts.model import published_name
from dmharness.contracts.task import Problem, Split
from dmharness.data.files import LoadedDataset, load_datasets
from dmharness.data.names import listed
from dmharness.deployment.backbone import with_backbone_folder
from dmharness.engine.loop import Replica
from dmharness.errors import UserError
from dmharness.execution import output
from dmharness.execution.code import Code, version
from dmharness.execution.pool import Hardware
from dmharness.execution.search import (
    TRIALS_PER_STACK,
    TUNING_SEED,
    CellSearch,
    Row,
    first_seed,
    seeds_per_stack,
)
from dmharness.execution.store import Store, digest, run_keys
from dmharness.execution.work import Outcome, Stack
from dmharness.records import CellRecord, Manifest, ReportRecord, Role, TableRecord
from dmharness.registry import Registry
from dmharness.reporting import sheets
from dmharness.reporting.results import TableResults, load
from dmharness.reporting.sheets import Line, inert, without_paths
from dmharness.spec.cells import Cell, Hyperparameters, Table
from dmharness.spec.models import Spec

OTHER_CODE = "kept from an earlier run, whose code, libraries or device may have been others"
SHEETS = {
    records.RESULTS_FILE: (*records.RESULT_COLUMNS, *records.LATER_COLUMNS),
    records.TRIALS_FILE: (*records.TRIAL_COLUMNS, *records.LATER_COLUMNS),
}


@dataclass(frozen=True)
class CellRows:
    """All that the output folder says about one cell."""

    records: list[CellRecord]
    results: list[Line] = field(default_factory=list)
    trials: list[Line] = field(default_factory=list)


def table_record(
    table: Table, problem: Problem | None, hardware: Hardware, classes: Sequence[str]
) -> TableRecord:
    """Return the table's record without its cells. `problem` is None if its data is not loaded."""

    def rows_by_group(split: Split, names: Sequence[str]) -> dict[str, int]:
        return dict(zip(names, np.bincount(split.groups).tolist(), strict=True))

    task, (source, target) = table.default_task(), problem.domains if problem else ("", "")
    return TableRecord(
        name=table.name,
        task=table.task.name,
        dataset=table.dataset.name,
        site=table.site,
        part=table.part,
        source=source,
        target=target,
        options=table.options.values.model_dump(mode="json"),
        model=table.recorded_model,
        backbone=table.backbone.record if table.backbone else None,
        train=table.train.values.model_dump(mode="json"),
        selection_rule=task.selection_rule(),
        columns=list(task.columns_for(problem)),
        references=dict(task.references_for(problem)),
        validation_rows=rows_by_group(problem.validation, problem.groups) if problem else {},
        test_rows=rows_by_group(problem.test, problem.groups_in("test")) if problem else {},
        facts=dict(problem.facts) if problem else {},
        classes=list(classes) if problem and problem.classes == len(classes) else [],
        folds=table.folds,
        left_out=dict(problem.left_out) if problem else {},
        seeds_per_stack=seeds_per_stack(problem, hardware.gpu) if problem else 0,
        cells=[],
    )


def _record(cell: Cell, **fields: Any) -> CellRecord:
    settings = {"options": cell.recorded_options, "search": cell.recorded_search}
    caveats = [part.plugin.caveat for part in cell.parts if part.plugin.caveat]
    fields |= {"listed": cell.listed, "caveats": caveats}
    return CellRecord(**{"method": cell.label, "role": cell.role} | settings | fields)


def _line(cell: Cell, label: str, role: Role, seed: int) -> Line:
    table = cell.table
    where = {"task": table.task.name, "dataset": table.dataset.name, "site": table.site}
    where[records.BACKBONE_COLUMN] = published_name(table.model.values.backbone or "")
    return {"table": table.name, **where, "method": label, "role": role, "seed": seed}


def _state(failure: str) -> dict[str, str]:
    # Only the terminal and the logs show absolute paths.
    return {"status": "failed" if failure else "ok", "reason": without_paths(failure)}


def _trained(cell: Cell, row: Row, seed: int, tuned: Hyperparameters, outcome: Outcome) -> Line:
    # The weight of a cell that failed while it was being tuned is unknown, not the default.
    weight = {} if outcome.failure and not tuned else {"weight": cell.weight(tuned)}
    line = _line(cell, row.label, row.role, seed) | _state(outcome.failure)
    return inert(line | weight | outcome.columns)


def _is_storable(value: object) -> bool:
    return isinstance(value, str) or (isinstance(value, int | float) and math.isfinite(value))


def _rounded(value: float | str) -> float | str:
    """Keep as many digits as the CSV files do."""
    return value if isinstance(value, str) else float(f"{value:.8g}")


def _rows_of(search: CellSearch) -> CellRows:
    cell, own, rows = search.cell, search.rows[0], CellRows([])
    for row in search.rows:
        state = _state(next((outcome.failure for outcome in row.outcomes if outcome.failure), ""))
        choice = {"trial": row.trial, "hyperparameters": row.hyperparameters}
        saved = {k: _rounded(v) for k, v in row.saved.columns.items() if _is_storable(v)}
        named = {"method": row.label, "role": row.role, "saved": saved}
        rows.records.append(_record(cell, **named, **state, **choice))
        rows.results.extend(
            _trained(cell, row, seed, row.hyperparameters, outcome)
            for seed, outcome in enumerate(row.outcomes)
        )
    rows.results.extend(
        inert(_line(cell, name, "reference", seed) | {"status": "ok"} | metrics)
        for seed, outcome in enumerate(own.outcomes)
        for name, metrics in outcome.references.items()
    )
    for number, (values, outcome) in enumerate(search.trials):
        curves = {name for name, value in outcome.columns.items() if isinstance(value, str)}
        line = {
            "trial": number,
            "selected": number == own.trial,
            "oracle_selected": any(number == row.trial for row in search.rows[1:]),
            **({"chance": own.chances[number]} if own.chances else {}),
            **values,
            **_trained(cell, own, TUNING_SEED + number, values, outcome),
        }
        rows.trials.append({k: v for k, v in line.items() if k not in {*curves, "method.weight"}})
    return rows


class _Earlier:
    """The results that are already in a folder."""

    def __init__(self, folder: Path) -> None:
        """Raises UserError if the files are damaged."""
        self.manifest, tables = load(folder)
        for table in tables:
            if fault := _fault_of(table):
                cause = f"table {table.record.name} {fault}"
                raise sheets.damaged(folder / records.MANIFEST_FILE, cause)
        self.tables = {table.name: table for table in self.manifest.tables}
        self._lines: dict[str, dict[str, list[Line]]] = {name: defaultdict(list) for name in SHEETS}
        for name, by_table in self._lines.items():
            for line in sheets.read_lines(folder / name):
                by_table[line["table"]].append(line)

    def rows_of(self, cell: Cell, now: TableRecord, spec: Spec) -> CellRows | None:
        """Return the cell's rows, if they were made with the settings that it has now.

        With more seeds than then, the leaderboard shows it as incomplete and does not rank it.
        """
        then = self.tables.get(now.name)
        if (
            then is None
            or _settings(then, now) != _settings(now, now)
            # A backbone that is not on this machine counts as unchanged.
            or now.backbone not in (None, then.backbone)
            or (self.manifest.trials, self.manifest.seed) != (spec.trials, spec.seed)
        ):
            return None
        labels = {cell.label, *(then.references if cell.role == "baseline" else ())}
        kept = [record for record in then.cells if record.method in labels]
        if not kept or kept[0].status == "missing":
            return None
        if (kept[0].options, kept[0].search) != (cell.recorded_options, cell.recorded_search):
            return None
        runs, trials = (
            [line for line in by_table[now.name] if line["method"] in labels]
            for by_table in self._lines.values()
        )
        # With fewer seeds than its model averages, that model is no longer this spec's.
        stale: dict[str, Any] = (
            {"saved": {}} if float(kept[0].saved.get("members", 0)) > spec.seeds else {}
        )
        kept = [record.model_copy(update={"listed": cell.listed, **stale}) for record in kept]
        return CellRows(kept, [line for line in runs if float(line["seed"]) < spec.seeds], trials)

    def cells_lost_in(self, files: Mapping[str, bytes]) -> list[str]:
        """Return the cells with a finished run or trial that the new files lack or change."""
        lost = set()
        for name, by_table in self._lines.items():
            present = set(map(_content, sheets.read_lines(BytesIO(files[name]))))
            for table, lines in by_table.items():
                gone = (x for x in lines if x["status"] == "ok" and _content(x) not in present)
                lost |= {f"{table}/{line['method']}" for line in gone}
        return sorted(lost)


def _settings(table: TableRecord, now: TableRecord) -> object:
    """Return the settings that count now. `precision` does not, as it depends on the machine."""
    model = {key: table.model.get(key) for key in now.model}
    # An option that is newer than the results counts as unset in them.
    train = dict.fromkeys(now.train) | table.train | {"precision": None}
    options = dict.fromkeys(now.options) | table.options
    return table.task, table.dataset, table.site, options, model, train


def _fault_of(table: TableResults) -> str:
    """Say what the manifest lacks that is needed to tell whether the table's rows still hold."""
    record = table.record
    cells = {(cell.method, cell.role) for cell in record.cells}
    for row in table.rows:
        if row.role != "reference" and (row.method, row.role) not in cells:
            return f"has no cell for '{row.label}', which {records.RESULTS_FILE} has rows of"
        if len(row.runs) and record.dataset not in table.manifest.datasets:
            return f"is on '{record.dataset}', which is not among the datasets"
    return "" if isinstance(record.train.get("precision"), str) else "states no train.precision"


def _content(line: Line) -> frozenset[tuple[str, str]]:
    """Return the fields that cannot change while a finished run stays the same.

    Empty fields do not count, because another cell's metric adds one to every line.
    """
    marks = ("reason", "chance", *sheets.FLAG_COLUMNS, *records.DOMAIN_COLUMNS)
    return frozenset((name, text) for name, text in line.items() if text and name not in marks)


@dataclass
class ResultsWriter:
    folder: Path
    spec: Spec
    cells: Sequence[Cell]
    tables: dict[str, TableRecord]
    code: Code
    hardware: Hardware
    say: Callable[[str], None]

    def __post_init__(self) -> None:
        self.keys: dict[str, str] = {}
        """For each cell, the cache key of the runs that its rows come from."""
        self._rows: dict[str, CellRows] = {}
        self._datasets: dict[str, records.DatasetRecord] = {}
        self._readings: dict[str, object] = {}
        """For each dataset, `Data.reading`. It changes no number, but stored models hold it."""
        self._earlier: _Earlier | None = None
        self._damage = f"{records.MANIFEST_FILE} is absent"
        """Why the folder's results, if it has any, could not be read."""
        self._of_other_code: list[str] = []

    def begin(
        self, trained: Sequence[Cell], loaded: Mapping[str, LoadedDataset], data_dir: Path | None
    ) -> None:
        """Make the keys of the cells to train, and the rows of all others. Nothing is written."""
        self._note(loaded)
        self.keys = {cell.name: self._key(cell) for cell in trained}
        others = [cell for cell in self.cells if cell.name not in self.keys]
        if (self.folder / records.MANIFEST_FILE).exists():
            try:
                self._earlier = _Earlier(self.folder)
            except UserError as error:
                if not all(cell.skip_reason for cell in others):
                    raise UserError(f"--only keeps the folder's other rows, but {error}") from None
                self._damage = str(error).removesuffix(f". {sheets.REMEDY}")
        # Earlier rows hold only if their data is the same. Data that cannot be read is trusted.
        unseen = set(self._earlier.manifest.datasets) - set(loaded) if self._earlier else ()
        for dataset in {cell.table.dataset for cell in others if cell.table.dataset.name in unseen}:
            with suppress(UserError):
                self._note(load_datasets([dataset], data_dir, lambda _: None, download=False))
        origins = output.read_json(self.folder / output.ORIGINS_FILE)
        keys, readings = (
            section if isinstance(section := origins.get(name), dict) else {}
            for name in ("cells", "readings")
        )
        for cell in others:
            self._rows[cell.name] = self._untrained(cell, keys, readings)
        if self._of_other_code:
            self.say(f"Marked as {OTHER_CODE}: {listed(self._of_other_code)}.")

    def write(
        self,
        searches: Sequence[CellSearch],
        registry: Registry,
        reports: Mapping[str, ReportRecord | None],
    ) -> None:
        """Replace the folder's results, after archiving them if any finished run would be lost."""
        self._rows |= {search.cell.name: _rows_of(search) for search in searches}
        rows = [self._rows[cell.name] for cell in self.cells]
        domains = {
            n: inert({"source": t.source, "target": t.target}) for n, t in self.tables.items()
        }
        runs = [line | domains[str(line["table"])] for own in rows for line in own.results]
        trials = [line | domains[str(line["table"])] for own in rows for line in own.trials]
        readings = {name: reading for name, reading in self._readings.items() if reading}
        origins = {"format": records.FORMAT_VERSION, "cells": self.keys, "readings": readings}
        manifest = self._manifest(registry, reports).model_dump_json(indent=1)
        files = {
            records.RESULTS_FILE: sheets.to_csv(runs, SHEETS[records.RESULTS_FILE]),
            records.TRIALS_FILE: sheets.to_csv(trials, SHEETS[records.TRIALS_FILE]),
            output.ORIGINS_FILE: f"{json.dumps(origins, indent=1, sort_keys=True)}\n".encode(),
            records.MANIFEST_FILE: f"{manifest}\n".encode(),
        }
        if self._earlier and (lost := self._earlier.cells_lost_in(files)):
            reason = f"The results no longer have rows that they had for {listed(lost)}"
            output.archive(self.folder, reason)
        elif not self._earlier and any((self.folder / name).exists() for name in files):
            output.archive(self.folder, f"The folder's results could not be read ({self._damage})")
        output.publish(self.folder, files)

    def model(self, store: Store, name: str) -> bytes | None:
        """Return the packed model that a cell saves, if it is stored."""
        if name not in self.keys:
            return None
        cell, record = next(c for c in self.cells if c.name == name), self._rows[name].records[0]
        first = Replica(first_seed(self.spec.seed, cell.table), record.hyperparameters)
        count = int(record.saved.get("members", min(self.spec.seeds, cell.table.folds)))
        (key,) = run_keys(Stack(cell, (first,), members=(first,) * count))
        packed, table = store.model(self.keys[name], key), cell.table
        if not (packed and (backbone := table.model.values.backbone)):
            return packed
        home = self.folder / output.MODELS_FOLDER / table.name
        return with_backbone_folder(packed, as_folder(backbone, table.spec_folder), home)

    def _note(self, loaded: Mapping[str, LoadedDataset]) -> None:
        for name, dataset in loaded.items():
            self._datasets[name], self._readings[name] = dataset.record, dict(dataset.data.reading)

    def _key(self, cell: Cell) -> str:
        """Return the cache key. It leaves out names, which cannot change a number."""
        name = cell.table.dataset.name
        backbone = self.tables[cell.table.name].backbone
        reading, revision = self._readings[name] or None, backbone and backbone.revision
        data = self._datasets[name].fingerprint, reading, revision
        return digest(
            self.code.digests(cell), data, self.hardware.name, cell.identity, self.spec.seed
        )

    def _untrained(self, cell: Cell, keys: dict[str, Any], readings: dict[str, Any]) -> CellRows:
        """Return the rows of a cell that is skipped, kept from the earlier results, or missing."""
        if cell.skip_reason:
            state = {"status": "skipped", "reason": cell.skip_reason}
            lines = [_line(cell, cell.label, cell.role, seed) for seed in range(self.spec.seeds)]
            return CellRows([_record(cell, **state)], [inert(line | state) for line in lines])
        earlier, table = self._earlier, self.tables[cell.table.name]
        if not (
            earlier
            and (then := earlier.manifest.datasets.get(table.dataset))
            and (kept := earlier.rows_of(cell, table, self.spec))
            and self._datasets.setdefault(table.dataset, then).fingerprint == then.fingerprint
        ):
            return CellRows([_record(cell, status="missing", reason="left out by --only")])
        self._readings.setdefault(table.dataset, readings.get(table.dataset))
        if not table.test_rows:
            self.tables[table.name] = earlier.tables[table.name].model_copy(
                update={"part": table.part}
            )
        if kept.records[0].status == "skipped":  # Its data, which is not read now, did not suit it.
            return kept
        self.keys[cell.name] = key if isinstance(key := keys.get(cell.name), str) else ""
        if stale := self.keys[cell.name] != self._key(cell):
            self._of_other_code.append(cell.name)
        mark = {"reason": OTHER_CODE if stale else ""}
        marked = [line | mark if line["status"] == "ok" else line for line in kept.results]
        return CellRows(kept.records, marked, kept.trials)

    def _manifest(self, registry: Registry, reports: Mapping[str, ReportRecord | None]) -> Manifest:
        cells: dict[str, list[CellRecord]] = defaultdict(list)
        for cell in self.cells:
            cells[cell.table.name] += self._rows[cell.name].records
        packages, plugins = self.code.versions(), _plugins(self.cells, registry)
        if any(table.backbone for table in self.tables.values()):
            packages |= {library: version(library) for library in LIBRARIES}
        device = self.hardware.name
        precision = _joined(*(table.train["precision"] for table in self.tables.values()))
        if self._earlier and self._of_other_code:
            then = self._earlier.manifest
            packages, plugins = _merged(packages, then.packages), _merged(plugins, then.plugins)
            packages["dmharness"] = _joined(packages["dmharness"], "earlier code for some rows")
            device, precision = _joined(device, then.device), _joined(precision, then.precision)
        return Manifest(
            name=self.spec.name,
            seed=self.spec.seed,
            seeds=self.spec.seeds,
            trials=self.spec.trials,
            spec=_published(self.spec),
            tables=[
                table.model_copy(update={"cells": cells[name], "report": reports[table.task]})
                for name, table in self.tables.items()
            ],
            datasets=dict(sorted(self._datasets.items())),
            packages=packages,
            plugins=plugins,
            device=device,
            precision=precision,
            trials_per_stack=TRIALS_PER_STACK,
        )


def _published(spec: Spec) -> dict[str, Any]:
    """Return the spec for the manifest, without the absolute path of any backbone."""
    written = spec.model_dump(mode="json", exclude_none=True)
    for model in (entry["model"] for entry in (written, *written["tasks"])):
        if isinstance(names := model.get("backbone"), list):
            model["backbone"] = [name and published_name(name) for name in names]
        elif names:
            model["backbone"] = published_name(names)
    return written


def _plugins(cells: Sequence[Cell], registry: Registry) -> dict[str, str]:
    """A dataset made from the user's own file comes from no plugin, and so is not listed."""
    used = {p for c in cells for p in (*c.plugins, c.table.dataset)}
    found = {
        f"{catalogue.kind}:{name}": f"{entry.package} {entry.version}"
        for catalogue in registry.catalogues
        for name, entries in catalogue.providers.items()
        for entry in entries
        if entry.plugin in used
    }
    return dict(sorted(found.items()))


def _joined(*values: str) -> str:
    return " and ".join(sorted({part for value in values for part in value.split(" and ")}))


def _merged(now: Mapping[str, str], then: Mapping[str, str]) -> dict[str, str]:
    return {name: _joined(value, then.get(name, value)) for name, value in now.items()}
