"""Files given with `--add`, as modules."""

import hashlib
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

from dmharness.entry_points import describe_failure
from dmharness.errors import PluginError


def cause_of(error: BaseException) -> str:
    return str(error) if isinstance(error, PluginError) else describe_failure(error)


@contextmanager
def adding(item: object) -> Iterator[None]:
    """Whatever goes wrong inside is reported as a fault of the item."""
    try:
        yield
    except Exception as error:
        raise PluginError(f"Cannot add {item}: {cause_of(error)}") from error


@dataclass(frozen=True)
class AddedFile:
    """Holds the source itself, so that workers run the same code even if the file changes."""

    path: Path
    source: bytes

    @classmethod
    def read(cls, path: Path) -> "AddedFile":
        if not path.is_file():
            raise PluginError("there is no such file.")
        return cls(path.resolve(), path.read_bytes())

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.source).hexdigest()[:12]

    def execute(self) -> ModuleType:
        # Last on the path, so that a neighbour can be imported but cannot hide a library.
        if str(self.path.parent) not in sys.path:
            sys.path.append(str(self.path.parent))
        # Under its own name, a file called random.py would replace the standard library's.
        module = ModuleType(f"dmharness_added_{self.digest}")
        module.__file__ = str(self.path)
        sys.modules[module.__name__] = module
        code = compile(self.source, module.__file__, "exec", dont_inherit=True)
        try:
            exec(code, vars(module))
        except (Exception, SystemExit) as error:
            frames = traceback.extract_tb(error.__traceback__)
            line = [frame.lineno for frame in frames if frame.filename == module.__file__][-1]
            raise PluginError(f"line {line}: {describe_failure(error)}") from error
        return module
