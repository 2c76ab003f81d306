"""A client of the worker for an event loop. Unlike `Client`, it needs no threads and no copies.

Each request has a connection to itself. Cancelling the request hangs up, which tells the worker to
forget the frame.
"""

import asyncio
import collections
import socket
from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from placerd.pipeline.link.connection import Connection
from placerd.pipeline.protocol import wire_arrays
from placerd.pipeline.protocol.client_messages import (
    Delayed,
    Describe,
    Error,
    FrameResult,
    Goodbye,
    NamedFrame,
    Started,
)
from placerd.pipeline.protocol.description import Description
from placerd.pipeline.protocol.wire import SEND_BUFFER_BYTES, Buffer
from placerd.pipeline.protocol.wire_arrays import DESCRIPTION, Tensors
from placerd.web.errors import NotNowError, RefusedError, RequestError

# The worker serves waiting frames in turn. Keeping the rest here leaves the sources their share.
MAX_UNSTARTED_FRAMES = 2
MAX_IDLE_CONNECTIONS = 8
# A frame that was running at this many deaths of the worker may be why it dies.
MAX_DEATHS = 2
RECONNECT_DELAY_S = 0.05

_Reply = Started | FrameResult | Error | Delayed | Goodbye
_DECODER = msgspec.json.Decoder(_Reply)


class Answer(NamedTuple):
    outputs: Tensors
    revision: str | None
    """Of the model that made the outputs, which a reload may have replaced since."""
    run_s: float
    """From the frame's start to its result."""


class WorkerClient:
    def __init__(self, socket_path: str) -> None:
        self._path = socket_path
        self._idle: list[_WorkerConnection] = []
        self._turns: dict[str, asyncio.Semaphore] = collections.defaultdict(
            lambda: asyncio.Semaphore(MAX_UNSTARTED_FRAMES)
        )

    async def infer(self, model: str, inputs: Tensors, *, max_wait_s: float) -> Answer:
        """Raises `NotNowError` unless the frame starts within `max_wait_s`."""
        layout, buffers = wire_arrays.pack(inputs)
        header = NamedFrame(id=0, arrays=layout, model=model)  # type: ignore[arg-type]
        return await self._ask(header, buffers, self._turns[model], max_wait_s)

    async def describe(
        self, model: str, revision: str | None = None, *, max_wait_s: float
    ) -> Description:
        header = Describe(id=0, model=model, revision=revision)
        answer = await self._ask(header, (), asyncio.Semaphore(), max_wait_s)
        return msgspec.json.decode(answer.outputs[DESCRIPTION].tobytes(), type=Description)

    async def _ask(
        self,
        header: msgspec.Struct,
        body: Sequence[Buffer],
        turn: asyncio.Semaphore,
        max_wait_s: float,
    ) -> Answer:
        loop = asyncio.get_running_loop()
        deadline_s = loop.time() + max_wait_s
        for _ in range(MAX_DEATHS):
            connection = await self._start(header, body, turn, deadline_s)
            started_s, reply = loop.time(), None
            try:
                reply, content = await connection.next_reply()
            except ConnectionError:
                deadline_s = loop.time() + max_wait_s
                continue
            finally:
                self._put_back(connection, reusable=reply is not None)
            if not isinstance(reply, FrameResult):
                # The worker has tried it on this node, so the frame is at fault and not a peer.
                raise RequestError(getattr(reply, "reason", "the worker gave no result"))
            outputs = wire_arrays.unpack(reply.arrays, content)
            return Answer(outputs, reply.revision, loop.time() - started_s)
        raise NotNowError(f"the worker died {MAX_DEATHS} times while running this frame")

    async def _start(
        self,
        header: msgspec.Struct,
        body: Sequence[Buffer],
        turn: asyncio.Semaphore,
        deadline_s: float,
    ) -> "_WorkerConnection":
        """A connection on which the worker has started the request."""
        connection = reply = None
        try:
            async with asyncio.timeout_at(deadline_s), turn:
                while reply is None:
                    try:
                        connection = self._borrow()
                        connection.send(header, body)
                        reply, _ = await connection.next_reply()
                    except OSError:
                        await asyncio.sleep(RECONNECT_DELAY_S)
        except TimeoutError:
            reason = connection.delay_reason if connection else "earlier frames are still waiting"
            raise NotNowError(f"the model had no time for it: {reason}") from None
        finally:
            if connection and not isinstance(reply, Started):
                self._put_back(connection, reusable=isinstance(reply, Error))
        if isinstance(reply, Error | Goodbye):
            raise RefusedError(reply.reason)
        assert connection
        return connection

    def _borrow(self) -> "_WorkerConnection":
        while self._idle:
            if (connection := self._idle.pop()).is_open:
                return connection
        return _WorkerConnection(self._path)

    def _put_back(self, connection: "_WorkerConnection", *, reusable: bool) -> None:
        # A frame that was refused from its header may not have left yet.
        if reusable and not connection.unsent_messages and len(self._idle) < MAX_IDLE_CONNECTIONS:
            self._idle.append(connection)
        else:
            connection.close("its request is over")


class _WorkerConnection(Connection[_Reply]):
    def __init__(self, path: str) -> None:
        connection = socket.socket(socket.AF_UNIX)
        try:
            connection.setblocking(False)
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, SEND_BUFFER_BYTES)
            connection.connect(path)
        except OSError:
            connection.close()
            raise
        super().__init__(connection, _DECODER)
        self.delay_reason = "the worker is busy or restarting"
        self._replies: asyncio.Queue[tuple[_Reply, memoryview] | None] = asyncio.Queue()

    async def next_reply(self) -> tuple[_Reply, memoryview]:
        if reply := await self._replies.get():
            return reply
        raise ConnectionResetError

    def on_message(self, header: _Reply, body: memoryview) -> None:
        if isinstance(header, Delayed):
            self.delay_reason = header.reason
        else:
            self._replies.put_nowait((header, body))

    def on_closed(self, reason: str) -> None:
        self._replies.put_nowait(None)
