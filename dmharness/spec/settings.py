"""The `model` and `train` sections of a spec."""

import math
from typing import Annotated

from pydantic import Field, PositiveInt

from dmharness.contracts.options import Options, Search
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

    def steps_for(self, rows: int) -> int:
        """The steps to take on that many training rows."""
        if self.max_epochs is None:
            return self.steps
        allowed = math.ceil(self.max_epochs * rows / self.batch_size)
        return min(self.steps, max(allowed, FEWEST_STEPS_BY_EPOCHS))
