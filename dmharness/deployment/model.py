"""A saved model, opened for use."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray
from safetensors.numpy import load as load_tensors

from dmharness.data.encoders import ArrayEncoder, Encoder, Features, TableEncoder
from dmharness.data.own.inputs import read_array_inputs, read_table_inputs, stated_reading
from dmharness.deployment import stored
from dmharness.deployment.network import Floats, Network
from dmharness.errors import DataError, PluginError, UserError

if TYPE_CHECKING:
    from dmharness.registry import Addable

Source = str | os.PathLike[str] | pd.DataFrame | ArrayLike
Doubles = NDArray[np.float64]

PROBE_TOLERANCE = 0.02
"""Of the largest logit. A GPU's convolutions keep only three digits."""


def load(
    folder: str | os.PathLike[str],
    add: "Addable | Sequence[Addable]" = (),
    keys: Mapping[str, Any] | None = None,
) -> "SavedModel":
    """Open a model that a run saved under `models/`. No code in the folder is run.

    Args:
        folder: Holds model.json and model.safetensors.
        add: For a model with an encoder of your own, its file or its decorated definition.
        keys: What new files leave open, as in `{"encoding": "cp1252"}`.
    """
    many = isinstance(add, Sequence) and not isinstance(add, str)
    return SavedModel(Path(folder), add if many else [add], keys)  # type: ignore[arg-type, list-item]


class SavedModel:
    """Each method takes a DataFrame, an array or the path of a file, and answers for every row."""

    def __init__(
        self, folder: Path, add: "Sequence[Addable]" = (), keys: Mapping[str, Any] | None = None
    ) -> None:
        self._stated = stated_reading(keys or {})
        model, self.provenance = stored.read(folder)
        description, tensors = model.description, load_tensors(model.tensors)
        arrays, weights = (
            {name.removeprefix(kind): v for name, v in tensors.items() if name.startswith(kind)}
            for kind in (stored.ENCODING, stored.NETWORK)
        )
        self.class_names: tuple[str, ...] = tuple(description["classes"])
        """Empty for a regression."""
        self.classes = _typed(self.class_names)
        """What `predict` chooses from, in the order of the columns of `predict_proba`."""
        self.temperature: float = description["temperature"]
        self._label_scale, self._reading = description["label_scale"], description["reading"]
        self._encoder: Encoder = ArrayEncoder(arrays)
        if (columns := description["columns"]) is not None:
            kinds = {name: None if kept is None else tuple(kept) for name, kept in columns.items()}
            self._encoder = TableEncoder(arrays, kinds)
        self._network = Network(weights, description["options"], self._encoder.shape, add)

        expected = weights["probe_logits"]
        found = self._network(stored.probe_inputs(self._encoder.shape))[1]
        tolerance = PROBE_TOLERANCE * np.abs(expected).max()
        if not np.allclose(found, expected, rtol=0, atol=tolerance):
            if name := description["options"]["encoder"]:
                raise PluginError(
                    f"The encoder '{name}' is not the one that this model was trained with: "
                    "with the same weights it gives other outputs."
                )
            raise stored.damaged(folder, "it does not give the outputs that it gave when saved")

    @property
    def columns(self) -> tuple[str, ...]:
        """Those that a table must have. Empty for a model of arrays or images."""
        return tuple(self._encoder.columns) if isinstance(self._encoder, TableEncoder) else ()

    def predict(self, data: Source) -> NDArray[Any]:
        """The likeliest class [n], or for a regression the mean of the forecast."""
        forecasts = self._forecasts(data)
        return self.classes[forecasts.argmax(1)] if self.class_names else forecasts[:, 0]

    def predict_proba(self, data: Source) -> Doubles:
        """The probability [n, classes] of each of `classes`."""
        if not self.class_names:
            raise UserError("A regression has no classes. Use predict and predict_deviation.")
        return self._forecasts(data)

    def predict_deviation(self, data: Source) -> Doubles:
        """For a regression, the standard deviation [n] of the Gaussian forecast."""
        if self.class_names:
            raise UserError("Only a regression has a deviation. Use predict_proba.")
        return self._forecasts(data)[:, 1]

    def transform(self, data: Source) -> Floats:
        """The latent [n, width]: the representation on which the groups were matched."""
        latents = [latent for latent, _ in self._outputs(self.read(data)[0])]
        return np.concatenate([np.empty((0, self._network.latent_width), np.float32), *latents])

    def read(
        self, data: Source, say: Callable[[str], object] = lambda note: None
    ) -> tuple[Features, Sequence[str] | None]:
        """The features as the model's own data was read, and for a folder, the images' names."""
        as_given = isinstance(data, str | os.PathLike | pd.DataFrame)
        source: Any = data if as_given else np.asarray(data)
        if not as_given and source.ndim < 2:
            raise DataError(
                "Give a DataFrame, a path, or an array of the shape [rows, features]: not this "
                f"{type(data).__name__}."
            )
        if isinstance(self._encoder, TableEncoder):
            return read_table_inputs(
                source, self._encoder.columns, self._reading, self._stated, say
            ), None
        return read_array_inputs(source, self._encoder.shape, self._reading, self._stated)

    def forecast_blocks(self, features: Features) -> Iterator[Doubles]:
        """Probabilities, or a mean and a deviation, for one run of rows after another."""
        for _, single in self._outputs(features):
            # With rows along the last axis, a sum over a few classes vectorises.
            logits = np.array(single.T, dtype=np.float64, order="C")
            if self.class_names:
                odds = np.exp((logits - logits.max(0)) / self.temperature)
                yield (odds / sum(odds)).T
            else:
                centre, scale = self._label_scale
                deviation = np.exp(logits[1]) * scale * self.temperature
                yield np.column_stack([centre + scale * logits[0], deviation])

    def _forecasts(self, data: Source) -> Doubles:
        nothing = np.empty((0, len(self.class_names) or 2))
        return np.concatenate([nothing, *self.forecast_blocks(self.read(data)[0])])

    def _outputs(self, features: Features) -> Iterator[tuple[Floats, Floats]]:
        read, size = self._encoder.reader(features), self._network.block_rows
        for start in range(0, len(features), size):
            rows = np.arange(start, min(start + size, len(features)))
            yield self._network(self._encoder.expand(read(rows)))


def _typed(names: Sequence[str]) -> NDArray[Any]:
    """Labels that are all numbers or truth values come back so, as pandas would have read them."""
    if names and all(name.lower() in ("true", "false") for name in names):
        return np.array([name.lower() == "true" for name in names])
    for kind in (int, float):
        with suppress(ValueError):
            if all(str(kind(name)) == name for name in names):
                return np.array([kind(name) for name in names])
    return np.array(names, dtype=object)
