"""The model contract: a family of networks, to which the engine adds the latent and the head."""

import inspect
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import PurePath
from typing import Annotated, ClassVar, Literal, Self

import torch
from pydantic import BeforeValidator, Field, NonNegativeInt, PlainSerializer, model_validator
from torch import Tensor, nn
from torch.func import functional_call

from dmharness.contracts import options as base
from dmharness.contracts.method import Setup
from dmharness.training.randomness import seeded_globals

ENCODER_ATTRIBUTE = "dmharness_encoder"

# The limit is far above real use, so that a slip is refused before it asks for terabytes.
Width = Annotated[int, Field(gt=0, le=65_536)]


def published_name(backbone: str | os.PathLike[str]) -> str:
    """Return a backbone's name for results, which get published and so hold no absolute path."""
    return PurePath(backbone).name if os.path.isabs(backbone) else os.fspath(backbone)


BackboneName = Annotated[
    str,
    Field(min_length=1),
    BeforeValidator(lambda value: os.fspath(value) if isinstance(value, os.PathLike) else value),
    PlainSerializer(published_name, when_used="json"),
]


def _refuse_other_blocks(value: object) -> object:
    if value != "all" and (type(value) is not int or value < 0):
        raise ValueError("give the number of last blocks to train, or `all`")
    return value


Blocks = Annotated[NonNegativeInt | Literal["all"], BeforeValidator(_refuse_other_blocks)]


@dataclass(frozen=True)
class ParameterGroup:
    """Parameters that train at a multiple of `train.learning_rate` and `train.weight_decay`.

    Each multiple is a number, or a tensor [R] with a value for each replica.
    """

    parameters: Iterable[nn.Parameter]
    learning_rate: float | Tensor = 1.0
    weight_decay: float | Tensor = 1.0


class Model(nn.Module, ABC):
    """A family of networks, named in a spec as `model: {family: NAME}`.

    Parameters carry the replica axis first, as those of `dmharness.training.layers` do.
    """

    name: ClassVar[str]
    replayable: ClassVar[bool] = False
    """As `Method.replayable`."""
    mixed_precision: ClassVar[bool] = False
    """Whether it accepts bfloat16 inputs. If not, its tables always train in float32."""
    rowwise: ClassVar[bool] = False
    """Whether it trains without noise and batch statistics, so `erm` may skip unlabelled rows."""
    head_width: int | None = None
    """The number of the linear head's outputs, if `logits` makes the logits from others."""

    class Options(base.Options):
        family: str | None = None
        """The name of a model. Without it, `cnn` for images and `mlp` for anything else."""
        encoder: str | None = None
        """The name of your own torch module, in place of a `family`."""
        backbone: BackboneName | None = None
        """A pretrained model that turns photographs or text into the network's inputs: its name
        on the Hugging Face Hub, as in `facebook/dinov2-small`, or a folder."""
        fine_tune: Blocks | None = None
        """Train this many of the backbone's last blocks too, or `all` of it. It needs a GPU for
        all but a few hundred rows."""
        latent: Width = 32
        layer_norm: bool = False
        """Normalise each row's last hidden layer."""
        dropout: Annotated[float, Field(ge=0, lt=1)] = 0.5
        """The share of latent units hidden from the head in training. Without it, the head can
        read the label from a faint direction of the latent that hardly counts in any distance."""

        @model_validator(mode="after")
        def _refuse_tuning_nothing(self) -> Self:
            if self.fine_tune and not self.backbone:
                raise ValueError("`fine_tune` needs a `backbone`. Without one, set it to 0")
            return self

    def __init__(self, options: Sequence[Options], setup: Setup) -> None:
        """`options` has an entry for each replica. They differ only in tuned floats."""
        super().__init__()

    @abstractmethod
    def forward(self, inputs: Tensor) -> Tensor:
        """Map inputs [R, n, *setup.shape] to the last hidden layer [R, n, width]."""

    def logits(self, inputs: Tensor, head: Tensor) -> Tensor:
        """Return the logits [R, n, classes], given the outputs of the linear head."""
        return head

    def parameter_groups(self) -> Iterable[ParameterGroup]:
        """Return the parameters that have a learning rate or a weight decay of their own."""
        return ()

    @classmethod
    def unsuited(cls, table: base.Circumstances) -> str:
        """Return why it cannot take this table's inputs, as in "needs images", or else ""."""
        return ""


