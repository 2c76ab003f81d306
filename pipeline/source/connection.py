"""One connection to a camera: how each kind is opened, how long it may be silent, why it failed."""

import errno
import logging
import math
import time
from collections.abc import Iterator
from typing import Literal

import av
from av.container import InputContainer

from placerd.pipeline.protocol.source_messages import CameraSettings, is_camera
from placerd.pipeline.source.frames import SourceError, SourceFrame
from placerd.pipeline.source.video import frames_in, open_video, video_stream
from placerd.pipeline.source.video_scaling import Scaler
from placerd.support.uris import ADDRESS_FIX, shown

log = logging.getLogger(__name__)

# A camera that has gone away keeps its connection open, and may even go on sending sound.
MAX_SILENCE_S = 10.0

Way = Literal["v4l2", "tcp", "udp", "probed", "jpegs"]
"""How to open a camera. `jpegs` takes JPEGs from the bytes, whatever stands between them."""

# FFmpeg's names for the formats that `v4l2-ctl` lists.
_V4L2_FORMATS = {"mjpg": "mjpeg", "yuyv": "yuyv422", "uyvy": "uyvy422", "yu12": "yuv420p"}
# FFmpeg would spend dozens of frames on measuring the frame rate.
_NETWORK_OPTIONS = {"fpsprobesize": "0"}
# No other way of opening the camera would help with these.
_UNREACHABLE = (errno.ECONNREFUSED, errno.EHOSTUNREACH, errno.ENETUNREACH)
_DENIALS = (av.HTTPUnauthorizedError, av.HTTPForbiddenError, av.HTTPNotFoundError)


class NoPictureError(SourceError):
    """The camera may be there, but gave no picture when it was opened in this way."""


def ways_to_open(url: str) -> tuple[Way, ...]:
    """Best first."""
    if is_camera(url):
        return ("v4l2",)
    if url.startswith("rtsp://"):
        # UDP loses packets on Wi-Fi, which smears the picture until the next key frame.
        return ("tcp", "udp")
    # Many cameras, an ESP32 among them, break the rules for the parts of Motion JPEG.
    return ("probed", "jpegs") if url.startswith("http") else ("tcp",)


class CameraConnection:
    def __init__(self, url: str, way: Way, settings: CameraSettings) -> None:
        self._url = url
        self._way = way
        self._settings = settings
        self.frame_count = 0
        self.deadline_s = math.inf
        """When the next picture is due at the latest, while `frames` runs."""
        self.timed_out = False

    def frames(self) -> Iterator[SourceFrame]:
        """Connect, and give frames until the camera hangs up."""
        self.deadline_s = time.monotonic() + self._settings.first_frame_timeout_s
        connected = False
        try:
            with self._open() as container:
                connected = True
                yield from self._read(container)
        except av.FFmpegError as error:
            if isinstance(error, av.ExitError) or time.monotonic() > self.deadline_s:
                raise self._silence() from None
            # To FFmpeg, the end of an answer that has no Content-Length is an I/O error.
            if not (connected and error.errno == errno.EIO and self._url.startswith("http")):
                raise self._failure(error) from None
        finally:
            self.deadline_s = math.inf
        if not self.frame_count:
            raise NoPictureError(
                f"{shown(self._url)} gave no frames",
                "Use the address of the camera's stream or snapshot, not that of its web page.",
            )

    def _read(self, container: InputContainer) -> Iterator[SourceFrame]:
        video, scaler = video_stream(container, self._url), Scaler()
        if self._way == "v4l2":
            self._warn_of_other_size(video)
        # Every stream, since PyAV's own timeout starts again with each packet of sound.
        for packet in container.demux():
            for frame in frames_in(packet, scaler) if packet.stream.index == video.index else ():
                # Bytes of any other video look like the start of a JPEG now and then.
                if self.frame_count or self._way != "jpegs" or _can_load(frame):
                    self.frame_count += 1
                    self.deadline_s = math.inf
                    yield frame
                    self.deadline_s = time.monotonic() + MAX_SILENCE_S
            if time.monotonic() > self.deadline_s:
                raise self._silence()

    def _open(self) -> InputContainer:
        demuxer, options = {
            "v4l2": ("v4l2", self._v4l2_options()),
            "tcp": (None, _NETWORK_OPTIONS | {"rtsp_transport": "tcp"}),
            "udp": (None, _NETWORK_OPTIONS | {"rtsp_transport": "udp+udp_multicast"}),
            "probed": (None, _NETWORK_OPTIONS),
            "jpegs": ("mjpeg", _NETWORK_OPTIONS | {"analyzeduration": "1"}),
        }[self._way]
        timeouts_s = (self._settings.first_frame_timeout_s, MAX_SILENCE_S)
        return open_video(self._url, demuxer, dict(options), timeouts_s)

    def _failure(self, error: av.FFmpegError) -> SourceError:
        is_final = self.frame_count or error.errno in _UNREACHABLE or isinstance(error, _DENIALS)
        kind = SourceError if is_final else NoPictureError
        return kind(f"cannot read {shown(self._url)}: {error.strerror}", self._fix(error))

    def _v4l2_options(self) -> dict[str, str]:
        name = (self._settings.camera_format or "").lower()
        options = {
            "input_format": _V4L2_FORMATS.get(name, name),
            "video_size": self._settings.camera_size,
        }
        return {key: value for key, value in options.items() if value}

    def _warn_of_other_size(self, video: av.VideoStream) -> None:
        """A driver does not refuse a size that it lacks: it takes the nearest."""
        wanted, size = self._settings.camera_size, f"{video.width}x{video.height}"
        if wanted and wanted != size:
            log.warning("%s gives %s, not the camera_size %s", self._url, size, wanted)

    def _silence(self) -> SourceError:
        self.timed_out = True
        if self.frame_count:
            return SourceError(
                f"{shown(self._url)} fell silent: no picture for {MAX_SILENCE_S:g} s",
                "Check the camera's power and its connection.",
            )
        return NoPictureError(
            f"{shown(self._url)} gave no picture in {self._settings.first_frame_timeout_s:g} s",
            "Check that the camera is on. If it is slow to start, raise "
            "source.first_frame_timeout_s.",
        )

    def _fix(self, error: av.FFmpegError) -> str:
        if self._way == "v4l2":
            if error.errno in (errno.EACCES, errno.EPERM):
                return "Run: sudo placerd install --camera"
            if error.errno == errno.EBUSY:
                return "Stop the other program that is using the camera."
            return (
                "Set source.camera_format and source.camera_size to a pair that this lists: "
                f"v4l2-ctl --list-formats-ext -d {self._url}"
            )
        if isinstance(error, av.HTTPUnauthorizedError | av.HTTPForbiddenError):
            return f"Check the user and the password in source.uri. {ADDRESS_FIX}"
        fix = "Check that the camera is on, and check source.uri."
        is_mistyped = isinstance(error, av.ProtocolNotFoundError) or error.errno == errno.EINVAL
        return f"{fix} {ADDRESS_FIX}" if is_mistyped else fix


def _can_load(frame: SourceFrame) -> bool:
    try:
        frame.load()
    except SourceError:
        return False
    return True
