"""Frames from a live camera: a V4L2 device, a network stream, or a snapshot address.

A snapshot address is an HTTP address that gives one picture each time it is asked.
"""

import os
import re
import time
from collections.abc import Iterator
from urllib.parse import unquote

from placerd.pipeline.model.picture_geometry import Size
from placerd.pipeline.protocol.source_messages import SourceSettings, is_camera
from placerd.pipeline.source.frames import SourceError, SourceFrame, thinned
from placerd.support.uris import ADDRESS_FIX, read_address, shown

DEFAULT_SNAPSHOT_FPS = 2.0


def camera_frames(settings: SourceSettings, model_size: Size) -> Iterator[SourceFrame]:
    """No more than `max_fps` a second, until the camera fails. That raises SourceError."""
    url = _url(settings.uri)
    try:
        from placerd.pipeline.source.connection import CameraConnection
    except ModuleNotFoundError as error:
        raise SourceError(
            f"{shown(url)} needs PyAV. In placerd's source folder, run: pip install '.[video]'"
        ) from error
    while True:
        next_snapshot_s = time.monotonic() + 1 / (settings.max_fps or DEFAULT_SNAPSHOT_FPS)
        connection = CameraConnection(url, settings.camera)
        yield from thinned(connection.frames(model_size), settings.max_fps)
        if not (url.startswith("http") and connection.frame_count == 1):
            raise SourceError(f"{shown(url)} ended")
        time.sleep(max(0, next_snapshot_s - time.monotonic()))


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
