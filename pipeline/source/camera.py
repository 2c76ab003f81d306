"""Frames from a live camera: a V4L2 device, a network stream, or a snapshot address.

A snapshot address is an HTTP address that gives one picture each time it is asked.
"""

import os
import re
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING
from urllib.parse import unquote

from placerd.pipeline.protocol.source_messages import SourceSettings, is_camera
from placerd.pipeline.source.frames import SourceError, SourceFrame, paced, thinned
from placerd.support.uris import ADDRESS_FIX, read_address, shown

if TYPE_CHECKING:
    from placerd.pipeline.source.connection import CameraConnection

DEFAULT_SNAPSHOT_FPS = 2.0
# A stream that floods is read no faster than this, or than twice its `max_fps`, so that decoding
# it leaves time for the other sources. It may catch up on a stall of some seconds at full speed.
MAX_READ_FPS = 120.0
CATCH_UP_S = 3.0
# FFmpeg's timeouts do not reach a read that blocks in a driver, in a decoder or in a name's lookup.
HANG_AFTER_DEADLINE_S = 3.0


class Camera:
    def __init__(self, settings: SourceSettings) -> None:
        self._settings = settings
        self._connection: CameraConnection | None = None
        self._way = 0

    @property
    def hangs(self) -> bool:
        """Whether a read has outlived its timeout. Only ending the process frees the camera."""
        connection, now_s = self._connection, time.monotonic()
        return connection is not None and now_s > connection.deadline_s + HANG_AFTER_DEADLINE_S

    def frames(self) -> Iterator[SourceFrame]:
        """No more than `max_fps` a second, until the camera fails. That raises SourceError."""
        url, max_fps = _url(self._settings.uri), self._settings.max_fps
        try:
            import placerd.pipeline.source.connection as av_camera
        except ModuleNotFoundError as error:
            raise SourceError(
                f"{shown(url)} needs PyAV. In placerd's source folder, run: pip install '.[video]'"
            ) from error
        ways = av_camera.ways_to_open(url)
        read_fps = max(MAX_READ_FPS, 2 * (max_fps or 0))
        snapshot_s = time.monotonic()
        while True:
            way, self._way = self._way, 0
            connection = av_camera.CameraConnection(url, ways[way], self._settings.camera)
            self._connection = connection
            try:
                yield from thinned(
                    paced(connection.frames(), read_fps, burst_s=CATCH_UP_S), max_fps
                )
            except av_camera.NoPictureError:
                self._way = (way + 1) % len(ways)
                # After a long wait, the status must first say that the camera is down.
                if connection.timed_out or not self._way:
                    raise
                continue
            if not (url.startswith("http") and connection.frame_count == 1):
                raise SourceError(
                    f"{shown(url)} ended", "If that goes on, check the camera and its connection."
                )
            self._way = way
            now_s = time.monotonic()
            snapshot_s = max(snapshot_s + 1 / (max_fps or DEFAULT_SNAPSHOT_FPS), now_s)
            time.sleep(snapshot_s - now_s)


def _url(uri: str) -> str:
    """What FFmpeg is to open."""
    if is_camera(uri):
        device = unquote(uri.removeprefix("file://")) if uri.startswith("file://") else uri
        if not os.path.exists(device):  # noqa: PTH110 (it never raises)
            raise SourceError(
                f"{device} does not exist, or placerd's user may not reach it",
                "Plug the camera in, and run: sudo placerd install --camera",
            )
        return device
    if address := read_address(uri):
        # FFmpeg takes `%23d….jpg` for numbered files, unless something follows. This is not sent.
        numbered = address.scheme.startswith("http") and re.search(r"%\d*d", address.url)
        return f"{address.url}#" if numbered else address.url
    raise SourceError(f"source.uri ({shown(uri)}) is a mistyped address", ADDRESS_FIX)
