"""Picture files: which formats are read, how large one is, and its pixels."""

import io

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from placerd.pipeline.model.errors import InputError
from placerd.pipeline.model.picture_geometry import Size
from placerd.pipeline.protocol.codecs import Array

FORMATS = ("JPEG", "PNG", "BMP", "WEBP", "TIFF", "GIF", "PPM")
PICTURE_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff", ".gif", ".ppm")
# A phone's 50-megapixel photograph passes; a small file that claims gigabytes does not.
MAX_PIXELS = 64_000_000
_QUARTER_TURNS = (5, 6, 7, 8)


def upright_size(file: bytes) -> Size:
    """Width and height once the picture is turned upright. This reads only its header."""
    try:
        with Image.open(io.BytesIO(file), formats=FORMATS) as picture:
            # Not `picture.getexif()`, for which Pillow decodes the whole of a PNG.
            turned = Image.Image.getexif(picture).get(ExifTags.Base.Orientation) in _QUARTER_TURNS
            width, height = picture.size
    except Exception as error:
        raise InputError("it is not a picture, or is damaged or far too large") from error
    return (height, width) if turned else (width, height)


def open_picture(array: Array, *, at_least: Size | None = None) -> Image.Image:
    """Upright and in RGB. With `at_least`, a large JPEG may be decoded at a smaller size."""
    if array.dtype == np.uint8 and array.ndim == 3 and array.shape[2] == 3 and array.size:
        return Image.fromarray(array)
    if array.dtype != np.uint8 or array.ndim != 1:
        raise InputError(
            "expected a picture file or a uint8 array of height × width × 3, "
            f"but got {array.dtype}{list(array.shape)}"
        )
    try:
        picture: Image.Image = Image.open(io.BytesIO(array.tobytes()), formats=FORMATS)
        if picture.width * picture.height > MAX_PIXELS:
            raise ValueError(f"{picture.width}×{picture.height} pixels are too many")
        if at_least:
            # Twice the size, so that the resize that follows still smooths as it would have.
            picture.draft("RGB", (2 * max(at_least),) * 2)
        ImageOps.exif_transpose(picture, in_place=True)
        return _in_rgb(picture)
    except UnidentifiedImageError as error:
        raise InputError(f"the picture is none of {', '.join(FORMATS)}") from error
    except Exception as error:
        raise InputError(f"cannot read the picture: {error}") from error


def _in_rgb(picture: Image.Image) -> Image.Image:
    if picture.mode.startswith("I;16"):
        # Pillow's own conversion would clip everything above 255 to white.
        picture = Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
    if picture.has_transparency_data:
        white = Image.new("RGBA", picture.size, "white")
        picture = Image.alpha_composite(white, picture.convert("RGBA"))
    picture.load()
    return picture if picture.mode == "RGB" else picture.convert("RGB")
