"""One ordered run of frames from a client, which outlives any one connection to the worker."""

import contextlib
import itertools
import json
import math
import select
import socket
import threading
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from placerd.pipeline.client_errors import FrameError, FrameTimeoutError, UnavailableError
from placerd.pipeline.protocol import wire_arrays
from placerd.pipeline.protocol.wire import (
    SEND_BUFFER_BYTES,
    Inbox,
    Message,
    Outbox,
    WireError,
)
from placerd.pipeline.protocol.wire_arrays import Tensors

RECONNECT_DELAY_S = 0.1
# Locks and `poll` both refuse a timeout that is much longer.
MAX_WAIT_S = 86_400.0
# An input is kept until it is answered, and an answer until its turn. So these limits decide how
# far a fast route can run ahead of a slow one.
MAX_KEPT_FRAMES = 256
MAX_KEPT_BYTES = 128 << 20
MIN_KEPT_FRAMES = 3
# A caller this far behind with its results gains nothing from more frames being read.
MAX_UNREAD_ANSWERS = 4
# A frame that was running at this many deaths of the worker is sent alone, to see if it is why.
SUSPECT_AFTER_DEATHS = 2
GIVE_UP_AFTER_DEATHS = 5


class Outputs(Tensors):
    """A model's outputs, by name."""

    def __init__(self, tensors: Tensors, revision: str | None = None) -> None:
        super().__init__(tensors)
        self.revision = revision
        """Tells the model that made them from those that a reload swaps in before or after."""


Answer = Outputs | FrameError


@dataclass(slots=True)
class _Frame:
    header: bytes = b""
    body: bytes = b""
    kept_bytes: int = 0
    deadline_s: float = math.inf
    sent: bool = False
    started: bool = False
    deaths: int = 0
    answer: Answer | None = None


