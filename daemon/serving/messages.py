"""What the control process and its serving children say to each other."""

from msgspec import Struct

from placerd.core.problem import Problem
from placerd.daemon.serving.history import PlanChange, StatusSample
from placerd.daemon.status.status import Status
from placerd.support.addresses import Address


class HttpSettings(Struct, frozen=True, kw_only=True):
    listen: Address
    token: str | None
    open: bool
    frame_socket: str
    runtime_dir: str


class FrigateSettings(Struct, frozen=True, kw_only=True):
    listen: Address
    model: str | None
    timeout_ms: float
    frame_socket: str


class PageView(Struct, frozen=True, kw_only=True):
    """All that the page shows, apart from pictures. Times are seconds since the daemon started."""

    ticket: int
    """That of the `WantView` which this answers."""
    started: float
    """When the daemon started, in seconds since 1970."""
    now_s: float
    status_s: float
    status: Status
    samples: tuple[StatusSample, ...]
    changes: tuple[PlanChange, ...]


class ServerOrder(Struct, frozen=True, kw_only=True):
    """It changes only with the models or on request, so a child with no callers sleeps."""

    models: tuple[str, ...] = ()
    ready_models: tuple[str, ...] = ()
    view: PageView | None = None


class WantView(Struct, frozen=True, tag=True):
    ticket: int


class ServerProblems(Struct, frozen=True, tag=True):
    problems: tuple[Problem, ...]


ServerEvent = WantView | ServerProblems
