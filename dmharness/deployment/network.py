"""A saved network. It runs in numpy, because importing torch takes longer than most predictions."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from dmharness.registry import Addable

Floats = NDArray[np.float32]

ROWS_PER_BLOCK = 512
ROWS_PER_STEM_BLOCK = 32
LAYER_NORM_EPSILON = 1e-5


class Network:
    """Computes what one replica of `training.model.Model` does when it is not training."""

    def __init__(
        self,
        weights: Mapping[str, NDArray[Any]],
        options: Mapping[str, Any],
        input_shape: tuple[int, ...],
        add: "Sequence[Addable]" = (),
    ) -> None:
        self._weights, self._layer_norm = weights, options["layer_norm"]
        self._stem: Callable[[Floats], Floats] | None = None
        if options["encoder"] or (len(input_shape) == 3 and options["channels"]):
            from dmharness.deployment.stem import stem

            self._stem = stem(weights, options, input_shape, add)
        # An activation sits between each two layers, and counts in their numbering.
        layers = 0 if options["encoder"] else len(options["hidden"])
        self._trunk = [f"trunk.{2 * layer}" for layer in range(layers)]
        self.block_rows = ROWS_PER_STEM_BLOCK if self._stem else ROWS_PER_BLOCK
        self.latent_width: int = options["latent"]

    def __call__(self, inputs: Floats) -> tuple[Floats, Floats]:
        """The latent and the logits of at most `block_rows` rows."""
        # Matrix products round differently for each shape, so every block is filled up to one.
        block = np.zeros((self.block_rows, *inputs.shape[1:]), dtype=np.float32)
        block[: len(inputs)] = inputs
        hidden = self._stem(block) if self._stem else block.reshape(len(block), -1)
        for layer in self._trunk:
            hidden = self._linear(layer, hidden)
            np.maximum(hidden, 0, out=hidden)
        if self._layer_norm:
            spread = np.sqrt(hidden.var(1, keepdims=True) + LAYER_NORM_EPSILON)
            hidden = (hidden - hidden.mean(1, keepdims=True)) / spread
        latent = self._linear("mean", hidden)
        if "salts" in self._weights:
            from dmharness.evaluation.noise import salted_noise

            latent += self._weights["deviation"] * salted_noise(block, self._weights["salts"])
        return latent[: len(inputs)], self._linear("head", latent)[: len(inputs)]

    def _linear(self, layer: str, values: Floats) -> Floats:
        outputs: Floats = values @ self._weights[f"{layer}.weight"]
        outputs += self._weights[f"{layer}.bias"]
        return outputs
