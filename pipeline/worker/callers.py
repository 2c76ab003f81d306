"""The worker's end of the local socket: which clients and frames get in, and when."""

import asyncio
import socket
import time
from collections import Counter, deque
from collections.abc import Sequence
from typing import Protocol

import msgspec

from placerd.core.errors import PlacerdError
from placerd.pipeline.link.connection import Connection, accept_for_ever
from placerd.pipeline.protocol import wire_arrays
from placerd.pipeline.protocol.client_messages import (
    Delayed,
    Error,
    FrameHeader,
    FrameResult,
    Goodbye,
    NamedFrame,
    Question,
    Request,
    Started,
)
from placerd.pipeline.protocol.wire import SEND_BUFFER_BYTES
from placerd.pipeline.protocol.wire_arrays import Layout, Tensors
from placerd.pipeline.runtime.context import WorkerContext, reason_for
from placerd.pipeline.runtime.memory_budget import MemoryBudget

MAX_CALLERS = 128
# Past these, or past its `frames_ahead`, a caller's socket is not read, which holds back any
# client. `Client` stays within them, so its hanging up is seen at once.
MAX_UNSENT_MESSAGES = 32
MAX_UNSENT_SHARE = 0.25  # Of the budget for results.
# A caller that stops for this long within a frame or a result loses its connection, if others
# are waiting for what it holds.
MAX_STALL_S = 5.0


_DECODER = msgspec.json.Decoder(Request)


class Recipient(Protocol):
    """One revision of a model. A frame goes to the one that judged its header."""

    def screen(self, layout: Layout) -> int:
        """Raises PlacerdError for a wrong frame; else gives the bytes that its run will need."""

    def take(self, job: "Job") -> None: ...


class Destination(Protocol):
    """What a model's name stands for."""

    name: str

    def recipient(self) -> Recipient | None:
        """None while the model is being loaded. Raises PlacerdError if it cannot be."""

    def note_refused(self, reason: str) -> None: ...


class Models(Protocol):
    def find(self, name: str | None) -> Destination:
        """Raises PlacerdError if that names no model."""

    def on_question(self, job: "Job", question: Question) -> None: ...

    def pump(self) -> None:
        """`has_room_for_results` may have become true again."""


class Job:
    """A frame that a caller is owed an answer to. End it with `succeed`, `fail` or `drop`."""

    def __init__(
        self, caller: "Caller", frame_id: int, inputs: Tensors, held_bytes: int = 0
    ) -> None:
        self.caller = caller
        self.inputs = inputs
        self.held_bytes = held_bytes
        """Its part of the memory budget."""
        self.arrived_s = caller.header_s
        self.held_s = 0.0
        """For how long `max_fps` made it wait."""
        self.failure: str | None = None
        """What went wrong on a route, after which only the head itself may try again."""
        self.runs_alone = False
        """It did not fit in memory beside other frames."""
        self.overstays = 0
        """How often it was taken back from a route that returned nothing."""
        self._id = frame_id
        self._waiting = True
        caller.unanswered += 1
        caller.count_waiting(+1)

    @property
    def abandoned(self) -> bool:
        return not self.caller.is_open

    @property
    def has_started(self) -> bool:
        return not self._waiting

    def start(self, *, frames_ahead: int = 1) -> None:
        if self._waiting:
            self.caller.frames_ahead = frames_ahead
            # A client counts the crashes that a frame has started in, so one alone is told at once.
            more = frames_ahead > 1 and self.caller.unanswered > 1
            self.caller.send(Started(self._id, frames_ahead), more=more)
        self._stop_waiting()

    def succeed(self, outputs: Tensors, revision: str | None = None) -> None:
        layout, buffers = wire_arrays.pack(outputs)
        self.caller.send(FrameResult(self._id, layout, revision), buffers, more=True)
        if self.caller.is_open:
            self.caller.listener.sending.add(self.caller)
        self.drop()

    def fail(self, reason: str) -> None:
        self.caller.send(Error(self._id, reason))
        self.drop()

    def drop(self) -> None:
        self.caller.unanswered -= 1
        self.caller.listener.release(self.held_bytes)
        self._stop_waiting()

    def _stop_waiting(self) -> None:
        self.caller.count_waiting(-self._waiting)
        self._waiting = False


