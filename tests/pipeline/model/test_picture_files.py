import contextlib
import io
import random
import struct
import subprocess
import sys

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps

from placerd.pipeline.model import picture_colours, picture_files, picture_formats
from placerd.pipeline.model.errors import InputError
from placerd.pipeline.model.picture_files import (
    PICTURE_SUFFIXES,
    decoding_bytes,
    is_plain,
    open_picture,
    upright_size,
)

Image.init()

ORANGE = (204, 102, 51)
RELEASED = ["JPEG", "PNG", "BMP", "WEBP", "TIFF", "GIF", "PPM"]
OTHERS = ["AVIF", "JPEG2000", "QOI", "ICO", "PCX", "DDS", "DIB", "SGI", "TGA"]
WRITABLE = [kind for kind in RELEASED + OTHERS if kind in Image.SAVE]
RAMP = np.tile(np.linspace(0, 1, 16), (4, 1))


def as_array(data):
    return np.frombuffer(data, np.uint8)


def saved(picture, kind, **options):
    file = io.BytesIO()
    picture.save(file, kind, **options)
    return as_array(file.getvalue())


def tiff(values, dtype, **options):
    return saved(Image.fromarray(np.asarray(values).astype(dtype)), "TIFF", **options)


def pnm(white):
    return as_array(b"P5 16 4 %d\n" % white + np.rint(RAMP * white).astype(">u2").tobytes())


def turned(orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return exif


def noise(mode, size):
    pixels = np.random.default_rng(0).integers(0, 256, (size[1], size[0], 4), np.uint8)
    return Image.fromarray(pixels).convert(mode)


@pytest.mark.parametrize("kind", WRITABLE)
def test_each_format_gives_its_colour_and_says_whether_an_older_node_reads_it(kind):
    file = saved(Image.new("RGB", (32, 32), ORANGE), kind)
    assert upright_size(file.tobytes()) == (32, 32)
    assert open_picture(file).getpixel((9, 9)) == pytest.approx(ORANGE, abs=3)
    assert is_plain(file) == (kind in RELEASED)


def test_every_suffix_of_a_format_that_is_read_counts_as_a_picture():
    formats = picture_formats._installed_formats()
    suffixes = {suffix for suffix, kind in Image.registered_extensions().items() if kind in formats}
    assert suffixes | {".jfif", ".pgm", ".avif", ".heic", ".eps"} <= set(PICTURE_SUFFIXES)
    assert not {".mpg", ".mp4", ".h264", ".mjpeg", ".txt"} & set(PICTURE_SUFFIXES)


@pytest.mark.parametrize(
    "file",
    [
        pytest.param(pnm(65535), id="16-bit PNM"),
        pytest.param(pnm(1023), id="10-bit PNM"),
        pytest.param(saved(Image.fromarray((RAMP * 65535).astype("u2")), "PNG"), id="16-bit PNG"),
        pytest.param(tiff(RAMP * 65535, ">u2"), id="big-endian TIFF"),
        pytest.param(tiff((1 - RAMP) * 65535, "u2", tiffinfo={262: 0}), id="white is zero"),
        pytest.param(tiff(RAMP * 65535, "i4"), id="16 bits in 32"),
        pytest.param(tiff(RAMP * 255, "i4"), id="8 bits in 32"),
        pytest.param(tiff(RAMP, "f4"), id="floats to 1"),
        pytest.param(tiff(RAMP * 255, "f4"), id="floats to 255"),
    ],
)
def test_a_deep_picture_keeps_its_greys(file):
    np.testing.assert_allclose(np.asarray(open_picture(file))[..., 0], RAMP * 255, atol=1.01)
    assert not is_plain(file)


@pytest.mark.parametrize(
    ("values", "dtype", "complaint"),
    [
        (RAMP * 4095, "i4", "32-bit integers from 0 to 4095"),
        (RAMP * 1e6, "i4", "32-bit integers from 0 to 1e"),
        (RAMP * 2 - 1, "f4", "floats from -1 to 1"),
        (RAMP * 1.5, "f4", "floats from 0 to 1.5"),
        (RAMP * 15 + 20, "f4", "floats from 20 to 35"),
        (np.where(RAMP == 1, np.nan, RAMP), "f4", "floats from nan"),
    ],
)
def test_a_deep_picture_whose_white_is_in_doubt_is_refused(values, dtype, complaint):
    with pytest.raises(InputError, match=complaint):
        open_picture(tiff(values, dtype))


@pytest.mark.parametrize(
    ("start", "complaint"),
    [
        (b"\0\0\0\x18ftypheic\0\0\0\0mif1heic", "HEIC.*save it as JPEG"),
        (b"\0\0\0\x18ftypmif1\0\0\0\0mif1heic", "HEIC"),
        (b"\0\0\0\x18ftypavif\0\0\0\0mif1avif", "AVIF needs Pillow 11.3"),
        (b"\xff\x0a\xfa\x7f", "JPEG XL"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n%%EndComments\n", "EPS"),
        (b'<?xml version="1.0"?>\n<svg/>', "SVG"),
        (b"", "empty"),
        (b"Not Found", "not a picture"),
        (b"\0\0\1\0\0\0\0\rIHDR" + struct.pack(">II", 9000, 9000), "an icon may be at most"),
    ],
)
def test_a_file_that_is_not_read_is_named(start, complaint):
    with pytest.raises(InputError, match=complaint):
        upright_size(start)
    for read in (open_picture, decoding_bytes):
        with pytest.raises(InputError, match=complaint):
            read(as_array(start))
    assert not is_plain(as_array(start))


@pytest.mark.parametrize("mode", ["RGB", "L"])
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "WEBP"])
def test_the_header_gives_the_size_of_the_upright_pixels(kind, mode):
    sideways = Image.new(mode, (64, 32), "white")
    sideways.paste("black", (32, 0, 64, 32))
    options = {"compression": "tiff_lzw"} if kind == "TIFF" else {}
    file = saved(sideways, kind, exif=turned(6), **options)
    picture = open_picture(file)
    assert upright_size(file.tobytes()) == picture.size == (32, 64)
    assert picture.getpixel((16, 8))[0] > 200 > 50 > picture.getpixel((16, 56))[0]


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P", "L", "1"])
def test_strips_give_the_pixels_that_converting_it_whole_would(mode, monkeypatch):
    monkeypatch.setattr(picture_colours, "STRIP_PIXELS", 500)
    file = saved(noise(mode, (70, 45)), "PNG", exif=turned(8))
    whole = ImageOps.exif_transpose(Image.open(io.BytesIO(file.tobytes()))).convert("RGBA")
    whole = Image.alpha_composite(Image.new("RGBA", whole.size, "white"), whole).convert("RGB")
    assert np.array_equal(open_picture(file, at_least=(4, 4)), whole)
    assert is_plain(file)


