"""Evaluation mode for the modules that see rows which must not change them."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn


@contextmanager
def evaluating(*modules: nn.Module) -> Iterator[None]:
    """Put the modules in evaluation mode, and give each submodule its own mode back afterwards.

    A plain `train()` afterwards would wake a part that its author keeps frozen, such as a teacher.
    """
    modes = [(part, part.training) for module in modules for part in module.modules()]
    for module in modules:
        module.eval()
    try:
        yield
    finally:
        # Parents come before their children, so each child has the last word on its own mode.
        for part, training in modes:
            if part.training != training:
                part.train(training)
