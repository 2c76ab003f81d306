"""The cost model: the rate, latency, power and temperature to expect of any plan.

Each frame takes time from the CPUs and the network interfaces on its route. Whichever of them
fills up first sets the rate. Nodes are numbered, the head first.
"""

import operator
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from placerd.core.cost.calibration import (
    FULLEST_RATIO,
    SLOWEST_LINK_BYTES_PER_S,
    Calibration,
    LinkEstimate,
    queue_ratio,
)
from placerd.core.cost.demand import Demand
from placerd.core.cost.estimators import Floats
from placerd.core.cost.node import Level, NodeModel
from placerd.core.cost.routes import RouteSet
from placerd.core.observation import Observation
from placerd.core.prediction import Bottleneck, Prediction
from placerd.core.tuning import Tuning

# What a busy network interface adds to a Pi's draw. A rough figure, which mostly settles ties.
SENDING_W = 0.5
# So that a part which is exactly full counts as full.
ROUNDING_UP = 1 + 1e-9


class Load(NamedTuple):
    """What one frame asks of the cluster, on average over a plan's routes."""

    work_s: list[float]
    """By node, its time at its top clock: a stage's time with every slot busy, ÷ slots."""
    wire_s: list[float]
    """By node, time on its network interface."""
    flight_s: float


