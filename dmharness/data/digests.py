"""Identify files and folders by their content, wherever they lie."""

import hashlib
import os
from functools import lru_cache
from pathlib import Path


def file_digest(path: str | os.PathLike[str]) -> str:
    """Return the file's SHA-256. It is read again only if its size or its times have changed."""
    status = os.stat(path)
    return _digest(os.fspath(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns)


# One load checks a photograph, looks for its copies and fingerprints it, but should read it once.
@lru_cache(maxsize=1 << 20)
def _digest(path: str, *state: int) -> str:
    with open(path, "rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def folder_digest(folder: Path, pattern: str) -> str:
    """Return the SHA-256 of what `sha256sum` prints for the matching files, sorted by path."""
    names = sorted(file.relative_to(folder).as_posix() for file in folder.glob(pattern))
    listing = "".join(f"{file_digest(folder / name)}  {name}\n" for name in names)
    return hashlib.sha256(os.fsencode(listing)).hexdigest()
