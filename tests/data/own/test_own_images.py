"""Images keep their transparency and range, and pixels of any type mean the same."""

import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from dmharness.data.files import fingerprint
from dmharness.errors import DataError


@pytest.fixture
def pixels(tmp_path):
    pixels = np.random.default_rng(0).integers(256, size=(10, 8, 6, 3), dtype=np.uint8)
    for index, image in enumerate(pixels):
        for folder in (tmp_path / "pets" / ("cat" if index < 5 else "dog"), tmp_path / "new"):
            folder.mkdir(parents=True, exist_ok=True)
            Image.fromarray(image).save(folder / f"{index}.png")
    (tmp_path / "pets" / "cat" / "._0.png").write_text("what macOS leaves")
    return pixels


def test_an_image_folder_gives_the_pixels_of_its_files(read, new_rows, pixels, tmp_path):
    data, _ = read(tmp_path / "pets", label=None, target=255 - pixels)
    same, _ = read(pixels, label=np.repeat(["cat", "dog"], 5), target=255 - pixels)
    assert fingerprint(data) == fingerprint(same)
    expected = pixels.transpose(0, 3, 1, 2) / 255
    np.testing.assert_allclose(new_rows(data, tmp_path / "new"), expected, atol=1e-7)


def test_images_of_other_sizes_and_depths(inputs, pixels, tmp_path):
    Image.fromarray(np.full((90, 70), 257 * 51, np.uint16)).save(tmp_path / "pets/dog/deep.png")
    images = inputs(tmp_path / "pets", label=None)
    assert images.shape[1:] == (3, 32, 32)
    np.testing.assert_allclose(images[-1], 0.2, rtol=1e-6)


def test_bad_images_are_refused(read, pixels, tmp_path):
    with pytest.raises(DataError, match="a subfolder for each class"):
        read(tmp_path / "new", label=None)
    (tmp_path / "pets/dog/bad.ppm").write_bytes(b"P5 9000 9000 255 ")
    with pytest.raises(DataError, match=r"dog/bad.ppm has 81,000,000 pixels"):
        read(tmp_path / "pets", label=None)
    (tmp_path / "pets/dog/bad.ppm").write_bytes(b"P5 8 8 255 ")
    with pytest.raises(DataError, match=r"dog/bad.ppm is damaged"):
        read(tmp_path / "pets", label=None)
    (tmp_path / "split").mkdir()
    (tmp_path / "pets").rename(tmp_path / "split/train")
    with pytest.raises(DataError, match="are splits, not classes"):
        read(tmp_path / "split", label=None)


@pytest.fixture
def folder_of(tmp_path):
    """Saves each array under a class of its own, by Pillow or by another writer."""

    def folder_of(arrays, suffix="png", name="pictures", write=None, **options):
        for index, array in enumerate(arrays):
            path = tmp_path / name / "abcdefgh"[index] / f"0.{suffix}"
            path.parent.mkdir(parents=True)
            if write:
                path.write_bytes(write(array))
            else:
                Image.fromarray(array).save(path, **options)
        return tmp_path / name

    return folder_of


STROKES = np.stack([np.eye(6), np.eye(6)[::-1]])


def inked(colour, hidden):
    """Strokes of that grey, on a transparent ground whose own colour nobody sees."""
    grey = np.where(STROKES, colour, hidden)
    return np.stack([grey, grey, grey, 255 * STROKES], axis=-1).astype(np.uint8)


@pytest.mark.parametrize("colour", [0, 128, 255])
def test_strokes_of_any_colour_show_and_hidden_colours_do_not(inputs, folder_of, colour):
    images = inputs(folder_of(inked(colour, colour)), label=None)
    np.testing.assert_array_equal(images[:, 3], STROKES)
    np.testing.assert_allclose(images[:, 0], STROKES * colour / 255, atol=1e-7)
    np.testing.assert_array_equal(
        inputs(folder_of(inked(colour, 77), name="b"), label=None), images
    )


def test_a_transparent_colour_key_counts_and_an_unused_alpha_does_not(inputs, folder_of):
    keyed = folder_of((200 * STROKES).astype(np.uint8), "gif", transparency=0, optimize=False)
    np.testing.assert_array_equal(inputs(keyed, label=None)[:, -1], STROKES)
    opaque = inked(10, 200) | np.array([0, 0, 0, 255], np.uint8)
    assert inputs(folder_of(opaque, name="opaque"), label=None).shape == (2, 3, 6, 6)


def test_transparency_in_one_file_only(read, new_rows, folder_of):
    on_white, transparent = inked(0, 255)[..., :3], folder_of(inked(0, 0), name="new")
    paper = folder_of(on_white)
    found = new_rows(read(paper, label=None)[0], transparent)
    np.testing.assert_array_equal(found, on_white.transpose(0, 3, 1, 2) / 255)
    with pytest.raises(DataError, match="would be invisible"):
        new_rows(read(folder_of(255 - on_white, name="dark"), label=None)[0], transparent)
    with pytest.raises(DataError, match="no transparent image"):
        new_rows(read(transparent, label=None)[0], paper)


