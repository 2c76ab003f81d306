"""A source's frames, whatever they come from, and the rate at which they are taken."""

import contextlib
import math
import queue
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Protocol, Self, TypeVar

import numpy as np
from PIL import Image

from placerd.core.errors import PlacerdError
from placerd.pipeline.model.errors import InputError
from placerd.pipeline.model.picture_files import open_picture, upright_size
from placerd.pipeline.model.picture_geometry import Size
from placerd.pipeline.protocol.codecs import Array
from placerd.pipeline.protocol.description import Preprocessing

T = TypeVar("T")

MAX_PICTURE_BYTES = 64 << 20
# Larger pictures are decoded only by the worker, which keeps a budget for their memory.
MAX_DECODED_PIXELS = 16_000_000


class SourceError(PlacerdError):
    """A source gives no frames, or one frame cannot be read."""

    def __init__(self, message: str, fix: str | None = None) -> None:
        super().__init__(message)
        self.fix = fix


class NotReadyError(Exception):
    """A frame cannot be loaded yet, and will be offered again."""


class FramePicture(Protocol):
    """What a frame shows. Nothing is converted until one of these is asked for."""

    def for_model(self, input_size: Size, preprocessing: Preprocessing) -> "Content":
        """What to send to a model."""

    def grey(self, size: Size) -> Array | None:
        """Its brightness, averaged down to that size. None if that cannot be had cheaply."""


@dataclass(frozen=True)
class Content:
    pixels: bytes | Array
    """A picture file, or height × width × RGB."""
    size: tuple[int, int]
    """Width and height of the upright original; `pixels` may have been scaled down."""

    def for_model(self, input_size: Size, preprocessing: Preprocessing) -> Self:
        return self

    def grey(self, size: Size) -> Array | None:
        if self.size[0] * self.size[1] > MAX_DECODED_PIXELS:
            return None
        pixels = self.pixels
        array = np.frombuffer(pixels, np.uint8) if isinstance(pixels, bytes) else pixels
        try:
            picture = open_picture(array, at_least=size, margin_ratio=0.5)
        except InputError:
            return None
        return np.asarray(picture.convert("L").resize(size, Image.Resampling.BOX))


@dataclass(frozen=True)
class SourceFrame:
    load: Callable[[], FramePicture]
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


def paced(
    frames: Iterable[SourceFrame], max_fps: float | None, *, burst_s: float = 0.0
) -> Iterator[SourceFrame]:
    """Every frame, waiting as long as needed. At most `burst_s` of a stall is made up for."""
    due_s = time.monotonic() - burst_s
    for frame in frames:
        yield frame
        if max_fps:
            now_s = time.monotonic()
            due_s = max(due_s + 1 / max_fps, now_s - burst_s)
            if due_s > now_s:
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
