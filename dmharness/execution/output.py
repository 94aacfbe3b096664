"""The output folder: claiming it, writing results to it, and keeping what earlier runs left."""

import csv
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import pandas as pd
from filelock import FileLock, Timeout

from dmharness import records
from dmharness.errors import UserError
from dmharness.execution.collation import CellReport, Line, as_frame, cell_record
from dmharness.execution.store import write_atomically
from dmharness.records import Manifest, TableRecord
from dmharness.reporting import results
from dmharness.spec.cells import Cell

RUNS_FOLDER = "runs"
_OWN_FILES = (records.MANIFEST_FILE, records.RESULTS_FILE, records.TRIALS_FILE)


@contextmanager
def claim(folder: Path) -> Iterator[Path]:
    """Lock the folder, and give the place for resumable state."""
    _refuse_foreign_files(folder)
    runs = folder / RUNS_FOLDER
    lock = FileLock(runs / "lock", timeout=0)
    try:
        runs.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise UserError(
            f"Another run is writing to {folder}. Wait, or use another --out."
        ) from None
    except OSError as error:
        raise UserError(f"Cannot write to {folder}: {error.strerror}.") from None
    try:
        (runs / ".gitignore").write_text("*\n")
        yield runs
    finally:
        lock.release()


def _refuse_foreign_files(folder: Path) -> None:
    try:
        version = json.loads((folder / records.MANIFEST_FILE).read_bytes())["format"]
    except (OSError, ValueError, KeyError, TypeError):
        version = None
    if isinstance(version, int) and version > records.FORMAT_VERSION:
        raise UserError(f"{folder} holds results in a newer format, {version}. Upgrade dmharness.")
    ours = version == records.FORMAT_VERSION or (folder / RUNS_FOLDER / "lock").exists()
    if not ours and (taken := [n for n in ("README.md", *_OWN_FILES) if (folder / n).exists()]):
        raise UserError(
            f"{folder / taken[0]} was not written by dmharness, and a run would replace it. "
            "Choose another folder with --out."
        )


def write(folder: Path, manifest: Manifest, reports: Sequence[CellReport]) -> None:
    tables = {
        records.RESULTS_FILE: as_frame(
            (line for report in reports for line in report.results), records.RESULT_COLUMNS
        ),
        records.TRIALS_FILE: as_frame(
            (line for report in reports for line in report.trials), records.TRIAL_COLUMNS
        ),
    }
    for name, frame in tables.items():
        write_atomically(folder / name, frame.map(_tidy).to_csv(index=False, lineterminator="\n"))
    write_atomically(folder / records.MANIFEST_FILE, manifest.model_dump_json(indent=1) + "\n")


def _tidy(value: object) -> object:
    return "" if value != value else f"{value:.8g}" if isinstance(value, float) else value


def read_results(folder: Path) -> pd.DataFrame:
    # Left to guess, pandas would turn a method named 007 or NA into a number.
    text = dict.fromkeys(results.TEXT_COLUMNS, str)
    frame = pd.read_csv(
        folder / records.RESULTS_FILE, dtype=text, keep_default_na=False, na_values=[""]
    )
    return frame.fillna(dict.fromkeys(text, ""))


def _settings(table: TableRecord) -> object:
    """Less the precision, which differs between machines that run one spec."""
    return table.options, table.model, table.train | {"precision": None}


class Earlier:
    """The results already in a folder. They stand in for the cells that `--only` leaves out."""

    def __init__(self, folder: Path) -> None:
        self.manifest = results.load(folder)[0]
        self._results, self._trials = (
            list(csv.DictReader((folder / name).read_text("utf-8-sig").splitlines(keepends=True)))
            for name in (records.RESULTS_FILE, records.TRIALS_FILE)
        )

    def table(self, name: str) -> TableRecord | None:
        return next((table for table in self.manifest.tables if table.name == name), None)

    def has_rows(self, cell: Cell) -> bool:
        return any(f"{line['table']}/{line['method']}" == cell.name for line in self._results)

    def report(self, cell: Cell, now: TableRecord, seeds: int, trials: int) -> CellReport | None:
        """The cell's stored rows, if they were made with the settings that it has now."""
        then = self.table(now.name)
        if then is None or _settings(then) != _settings(now):
            return None
        labels = {cell.label, *(then.references if cell.role == "baseline" else ())}
        kept = [record for record in then.cells if record.method in labels]
        if not kept or (self.manifest.seeds, self.manifest.trials) != (seeds, trials):
            return None
        wanted = cell_record(cell, status="ok")
        if (kept[0].options, kept[0].search) != (wanted.options, wanted.search):
            return None

        def own(lines: list[Line]) -> list[Line]:
            return [
                line for line in lines if line["table"] == now.name and line["method"] in labels
            ]

        return CellReport(kept, own(self._results), own(self._trials))
