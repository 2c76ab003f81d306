"""The built-in source: a process that reads frames and runs them through the daemon as a client.

It is a process of its own because video decoders and users' tasks can crash or hang. It announces
each step, so that the control process can tell its successor where to go on and what to pass over.
"""

import collections
import functools
import itertools
import logging
import math
import os
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from msgspec.structs import replace

from placerd.core.errors import PlacerdError
from placerd.pipeline.client import Client
from placerd.pipeline.client_errors import FrameError
from placerd.pipeline.client_session import Answer
from placerd.pipeline.model.picture_formats import ANIMATION_SUFFIXES
from placerd.pipeline.model.picture_geometry import Size
from placerd.pipeline.protocol.codecs import Array
from placerd.pipeline.protocol.description import Preprocessing
from placerd.pipeline.protocol.source_messages import (
    SourceAlive,
    SourceDropped,
    SourceEvent,
    SourceFailed,
    SourceFinished,
    SourceForgot,
    SourceResult,
    SourceSettings,
    SourceStep,
    SourceStill,
    StepKind,
)
from placerd.pipeline.protocol.source_progress import SourceProgress
from placerd.pipeline.results import ResultReader
from placerd.pipeline.source.camera import Camera
from placerd.pipeline.source.folder import is_picture_file, picture_frames
from placerd.pipeline.source.frames import (
    Content,
    FramePicture,
    NotReadyError,
    SourceError,
    SourceFrame,
    newest,
    paced,
)
from placerd.pipeline.source.preview import Preview
from placerd.pipeline.source.scene import Scene, SceneTime
from placerd.pipeline.source.video_resume import DamagedVideoError, resumed_video
from placerd.pipeline.source.watch import Watch
from placerd.support.backoff import delays_s
from placerd.support.child import connect_to_parent
from placerd.support.periodic import Periodic
from placerd.support.uris import ADDRESS_FIX, is_address, shown

log = logging.getLogger(__name__)

RETRY_DELAYS_S = (0.5, 30.0)
ALIVE_PERIOD_S = 1.0
# After a crash, this many frames go one at a time, so that another crash shows whose fault it is.
FRAMES_ALONE = 32
# A video's frames are kept whole while they are with the model, in case it is swapped: this many,
# or as many as have these pixels.
MIN_KEPT_ORIGINALS = 12
MAX_KEPT_PIXELS = 48_000_000
SHRUNK_FOR_ANOTHER = "the frame had been shrunk for the model that was swapped out"


_Fit = tuple[Size, Preprocessing]
"""What a model wants of a picture."""


class _Pending(NamedTuple):
    """A frame that is with the model, and what its result will need."""

    blank: SourceResult
    content: Content
    mark: bytes
    moment: SceneTime
    fit: _Fit | None
    """What `content` was shrunk for, if it was."""
    original: FramePicture | None


