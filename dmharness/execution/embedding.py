"""Give each table its backbone and its features, once and before anything is trained."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace

import torch
from rich.console import Console

from dmharness.backbones import features
from dmharness.backbones.checkpoints import Checkpoint, locate
from dmharness.backbones.fine_tuning import FineTuned
from dmharness.contracts.data import Data
from dmharness.data.files import LoadedDataset
from dmharness.errors import SpecError, UserError
from dmharness.execution.pool import Hardware, Machine
from dmharness.spec.cells import Cell, Table


def with_backbones(cells: Sequence[Cell], chosen: Sequence[Cell], download: bool) -> list[Cell]:
    """Find the backbone of each cell. That of a table without chosen cells is never downloaded,
    and stays unknown if it cannot be found."""
    needed = {cell.table.name for cell in chosen}
    found: dict[str, Checkpoint | None] = {}
    for table in sorted((cell.table for cell in cells), key=lambda t: t.name not in needed):
        if (name := table.model.values.backbone) and name not in found:
            found[name], is_needed = None, table.name in needed
            with _about(table) if is_needed else suppress(UserError):
                found[name] = locate(name, table.spec_folder, download=download and is_needed)
    return [
        replace(cell, table=replace(cell.table, backbone=found[name]))
        if (name := cell.table.model.values.backbone)
        else cell
        for cell in cells
    ]


def data_of_tables(
    tables: Sequence[Table],
    loaded: Mapping[str, LoadedDataset],
    hardware: Hardware,
    console: Console,
) -> dict[str, Data]:
    """Return what the tables train on, by `Table.data_key`."""
    # All are checked first, since embedding the data of one table can take hours.
    for table in tables:
        check_backbone(table, loaded[table.dataset.name].data)
    data: dict[str, Data] = {}
    for key, table in {table.data_key: table for table in tables}.items():
        data[key] = loaded[table.dataset.name].data
        if table.backbone:
            with _about(table):
                embedder = features.Embedder(table.backbone, device_for(hardware), console)
                data[key] = features.embedded(data[key], embedder.cached)
            # The workers need the GPU's memory.
            del embedder
            torch.cuda.empty_cache()
    return data


def stand_in(table: Table, data: Data, hardware: Hardware) -> tuple[Data, float]:
    """Return data that trains as slowly as the table's, and the seconds to compute the real one."""
    check_backbone(table, data)
    if table.backbone is None:
        return data, 0.0
    embedder = features.Embedder(table.backbone, device_for(hardware), Console(quiet=True))
    with _about(table):
        return features.embedded(data, embedder.sampled), embedder.expected_seconds


def check_backbone(table: Table, data: Data) -> None:
    if cause := features.unsuited(data.media, table.backbone):
        if data.reading and not data.media:
            cause += ", or say which column it should read, as in `kinds: {COLUMN: text}`"
        raise SpecError(f"{table.location}: {table.dataset.name}: {cause}.")
    if table.backbone and (blocks := table.model.values.fine_tune):
        with _about(table):
            FineTuned(table.backbone, [*data.media.values()], blocks, torch.device("cpu"))


def device_for(hardware: Hardware) -> torch.device:
    """Features are computed in this process, which may lack the GPUs of a cluster's workers."""
    here = Machine.here("auto" if hardware.gpu else "cpu")
    return torch.device(next(iter(hardware.slots_of(here, 1).values()), "cpu"))


@contextmanager
def _about(table: Table) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise type(error)(f"{table.location}: {error}") from error.__cause__
