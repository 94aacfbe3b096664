"""Read folders of images and numeric arrays as inputs, with pixels of any type on one scale."""

import os
import re
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NoReturn

import numpy as np
from numpy.typing import DTypeLike, NDArray

from dmharness.data.names import listed, quoted, tidy
from dmharness.data.own.entry import ReadOptions
from dmharness.data.own.numbers import without_markers
from dmharness.data.own.table import MAX_BYTES, MAX_IMAGE_PIXELS, RawTable, check_limit, check_shape
from dmharness.errors import DataError
from dmharness.text import counted

Images = NDArray[np.float32]

USUAL_SIDE, LARGEST_KEPT_SIDE = 32, 64
LUMA = (0.299, 0.587, 0.114)
LEEWAY = 8
"""Images this much brighter or dimmer than the training images can still be on their scale."""
MANY_IMAGES = 10
BRIGHTEST_FLOAT = 4
"""Floats that are meant to end at 1 can overshoot, as noise or interpolation makes them."""
FINEST_SPREAD = 1e-3
"""A column that varies by less than this share of its size, as timestamps do, needs float64."""

_FORMATS = ("JPEG", "PNG", "PPM", "BMP", "TIFF", "WEBP", "GIF", "AVIF", "JPEG2000", "TGA")
PICTURE = re.compile(
    r"(?i)\.(jpe?g|jpe|jfif|a?png|p[bgpn]m|bmp|tiff?|webp|gif|avif|jp2|j2k|tga"
    r"|hei[cf]|jxl|svg|psd|ico|exr|dcm|dng|cr[23]|nef|arw)"
)
"""A file with such a name is an error if it cannot be read, since its class would lose it."""
_LITTER = re.compile(r"\._.*|\.DS_Store|Thumbs\.db|desktop\.ini|__MACOSX")


@dataclass(frozen=True)
class PixelScale:
    """What the training images showed. PixelScale of any type are brought to their scale."""

    divisors: Mapping[str, float]
    """The value of white, under numpy's name for each type of pixel."""
    peak: float | None = None
    """Their highest value after that division. Without it, no other scale is considered."""
    signed: bool = False
    transparent: Literal["none", "some", "all"] = "none"
    """If any is transparent, the last channel is opacity, and the others are multiplied by it."""
    background: float = 1.0
    """The usual brightness of their edges, which shows through a transparent image."""
    eight_bit: bool = False
    """Whether files are reduced to 8 opaque bits, as they were for the models of format 1."""


def _divisor(
    kind: np.dtype[Any], values: NDArray[Any], trained: PixelScale | None, origin: str
) -> float:
    """Return what brings these values, which were of that type, to the training images' scale."""
    top = float(np.fmax.reduce(values, None, initial=0))
    # Types wider than a byte often hold mere bytes, so their values show what white is.
    own = 255.0 if top <= 255 else 65_535.0
    ends_at_one = top <= (BRIGHTEST_FLOAT if kind.kind == "f" else 1)
    if kind != np.uint8 and (ends_at_one or (values < 0).any()):
        own = 1.0
    if trained is None:
        return own
    usual = trained.divisors.get(kind.name)
    if trained.peak is None:
        return usual or 1.0
    # One image may well be dark, but the brightest pixel of many shows their scale.
    few = len(values) < MANY_IMAGES
    if not top or (few and usual and kind.kind != "f" and top / usual <= LEEWAY * trained.peak):
        return usual or own
    for each in (usual, *trained.divisors.values(), None if trained.signed else own):
        if each and trained.peak / LEEWAY <= top / each <= trained.peak * LEEWAY:
            return each
    if few and (usual or own in trained.divisors.values()):
        return usual or own
    name, scale = next(iter(trained.divisors.items()))
    raise DataError(
        f"{origin} has pixels of the type {kind.name} up to {top:g}, which do not fit the scale "
        f"of the training images, {name} up to {trained.peak * scale:g}. Convert them to it."
    )


