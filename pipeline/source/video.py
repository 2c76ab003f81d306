"""Frames from a video file, a V4L2 camera or a network stream, through PyAV."""

import functools
import time
from collections.abc import Iterator
from typing import Any

import av
import numpy as np
from av.container import InputContainer

from placerd.pipeline.model.picture_geometry import CROP_RATIO, Size
from placerd.pipeline.protocol.source_messages import is_camera
from placerd.pipeline.source.frames import Content, SourceError, SourceFrame, file_content
from placerd.support.uris import shown

# A camera that has gone away keeps its connection open and silent.
TIMEOUT_S = 10.0
# Before version 19, PyAV refuses a file whose title is not UTF-8, unless told otherwise.
# From 19 on it reads any metadata, and no longer takes this argument.
_ANY_METADATA: dict[str, Any] = (
    {"metadata_errors": "replace"} if int(av.__version__.partition(".")[0]) < 19 else {}
)


def video_frames(uri: str, model_size: Size) -> Iterator[SourceFrame]:
    """To the end of the file or stream. Damaged packets are skipped."""
    count = 0
    try:
        with _open(uri) as container:
            if not container.streams.video:
                raise SourceError(f"{shown(uri)} holds no video")
            for packet in container.demux(container.streams.video[0]):
                for frame in _frames_in(packet, model_size):
                    count += 1
                    yield frame
    except av.FFmpegError as error:
        # Not the whole message, which quotes the address with its password.
        reason = "it fell silent" if isinstance(error, av.ExitError) else error.strerror
        raise SourceError(f"cannot read {shown(uri)}: {reason}") from None
    if not count:
        raise SourceError(f"{shown(uri)} gave no frames")


def _open(uri: str) -> InputContainer:
    # RTSP over UDP loses packets on Wi-Fi, which smears the picture until the next key frame.
    options = {"rtsp_transport": "tcp"} if uri.lower().startswith("rtsp") else {}
    device = "v4l2" if is_camera(uri) else None
    return av.open(uri, "r", device, options, timeout=TIMEOUT_S, **_ANY_METADATA)


def _frames_in(packet: "av.Packet[av.VideoStream]", model_size: Size) -> Iterator[SourceFrame]:
    if packet.size and packet.stream.codec_context.name == "mjpeg":
        # Already a JPEG, the smallest form in which it could travel.
        position_s = None if packet.pts is None else float(packet.pts * packet.time_base)
        yield SourceFrame(
            functools.partial(file_content, bytes(packet)), time.time(), None, position_s
        )
        return
    try:
        frames = packet.decode()
    except av.InvalidDataError:
        return
    for frame in frames:
        if isinstance(frame, av.VideoFrame):
            yield SourceFrame(
                functools.partial(_upright, frame, model_size), time.time(), None, frame.time
            )


def _upright(frame: av.VideoFrame, model_size: Size) -> Content:
    """In RGB, and no larger than any way of resizing needs: 1080p would be 6 MB to send."""
    turns = round(frame.rotation / 90)
    size = (frame.height, frame.width) if turns % 2 else (frame.width, frame.height)
    scale = min(1, max(model_size[0] / size[0], model_size[1] / size[1]) / CROP_RATIO)
    width, height = round(scale * frame.width), round(scale * frame.height)
    pixels = frame.reformat(width, height, "rgb24", interpolation="AREA").to_ndarray()
    return Content(np.rot90(pixels, turns), size)