class Caller(Connection[Request]):
    """One connection from a client."""

    def __init__(
        self, connection: socket.socket, listener: "ClientListener", memory: MemoryBudget
    ) -> None:
        super().__init__(connection, _DECODER)
        self.listener = listener
        self._memory = memory
        self.unanswered = 0
        self.frames_ahead = 1
        """How many frames that have not started it may send."""
        self.active_s = time.monotonic()
        """When bytes last moved, in either direction."""
        self.header_s = self.active_s
        """When its latest frame began to arrive."""
        self.announced: tuple[FrameHeader, int] | None = None
        """A frame whose body is left in the socket until it is let in, and that body's size."""
        self.model_name: str | None = None
        """Of the model that its latest frame is for."""
        self.recipient: Recipient | None = None
        """Of the frame whose body is arriving."""
        self.arriving_bytes = 0
        self._waiting_frames = 0

    def can_give_way(self, now_s: float) -> bool:
        """Whether hanging up would lose no work. A client connects again for its next frame."""
        if self.unanswered or self.announced:
            return False
        return self.has_stalled(now_s) or not (self._inbox.mid_message or self.unsent_messages)

    def has_stalled(self, now_s: float) -> bool:
        """Whether it has stopped within a message that it sends, or that it is sent."""
        is_sending = self._inbox.mid_message and not self.announced and self._reading
        return (is_sending or self._blocked) and now_s - self.active_s > MAX_STALL_S

    def count_waiting(self, change: int) -> None:
        self._waiting_frames += change
        self.set_reading(
            self._waiting_frames <= self.frames_ahead
            and not self.announced
            and self.unsent_messages < MAX_UNSENT_MESSAGES
            and not self._memory.is_over_limit(self.unsent_bytes / MAX_UNSENT_SHARE)
        )

    def explain_delay(self, reason: str) -> None:
        """Sending also finds out whether a caller whose socket is not being read has gone."""
        if not self.unsent_messages:
            self.send(Delayed(reason))

    def let_in(self, body_bytes: int, recipient: Recipient) -> None:
        self.recipient = recipient
        self.announced, self.arriving_bytes, self.active_s = None, body_bytes, time.monotonic()
        self.count_waiting(0)

    def refuse(self, header: FrameHeader, reason: str) -> None:
        self.announced = None
        self.skip_body()
        self.send(Error(header.id, reason))
        self.count_waiting(0)

    def on_header(self, header: Request, body_bytes: int) -> None:
        if isinstance(header, FrameHeader):
            self.header_s = time.monotonic()
            self.listener.announce(self, header, body_bytes)
            self.count_waiting(0)
        elif body_bytes:
            self.on_garbage("a question about the models has no body")

    def on_message(self, header: Request, body: memoryview) -> None:
        if not isinstance(header, FrameHeader):
            self.listener.models.on_question(Job(self, header.id, {}), header)
            return
        recipient = self.recipient
        assert recipient
        self.listener.end_arrival(self)
        inputs = wire_arrays.views(header.arrays, body)
        recipient.take(Job(self, header.id, inputs, len(body)))

    def on_read(self, messages: int) -> None:
        self.active_s = time.monotonic()

    def on_writable(self) -> None:
        self.active_s = time.monotonic()

    def on_drained(self) -> None:
        self.listener.end_sending(self)
        self.count_waiting(0)

    def on_garbage(self, reason: str) -> None:
        self.send(Goodbye(reason[:2000]))
        self.close(reason)

    def on_closed(self, reason: str) -> None:
        self.listener.forget(self)


