"""Methods that match moments."""

from dmharness import hookimpl
from dmharness.contracts.method import Method

from .cmd import CMD
from .coral import Coral
from .mean_gap import MeanGap


@hookimpl
def dmharness_methods() -> list[type[Method]]:
    return [MeanGap, Coral, CMD]
