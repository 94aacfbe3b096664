"""A whole run: spec, data, training, stored results, leaderboard."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from os import PathLike
from pathlib import Path

import pandas as pd
import torch
from rich.console import Console

from dmharness import records
from dmharness.contracts.data import Data
from dmharness.data.files import MissingData, load_datasets
from dmharness.execution import campaign, collation, estimate, output, preflight, scheduler
from dmharness.execution.campaign import Campaign
from dmharness.execution.collation import CellReport
from dmharness.execution.progress import Progress
from dmharness.execution.provenance import library_versions
from dmharness.execution.store import Store
from dmharness.execution.workers import Workers, device_name, worker_devices
from dmharness.records import DatasetRecord, Manifest, TableRecord
from dmharness.registry import Addable, Registry
from dmharness.reporting import leaderboard
from dmharness.spec.cells import Cell
from dmharness.spec.resolve import SpecLike, plan

PathArgument = str | PathLike[str]


@dataclass(frozen=True)
class Finished:
    folder: Path
    answer: list[str]
    failures: list[str]


class Run:
    """A spec that has been checked and multiplied out."""

    def __init__(
        self, spec: SpecLike, add: Iterable[Addable], only: Sequence[str], console: Console
    ) -> None:
        self.console = console
        self.say = partial(console.out, highlight=False)
        self.registry = Registry.discover()
        added = [name for item in add for name in self.registry.add(item)]
        planned = plan(spec, self.registry, added_methods=added, say=self.say)
        self.spec, self.cells = planned.spec, planned.cells
        self.chosen = preflight.chosen_cells(self.cells, only)

    def execute(
        self, out: PathArgument | None, data_dir: PathArgument | None, jobs: int | None, device: str
    ) -> Finished:
        devices = worker_devices(device, jobs)
        folder = Path("leaderboard", self.spec.name) if out is None else Path(out)
        loaded = preflight.data_for(self.chosen, Path(data_dir) if data_dir else None, self.say)
        data = {name: dataset.data for name, dataset in loaded.items()}
        datasets = {name: dataset.record for name, dataset in loaded.items()}
        tables, campaigns = self._prepare(self.chosen, data, devices[0])

        with output.claim(folder) as runs:
            reports = self._untrained(folder, tables, datasets)
            fingerprints = {name: record.fingerprint for name, record in datasets.items()}
            store = Store(runs, fingerprints, devices[0], self.say)
            workers = Workers(devices, data, self.registry.added_files, in_process=jobs == 1)
            self.say(
                f"{len(campaigns)} cells, {len(devices)} at a time on {device_name(devices[0])}"
            )
            self._train(campaigns, workers, store)
            trained = {each.cell.name: collation.finished(each) for each in campaigns}
            reports |= trained
            manifest = self._manifest(tables, reports, datasets, devices[0])
            output.write(folder, manifest, [reports[cell.name] for cell in self.cells])
            answer = leaderboard.write(folder)
        failures = [
            f"{name} failed: {reason}"
            for name, report in trained.items()
            for reason in dict.fromkeys(record.reason for record in report.records)
            if reason
        ]
        return Finished(folder, answer, failures)

    def preview(self, data_dir: Path | None, jobs: int | None, device: str) -> Iterator[str]:
        """A line for each cell, then the time to expect. Nothing is downloaded or written."""
        devices = worker_devices(device, jobs)
        for cell in self.chosen:
            work = f"{self.spec.seeds} seeds"
            if self.spec.trials and cell.search_space:
                work = f"{self.spec.trials} trials of {', '.join(cell.search_space)}; {work}"
            yield f"{cell.name}: {f'skipped, {cell.skip_reason}' if cell.skip_reason else work}"

        seconds = 0.0
        for dataset in dict.fromkeys(cell.table.dataset for cell in self.chosen):
            try:
                (loaded,) = load_datasets([dataset], data_dir, self.say, download=False).values()
            except MissingData:
                yield f"The estimate leaves out {dataset.name}, whose files are not at hand."
                continue
            cells = [cell for cell in self.chosen if cell.table.dataset is dataset]
            _, campaigns = self._prepare(cells, {dataset.name: loaded.data}, devices[0])
            seconds += estimate.worker_seconds(campaigns, loaded.data, devices[0])
        duration = timedelta(seconds=round(seconds / len(devices)))
        where = device_name(devices[0])
        yield f"About {duration} from scratch, {len(devices)} at a time on {where}."

    def _prepare(
        self, chosen: Sequence[Cell], data: Mapping[str, Data], device: torch.device
    ) -> tuple[dict[str, TableRecord], list[Campaign]]:
        """Check each table against its data, before anything is trained or written."""
        tables, campaigns = {}, []
        for table in {cell.table.name: cell.table for cell in self.cells}.values():
            cells = [cell for cell in chosen if cell.table.name == table.name]
            problem = (
                preflight.checked_problem(table, data[table.dataset.name], self.say)
                if cells
                else None
            )
            tables[table.name] = collation.table_record(table, problem, device)
            if problem is None:
                continue
            oracle_data = list(table.default_task().oracle_data(data[table.dataset.name]))
            campaigns += [
                Campaign(
                    cell,
                    self.spec.seeds,
                    self.spec.trials,
                    has_oracle=problem.withheld_labels is not None,
                    oracle_data=oracle_data if cell.role == "baseline" else [],
                    seeds_per_stack=tables[table.name].seeds_per_stack,
                )
                for cell in cells
                if not cell.skip_reason
            ]
        return tables, campaigns

    def _untrained(
        self, folder: Path, tables: dict[str, TableRecord], datasets: dict[str, DatasetRecord]
    ) -> dict[str, CellReport]:
        """A report for each cell as it stands. Adds what the kept rows need to the records."""
        earlier = None
        if len(self.chosen) < len(self.cells) and (folder / records.MANIFEST_FILE).exists():
            earlier = output.Earlier(folder)

        def report(cell: Cell) -> CellReport:
            if cell.skip_reason:
                return collation.skipped(cell, self.spec.seeds)
            table, name = tables[cell.table.name], cell.table.dataset.name
            if earlier is None or name not in earlier.manifest.datasets:
                return collation.missing(cell)
            then = earlier.manifest.datasets[name]
            kept = earlier.report(cell, table, self.spec.seeds, self.spec.trials)
            if kept is None or datasets.setdefault(name, then).fingerprint != then.fingerprint:
                if cell not in self.chosen and earlier.has_rows(cell):
                    self.say(f"{cell.name} has changed, so its earlier rows will be dropped.")
                return collation.missing(cell)
            tables[table.name] = table if table.test_rows else earlier.table(table.name) or table
            return kept

        return {cell.name: report(cell) for cell in self.cells}

    def _train(self, campaigns: Sequence[Campaign], workers: Workers, store: Store) -> None:
        runs = {each.cell.name: each.most_runs for each in campaigns}
        progress = Progress(runs, len(workers.idle), self.console)
        try:
            with progress.bars:
                scheduler.complete(campaigns, workers, store, progress)
        finally:
            workers.close()
        self.say(progress.summary())

    def _manifest(
        self,
        tables: Mapping[str, TableRecord],
        reports: Mapping[str, CellReport],
        datasets: dict[str, DatasetRecord],
        device: torch.device,
    ) -> Manifest:
        cells: dict[str, list[records.CellRecord]] = {name: [] for name in tables}
        plugins = {}
        for cell in self.cells:
            cells[cell.table.name] += reports[cell.name].records
            used = (cell.method, cell.table.task, cell.table.dataset, cell.table.encoder)
            for catalogue, plugin in zip(self.registry.catalogues, used, strict=True):
                # A dataset made from the user's own file comes from no plugin.
                for entry in catalogue.providers.get(plugin.name, []) if plugin else []:
                    if entry.plugin is plugin:
                        source = f"{entry.package} {entry.version}"
                        plugins[f"{catalogue.kind}:{entry.plugin.name}"] = source
        return Manifest(
            name=self.spec.name,
            seeds=self.spec.seeds,
            trials=self.spec.trials,
            spec=self.spec.model_dump(mode="json", exclude_none=True),
            tables=[table.model_copy(update={"cells": cells[n]}) for n, table in tables.items()],
            datasets=dict(sorted(datasets.items())),
            packages=library_versions(),
            plugins=dict(sorted(plugins.items())),
            device=device_name(device),
            precision=" and ".join(sorted({table.train["precision"] for table in tables.values()})),
            trials_per_stack=campaign.TRIALS_PER_STACK,
        )


def run(
    spec: SpecLike,
    out: PathArgument | None = None,
    *,
    data_dir: PathArgument | None = None,
    jobs: int | None = None,
    device: str = "auto",
    add: Addable | Sequence[Addable] = (),
    only: str | Sequence[str] = (),
    quiet: bool = False,
) -> pd.DataFrame:
    """Run a spec, write its output folder, and return the rows of results.csv.

    The arguments are those of `dmharness run`; `add` also takes classes and functions decorated
    with `dmharness.divergence`. A bad spec or bad data raises UserError. A cell that fails does
    not raise: its rows have the status "failed".
    """
    added = add if isinstance(add, Sequence) and not isinstance(add, str) else [add]
    patterns = [only] if isinstance(only, str) else only
    job = Run(spec, added, patterns, Console(stderr=True, quiet=quiet))
    return output.read_results(job.execute(out, data_dir, jobs, device).folder)
