"""A user's own torch network in place of the built-in hidden layers."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import ClassVar, TypeVar

from torch import nn

Builder = TypeVar("Builder", bound=Callable[[tuple[int, ...]], nn.Module])
ATTRIBUTE = "dmharness_encoder"


class Encoder(ABC):
    """Named in a spec as `model: {encoder: NAME}`. The engine adds the latent and the head."""

    name: ClassVar[str]

    @staticmethod
    @abstractmethod
    def build(input_shape: tuple[int, ...]) -> nn.Module:
        """An ordinary module from [n, *input_shape] to [n, ...]. It is built for each replica."""


def encoder(build: Builder) -> Builder:
    """Register a function or an `nn.Module` class, which takes the shape of one input."""
    body = {
        "name": build.__name__,
        "build": staticmethod(build),
        "__doc__": inspect.cleandoc(build.__doc__ or ""),
        "__module__": build.__module__,
        # Where pickle finds the class.
        "__qualname__": f"{build.__qualname__}.{ATTRIBUTE}",
    }
    setattr(build, ATTRIBUTE, type(f"{build.__name__}_encoder", (Encoder,), body))
    return build


def encoder_of(item: object) -> type[Encoder] | None:
    """What `@encoder` made of this item. A subclass of a decorated class is not decorated."""
    made = getattr(item, "__dict__", {}).get(ATTRIBUTE)
    return made if isinstance(made, type) and issubclass(made, Encoder) else None
