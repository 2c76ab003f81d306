"""One connection to a camera: how each kind is opened, how long it may be silent, why it failed."""

import errno
import logging
import time
from collections.abc import Iterator

import av
from av.container import InputContainer

from placerd.pipeline.model.picture_geometry import Size
from placerd.pipeline.protocol.source_messages import CameraSettings, is_camera
from placerd.pipeline.source.frames import SourceError, SourceFrame
from placerd.pipeline.source.video import frames_in, open_video, video_stream
from placerd.support.uris import ADDRESS_FIX, shown

log = logging.getLogger(__name__)

# A camera that has gone away keeps its connection open, and may even go on sending sound.
MAX_SILENCE_S = 10.0

# FFmpeg's names for the formats that `v4l2-ctl` lists.
_V4L2_FORMATS = {"mjpg": "mjpeg", "yuyv": "yuyv422", "uyvy": "uyvy422", "yu12": "yuv420p"}
# FFmpeg would spend dozens of frames on measuring the frame rate.
_NETWORK_OPTIONS = {"fpsprobesize": "0"}
_REFUSALS = (errno.EPROTONOSUPPORT, errno.EIO)


class CameraConnection:
    def __init__(self, url: str, settings: CameraSettings) -> None:
        self._url = url
        self._settings = settings
        self.frame_count = 0

    def frames(self, model_size: Size) -> Iterator[SourceFrame]:
        """Connect, and give frames until the camera hangs up."""
        deadline_s = time.monotonic() + self._settings.first_frame_timeout_s
        connected = False
        try:
            with self._open() as container:
                connected = True
                video = video_stream(container, self._url)
                if is_camera(self._url):
                    self._warn_of_other_size(video)
                # Every stream, since PyAV's own timeout starts again with each packet of sound.
                for packet in container.demux():
                    if packet.stream.index == video.index:
                        for frame in frames_in(packet, model_size):
                            self.frame_count += 1
                            yield frame
                            deadline_s = time.monotonic() + MAX_SILENCE_S
                    if time.monotonic() > deadline_s:
                        raise self._silence()
        except av.FFmpegError as error:
            if isinstance(error, av.ExitError) or time.monotonic() > deadline_s:
                raise self._silence() from None
            # To FFmpeg, the end of an answer that has no Content-Length is an I/O error.
            if not (connected and error.errno == errno.EIO and self._url.startswith("http")):
                message = f"cannot read {shown(self._url)}: {error.strerror}"
                raise SourceError(message, self._fix(error)) from None
        if not self.frame_count:
            raise SourceError(
                f"{shown(self._url)} gave no frames",
                "Use the address of the camera's stream or snapshot, not that of its web page.",
            )

    def _open(self) -> InputContainer:
        if is_camera(self._url):
            return self._open_as("v4l2", **self._v4l2_options())
        try:
            # RTSP over UDP loses packets on Wi-Fi, which smears the picture until a key frame.
            return self._open_as(None, rtsp_transport="tcp", **_NETWORK_OPTIONS)
        except av.FFmpegError as error:
            refused = isinstance(error, av.InvalidDataError) or error.errno in _REFUSALS
            if refused and self._url.startswith("rtsp://"):
                return self._open_as(None, rtsp_transport="udp", **_NETWORK_OPTIONS)
            if refused and self._url.startswith("http"):
                # Motion JPEG that breaks the rules for its parts, as an ESP32's does.
                return self._open_as("mjpeg", analyzeduration="1", **_NETWORK_OPTIONS)
            raise

    def _open_as(self, demuxer: str | None, **options: str) -> InputContainer:
        timeouts_s = (self._settings.first_frame_timeout_s, MAX_SILENCE_S)
        return open_video(self._url, demuxer, options, timeouts_s)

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
        if self.frame_count:
            return SourceError(
                f"{shown(self._url)} fell silent: no picture for {MAX_SILENCE_S:g} s",
                "Check the camera's power and its connection.",
            )
        return SourceError(
            f"{shown(self._url)} gave no picture in {self._settings.first_frame_timeout_s:g} s",
            "Check that the camera is on. If it is slow to start, raise "
            "source.first_frame_timeout_s.",
        )

    def _fix(self, error: av.FFmpegError) -> str:
        if is_camera(self._url):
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
        return f"Check that the camera is on, and check source.uri. {ADDRESS_FIX}"
