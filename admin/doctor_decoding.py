"""Decodes a known picture and a known video, through the code that a source uses.

The doctor runs these in another process, since a decoder can crash.
"""

from collections.abc import Iterable
from importlib import resources
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from PIL import Image

from placerd.core.errors import PlacerdError
from placerd.pipeline.model.picture_files import open_picture
from placerd.pipeline.protocol.description import Preprocessing
from placerd.pipeline.source.folder import picture_frames
from placerd.pipeline.source.frames import SourceFrame

# sample.mp4 is H.264, with one frame of each of these colours at this size.
COLOURS = ((200, 30, 30), (30, 200, 30), (30, 30, 200))
SIZE = (64, 48)
SMALLER = (32, 24)
# Both formats are lossy, and keep colours as YUV.
MAX_COLOUR_ERROR = 12


def decode_pictures() -> None:
    with TemporaryDirectory() as folder:
        for number, colour in enumerate(COLOURS):
            Image.new("RGB", SIZE, colour).save(Path(folder, f"{number}.jpg"))
        _check(picture_frames(Path(folder)))


def decode_video() -> None:
    from placerd.pipeline.source.video import video_frames

    with resources.as_file(resources.files("placerd.admin") / "sample.mp4") as sample:
        _check(video_frames(str(sample)))


def _check(frames: Iterable[SourceFrame]) -> None:
    colours = [_mean_colour(frame) for frame in frames]
    if len(colours) != len(COLOURS):
        raise PlacerdError(f"it gave {len(colours)} frames of {len(COLOURS)}")
    if not np.allclose(colours, COLOURS, rtol=0, atol=MAX_COLOUR_ERROR):
        raise PlacerdError(f"it gave the colours {colours}, not {list(COLOURS)}")


def _mean_colour(frame: SourceFrame) -> tuple[int, ...]:
    pixels = frame.load().for_model(SMALLER, Preprocessing(antialias=False)).pixels
    array = np.frombuffer(pixels, np.uint8) if isinstance(pixels, bytes) else pixels
    return tuple(round(mean) for mean in np.asarray(open_picture(array)).mean(axis=(0, 1)))
