"""The checks of `dmharness check` as pytest suites. Each check becomes one test:

class TestMine(MethodContract):
    plugin = my_distance
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

import pytest

from dmharness.checks.suite import Check, Subject
from dmharness.checks.targets import SUITES, datasets_for_tasks
from dmharness.contracts.data import Dataset
from dmharness.errors import PluginError, suggest
from dmharness.registry import Registry, as_plugin

__all__ = ["DatasetContract", "EncoderContract", "MethodContract", "TaskContract"]


def _class_of(item: object, kind: str) -> Any:
    registry = Registry.discover() if isinstance(item, str) else Registry()
    if not isinstance(item, str):
        registry.add(plugin := as_plugin(item))
        item = plugin.name
    (catalogue,) = (each for each in registry.catalogues if each.kind == kind)
    if item not in catalogue.providers:
        cause = f"there is no {kind} '{item}'. {suggest(item, catalogue)}"
        raise PluginError("\n".join([cause, *map(str, registry.broken)]))
    return catalogue[item].plugin


class _Contract:
    kind: ClassVar[str]
    plugin: ClassVar[object]
    """A class, a decorated function, or an installed name."""
    options: ClassVar[Mapping[str, object]] = {}
    """Of a method or a task, as in a spec."""
    dataset: ClassVar[type[Dataset] | str | None] = None
    """For a task. Without it, the first dataset that the task accepts."""
    input_shape: ClassVar[tuple[int, ...] | None] = None
    """For an encoder. Without it, a few common shapes are tried."""
    data_dir: ClassVar[Path | None] = None
    """Nothing is downloaded: a dataset whose files are not at hand is skipped."""

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        if metafunc.function.__name__ == "test_contract":
            suite = SUITES[self.kind]
            metafunc.parametrize("check", suite, ids=[check.name for check in suite])

    def test_contract(self, check: Check) -> None:
        # From the class, or a decorated function would be bound as a method.
        plugin = _class_of(type(self).plugin, self.kind)
        datasets: tuple[type[Dataset], ...] = ()
        if self.dataset is not None:
            datasets = (_class_of(self.dataset, "dataset"),)
        elif self.kind == "task":
            datasets = datasets_for_tasks([], Registry.discover())
        verdict = check(Subject(plugin, self.options, datasets, self.input_shape, self.data_dir))
        if verdict.status == "skipped":
            pytest.skip(verdict.finding)
        if verdict.status == "failed":
            raise AssertionError(
                f"{verdict.finding}\nTo mend it: {verdict.mend}"
            ) from verdict.error


class MethodContract(_Contract):
    kind = "method"


class TaskContract(_Contract):
    kind = "task"


class DatasetContract(_Contract):
    kind = "dataset"


class EncoderContract(_Contract):
    kind = "encoder"
