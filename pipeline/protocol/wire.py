"""How messages are framed, on the local socket and on the tensor link alike.

A message is a fixed prefix, a JSON header and a binary body. The client imports this module, so
it needs only NumPy and the standard library.
"""

import socket
import struct
from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from placerd.core.errors import PlacerdError

MAGIC = b"PLCD"
VERSION = 1
PREFIX = struct.Struct("<4sIII")  # Magic, version, header bytes, body bytes.

MAX_HEADER_BYTES = 1 << 20
# Ten 4K pictures as uint8, or two as float32.
MAX_BODY_BYTES = 256 << 20
# Up to one TLS record, copying pieces costs less than a system call for each.
JOIN_BELOW_BYTES = 16 << 10
SEND_BUFFER_BYTES = 4 << 20
SKIP_BYTES = 64 << 10

Buffer = bytes | bytearray | memoryview | np.ndarray[Any, Any]


class WireError(PlacerdError):
    """The other end sent something that is not this protocol."""


class Message(NamedTuple):
    header: bytes
    body: memoryview


def check_size(body_bytes: int) -> None:
    if body_bytes > MAX_BODY_BYTES:
        raise WireError(f"{body_bytes} bytes of tensors are over the limit of {MAX_BODY_BYTES}")


def size_of(buffers: Sequence[Buffer]) -> int:
    return sum(_view(buffer).nbytes for buffer in buffers)


def _view(buffer: Buffer) -> memoryview:
    view = buffer.data if isinstance(buffer, np.ndarray) else memoryview(buffer)
    return view.cast("B") if view.nbytes else memoryview(b"")


class Inbox:
    """Assembles messages from a non-blocking socket, reading large bodies straight into place.

    If the socket would block, make the same call again later: nothing is lost.
    """

    def __init__(self) -> None:
        self.mid_message = False
        self._prefix = self._unfilled = memoryview(bytearray(PREFIX.size))
        self._header: memoryview | None = None
        self._body: memoryview | None = None
        self._body_bytes_to_come = 0  # Not counting those that `_unfilled` has room for.
        self._staging = memoryview(bytearray(JOIN_BELOW_BYTES))
        self._staged = self._staging[:0]

    @property
    def has_read_ahead(self) -> bool:
        """If so, read again without waiting for the socket."""
        return bool(self._staged)

    @property
    def missing_bytes(self) -> int:
        """At least this many must still come before the next message is whole."""
        return len(self._unfilled) + self._body_bytes_to_come - len(self._staged)

    def read(self, connection: socket.socket) -> Message:
        """The next message."""
        header = self.read_header(connection)[0] if self._body is None else self._header
        assert header is not None
        body = self.read_body(connection)
        return Message(bytes(header), body)

    def read_header(self, connection: socket.socket) -> tuple[bytes, int]:
        """The next message's header and its body's size. Then read the body, or skip it."""
        if self._header is None:
            self._fill(connection)
            header_bytes, self._body_bytes_to_come = self._lengths()
            self._header = self._unfilled = _unwritten(header_bytes)
        self._fill(connection)
        return bytes(self._header), self._body_bytes_to_come

    def read_body(self, connection: socket.socket) -> memoryview:
        if self._body is None:
            self._body = self._unfilled = _unwritten(self._body_bytes_to_come)
            self._body_bytes_to_come = 0
        self._fill(connection)
        body = self._body
        self._end_message()
        return body

    def skip_body(self, connection: socket.socket) -> None:
        """Read the body and throw it away, a piece at a time."""
        self._fill(connection)
        while self._body_bytes_to_come:
            self._unfilled = _unwritten(min(self._body_bytes_to_come, SKIP_BYTES))
            self._body_bytes_to_come -= len(self._unfilled)
            self._fill(connection)
        self._end_message()

    def _end_message(self) -> None:
        self._header = self._body = None
        self._unfilled, self.mid_message = self._prefix, False

    def _fill(self, connection: socket.socket) -> None:
        while view := self._unfilled:
            if not self._staged and len(view) < JOIN_BELOW_BYTES:
                self._staged = self._staging[: connection.recv_into(self._staging)]
                count = self._unstage(view)
            else:
                count = self._unstage(view) if self._staged else connection.recv_into(view)
            if not count:
                raise ConnectionResetError("the connection was closed")
            self._unfilled, self.mid_message = view[count:], True

    def _unstage(self, view: memoryview) -> int:
        count = min(len(view), len(self._staged))
        view[:count], self._staged = self._staged[:count], self._staged[count:]
        return count

    def _lengths(self) -> tuple[int, int]:
        magic, version, header_bytes, body_bytes = PREFIX.unpack(self._prefix)
        if magic != MAGIC:
            raise WireError("the other end does not speak placerd's protocol")
        if version != VERSION:
            raise WireError(f"the other end speaks protocol version {version}, not {VERSION}")
        if not 0 < header_bytes <= MAX_HEADER_BYTES:
            raise WireError(f"a header must have 1 to {MAX_HEADER_BYTES} bytes, not {header_bytes}")
        check_size(body_bytes)
        return header_bytes, body_bytes


