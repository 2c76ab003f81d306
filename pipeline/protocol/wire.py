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
    """Assembles messages from a non-blocking socket, reading large bodies straight into place."""

    def __init__(self) -> None:
        self._prefix = memoryview(bytearray(PREFIX.size))
        self._header = self._body = memoryview(b"")
        self._unfilled = deque([self._prefix])
        self._staging = memoryview(bytearray(JOIN_BELOW_BYTES))
        self._staged = self._staging[:0]
        self.mid_message = False

    @property
    def has_read_ahead(self) -> bool:
        """If so, call `read` again without waiting for the socket."""
        return bool(self._staged)

    @property
    def missing_bytes(self) -> int:
        """At least this many must still come before the next message is whole."""
        return sum(map(len, self._unfilled)) - len(self._staged)

    def read(self, connection: socket.socket) -> Message:
        """The next message. If the socket would block, call again later: nothing is lost."""
        self._fill(connection)
        if not self._header:
            self._allocate()
            self._fill(connection)
        message = Message(bytes(self._header), self._body)
        self._header = self._body = memoryview(b"")
        self._unfilled.append(self._prefix)
        self.mid_message = False
        return message

    def _fill(self, connection: socket.socket) -> None:
        while self._unfilled:
            view = self._unfilled[0]
            if not self._staged and len(view) < JOIN_BELOW_BYTES:
                self._staged = self._staging[: connection.recv_into(self._staging)]
                count = self._unstage(view)
            else:
                count = self._unstage(view) if self._staged else connection.recv_into(view)
            if not count:
                raise ConnectionResetError("the connection was closed")
            self.mid_message = True
            if count < len(view):
                self._unfilled[0] = view[count:]
            else:
                self._unfilled.popleft()

    def _unstage(self, view: memoryview) -> int:
        count = min(len(view), len(self._staged))
        view[:count], self._staged = self._staged[:count], self._staged[count:]
        return count

    def _allocate(self) -> None:
        magic, version, header_bytes, body_bytes = PREFIX.unpack(self._prefix)
        if magic != MAGIC:
            raise WireError("the other end does not speak placerd's protocol")
        if version != VERSION:
            raise WireError(f"the other end speaks protocol version {version}, not {VERSION}")
        if not 0 < header_bytes <= MAX_HEADER_BYTES:
            raise WireError(f"a header must have 1 to {MAX_HEADER_BYTES} bytes, not {header_bytes}")
        check_size(body_bytes)
        self._header = memoryview(bytearray(header_bytes))
        # Unlike a bytearray, this is not zeroed, and takes no real memory until data arrives.
        self._body = np.empty(body_bytes, np.uint8).data
        self._unfilled.extend(view for view in (self._header, self._body) if view)


class Outbox:
    """Messages waiting for a non-blocking socket. Large buffers are sent without a copy."""

    def __init__(self) -> None:
        self._sending: deque[memoryview] = deque()
        self._queued: deque[tuple[object, list[memoryview]]] = deque()

    def __len__(self) -> int:
        return len(self._queued) + bool(self._sending)

    def put(
        self, header: bytes, body: Sequence[Buffer] = (), *, key: object = None, first: bool = False
    ) -> None:
        """Queue a message, at the front if `first`. With a `key` it can be withdrawn."""
        views = [_view(buffer) for buffer in body]
        prefix = PREFIX.pack(MAGIC, VERSION, len(header), sum(map(len, views)))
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

    def write(self, connection: socket.socket) -> None:
        """Send everything. If the socket would block, call again later."""
        while self._sending or self._queued:
            if not self._sending:
                self._sending.extend(self._take_next())
            view = self._sending[0]
            count = connection.send(view)
            if count < len(view):
                self._sending[0] = view[count:]
            else:
                self._sending.popleft()

    def _take_next(self) -> list[memoryview]:
        """The next message, joined to small ones behind it, so that the reader wakes only once."""
        pieces = self._queued.popleft()[1]
        while self._queued and sum(map(len, pieces + self._queued[0][1])) <= JOIN_BELOW_BYTES:
            pieces = [memoryview(b"".join(pieces + self._queued.popleft()[1]))]
        return pieces
