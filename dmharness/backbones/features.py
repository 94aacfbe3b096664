"""Replace the photographs and the texts of a dataset by a frozen backbone's features."""

import hashlib
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from datetime import timedelta

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from rich import progress
from rich.console import Console

from dmharness.backbones.cache import FeatureCache
from dmharness.backbones.checkpoints import Checkpoint, Modality
from dmharness.backbones.inference import BatchedTower
from dmharness.contracts.data import Data, Domain, Rows
from dmharness.data.digests import file_digest
from dmharness.data.names import quoted
from dmharness.errors import DataError
from dmharness.preprocessing.vectors import MISSING, Vectors
from dmharness.text import counted

Matrix = NDArray[np.float32]
Embed = Callable[[Modality, Sequence[str]], Matrix]
"""Returns the features [n, width] of distinct paths or texts, each of unit length."""

NOUNS: dict[Modality, str] = {"image": "photograph", "text": "text"}
EXAMPLES: dict[Modality, str] = {
    "image": "facebook/dinov2-small",
    "text": "sentence-transformers/all-MiniLM-L6-v2",
}
SECONDS_PER_LINE = 30
"""Off a terminal, progress is reported this often."""


def unsuited(media: Mapping[str, Modality], checkpoint: Checkpoint | None) -> str:
    """Return why a dataset with these columns cannot be used with this backbone, or else ""."""
    if checkpoint and not media:
        return (
            f"it has no files of photographs and no free text for the backbone '{checkpoint.name}' "
            "to read. Set `model: {backbone: null}` for this task"
        )
    for column, modality in media.items():
        holds = f"the column {quoted(column)} holds {NOUNS[modality]}s"
        example = f"`model: {{backbone: {EXAMPLES[modality]}}}`"
        if checkpoint is None:
            return f"{holds}, which need a backbone, as in {example}"
        if modality not in checkpoint.modalities:
            reads = f"the backbone '{checkpoint.name}' reads {NOUNS[checkpoint.modalities[0]]}s"
            other = ", or `drop` the column" if len(set(media.values())) > 1 else ""
            return f"{holds}, and {reads}. Choose another, as in {example}{other}"
    return ""


def embedded(data: Data, embed: Embed) -> Data:
    """Return the data with `Vectors` in its media columns, which keep their names."""
    parts = [rows for domain in data.domains for rows in (domain.train, domain.test)]
    tables = [rows.features for rows in parts if isinstance(rows.features, pd.DataFrame)]
    if len(tables) < len(parts) or any(c not in table for c in data.media for table in tables):
        raise DataError("`Data.media` must name columns of a DataFrame that every domain has.")
    tables = embedded_tables(tables, data.media, embed)
    for column, modality in data.media.items():
        if all(table[column].isna().all() for table in tables):
            raise DataError(f"The column {quoted(column)} has no {NOUNS[modality]} in any row.")
    done = iter(tables)

    def changed(rows: Rows) -> Rows:
        return replace(rows, features=next(done))

    domains = [Domain(each.name, changed(each.train), changed(each.test)) for each in data.domains]
    source, target = domains.pop(0), domains.pop(0) if data.target else None
    return replace(data, source=source, target=target, others=tuple(domains))


def embedded_tables(
    tables: Sequence[pd.DataFrame], media: Mapping[str, Modality], embed: Embed
) -> list[pd.DataFrame]:
    """Embed each distinct value once. A missing or blank one stays missing."""
    tables = [table.copy(deep=False) for table in tables]
    ends = np.cumsum([len(table) for table in tables])
    for column, modality in media.items():
        cells = (cell for table in tables for cell in table[column].astype(object))
        lines: dict[str, int] = {}
        codes = [
            MISSING if pd.isna(c) or not str(c).strip() else lines.setdefault(str(c), len(lines))
            for c in cells
        ]
        items = list(lines)
        matrix = embed(modality, items) if items else np.empty((0, 0), np.float32)
        for table, own in zip(tables, np.split(np.array(codes, np.int64), ends[:-1]), strict=True):
            table[column] = pd.Series(Vectors(matrix, own, items, modality), index=table.index)
    return tables


