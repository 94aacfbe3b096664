"""Finished stacks on disk, each under a digest of everything that determined it."""

import hashlib
import json
import os
from collections.abc import Callable, Mapping
from dataclasses import asdict
from functools import cache
from pathlib import Path

import torch

from dmharness.execution.provenance import code_digest, library_versions
from dmharness.execution.work import Outcome, Stack, run_stack
from dmharness.execution.workers import device_name
from dmharness.records import FORMAT_VERSION
from dmharness.training import precision


def write_atomically(path: Path, text: str) -> None:
    """A reader, or a run that follows a kill, sees the old file or the new one, never a part."""
    partial = path.with_name(f".{path.name}.partial")
    with partial.open("w", encoding="utf-8", newline="") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


class Store:
    def __init__(
        self,
        folder: Path,
        fingerprints: Mapping[str, str],
        device: torch.device,
        say: Callable[[str], None],
    ) -> None:
        """`fingerprints` holds a digest of the rows of each dataset, by name."""
        self.folder, self._fingerprints, self._say = folder, fingerprints, say
        self._environment = [FORMAT_VERSION, code_digest(run_stack), library_versions()]
        self._environment += [device_name(device), precision.resolve("auto", device)]
        self._code_digest = cache(code_digest)

    def load(self, stack: Stack) -> list[Outcome] | None:
        path = self._path(stack)
        if not path.exists():
            return None
        try:
            stored = json.loads(path.read_bytes())["outcomes"]
            return [Outcome(**fields) for fields, _ in zip(stored, stack.replicas, strict=True)]
        except (ValueError, KeyError, TypeError):
            self._say(f"{path} is damaged, so its runs of {stack.cell.name} are trained again.")
            return None

    def save(self, stack: Stack, outcomes: list[Outcome]) -> None:
        """A stack in which nothing succeeded is tried again by the next run."""
        if log := outcomes[0].log:
            path = self.folder / f"{stack.cell.table.name}.{stack.cell.label}.log"
            write_atomically(path, log)
            self._say(f"{stack.cell.name} failed: {outcomes[0].failure} (see {path})")
        if not all(outcome.failure for outcome in outcomes):
            record = {
                "cell": stack.cell.name,
                "outcomes": [asdict(o) | {"model": ""} for o in outcomes],
            }
            write_atomically(self._path(stack), json.dumps(record, default=float))

    def _path(self, stack: Stack) -> Path:
        cell, table = stack.cell, stack.cell.table
        identity = [
            *self._environment,
            self._fingerprints[table.dataset.name],
            [self._code_digest(each) for each in (cell.method, table.task, table.encoder) if each],
            table.model.model_dump(mode="json"),
            [
                [r.seed, *(o.model_dump(mode="json") for o in cell.settings(r.hyperparameters))]
                for r in stack.replicas
            ],
            stack.with_references,
            stack.oracle_data,
        ]
        digest = hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()
        return self.folder / f"{digest[:32]}.json"
