"""Decoding the image files that users have, and refusing those that are broken or too large."""

import io
import os
import pickle
import struct
import time
import zlib

import numpy as np
import PIL.Image
import pytest

from nemo_rl.base import plain_json
from nemo_rl.base.image import MAX_BYTES, Image
from nemo_rl.base.image_sources import read_image
from nemo_rl.errors import UserError
from tests.support import vision

WHITE = [255, 255, 255]


def encoded(picture, file_format, **options):
    file = io.BytesIO()
    picture.save(file, file_format, **options)
    return file.getvalue()


def decoded(data):
    image = Image.from_bytes(data, "row 1")
    picture = image.open()
    assert (picture.mode, picture.size) == ("RGB", image.size)
    assert Image.from_pil(PIL.Image.open(io.BytesIO(data)), "row 1") == image
    return np.array(picture).astype(int)


@pytest.mark.parametrize(
    ("file_format", "mode", "colour", "expected"),
    [
        ("JPEG", "RGB", (200, 30, 90), [200, 30, 90]),
        ("JPEG", "L", 77, [77] * 3),
        ("JPEG", "CMYK", (255, 0, 0, 0), [0, 255, 255]),
        ("JPEG", "CMYK", (0, 0, 0, 255), [0, 0, 0]),
        ("PNG", "1", 1, WHITE),
        ("PNG", "L", 77, [77] * 3),
        ("PNG", "I;16", 77 * 257, [77] * 3),
        ("PNG", "I;16", 65535, WHITE),
        ("PNG", "LA", (0, 0), WHITE),
        ("PNG", "RGBA", (0, 0, 255, 128), [127, 127, 255]),
        ("WEBP", "RGB", (200, 30, 90), [200, 30, 90]),
        ("WEBP", "RGBA", (0, 0, 0, 0), WHITE),
    ],
)
def test_each_kind_of_file_becomes_rgb_on_white(file_format, mode, colour, expected):
    pixels = decoded(encoded(PIL.Image.new(mode, (16, 8), colour), file_format, quality=100))
    assert np.abs(pixels - expected).max() <= (0 if file_format == "PNG" else 2)  # the other two are lossy


def test_a_transparent_colour_becomes_white():
    palette = PIL.Image.fromarray(np.array([[0, 1]], np.uint8))
    palette.putpalette([0, 0, 0, 200, 30, 90])
    assert decoded(encoded(palette, "PNG", transparency=0)).tolist() == [[WHITE, [200, 30, 90]]]
    grey = PIL.Image.fromarray(np.array([[1000, 77 * 257, 4 * 257]], np.uint16))
    assert decoded(encoded(grey, "PNG", transparency=1000)).tolist() == [[WHITE, [77] * 3, [4] * 3]]


@pytest.mark.parametrize("byte_order", "<>")
def test_16_bit_grey_from_python_is_scaled(byte_order):
    picture = PIL.Image.fromarray(np.full((1, 1), 77 * 257 + 3, f"{byte_order}u2"))
    assert Image.from_pil(picture, "row 1").open().getpixel((0, 0)) == (77, 77, 77)


@pytest.mark.parametrize("file_format", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize(("orientation", "quarter_turns"), [(1, 0), (3, 2), (6, -1), (8, 1)])
def test_exif_rotation_is_applied_once(file_format, orientation, quarter_turns):
    exif = PIL.Image.Exif()
    exif[0x0112] = orientation
    data = encoded(vision.picture(0, 16, 8), file_format, exif=exif)
    as_stored = np.array(PIL.Image.open(io.BytesIO(data)))
    assert np.array_equal(decoded(data), np.rot90(as_stored, quarter_turns))
    image = Image.from_bytes(data, "row 1")
    assert Image.from_pil(image.open(), "row 1") == image


def test_a_cameras_jpeg_with_several_pictures_gives_its_first():
    first, second = (PIL.Image.new("RGB", (8, 8), grey) for grey in ("black", "white"))
    assert decoded(encoded(first, "MPO", save_all=True, append_images=[second])).max() == 0


@pytest.mark.parametrize("file_format", ["JPEG", "PNG", "WEBP"])
def test_a_damaged_file_is_read_or_refused_and_a_truncated_one_is_refused(file_format):
    exif = PIL.Image.Exif()
    exif[0x0112] = 6
    data = encoded(vision.picture(0, 32, 32), file_format, exif=exif)
    for length in (0, 5, 30, len(data) // 2, len(data) * 9 // 10):
        with pytest.raises(UserError, match=r"^row 1"):
            Image.from_bytes(data[:length], "row 1")
    for position in range(250):
        try:
            image = Image.from_bytes(data[:position] + bytes([data[position] ^ 0x0F]) + data[position + 1 :], "row 1")
        except UserError as error:
            assert str(error).startswith("row 1")
        else:
            assert image.open().size == image.size


@pytest.mark.parametrize("side", [8_001, 100_000])
def test_too_many_pixels_are_refused_from_the_header(side):
    data = vision.png(0)
    header = b"IHDR" + struct.pack(">II", side, side) + data[24:29]
    with pytest.raises(UserError, match=r"^row 1 has an image of more than 64,000,000 pixels"):
        Image.from_bytes(data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:], "row 1")


def test_what_is_no_image_file_is_refused_at_once(tmp_path):
    with (tmp_path / "huge.png").open("wb") as file:
        file.truncate(1000 * MAX_BYTES)
    os.mkfifo(tmp_path / "pipe.png")
    vision.picture(0).save(tmp_path / "a.gif")
    start = time.monotonic()
    causes = {"huge.png": "more than 64 MiB", "pipe.png": "not a file", ".": "not a file", "a.gif": "no JPEG, PNG or"}
    for name, cause in (causes | {"a\0b": "cannot read", "x" * 5000: "too long"}).items():
        with pytest.raises(UserError, match=f"^row 1.*{cause}") as raised:
            read_image(name, "row 1", tmp_path)
        assert len(str(raised.value)) < 500 and str(raised.value).count("row 1") == 1
    assert time.monotonic() - start < 5


def test_an_accent_in_a_name_may_be_composed_or_not(tmp_path):
    (tmp_path / "e\u0301.png").write_bytes(vision.png(0))
    assert read_image("\u00e9.png", "row 1", tmp_path).read() == vision.png(0)


def test_an_image_in_a_file_is_stored_as_its_path_and_pickled_with_its_bytes(tmp_path):
    (path := tmp_path / "a.png").write_bytes(vision.png(0))
    image = read_image("a.png", "row 1", tmp_path)
    stored, pickled = plain_json.loads(plain_json.dumps(image)), pickle.loads(pickle.dumps(image))
    assert stored == pickled == image and stored.read() == vision.png(0)
    path.write_bytes(vision.png(1))
    assert pickled.read() == vision.png(0)
    with pytest.raises(UserError, match="has changed"):
        stored.open()
