"""Find, download and check the files of datasets, then load them."""

import hashlib
import os
import shutil
import socket
import tempfile
import time
import zipfile
import zlib
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from http import HTTPStatus
from pathlib import Path
from typing import IO, Any
from urllib.parse import urlsplit

import numpy as np
import pandas as pd
import platformdirs
import pooch
import requests

from dmharness.contracts.data import Data, DataFile, Dataset, Rows
from dmharness.data.digests import file_digest as file_digest, folder_digest
from dmharness.data.own.dataset import OwnDataset
from dmharness.data.own.schema import default_reading
from dmharness.discovery import describe_failure
from dmharness.errors import DataError
from dmharness.records import DatasetRecord, FileRecord
from dmharness.text import counted

TIMEOUT_SECONDS = 30.0
"""This bounds the silence of a host, and not the length of a download."""
ATTEMPTS = 3
PAUSE_SECONDS = 0.5
"""The pause before the second attempt. It doubles for each further one."""
MOST_MEMBER_BYTES = 1 << 32
"""An archive has no digest of its own, so nothing else bounds what it unpacks to."""

Found = tuple[Path, FileRecord]


@dataclass(frozen=True)
class LoadedDataset:
    data: Data
    record: DatasetRecord


class MissingData(DataError):
    """Files are missing or damaged. `datasets` names those that need them."""

    def __init__(self, message: str, datasets: Iterable[str] = ()) -> None:
        super().__init__(message)
        self.datasets = frozenset(datasets)


def load_datasets(
    datasets: Iterable[type[Dataset]],
    data_dir: Path | None,
    say: Callable[[str], None],
    *,
    download: bool = True,
) -> dict[str, LoadedDataset]:
    """Return each dataset under its name. None is loaded until the files of all are at hand."""
    by_name = {dataset.name: dataset for dataset in datasets}
    finder = _Finder(data_dir, say, download)
    found: dict[str, list[Found]] = {name: [] for name in by_name}
    problems, incomplete = [], set()
    for name, dataset in by_name.items():
        for file in dataset.files:
            try:
                found[name].append(finder.find(file))
            except _Unavailable as cause:
                problems.append(finder.explain(file, name, str(cause)))
                incomplete.add(name)
    if problems:
        heading = f"Could not get {counted(len(problems), 'data file')}:"
        raise MissingData("\n  ".join([heading, *problems]), incomplete)
    return {name: _load(dataset, found[name], say) for name, dataset in by_name.items()}


def _load(dataset: type[Dataset], files: list[Found], say: Callable[[str], None]) -> LoadedDataset:
    try:
        loader = dataset()
        data = loader.load({record.path: location for location, record in files})
        digest = fingerprint(data)
        _check_weights(data)
    except DataError:
        raise
    except Exception as error:
        cause = describe_failure(error)
        raise DataError(f"The dataset {dataset.name} failed to load: {cause}") from error
    fields: dict[str, Any] = {"files": [record for _, record in files]}
    if isinstance(loader, OwnDataset):
        say(loader.summary)
        fields = loader.record
    effect = max(_design_effect(domain.test) for domain in data.domains)
    record = DatasetRecord(
        credit=dataset.credit, fingerprint=digest, design_effect=effect, **fields
    )
    # The object is new each time, because workers cache their splits by the identity of the data.
    return LoadedDataset(replace(data, reading=data.reading or default_reading(data)), record)


def _check_weights(data: Data) -> None:
    for rows in (each for domain in data.domains for each in (domain.train, domain.test)):
        weights = np.ones(len(rows.labels)) if rows.weights is None else rows.weights
        if weights.shape != rows.labels.shape or not (np.isfinite(weights) & (weights > 0)).all():
            raise ValueError("`Rows.weights` must hold a positive number for each row")


def _design_effect(rows: Rows) -> float:
    """Return Kish's design effect at its largest: the mean size of the entity that a row is in."""
    if rows.entities is None or not len(rows.entities):
        return 1.0
    sizes = np.unique(rows.entities, return_counts=True)[1]
    return round(float(sizes @ sizes / sizes.sum()), 3)


def fingerprint(data: Data) -> str:
    """Return a digest of the rows. Unlike those of the files, it changes when a loader does."""
    digest = hashlib.sha256(repr(data.classes).encode())
    photographs = [name for name, kind in data.media.items() if kind == "image"]
    for domain in data.domains:
        digest.update(repr(domain.name).encode())
        for rows in (domain.train, domain.test):
            digest.update(_digest_of_rows(rows, photographs))
    if data.media or data.is_scores:
        digest.update(repr((sorted(data.media.items()), data.is_scores)).encode())
    return digest.hexdigest()


