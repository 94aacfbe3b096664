"""A whole run: it checks the spec and the data, trains, and writes the output folder."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import partial
from itertools import groupby
from os import PathLike
from pathlib import Path

import pandas as pd
import torch
from rich.console import Console

from dmharness.backbones.checkpoints import NotDownloaded
from dmharness.contracts.data import Data
from dmharness.data.files import MissingData, load_datasets
from dmharness.execution import embedding, estimate, export, output, preflight
from dmharness.execution.code import Code
from dmharness.execution.pool import Hardware, PoolOptions
from dmharness.execution.results import ResultsWriter, table_record
from dmharness.execution.scheduler import Scheduler
from dmharness.execution.search import CellSearch, first_seed
from dmharness.execution.store import Store
from dmharness.records import TableRecord
from dmharness.registry import Addable, Registry
from dmharness.reporting import leaderboard, sheets
from dmharness.spec.cells import Cell
from dmharness.spec.resolve import SpecLike, plan

PathArgument = str | PathLike[str]


@dataclass(frozen=True)
class Finished:
    folder: Path
    answer: list[str]
    failures: list[str]

    @property
    def summary(self) -> str:
        return leaderboard.summary(self.answer, self.folder)


class Run:
    """A spec that has been checked and expanded into cells."""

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
        self.task_reports = self.registry.reports_for({cell.table.task for cell in self.cells})

    def execute(
        self, out: PathArgument | None, data_dir: PathArgument | None, options: PoolOptions
    ) -> Finished:
        folder = Path("leaderboard", self.spec.name) if out is None else Path(out)
        data_dir = Path(data_dir) if data_dir else None
        code = Code(self.registry.added_files)
        trained = [cell for cell in self.chosen if not cell.skip_reason]
        data: dict[str, Data] = {}
        with closing(options.open(code.payload(trained), data, self.say)) as pool:
            if not (folder / output.RUNS_FOLDER).exists():
                # Workers import their libraries while the data is read and checked.
                pool.warm_up(len(trained))
            loaded = preflight.data_for(self.chosen, data_dir, self.say)
            cells = embedding.with_backbones(self.cells, self.chosen, download=True)
            names = {cell.table.name for cell in self.chosen}
            used = [cell.table for cell in cells if cell.table.name in names]
            data |= embedding.data_of_tables(used, loaded, pool.hardware, self.console)
            cells, tables, searches = self._prepare(cells, data, pool.hardware)
            results = ResultsWriter(folder, self.spec, cells, tables, code, pool.hardware, self.say)
            with output.claim(folder) as runs:
                results.begin([search.cell for search in searches], loaded, data_dir)
                store = Store(runs, self.say)
                Scheduler(pool, store, self.console).complete(searches, results.keys)
                pool.close()
                with self.registry.added_reports.in_use(), output.archiving(folder, self.say):
                    results.write(searches, self.registry, self.task_reports)
                    answer = leaderboard.write(folder)
                    answer += export.write_models(folder, partial(results.model, store))
        failures = {
            f"{search.cell.name} failed: {reasons[0]}": None
            for search in searches
            for row in search.rows
            if (reasons := [each.failure for each in (*row.outcomes, row.saved) if each.failure])
        }
        return Finished(folder, answer, list(failures))

    def preview(self, data_dir: Path | None, options: PoolOptions) -> Iterator[str]:
        """Yield a line for each cell and the expected time. It downloads and writes nothing."""
        hardware, devices = options.here()
        for cell in self.chosen:
            work = f"{self.spec.seeds} seeds"
            if self.spec.trials and cell.search_space:
                work = f"{self.spec.trials} trials of {', '.join(cell.search_space)}; {work}"
            yield f"{cell.name}: {f'skipped, {cell.skip_reason}' if cell.skip_reason else work}"

        seconds = embedding_seconds = 0.0
        for dataset in dict.fromkeys(cell.table.dataset for cell in self.chosen):
            try:
                (loaded,) = load_datasets([dataset], data_dir, self.say, download=False).values()
            except MissingData:
                yield f"The estimate leaves out {dataset.name}, whose files are not downloaded."
                continue
            by_backbone = defaultdict(list)
            for cell in self.chosen:
                if cell.table.dataset is dataset:
                    by_backbone[cell.table.model.values.backbone].append(cell)
            for name, cells in by_backbone.items():
                try:
                    cells = embedding.with_backbones(cells, cells, download=False)
                except NotDownloaded:
                    yield f"The estimate leaves out the tables on {name}, which is not downloaded."
                    continue
                data, needed = embedding.stand_in(cells[0].table, loaded.data, hardware)
                *_, searches = self._prepare(cells, {cells[0].table.data_key: data}, hardware)
                seconds += estimate.worker_seconds(searches, data, torch.device(devices[0]))
                embedding_seconds += needed
        if embedding_seconds:
            duration = timedelta(seconds=round(embedding_seconds))
            yield f"About {duration} to compute the features that are not cached, before training."
        duration = timedelta(seconds=round(seconds / len(devices)))
        where = f"{hardware.name}{' of this machine' if options.cluster else ''}"
        yield f"About {duration} from scratch, {len(devices)} at a time on {where}."

    def _prepare(
        self, planned: Sequence[Cell], data: Mapping[str, Data], hardware: Hardware
    ) -> tuple[list[Cell], dict[str, TableRecord], list[CellSearch]]:
        """Settle each table for its data and the hardware, before anything is trained."""
        names = {cell.name for cell in self.chosen}
        cells, tables, searches = [], {}, []
        for _, members in groupby(planned, lambda cell: cell.table.name):
            own = list(members)
            table, problem = own[0].table.with_precision(hardware.precision), None
            seed, classes = first_seed(self.spec.seed, table), tuple[str, ...]()
            if any(cell.name in names for cell in own):
                # The trials share the folds of the first final runs.
                folds = max(self.spec.seeds, min(self.spec.trials, table.folds))
                seeds, given = range(seed, seed + folds), data[table.data_key]
                problem = preflight.checked_problem(table, given, self.say, seeds)
                table, classes = table.with_data(problem), given.classes
            cells += (own := [replace(cell, table=table) for cell in own])
            tables[table.name] = table_record(table, problem, hardware, classes)
            if problem is None:
                continue
            oracle_data = list(table.default_task().oracle_data(data[table.data_key]))
            searches += [
                CellSearch(
                    cell,
                    self.spec.seeds,
                    self.spec.trials,
                    has_oracle=problem.has_oracle,
                    oracle_data=oracle_data if cell.role == "baseline" else [],
                    seeds_per_stack=tables[table.name].seeds_per_stack,
                    first_seed=seed,
                )
                for cell in own
                if cell.name in names and not cell.skip_reason
            ]
        return cells, tables, searches


def run(
    spec: SpecLike,
    out: PathArgument | None = None,
    *,
    data_dir: PathArgument | None = None,
    jobs: int | None = None,
    device: str = "auto",
    add: Addable | Sequence[Addable] = (),
    only: str | Sequence[str] = (),
    cluster: str | None = None,
    time_limit: float | None = None,
    quiet: bool = False,
) -> pd.DataFrame:
    """Run a spec, write its output folder, print its answers, and return the rows of results.csv.

    The arguments are those of `dmharness run`; `add` also takes classes, reports among them, and
    functions decorated with `dmharness.divergence`. With `jobs=1` and no time limit, it trains in
    this process. A bad spec or bad data raises UserError. A cell that fails does not raise: its
    rows have the status "failed".
    """
    added = add if isinstance(add, Sequence) and not isinstance(add, str) else [add]
    patterns = [only] if isinstance(only, str) else only
    options = PoolOptions(jobs, device, cluster, time_limit, in_process=True)
    job = Run(spec, added, patterns, Console(stderr=True, quiet=quiet))
    finished = job.execute(out, data_dir, options)
    if not quiet:
        print(finished.summary)
    return sheets.read_results(finished.folder)
