"""How many frames take each route, and how long they take, while conditions hold still.

Frames are a fluid. Each node has a CPU, a thread for codecs and a network interface, and a route
spends some seconds of each per frame. Routes fill in proportion to their shares until one of those
is full; the routes that need it stop there, and the rest take what spills over, unless
they are slower and lead to the same peer.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Literal

from msgspec import Struct

from placerd.core.plan import Codec, Route, Stage
from placerd.simulation.models import Workload
from placerd.simulation.simulator.pace import Pace

Resource = tuple[Literal["cpu", "codec", "interface", "duty"], str]
Holds = dict[int, Resource | None]
"""By route, what is full. None if it only has to keep its proportion to a route that is."""

# Assumed, on a Pi 4: CPU time for TLS and TCP at each end, and for passing a frame along.
NETWORK_S_PER_BYTE = 8e-9
HANDLING_S = 0.0005
# A codec is one thread among the several of a stage, so it takes only this much from the stage.
CODEC_CONTENTION = 0.7
# A camera's frames come more evenly than at random, so they queue this much of M/D/1's time.
BURSTINESS = 0.15
SPARE_FRAMES = 0.5
# Spilling takes CPU from the routes that were full already; this many rounds settle it.
_SPILL_ROUNDS = 3


class Hop(Struct, frozen=True):
    sender: str
    receiver: str
    split: int
    codec: Codec
    wire_bytes: int
    encode_s: float
    decode_s: float


class RouteCost(Struct, frozen=True, kw_only=True):
    """What one frame takes on one route."""

    route: Route
    stages_s: tuple[float, ...]
    """Of a lone frame."""
    paces: Mapping[str, Pace]
    hops: tuple[Hop, ...]
    limits_s: dict[Resource, float]
    """Time of the resources that hold this route back once they are full."""
    intrusions_s: dict[Resource, float]
    """CPU time on nodes where it has no stage, which it takes whether there is room or not."""
    busy_s: dict[str, float]
    """A lone frame's CPU time by node, without the stalls."""
    latency_s: float
    """With nothing ahead of it."""

    def may_pass(self, other: "RouteCost") -> bool:
        """The rule of the worker's lanes."""
        peers, others = ({hop.receiver for hop in cost.hops[:-1]} for cost in (self, other))
        quicker = max(self.limits_s.values()) <= max(other.limits_s.values())
        return quicker or peers.isdisjoint(others)


class RouteFlow(Struct, frozen=True):
    cost: RouteCost
    fps: float
    latency_s: float
    demands: tuple[float, ...]
    """By stage, that of all routes on its node."""


class Costing:
    """Works out what routes cost, for one model."""

    def __init__(self, workload: Workload, head: str, overlap_ratio: float) -> None:
        self._workload = workload
        self._head = head
        self._stall_ratio = 1 - overlap_ratio
        times_s = (block.time_ms / 1000 for block in workload.costs.blocks)
        self._elapsed_s = tuple(itertools.accumulate(times_s, initial=0.0))

    def cost(
        self,
        route: Route,
        paces: Mapping[str, Pace],
        path: Callable[[str, str], tuple[float, float]],
    ) -> RouteCost:
        """`path` gives the bytes per second and the round trip in seconds between two nodes."""
        stages_s = tuple(
            self._stage_s(stage) / paces[stage.node].inference for stage in route.stages
        )
        compute_s = {
            stage.node: time_s for stage, time_s in zip(route.stages, stages_s, strict=True)
        }
        hops = self._hops(route, paces)
        codec_s = defaultdict(float, {self._head: HANDLING_S / paces[self._head].cpu})
        wire_s: dict[str, float] = {}
        travel_s = 0.0
        for hop in hops:
            network_s = HANDLING_S + hop.wire_bytes * NETWORK_S_PER_BYTE
            codec_s[hop.sender] += hop.encode_s + network_s / paces[hop.sender].cpu
            codec_s[hop.receiver] += hop.decode_s + network_s / paces[hop.receiver].cpu
            bytes_per_s, round_trip_s = path(hop.sender, hop.receiver)
            wire_s[hop.sender] = hop.wire_bytes / bytes_per_s
            travel_s += wire_s[hop.sender] + round_trip_s / 2

        limits_s: dict[Resource, float] = {}
        intrusions_s: dict[Resource, float] = {}
        busy_s = {}
        for node, seconds in codec_s.items():
            busy_s[node] = compute_s.get(node, 0.0) + CODEC_CONTENTION * seconds
            full_s = busy_s[node] / paces[node].full_gain / paces[node].share
            stall_s = self._stall_ratio * min(full_s, wire_s.get(node, 0.0))
            (limits_s if node in compute_s else intrusions_s)["cpu", node] = full_s + stall_s
            if paces[node].duty_ratio < 1:
                limits_s["duty", node] = busy_s[node] / (paces[node].duty_ratio * paces[node].share)
            if node in wire_s:
                limits_s["codec", node] = seconds
                limits_s["interface", node] = wire_s[node] + stall_s
        return RouteCost(
            route=route,
            stages_s=stages_s,
            paces=paces,
            hops=hops,
            limits_s=limits_s,
            intrusions_s=intrusions_s,
            busy_s=busy_s,
            latency_s=sum(stages_s) + sum(codec_s.values()) + travel_s,
        )

    def _stage_s(self, stage: Stage) -> float:
        time_s = self._elapsed_s[stage.end] - self._elapsed_s[stage.start]
        if stage.end - stage.start == self._workload.costs.block_count:
            return time_s
        return time_s + self._workload.stage_overhead_ratio * self._elapsed_s[-1]

    def _hops(self, route: Route, paces: Mapping[str, Pace]) -> tuple[Hop, ...]:
        costs = self._workload.costs
        results = Stage(self._head, costs.block_count, costs.block_count, "raw")
        hops = []
        sender = self._head
        for stage in (*route.stages, results):
            if stage.node != sender:
                cost = costs.transfers[stage.start][stage.codec]
                encode_s = cost.encode_ms / 1000 / paces[sender].cpu
                decode_s = cost.decode_ms / 1000 / paces[stage.node].cpu
                place = (sender, stage.node, stage.start, stage.codec)
                hops.append(Hop(*place, cost.wire_bytes, encode_s, decode_s))
            sender = stage.node
        return tuple(hops)