def _digest_of_rows(rows: Rows, photographs: Sequence[str]) -> bytes:
    features = rows.features
    layout: object = features.shape
    if isinstance(features, pd.DataFrame):
        layout = (layout, list(features), list(features.select_dtypes("number")))
        # A photograph counts by its content: it may be replaced, and its folder may move.
        features = features.assign(**{n: [*map(file_digest, features[n])] for n in photographs})
        features = pd.util.hash_pandas_object(features, index=False).to_numpy()
    digest = hashlib.sha256(repr(layout).encode())
    for array in (features, rows.labels, rows.entities, rows.times, rows.weights):
        if array is not None:
            digest.update(np.ascontiguousarray(array).data)
    return digest.digest()


class _Unavailable(Exception):
    """Says why a file is not available, whether to try again, and whether to give its host up."""

    def __init__(self, cause: str, may_pass: bool = False, host_is_down: bool = False) -> None:
        super().__init__(cause)
        self.may_pass, self.host_is_down = may_pass, host_is_down


class _Finder:
    """Looks in the data folder, then in the cache folder, then at each address in turn."""

    def __init__(self, data_dir: Path | None, say: Callable[[str], None], download: bool) -> None:
        self.cache = platformdirs.user_cache_path("dmharness")
        self.folder = Path(data_dir or os.environ.get("DMHARNESS_DATA") or self.cache).expanduser()
        if os.path.isfile(self.folder):
            raise DataError(f"The data folder {self.folder} is a file.")
        self.say, self.download = say, download
        self.dead_hosts: dict[str, str] = {}

    def find(self, file: DataFile) -> Found:
        on_disk = filter(os.path.exists, (self.folder / file.path, self.cache / file.path))
        location = file.bundled or next(on_disk, None) or self._download(file)
        try:
            sha256 = (
                folder_digest(location, file.pattern) if file.pattern else file_digest(location)
            )
        except OSError as error:
            raise _Unavailable(f"{location} cannot be read ({error.strerror})") from error
        original = "the bundled copy" if file.bundled else "the publisher's file"
        if (what := {**file.other_copies, file.sha256: original}.get(sha256)) is None:
            raise _Unavailable(
                f"{location} has the sha256 {sha256}, not {file.sha256}. "
                "It was left as it is: replace or remove it."
            )
        return location, FileRecord(path=file.path, sha256=sha256, description=what)

    def explain(self, file: DataFile, dataset: str, cause: str) -> str:
        lines = [f"{file.path}, for the dataset {dataset}", f"cause: {cause}"]
        if file.bundled is not None:
            lines.append("It comes with the dataset's package: install that again.")
        else:
            lines += [f"address: {url}" for url in _addresses(file) or ["none is known"]]
            if file.members:
                lines.append(f"unzip from it: {', and from that '.join(file.members)}")
            lines.append(f"put it at: {self.folder / file.path}")
            if not _writable(self.folder / file.path):
                lines.append(f"or, as that is read-only, at: {self.cache / file.path}")
        return "\n    ".join(lines)

    def _download(self, file: DataFile) -> Path:
        if not _addresses(file) or not self.download:
            raise _Unavailable("it is not in the data folder")
        target = self.folder / file.path
        if not _writable(target):
            target = self.cache / file.path
        causes = []
        for url in _addresses(file):
            host = urlsplit(url).netloc
            if host in self.dead_hosts:
                causes.append(self.dead_hosts[host])
                continue
            self.say(f"Downloading {url} to {target}")
            try:
                return _download(file, url, target)
            except _Unavailable as error:
                causes.append(str(error))
                if error.host_is_down:
                    self.dead_hosts[host] = str(error)
        raise _Unavailable("; at the next address, ".join(causes))


def _addresses(file: DataFile) -> list[str]:
    return [url for url in dict.fromkeys([file.url, *file.mirrors]) if url]


def _writable(target: Path) -> bool:
    """Try to write there, since permission bits mislead on network drives and on Windows."""
    try:
        with tempfile.TemporaryFile(dir=next(filter(os.path.exists, target.absolute().parents))):
            return True
    except OSError:
        return False


