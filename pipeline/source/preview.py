"""Keeps a source's latest picture with its result, and hands them to the live page on request."""

import contextlib
import logging
import socket
import threading
import time
from pathlib import Path
from typing import NamedTuple

import msgspec

from placerd.core.errors import PlacerdError
from placerd.pipeline.protocol.preview_messages import MAX_PREVIEW_BYTES, PreviewFrame
from placerd.pipeline.protocol.source_messages import SourceResult
from placerd.pipeline.source.frames import Content
from placerd.support.addresses import listen_locally

log = logging.getLogger(__name__)

TIMEOUT_S = 2.0


class _Shown(NamedTuple):
    serial: str
    content: Content
    outcome: SourceResult


class Preview:
    """Nothing is copied until someone asks, and the asker does the decoding and encoding."""

    def __init__(self, socket_path: str | None) -> None:
        """Without a path there is no page, and nothing is kept."""
        self._is_wanted = socket_path is not None
        self._latest: _Shown | None = None
        if socket_path is not None:
            path = Path(socket_path)
            threading.Thread(target=self._serve, args=(path,), name="preview", daemon=True).start()

    def show(self, content: Content, outcome: SourceResult) -> None:
        if self._is_wanted:
            self._latest = _Shown(str(time.monotonic_ns()), content, outcome)

    def _serve(self, path: Path) -> None:
        try:
            with listen_locally(path) as listener:
                while True:
                    with contextlib.suppress(OSError), listener.accept()[0] as connection:
                        self._answer(connection)
        except PlacerdError as error:
            log.warning("the page will show no pictures of this source: %s", error)

    def _answer(self, connection: socket.socket) -> None:
        connection.settimeout(TIMEOUT_S)
        known = connection.recv(64).strip()
        if (latest := self._latest) and latest.serial.encode() != known:
            connection.sendall(msgspec.msgpack.encode(_as_frame(latest)))


def _as_frame(shown: _Shown) -> PreviewFrame:
    pixels, outcome = shown.content.pixels, shown.outcome
    picture = pixels if isinstance(pixels, bytes) else pixels.tobytes()
    return PreviewFrame(
        serial=shown.serial,
        time=outcome.time,
        name=outcome.name,
        size=shown.content.size,
        result=outcome.result,
        error=outcome.error,
        picture=picture if len(picture) <= MAX_PREVIEW_BYTES else b"",
        shape=None if isinstance(pixels, bytes) else pixels.shape,
    )
