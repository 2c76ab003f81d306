"""Picture files: how large one is, its pixels, and how much memory decoding them takes."""

import contextlib
from collections.abc import Iterator

import numpy as np
from PIL import ExifTags, Image, ImageMode, ImageOps
from PIL.JpegImagePlugin import JpegImageFile

from placerd.pipeline.model.errors import InputError
from placerd.pipeline.model.picture_colours import STRIP_PIXELS, in_rgb, is_deep, is_rgb
from placerd.pipeline.model.picture_formats import PICTURE_SUFFIXES as PICTURE_SUFFIXES
from placerd.pipeline.model.picture_formats import RELEASED_FORMATS, open_header
from placerd.pipeline.model.picture_geometry import Size
from placerd.pipeline.protocol.codecs import Array

# A phone's 50-megapixel photograph passes; a small file that claims gigabytes does not.
MAX_PIXELS = 64_000_000
# A picture larger than a 4K frame is scaled down while it is converted, to save a full copy.
MAX_COPIED_PIXELS = 9_000_000
# A large picture is decoded at no less than this many times the wanted size, so that the resize
# that follows still smooths it as it would have.
USUAL_MARGIN_RATIO = 2.0
_QUARTER_TURNS = (5, 6, 7, 8)

# What a format's decoder holds beside the picture, in bytes for each pixel: measured, and rounded
# up. Those that are written in Python, and any that is not listed, hold a few whole copies.
_DECODER_BYTES = {"PNG": 0, "GIF": 2, "BMP": 3, "TIFF": 9, "WEBP": 18, "AVIF": 30, "JPEG2000": 36}
_OTHER_DECODER_BYTES = 14
# A strip is cropped, converted, put on white and scaled: up to six copies, of 4 bytes a pixel.
_STRIP_BYTES = 24
# For each row and column: Pillow's row pointers, a decoder's line buffers, a filter's weights.
_EDGE_BYTES = 128
# A codec's tables, and its code when it is first used.
_FIXED_BYTES = 4 << 20


def upright_size(file: bytes) -> Size:
    """Width and height once the picture is turned upright. This reads only its header."""
    with _explained():
        picture = open_header(file)
        width, height = picture.size
        if tags := getattr(picture, "tag_v2", None):
            # Some versions of Pillow give a TIFF's size already turned, and some do not.
            width, height = tags[ExifTags.Base.ImageWidth], tags[ExifTags.Base.ImageLength]
        return (height, width) if _orientation(picture) in _QUARTER_TURNS else (width, height)


def open_picture(
    array: Array, *, at_least: Size | None = None, margin_ratio: float = USUAL_MARGIN_RATIO
) -> Image.Image:
    """Upright and in RGB. With `at_least`, a large picture may come at a smaller size."""
    if _is_pixels(array):
        return Image.fromarray(array)
    with _explained():
        picture = _header(array)
        _draft(picture, at_least, margin_ratio)
        picture.load()
        if not is_rgb(picture):
            orientation = picture.getexif().get(ExifTags.Base.Orientation, 1)
            picture = in_rgb(picture, _converted_size(picture, at_least))
            picture.getexif()[ExifTags.Base.Orientation] = orientation
        ImageOps.exif_transpose(picture, in_place=True)
        return picture


