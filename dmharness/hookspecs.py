"""The hooks of a plugin. They only register things, so no plugin can alter another's score."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from pluggy import HookimplMarker, HookspecMarker

if TYPE_CHECKING:
    from dmharness.contracts.data import Dataset
    from dmharness.contracts.encoder import Encoder
    from dmharness.contracts.method import Method
    from dmharness.contracts.task import Task

hookspec = HookspecMarker("dmharness")
hookimpl = HookimplMarker("dmharness")


@hookspec
def dmharness_methods() -> "Iterable[type[Method]]":
    """The plugin's methods."""
    raise NotImplementedError


@hookspec
def dmharness_tasks() -> "Iterable[type[Task]]":
    """The plugin's tasks."""
    raise NotImplementedError


@hookspec
def dmharness_datasets() -> "Iterable[type[Dataset]]":
    """The plugin's datasets."""
    raise NotImplementedError


@hookspec
def dmharness_encoders() -> "Iterable[type[Encoder]]":
    """The plugin's encoders."""
    raise NotImplementedError
