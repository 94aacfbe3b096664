"""The features of each photograph and text that a backbone has seen, by the digest of its content.

SQLite's transactions make it safe against a kill, and against several runs at once.
"""

import os
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np
import platformdirs
from numpy.typing import NDArray

from dmharness.backbones.checkpoints import Checkpoint, Modality
from dmharness.errors import UserError

RECIPE = 1
"""Raise this with any change to decoding, preprocessing or pooling that changes the features."""
WAIT_SECONDS = 300
STORED_TYPE = "<f4"


class FeatureCache:
    """The features of one revision of a backbone, for one modality."""

    def __init__(self, checkpoint: Checkpoint, modality: Modality) -> None:
        stated = os.environ.get("DMHARNESS_FEATURES")
        folder = Path(stated or platformdirs.user_cache_path("dmharness") / "features").expanduser()
        self.path = folder / f"{checkpoint.revision}-{modality}-{RECIPE}.sqlite"

    def lacking(self, digests: Sequence[bytes]) -> list[bytes]:
        """Return the digests that have no features yet. It creates no file."""
        if not os.path.exists(self.path):
            return list(digests)
        with self._opened() as database:
            query = "SELECT 1 FROM features WHERE digest = ?"
            return [each for each in digests if not database.execute(query, (each,)).fetchone()]

    def add(self, digests: Sequence[bytes], features: NDArray[np.float32]) -> None:
        """The first features to be stored for an item stay, so that all runs get the same."""
        rows = zip(digests, map(np.ndarray.tobytes, features.astype(STORED_TYPE)), strict=True)
        with self._opened() as database:
            database.executemany("INSERT OR IGNORE INTO features VALUES (?, ?)", rows)

    def read(self, digests: Sequence[bytes]) -> Iterator[NDArray[np.float32]]:
        with self._opened() as database:
            for digest in digests:
                query = "SELECT vector FROM features WHERE digest = ?"
                if (row := database.execute(query, (digest,)).fetchone()) is None:
                    raise UserError(f"{self.path} was removed during the run. Run it again.")
                yield np.frombuffer(row[0], STORED_TYPE)

    @contextmanager
    def _opened(self) -> Iterator[sqlite3.Connection]:
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with closing(sqlite3.connect(self.path, timeout=WAIT_SECONDS)) as database, database:
                columns = "digest BLOB PRIMARY KEY, vector BLOB NOT NULL"
                database.execute(f"CREATE TABLE IF NOT EXISTS features ({columns})")
                yield database
        except (OSError, sqlite3.OperationalError) as error:
            raise UserError(
                f"Cannot keep features in {self.path}: {error}. Fix that, or set "
                "DMHARNESS_FEATURES to another folder."
            ) from None
        except sqlite3.DatabaseError as error:
            raise UserError(
                f"{self.path} is damaged ({error}). Delete it, and its features are computed again."
            ) from None
