"""Where a source's frames come from: pictures on disk, and the buffer of a live stream."""

import contextlib
import functools
import math
import os
import queue
import re
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from placerd.core.errors import PlacerdError
from placerd.pipeline.model.errors import InputError
from placerd.pipeline.model.picture_files import PICTURE_SUFFIXES, upright_size
from placerd.pipeline.protocol.codecs import Array

T = TypeVar("T")

MAX_PICTURE_BYTES = 64 << 20


class SourceError(PlacerdError):
    """A source gives no frames, or one frame cannot be read."""

    def __init__(self, message: str, fix: str | None = None) -> None:
        super().__init__(message)
        self.fix = fix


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


def is_picture_file(path: Path) -> bool:
    return path.suffix.lower() in PICTURE_SUFFIXES and not path.name.startswith(".")


def picture_frames(path: Path) -> Iterator[SourceFrame]:
    """One picture, or those of a folder and its subfolders, with 2.jpg before 10.jpg."""
    folder = path if path.is_dir() else path.parent
    paths = sorted(_find_pictures(path), key=_natural_order) if path.is_dir() else [path]
    if not paths:
        raise SourceError(f"{path} holds no pictures ({', '.join(PICTURE_SUFFIXES)})")
    for file in paths:
        name = os.fsencode(file.relative_to(folder)).decode(errors="replace")
        yield SourceFrame(functools.partial(_read_picture, file), time.time(), name)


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


def _find_pictures(folder: Path) -> Iterator[Path]:
    if not os.access(folder, os.R_OK | os.X_OK):
        raise SourceError(f"placerd's user may not read {folder}")
    seen = set()
    for parent, subfolders, names in os.walk(folder, followlinks=True):
        if (real := os.path.realpath(parent)) in seen:
            subfolders.clear()
            continue
        seen.add(real)
        # Thumbnails and resource forks, as macOS and Synology leave them.
        subfolders[:] = sorted(n for n in subfolders if not n.startswith((".", "@", "__MACOSX")))
        yield from filter(is_picture_file, (Path(parent, name) for name in names))


def _natural_order(path: Path) -> list[tuple[str, int]]:
    return [(text, int(digits or -1)) for text, digits in re.findall(r"(\D*)(\d*)", str(path))]


def _read_picture(path: Path) -> Content:
    try:
        if not path.is_file() or path.stat().st_size > MAX_PICTURE_BYTES:
            raise SourceError(f"it is gone, or is not a file of up to {MAX_PICTURE_BYTES >> 20} MB")
        return file_content(path.read_bytes())
    except OSError as error:
        raise SourceError(f"cannot read it: {error.strerror}") from error
