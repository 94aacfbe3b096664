"""Import the plugins of an entry-point group. Nothing here imports torch.

pluggy's own loader keeps whichever duplicate it meets first, and stops at the first broken plugin.
"""

import re
from dataclasses import dataclass
from importlib import import_module, metadata
from types import ModuleType

CORE_PACKAGE = "dmharness"


@dataclass(frozen=True)
class LoadedPlugin:
    name: str
    module: ModuleType
    package: str
    version: str


@dataclass(frozen=True)
class BrokenPlugin:
    name: str
    package: str
    error: str

    def __str__(self) -> str:
        return f"plugin '{self.name}' from {self.package} is broken: {self.error}"


def as_pip_reads(name: str) -> str:
    """Equal for all spellings of one package's name."""
    return re.sub(r"[-_.]+", "-", name).lower()


def describe_failure(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"


def load_entry_points(group: str) -> tuple[list[LoadedPlugin], list[BrokenPlugin]]:
    """The group's plugins by name, and those that failed to import.

    A plugin installed alone hides the bundled one of its name. It does so even when it is broken,
    or a run would quietly use other code than the user installed.
    """
    points = [(point, *_distribution(point)) for point in metadata.entry_points(group=group)]
    outside_names = {point.name for point, package, _ in points if package != CORE_PACKAGE}
    loaded, broken = [], []
    for point, package, version in sorted(points, key=lambda found: (found[0].name, found[1])):
        if package == CORE_PACKAGE and point.name in outside_names:
            continue
        try:
            module = import_module(point.module)
        except (Exception, SystemExit) as error:
            broken.append(BrokenPlugin(point.name, package, describe_failure(error)))
        else:
            loaded.append(LoadedPlugin(point.name, module, package, version))
    return loaded, broken


def _distribution(point: metadata.EntryPoint) -> tuple[str, str]:
    assert point.dist is not None
    return point.dist.name, point.dist.version
