"""Fetches the sources' latest pictures while someone looks, and makes them small enough to send."""

import asyncio
import contextlib
import io
import time
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from msgspec import Struct

from placerd.core.errors import PlacerdError
from placerd.pipeline.model.picture_files import decoding_bytes, open_picture
from placerd.pipeline.protocol.preview_messages import PreviewFrame, preview_socket

MAX_SIDE = 960
JPEG_QUALITY = 75
# A camera's own JPEG is sent as it is, up to this size.
MAX_UNCHANGED_BYTES = 192 << 10
MAX_DECODING_BYTES = 48 << 20
# Pictures are renewed as often as this share of one core allows, however many there are.
CPU_SHARE = 0.015
MIN_PERIOD_S = 0.4
# The page waits this long for new pictures. A source that takes longer is shown as it last was.
MAX_WAIT_S = 0.2
FETCH_TIMEOUT_S = 3.0


class PagePicture(Struct, frozen=True, kw_only=True):
    serial: str
    time: float
    name: str | None
    size: tuple[int, int]
    result: Any
    error: str | None
    jpeg: bytes | None
    """None if the picture cannot be shown."""


@dataclass
class _Feed:
    latest: PagePicture | None = None
    due_s: float = 0.0
    renewal: asyncio.Task[None] | None = None


class Previews:
    def __init__(self, runtime_dir: Path) -> None:
        self._runtime_dir = runtime_dir
        self._feeds: dict[str, _Feed] = {}

    async def latest(self, sources: Collection[str]) -> dict[str, PagePicture]:
        feeds = self._feeds = {name: self._feeds.get(name) or _Feed() for name in sources}
        started = []
        for name, feed in feeds.items():
            if time.monotonic() >= feed.due_s and (feed.renewal is None or feed.renewal.done()):
                feed.renewal = asyncio.create_task(self._renew(name, feed))
                started.append(feed.renewal)
        if started:
            await asyncio.wait(started, timeout=MAX_WAIT_S)
        return {name: feed.latest for name, feed in feeds.items() if feed.latest}

    async def _renew(self, name: str, feed: _Feed) -> None:
        path, known = preview_socket(self._runtime_dir, name), feed.latest
        cpu_s = 0.0
        # A source that is down has no socket, and one that dies may leave a message cut short.
        with contextlib.suppress(OSError, msgspec.DecodeError):
            if message := await _fetch(path, known.serial if known else ""):
                feed.latest, cpu_s = await asyncio.to_thread(_prepare, message)
        feed.due_s = time.monotonic() + max(MIN_PERIOD_S, cpu_s * len(self._feeds) / CPU_SHARE)


async def _fetch(path: Path, known_serial: str) -> bytes:
    async with asyncio.timeout(FETCH_TIMEOUT_S):
        reader, writer = await asyncio.open_unix_connection(path)
        with contextlib.closing(writer):
            writer.write(f"{known_serial}\n".encode())
            return await reader.read()


def _prepare(message: bytes) -> tuple[PagePicture, float]:
    """Also returns the CPU time that it took."""
    started_s = time.thread_time()
    frame = msgspec.msgpack.decode(message, type=PreviewFrame)
    picture = PagePicture(
        serial=frame.serial,
        time=frame.time,
        name=frame.name,
        size=frame.size,
        result=frame.result,
        error=frame.error,
        jpeg=small_jpeg(frame.picture, frame.shape),
    )
    return picture, time.thread_time() - started_s


def small_jpeg(content: bytes, shape: tuple[int, ...] | None = None) -> bytes | None:
    """From a picture file, or from RGB pixels of that shape. None if it is unreadable or huge."""
    if shape is None and content.startswith(b"\xff\xd8") and len(content) <= MAX_UNCHANGED_BYTES:
        return content
    # Decoding keeps twice the size that is asked for, and here the shorter side decides.
    at_least = (MAX_SIDE // 6,) * 2
    try:
        array = np.frombuffer(content, np.uint8).reshape(shape or -1)
        if decoding_bytes(array, at_least=at_least) > MAX_DECODING_BYTES:
            return None
        picture = open_picture(array, at_least=at_least)
    except (PlacerdError, ValueError):
        return None
    if (factor := -(-max(picture.size) // MAX_SIDE)) > 1:
        picture = picture.reduce(factor)
    file = io.BytesIO()
    picture.save(file, "JPEG", quality=JPEG_QUALITY)
    return file.getvalue()