class Source:
    """Runs one source's frames through the model, and reports each outcome."""

    def __init__(
        self,
        settings: SourceSettings,
        progress: SourceProgress,
        send: Callable[[SourceEvent], None],
    ) -> None:
        self._settings = settings
        self._progress = progress
        self._progress_lock = threading.Lock()
        self._send = send
        local = settings.uri.startswith("file://")
        self._uri = unquote(settings.uri.removeprefix("file://")) if local else settings.uri
        self._numbers = itertools.count(progress.next_frame)
        self._pending: collections.deque[_Pending] = collections.deque()
        self._alone = False
        self._camera = Camera(settings)
        self._scene = Scene(settings, send)
        self._preview = Preview(settings.preview_socket)

    def tick(self, _now_s: float) -> None:
        """For a timer's thread."""
        self._send(SourceAlive(self._camera.hangs))
        self._scene.tick()

    def run(self) -> None:
        """Until a file or folder is finished. After trouble, go on from there, with back-off."""
        delays = delays_s(*RETRY_DELAYS_S)
        while not self._progress.finished:
            first_frame = self._progress.next_frame
            try:
                self._run_once()
            except PlacerdError as error:
                fix = error.fix if isinstance(error, SourceError) else None
                self._send(SourceFailed(str(error), fix))
                if self._progress.next_frame > first_frame:
                    delays = delays_s(*RETRY_DELAYS_S)
                if isinstance(error, DamagedVideoError):
                    if not self._settings.loop:
                        return
                    self._progress.mark = b""
                time.sleep(next(delays))
            else:
                self._progress.finished = True
        self._send(SourceFinished())

    def _run_once(self) -> None:
        self._pending.clear()
        if not self._settings.is_live:
            self._numbers = itertools.count(self._progress.next_frame)
        self._announce("start")
        # No timeout: while the worker is away a folder should wait, and a live source drops.
        with Client(
            self._settings.socket_path, timeout_s=None, model=self._settings.model
        ) as client:
            reader = ResultReader(client, **self._settings.limits)
            self._scene.begin(reader.description)
            self._announce("open")
            pictures = self._loaded(self._frames(), reader)
            self._alone = self._progress.crashed and not self._settings.is_live
            for picture in itertools.islice(pictures, FRAMES_ALONE if self._alone else 0):
                self._report([picture], client, reader)
            self._alone = self._progress.crashed = False
            self._report(pictures, client, reader)

    def _announce(self, kind: StepKind, mark: bytes = b"") -> None:
        self._send(SourceStep(kind, mark, self._alone))

    def _loaded(
        self, frames: Iterable[SourceFrame], reader: ResultReader
    ) -> Iterator[bytes | Array]:
        """The pixels of each frame that the model should see, after noting it as pending."""
        for frame in frames:
            self._announce("read", frame.mark)
            moment = self._scene.advance(frame.position_s)
            # An empty picture takes a bad frame's turn, so that its error is published in order.
            content, error = Content(b"", (0, 0)), self._progress.deadly.get(frame.mark)
            fit, original = None, None
            try:
                if not error:
                    picture = frame.load()
                    if not self._scene.is_worth_a_look(picture, moment):
                        self._skip(frame)
                        continue
                    wanted = _fit(reader)
                    if (content := picture.for_model(*wanted)) is not picture:
                        is_kept = len(self._pending) < _kept_originals(content)
                        fit, original = wanted, picture if is_kept else None
            except SourceError as failure:
                error = str(failure)
            except NotReadyError:
                self._announce("open")
                continue
            blank = SourceResult(
                source=self._settings.name,
                model=self._settings.model,
                frame=next(self._numbers),
                name=frame.name,
                time=frame.time,
                position_s=frame.position_s,
                error=error,
            )
            self._pending.append(_Pending(blank, content, frame.mark, moment, fit, original))
            self._announce("model")
            yield content.pixels

    def _skip(self, frame: SourceFrame) -> None:
        watched = self._settings.is_watched
        with self._progress_lock:
            # To go on from here would lose the earlier frames that are still with the model.
            mark = frame.mark if watched or not self._pending else b""
            if mark:
                self._progress.note_done(mark, watched=watched)
        self._send(SourceStill(mark))

    def _report(
        self, pictures: Iterable[bytes | Array], client: Client, reader: ResultReader
    ) -> None:
        for answer in _answers(pictures, client, reader):
            blank, content, mark, moment, fit, original = self._pending[0]
            last_answer = answer
            # A model that was swapped in may have answered a picture that was made for the old one.
            if fit and fit != _fit(reader):
                if original:
                    content = original.for_model(*_fit(reader))
                    (last_answer,) = _answers([content.pixels], client, reader)
                else:
                    blank = replace(blank, error=SHRUNK_FOR_ANOTHER)
            self._announce("task", mark)  # It has a time limit, so no wait for the model follows.
            outcome = _completed(blank, last_answer, content, reader)
            if outcome.error is None:
                # First, because a result may turn the source `online`, with whatever count stands.
                self._scene.note_result(outcome.result, moment, reader.description)
            self._send(outcome)
            with self._progress_lock:
                self._progress.note_result(blank.frame, mark, watched=self._settings.is_watched)
                self._pending.popleft()
            self._preview.show(content, outcome)

    def _frames(self) -> Iterator[SourceFrame]:
        if self._settings.is_live:
            return newest(self._camera.frames(), self._drop)
        return paced(self._stored(), self._settings.max_fps)

    def _drop(self) -> None:
        next(self._numbers)
        self._send(SourceDropped(1))

    def _stored(self) -> Iterator[SourceFrame]:
        settings, path = self._settings, Path(self._uri)
        if not os.path.exists(path):  # noqa: PTH110 (it never raises)
            raise SourceError(
                f"{shown(self._uri)} does not exist, or placerd's user may not reach it",
                f"It looks like a mistyped address. {ADDRESS_FIX}"
                if is_address(self._uri)
                else None,
            )
        is_animation = path.suffix.lower() in ANIMATION_SUFFIXES
        has_pictures = path.is_dir() or (is_picture_file(path) and not is_animation)
        if settings.watch:
            if not has_pictures:
                raise SourceError(f"{path} is no folder or picture", fix="Unset source.watch.")
            yield from Watch(path, known=self._taken_marks, report=self._note_watch).frames()
        after = self._progress.mark
        for _ in itertools.count() if settings.loop else range(1):
            if has_pictures:
                self._announce("list")
                yield from picture_frames(path, after=after)
            else:
                yield from resumed_video(
                    self._uri,
                    after=after,
                    deadly=self._progress.deadly,
                    on_packet=functools.partial(self._announce, "read"),
                )
                self._announce("open")
            after = b""

    def _taken_marks(self) -> bytes:
        with self._progress_lock:
            return b"".join([self._progress.watched, *(each.mark for each in self._pending)])

    def _note_watch(self, event: SourceStep | SourceForgot) -> None:
        self._send(event)
        if isinstance(event, SourceForgot):
            with self._progress_lock:
                self._progress.forget(event.marks)


def _kept_originals(content: Content) -> int:
    return max(MIN_KEPT_ORIGINALS, MAX_KEPT_PIXELS // math.prod(content.size))


def _fit(reader: ResultReader) -> _Fit:
    return reader.input_size, reader.description.preprocessing


def _answers(
    pictures: Iterable[bytes | Array], client: Client, reader: ResultReader
) -> Iterator[Answer]:
    """Each comes once `reader` can read it without asking the node."""
    for answer in client.stream(pictures, return_errors=True):
        try:
            if not isinstance(answer, FrameError):
                reader.follow(answer)
        except PlacerdError as error:
            yield FrameError(str(error))
        else:
            yield answer


def _completed(
    blank: SourceResult, answer: Answer, content: Content, reader: ResultReader
) -> SourceResult:
    if blank.error:
        return blank
    if isinstance(answer, FrameError):
        return replace(blank, error=str(answer))
    try:
        return replace(blank, result=reader.read(answer, name=blank.name, size=content.size))
    except PlacerdError as error:
        return replace(blank, error=str(error))


def main() -> None:
    channel = connect_to_parent()
    settings, progress = channel.receive(SourceSettings), channel.receive(SourceProgress)
    source = Source(settings, progress, channel.send)
    Periodic("alive", ALIVE_PERIOD_S, source.tick).start()
    source.run()
    log.info("the source has finished: %s", settings.name)
    # A child that exits is taken to have crashed.
    signal.pause()


if __name__ == "__main__":
    main()
