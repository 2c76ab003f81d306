"""The searches behind the shortlist. Each asks what would be best if one thing were different."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from placerd.core.cost.cost import CostModel, Load
from placerd.core.cost.node import Level
from placerd.core.cost.routes import Flags
from placerd.core.search.search import Conditions, Mix, RouteSearch
from placerd.core.tuning import Tuning

WORSE_LINK_SLOWDOWN = 2.5
BETTER_LINK_SLOWDOWN = 0.5
SHORT_HORIZON_S = 2.0
# With this much more capacity than is required, queues are short.
ROOMY = 1.3
# In a larger cluster, only the nodes that are nearest their limits are slowed one at a time.
NODES_SLOWED_ALONE = 2
# Cables stay well under this, and Wi-Fi that drops out is above it.
UNSTEADY_SPREAD = 0.15


class Proposal(NamedTuple):
    origin: str
    mix: Mix
    levels: Sequence[Level]
    low_floor: bool = False


class Proposer:
    def __init__(self, model: CostModel, search: RouteSearch, tuning: Tuning) -> None:
        self._model = model
        self._search = search
        self._tuning = tuning
        self._goal = model.observation.goal
        demand = model.demand
        margin = 1 + tuning.headroom_for(self._goal)
        self._rate_fps, self.peak_rate_fps = margin * demand.required_fps, margin * demand.peak_fps
        if demand.one_at_a_time and self._goal.objective == "throughput":
            self._rate_fps = min(demand.offered_fps, 1.0)
        self._thrifty = self._goal.objective == "energy" and math.isfinite(self._rate_fps)
        self.low_floor = self._goal.lets_frames_wait
        """A raised floor buys only latency."""
        # Where latency counts, the head alone may be the slow way.
        timed = self._goal.objective == "latency" or self._goal.max_latency_ms is not None
        spreads = {} if timed else model.link_spreads
        self._hedged_peers = {peer for peer, spread in spreads.items() if spread > UNSTEADY_SPREAD}
        self.conditions = self._within(model.allowed_heat)

    def searched(self, current: Mix) -> Iterator[Proposal]:
        """The best plans by the cost model, from the least change to the most."""
        search, conditions = self._search, self.conditions
        if current:
            yield from self._searches("retuned", search.only(current))
        yield from self._searches("best", None)
        if len(self._model.nodes) > 2:
            yield from self._searches("short", search.only(range(search.short_count)))
        yield self.clocked("one_route", search.best_route(conditions))
        ready = search.new_sessions == 0
        if (ready & search.possible).sum() > len(current):
            yield from self._searches("ready", ready)
        if search.possible[0]:
            yield self.clocked("local", {0: 1.0})
        if len(self._model.nodes) > 1:
            for origin, slowdown in (
                ("worse_link", WORSE_LINK_SLOWDOWN),
                ("better_link", BETTER_LINK_SLOWDOWN),
            ):
                mix = search.best_mix(conditions._replace(link_slowdown=slowdown))
                yield self.clocked(origin, mix)

    def reclocked(self, best: Proposal, *, reshare: bool) -> Iterator[Proposal]:
        """The best plan's routes at other clocks, with the shares that suit those."""
        among = self._search.only(best.mix)
        for origin, levels in self._other_levels(best):
            if levels == best.levels:
                continue
            mix = best.mix
            if reshare and len(mix) > 1:
                heat = [math.inf] * len(levels)
                conditions = self.conditions._replace(
                    levels=levels, allowed_heat=heat, any_latency=True
                )
                mix = self._search.best_mix(conditions, among)
            yield Proposal(origin, mix, levels, self.low_floor)

    def clocked(self, origin: str, mix: Mix) -> Proposal:
        """The mix at the clocks that suit the objective."""
        return Proposal(
            origin, mix, self._levels_for(mix, self._model.allowed_heat), self.low_floor
        )

    def thrifty_levels(self, mix: Mix, fps: float) -> list[Level]:
        """The levels at which the mix carries that rate for the least power."""
        return self._thriftiest(self._search.load(mix), self._model.allowed_heat, fps)

    def hedged(self, mix: Mix) -> Mix:
        """Over an unsteady link, keep a route on the head for frames to spill to when it fails."""
        stages = (stage for number in mix for stage in self._search.routes[number])
        if self._hedged_peers and any(stage.node in self._hedged_peers for stage in stages):
            return self._search.with_standby(mix)
        return mix

    def _searches(self, origin: str, among: Flags | None) -> Iterator[Proposal]:
        mix = self._search.best_mix(self.conditions, among)
        yield self.clocked(origin, mix)
        if math.isinf(self.conditions.rate_fps) or len(self._model.nodes) == 1:
            return
        # Many slow nodes can beat one fast one, in energy where the voltage falls with the
        # clock, and in latency where frames queue.
        widest = self.conditions._replace(rate_fps=math.inf)
        spread = self.clocked(f"{origin}_spread", self._search.best_mix(widest, among))
        if self._thrifty and len(spread.mix) > 1:
            slow = self.conditions._replace(levels=spread.levels)
            spread = self.clocked(spread.origin, self._search.best_mix(slow, among))
        yield spread
        if self._goal.objective == "latency" or self._goal.max_latency_ms is not None:
            roomy = self.conditions._replace(rate_fps=ROOMY * self.conditions.rate_fps)
            yield self.clocked(f"{origin}_roomy", self._search.best_mix(roomy, among))

    def _within(self, allowed_heat: Sequence[float]) -> Conditions:
        pairs = zip(self._model.nodes, allowed_heat, strict=True)
        levels = [node.fastest_level(allowed) for node, allowed in pairs]
        return Conditions(levels, allowed_heat, self._rate_fps, self._thrifty)

    def _levels_for(self, mix: Mix, allowed_heat: Sequence[float]) -> list[Level]:
        load = self._search.load(mix)
        if self._thrifty:
            return self._quickened(self._thriftiest(load, allowed_heat, self._rate_fps), load)
        offered_fps = self._model.demand.offered_fps
        # An idle node gets the level that it could keep up, since work may spill over to it.
        return [
            node.fastest_level(allowed, offered_fps * work_s if work_s else math.inf)
            for node, allowed, work_s in zip(
                self._model.nodes, allowed_heat, load.work_s, strict=True
            )
        ]

    def _thriftiest(self, load: Load, allowed_heat: Sequence[float], fps: float) -> list[Level]:
        levels = []
        for node, allowed, work_s, wire_s in zip(
            self._model.nodes, allowed_heat, load.work_s, load.wire_s, strict=True
        ):
            free = max(1 - self._model.serial_ratio * wire_s * fps, 1e-9)
            levels.append(node.thriftiest_level(allowed, work_s * fps / free))
        return levels

    def _quickened(self, levels: list[Level], load: Load) -> list[Level]:
        """Raise clocks, where that is cheapest, until the latency limit is kept."""
        if self._goal.max_latency_ms is None:
            return levels
        nodes = self._model.nodes
        limit_s = self._goal.max_latency_ms / 1000 / self._tuning.latency_margin
        fps = min(self._model.demand.offered_fps, self._rate_fps)
        while self._model.latency_s(load, levels, fps) > limit_s:
            offers = []
            for number, (node, level) in enumerate(zip(nodes, levels, strict=True)):
                faster = node.step(level, 1)
                if load.work_s[number] and faster is not level:
                    joules = node.busy_w(faster) * faster.slowdown
                    joules -= node.busy_w(level) * level.slowdown
                    offers.append((joules / (level.slowdown - faster.slowdown), number, faster))
            if not offers:
                break
            _, number, levels[number] = min(offers, key=lambda offer: offer[:2])
        return levels

    def _other_levels(self, best: Proposal) -> Iterator[tuple[str, list[Level]]]:
        nodes, margin_c = self._model.nodes, self._tuning.margin_c
        work_s = self._search.load(best.mix).work_s
        busy = [number for number, seconds in enumerate(work_s) if seconds]

        def stepped(numbers: Sequence[int], steps: int) -> list[Level]:
            return [
                node.step(level, steps) if number in numbers else level
                for number, (node, level) in enumerate(zip(nodes, best.levels, strict=True))
            ]

        yield "slower", stepped(busy, -1)
        yield "faster", stepped(busy, 1)
        if len(busy) > 1:
            hottest = sorted(busy, key=self._model.allowed_heat.__getitem__)
            for number in hottest[:NODES_SLOWED_ALONE]:
                yield "spare_peer" if number else "spare_head", stepped([number], -1)
        for origin, horizon_s in (("sustained", math.inf), ("sprint", SHORT_HORIZON_S)):
            allowed_heat = [node.allowed_heat(horizon_s, margin_c) for node in nodes]
            yield origin, self._levels_for(best.mix, allowed_heat)
        yield (
            "much_faster" if self._thrifty else "much_slower",
            stepped(busy, 3 if self._thrifty else -3),
        )
