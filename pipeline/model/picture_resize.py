"""Resizes a picture as OpenCV's `INTER_LINEAR` does, with which most detectors are trained.

Pillow averages over all the pixels that shrink into one. OpenCV takes only the nearest four, which
leaves fine detail sharper, and a model's scores differ between the two.
"""

import numpy as np
from PIL import Image

from placerd.pipeline.model.picture_geometry import Size
from placerd.pipeline.protocol.codecs import Array

# OpenCV's weights are fractions of this.
_ONE = 2048
# The picture is read in strips, so that it is never copied whole.
_STRIP_PIXELS = 1 << 16


def resize_linear(
    picture: Image.Image, size: Size, part: tuple[float, float, float, float]
) -> Image.Image:
    """That part of an RGB picture, given as x0, y0, x1, y1, at the new size."""
    width, height = size
    factor = int(part[2] // width)
    if factor and part == (0, 0, factor * width, factor * height):
        return _shrink(picture, size, factor)
    columns, across = _neighbours(part[0], part[2], width, picture.width)
    rows, down = _neighbours(part[1], part[3], height, picture.height)
    # A row is treated as one run of red, green and blue values.
    columns, across = (3 * columns[..., None] + np.arange(3)).reshape(2, -1), across.repeat(3, 1)
    resized = np.empty((height, 3 * width), np.uint8)
    step = max(1, _STRIP_PIXELS * height // (picture.width * max(height, picture.height)))
    for start in range(0, height, step):
        strip = slice(start, start + step)
        top, bottom = int(rows[0, strip][0]), int(rows[1, strip][-1]) + 1
        pixels = np.asarray(picture.crop((0, top, picture.width, bottom))).reshape(bottom - top, -1)
        lines = pixels[rows[:, strip] - top]
        mixed = lines.take(columns[0], 2) * across[0] + lines.take(columns[1], 2) * across[1]
        # These shifts round exactly as OpenCV's do.
        mixed = (mixed >> 4) * down[:, strip, None] >> 16
        resized[strip] = (mixed[0] + mixed[1] + 2) >> 2
    return Image.fromarray(resized.reshape(height, width, 3))


def _shrink(picture: Image.Image, size: Size, factor: int) -> Image.Image:
    """The same pixels for a whole factor, several times sooner. Cameras' sizes mostly give one.

    Each new pixel is the middle one of its square of old ones, or the mean of the middle four.
    """
    first = (factor - 1) // 2
    if factor % 2 == 0:
        right, bottom = (factor * side - first for side in size)
        picture, factor, first = picture.reduce(2, (first, first, right, bottom)), factor // 2, 0
    offset = first + 0.5 - factor / 2
    return picture.transform(size, Image.Transform.AFFINE, (factor, 0, offset, 0, factor, offset))


def _neighbours(start: float, end: float, count: int, limit: int) -> tuple[Array, Array]:
    """The old pixel before each new one and the one after it, and their weights."""
    places = (start + (np.arange(count) + 0.5) * ((end - start) / count) - 0.5).astype(np.float32)
    before = np.floor(places)
    weights = np.rint(np.stack([1 - (places - before), places - before]) * _ONE).astype(np.int32)
    return np.stack([before, before + 1]).astype(np.intp).clip(0, limit - 1), weights