def decoding_bytes(array: Array, *, at_least: Size | None = None) -> int:
    """The most memory that it takes to open this picture and resize it to `at_least`.

    This reads only the header, and raises InputError if `open_picture` would refuse that.
    """
    if _is_pixels(array):
        height, width, _ = array.shape
        # The array may have to be made contiguous first.
        return int(array.nbytes + 4 * width * height + _resizing_bytes((width, height), at_least))
    with _explained():
        picture = _header(array)
        # The file is copied once here, and by some decoders again.
        total = _FIXED_BYTES + 2 * array.nbytes + _decoder_bytes(picture, array)
        _draft(picture, at_least)
        mode = ImageMode.getmode(picture.mode)
        pixel_bytes = 4 if len(mode.bands) > 1 else np.dtype(mode.typestr).itemsize
        total += pixel_bytes * picture.width * picture.height
        width, height = _converted_size(picture, at_least)
        # A PNG may state its rotation after its pixels.
        may_turn = _orientation(picture) != 1 or picture.format == "PNG"
        copies = int(may_turn) + int(not is_rgb(picture))
        if not is_rgb(picture):
            strip_pixels = STRIP_PIXELS + picture.width * (picture.height // height + 2)
            total += _STRIP_BYTES * min(strip_pixels, picture.width * picture.height)
        return total + copies * 4 * width * height + _resizing_bytes((width, height), at_least)


def is_plain(
    array: Array, *, at_least: Size | None = None, margin_ratio: float = USUAL_MARGIN_RATIO
) -> bool:
    """Whether every version of placerd decodes this picture to the same pixels."""
    if _is_pixels(array):
        return True
    try:
        picture, as_released = _header(array), _header(array)
    except InputError:
        return False
    _draft(picture, at_least, margin_ratio)
    _draft(as_released, at_least)
    if picture.size != as_released.size:
        return False
    released = picture.format in RELEASED_FORMATS or isinstance(picture, JpegImageFile)
    return released and not is_deep(picture) and not _is_scaled_down(picture)


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    """Pillow's decoders raise errors of every kind for a damaged file."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"cannot read the picture: {str(error) or repr(error)}") from error


def _is_pixels(array: Array) -> bool:
    return array.dtype == np.uint8 and array.ndim == 3 and array.shape[2] == 3 and array.size > 0


def _header(array: Array) -> Image.Image:
    if array.dtype != np.uint8 or array.ndim != 1:
        raise InputError(
            "expected a picture file or a uint8 array of height × width × 3, "
            f"but got {array.dtype}{list(array.shape)}"
        )
    picture = open_header(array.tobytes())
    if picture.width * picture.height > MAX_PIXELS:
        raise InputError(
            f"{picture.width}×{picture.height} pixels are too many; the most is {MAX_PIXELS:,}"
        )
    return picture


def _orientation(picture: Image.Image) -> object:
    # Not `picture.getexif()`, for which Pillow decodes the whole of a PNG.
    return Image.Image.getexif(picture).get(ExifTags.Base.Orientation, 1)


def _least_side(at_least: Size, margin_ratio: float = USUAL_MARGIN_RATIO) -> int:
    return round(margin_ratio * max(at_least))


def _draft(
    picture: Image.Image, at_least: Size | None, margin_ratio: float = USUAL_MARGIN_RATIO
) -> None:
    """Have a JPEG decoded at a half, a quarter or an eighth of its size."""
    if at_least:
        picture.draft("RGB", (_least_side(at_least, margin_ratio),) * 2)


def _is_scaled_down(picture: Image.Image) -> bool:
    large = picture.width * picture.height > MAX_COPIED_PIXELS
    return large and not is_rgb(picture) and not isinstance(picture, JpegImageFile)


def _converted_size(picture: Image.Image, at_least: Size | None) -> Size:
    if not at_least or not _is_scaled_down(picture):
        return picture.size
    factor = max(1, min(picture.size) // _least_side(at_least))
    return round(picture.width / factor), round(picture.height / factor)


def _decoder_bytes(picture: Image.Image, file: Array) -> int:
    pixels = picture.width * picture.height
    if isinstance(picture, JpegImageFile):
        # Unless one scan holds it all, the coefficients of the full size are kept, 2 bytes each.
        bands = len(picture.getbands())
        scan = picture.fp.tell() - 8 - 2 * bands if picture.fp else 0
        one_scan = file[scan : scan + 2].tobytes() == b"\xff\xda"
        return 0 if one_scan and not picture.info.get("progressive") else 2 * bands * pixels
    if picture.format == "PNG" and getattr(picture, "is_animated", False):
        return _OTHER_DECODER_BYTES * pixels
    if tags := getattr(picture, "tag_v2", None):
        # A TIFF is decoded a strip or a tile at a time, and a tile may be larger than the picture.
        rows = min(tags.get(ExifTags.Base.RowsPerStrip, pixels), tags[ExifTags.Base.ImageLength])
        tile = tags.get(ExifTags.Base.TileWidth, 0) * tags.get(ExifTags.Base.TileLength, 0)
        turned = 4 * pixels if _orientation(picture) != 1 else 0
        block = tile or rows * tags[ExifTags.Base.ImageWidth]
        return int(_DECODER_BYTES["TIFF"] * block + turned)
    return _DECODER_BYTES.get(picture.format or "", _OTHER_DECODER_BYTES) * pixels


def _resizing_bytes(size: Size, at_least: Size | None) -> int:
    """Pillow narrows every row first, and only then makes the rows fewer."""
    narrowed = 4 * max(at_least) * max(size) if at_least else 0
    return narrowed + _EDGE_BYTES * sum(size)
