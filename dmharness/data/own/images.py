"""Folders of images, with a subfolder for each class."""

import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dmharness.data.own.limits import MAX_BYTES, MAX_IMAGE_PIXELS, check_limit
from dmharness.data.own.names import tidy
from dmharness.errors import DataError

USUAL_SIDE = 32
LARGEST_KEPT_SIDE = 64
_SPLITS = ("train", "training", "val", "valid", "validation", "test", "testing")
_FORMATS = ("JPEG", "PNG", "PPM", "BMP", "TIFF", "WEBP")


def image_files(folder: Path) -> tuple[list[Path], int]:
    """The images below the folder, by name, and how many other files it has. None is hidden."""
    from torchvision.datasets.folder import is_image_file

    files, seen = [], set()
    for parent, folders, names in os.walk(folder, followlinks=True):
        seen.add(os.path.realpath(parent))
        folders[:] = [
            name
            for name in sorted(folders)
            if not name.startswith((".", "__MACOSX"))
            and os.path.realpath(os.path.join(parent, name)) not in seen
        ]
        files += [Path(parent, name) for name in names if not name.startswith(".")]
    images = sorted(file for file in files if is_image_file(file.name) and file.is_file())
    if not images:
        raise DataError(f"The folder {tidy(folder.name)} holds no images, such as .png or .jpg.")
    return images, len(files) - len(images)


def class_names(folder: Path, files: Sequence[Path]) -> list[str | None]:
    """Each image's subfolder."""
    places = [file.relative_to(folder).parts for file in files]
    if all(len(place) > 2 and place[0].lower() in _SPLITS for place in places):
        raise DataError(
            f"The subfolders of {tidy(folder.name)} are splits, not classes. Name one of them, "
            f"such as {tidy(folder.name)}/{places[-1][0]}, and another as `test`."
        )
    return [tidy(place[0]) if len(place) > 1 else None for place in places]


@contextmanager
def _opened(file: Path) -> Iterator[Any]:
    """Only the header has been read when the size is checked."""
    from PIL import Image

    origin = tidy(f"{file.parent.name}/{file.name}")
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(file, formats=_FORMATS) as image:
            check_limit(origin, image.width * image.height, MAX_IMAGE_PIXELS, "pixels")
            yield image
    except Image.DecompressionBombError:
        raise DataError(f"{origin} has more pixels than the limit, {MAX_IMAGE_PIXELS:,}.") from None
    except (OSError, ValueError, SyntaxError):
        raise DataError(f"{origin} is damaged, or is not an image. Remove it.") from None


def common_shape(files: Sequence[Path], side: int | None) -> tuple[int, ...]:
    """Grey if all are grey. Small images of one size keep it."""
    sizes, modes = set(), set()
    for file in files:
        with _opened(file) as image:
            sizes.add((image.height, image.width))
            modes.add(image.mode)
    channels = 1 if modes <= {"1", "L", "LA", "I", "I;16"} else 3
    if side is None and len(sizes) == 1 and max(size := sizes.pop()) <= LARGEST_KEPT_SIDE:
        return channels, *size
    return channels, side or USUAL_SIDE, side or USUAL_SIDE


def read_images(files: Sequence[Path], shape: tuple[int, ...], origin: str) -> NDArray[np.float32]:
    from PIL import ImageOps
    from torchvision.transforms import functional

    size = 4 * len(files) * int(np.prod(shape))
    check_limit(origin, size, MAX_BYTES, "bytes of pixels", "Lower `image_size`.")
    images = np.empty((len(files), *shape), dtype=np.float32)
    for index, file in enumerate(files):
        with _opened(file) as image:
            upright = ImageOps.exif_transpose(image)
            if upright.mode.startswith("I"):  # 16 bits, which `convert` would clip
                upright = upright.convert("I").point(lambda value: value / 257)
            resized = functional.resize(upright.convert("L" if shape[0] == 1 else "RGB"), shape[1:])
            images[index] = functional.to_tensor(resized).numpy()
    return images