def sixteen_bit_png(pixels):
    """Pillow cannot write these."""

    def chunk(kind, body):
        return (
            struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))
        )

    height, width, channels = pixels.shape
    header = struct.pack(">IIBBBBB", width, height, 16, {2: 4, 3: 2, 4: 6}[channels], 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in pixels))
    return (
        b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", rows) + chunk(b"IEND", b"")
    )


def sixteen_bit_tiff(pixels, compression=1):
    height, width, _ = pixels.shape
    body = pixels.astype("<u2").tobytes()
    body = zlib.compress(body) if compression == 8 else body
    tags = {256: width, 257: height, 258: 16, 259: compression, 262: 2, 273: 122, 277: 3}
    tags |= {278: height, 279: len(body)}
    entries = b"".join(struct.pack("<HHIHxx", tag, 3, 1, value) for tag, value in tags.items())
    return b"II*\0" + struct.pack("<IH", 8, len(tags)) + entries + bytes(4) + body


@pytest.mark.parametrize(
    ("channels", "suffix", "write"),
    [
        *((channels, "png", sixteen_bit_png) for channels in (2, 3, 4)),
        (3, "tif", sixteen_bit_tiff),
        (3, "tif", lambda pixels: sixteen_bit_tiff(pixels, compression=8)),
    ],
)
def test_dim_colours_keep_all_sixteen_bits(inputs, folder_of, channels, suffix, write):
    pixels = np.random.default_rng(0).integers(300, 450, (2, 5, 4, channels))
    if channels != 3:
        pixels[..., -1] = 65_535
    images = inputs(folder_of(pixels, suffix, write=write), label=None)
    np.testing.assert_allclose(images[:, 0] * 65_535, pixels[..., 0], rtol=1e-6)


@pytest.mark.parametrize(
    ("dtype", "low", "high"),
    [("uint16", 300, 450), ("int32", -1000, 3000), ("int32", 0, 10**6), ("float32", 1e-4, 2e-4)],
)
def test_any_range_keeps_its_contrast(inputs, folder_of, dtype, low, high):
    pixels = np.random.default_rng(0).uniform(low, high, (2, 5, 4)).astype(dtype)
    images = inputs(folder_of(pixels, "tif"), label=None)[:, 0]
    np.testing.assert_allclose(images / images.max(), pixels / pixels.max(), rtol=1e-5)


def test_no_file_is_skipped_in_silence(read, pixels, tmp_path):
    pets = tmp_path / "pets"
    Image.fromarray(pixels[0] // 2).save(pets / "cat/moving.gif")
    Image.fromarray(pixels[1] // 2).save(pets / "cat/download", format="JPEG")
    (pets / "dog/notes.txt").write_text("none")
    summary = read(pets, label=None)[1]
    assert "12 rows" in summary
    assert "left out 1 hidden or other file: 'dog/notes.txt'" in summary
    (pets / "dog/phone.HEIC").write_bytes(bytes(40))
    with pytest.raises(DataError, match=r"dog/phone.HEIC .* format that is not read"):
        read(pets, label=None)
    (pets / "dog/phone.HEIC").unlink()
    frames = [Image.fromarray(each) for each in pixels[:2]]
    frames[0].save(pets / "dog/stack.tif", save_all=True, append_images=frames[1:])
    with pytest.raises(DataError, match="several frames"):
        read(pets, label=None)


WAYS = {
    "uint8": lambda p: p.astype(np.uint8),
    "int64": lambda p: p.astype(np.int64),
    "uint16 bytes": lambda p: p.astype(np.uint16),
    "uint16": lambda p: p.astype(np.uint16) * 257,
    "float to 255": lambda p: p.astype(np.float64),
    "float to 1": lambda p: (p / 255).astype(np.float32),
}


@pytest.mark.parametrize("trained", WAYS)
def test_pixels_of_any_two_types_agree(read, new_rows, trained):
    pixels, labels = np.random.default_rng(0).integers(241, size=(20, 5, 5)), np.arange(10) % 2
    for name, way in WAYS.items():
        data, _ = read((WAYS[trained](pixels[:10]), labels), test=(way(pixels[10:]), labels))
        for found in (data.source.test.features, new_rows(data, way(pixels[10:]))):
            np.testing.assert_allclose(found[:, 0], pixels[10:] / 255, atol=1e-6, err_msg=name)


def test_a_dark_image_is_not_brightened_and_bytes_do_not_pass_for_z_scores(read, new_rows):
    pixels, labels = np.random.default_rng(0).integers(256, size=(10, 5, 5)), np.arange(10) % 2
    for way in (WAYS["uint8"], WAYS["uint16"], WAYS["float to 1"]):
        dark = new_rows(read((way(pixels), labels))[0], way(pixels[:3] // 200))
        np.testing.assert_allclose(dark[:, 0], pixels[:3] // 200 / 255, atol=1e-7)
    for trained, new in (
        ((pixels - 128) / 74, pixels.astype(np.uint8)),
        (pixels / 16, pixels / 255),
    ):
        with pytest.raises(DataError, match="do not fit the scale"):
            new_rows(read((trained, labels))[0], new)
