"""The stored form of a model: tensors as safetensors, and everything else as JSON."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dmharness.errors import UserError

FORMAT_VERSION = 2
KIND = "dmharness model"
DESCRIPTION_FILE = "model.json"
TENSORS_FILE = "model.safetensors"
ENCODING, NETWORK = "encoding.", "network."
"""Prefixes of the tensors' names."""


@dataclass(frozen=True)
class Stored:
    description: dict[str, Any]
    """Empty if the task gave no encoder, so that there is nothing to predict with."""
    tensors: bytes
    format: int = FORMAT_VERSION

    def pack(self) -> bytes:
        return json.dumps(self.description).encode() + b"\n" + self.tensors

    @staticmethod
    def unpack(packed: bytes) -> "Stored":
        description, _, tensors = packed.partition(b"\n")
        return Stored(json.loads(description), tensors)

    @property
    def checksum(self) -> str:
        """Ties the two files together. It survives a change of spacing or line endings."""
        return hashlib.sha256(self.pack()).hexdigest()

    def document(self, provenance: dict[str, Any]) -> str:
        """The text of DESCRIPTION_FILE."""
        parts = {"kind": KIND, "format": self.format, "provenance": provenance}
        parts |= {"model": self.description, "sha256": self.checksum}
        return json.dumps(parts, indent=1, allow_nan=False) + "\n"


def read_document(folder: Path) -> dict[str, Any]:
    """DESCRIPTION_FILE, of any format. Raises UserError unless dmharness wrote it."""
    path = folder / DESCRIPTION_FILE
    try:
        document = json.loads(_read(path))
    except (ValueError, RecursionError) as error:
        raise damaged(path, error) from None
    if not isinstance(document, dict) or document.get("kind") != KIND:
        raise UserError(f"{path} does not describe a dmharness model.")
    if not isinstance(document.get("provenance"), dict):
        raise damaged(path, "it has no provenance")
    return document


def read(folder: Path) -> tuple[Stored, dict[str, Any]]:
    """The model and its provenance. Raises UserError if it is absent, damaged or too new."""
    if not (folder / DESCRIPTION_FILE).is_file():
        raise UserError(f"{folder} is not the folder of a model. {_directions(folder)}")
    document, path = read_document(folder), folder / DESCRIPTION_FILE
    version = document.get("format")
    if not isinstance(version, int) or version < 1:
        raise damaged(path, "it states no format")
    if version > FORMAT_VERSION:
        raise UserError(
            f"{path} has format {version}, newer than the {FORMAT_VERSION} "
            "that this dmharness reads. Upgrade dmharness."
        )
    stored = Stored(document.get("model", {}), _read(folder / TENSORS_FILE), version)
    if stored.checksum != document.get("sha256"):
        raise damaged(
            folder, f"{DESCRIPTION_FILE} and {TENSORS_FILE} were changed, or do not belong together"
        )
    return stored, document["provenance"]


def damaged(path: Path, cause: object) -> UserError:
    return UserError(f"{path} is damaged: {cause}. Restore it, or run its spec again.")


def probe_inputs(shape: tuple[int, ...]) -> NDArray[np.float32]:
    """Two made-up rows. A model stores its logits for them, to show when its code has changed."""
    positions = np.arange(2 * np.prod(shape)).reshape(2, *shape)
    return np.asarray((positions**2 % 17 - 8) / 8, dtype=np.float32)


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}.") from None


def _directions(folder: Path) -> str:
    if folder.is_file():
        return f"Give the folder that holds {DESCRIPTION_FILE}."
    patterns = (f"*/{DESCRIPTION_FILE}", f"models/*/{DESCRIPTION_FILE}")
    if inside := sorted(str(path.parent) for each in patterns for path in folder.glob(each)):
        return f"Choose one of: {', '.join(inside)}."
    return "`dmharness run` saves one for each table, under models/ in its output folder."
