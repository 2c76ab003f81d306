"""Turns a picture of any mode into 8-bit RGB, a strip at a time so that no full copy is made.

A deep picture is a grey one with more than 8 bits to the pixel, which Pillow's own conversion
would clip to white, or round to black.
"""

import math
from collections.abc import Callable

import numpy as np
from PIL import ExifTags, Image

from placerd.pipeline.model.errors import InputError
from placerd.pipeline.model.picture_geometry import Size

STRIP_PIXELS = 1 << 18
_WHITE_IS_ZERO = 0


def is_deep(picture: Image.Image) -> bool:
    return picture.mode.startswith(("I", "F"))


def is_rgb(picture: Image.Image) -> bool:
    return picture.mode == "RGB" and not picture.has_transparency_data


def in_rgb(picture: Image.Image, size: Size) -> Image.Image:
    """A copy in RGB, averaged down to `size`, with white behind whatever is transparent."""
    convert = _deep_converter(picture) if is_deep(picture) else _on_white
    result = Image.new("RGB", size)
    scale = picture.height / result.height
    rows = max(1, int(STRIP_PIXELS / picture.width / scale))
    for row in range(0, result.height, rows):
        count = min(rows, result.height - row)
        top, bottom = row * scale, min((row + count) * scale, picture.height)
        strip = convert(picture.crop((0, int(top), picture.width, math.ceil(bottom))))
        box = (0, top - int(top), picture.width, bottom - int(top))
        result.paste(strip.resize((result.width, count), Image.Resampling.BOX, box), (0, row))
    return result


def _on_white(strip: Image.Image) -> Image.Image:
    if strip.has_transparency_data:
        strip = Image.alpha_composite(Image.new("RGBA", strip.size, "white"), strip.convert("RGBA"))
    return strip.convert("RGB")


def _deep_converter(picture: Image.Image) -> Callable[[Image.Image], Image.Image]:
    if picture.format == "FITS":
        # Pillow ignores their offset (BZERO), and its older versions their byte order too.
        raise InputError("a FITS of more than 8 bits is not read; save it as a 16-bit PNG or TIFF")
    tags = getattr(picture, "tag_v2", {})
    inverted = tags.get(ExifTags.Base.PhotometricInterpretation) == _WHITE_IS_ZERO
    if picture.mode.startswith("I;16") or (picture.mode, picture.format) == ("I", "PPM"):
        white = 2 ** tags.get(ExifTags.Base.BitsPerSample, (16,))[0] - 1
    else:
        white = _unstated_white(picture, signed_16=tags.get(ExifTags.Base.BitsPerSample) == (16,))

    def convert(strip: Image.Image) -> Image.Image:
        values = np.asarray(strip)
        # Whole numbers keep their top eight bits.
        levels = np.rint(values * 255) if white == 1 else values // ((white + 1) // 256)
        grey = levels.astype(np.uint8)
        return Image.fromarray(255 - grey if inverted else grey).convert("RGB")

    return convert


def _unstated_white(picture: Image.Image, *, signed_16: bool) -> int:
    """The value of white in a file that does not say, if its pixels leave no doubt."""
    rows = max(1, STRIP_PIXELS // picture.width)
    strips = (
        np.asarray(picture.crop((0, top, picture.width, min(top + rows, picture.height))))
        for top in range(0, picture.height, rows)
    )
    # Not `getextrema`, which passes over NaN.
    ends = np.array([(strip.min(), strip.max()) for strip in strips])
    darkest, brightest = ends.min(), ends.max()
    if darkest >= 0:
        if brightest == 0 or (picture.mode == "F" and brightest <= 1):
            return 1
        for white in (255, 32767 if signed_16 else 65535):
            # Any darker, and it could as well be a bright picture of fewer bits.
            if white / 4 < brightest <= white:
                return white
    kind = "floats" if picture.mode == "F" else f"{16 if signed_16 else 32}-bit integers"
    raise InputError(
        f"its pixels are {kind} from {darkest:g} to {brightest:g}, and nothing says which value "
        "is white; save it with 8 or 16 unsigned bits, or as floats from 0 to 1"
    )
