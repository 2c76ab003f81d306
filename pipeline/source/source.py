"""The built-in source: a process that reads frames and runs them through the daemon as a client.

It is a process of its own because video decoders and users' tasks can crash or hang.
"""

import collections
import itertools
import logging
import os
import signal
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from urllib.parse import unquote

from msgspec.structs import replace

from placerd.core.errors import PlacerdError
from placerd.pipeline.client import Client
from placerd.pipeline.client_errors import FrameError
from placerd.pipeline.model.picture_geometry import Size
from placerd.pipeline.protocol.codecs import Array, Tensors
from placerd.pipeline.protocol.source_messages import (
    SourceDropped,
    SourceEvent,
    SourceFailed,
    SourceResult,
    SourceSettings,
)
from placerd.pipeline.results import ResultReader
from placerd.pipeline.source.frames import (
    Content,
    SourceError,
    SourceFrame,
    is_picture_file,
    newest,
    paced,
    picture_frames,
    thinned,
)
from placerd.support.backoff import delays_s
from placerd.support.child import connect_to_parent
from placerd.support.uris import shown

log = logging.getLogger(__name__)

RETRY_DELAYS_S = (0.5, 30.0)


class Source:
    """Runs one source's frames through the model, and reports each outcome."""

    def __init__(self, settings: SourceSettings, send: Callable[[SourceEvent], None]) -> None:
        self._settings = settings
        self._send = send
        local = settings.uri.startswith("file://")
        self._uri = unquote(settings.uri.removeprefix("file://")) if local else settings.uri
        self._live = settings.is_live
        self._numbers = itertools.count()
        self._results = 0

    def run(self) -> None:
        """Until a file or folder is finished. After trouble, start again, with back-off."""
        delays = delays_s(*RETRY_DELAYS_S)
        while True:
            results_before = self._results
            try:
                self._run_once()
                return
            except PlacerdError as error:
                self._send(SourceFailed(str(error)))
            if self._results > results_before:
                if not (self._live or self._settings.loop):
                    # Starting again would publish the same results twice.
                    return
                delays = delays_s(*RETRY_DELAYS_S)
            time.sleep(next(delays))

    def _run_once(self) -> None:
        waiting: collections.deque[tuple[SourceResult, Size]] = collections.deque()
        # No timeout: while the worker is away a folder should wait, and a live source drops.
        with Client(self._settings.socket_path, timeout_s=None) as client:
            reader = ResultReader(client)
            frames = _loaded(self._frames(reader.input_size), waiting)
            for answer in client.stream(frames, return_errors=True):
                blank, size = waiting.popleft()
                self._send(_completed(blank, answer, size, reader))
                self._results += 1

    def _frames(self, model_size: Size) -> Iterable[tuple[int, SourceFrame]]:
        settings = self._settings
        if self._live:
            frames = thinned(self._read(model_size), settings.max_fps)
            numbered = ((next(self._numbers), frame) for frame in frames)
            return newest(numbered, on_drop=lambda: self._send(SourceDropped(1)))
        passes = itertools.count() if settings.loop else range(1)
        frames = paced(
            (frame for _ in passes for frame in self._read(model_size)), settings.max_fps
        )
        return ((next(self._numbers), frame) for frame in frames)

    def _read(self, model_size: Size) -> Iterator[SourceFrame]:
        uri = self._uri
        if "://" not in uri and not os.path.exists(uri):  # noqa: PTH110 (it never raises)
            raise SourceError(f"{uri} does not exist, or placerd's user may not reach it")
        if not self._live and (Path(uri).is_dir() or is_picture_file(Path(uri))):
            yield from picture_frames(Path(uri))
            return
        try:
            from placerd.pipeline.source.video import video_frames
        except ModuleNotFoundError as error:
            raise SourceError(
                f"{shown(uri)} needs PyAV. In placerd's source folder, run: pip install '.[video]'"
            ) from error
        yield from video_frames(uri, model_size)
        if self._live:
            raise SourceError(f"{shown(uri)} ended")


def _loaded(
    frames: Iterable[tuple[int, SourceFrame]], waiting: collections.deque[tuple[SourceResult, Size]]
) -> Iterator[bytes | Array]:
    """Each frame's pixels, after noting in `waiting` what its result will need."""
    for number, frame in frames:
        blank = SourceResult(
            frame=number, name=frame.name, time=frame.time, position_s=frame.position_s
        )
        try:
            content = frame.load()
        except SourceError as error:
            # An empty picture takes its turn, so that the error is published in order.
            blank, content = replace(blank, error=str(error)), Content(b"", (0, 0))
        waiting.append((blank, content.size))
        yield content.pixels


def _completed(
    blank: SourceResult, answer: Tensors | FrameError, size: Size, reader: ResultReader
) -> SourceResult:
    if isinstance(answer, FrameError):
        return replace(blank, error=blank.error or str(answer))
    try:
        return replace(blank, result=reader.read(answer, name=blank.name, size=size))
    except PlacerdError as error:
        return replace(blank, error=str(error))


def main() -> None:
    channel = connect_to_parent()
    Source(channel.receive(SourceSettings), channel.send).run()
    log.info("the source has finished")
    # A child that exits is restarted, and would read everything again.
    signal.pause()


if __name__ == "__main__":
    main()