class CostModel:
    """The calibration and one observation, put together for one decision."""

    def __init__(
        self,
        observation: Observation,
        calibration: Calibration,
        demand: Demand,
        tuning: Tuning,
        links: dict[tuple[str, str], LinkEstimate],
        link_caution: float,
    ) -> None:
        self.observation = observation
        self.demand = demand
        self.names = [observation.head, *(n for n in observation.nodes if n != observation.head)]
        learned = [calibration.nodes[name] for name in self.names]
        self.nodes = [
            NodeModel(name, observation.nodes[name], node, observation.pin)
            for name, node in zip(self.names, learned, strict=True)
        ]
        self.allowed_heat = [n.allowed_heat(tuning.horizon_s, tuning.margin_c) for n in self.nodes]
        self.serial_ratio = calibration.flow.serial_ratio
        self.latency_factor = calibration.flow.latency_factor
        # A client that waits for each result keeps its route full, yet never queues.
        self_paced = demand.one_at_a_time and observation.goal.objective == "throughput"
        self._burstiness = 0.0 if self_paced else calibration.flow.burstiness
        self._fullest = FULLEST_RATIO if demand.one_at_a_time else 1.0
        self.wire_bytes = calibration.transfers.wire_bytes.copy()
        self.encode_s, self.decode_s = calibration.transfers.cpu_s()
        self.elapsed_s = np.array([node.timing.elapsed_s(calibration.blocks) for node in learned])
        self.elapsed_s /= [[node.slot_gain] for node in self.nodes]
        self.codec_slowness = np.array([node.codec_slowness.value for node in learned])
        self.link_spreads = {
            receiver: link.spread
            for (sender, receiver), link in calibration.links.items()
            if sender == observation.head
        }
        self.byte_s, self.flight_s = _link_tables(self.names, links, link_caution)

    def price(self, routes: RouteSet) -> Floats:
        """A column for each route, holding a `Load`: work by node, wire by node, flight."""
        count, size = len(self.names), len(routes)
        hop = (routes.split, routes.codec)
        pair = (routes.sender, routes.receiver)
        rows = (routes.node, routes.sender, routes.receiver, routes.interface + count)
        seconds = (
            self.elapsed_s[routes.node, routes.end] - self.elapsed_s[routes.node, routes.start],
            self.encode_s[hop] * self.codec_slowness[routes.sender],
            self.decode_s[hop] * self.codec_slowness[routes.receiver],
            self.wire_bytes[hop] * self.byte_s[pair],
        )
        columns = np.concatenate((routes.route, *[routes.hop_route] * 3))
        cells = np.concatenate(rows) * size + columns
        table = np.bincount(cells, np.concatenate(seconds), (2 * count + 1) * size)
        prices = table.astype(np.float64, copy=False).reshape(2 * count + 1, size)
        prices[-1] = np.bincount(routes.hop_route, self.flight_s[pair], size)
        return prices

    def load(self, column: Floats) -> Load:
        seconds, count = column.tolist(), len(self.names)
        return Load(seconds[:count], seconds[count:-1], seconds[-1])

    def occupancy(
        self, levels: Sequence[Level], allowed_heat: Sequence[float], link_slowdown: float = 1.0
    ) -> Floats:
        """The matrix that turns priced routes into seconds of each CPU and each interface."""
        count = len(self.names)
        matrix = np.zeros((2 * count, 2 * count + 1))
        for cpu, (node, level) in enumerate(zip(self.nodes, levels, strict=True)):
            interface = cpu + count
            matrix[cpu, cpu] = level.slowdown / node.duty(level, allowed_heat[cpu])
            matrix[cpu, interface] = self.serial_ratio * link_slowdown
            matrix[interface, interface] = link_slowdown
            matrix[interface, cpu] = self.serial_ratio * level.slowdown
        return matrix

    def latency_weights(self, levels: Sequence[Level], link_slowdown: float = 1.0) -> Floats:
        """The vector that turns priced routes into seconds of latency."""
        work = (n.slot_gain * level.slowdown for n, level in zip(self.nodes, levels, strict=True))
        weights = [*work, *[link_slowdown] * len(levels), 1.0]
        return np.multiply(weights, self.latency_factor, dtype=np.float64)

    def energy_weights(self, levels: Sequence[Level], link_slowdown: float = 1.0) -> Floats:
        """The vector that turns priced routes into joules a frame, above idle."""
        pairs = zip(self.nodes, levels, strict=True)
        work = [node.busy_w(level) * level.slowdown for node, level in pairs]
        return np.array([*work, *[SENDING_W * link_slowdown] * len(levels), 0.0])

    def predict(
        self, load: Load, levels: Sequence[Level], allowed_heat: Sequence[float]
    ) -> Prediction:
        period_s, bottleneck = self._period_s(load, levels, allowed_heat)
        capacity_fps = 1 / period_s if period_s else 0.0
        if self.demand.offered_fps < capacity_fps:
            bottleneck = "demand"
        fps = min(capacity_fps, self.demand.offered_fps)
        power_w = SENDING_W * fps * sum(load.wire_s)
        temperature_c = {}
        for node, level, work_s in zip(self.nodes, levels, load.work_s, strict=True):
            heat = node.heat(level, fps * work_s * level.slowdown)
            power_w += node.power_w(heat)
            if node.heating:
                temperature_c[node.name] = node.heating.steady_c(heat)
        return Prediction(
            fps=fps,
            capacity_fps=capacity_fps,
            latency_ms=1000 * self.latency_s(load, levels, fps),
            power_w=power_w,
            temperature_c=temperature_c,
            bottleneck=bottleneck,
        )

    def spill_fps(self, loads: Iterable[Load], levels: Sequence[Level]) -> float:
        """What routes carry together when each in turn takes all the room that is left."""
        nodes = zip(self.nodes, levels, self.allowed_heat, strict=True)
        slowdowns = [level.slowdown / node.duty(level, allowed) for node, level, allowed in nodes]
        room, total_fps = [1.0] * (2 * len(slowdowns)), 0.0
        for load in loads:
            needs = [*map(operator.mul, load.work_s, slowdowns), *load.wire_s]
            fps = min(left / need for left, need in zip(room, needs, strict=True) if need)
            room = [left - fps * need for left, need in zip(room, needs, strict=True)]
            total_fps += fps
        return total_fps

    def latency_s(self, load: Load, levels: Sequence[Level], fps: float) -> float:
        """The mean over a plan's frames, with the queues that there are at that rate."""
        parts_s = load.flight_s
        waiting_s = 0.0
        for node, level, work_s, wire_s in zip(
            self.nodes, levels, load.work_s, load.wire_s, strict=True
        ):
            busy_s = work_s * level.slowdown
            lone_s = busy_s * node.slot_gain
            parts_s += lone_s + wire_s
            if busy_s:
                # A full node holds a frame in each slot, and one behind them.
                full_s = (node.slots + 1) * busy_s
                ratio = self._queue_ratio(fps, busy_s / node.share, wire_s)
                waiting_s += (full_s / node.share - lone_s) * ratio
            if wire_s:
                waiting_s += wire_s * self._queue_ratio(fps, wire_s, busy_s)
        return parts_s * self.latency_factor + waiting_s

    def leans_on_guard(self, load: Load, levels: Sequence[Level], fps: float) -> bool:
        return any(
            node.leans_on_guard(level, min(1.0, fps * work_s * level.slowdown), allowed)
            for node, level, allowed, work_s in zip(
                self.nodes, levels, self.allowed_heat, load.work_s, strict=True
            )
            if work_s and node.capped
        )

    def _queue_ratio(self, fps: float, own_s: float, other_s: float) -> float:
        fill = ROUNDING_UP * fps * (own_s + self.serial_ratio * other_s)
        return queue_ratio(min(fill, self._fullest), self._burstiness)

    def _period_s(
        self, load: Load, levels: Sequence[Level], allowed_heat: Sequence[float]
    ) -> tuple[float, Bottleneck]:
        """The time between frames when flat out, and what sets it."""
        longest_s = 0.0
        bottleneck: Bottleneck = "memory"
        for node, level, allowed, work_s, wire_s in zip(
            self.nodes, levels, allowed_heat, load.work_s, load.wire_s, strict=True
        ):
            if not (work_s or wire_s):
                continue
            busy_s, duty = work_s * level.slowdown, node.duty(level, allowed)
            if (cpu_s := busy_s / duty + self.serial_ratio * wire_s) > longest_s:
                at_cap = node.capped and level.slowdown <= node.levels[-1].slowdown
                held_back = duty < node.share or at_cap
                longest_s, bottleneck = cpu_s, "heat" if held_back else "compute"
            if (link_s := wire_s + self.serial_ratio * busy_s) > longest_s:
                longest_s, bottleneck = link_s, "link"
        return longest_s, bottleneck


def _link_tables(
    names: Sequence[str], links: dict[tuple[str, str], LinkEstimate], caution: float
) -> tuple[Floats, Floats]:
    """Seconds a byte and seconds of flight, by sender and receiver.

    A pair that has carried nothing is taken to be as its other direction, or else as the worse of
    the two nodes' links to the head.
    """
    known = {
        pair: (1 / link.bytes_per_s(caution), link.round_trip_s / 2) for pair, link in links.items()
    }
    known = {(receiver, sender): costs for (sender, receiver), costs in known.items()} | known
    unreachable = (1 / SLOWEST_LINK_BYTES_PER_S, 0.0)
    to_head = [(0.0, 0.0), *(known.get((names[0], peer), unreachable) for peer in names[1:])]
    table = np.array(
        [
            [
                known.get((sender, receiver)) or max(first, second)
                for receiver, second in zip(names, to_head, strict=True)
            ]
            for sender, first in zip(names, to_head, strict=True)
        ]
    )
    return table[..., 0], table[..., 1]
