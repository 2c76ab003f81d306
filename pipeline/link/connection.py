"""A socket on the worker's event loop that carries typed messages."""

import asyncio
import logging
import socket
import ssl
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

import msgspec

from placerd.pipeline.link import tls
from placerd.pipeline.protocol.wire import Buffer, Inbox, Outbox, WireError

log = logging.getLogger(__name__)

Header = TypeVar("Header")
T = TypeVar("T")

# Then the loop turns to its other sockets, so that one busy sender cannot starve them.
MESSAGES_PER_TURN = 16
ACCEPT_RETRY_S = 1.0

_WOULD_BLOCK = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)


class Connection(Generic[Header]):
    """Subclasses fill in the `on_` methods, which the loop calls."""

    def __init__(self, connection: socket.socket, decoder: msgspec.json.Decoder[Any]) -> None:
        self.is_open = True
        self._socket = connection
        self._decoder = decoder
        self._loop = asyncio.get_running_loop()
        self._inbox, self._outbox = Inbox(), Outbox()
        self._header: Header | None = None  # Of the message whose body is next.
        self._reading = self._blocked = self._skipping = False
        self.set_reading(True)

    def on_header(self, header: Header, body_bytes: int) -> None:
        """The body is not in memory yet. This may call `skip_body`, or stop the reading."""

    def on_message(self, header: Header, body: memoryview) -> None:
        raise NotImplementedError

    def on_closed(self, reason: str) -> None:
        raise NotImplementedError

    def on_read(self, messages: int) -> None:
        """The socket has been read, which completed this many messages."""

    def on_writable(self) -> None:
        """The socket is about to be written to, and was not full when last seen."""

    def on_drained(self) -> None:
        """Everything has been sent. Unlike the others, this may be called from inside `send`."""

    def on_garbage(self, reason: str) -> None:
        self.close(reason)

    @property
    def unsent_messages(self) -> int:
        return len(self._outbox)

    @property
    def unsent_bytes(self) -> int:
        return self._outbox.held_bytes

    def skip_body(self) -> None:
        """Throw away the message that `on_header` was last told of, as it arrives."""
        self._skipping = True

    def send(
        self,
        header: msgspec.Struct,
        body: Sequence[Buffer] = (),
        *,
        key: object = None,
        first: bool = False,
        more: bool = False,
    ) -> None:
        """With `more`, another message may follow in this turn of the loop and share the write."""
        if not self.is_open:
            return
        self._outbox.put(msgspec.json.encode(header), body, key=key, first=first)
        if not more:
            self._flush()
        elif len(self._outbox) == 1:
            self._loop.call_soon(self._flush)

    def withdraw(self, key: object) -> None:
        self._outbox.withdraw(key)

    def set_reading(self, reading: bool) -> None:
        if reading == self._reading or not self.is_open:
            return
        self._reading = reading
        if reading:
            self._loop.add_reader(self._socket.fileno(), self._read)
            if self._inbox.has_read_ahead or self._header is not None:
                self._loop.call_soon(self._read)
        else:
            self._loop.remove_reader(self._socket.fileno())

    def close(self, reason: str) -> None:
        if self.is_open:
            self.set_reading(False)
            self.is_open = False
            self._loop.remove_writer(self._socket.fileno())
            self._socket.close()
            self._inbox, self._outbox = Inbox(), Outbox()  # What they held is needed elsewhere.
            self._loop.call_soon(self.on_closed, reason)

    def _read(self) -> None:
        messages = 0
        while self._reading and self._read_one():
            messages += 1
            # A TLS read takes whole records, so the socket wakes the loop for whatever is left.
            if not self._inbox.has_read_ahead and not self._tls_pending():
                break
            if messages == MESSAGES_PER_TURN:
                self._loop.call_soon(self._read)
                break
        if self.is_open:
            self.on_read(messages)

    def _tls_pending(self) -> bool:
        return (
            self.is_open and isinstance(self._socket, ssl.SSLSocket) and self._socket.pending() > 0
        )

    def _read_one(self) -> bool:
        """True if a message was finished."""
        if self._header is None and (opening := self._attempt(self._read_header)):
            self._header = opening[0]
            self.on_header(*opening)
        if self._header is None or not self._reading:
            return False
        body = self._attempt(self._read_body)
        if body is None:
            return False
        header, was_skipped = self._header, self._skipping
        self._header, self._skipping = None, False
        if not was_skipped:
            self.on_message(header, body)
        return True

    def _read_header(self) -> tuple[Header, int]:
        header, body_bytes = self._inbox.read_header(self._socket)
        return self._decoder.decode(header), body_bytes

    def _read_body(self) -> memoryview:
        if not self._skipping:
            return self._inbox.read_body(self._socket)
        self._inbox.skip_body(self._socket)
        return memoryview(b"")

    def _attempt(self, read: Callable[[], T]) -> T | None:
        """None if the socket would block, or the connection is over."""
        try:
            return read()
        except _WOULD_BLOCK:
            pass
        except OSError as error:
            self.close(tls.explain(error))
        except WireError as error:
            self.on_garbage(str(error))
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            self.on_garbage(f"a message's header is malformed: {error}")
        return None

    def _flush(self) -> None:
        if self.is_open and self._outbox and not self._blocked:
            self._write()

    def _write(self) -> None:
        self.on_writable()
        try:
            self._outbox.write(self._socket)
        except _WOULD_BLOCK:
            if not self._blocked:
                self._blocked = True
                self._loop.add_writer(self._socket.fileno(), self._write)
        except OSError as error:
            self.close(tls.explain(error))
        else:
            if self._blocked:
                self._blocked = False
                self._loop.remove_writer(self._socket.fileno())
            self.on_drained()


async def accept_for_ever(listener_fd: int, on_accepted: Callable[[socket.socket], None]) -> None:
    loop = asyncio.get_running_loop()
    listener = socket.socket(fileno=listener_fd)
    listener.setblocking(False)
    while True:
        try:
            connection, _ = await loop.sock_accept(listener)
        except OSError as error:
            log.warning("cannot accept a connection: %s", error)
            await asyncio.sleep(ACCEPT_RETRY_S)
        else:
            on_accepted(connection)
            await asyncio.sleep(0)  # sock_accept does not yield while connections are queued.
