"""Fetch a file from one address. It gets its name only once its digest is right."""

import os
import shutil
import socket
import tempfile
import time
import zipfile
import zlib
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from http import HTTPStatus
from pathlib import Path
from typing import IO
from urllib.parse import urlsplit

import pooch
import requests

from dmharness.contracts.data import DataFile

TIMEOUT_SECONDS = 30.0
"""The longest silence of a host, not the longest download."""
ATTEMPTS = 3
PAUSE_SECONDS = 0.5
"""Before the second attempt. It doubles for each further one."""
MOST_MEMBER_BYTES = 1 << 32
"""An archive has no digest of its own, so nothing else bounds what it unpacks to."""
_ASK_AGAIN = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)


class DownloadFailed(Exception):
    """Why a file could not be fetched."""


class HostDown(DownloadFailed):
    """No other file of this host is worth trying."""


class _MayPass(DownloadFailed):
    """Another attempt may succeed."""


class _TimedOut(_MayPass):
    """The host gave no answer at all."""


def download(file: DataFile, url: str, target: Path) -> Path:
    """Fetch the file from one of its addresses. Raises DownloadFailed, and leaves no file then."""
    failures: list[_MayPass] = []
    for attempt in range(ATTEMPTS):
        if attempt:
            time.sleep(PAUSE_SECONDS * 2 ** (attempt - 1))
        try:
            _retrieve(file, url, target)
            return target
        except _MayPass as error:
            failures.append(error)
    never_answered = all(isinstance(failure, _TimedOut) for failure in failures)
    cause = f"{failures[-1]}, in the last of {ATTEMPTS} attempts"
    raise (HostDown if never_answered else DownloadFailed)(cause) from failures[-1]


def _retrieve(file: DataFile, url: str, target: Path) -> None:
    """pooch writes to a temporary name, and renames the file once its digest is right."""
    logger = pooch.get_logger()
    was_disabled, logger.disabled = logger.disabled, True
    try:
        fetch = partial(_fetch, file.members)
        pooch.retrieve(url, file.sha256, target.name, target.parent, downloader=fetch)
    except OSError as error:
        raise _explained(error, urlsplit(url).netloc) from error
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        # Where the host states no length, this is how a cut transfer shows.
        raise _MayPass(f"the download was discarded ({error})") from error
    finally:
        logger.disabled = was_disabled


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
                raise DownloadFailed(f"the downloaded archive has no member {name}")
            if archive.getinfo(name).file_size > MOST_MEMBER_BYTES:
                raise DownloadFailed(f"{name} unpacks to over {MOST_MEMBER_BYTES:,} bytes")
            content = stack.enter_context(archive.open(name))
        shutil.copyfileobj(content, written)


def _explained(error: OSError, host: str) -> DownloadFailed:
    cause = _root_cause(error)
    if isinstance(error, requests.Timeout):
        return _TimedOut(f"{host} did not answer in {TIMEOUT_SECONDS:g} seconds")
    if isinstance(error, requests.exceptions.ChunkedEncodingError):
        return _MayPass("the download broke off")
    if isinstance(error, requests.ConnectionError):
        if isinstance(cause, ConnectionResetError | TimeoutError):
            return _MayPass("the download broke off")
        lookup_timed_out = isinstance(cause, socket.gaierror) and cause.errno == socket.EAI_AGAIN
        failure = _TimedOut if lookup_timed_out else HostDown
        return failure(f"the connection to {host} failed ({cause})")
    busy = False
    if isinstance(error, requests.HTTPError) and error.response is not None:
        status = error.response.status_code
        busy = status >= HTTPStatus.INTERNAL_SERVER_ERROR or status in _ASK_AGAIN
    return (_MayPass if busy else DownloadFailed)(f"the download failed ({error})")


def _root_cause(error: BaseException) -> BaseException:
    """requests wraps "Connection refused" in three layers that each repeat the address."""
    while (inner := error.__cause__ or error.__context__) is not None:
        error = inner
    return error
