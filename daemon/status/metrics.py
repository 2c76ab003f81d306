"""Serves /metrics, /healthz and /readyz."""

import errno
import logging
import socket
import socketserver
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from http import HTTPStatus
from typing import Any, Self

from prometheus_client import CollectorRegistry, MetricsHandler, ProcessCollector
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from placerd.core.errors import PlacerdError
from placerd.daemon.status.metric_families import metric_families
from placerd.daemon.status.readiness import reasons_not_ready
from placerd.daemon.status.status import Status, Totals
from placerd.support.addresses import Address, format_address
from placerd.support.logs import printable

log = logging.getLogger(__name__)

Snapshot = Callable[[], tuple[Status, Totals]]
Checks = Mapping[str, Callable[[], list[str]]]
"""By path, a function that lists what is wrong."""

# The thermal guard lives in this process, so idle callers must not use up its threads or files.
MAX_CONNECTIONS = 32
_IDLE_TIMEOUT_S = 5


class MetricsServer:
    """Listens while its `with` block runs. Each request calls `snapshot` or `healthy` afresh."""

    def __init__(self, listen: Address, snapshot: Snapshot, healthy: Callable[[], bool]) -> None:
        self._listen = listen
        self._snapshot = snapshot
        self._healthy = healthy
        self._registry = CollectorRegistry()
        self._registry.register(_SnapshotCollector(snapshot))
        ProcessCollector(registry=self._registry)

    def __enter__(self) -> Self:
        checks = {"/healthz": self._health_faults, "/readyz": self._readiness_faults}
        try:
            self._server = _Server(self._listen, self._registry, checks)
        except OSError as error:
            cause = "the port is in use" if error.errno == errno.EADDRINUSE else error.strerror
            raise PlacerdError(
                f"cannot serve metrics on {format_address(self._listen)}: {cause}. "
                "Set metrics.listen to another address, or to null to do without."
            ) from None
        self._thread = threading.Thread(target=self._server.serve, name="metrics", daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._server.stop()
        self._thread.join()
        self._server.server_close()

    @property
    def port(self) -> int:
        """The one in use, which the system chose if `listen` asked for 0."""
        return self._server.server_address[1]

    def _health_faults(self) -> list[str]:
        return [] if self._healthy() else ["a control loop has stalled"]

    def _readiness_faults(self) -> list[str]:
        return self._health_faults() or reasons_not_ready(self._snapshot()[0])


class _SnapshotCollector(Collector):
    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot

    def collect(self) -> Iterator[Metric]:
        return metric_families(*self._snapshot())


class _Server(socketserver.ThreadingTCPServer):
    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = MAX_CONNECTIONS

    def __init__(self, listen: Address, registry: CollectorRegistry, checks: Checks) -> None:
        self.checks = checks
        self.address_family, *_, address = socket.getaddrinfo(
            listen.host, listen.port, type=socket.SOCK_STREAM
        )[0]
        self._slots = threading.Semaphore(MAX_CONNECTIONS)
        self._stopping = threading.Event()
        super().__init__(address, _Handler.factory(registry))  # type: ignore[arg-type]

    def serve(self) -> None:
        """Like `serve_forever`, without waking twice a second to ask whether to stop."""
        while not self._stopping.is_set():
            self.handle_request()

    def stop(self) -> None:
        self._stopping.set()
        self.socket.shutdown(socket.SHUT_RDWR)

    def verify_request(self, *_: Any) -> bool:
        return self._slots.acquire(blocking=False)

    def finish_request(self, *arguments: Any) -> None:
        try:
            super().finish_request(*arguments)
        finally:
            self._slots.release()

    def handle_error(self, *_: Any) -> None:
        if not isinstance(sys.exception(), OSError):
            log.exception("A request for metrics failed")


class _Handler(MetricsHandler):
    server: _Server
    timeout = _IDLE_TIMEOUT_S

    def do_GET(self) -> None:  # noqa: N802
        path = self.path.partition("?")[0]
        if path == "/metrics":
            super().do_GET()
        elif path not in self.server.checks:
            self._answer(HTTPStatus.NOT_FOUND, "placerd serves /metrics, /healthz and /readyz")
        elif faults := self.server.checks[path]():
            self._answer(HTTPStatus.SERVICE_UNAVAILABLE, "\n".join(map(printable, faults)))
        else:
            self._answer(HTTPStatus.OK, "ok")

    def _answer(self, status: HTTPStatus, text: str) -> None:
        self.send_response(status)
        self.send_header("Content-Type", "text/plain; charset=utf-8")
        self.end_headers()
        self.wfile.write(f"{text}\n".encode())
