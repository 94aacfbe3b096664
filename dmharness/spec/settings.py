"""The `model` and `train` sections of a spec."""

import math
from typing import Annotated

from pydantic import Field, PositiveInt

from dmharness.contracts.options import Circumstances, Options, Search
from dmharness.training.precision import Precision

FEWEST_STEPS_BY_EPOCHS = 100

# Far above real use, so that a slip is refused before it asks for terabytes or centuries.
Width = Annotated[int, Field(gt=0, le=65_536)]
Steps = Annotated[int, Field(gt=0, le=100_000_000)]


class ModelOptions(Options):
    encoder: str | None = None
    """The name of your own torch network, which takes the place of `hidden` and `channels`."""
    hidden: tuple[Width, ...] = (128,)
    """Widths of the encoder's hidden layers."""
    latent: Width = 32
    channels: tuple[Width, ...] = (16, 32)
    """For images, the convolutions before the hidden layers. Each halves height and width."""
    layer_norm: bool = False
    """Normalise each row's last hidden layer."""
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.5
    """The share of latent units hidden from the head in training. Without it, the head can read
    the label from a faint direction of the latent that hardly counts in any distance."""

    def keys_without_effect(self, table: Circumstances) -> dict[str, str]:
        if self.encoder is not None:
            cause = "`model.encoder` takes the place of those layers"
            return {"model.hidden": cause, "model.channels": cause}
        if table.input_shape is not None and len(table.input_shape) != 3:
            return {"model.channels": "the inputs are not images, so there are no convolutions"}
        return {}


class TrainOptions(Options):
    steps: Steps = 1500
    max_epochs: Annotated[float, Field(gt=0)] | None = None
    """Cuts `steps` short on few rows, which a model would learn by heart, but not below 100. A
    task's default for it lapses once the spec or the dataset states `steps`."""
    batch_size: Annotated[int, Field(ge=4)] = 256
    """The total over groups."""
    learning_rate: Annotated[float, Field(gt=0), Search(1e-3, 1e-2)] = 3e-3
    weight_decay: Annotated[float, Field(ge=0)] = 1.0
    ramp: Annotated[float, Field(ge=0, le=1)] = 0.2
    """The share of the steps over which the matching weight rises from 0."""
    multiplier_cap: Annotated[float, Field(gt=0)] | None = None
    """The most weight that a slack may reach. Without it, the top of the method's range."""
    early_stopping: bool = True
    patience: PositiveInt = 5
    """Checks of the validation objective without a gain before a replica stops."""
    validation_fraction: Annotated[float, Field(gt=0, lt=1)] = 0.2
    precision: Precision = "auto"
    """Weights, losses, divergences and predictions are float32 whatever this says."""
    cuda_graphs: bool = True
    """On a GPU, replay each step as one graph where the method and the task allow it."""

    def keys_without_effect(self, table: Circumstances) -> dict[str, str]:
        causes = {}
        if not self.early_stopping:
            causes["train.patience"] = "`train.early_stopping` is false"
        elif self.ramp == 1:
            cause = "early stopping waits for the ramp to end, and `train.ramp` is 1"
            causes["train.patience"] = causes["train.early_stopping"] = cause
        if not self.early_stopping and not table.matches:
            causes["train.ramp"] = "only erm runs, and `train.early_stopping` is false"
        if not table.has_slack:
            causes["train.multiplier_cap"] = "no method that runs has a slack (`delta`)"
        if self.steps <= FEWEST_STEPS_BY_EPOCHS:
            causes["train.max_epochs"] = (
                f"it never cuts a run below {FEWEST_STEPS_BY_EPOCHS} steps, "
                f"and `train.steps` is {self.steps}"
            )
        return causes

    def steps_for(self, rows: int) -> int:
        """The steps to take on that many training rows."""
        if self.max_epochs is None:
            return self.steps
        allowed = math.ceil(self.max_epochs * rows / self.batch_size)
        return min(self.steps, max(allowed, FEWEST_STEPS_BY_EPOCHS))
