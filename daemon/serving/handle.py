"""Keeps the serving children going, tells them of the node's models, and hears their problems."""

import importlib.util
import threading
import time

from msgspec.structs import replace

from placerd.core.problem import Problem
from placerd.daemon.config.config import Config
from placerd.daemon.config.secrets import read_http_token
from placerd.daemon.serving.history import PageHistory
from placerd.daemon.serving.messages import (
    FrigateSettings,
    HttpSettings,
    PageView,
    ServerEvent,
    ServerOrder,
    WantView,
)
from placerd.daemon.status.status import Status
from placerd.support.addresses import parse_address
from placerd.support.child import Child


class ServerHandle:
    """One child, which serves nothing until the first `update`."""

    def __init__(self, module: str, settings: object, *, title: str, library: str) -> None:
        self.problems: tuple[Problem, ...] = ()
        self._title, self._library = title, library
        self._started, self._started_s = time.time(), time.monotonic()
        self._history = PageHistory() if isinstance(settings, HttpSettings) else None
        # Guards what follows, which the agent's loop and the child's thread share.
        self._lock = threading.Lock()
        self._latest: tuple[Status, float] | None = None
        self._order = ServerOrder()
        self._child = Child(
            module,
            settings=settings,
            event_type=ServerEvent,
            on_event=self._on_event,
            on_exit=self._on_exit,
        )

    def start(self) -> None:
        if importlib.util.find_spec(self._library):
            self._child.start()
        else:
            message = f"{self._title} needs the library {self._library}, which is not installed."
            fix = "Run install.sh again, or in a clone: pip install '.[serve]'"
            self.problems = (Problem(code="server", message=message, fix=fix),)

    def stop(self) -> None:
        self._child.stop()

    def update(self, status: Status, now_s: float) -> None:
        at_s = round(now_s - self._started_s, 2)
        ready = tuple(name for name, model in status.models.items() if model.ready)
        with self._lock:
            self._latest = (status, at_s)
            if self._history:
                self._history.note(status, at_s)
            self._give(replace(self._order, models=tuple(status.models), ready_models=ready))

    def _give(self, order: ServerOrder) -> None:
        self._order = order
        self._child.order(order)

    def _on_event(self, event: ServerEvent) -> None:
        if not isinstance(event, WantView):
            self.problems = event.problems
            return
        with self._lock:
            assert self._latest
            assert self._history
            view = PageView(
                ticket=event.ticket,
                started=self._started,
                now_s=time.monotonic() - self._started_s,
                status=self._latest[0],
                status_s=self._latest[1],
                samples=tuple(self._history.samples),
                changes=tuple(self._history.changes),
            )
            self._give(replace(self._order, view=view))

    def _on_exit(self, _status: int) -> None:
        message = f"{self._title} has died, and is being started again."
        fix = "If that goes on, the log says why: journalctl -u placerd -e"
        self.problems = (Problem(code="server", message=message, fix=fix),)


def make_servers(config: Config) -> tuple[ServerHandle, ...]:
    """Each is a process of its own, so that a flood of HTTP never makes Frigate's answers late."""
    http, frigate, node = config.http, config.frigate, config.node
    servers = []
    if http.listen:
        http_settings = HttpSettings(
            listen=parse_address(http.listen),
            token=read_http_token(config),
            open=http.open,
            frame_socket=str(node.frame_socket),
            runtime_dir=str(node.runtime_dir),
        )
        title = "The HTTP server"
        servers.append(
            ServerHandle("placerd.web.server", http_settings, title=title, library="aiohttp")
        )
    if frigate.listen:
        frigate_settings = FrigateSettings(
            listen=parse_address(frigate.listen),
            model=frigate.model,
            timeout_ms=frigate.timeout_ms,
            frame_socket=str(node.frame_socket),
        )
        title = "The server for Frigate"
        servers.append(
            ServerHandle("placerd.web.frigate", frigate_settings, title=title, library="zmq")
        )
    return tuple(servers)