class ClientListener:
    """Takes in callers, and hands their frames to the models in turn, as memory allows."""

    def __init__(self, context: WorkerContext, models: Models) -> None:
        self.models = models
        self._queue: deque[Caller] = deque()  # Their announced frames are waiting for memory.
        self._early: list[Caller] = []  # Theirs are for a model that is still being loaded.
        self.sending: set[Caller] = set()
        """Those with results that they have not taken."""
        self.paused_by: set[object] = set()
        """While it holds anything, no frame is let in."""
        self._memory, self._tally = context.memory, context.tally
        self._loop = asyncio.get_running_loop()
        self._callers: set[Caller] = set()
        self._results_were_full = False

    @property
    def unsent_bytes(self) -> int:
        return sum(caller.unsent_bytes for caller in self.sending)

    @property
    def is_receiving(self) -> bool:
        return any(caller.arriving_bytes for caller in self._callers)

    def is_receiving_for(self, recipient: Recipient) -> bool:
        return any(caller.recipient is recipient for caller in self._callers)

    def waiting_for(self, name: str) -> list[Caller]:
        """Those whose announced frame is for this model, and has not been let in."""
        return [caller for caller in (*self._queue, *self._early) if caller.model_name == name]

    def has_room_for_results(self) -> bool:
        self._results_were_full = self._memory.is_over_limit(self.unsent_bytes)
        return not self._results_were_full

    async def listen(self, listener_fd: int) -> None:
        await accept_for_ever(listener_fd, self._accept)

    def on_models_changed(self) -> None:
        """A model has come into service, has been refused, or has gone."""
        self._queue.extend(self._early)
        self._early.clear()
        self._loop.call_soon(self._let_in_waiting)

    def tick(self, now_s: float) -> None:
        if self._queue or self.paused_by or self._results_were_full:
            for caller in self._callers:
                if caller.has_stalled(now_s):
                    caller.close("it holds memory that others are waiting for")
        self._let_in_waiting()

    def announce(self, caller: Caller, header: FrameHeader, body_bytes: int) -> None:
        """Let a frame in, refuse it, or queue it, from its header alone."""
        if not self._settle(caller, header, body_bytes, in_turn=not self._queue):
            caller.announced = (header, body_bytes)
            names = [waiting.model_name for waiting in self._queue]
            self._queue.insert(place_in_turn(names, caller.model_name), caller)

    def end_arrival(self, caller: Caller) -> None:
        self._memory.arriving_bytes -= caller.arriving_bytes
        caller.arriving_bytes, caller.recipient = 0, None

    def end_sending(self, caller: Caller) -> None:
        self.sending.discard(caller)
        if self._results_were_full:
            self._loop.call_soon(self.models.pump)

    def release(self, held_bytes: int) -> None:
        self._memory.held_bytes -= held_bytes
        if self._queue:
            # By then, nothing refers to the frame any more.
            self._loop.call_soon(self._let_in_waiting)

    def forget(self, caller: Caller) -> None:
        self._callers.discard(caller)
        if caller.announced:
            (self._early if caller in self._early else self._queue).remove(caller)
            caller.announced = None
        self.release(caller.arriving_bytes)
        self.end_arrival(caller)
        self.end_sending(caller)

    def _let_in_waiting(self) -> None:
        while self._queue and (announced := self._queue[0].announced):
            if not self._settle(self._queue[0], *announced, in_turn=True):
                return
            self._queue.popleft()

    def _settle(
        self, caller: Caller, header: FrameHeader, body_bytes: int, *, in_turn: bool
    ) -> bool:
        """False if the frame has to wait for memory."""
        model = None
        try:
            model = self.models.find(header.model if isinstance(header, NamedFrame) else None)
            caller.model_name = model.name
            wire_arrays.check_layout(header.arrays, body_bytes)
            if (recipient := model.recipient()) is None:
                caller.announced = (header, body_bytes)
                self._early.append(caller)
                return True
            fits = self._memory.admits(body_bytes, run_bytes=recipient.screen(header.arrays))
        except PlacerdError as error:
            if model:
                model.note_refused(reason_for(error))
            caller.refuse(header, reason_for(error))
            return True
        if not (fits and in_turn) or self.paused_by:
            return False
        self._memory.held_bytes += body_bytes
        self._memory.arriving_bytes += body_bytes
        caller.let_in(body_bytes, recipient)
        return True

    def _accept(self, connection: socket.socket) -> None:
        # The kernel doubles this, and charges what lies in the buffer to the worker.
        buffer_bytes = min(SEND_BUFFER_BYTES, self._memory.queue_limit_bytes // (2 * MAX_CALLERS))
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, buffer_bytes)
        caller = Caller(connection, self, self._memory)
        if len(self._callers) < MAX_CALLERS or self._close_idlest():
            self._callers.add(caller)
        else:
            self._tally.refused_clients += 1
            caller.on_garbage(f"it has {MAX_CALLERS} connections already, which is its limit")

    def _close_idlest(self) -> bool:
        now_s = time.monotonic()
        idle = [caller for caller in self._callers if caller.can_give_way(now_s)]
        if idle:
            idlest = min(idle, key=lambda caller: caller.active_s)
            # Without a goodbye, which a client would take as final.
            idlest.close("it was idle, and another client needed its place")
            self._callers.discard(idlest)
        return bool(idle)


def place_in_turn(queued: Sequence[str | None], model: str | None) -> int:
    """Where a frame joins those of the models in `queued`, so that models take turns.

    Otherwise a flood for a slow or capped model would hold up every other until it had drained.
    """
    own_frames = queued.count(model)
    passed: Counter[str | None] = Counter()
    for index, name in enumerate(queued):
        passed[name] += 1
        if passed[name] > own_frames + 1 and passed[model] == own_frames:
            return index
    return len(queued)
