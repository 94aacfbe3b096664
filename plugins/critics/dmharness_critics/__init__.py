"""Methods that train a critic."""

from dmharness import hookimpl
from dmharness.contracts.method import Method

from .cdan import CDAN
from .wasserstein_critic import WassersteinCritic


@hookimpl
def dmharness_methods() -> list[type[Method]]:
    return [WassersteinCritic, CDAN]