def _download(file: DataFile, url: str, target: Path) -> Path:
    """Fetch a file from one address. pooch gives it its name only once its digest is right."""
    failures = []
    for attempt in range(ATTEMPTS):
        if attempt:
            time.sleep(PAUSE_SECONDS * 2 ** (attempt - 1))
        logger = pooch.get_logger()
        was_disabled, logger.disabled = logger.disabled, True
        try:
            if file.pattern:
                _fetch_folder(file, file.pattern, url, target)
            else:
                fetch = partial(_fetch, file.members)
                pooch.retrieve(url, file.sha256, target.name, target.parent, downloader=fetch)
            return target
        except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
            failures.append(_explained(error, urlsplit(url).netloc))
            if not failures[-1].may_pass:
                raise failures[-1] from error
        finally:
            logger.disabled = was_disabled
    cause = f"{failures[-1]}, in the last of {ATTEMPTS} attempts"
    raise _Unavailable(cause, host_is_down=all(failure.host_is_down for failure in failures))


def _fetch(members: Sequence[str], url: str, output: str, _: object) -> None:
    transfer = pooch.HTTPDownloader(timeout=TIMEOUT_SECONDS, chunk_size=1 << 16)
    # pooch made this file for its owner alone. A new one gets the mode that the umask allows.
    os.remove(output)
    with ExitStack() as stack:
        written = stack.enter_context(open(output, "xb"))
        if not members:
            transfer(url, written, None)
            return
        content: IO[bytes] = stack.enter_context(tempfile.TemporaryFile(dir=Path(output).parent))
        transfer(url, content, None)
        for name in members:
            archive = stack.enter_context(zipfile.ZipFile(content))
            if name not in archive.namelist():
                raise _Unavailable(f"the downloaded archive has no member {name}")
            if archive.getinfo(name).file_size > MOST_MEMBER_BYTES:
                raise _Unavailable(f"{name} unpacks to over {MOST_MEMBER_BYTES:,} bytes")
            content = stack.enter_context(archive.open(name))
        shutil.copyfileobj(content, written)


def _fetch_folder(file: DataFile, pattern: str, url: str, target: Path) -> None:
    """Unpack a folder from a zip archive. It gets its name only once its digest is right."""
    *nested, name = file.members or ("",)
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
        packed, unpacked = Path(scratch, "archive"), Path(scratch, "unpacked")
        packed.touch()
        _fetch(nested, url, str(packed), None)
        with zipfile.ZipFile(packed) as archive:
            inside = [m for m in archive.infolist() if Path(m.filename).is_relative_to(name)]
            if not inside:
                raise _Unavailable(f"the downloaded archive has no folder {name}")
            if sum(member.file_size for member in inside) > MOST_MEMBER_BYTES:
                raise _Unavailable(f"{name} unpacks to over {MOST_MEMBER_BYTES:,} bytes")
            archive.extractall(unpacked, inside)
        if (sha256 := folder_digest(unpacked / name, pattern)) != file.sha256:
            raise ValueError(f"its files have the SHA256 {sha256}, not {file.sha256}")
        try:
            (unpacked / name).rename(target)
        except OSError:
            if not target.is_dir():  # Otherwise another run was faster, and its copy is checked.
                raise


def _explained(error: Exception, host: str) -> _Unavailable:
    if not isinstance(error, OSError):  # Where the host states no length, a cut transfer ends so.
        return _Unavailable(f"the download was discarded ({error})", may_pass=True)
    if isinstance(error, requests.Timeout):
        silence = f"{host} did not answer in {TIMEOUT_SECONDS:g} seconds"
        return _Unavailable(silence, may_pass=True, host_is_down=True)
    # requests wraps "Connection refused" in three layers that each repeat the address.
    cause: BaseException = error
    while (inner := cause.__cause__ or cause.__context__) is not None:
        cause = inner
    no_connection = isinstance(error, requests.ConnectionError)
    was_cut = no_connection and isinstance(cause, ConnectionResetError | TimeoutError)
    if was_cut or isinstance(error, requests.exceptions.ChunkedEncodingError):
        return _Unavailable("the download broke off", may_pass=True)
    if no_connection:
        lookup_timed_out = isinstance(cause, socket.gaierror) and cause.errno == socket.EAI_AGAIN
        refusal = f"the connection to {host} failed ({cause})"
        return _Unavailable(refusal, may_pass=lookup_timed_out, host_is_down=True)
    status = getattr(getattr(error, "response", None), "status_code", 0)
    is_busy = status >= 500 or status in (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)
    return _Unavailable(f"the download failed ({error})", may_pass=is_busy)
