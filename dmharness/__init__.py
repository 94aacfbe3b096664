"""Benchmark distribution-matching methods on fairness, calibration and domain adaptation."""

from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dmharness import divergences, metrics
    from dmharness.contracts.encoder import encoder
    from dmharness.contracts.function import divergence
    from dmharness.deployment.model import load
    from dmharness.evaluation.measure import measure
    from dmharness.execution.runner import run
    from dmharness.hookspecs import hookimpl
    from dmharness.spec.models import Spec

__version__ = "0.1.0"
__all__ = [
    "Spec",
    "divergence",
    "divergences",
    "encoder",
    "hookimpl",
    "load",
    "measure",
    "metrics",
    "run",
]

# A wheel holds plugins/ and specs/ inside this package; a checkout holds them beside it.
if not (Path(__file__).parent / "plugins").is_dir():
    __path__.append(str(Path(__file__).parent.parent))

# Names load on first use, so that `--help` and `leaderboard` never pay for importing torch.
_HOMES = {
    "Spec": "spec.models",
    "divergence": "contracts.function",
    "encoder": "contracts.encoder",
    "hookimpl": "hookspecs",
    "load": "deployment.model",
    "measure": "evaluation.measure",
    "run": "execution.runner",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    if name in __all__:
        return import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