def _unwritten(size_bytes: int) -> memoryview:
    """Unlike a bytearray, this is not zeroed, and takes no real memory until data arrives."""
    return np.empty(size_bytes, np.uint8).data


class Outbox:
    """Messages waiting for a non-blocking socket. Large buffers are sent without a copy."""

    def __init__(self) -> None:
        self.held_bytes = 0
        """The size of the messages that have not wholly left."""
        self._sending: deque[memoryview] = deque()
        self._sending_bytes = 0
        self._queued: deque[tuple[object, list[memoryview]]] = deque()

    def __len__(self) -> int:
        return len(self._queued) + bool(self._sending)

    def put(
        self, header: bytes, body: Sequence[Buffer] = (), *, key: object = None, first: bool = False
    ) -> None:
        """Queue a message, at the front if `first`. With a `key` it can be withdrawn."""
        views = [_view(buffer) for buffer in body]
        body_bytes = sum(map(len, views))
        self.held_bytes += PREFIX.size + len(header) + body_bytes
        prefix = PREFIX.pack(MAGIC, VERSION, len(header), body_bytes)
        pieces = [memoryview(prefix + header)]
        for view in views:
            if len(pieces[-1]) + len(view) <= JOIN_BELOW_BYTES:
                pieces[-1] = memoryview(b"".join((pieces[-1], view)))
            elif view:
                pieces.append(view)
        self._queued.insert(0 if first else len(self._queued), (key, pieces))

    def withdraw(self, key: object) -> None:
        """Drop a message, unless its first bytes have left."""
        self._queued = deque(entry for entry in self._queued if entry[0] != key)
        queued_bytes = sum(len(piece) for _, pieces in self._queued for piece in pieces)
        self.held_bytes = self._sending_bytes + queued_bytes

    def write(self, connection: socket.socket) -> None:
        """Send everything. If the socket would block, call again later."""
        while self._sending or self._queued:
            if not self._sending:
                self._sending.extend(self._take_next())
                self._sending_bytes = sum(map(len, self._sending))
            view = self._sending[0]
            count = connection.send(view)
            if count < len(view):
                self._sending[0] = view[count:]
            else:
                self._sending.popleft()
                if not self._sending:
                    self.held_bytes -= self._sending_bytes
                    self._sending_bytes = 0

    def _take_next(self) -> list[memoryview]:
        """The next message, joined to small ones behind it, so that the reader wakes only once."""
        pieces = self._queued.popleft()[1]
        while self._queued and sum(map(len, pieces + self._queued[0][1])) <= JOIN_BELOW_BYTES:
            pieces = [memoryview(b"".join(pieces + self._queued.popleft()[1]))]
        return pieces