class Embedder:
    """A backbone on a device. Each of its methods is an `Embed`."""

    def __init__(self, checkpoint: Checkpoint, device: torch.device, console: Console) -> None:
        self.checkpoint, self._console = checkpoint, console
        self._towers = {each: BatchedTower(checkpoint, each, device) for each in NOUNS}
        self.expected_seconds = 0.0
        """How long `cached` would take for all that `sampled` was given."""

    def cached(self, modality: Modality, items: Sequence[str]) -> Matrix:
        """Compute what the cache lacks, storing each batch as it is done."""
        cache, digests = FeatureCache(self.checkpoint, modality), _digests(modality, items)
        by_digest = dict(zip(digests, items, strict=True))
        lacking = cache.lacking(list(by_digest))
        what = f"{counted(len(by_digest), NOUNS[modality])} with {self.checkpoint.name}"
        if len(lacking) < len(by_digest):
            what += f", of which {len(by_digest) - len(lacking):,} are cached"
        self._console.out(f"Embedding {what}", highlight=False)
        for positions, features in self._batches(modality, [by_digest[d] for d in lacking]):
            cache.add([lacking[position] for position in positions], features)
        return _unit_rows(enumerate(cache.read(digests)), len(items))

    def computed(self, modality: Modality, items: Sequence[str]) -> Matrix:
        """Compute all features, and leave no trace of the items on the disk."""
        batches = self._batches(modality, items)
        return _unit_rows((row for each in batches for row in zip(*each, strict=True)), len(items))

    def sampled(self, modality: Modality, items: Sequence[str]) -> Matrix:
        """Time one batch, and return random features of the right width. It writes nothing."""
        cache, tower = FeatureCache(self.checkpoint, modality), self._towers[modality]
        by_digest = dict(zip(_digests(modality, items), items, strict=True))
        lacking = [by_digest[digest] for digest in cache.lacking(list(by_digest))]
        if not lacking:
            width = len(next(cache.read([next(iter(by_digest))])))
        else:
            width = next(tower.batches(lacking[:1]))[1].shape[1]
            # Texts are batched by length, so a batch of middle length stands for them all.
            middle = max(0, (len(lacking) - tower.batch_size) // 2)
            sample, started = (
                sorted(lacking, key=len)[middle:][: tower.batch_size],
                time.monotonic(),
            )
            list(tower.batches(sample))
            self.expected_seconds += (time.monotonic() - started) * len(lacking) / len(sample)
        return np.random.default_rng(0).standard_normal((len(items), width), np.float32)

    def _batches(
        self, modality: Modality, items: Sequence[str]
    ) -> Iterator[tuple[list[int], Matrix]]:
        if not items:
            return
        tower = self._towers[modality]
        tower.load()  # Loading would spoil the estimate of the time left.
        with _progress(self._console, self.checkpoint.name, len(items)) as advance:
            for positions, features in tower.batches(items):
                yield positions, features
                advance(len(positions))


def _digests(modality: Modality, items: Sequence[str]) -> list[bytes]:
    if modality == "text":
        return [hashlib.sha256(text.encode(errors="surrogatepass")).digest() for text in items]
    try:
        return [bytes.fromhex(file_digest(path)) for path in items]
    except OSError as error:
        raise DataError(f"{error.filename} cannot be read: {error.strerror}.") from None


def _unit_rows(rows: Iterable[tuple[int, Matrix]], count: int) -> Matrix:
    """Put each row in its place at unit length, so that distances depend on angles alone."""
    matrix = np.empty((count, 0), np.float32)
    for position, row in rows:
        if not matrix.size:
            matrix = np.empty((count, len(row)), np.float32)
        matrix[position] = row / (np.linalg.norm(row) or 1)
    return matrix


@contextmanager
def _progress(console: Console, name: str, total: int) -> Iterator[Callable[[int], None]]:
    """Show a bar on a terminal, and elsewhere a line now and then."""
    bar = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        *(progress.BarColumn(), progress.MofNCompleteColumn(), progress.TimeRemainingColumn()),
        console=console,
    )
    task, done = bar.add_task(name, total=total), 0
    started = reported = time.monotonic()

    def advance(count: int) -> None:
        nonlocal done, reported
        bar.advance(task, count)
        done, now = done + count, time.monotonic()
        if not console.is_terminal and now - reported > SECONDS_PER_LINE:
            left, reported = timedelta(seconds=round((now - started) * (total / done - 1))), now
            console.out(f"{name}: {done:,} of {total:,}, about {left} left", highlight=False)

    with bar if console.is_terminal else nullcontext():
        yield advance
