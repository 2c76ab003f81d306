"""The process that serves HTTP: the Open Inference Protocol, DeepStack's routes and the page."""

import contextlib
import logging
import socket
import traceback
from collections.abc import Awaitable, Callable, Iterator
from http import HTTPStatus
from pathlib import Path

from aiohttp import web
from aiohttp.http import HttpProcessingError

from placerd.core.errors import PlacerdError
from placerd.daemon.serving.messages import HttpSettings
from placerd.pipeline.engines.memory import available_bytes
from placerd.support.addresses import format_address
from placerd.web.access import Access
from placerd.web.bodies import check_length, json_reply
from placerd.web.budget import MAX_TRANSFER_S, Budget
from placerd.web.connections import MAX_CONNECTIONS, Connections
from placerd.web.context import ServerContext
from placerd.web.deepstack import DeepStackRoutes
from placerd.web.errors import NotNowError, RequestError
from placerd.web.listening import listen_patiently
from placerd.web.oip import OipRoutes
from placerd.web.page import PageRoutes
from placerd.web.parent import Parent, run_as_child
from placerd.web.picture_reader import PictureReader
from placerd.web.previews import Previews
from placerd.web.problems import DecodingFailures
from placerd.web.worker_client import WorkerClient

log = logging.getLogger(__name__)

# Bodies and replies may hold this share of the memory that is free at the start.
MEMORY_SHARE = 1 / 10
MAX_MEMORY_BYTES = 256 << 20
# The kernel doubles it, and charges it to the service, for each direction of each connection.
SOCKET_BUFFER_BYTES = 128 << 10
READ_BUFFER_BYTES = 64 << 10
MAX_HEADERS = 64
# Longer than the minute after which most proxies and clients give up an idle connection.
KEEP_ALIVE_S = 620.0

_SAFETY_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": (
        "default-src 'self'; img-src 'self' data:; base-uri 'none'; form-action 'none'; "
        "frame-ancestors 'none'"
    ),
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}
_ERROR_HEADERS = {
    HTTPStatus.UNAUTHORIZED: {"WWW-Authenticate": "Bearer"},
    HTTPStatus.SERVICE_UNAVAILABLE: {"Retry-After": "1"},
}

Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]


def make_app(
    context: ServerContext, previews: Previews, connections: Connections
) -> web.Application:
    @web.middleware
    async def guarded(request: web.Request, handler: Handler) -> web.StreamResponse:
        with connections.busy(request.protocol):
            return await _answer(request, handler)

    async def add_safety_headers(_: web.Request, reply: web.StreamResponse) -> None:
        reply.headers.update(_SAFETY_HEADERS)

    app = web.Application(middlewares=[guarded])
    app.on_response_prepare.append(add_safety_headers)
    for part in (OipRoutes(context), DeepStackRoutes(context), PageRoutes(context, previews)):
        app.add_routes(part.routes())
    return app


async def _answer(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        check_length(request)
        with _freeing_bodies():
            return await handler(request)
    except RequestError as error:
        status, reason = error.status, str(error)
    except NotNowError as error:
        status, reason = HTTPStatus.SERVICE_UNAVAILABLE, str(error)
    except PlacerdError as error:
        status, reason = HTTPStatus.INTERNAL_SERVER_ERROR, str(error)
    except web.HTTPException as error:
        status = HTTPStatus(error.status)
        reason = f"placerd does not serve {request.method} {request.raw_path[:200]!a}"
    # The Open Inference Protocol's error has no other field.
    fields = {} if request.path.startswith("/v2") else {"success": False}
    reply = json_reply(fields | {"error": reason}, status)
    reply.headers.update(_ERROR_HEADERS.get(status, {}))
    if not request.content.is_eof():
        reply.force_close()
    return reply


@contextlib.contextmanager
def _freeing_bodies() -> Iterator[None]:
    """An exception's frames would hold a request's body until the next garbage collection."""
    try:
        yield
    except BaseException as error:
        link: BaseException | None = error
        while link:
            traceback.clear_frames(link.__traceback__)
            link = link.__context__
        raise


async def serve(settings: HttpSettings, parent: Parent) -> None:
    worker, connections = WorkerClient(settings.frame_socket), Connections()
    context = ServerContext(
        parent=parent,
        access=Access(settings),
        budget=Budget(min(MAX_MEMORY_BYTES, int(MEMORY_SHARE * available_bytes()))),
        worker=worker,
        pictures=PictureReader(worker, DecodingFailures(parent).note),
    )
    runner = web.AppRunner(
        make_app(context, Previews(Path(settings.runtime_dir)), connections),
        access_log=None,
        # A caller that hangs up takes its frame with it.
        handler_cancellation=True,
        # Bodies are decompressed as they are charged to the budget.
        auto_decompress=False,
        read_bufsize=READ_BUFFER_BYTES,
        max_headers=MAX_HEADERS,
        keepalive_timeout=KEEP_ALIVE_S,
        # Many clients read a refusal only once they have sent their whole body.
        lingering_time=MAX_TRANSFER_S,
    )
    await runner.setup()
    assert runner.server
    logging.getLogger("aiohttp.server").addFilter(_is_our_fault)
    listener = await listen_patiently(settings.listen, "http", parent)
    for option in (socket.SO_RCVBUF, socket.SO_SNDBUF):
        listener.setsockopt(socket.SOL_SOCKET, option, SOCKET_BUFFER_BYTES)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    listener.listen(2 * MAX_CONNECTIONS)
    log.info("serving http://%s/", format_address(settings.listen))
    await connections.serve(listener, runner.server)


def _is_our_fault(record: logging.LogRecord) -> bool:
    """Anyone can send malformed HTTP, and must not be able to fill the log with it."""
    callers_faults = (HttpProcessingError, web.RequestPayloadError, ConnectionError)
    return not (record.exc_info and isinstance(record.exc_info[1], callers_faults))


if __name__ == "__main__":
    run_as_child(serve, HttpSettings)
