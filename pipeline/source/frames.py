"""A source's frames, whatever they come from, and the rate at which they are taken."""

import contextlib
import math
import queue
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TypeVar

from placerd.core.errors import PlacerdError
from placerd.pipeline.model.errors import InputError
from placerd.pipeline.model.picture_files import upright_size
from placerd.pipeline.protocol.codecs import Array

T = TypeVar("T")

MAX_PICTURE_BYTES = 64 << 20


class SourceError(PlacerdError):
    """A source gives no frames, or one frame cannot be read."""

    def __init__(self, message: str, fix: str | None = None) -> None:
        super().__init__(message)
        self.fix = fix


class NotReadyError(Exception):
    """A frame cannot be loaded yet, and will be offered again."""


@dataclass(frozen=True)
class Content:
    pixels: bytes | Array
    """A picture file, or height × width × RGB."""
    size: tuple[int, int]
    """Width and height of the upright original; `pixels` may have been scaled down."""


@dataclass(frozen=True)
class SourceFrame:
    load: Callable[[], Content]
    """Put off until the frame is wanted, since a live source may drop most of them."""
    time: float
    name: str | None = None
    position_s: float | None = None
    mark: bytes = b""
    """Tells a restarted source where to go on. A live frame has none."""


def file_content(file: bytes) -> Content:
    """Reads only the picture's header."""
    try:
        return Content(file, upright_size(file))
    except InputError as error:
        raise SourceError(str(error)) from error


def paced(frames: Iterable[SourceFrame], max_fps: float | None) -> Iterator[SourceFrame]:
    """Every frame, waiting as long as needed. A stall is not made up for with a burst."""
    due_s = time.monotonic()
    for frame in frames:
        yield frame
        if max_fps:
            now_s = time.monotonic()
            due_s = max(due_s + 1 / max_fps, now_s)
            time.sleep(due_s - now_s)


def thinned(
    frames: Iterable[SourceFrame],
    max_fps: float | None,
    clock: Callable[[], float] = time.monotonic,
) -> Iterator[SourceFrame]:
    """No more than `max_fps` of a stream that cannot wait. The others are not wanted, not lost."""
    due_s = -math.inf
    for frame in frames:
        if not max_fps:
            yield frame
        elif (now_s := clock()) >= due_s:
            # Half a period's credit keeps the mean rate when frames do not arrive on the beat.
            due_s = max(due_s, now_s - 0.5 / max_fps) + 1 / max_fps
            yield frame


def newest(frames: Iterable[T], on_drop: Callable[[], None]) -> Iterator[T]:
    """Read a live stream on a thread of its own, and keep only the latest unread frame."""
    slot: queue.SimpleQueue[T | Exception] = queue.SimpleQueue()
    abandoned = threading.Event()

    def read() -> None:
        try:
            for frame in frames:
                if abandoned.is_set():
                    return
                with contextlib.suppress(queue.Empty):
                    slot.get_nowait()
                    on_drop()
                slot.put(frame)
            slot.put(SourceError("the stream ended"))
        except Exception as error:
            slot.put(error)

    threading.Thread(target=read, name="reader", daemon=True).start()
    try:
        while not isinstance(item := slot.get(), Exception):
            yield item
        raise item
    finally:
        abandoned.set()
