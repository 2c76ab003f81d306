"""The plan's routes, and which of them can carry a frame just now."""

import time

from placerd.core.plan import CODECS_BY_PRECISION, Route, Stage
from placerd.core.profile import ModelProfile
from placerd.pipeline.engines.memory import available_bytes
from placerd.pipeline.protocol.messages import ModelOrders
from placerd.pipeline.runtime.context import WorkerContext
from placerd.pipeline.runtime.loaded_model import LoadedModel
from placerd.pipeline.worker.lanes import Lane

NO_ROUTE = "the model fits on no node, nor across the nodes that are there"
# The whole model stays built, for a quick failover, if it takes under this much of free memory.
STANDBY_MEMORY_SHARE = 0.25


class Router:
    def __init__(
        self, context: WorkerContext, model: LoadedModel, profile: ModelProfile, orders: ModelOrders
    ) -> None:
        self._context = context
        self._model = model
        self._node = context.settings.node
        self._whole = (0, profile.block_count)
        self._whole_bytes = profile.memory_bytes(*self._whole)
        self._standby = self._whole_bytes <= min(
            model.settings.session_cache_bytes, STANDBY_MEMORY_SHARE * available_bytes()
        )
        self._falling_back = False
        self.home = Lane((Stage(self._node, *self._whole),), self._node)
        self._planned: list[Lane] = []
        self._retired: list[Lane] = []
        self.follow_orders(orders)

    def follow_orders(self, orders: ModelOrders) -> None:
        self.orders = orders
        known = {lane.stages: lane for lane in (*self._retired, *self._planned, self.home)}
        shares: dict[Lane, float] = {}
        for route in filter(self._is_allowed, orders.routes or ()):
            lane = known.setdefault(route.stages, Lane(route.stages, self._node))
            shares[lane] = shares.get(lane, 0.0) + route.share
        for lane, share in shares.items():
            lane.share, lane.retired_s = share, None
        self._planned = list(shares)
        self._retired = [lane for lane in known.values() if lane.frames and lane not in shares]
        for lane in self._retired:
            lane.retired_s = lane.retired_s or time.monotonic()
        self._want_stages()

    def open_lanes(self) -> list[Lane]:
        """The plan's lanes that work. If none does, home; if that does not either, none."""
        lanes = [lane for lane in self._planned if self._works(lane)]
        if not lanes:
            return self.home_lanes()
        if self._falling_back and not self.home.frames:
            self._falling_back = False
            self._want_stages()
        return lanes

    def home_lanes(self) -> list[Lane]:
        if self._works(self.home):
            return [self.home]
        if not self._falling_back and not self.home_obstacle():
            self._falling_back = True
            self._want_stages()
        return []

    def home_obstacle(self) -> str | None:
        """Why this node cannot run the whole model."""
        if self._context.orders.shedding:
            return f"{self._node} is too hot to compute"
        if self._model.is_ready(self._whole):
            return None
        if not self._falling_back and self._whole_bytes > self._model.room_bytes:
            return f"the whole model does not fit in the memory of {self._node}"
        return self._model.obstacle(self._whole)

    def _works(self, lane: Lane) -> bool:
        if lane.home_span and (
            self._context.orders.shedding or not self._model.is_ready(lane.home_span)
        ):
            return False
        reachable = all(map(self._context.links.reaches, lane.peers))
        return reachable and time.monotonic() >= lane.resting_until_s

    def _is_allowed(self, route: Route) -> bool:
        """The planner keeps to these settings too, but a user's data must not depend on that."""
        orders = self.orders
        sends_inputs = route.split(self._node) < self._model.graph.first_split_past_inputs
        if orders.keep_input_local and sends_inputs:
            return False
        codecs = CODECS_BY_PRECISION[orders.transfer_precision]
        return all(stage.codec in codecs for stage in route.stages if stage.node != self._node)

    def _want_stages(self) -> None:
        orders = self.orders
        planned = [lane.home_span for lane in self._planned if lane.home_span]
        whole = [self._whole] if self._falling_back or self._standby else []
        self._model.want(orders.prepare if orders.hold else [*planned, *orders.prepare, *whole])