def _fitted_scale(colours: NDArray[Any], divisors: Mapping[str, float], share: float) -> PixelScale:
    """Describe the scaled training images [n, c, h, w], of which that share is transparent."""
    edges = np.concatenate([colours[:1000, :, [0, -1]], colours[:1000, ..., [0, -1]]], axis=None)
    return PixelScale(
        divisors,
        peak=float(np.fmax.reduce(colours, None, initial=0)) or 1.0,
        signed=bool((colours < 0).any()),
        transparent="none" if not share else "all" if share == 1 else "some",
        background=float(np.median(np.nan_to_num(edges))),
    )


def read_array(
    table: RawTable, trained: PixelScale | None = None, dtype: DTypeLike | None = None
) -> tuple[PixelScale | None, NDArray[Any]]:
    """Return features [n, width], or images [n, c, h, w] on the scale of the `trained` ones."""
    array, origin = np.asarray(table.array), table.origin
    if array.dtype.kind not in "biuf" or array.ndim not in (2, 3, 4) or 0 in array.shape[1:]:
        raise DataError(
            f"{origin}: the features must be numbers of the shape [rows, features], or images, "
            f"not {array.dtype.name} of the shape {list(array.shape)}."
        )
    check_limit(origin, 4 * array.size, MAX_BYTES, "bytes of features")
    if array.ndim == 2:
        check_shape(origin, 0, array.shape[1])
        array = without_markers(array, table.options)
    elif array.ndim == 3:
        array = array[:, None]
    elif array.shape[3] <= 4 < array.shape[1]:
        array = array.transpose(0, 3, 1, 2)
    with np.errstate(over="ignore", invalid="ignore"):
        if dtype is None and array.ndim == 2 and not np.can_cast(array.dtype, np.float32):
            low, high = (ends.reduce(array).astype(np.float64) for ends in (np.fmin, np.fmax))
            if ((low < high) & (high - low < FINEST_SPREAD * np.abs(high))).any():
                dtype = np.float64
        inputs = np.array(array, dtype=dtype or np.float32, order="C")
    infinite = np.isinf(inputs).any(axis=tuple(range(1, inputs.ndim)))
    if infinite.any():
        raise DataError(f"{origin} has an infinite value, first at index {infinite.argmax()}.")
    if array.ndim == 2:
        return None, inputs
    scale = _divisor(array.dtype, inputs, trained, origin)
    inputs /= scale
    if trained and trained.transparent != "none":
        inputs[:, :-1] *= inputs[:, -1:]
    return trained or _fitted_scale(inputs, {array.dtype.name: scale}, 0), inputs


def read_folder(folder: Path, options: ReadOptions) -> RawTable:
    """Make a row for each image below the folder, by name. Every other file is named in a note."""

    def fail(error: OSError) -> NoReturn:
        raise error

    images: list[Path] = []
    others, seen = [], set()
    for parent, folders, names in os.walk(folder, onerror=fail, followlinks=True):
        seen.add(os.path.realpath(parent))
        inside = [Path(parent, name) for name in sorted(folders) if not _LITTER.fullmatch(name)]
        skipped = [p for p in inside if p.name.startswith(".") or os.path.realpath(p) in seen]
        folders[:] = [path.name for path in inside if path not in skipped]
        others += skipped
        for file in (Path(parent, name) for name in names if not _LITTER.fullmatch(name)):
            (images if _is_an_image(file) else others).append(file)
    if not images:
        raise DataError(f"The folder {tidy(folder.name)} holds no images, such as .png or .jpg.")
    origin = f"the folder {tidy(folder.name)}"
    table = RawTable(origin, options, np.arange(len(images)) + 1, "image")
    table.files = sorted(images)
    if others:
        named = listed(quoted(path.relative_to(folder).as_posix()) for path in sorted(others))
        table.notes.append(f"left out {counted(len(others), 'hidden or other file')}: {named}")
    return table


def _is_an_image(file: Path) -> bool:
    """Pictures from the web often have a wrong ending or none, so the content counts too."""
    if file.name.startswith("."):
        return False
    if PICTURE.fullmatch(file.suffix):
        return True
    with suppress(DataError), opened(file):
        return True
    return False


def _origin(file: Path) -> str:
    return tidy(f"{file.parent.name}/{file.name}")