class Encoder(Model):
    """A model made of an ordinary torch module, which is looped over the replicas of a stack."""

    @staticmethod
    @abstractmethod
    def build(input_shape: tuple[int, ...]) -> nn.Module:
        """Return a module from [n, *input_shape] to [n, ...]. It is built for each replica."""

    def __init__(self, options: Sequence[Model.Options], setup: Setup) -> None:
        super().__init__(options, setup)
        self._device, self._steps = setup.randomness.device, 0
        self._seeds = (setup.randomness.uniform() * 2**24).long().tolist()
        modules = [self._built(seed, setup.shape) for seed in self._seeds]
        # A tuple keeps torch from counting the template's own tensors as this model's.
        self._template = (modules[0],)

        states = [dict(chain(m.named_parameters(), m.named_buffers())) for m in modules]
        self._state = [name for name, _ in modules[0].named_buffers()]
        self._held_as = {name: f"tensor_{number}" for number, name in enumerate(states[0])}
        for name, held in self._held_as.items():
            stacked = torch.stack([state[name].detach() for state in states])
            if states[0][name].requires_grad:
                self.register_parameter(held, nn.Parameter(stacked))
            else:
                self.register_buffer(held, stacked)

    def _built(self, seed: int, shape: tuple[int, ...]) -> nn.Module:
        with seeded_globals([seed], self._device):
            module = self.build(shape)
            if not isinstance(module, nn.Module):
                kind = type(module).__name__
                raise TypeError(f"the encoder '{self.name}' gave {kind}, not an nn.Module")
            # Lazy layers take their shapes, and their initial weights, from a first call.
            with torch.no_grad():
                sample = module.to(self._device).eval()(torch.zeros(2, *shape, device=self._device))
        if not isinstance(sample, Tensor) or sample.shape[:1] != (2,):
            raise TypeError(f"the encoder '{self.name}' must return one tensor [n, ...]")
        return module

    def forward(self, inputs: Tensor) -> Tensor:
        (module,), training = self._template, self.training
        module.train(training)
        self._steps += training
        parts = {name: getattr(self, held).unbind() for name, held in self._held_as.items()}
        outputs = []
        for replica, rows in enumerate(inputs):
            tensors = {name: part[replica] for name, part in parts.items()}
            # The module gets copies of what it may change. The rows of a stacked tensor share one
            # version counter, so an update in place would spoil what autograd saved for another.
            tensors |= {name: tensors[name].clone() for name in self._state}
            with seeded_globals([self._seeds[replica], self._steps * training], self._device):
                output = functional_call(module, tensors, (rows.clone(),))
            outputs.append(output.reshape(len(rows), -1))
            # A buffer that the module assigned anew, rather than updated, is in `tensors` as well.
            for name in self._state if training else ():
                parts[name][replica].copy_(tensors[name].detach())
        return torch.stack(outputs)


def encoder[Builder: Callable[[tuple[int, ...]], nn.Module]](build: Builder) -> Builder:
    """Register a function or an `nn.Module` class, which takes the shape of one input."""
    body = {
        "name": build.__name__,
        "build": staticmethod(build),
        "__doc__": inspect.cleandoc(build.__doc__ or ""),
        "__module__": build.__module__,
        # This is where pickle finds the class.
        "__qualname__": f"{build.__qualname__}.{ENCODER_ATTRIBUTE}",
    }
    setattr(build, ENCODER_ATTRIBUTE, type(f"{build.__name__}_encoder", (Encoder,), body))
    return build


def encoder_of(item: object) -> type[Encoder] | None:
    """Return what `@encoder` made of this item. A decorated class's subclass is not decorated."""
    made = getattr(item, "__dict__", {}).get(ENCODER_ATTRIBUTE)
    return made if isinstance(made, type) and issubclass(made, Encoder) else None
