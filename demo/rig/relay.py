"""A TCP relay that behaves like a link of a given rate."""

import contextlib
import socket
import threading
import time
from typing import Self

LOOPBACK = "127.0.0.1"
BYTES_PER_S_PER_MBPS = 125_000
# Data crosses in pieces of this much air time, so that a receiver sees an even flow...
PIECE_S = 0.002
# ...but of no less than an Ethernet frame's payload.
MIN_PIECE_BYTES = 1448
# A piece that left late may be made up for, this far. More would show as a burst.
CATCH_UP_S = 0.01
# Small, so that a sender feels the link at once and not after megabytes.
RECEIVE_BUFFER_BYTES = 64 * 1024


class Relay:
    """Forwards each connection to `port` on to a local target, at a rate that may change.

    All connections share the rate, and each direction has it in full. `rate_mbps = 0` is a black
    hole: connections stay open and nothing arrives, until the rate is raised again.
    """

    def __init__(self, target_port: int, *, rate_mbps: float) -> None:
        self.rate_mbps = rate_mbps
        self._target = (LOOPBACK, target_port)
        self._listener = socket.create_server((LOOPBACK, 0))
        self._listener.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, RECEIVE_BUFFER_BYTES)
        self.port: int = self._listener.getsockname()[1]
        self._outward, self._homeward = _Direction(), _Direction()
        self._closing = threading.Event()
        self._lock = threading.Lock()
        self._sockets: set[socket.socket] = set()
        self._acceptor = threading.Thread(target=self._accept, name="relay", daemon=True)

    @property
    def forwarded_bytes(self) -> int:
        """Towards the target, since the start."""
        return self._outward.carried_bytes

    def __enter__(self) -> Self:
        self._acceptor.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closing.set()
        _shut_down(self._listener)
        self._acceptor.join()
        self._listener.close()
        self.drop_connections()

    def drop_connections(self) -> None:
        """Break every open connection. New ones are still accepted."""
        with self._lock:
            for connection in self._sockets:
                _shut_down(connection)

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                server = socket.socket()
                with self._lock:
                    self._sockets |= {client, server}
                threading.Thread(target=self._serve, args=(client, server), daemon=True).start()

    def _serve(self, client: socket.socket, server: socket.socket) -> None:
        with contextlib.suppress(OSError):
            server.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, RECEIVE_BUFFER_BYTES)
            server.connect(self._target)
            for connection in (client, server):
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            replies = threading.Thread(
                target=self._pump, args=(server, client, self._homeward), daemon=True
            )
            replies.start()
            self._pump(client, server, self._outward)
            replies.join()
        with self._lock, client, server:
            self._sockets -= {client, server}

    def _pump(self, source: socket.socket, sink: socket.socket, direction: "_Direction") -> None:
        try:
            while piece := self._carry(source, direction):
                sink.sendall(piece)
            sink.shutdown(socket.SHUT_WR)
        except OSError:
            _shut_down(source)
            _shut_down(sink)

    def _carry(self, source: socket.socket, direction: "_Direction") -> bytes:
        """The next piece, once it has spent its time on the air."""
        backlog = _has_data(source)
        source.recv(1, socket.MSG_PEEK)
        rate_bytes_per_s = self._wait_for_rate()
        piece = source.recv(max(MIN_PIECE_BYTES, int(rate_bytes_per_s * PIECE_S)))
        arrival_s = direction.book(len(piece), rate_bytes_per_s, backlog=backlog)
        if (wait_s := arrival_s - time.monotonic()) > 0:
            time.sleep(wait_s)
        return piece

    def _wait_for_rate(self) -> float:
        while (rate_mbps := self.rate_mbps) <= 0:
            if self._closing.wait(0.02):
                raise ConnectionAbortedError
        return rate_mbps * BYTES_PER_S_PER_MBPS


class _Direction:
    """The air time of one direction."""

    def __init__(self) -> None:
        self.carried_bytes = 0
        self._free_at_s = 0.0
        self._lock = threading.Lock()

    def book(self, size_bytes: int, rate_bytes_per_s: float, *, backlog: bool) -> float:
        """When these bytes will have arrived. An idle link saves up no credit."""
        with self._lock:
            earliest_s = time.monotonic() - (CATCH_UP_S if backlog else 0)
            self._free_at_s = max(self._free_at_s, earliest_s) + size_bytes / rate_bytes_per_s
            self.carried_bytes += size_bytes
            return self._free_at_s


def _has_data(connection: socket.socket) -> bool:
    try:
        return bool(connection.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT))
    except BlockingIOError:
        return False


def _shut_down(connection: socket.socket) -> None:
    """Unlike closing, this wakes a thread that is blocked on the socket."""
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
