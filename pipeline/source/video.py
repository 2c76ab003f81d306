"""Frames from a video file, and from the packets of any video, through PyAV."""

import functools
import time
from collections.abc import Callable, Iterator
from typing import Any

import av
from av.container import InputContainer

from placerd.pipeline.source.frames import SourceError, SourceFrame, file_content
from placerd.pipeline.source.video_scaling import Scaler, VideoPicture
from placerd.support.uris import shown

_JPEG_START = b"\xff\xd8\xff"
# Before version 19, PyAV refuses a file whose title is not UTF-8, unless told otherwise.
# From 19 on it reads any metadata, and no longer takes this argument.
_ANY_METADATA: dict[str, Any] = (
    {"metadata_errors": "replace"} if int(av.__version__.partition(".")[0]) < 19 else {}
)


def video_frames(
    uri: str, *, may_decode: Callable[[], bool] = lambda: True
) -> Iterator[SourceFrame]:
    """To the end of a file. Damaged packets are skipped, as are those that `may_decode` denies."""
    count, scaler = 0, Scaler()
    try:
        with open_video(uri) as container:
            for packet in container.demux(video_stream(container, uri)):
                for frame in frames_in(packet, scaler) if may_decode() else ():
                    count += 1
                    yield frame
    except av.FFmpegError as error:
        raise SourceError(f"cannot read {shown(uri)}: {error.strerror}") from None
    if not count:
        raise SourceError(f"{shown(uri)} gave no frames")


def open_video(
    uri: str,
    demuxer: str | None = None,
    options: dict[str, str] | None = None,
    timeouts_s: tuple[float, float] | None = None,
) -> InputContainer:
    """The timeouts are for opening, and for each packet.

    Show only the `strerror` of its errors: the whole message quotes the address and its password.
    """
    container: InputContainer = av.open(
        uri, "r", demuxer, options, timeout=timeouts_s, **_ANY_METADATA
    )
    return container


def video_stream(container: InputContainer, uri: str) -> av.VideoStream:
    if not container.streams.video:
        raise SourceError(f"{shown(uri)} holds no video")
    if not container.streams.video[0].codec_context:
        raise SourceError(f"{shown(uri)} holds video in a codec that FFmpeg does not know")
    return container.streams.video[0]


def frames_in(packet: "av.Packet[Any]", scaler: Scaler) -> Iterator[SourceFrame]:
    """The frames that one packet of video completes."""
    if packet.size and packet.stream.codec_context.name == "mjpeg":
        # Already a JPEG, the smallest form in which it could travel. Headers may precede it.
        data = bytes(packet)
        if (start := data.find(_JPEG_START)) >= 0:
            position_s = None if packet.pts is None else float(packet.pts * packet.time_base)
            load = functools.partial(file_content, data[start:])
            yield SourceFrame(load, time.time(), None, position_s)
        return
    try:
        frames = packet.decode()
    except av.InvalidDataError:
        return
    for frame in frames:
        if isinstance(frame, av.VideoFrame):
            load_frame = functools.partial(VideoPicture, frame, scaler)
            yield SourceFrame(load_frame, time.time(), None, frame.time)
