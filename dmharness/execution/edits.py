"""Notices a module that was edited after this process imported it.

Its old code would run, and the results would be stored under the digest of the new.
"""

import marshal
import os
import sys
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path

from dmharness.errors import PluginError

_BYTECODE_HEADER = 16

_first_seen: dict[str, tuple[ModuleSpec, bytes]] = {}
"""By module: its spec, which a reload replaces, and its source at the time."""


def text_in_use(name: str, path: Path) -> bytes:
    """Raises PluginError if the imported module is known not to be what its file now holds."""
    text, spec = path.read_bytes(), getattr(sys.modules.get(name), "__spec__", None)
    if spec is None:
        return text
    seen, first_text = _first_seen.get(name, (None, b""))
    edited = first_text != text if seen is spec else _was_compiled_from_other_text(spec, path, text)
    if edited:
        raise PluginError(
            f"{path} has changed since it was imported, so the old code would run. "
            f"Reload the module {name}, or restart Python."
        )
    _first_seen[name] = spec, text
    return text


def _was_compiled_from_other_text(spec: ModuleSpec, path: Path, text: bytes) -> bool:
    """The cached bytecode tells, provided that the import was free to bring it up to date."""
    if sys.dont_write_bytecode or type(spec.loader) is not SourceFileLoader or not spec.cached:
        return False
    cached = Path(spec.cached)
    try:
        if cached.stat().st_mtime > path.stat().st_mtime or not os.access(cached.parent, os.W_OK):
            return False
        imported = marshal.loads(cached.read_bytes()[_BYTECODE_HEADER:])
        return bool(imported != compile(text, path, "exec", dont_inherit=True))
    except SyntaxError:
        return True
    except (OSError, EOFError, ValueError):
        return False
