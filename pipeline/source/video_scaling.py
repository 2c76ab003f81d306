"""Turns a decoded video frame into the few pixels that a model needs, in one pass of FFmpeg's.

The frame keeps its proportions, so that it also suits a model that is swapped in meanwhile.
"""

import threading

import av
import numpy as np
from av.video.reformatter import VideoReformatter

from placerd.pipeline.model.picture_geometry import CROP_RATIO, Size
from placerd.pipeline.protocol.codecs import Array
from placerd.pipeline.protocol.description import Preprocessing
from placerd.pipeline.source.frames import Content, SourceError


class Scaler:
    """For the frames of one stream. It keeps FFmpeg's tables between them."""

    def __init__(self) -> None:
        self._by_format: dict[str, VideoReformatter] = {}
        self._lock = threading.Lock()

    def scale(self, frame: av.VideoFrame, size: Size, pixel_format: str, method: str) -> Array:
        try:
            with self._lock:
                reformatter = self._by_format.setdefault(pixel_format, VideoReformatter())
                scaled = reformatter.reformat(
                    frame,
                    *size,
                    pixel_format,
                    interpolation=method,
                    # A thread for each core costs more than it saves at these sizes.
                    threads=1,
                )
        except av.FFmpegError as error:
            raise SourceError(f"cannot convert the frame: {error.strerror}") from None
        return scaled.to_ndarray()


class VideoPicture:
    def __init__(self, frame: av.VideoFrame, scaler: Scaler) -> None:
        self._frame = frame
        self._scaler = scaler

    def for_model(self, input_size: Size, preprocessing: Preprocessing) -> Content:
        """Upright, in RGB, and shrunk in the way that the model's preprocessing would shrink it."""
        frame = self._frame
        turns = round(frame.rotation / 90)
        upright = (frame.height, frame.width) if turns % 2 else (frame.width, frame.height)
        ratio = _needed_ratio(upright, input_size, preprocessing)
        size = max(1, round(ratio * frame.width)), max(1, round(ratio * frame.height))
        if ratio >= 1:
            pixels = self._scaler.scale(frame, (frame.width, frame.height), "rgb24", "BILINEAR")
        elif preprocessing.antialias:
            # Planar RGB gets a colour for each pixel, where packed RGB gets one for each two.
            pixels = self._scaler.scale(frame, size, "gbrp", "BILINEAR")
        else:
            # This takes the nearest four pixels, as OpenCV does, but only when it makes 16 bits.
            # For 8, FFmpeg has a shortcut that shifts the picture.
            deep = self._scaler.scale(frame, size, "gbrp16le", "FAST_BILINEAR")
            pixels = (deep >> 8).astype(np.uint8)
        return Content(np.rot90(pixels, turns) if turns else pixels, upright)

    def grey(self, size: Size) -> Array:
        return self._scaler.scale(self._frame, size, "gray", "AREA")


def _needed_ratio(picture: Size, input_size: Size, preprocessing: Preprocessing) -> float:
    """The least share of its width and height that a picture may keep and lose no detail by it."""
    ratios = (input_size[0] / picture[0], input_size[1] / picture[1])
    if preprocessing.resize == "letterbox":
        return min(ratios)
    has_margin = preprocessing.resize == "crop" and preprocessing.crop_margin
    return max(ratios) / (CROP_RATIO if has_margin else 1)
