"""Decode a photograph as a viewer would show it: upright, opaque and in 8-bit RGB."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from dmharness.data.own.images import opened

WHITE = 255


def read_photograph(path: str) -> Image.Image:
    """Raises DataError, which names the file, if it cannot be read."""
    with opened(Path(path)) as stored:
        image: Image.Image = ImageOps.exif_transpose(stored)
        if image.mode.startswith(("I", "F")):
            image = _eight_bit(image)
        if image.has_transparency_data:
            paper = Image.new("RGBA", image.size, (WHITE,) * 4)
            image = Image.alpha_composite(paper, image.convert("RGBA"))
        return image.convert("RGB")


def _eight_bit(image: Image.Image) -> Image.Image:
    """Scale a deep grey image. Pillow's own conversion would make all above 255 white."""
    values = np.nan_to_num(np.asarray(image, np.float32))
    # Only 16-bit files say what white is. For the other types, the values show it.
    whites = () if image.mode.startswith("I;16") else (1, WHITE)
    white = next((each for each in whites if values.max() <= each), 65_535)
    return Image.fromarray((values * (WHITE / white)).clip(0, WHITE).round().astype(np.uint8))
