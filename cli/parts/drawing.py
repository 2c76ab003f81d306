"""Copies of pictures, marked with what a model found in them."""

import colorsys
import itertools
import zlib
from collections.abc import Iterable
from pathlib import Path

import msgspec
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from placerd.core.errors import PlacerdError
from placerd.pipeline.model.picture_files import open_picture
from placerd.support.logs import printable

# A keypoint that scores less is hidden, or outside the picture.
MIN_KEYPOINT_SCORE = 0.5


class Finding(msgspec.Struct, frozen=True):
    """One entry of a built-in task's result."""

    label: str
    score: float
    box: tuple[float, float, float, float] | None = None
    outline: tuple[tuple[float, float], ...] = ()
    keypoints: tuple[tuple[float, float, float], ...] = ()


def findings_in(result: object) -> list[Finding] | None:
    """None if a user's task has returned something of another form."""
    try:
        return msgspec.convert(result, list[Finding])
    except msgspec.ValidationError:
        return None


class Drawings:
    """A folder for the copies. No original is overwritten, and no two copies get one name."""

    def __init__(self, folder: Path, *, originals: Iterable[Path]) -> None:
        real = folder.resolve()
        for path in originals:
            homes = (path.resolve().parent, path.parent.resolve())
            if real.is_relative_to(path.resolve()) if path.is_dir() else real in homes:
                raise PlacerdError(
                    f"the drawings would mix with {path}; give --draw another folder"
                )
        self._folder = folder
        self._saved: set[Path] = set()

    def save(self, name: str, file: bytes, result: object) -> Path:
        """`name` is the picture's path inside its own folder."""
        path = self._folder / name
        if path.suffix.lower() not in (".jpg", ".jpeg", ".png"):
            path = path.with_name(f"{path.name}.png")
        numbered = (path.with_stem(f"{path.stem}-{number}") for number in itertools.count(2))
        free = next(each for each in itertools.chain([path], numbered) if each not in self._saved)
        self._saved.add(free)
        picture = open_picture(np.frombuffer(file, np.uint8))
        _mark(picture, findings_in(result) or [])
        free.parent.mkdir(parents=True, exist_ok=True)
        picture.save(free, quality=90)
        return free


def _mark(picture: Image.Image, findings: list[Finding]) -> None:
    pen = ImageDraw.Draw(picture)
    width = max(2, max(picture.size) // 400)
    font = ImageFont.load_default(7 * width)
    # The best is drawn last, on top of the others.
    for rank, finding in reversed(list(enumerate(findings))):
        colour = _colour(finding.label)
        if len(finding.outline) > 1:
            pen.line([*finding.outline, finding.outline[0]], colour, width)
        for x, y, score in finding.keypoints:
            if score >= MIN_KEYPOINT_SCORE:
                pen.ellipse((x - 2 * width, y - 2 * width, x + 2 * width, y + 2 * width), colour)
        # A classifier's findings have no place, and are listed in the corner.
        corner: tuple[float, float] = (0, 9 * width * rank)
        if finding.box:
            x0, y0, x1, y1 = finding.box
            pen.line([(x0, y0), (x1, y0), (x1, y1), (x0, y1), (x0, y0)], colour, width)
            corner = (x0, max(0, y0 - 8 * width))
        text = f"{printable(finding.label)} {finding.score:.2f}"
        pen.rectangle(pen.textbbox(corner, text, font), colour)
        pen.text(corner, text, "black", font)


def _colour(label: str) -> tuple[int, ...]:
    """Bright enough for black text, and the same for a label in every picture."""
    hue = zlib.crc32(label.encode()) / 2**32
    return tuple(round(255 * part) for part in colorsys.hsv_to_rgb(hue, 0.6, 1))
