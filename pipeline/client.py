"""The way in for frames. Needs only NumPy and the standard library."""

import functools
import json
import os
import threading
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from typing import Any, Literal, Self, overload

import numpy as np

from placerd.pipeline.client_errors import FrameError, FrameTimeoutError, UnavailableError
from placerd.pipeline.client_session import Answer, Outputs, Session
from placerd.pipeline.protocol.wire_arrays import DESCRIPTION, PICTURE

DEFAULT_SOCKET = "/run/placerd/placerd.sock"
MAX_IDLE_SESSIONS = 8

Frame = Mapping[str, np.ndarray[Any, Any]] | bytes | bytearray | memoryview | np.ndarray[Any, Any]
"""The model's inputs by name, or a picture: a JPEG or PNG file's bytes, or H×W×3 uint8 RGB."""


class Client:
    """Runs frames through a model of the placerd daemon on this machine.

    `model` is a name from the config's `models`. None means `default`, or the only model.
    Threads and forked processes may share one client. A frame is kept until it is answered, and
    sent again if the daemon or its worker restarts. `timeout_s` is per frame; None waits for ever.
    A client that is dropped without `close` hangs up when it is collected.
    """

    def __init__(
        self,
        path: str | os.PathLike[str] = DEFAULT_SOCKET,
        *,
        timeout_s: float | None = 60.0,
        model: str | None = None,
    ) -> None:
        if timeout_s is not None and not timeout_s > 0:
            raise ValueError(f"timeout_s must be positive or None, not {timeout_s}")
        if not isinstance(model, str | None):
            raise TypeError(f"model must be a name or None, not {_describe(model)}")
        self.model = model
        self._new_session = functools.partial(Session, os.fspath(path), timeout_s, model=model)
        self._lock = threading.Lock()
        self._closed = False
        self._pid = os.getpid()
        # Each call in progress has a session to itself, so no caller waits on another's order.
        self._idle = [self._new_session(connect_now=True)]
        self._busy: set[Session] = set()
        weakref.finalize(self, _close_all, self._idle).atexit = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def infer(self, frame: Frame) -> Outputs:
        """The model's outputs for one frame."""
        return self._ask(lambda session: _submit(session, frame))

    def describe(self, revision: str | None = None) -> dict[str, Any]:
        """What the model takes and gives: its `inputs`, `outputs`, `task` and `labels`.

        A reload may swap the model. With the `revision` of some outputs, this describes the model
        that made them.
        """
        request = {"type": "describe", "model": self.model, "revision": revision}
        description: dict[str, Any] = self._ask_for_json(request)
        labels = {int(number): label for number, label in description["labels"].items()}
        return description | {"labels": labels}

    def models(self) -> list[str]:
        """The names of the node's models, in the order of its config."""
        return list(self._ask_for_json({"type": "models"}))

    def _ask_for_json(self, request: Mapping[str, Any]) -> Any:
        answer = self._ask(lambda session: session.request(request))
        return json.loads(answer[DESCRIPTION].tobytes())

    def _ask(self, send: Callable[[Session], None]) -> Outputs:
        session = self._borrow()
        answer = None
        try:
            send(session)
            answer = session.next_answer()
        finally:
            # Hanging up tells the worker to forget a frame that nobody waits for any more.
            abandoned = answer is None or isinstance(answer, FrameTimeoutError)
            # A frame that was refused from its header may not have left yet.
            self._give_back(session, reusable=not (abandoned or session.is_sending))
        assert answer is not None
        return _outputs(answer)

    @overload
    def stream(
        self, frames: Iterable[Frame], *, return_errors: Literal[False] = False
    ) -> Iterator[Outputs]: ...

    @overload
    def stream(self, frames: Iterable[Frame], *, return_errors: bool) -> Iterator[Answer]: ...

    def stream(self, frames: Iterable[Frame], *, return_errors: bool = False) -> Iterator[Answer]:
        """The outputs for each frame, in order, with several frames under way at once.

        `frames` is read on another thread, and only as fast as the cluster takes them. A frame
        that fails raises `FrameError` in its turn, after which the same iterator carries on.
        With `return_errors`, the error is yielded instead.
        """
        if isinstance(frames, Mapping | bytes | str):
            raise TypeError("stream() takes an iterable of frames; for one frame, use infer()")
        answers = self._answers(iter(frames))
        # A generator would be finished by the first error; a map is not.
        return answers if return_errors else map(_outputs, answers)

    def close(self) -> None:
        """Hang up. Calls in progress on other threads raise `UnavailableError`."""
        self._leave_parents_sessions()
        with self._lock:
            self._closed = True
            sessions = [*self._idle, *self._busy]
            self._idle.clear()
        _close_all(sessions)

    def _answers(self, frames: Iterator[Frame]) -> Generator[Answer, None, None]:
        session = self._borrow()
        try:
            session.read_in_background()
            name = "placerd-feeder"
            threading.Thread(target=_feed, args=(session, frames), name=name, daemon=True).start()
            while (answer := session.next_answer()) is not None:
                yield answer
        finally:
            self._give_back(session, reusable=False)

    def _leave_parents_sessions(self) -> None:
        """After a fork. Processes that shared a connection would get each other's results."""
        if self._pid != os.getpid():
            # Another of the parent's threads may have held the lock, or a busy session's.
            self._lock, self._busy = threading.Lock(), set()
            _close_all(self._idle)
            self._idle.clear()
            self._pid = os.getpid()

    def _borrow(self) -> Session:
        self._leave_parents_sessions()
        with self._lock:
            if self._closed:
                raise UnavailableError("the client is closed")
            session = self._idle.pop() if self._idle else self._new_session()
            self._busy.add(session)
            return session

    def _give_back(self, session: Session, *, reusable: bool) -> None:
        # No lock for a stream's session: the garbage collector may end a stream at any point.
        self._busy.discard(session)
        if reusable:
            with self._lock:
                if not self._closed and len(self._idle) < MAX_IDLE_SESSIONS:
                    self._idle.append(session)
                    return
        session.close()


def _close_all(sessions: list[Session]) -> None:
    for session in sessions:
        session.close()


def _feed(session: Session, frames: Iterator[Frame]) -> None:
    try:
        while session.wait_for_room():
            _submit(session, next(frames))
    except StopIteration:
        session.finish()
    except BaseException as error:
        session.finish(error)


def _submit(session: Session, frame: object) -> None:
    if isinstance(frame, Mapping):
        session.submit(frame)
    elif isinstance(frame, bytes | bytearray | memoryview):
        session.submit({PICTURE: np.frombuffer(bytes(frame), np.uint8)})
    elif isinstance(frame, np.ndarray) and frame.dtype == np.uint8 and frame.shape[2:] == (3,):
        session.submit({PICTURE: frame})
    else:
        session.reject(
            "a frame is a dict of arrays by input name, the bytes of a JPEG or PNG file, "
            f"or an H×W×3 uint8 array; got {_describe(frame)}"
        )


def _describe(frame: object) -> str:
    if isinstance(frame, np.ndarray):
        return f"a {frame.dtype} array of shape {frame.shape}"
    return f"a {type(frame).__name__}"


def _outputs(answer: Answer) -> Outputs:
    if isinstance(answer, FrameError):
        raise answer
    return answer