def test_a_large_picture_is_scaled_down_with_nothing_shifted(monkeypatch):
    monkeypatch.setattr(picture_colours, "STRIP_PIXELS", 5000)
    monkeypatch.setattr(picture_files, "MAX_COPIED_PIXELS", 10_000)
    original = noise("L", (403, 301))
    file = saved(original, "PNG")
    picture = open_picture(file, at_least=(24, 24))
    assert picture.size == (67, 50)
    whole = np.asarray(original.resize(picture.size, Image.Resampling.BOX), float)
    assert np.abs(np.asarray(picture)[..., 0] - whole).mean() < 0.5
    assert not is_plain(file)


@pytest.mark.filterwarnings("ignore")
def test_damage_gives_a_picture_or_an_input_error(monkeypatch):
    monkeypatch.setattr(picture_files, "MAX_PIXELS", 100_000)
    dice, refused = random.Random(0), 0
    for kind in WRITABLE * 15:
        file = saved(noise("RGB", (16, 16)), kind).copy()
        for _ in range(3):
            file[dice.randrange(min(len(file), 150))] = dice.randrange(256)
        refused += 1
        with contextlib.suppress(InputError):
            assert decoding_bytes(file, at_least=(4, 4)) > 0
            assert open_picture(file, at_least=(4, 4)).mode == "RGB"
            refused -= 1
    assert 0 < refused < 15 * len(WRITABLE)


MEASURE = """
import re, sys
from pathlib import Path
import numpy as np
from placerd.pipeline.model.picture_files import decoding_bytes, open_picture

def status_bytes(key):
    return 1024 * int(re.search(key + r":\\s+(\\d+)", Path("/proc/self/status").read_text())[1])

file = np.fromfile(sys.argv[1], np.uint8)
estimate, before = decoding_bytes(file, at_least=(224, 224)), status_bytes("VmRSS")
open_picture(file, at_least=(224, 224)).resize((224, 224))
print(status_bytes("VmHWM") - before, estimate)
"""


@pytest.mark.parametrize(
    ("mode", "size", "kind", "options", "max_copies"),
    [
        ("RGBA", (4000, 3000), "PNG", {"compress_level": 1}, 1.5),
        ("RGB", (4000, 3000), "JPEG", {}, 0.25),
        ("RGB", (4000, 3000), "JPEG", {"progressive": True, "subsampling": 0}, 2),
        ("RGBA", (2000, 1500), "WEBP", {"method": 0}, 8),
    ],
)
def test_the_estimate_is_above_the_memory_used(tmp_path, mode, size, kind, options, max_copies):
    Image.new(mode, size, (9,) * len(mode)).save(tmp_path / "file", kind, **options)
    output = subprocess.check_output([sys.executable, "-c", MEASURE, tmp_path / "file"])
    used, estimate = map(int, output.split())
    assert used < estimate < max_copies * 4 * size[0] * size[1]
