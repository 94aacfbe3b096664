"""A backbone whose last blocks are trained with the network on top of it.

The inputs of a split always hold the frozen backbone's features, on which rivals, scorers and
conditions rely. Only the network sees them moved by as much as training has moved the backbone.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from dmharness.backbones.checkpoints import Checkpoint
from dmharness.backbones.inference import BatchedTower
from dmharness.backbones.towers import Inputs, Tower, collated
from dmharness.preprocessing.vectors import MediaColumn, Modality
from dmharness.text import counted
from dmharness.training.augmentation import RandomAffine

KEPT_ON_A_CPU, KEPT_ON_A_GPU = 512, 8192
"""How many decoded photographs a run keeps for its next epoch. Each takes about 0.6 MB."""
OTHER_TOWER: dict[Modality, tuple[str, ...]] = {"image": ("text_",), "text": ("vis",)}
"""In a model such as CLIP, the names of the parts that do not read this modality start so."""


class FineTuned:
    """One replica's own copy of a backbone.

    It stays in evaluation mode. So batch normalisation keeps its pretrained statistics, which small
    batches would spoil, and a row's features do not depend on the rest of its batch.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        modalities: Sequence[Modality],
        blocks: int | Literal["all"],
        device: torch.device,
    ) -> None:
        """Raises BackboneError if the backbone has fewer blocks."""
        self._towers = {each: BatchedTower(checkpoint, each, device) for each in modalities}
        self._device = device
        self.parameters: dict[str, nn.Parameter] = {}
        """Those that are trained. They have no replica axis."""
        for modality, batched in self._towers.items():
            tower = batched.load().requires_grad_(False)
            for name, parameter in _last(tower, modality, blocks, checkpoint).items():
                parameter.requires_grad = True
                self.parameters[f"{modality}.{name}"] = parameter
        kept = KEPT_ON_A_CPU if device.type == "cpu" else KEPT_ON_A_GPU
        self._decoded = lru_cache(kept)(_decoder(self._towers.get("image")))

    @property
    def state(self) -> dict[str, NDArray[np.float32]]:
        return {name: each.detach().cpu().numpy() for name, each in self.parameters.items()}

    def restore(self, state: Mapping[str, NDArray[Any]]) -> None:
        if state.keys() != self.parameters.keys():
            raise ValueError("the installed libraries give its backbone's weights other names")
        for name, parameter in self.parameters.items():
            parameter.detach().copy_(torch.tensor(state[name]))

    def in_training(
        self, inputs: Tensor, media: Sequence[MediaColumn], draws: Tensor | None
    ) -> Tensor:
        """Return the inputs [n, width] of a batch as the network sees them.

        With `draws`, as `RandomAffine` takes them, each photograph is augmented first.
        """

        def features(modality: Modality, items: list[str], rows: Tensor) -> Tensor:
            batch = dict(self._batch(modality, items))
            if draws is not None and modality == "image":
                pixels = batch["pixel_values"]
                augment = RandomAffine(pixels.shape[1:], self._device)
                batch["pixel_values"] = augment(pixels[None], draws[:, rows])[0]
            output: Tensor = self._towers[modality].load()(batch)
            return output

        return _moved(inputs, media, features)

    def in_prediction(self, inputs: Any, media: Sequence[MediaColumn]) -> NDArray[np.float32]:
        """Return the inputs of a whole split as the network sees them."""

        def features(modality: Modality, items: list[str], rows: Tensor) -> Tensor:
            positions, found = zip(*self._towers[modality].batches(items), strict=True)
            return torch.from_numpy(np.concatenate(found)[np.concatenate(positions).argsort()])

        return _moved(torch.tensor(np.asarray(inputs)), media, features).numpy()

    def _batch(self, modality: Modality, items: list[str]) -> Inputs:
        batched = self._towers[modality]
        if modality == "text":
            return batched.sent(batched.load().preprocess(items))
        with batched.decoders() as decoders:
            return collated([*decoders.map(self._decoded, items)])


def _decoder(batched: BatchedTower | None) -> Callable[[str], Inputs]:
    """It does not refer to the `FineTuned`, since a cycle would keep a GPU's memory taken."""
    return lambda path: batched.sent(batched.load().preprocess([path])) if batched else {}


def _moved(
    inputs: Tensor,
    media: Sequence[MediaColumn],
    features: Callable[[Modality, list[str], Tensor], Tensor],
) -> Tensor:
    """Add to each column's inputs the change in its features. A row without an item stays."""
    moved = inputs.to(torch.float32, copy=True)
    for column in media:
        vectors, known = column.vectors, np.flatnonzero(~column.vectors.isna())
        if len(known):
            codes, rows = vectors.codes[known], torch.from_numpy(known).to(inputs.device)
            tuned = features(vectors.modality, [vectors.items[code] for code in codes], rows)
            frozen = torch.from_numpy(vectors.matrix[codes]).to(inputs.device)
            change = (functional.normalize(tuned) - frozen) / column.deviation
            moved[rows, column.start : column.start + frozen.shape[1]] += change
    return moved.to(inputs.dtype)


def _last(
    tower: Tower, modality: Modality, blocks: int | Literal["all"], checkpoint: Checkpoint
) -> dict[str, nn.Parameter]:
    """Return the parameters of the last blocks, and those that follow them.

    A block is an entry of an outermost list of layers, such as `encoder.layer.11` or `layer4.1`.
    """
    other = tuple(f"network.{start}" for start in (*OTHER_TOWER[modality], "logit_"))
    own = {
        name: parameter
        for name, parameter in tower.named_parameters()
        if not (tower.is_dual and name.startswith(other))
    }
    if blocks == "all":
        return own
    starts: dict[str, int] = {}
    for position, name in enumerate(own):
        # A numbered layer without parts, as in a stem, is no block.
        if (found := re.match(r"network\.(.*?\.)??\d+(?=\.)", name)) and any(
            tower.get_submodule(found[0]).children()
        ):
            starts.setdefault(found[0], position)
    if blocks > len(starts):
        raise checkpoint.error(
            f"has {counted(len(starts), 'block')}, and `model.fine_tune` asks for {blocks}. "
            "Give a smaller number, or `all`"
        )
    return dict(list(own.items())[list(starts.values())[-blocks] :])
