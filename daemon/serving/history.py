"""The last ten minutes of a node's status, for the page's charts."""

import collections

from msgspec import Struct

from placerd.core.plan import Route
from placerd.daemon.status.status import BoardStatus, Status

SPAN_S = 600.0
SAMPLE_PERIOD_S = 2.0
MAX_CHANGES = 100


class BoardSample(Struct, frozen=True, kw_only=True):
    temperature_c: float | None
    clock_mhz: float | None
    power_w: float
    link_mbps: float | None


class ModelSample(Struct, frozen=True, kw_only=True):
    fps: float
    latency_ms: float | None


class StatusSample(Struct, frozen=True, kw_only=True):
    at_s: float
    boards: dict[str, BoardSample]
    models: dict[str, ModelSample]
    results: dict[str, int]
    """By source, how many good ones it has had."""


class PlanChange(Struct, frozen=True, kw_only=True):
    """A model has moved to other routes. New shares, codecs and clocks alone do not count."""

    at_s: float
    model: str
    routes: tuple[Route, ...]


class PageHistory:
    def __init__(self) -> None:
        self.samples: collections.deque[StatusSample] = collections.deque()
        self.changes: collections.deque[PlanChange] = collections.deque(maxlen=MAX_CHANGES)
        self._routes: dict[str, set[str]] = {}

    def note(self, status: Status, at_s: float) -> None:
        plans = {name: model.plan for name, model in status.models.items() if model.plan}
        routes = {name: {route.label for route in plan.routes} for name, plan in plans.items()}
        for name, plan in plans.items():
            if routes[name] != self._routes.get(name):
                self.changes.append(PlanChange(at_s=at_s, model=name, routes=plan.routes))
        self._routes = routes
        if not self.samples or at_s // SAMPLE_PERIOD_S > self.samples[-1].at_s // SAMPLE_PERIOD_S:
            self.samples.append(_sample(status, at_s))
        for kept in (self.samples, self.changes):
            while kept and kept[0].at_s < at_s - SPAN_S:
                kept.popleft()


def _sample(status: Status, at_s: float) -> StatusSample:
    boards = {status.node: _board_sample(status, None)}
    boards |= {peer.node: _board_sample(peer, peer.bandwidth_mbps) for peer in status.peers}
    models = {
        name: ModelSample(fps=model.frames.fps, latency_ms=model.frames.arrival_latency_ms)
        for name, model in status.models.items()
    }
    results = {
        name: source.frames.get("published", 0) + source.frames.get("lost", 0)
        for name, source in status.sources.items()
    }
    return StatusSample(at_s=at_s, boards=boards, models=models, results=results)


def _board_sample(board: BoardStatus, link_mbps: float | None) -> BoardSample:
    clocks_mhz = [domain.actual_mhz for domain in board.frequency_domains if domain.actual_mhz]
    return BoardSample(
        temperature_c=board.temperature_c,
        clock_mhz=max(clocks_mhz, default=None),
        power_w=board.power_w,
        link_mbps=link_mbps,
    )
