"""Methods built on optimal transport."""

from dmharness import hookimpl
from dmharness.contracts.method import Method

from .jdot import JDOT
from .sliced_wasserstein import SlicedWasserstein
from .unbalanced_sinkhorn import UnbalancedSinkhorn


@hookimpl
def dmharness_methods() -> list[type[Method]]:
    return [SlicedWasserstein, UnbalancedSinkhorn, JDOT]