def solve(costs: Sequence[RouteCost], offered_fps: float, head: str) -> list[RouteFlow]:
    rates = [0.0] * len(costs)
    held_by: Holds = {}
    for _ in range(_SPILL_ROUNDS):
        _fill(costs, rates, held_by, offered_fps)
        if not _give_way(costs, rates) or len(held_by) == len(costs):
            break
    used = _usage(costs, rates)
    head_cpu: Resource = ("cpu", head)
    home_fps = sum(fps for c, fps in zip(costs, rates, strict=True) if head_cpu in c.limits_s)
    flows = []
    for index, (cost, fps) in enumerate(zip(costs, rates, strict=True)):
        if not fps:
            continue
        demands = tuple(_demand(costs, rates, stage.node) for stage in cost.route.stages)
        stages = zip(cost.route.stages, cost.stages_s, demands, strict=True)
        latency_s = cost.latency_s + sum(
            lone_s * (cost.paces[stage.node].stretch(demand) - 1)
            for stage, lone_s, demand in stages
        )
        if held_by.get(index) == head_cpu:
            # The worker keeps one frame waiting behind those that the head computes.
            latency_s += 1 / home_fps
        elif held_by.get(index):
            latency_s = _full_latency_s(cost, latency_s, fps)
        else:
            full_s = _full_latency_s(cost, latency_s, fps)
            latency_s = min(latency_s + _queueing_s(cost, used), full_s)
        flows.append(RouteFlow(cost, fps, latency_s, demands))
    return flows


def _demand(costs: Sequence[RouteCost], rates: Sequence[float], node: str) -> float:
    return sum(fps * cost.busy_s.get(node, 0.0) for cost, fps in zip(costs, rates, strict=True))


def _usage(costs: Sequence[RouteCost], rates: Sequence[float]) -> defaultdict[Resource, float]:
    used: defaultdict[Resource, float] = defaultdict(float)
    for cost, fps in zip(costs, rates, strict=True):
        for resource, seconds in (*cost.limits_s.items(), *cost.intrusions_s.items()):
            used[resource] += fps * seconds
    return used


def _fill(
    costs: Sequence[RouteCost], rates: list[float], held_by: Holds, offered_fps: float
) -> None:
    """Raise `rates` until the load is carried or every route is held back by something."""
    while with_room := [index for index in range(len(costs)) if index not in held_by]:
        total_share = sum(costs[index].route.share for index in with_room)
        shares = [0.0] * len(costs)
        for index in with_room:
            shares[index] = costs[index].route.share / total_share
        used, growth = _usage(costs, rates), _usage(costs, shares)
        room_fps, tightest = min(
            ((1 - used[resource]) / growth[resource], resource)
            for index in with_room
            for resource in costs[index].limits_s
        )
        wanted_fps = offered_fps - sum(rates)
        added_fps = max(0.0, min(room_fps, wanted_fps))
        for index in with_room:
            rates[index] += added_fps * shares[index]
        if wanted_fps <= room_fps:
            return
        full = [index for index in with_room if tightest in costs[index].limits_s]
        for index in with_room:
            if index in full:
                held_by[index] = tightest
            elif not all(costs[index].may_pass(costs[other]) for other in full):
                held_by[index] = None


def _give_way(costs: Sequence[RouteCost], rates: list[float]) -> bool:
    """Slow the stages on a CPU that other routes' codecs have overfilled. False if none has."""
    overfull = {name: use for name, use in _usage(costs, rates).items() if use > 1 + 1e-9}
    for resource, use in overfull.items():
        own = sum(fps * c.limits_s.get(resource, 0.0) for c, fps in zip(costs, rates, strict=True))
        for index, cost in enumerate(costs):
            if own and resource in cost.limits_s:
                rates[index] *= max(0.0, 1 - (use - 1) / own)
    return bool(overfull)


def _full_latency_s(cost: RouteCost, unqueued_s: float, fps: float) -> float:
    """The worker lets in the frames that keep a route's slowest part busy, and a little more."""
    window = math.ceil(unqueued_s / max(cost.limits_s.values()) + SPARE_FRAMES)
    return max(unqueued_s, window / fps)


def _queueing_s(cost: RouteCost, used: Mapping[Resource, float]) -> float:
    return sum(
        BURSTINESS * seconds * used[resource] / (2 * max(1e-3, 1 - used[resource]))
        for resource, seconds in cost.limits_s.items()
    )
