"""The backbone of a saved model, which holds its name and revision but not its weights."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from rich.console import Console

from dmharness.backbones import checkpoints
from dmharness.backbones.checkpoints import BackboneError, Checkpoint, Modality
from dmharness.backbones.features import NOUNS, Embedder, embedded_tables
from dmharness.data.names import quoted
from dmharness.deployment.stored import Stored
from dmharness.text import counted


class SavedBackbone:
    def __init__(self, stored: Mapping[str, Any], model: Path, moved_to: Path | None) -> None:
        """Raises BackboneError unless the very files that the model was trained on are found."""
        self.media: dict[str, Modality] = stored["media"]
        device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        self.on_device = _found(stored, model, moved_to), device
        self._embedder = Embedder(*self.on_device, Console(stderr=True))

    def features(self, table: pd.DataFrame, say: Callable[[str], object]) -> pd.DataFrame:
        (table,) = embedded_tables([table], self.media, self._embedder.computed)
        for column, modality in self.media.items():
            if missing := int(table[column].isna().sum()):
                say(
                    f"There is no {NOUNS[modality]} in {counted(missing, 'row')} of "
                    f"{quoted(column)}, so the average of the training rows stands in."
                )
        return table


def with_backbone_folder(packed: bytes, folder: Path, home: Path) -> bytes:
    """Tell a packed model, which will be saved in `home`, where its backbone is now.

    The stored run does not hold that, because it stays valid when the project moves.
    """
    model = Stored.unpack(packed)
    if (stored := model.description.get("backbone")) and stored["is_local"]:
        folder = folder.resolve()
        # A relative path survives a move of the whole project, but cannot leave its drive.
        with suppress(ValueError):
            folder = folder.relative_to(home.resolve(), walk_up=True)
        stored["folder"] = folder.as_posix()
    return model.pack()


def _found(stored: Mapping[str, Any], model: Path, moved_to: Path | None) -> Checkpoint:
    name, revision = stored["name"], stored["revision"]
    if not stored["is_local"]:
        if moved_to is not None:
            raise BackboneError(
                f"This model's backbone is '{name}' on the Hugging Face Hub, so --backbone has no "
                "effect. To use a download elsewhere, set HF_HOME."
            )
        return checkpoints.on_hub(name, revision)
    advice = "Give the folder that it was trained with as --backbone (in Python, backbone=)."
    try:
        checkpoint = checkpoints.in_folder(name, moved_to or (model / stored["folder"]).resolve())
    except BackboneError as error:
        raise BackboneError(f"{error}\n{advice}") from None
    if checkpoint.revision != revision:
        raise BackboneError(
            f"The backbone '{name}' has changed since this model was trained: the files in "
            f"{checkpoint.folder} have the digest {checkpoint.revision[:12]}, and not "
            f"{revision[:12]}.\n{advice}"
        )
    return checkpoint
