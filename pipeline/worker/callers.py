"""The worker's end of the local socket."""

import socket
from collections.abc import Callable
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from placerd.pipeline.link.connection import Connection, accept_for_ever
from placerd.pipeline.protocol import wire_arrays
from placerd.pipeline.protocol.wire import SEND_BUFFER_BYTES, WireError
from placerd.pipeline.protocol.wire_arrays import Layout, Tensors

MAX_CALLERS = 128
# Past either, a caller's socket is not read, which holds back any client. `Client` sends a frame
# only when the last has started, so it stays below, and its hanging up is seen at once.
MAX_WAITING_FRAMES = 2
MAX_UNSENT_MESSAGES = 32


class _ClientMessage(Struct, frozen=True, tag=str.lower):
    pass


class FrameHeader(_ClientMessage, frozen=True, tag="frame"):
    id: Annotated[int, Meta(ge=0, le=1 << 62)]
    arrays: list[tuple[str, str, list[int]]]


class Describe(_ClientMessage, frozen=True):
    """Asks what the model takes and gives. It is answered like a frame, with JSON in an array."""

    id: Annotated[int, Meta(ge=0, le=1 << 62)]


class Started(_ClientMessage, frozen=True):
    id: int


class FrameResult(_ClientMessage, frozen=True, tag="result"):
    id: int
    arrays: Layout


class Error(_ClientMessage, frozen=True):
    id: int
    reason: str


class Delayed(_ClientMessage, frozen=True):
    """Why frames are waiting, for the client to name if one times out."""

    reason: str


class Goodbye(_ClientMessage, frozen=True):
    reason: str


_DECODER = msgspec.json.Decoder(FrameHeader | Describe)


class Job:
    """A frame that a caller is owed an answer to."""

    def __init__(self, caller: "Caller", frame_id: int, inputs: Tensors) -> None:
        self.caller = caller
        self.inputs = inputs
        self.failure: str | None = None
        """What went wrong on a route, after which only the head itself may try again."""
        self._id = frame_id
        self._waiting = True
        caller.count_waiting(+1)

    @property
    def abandoned(self) -> bool:
        return not self.caller.is_open

    def start(self) -> None:
        if self._waiting:
            self.caller.send(Started(self._id))
        self._stop_waiting()

    def succeed(self, outputs: Tensors) -> None:
        layout, buffers = wire_arrays.pack(outputs)
        self.caller.send(FrameResult(self._id, layout), buffers, more=True)

    def fail(self, reason: str) -> None:
        self.caller.send(Error(self._id, reason))
        self._stop_waiting()

    def _stop_waiting(self) -> None:
        self.caller.count_waiting(-self._waiting)
        self._waiting = False


class Caller(Connection[FrameHeader | Describe]):
    def __init__(self, connection: socket.socket, listener: "ClientListener") -> None:
        super().__init__(connection, _DECODER)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, SEND_BUFFER_BYTES)
        self._listener = listener
        self._waiting_frames = 0

    def count_waiting(self, change: int) -> None:
        self._waiting_frames += change
        self.set_reading(
            self._waiting_frames < MAX_WAITING_FRAMES and self.unsent_messages < MAX_UNSENT_MESSAGES
        )

    def explain_delay(self, reason: str) -> None:
        """Sending also finds out whether a caller whose socket is not being read has gone."""
        if not self.unsent_messages:
            self.send(Delayed(reason))

    def on_message(self, header: FrameHeader | Describe, body: memoryview) -> None:
        if isinstance(header, Describe):
            self._listener.on_describe(Job(self, header.id, {}))
            return
        try:
            inputs = wire_arrays.unpack(header.arrays, body)
        except WireError as error:
            Job(self, header.id, {}).fail(str(error)[:2000])
        else:
            self._listener.on_job(Job(self, header.id, inputs))

    def on_drained(self) -> None:
        self.count_waiting(0)

    def on_garbage(self, reason: str) -> None:
        self.send(Goodbye(reason[:2000]))
        self.close(reason)

    def on_closed(self, reason: str) -> None:
        self._listener.callers.discard(self)


class ClientListener:
    """Takes in callers, and hands their frames to `on_job`."""

    def __init__(self, on_job: Callable[[Job], None], on_describe: Callable[[Job], None]) -> None:
        self.on_job = on_job
        self.on_describe = on_describe
        self.callers: set[Caller] = set()

    async def listen(self, listener_fd: int) -> None:
        await accept_for_ever(listener_fd, self._admit)

    def _admit(self, connection: socket.socket) -> None:
        caller = Caller(connection, self)
        if len(self.callers) < MAX_CALLERS:
            self.callers.add(caller)
        else:
            caller.on_garbage(f"it has {MAX_CALLERS} connections already, which is its limit")
