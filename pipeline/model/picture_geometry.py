"""How a picture is fitted to a model's input, and how boxes find their way back."""

from dataclasses import dataclass

import numpy as np

from placerd.pipeline.protocol.codecs import Array

# ImageNet classifiers are scored on the middle 224 pixels of 256.
CROP_RATIO = 224 / 256

Size = tuple[int, int]
"""Width and height."""


@dataclass(frozen=True)
class Placement:
    """Which part of a picture goes to which part of the model's input. Boxes are x0, y0, x1, y1."""

    source: tuple[float, float, float, float]
    target: tuple[int, int, int, int]

    def to_source(self, boxes: Array, *, clip: bool = True) -> Array:
        """Boxes or points in the input's pixels as in the picture's, cut off at its edges."""
        start, end, target_start, target_end = np.array(self.source + self.target).reshape(4, 2)
        given = np.asarray(boxes)
        points = (given.reshape(-1, 2) - target_start) * (end - start) / (target_end - target_start)
        points += start
        inside: Array = np.minimum(np.maximum(points, start), end) if clip else points
        return inside.reshape(given.shape)


def place(
    picture: Size, target: Size, resize: str, *, crop_margin: bool = True, centred: bool = True
) -> Placement:
    """The keywords are those of `Preprocessing`."""
    (width, height), (target_width, target_height) = picture, target
    if resize == "crop" and not crop_margin:
        return Placement(_centre_part(picture, target), (0, 0, *target))
    if resize == "crop":
        scale = CROP_RATIO * min(width / target_width, height / target_height)
        x, y = (width - scale * target_width) / 2, (height - scale * target_height) / 2
        return Placement((x, y, width - x, height - y), (0, 0, *target))
    if resize == "letterbox":
        scale = min(target_width / width, target_height / height)
        inner_width, inner_height = max(1, round(scale * width)), max(1, round(scale * height))
        left, top = (target_width - inner_width) // 2, (target_height - inner_height) // 2
        left, top = (left, top) if centred else (0, 0)
        return Placement((0, 0, *picture), (left, top, left + inner_width, top + inner_height))
    return Placement((0, 0, *picture), (0, 0, *target))


def _centre_part(picture: Size, target: Size) -> tuple[float, float, float, float]:
    """Rounded as torchvision does, which resizes to whole pixels and then crops whole pixels."""
    (width, height), (target_width, target_height) = picture, target
    full_width = max(target_width, width * target_height // height)
    full_height = max(target_height, height * target_width // width)
    left, top = round((full_width - target_width) / 2), round((full_height - target_height) / 2)
    return (
        left * width / full_width,
        top * height / full_height,
        (left + target_width) * width / full_width,
        (top + target_height) * height / full_height,
    )