@contextmanager
def opened(file: Path) -> Iterator[Any]:
    """Open an image, and check its size while only its header has been read."""
    from PIL import Image

    origin = _origin(file)
    if not file.is_file():
        raise DataError(f"{origin} is a broken link, or not a regular file. Remove it.")
    if not set(_FORMATS) <= Image.OPEN.keys():
        Image.init()
    formats = [name for name in _FORMATS if name in Image.OPEN]
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(file, formats=formats) as image:
            check_limit(origin, image.width * image.height, MAX_IMAGE_PIXELS, "pixels")
            yield image
    except Image.DecompressionBombError:
        raise DataError(f"{origin} has more pixels than the limit, {MAX_IMAGE_PIXELS:,}.") from None
    except (OSError, ValueError, SyntaxError):
        raise DataError(
            f"{origin} is damaged, or is in a format that is not read. Convert it to PNG, or "
            "remove it."
        ) from None


def check_header(file: Path) -> None:
    """Raise DataError unless the file is an image of a format and a size that are read."""
    with opened(file):
        pass


def common_shape(table: RawTable, side: int | None) -> tuple[int, ...]:
    """Return the shape of its colours: grey if all are, and their own size if it is small."""
    from PIL import Image

    sizes, bases = [], set()
    for file in table.files or ():
        with opened(file) as image:
            sizes.append((image.height, image.width))
            bases.add(Image.getmodebase(image.mode))
    channels = 1 if bases == {"L"} else 3
    if side is not None:
        return channels, side, side
    height, width = sorted(sizes, key=max)[len(sizes) // 2]
    if max(height, width) > LARGEST_KEPT_SIDE:
        raise DataError(
            f"The images of {table.origin} have about {width} x {height} pixels, and little of "
            f"them would be left at {USUAL_SIDE} x {USUAL_SIDE}. For photographs, give the task a "
            "pretrained network, as in `model: {backbone: facebook/dinov2-small}`. To train on "
            f"the pixels themselves, choose their side, as in `image_size: {USUAL_SIDE}`."
        )
    if len(set(sizes)) == 1:
        return channels, height, width
    table.notes.append(
        f"the images have different sizes, of up to {max(map(max, sizes))} pixels a side, and are "
        f"resized to {USUAL_SIDE} x {USUAL_SIDE} (`image_size` can choose another side)"
    )
    return channels, USUAL_SIDE, USUAL_SIDE


def read_images(
    files: Sequence[Path], shape: tuple[int, ...], trained: PixelScale | None, origin: str
) -> tuple[PixelScale, Images]:
    """Read images into that shape. Opacity is a further channel if training has any."""
    size = 4 * len(files) * int(np.prod(shape))
    check_limit(origin, size, MAX_BYTES, "bytes of pixels", "Lower `image_size`.")
    colours = np.empty((len(files), *shape), dtype=np.float32)
    opacities: dict[int, Images] = {}
    by_type: dict[np.dtype[Any], list[int]] = {}
    for index, file in enumerate(files):
        kind, planes = _decoded(file, shape, bool(trained and trained.eight_bit))
        colours[index] = planes[: shape[0]]
        by_type.setdefault(kind, []).append(index)
        if len(planes) > shape[0]:
            opacities[index] = planes[-1]
    divisors = {}
    for kind, indexes in by_type.items():
        rows = slice(None) if len(by_type) == 1 else indexes
        divisors[kind.name] = _divisor(kind, colours[rows], trained, origin)
        colours[rows] /= divisors[kind.name]

    pixels = trained or _fitted_scale(colours, divisors, len(opacities) / len(files))
    if pixels.transparent == "none":
        for index, opacity in opacities.items():
            colours[index] += (1 - opacity) * pixels.background
            if np.ptp(colours[index]) < np.ptp(opacity) * (pixels.peak or 1) / 100:
                raise DataError(
                    f"{_origin(files[index])} is transparent, unlike the training images, and "
                    "would be invisible on their background. Save it as they were saved."
                )
        return pixels, colours
    if pixels.transparent == "all" and not opacities:
        raise DataError(f"{origin} has no transparent image, and every training image is one.")
    images = np.concatenate([colours, np.ones_like(colours[:, :1])], axis=1)
    for index, opacity in opacities.items():
        images[index, -1] = opacity
    return pixels, images


def _decoded(file: Path, shape: tuple[int, ...], eight_bit: bool) -> tuple[np.dtype[Any], Images]:
    """Return the type of its pixels, and its resized planes: colours, then opacity if it varies."""
    from PIL import Image, ImageOps

    size = shape[2], shape[1]
    with opened(file) as image:
        if image.format != "MPO" and getattr(image, "is_animated", False) and not eight_bit:
            raise DataError(f"{_origin(file)} holds several frames. Save each as its own file.")
        deep = None if eight_bit else _sixteen_bit_colour(file, image)
        ImageOps.exif_transpose(image, in_place=True)
        if eight_bit and image.mode.startswith("I"):
            image = image.convert("I").point(lambda value: value / 257)
        may_be_transparent = image.has_transparency_data and not eight_bit
        if deep is not None:
            values = deep
        elif image.mode.startswith(("I", "F")) and not eight_bit:
            values = np.asarray(image)[:, :, None]
        elif may_be_transparent and (rgba := image.convert("RGBA")).getextrema()[3][0] < 255:
            values = np.asarray(rgba)
        else:
            plain = image.convert("L" if shape[0] == 1 else "RGB")
            values = np.asarray(plain.resize(size, Image.Resampling.BILINEAR), np.float32)
            return np.dtype(np.uint8), np.atleast_3d(values).transpose(2, 0, 1)

    planes = values.transpose(2, 0, 1).astype(np.float32)
    colours, opacity = np.split(planes, [3 if len(planes) > 2 else 1])
    if shape[0] < len(colours):
        colours = np.tensordot(np.array(LUMA, np.float32), colours, 1)[None]
    planes = np.broadcast_to(colours, (shape[0], *colours.shape[1:]))
    if len(opacity) and opacity.min() < (opaque := np.iinfo(values.dtype).max):
        # Multiplied before resizing, the colour of an invisible pixel can never show.
        planes = np.concatenate([planes * (opacity / opaque), opacity / opaque])
    resized = (Image.fromarray(p).resize(size, Image.Resampling.BILINEAR) for p in planes)
    return values.dtype, np.stack([np.asarray(plane) for plane in resized])


def _sixteen_bit_colour(file: Path, image: Any) -> NDArray[Any] | None:
    """Return pixels [height, width, channels] if Pillow would keep only the high byte of each.

    The low bytes come from decoding the file again as though its byte order were the other.
    """
    from PIL import ImageOps

    if image.mode not in ("RGB", "RGBA") or not image.tile:
        return None
    codec, _, _, arguments = image.tile[0]
    layout = str(arguments[0] if isinstance(arguments, tuple) and arguments else arguments)
    tiff_tags = getattr(image, "tag_v2", {})
    bits, is_interleaved = max(tiff_tags.get(258, (8,))), tiff_tags.get(284, 1) == 1
    if image.format == "PPM" and codec != "raw" and arguments[-1] > 255:
        bits = 16
    if (bits <= 8 and ";16" not in layout) or image.format == "BMP":
        return None
    found = re.fullmatch(r"(RGB[AX]?|LA);16([BLN])", layout)
    if found is None or not is_interleaved:
        raise DataError(f"{_origin(file)} has a 16-bit layout that is not read. Save it as PNG.")

    def decoded(rawmode: str) -> NDArray[Any]:
        with opened(file) as again:
            again.tile = [
                tile._replace(args=(rawmode, *tile.args[1:]))
                if isinstance(tile.args, tuple)
                else tile._replace(args=rawmode)
                for tile in again.tile
            ]
            return np.asarray(ImageOps.exif_transpose(again), np.uint16)

    if found[1] == "LA":  # Its four bytes fit a pixel of RGBA as they are.
        quartets = decoded("RGBA")
        high, low = quartets[..., ::2], quartets[..., 1::2]
    else:
        is_big_endian = found[2] == "B" or (found[2] == "N" and sys.byteorder == "big")
        high, low = decoded(layout), decoded(f"{found[1]};16{'L' if is_big_endian else 'B'}")
    return np.asarray(high << 8 | low)
