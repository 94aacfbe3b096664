"""Find a backbone's files, on the Hugging Face Hub or in a folder, and tell their revision."""

import hashlib
import json
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from fnmatch import fnmatchcase
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from dmharness.contracts.model import published_name
from dmharness.discovery import describe_failure
from dmharness.errors import UserError
from dmharness.preprocessing.vectors import Modality as Modality
from dmharness.records import BackboneRecord

LIBRARIES = ("transformers", "timm")
FILES = ("*.json", "*.txt", "*.model", "model*.safetensors", "*_Dense/model.safetensors")
"""Settings, vocabularies and weights. Code and pickles are never downloaded."""
OTHER_FILES = (".*", "onnx/*", "openvino/*", "coreml/*", "checkpoint-*/*")
WEIGHTS, WEIGHTS_INDEX = "model.safetensors", "model.safetensors.index.json"
IMAGE_SETTINGS = ("preprocessor_config.json", "processor_config.json")
TEXT_SETTINGS = ("tokenizer.json", "tokenizer_config.json", "vocab.txt", "vocab.json")


class BackboneError(UserError):
    """A backbone cannot be found or loaded, or does not suit the data."""


class NotDownloaded(BackboneError):
    """The backbone is not on this machine, and downloads were ruled out."""


@dataclass(frozen=True)
class Checkpoint:
    """A backbone whose files are on this machine. Its weights have not been read."""

    name: str
    """As the spec has it."""
    revision: str
    """The commit on the Hub, or for a user's folder the digest of its files."""
    folder: Path
    is_local: bool

    @property
    def record(self) -> BackboneRecord:
        return BackboneRecord(name=published_name(self.name), revision=self.revision)

    def settings(self, file: str) -> Any:
        """Return the content of one of its JSON files, or an empty mapping if there is none."""
        try:
            return json.loads((self.folder / file).read_bytes())
        except FileNotFoundError:
            return {}
        except (OSError, ValueError) as error:
            raise self.error(f"has a {file} that cannot be read: {error}") from None

    @property
    def modalities(self) -> list[Modality]:
        """What it has the preprocessing for."""
        is_from_timm = "pretrained_cfg" in self.settings("config.json")
        has: dict[Modality, bool] = {
            "image": is_from_timm or any((self.folder / f).is_file() for f in IMAGE_SETTINGS),
            "text": any((self.folder / file).is_file() for file in TEXT_SETTINGS),
        }
        return [modality for modality, found in has.items() if found]

    def error(self, cause: str) -> BackboneError:
        return BackboneError(f"The backbone '{self.name}' {cause.rstrip('.')}.")


def locate(name: str, base: Path, *, download: bool = True) -> Checkpoint:
    """Return the folder of that name under `base`, or else the Hub's model, `NAME[@REVISION]`."""
    folder = as_folder(name, base)
    if os.path.exists(folder) or name.startswith((".", "~")) or os.path.isabs(name):
        return in_folder(name, folder)
    return on_hub(name, download=download)


def as_folder(name: str, base: Path) -> Path:
    return base / os.path.expanduser(name)


def in_folder(name: str, folder: Path) -> Checkpoint:
    _require_libraries(name)
    if not os.path.isdir(folder):
        raise BackboneError(
            f"The backbone '{name}' must be a folder with config.json and {WEIGHTS}, and {folder} "
            f"{'is a file' if os.path.exists(folder) else 'does not exist'}."
        )
    # It is checked first, so that a wrong folder of any size is refused without being read.
    _checked(Checkpoint(name, "", folder, is_local=True))
    digest = hashlib.sha256()
    for file in sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*")):
        if _matches(file, FILES) and not _matches(file, OTHER_FILES):
            try:
                with (folder / file).open("rb") as stream:
                    content = hashlib.file_digest(stream, "sha256").digest()
            except OSError as error:
                raise BackboneError(f"{folder / file} cannot be read: {error.strerror}.") from None
            digest.update(os.fsencode(file) + b"\0" + content)
    return Checkpoint(name, digest.hexdigest(), folder.absolute(), is_local=True)


def on_hub(name: str, revision: str | None = None, *, download: bool = True) -> Checkpoint:
    """Download what is missing. Without a connection, an earlier download serves."""
    _require_libraries(name)
    from huggingface_hub import snapshot_download

    repository, _, stated = name.partition("@")
    try:
        with nullcontext() if sys.stderr.isatty() else _without_progress_bars():
            found = snapshot_download(
                repository,
                revision=revision or stated or None,
                allow_patterns=list(FILES),
                ignore_patterns=list(OTHER_FILES),
                local_files_only=not download,
                # Nearly all the bytes are in one file. Also, httpcore2 cannot open a further
                # connection if HF_HUB_ETAG_TIMEOUT is above 24 days, as it is behind some caches.
                max_workers=1,
            )
    except Exception as error:
        if not download and isinstance(error, FileNotFoundError):
            raise NotDownloaded(f"The backbone '{name}' is not downloaded.") from None
        raise BackboneError(f"The backbone '{name}' {_why_unavailable(error)}") from None
    return _checked(Checkpoint(name, Path(found).name, Path(found), is_local=False))


@contextmanager
def _without_progress_bars() -> Iterator[None]:
    utils: Any = import_module("huggingface_hub.utils")
    with ExitStack() as stack:
        # The Hub warns if the user's own setting overrules this.
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        if not utils.are_progress_bars_disabled():
            utils.disable_progress_bars()
            stack.callback(utils.enable_progress_bars)
        yield


def _why_unavailable(error: Exception) -> str:
    from huggingface_hub import errors

    response = getattr(error, "response", None) or getattr(error.__cause__, "response", None)
    if isinstance(error, errors.RevisionNotFoundError):
        return "has no such revision on the Hugging Face Hub."
    if isinstance(error, errors.GatedRepoError):
        return "is gated. Accept its terms on the Hugging Face Hub, and set HF_TOKEN."
    is_absent = getattr(response, "status_code", 0) in (401, 403, 404)
    if is_absent or isinstance(error, errors.HFValidationError):
        return (
            "is neither a folder nor a model that the Hugging Face Hub offers. Names there look "
            "like facebook/dinov2-small or timm/resnet18.a1_in1k. A private model needs HF_TOKEN."
        )
    cause = describe_failure(error.__cause__ or error)
    return f"is not on this machine, and could not be downloaded: {cause}"


def _matches(file: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatchcase(file, pattern) for pattern in patterns)


def _require_libraries(name: str) -> None:
    if missing := [library for library in LIBRARIES if find_spec(library) is None]:
        raise BackboneError(
            f"The backbone '{name}' needs {' and '.join(missing)}. Install dmharness with its "
            f"extra `backbones`, or run: pip install {' '.join(missing)}"
        )


def _checked(checkpoint: Checkpoint) -> Checkpoint:
    if not checkpoint.settings("config.json"):
        raise checkpoint.error("has no config.json, so it is no model of transformers or timm")
    shards = checkpoint.settings(WEIGHTS_INDEX).get("weight_map", {}).values() or [WEIGHTS]
    if not all(s.endswith(".safetensors") and (checkpoint.folder / s).is_file() for s in shards):
        raise checkpoint.error(
            f"has no {WEIGHTS}. Weights in other formats are not read, because a pickle can run "
            "code. Convert them to safetensors in a folder of your own"
        )
    if not checkpoint.modalities:
        raise checkpoint.error(
            "has neither a tokenizer nor an image processor. Save that into its folder too, with "
            "`save_pretrained`"
        )
    return checkpoint