class Session:
    """The thread that waits for an answer works the socket itself, until `read_in_background`.

    From then on one thread may submit while another takes answers, and a third reads the socket.
    """

    def __init__(
        self,
        path: str,
        timeout_s: float | None,
        *,
        model: str | None = None,
        connect_now: bool = False,
    ) -> None:
        self._path = path
        # A type of its own, because release 0.1.0 would ignore the name and run its only model.
        self._kind = {"type": "frame"} if model is None else {"type": "named_frame", "model": model}
        self._timeout_s = math.inf if timeout_s is None else timeout_s
        self._socket = _connect(path) if connect_now else None
        self._inbox, self._outbox = Inbox(), Outbox()
        lock = threading.RLock()
        self._room, self._answered = threading.Condition(lock), threading.Condition(lock)
        self._lock = lock
        self._ids = itertools.count()
        self._frames: dict[int, _Frame] = {}
        self._frames_ahead = 1
        self._delay_reason: str | None = None
        self._finished = False
        self._source_error: BaseException | None = None
        self._failure: str | None = None
        self._alarm, self._bell = socket.socketpair()
        self._bell.setblocking(False)
        self._has_reader = self._is_polling = False

    @property
    def is_sending(self) -> bool:
        return bool(self._outbox)

    def read_in_background(self) -> None:
        self._has_reader = True
        threading.Thread(target=self._run, name="placerd-client", daemon=True).start()

    def submit(self, tensors: Mapping[str, Any]) -> None:
        try:
            layout, buffers = wire_arrays.pack(tensors)
        except WireError as error:
            self.reject(str(error))
            return
        # A copy, because a camera may reuse its buffer before the frame has to be sent again.
        body = b"".join(buffers)  # type: ignore[arg-type]
        self.request({**self._kind, "arrays": layout}, body)

    def request(self, fields: Mapping[str, Any], body: bytes = b"") -> None:
        frame_id = next(self._ids)
        header = json.dumps({**fields, "id": frame_id}).encode()
        with self._lock:
            deadline_s = time.monotonic() + self._timeout_s
            self._add(frame_id, _Frame(header, body, len(body), deadline_s))
            self._write()
            if self._outbox or not self._socket:
                self._wake()

    def reject(self, reason: str) -> None:
        """Let an error take a frame's turn."""
        self._add(next(self._ids), _Frame(answer=FrameError(reason)))

    def finish(self, error: BaseException | None = None) -> None:
        """No more frames will come. `error` is raised after the last answer."""
        with self._lock:
            self._finished, self._source_error = True, error
            self._answered.notify()

    def wait_for_room(self) -> bool:
        """Wait until the worker wants another frame. False once the session is over."""
        with self._lock:
            self._room.wait_for(lambda: self._failure or self._has_room())
            return not self._failure

    def next_answer(self) -> Answer | None:
        """The answer to the oldest frame, or None after the last."""
        with self._lock:
            self._answered.wait_for(lambda: self._frames or self._finished or self._failure)
            if self._frames:
                return self._take_oldest()
            if self._source_error:
                raise self._source_error
            if not self._finished:
                raise UnavailableError(self._failure)
            return None

    def close(self, reason: str = "the client is closed") -> None:
        with self._lock:
            self._failure = self._failure or reason
            self._room.notify()
            self._answered.notify()
            if self._is_polling:
                self._wake()
            else:
                self._close_sockets()

    def _add(self, frame_id: int, frame: _Frame) -> None:
        with self._lock:
            self._frames[frame_id] = frame
            if len(self._frames) == 1:
                self._answered.notify()

    def _has_room(self) -> bool:
        frames = self._frames.values()
        if (
            sum(not frame.started and frame.answer is None for frame in frames)
            >= self._frames_ahead
        ):
            return False
        if len(frames) < MIN_KEPT_FRAMES:
            return True
        unread = list(itertools.takewhile(lambda frame: frame.answer is not None, frames))
        return (
            len(unread) < MAX_UNREAD_ANSWERS
            and len(frames) < MAX_KEPT_FRAMES
            and sum(frame.kept_bytes for frame in frames) < MAX_KEPT_BYTES
        )

    def _take_oldest(self) -> Answer:
        frame_id, frame = next(iter(self._frames.items()))
        while frame.answer is None:
            if self._failure:
                raise UnavailableError(self._failure)
            left_s = frame.deadline_s - time.monotonic()
            if left_s > 0:
                wait = self._answered.wait if self._has_reader else self._take_turn
                wait(min(left_s, MAX_WAIT_S))
            else:
                reason = f": {self._delay_reason}" if self._delay_reason else ""
                frame.answer = FrameTimeoutError(f"no result within {self._timeout_s:g} s{reason}")
                self._wake()
        del self._frames[frame_id]
        self._offer_room()
        return frame.answer

    def _offer_room(self) -> None:
        if self._has_room():
            self._room.notify()

    def _wake(self) -> None:
        with self._lock, contextlib.suppress(OSError):
            self._bell.send(b"!")

    def _run(self) -> None:
        with self._lock:
            try:
                while not self._failure:
                    self._take_turn(MAX_WAIT_S)
            finally:
                self.close("the client's connection failed")

    def _take_turn(self, timeout_s: float) -> None:
        """Wait until there is something to do, and do it. The caller holds the lock, once."""
        try:
            self._exchange(*self._poll(timeout_s))
        except (WireError, ValueError, LookupError, TypeError) as error:
            self.close(f"cannot use the daemon at {self._path}: {error}")
        finally:
            if self._failure:
                self._close_sockets()

    def _poll(self, timeout_s: float) -> tuple[list[Message], bool]:
        """What has arrived, and whether the connection is lost. It frees the lock meanwhile."""
        self._is_polling = True
        poller = select.poll()
        poller.register(self._alarm, select.POLLIN)
        if self._socket:
            poller.register(self._socket, select.POLLIN | (select.POLLOUT if self._outbox else 0))
        elif self._frames:
            timeout_s = min(timeout_s, RECONNECT_DELAY_S)
        self._lock.release()
        try:
            ready = dict(poller.poll(1000 * timeout_s))
            if ready.pop(self._alarm.fileno(), None):
                self._alarm.recv(4096)
            return self._read() if ready else ([], False)
        finally:
            self._lock.acquire()
            self._is_polling = False

    def _close_sockets(self) -> None:
        for resource in filter(None, (self._socket, self._alarm, self._bell)):
            resource.close()

    def _exchange(self, messages: list[Message], lost: bool) -> None:
        for message in messages:
            self._receive(message)
        if lost:
            self._lose_connection()
        elif not self._socket and self._frames:
            self._reconnect()
        self._write()
        self._offer_room()

    def _reconnect(self) -> None:
        try:
            self._socket = _connect(self._path)
        except UnavailableError as error:
            self._delay_reason = str(error)
        else:
            self._delay_reason = "the daemon's worker is not answering"

    def _read(self) -> tuple[list[Message], bool]:
        """What has arrived, and whether the connection is lost."""
        assert self._socket
        messages: list[Message] = []
        try:
            while not messages or self._inbox.has_read_ahead:
                messages.append(self._inbox.read(self._socket))
        except OSError as error:
            return messages, not isinstance(error, BlockingIOError)
        return messages, False

    def _write(self) -> None:
        if not self._socket:
            return
        try:
            self._outbox.write(self._socket)
            while frame := self._next_to_send():
                self._outbox.put(frame.header, [frame.body])
                self._outbox.write(self._socket)
        except OSError:
            # Full or broken. Reading tells which, and first finds the worker's last words.
            return

    def _next_to_send(self) -> _Frame | None:
        for frame in self._frames.values():
            if frame.answer is not None:
                continue
            if not frame.sent:
                frame.sent = True
                return frame
            if frame.deaths >= SUSPECT_AFTER_DEATHS:
                break
        return None

    def _receive(self, message: Message) -> None:
        header = json.loads(message.header.decode())
        if header["type"] == "goodbye":
            raise WireError(header["reason"])
        self._delay_reason = header["reason"] if header["type"] == "delayed" else None
        frame = self._frames.get(header.get("id"))
        if frame is None:  # It timed out.
            return
        if header["type"] == "started":
            frame.started, self._frames_ahead = True, header.get("ahead", 1)
        elif header["type"] == "result":
            tensors = wire_arrays.unpack(header["arrays"], message.body)
            self._answer(frame, Outputs(tensors, header.get("revision")))
            frame.kept_bytes = len(message.body)
        elif header["type"] == "error":
            self._answer(frame, FrameError(header["reason"]))

    def _answer(self, frame: _Frame, answer: Answer) -> None:
        frame.answer, frame.body = answer, b""
        self._answered.notify()

    def _lose_connection(self) -> None:
        assert self._socket
        self._socket.close()
        self._socket, self._inbox, self._outbox = None, Inbox(), Outbox()
        for frame in self._frames.values():
            frame.deaths += frame.started
            frame.sent = frame.started = False
            if frame.answer is None and frame.deaths >= GIVE_UP_AFTER_DEATHS:
                reason = f"the worker died {frame.deaths} times while running this frame"
                self._answer(frame, FrameError(reason))


def _connect(path: str) -> socket.socket:
    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.setblocking(False)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, SEND_BUFFER_BYTES)
        connection.connect(path)
    except OSError as error:
        connection.close()
        denied = isinstance(error, PermissionError)
        hint = "Join the group that owns it." if denied else "Is `placerd run` running?"
        raise UnavailableError(
            f"cannot connect to {path}: {error.strerror or error}. {hint}"
        ) from None
    return connection
