"""The limit on open connections."""

import asyncio
import contextlib
import math
import socket
import time
from collections.abc import Iterator
from typing import cast

import msgspec
from aiohttp import web

MAX_CONNECTIONS = 256
# A connection that has had no request for this long gives way to a new one.
IDLE_AFTER_S = 1.0
# Closing at once, with the request unread, would reset the connection and lose the refusal.
LINGER_S = 1.0
ACCEPT_AGAIN_AFTER_S = 0.1

_REFUSAL_BODY = msgspec.json.encode(
    {"success": False, "error": f"{MAX_CONNECTIONS} connections are open, which is the limit"}
)
_REFUSAL = (
    b"HTTP/1.1 503 Service Unavailable\r\nRetry-After: 1\r\nConnection: close\r\n"
    b"Content-Type: application/json\r\nContent-Length: %d\r\n\r\n%b"
) % (len(_REFUSAL_BODY), _REFUSAL_BODY)


class Connections:
    def __init__(self) -> None:
        self._idle_since_s: dict[web.RequestHandler, float] = {}
        """For each connection. Infinite while it has a request under way."""

    async def serve(self, listener: socket.socket, server: web.Server) -> None:
        """Hand each new connection to the server, or refuse it."""
        loop = asyncio.get_running_loop()
        listener.setblocking(False)
        while True:
            try:
                connection, _ = await loop.sock_accept(listener)
                if not self._make_room():
                    await loop.connect_accepted_socket(_Refusal, connection)
                    continue
                _, handler = await loop.connect_accepted_socket(server, connection)
                self._idle_since_s.setdefault(handler, time.monotonic())
            except OSError:  # Out of descriptors, which passes.
                await asyncio.sleep(ACCEPT_AGAIN_AFTER_S)

    @contextlib.contextmanager
    def busy(self, handler: web.RequestHandler) -> Iterator[None]:
        self._idle_since_s[handler] = math.inf
        try:
            yield
        finally:
            self._idle_since_s[handler] = time.monotonic()

    def _make_room(self) -> bool:
        since_s = self._idle_since_s = {
            handler: at_s for handler, at_s in self._idle_since_s.items() if handler.transport
        }
        if len(since_s) < MAX_CONNECTIONS:
            return True
        idlest = min(since_s, key=since_s.__getitem__)
        if time.monotonic() - since_s[idlest] < IDLE_AFTER_S:
            return False
        assert idlest.transport
        idlest.transport.abort()
        del since_s[idlest]
        return True


class _Refusal(asyncio.Protocol):
    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        writer = cast(asyncio.Transport, transport)
        writer.write(_REFUSAL)
        asyncio.get_running_loop().call_later(LINGER_S, writer.abort)
