"""Methods that average a kernel over pairs of points."""

from dmharness import hookimpl
from dmharness.contracts.method import Method

from .energy import Energy
from .hsic import HSIC


@hookimpl
def dmharness_methods() -> list[type[Method]]:
    return [Energy, HSIC]
