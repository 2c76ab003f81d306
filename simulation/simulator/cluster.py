"""A simulated cluster: plans go in; what a daemon would measure, and the truth, come out."""

import math
from collections.abc import Sequence

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from placerd.core.board import ClockRequest
from placerd.core.observation import HopSample, Link, Observation, StageSample, Traffic
from placerd.core.plan import Plan, Route
from placerd.simulation.simulator.flow import Costing, RouteFlow, solve
from placerd.simulation.simulator.node import SimulatedNode
from placerd.simulation.world import Scenario

# A rate this close to the target counts as meeting it.
TARGET_TOLERANCE = 0.02


class Outcome(Struct, frozen=True, kw_only=True):
    """What really happened in one period. No policy may see it."""

    fps: float
    wanted_fps: float
    """The lesser of the target and the load offered; infinite for a client that never rests."""
    latency_ms: float | None
    """None if no frame was delivered."""
    power_w: float
    target_met: bool | None
    """None without a target."""
    temperature_c: dict[str, float]
    over_limit: bool


class _Stretch(Struct, frozen=True):
    """A part of a period with one plan in force."""

    duration_s: float
    flows: list[RouteFlow]
    power_w: float

    @property
    def fps(self) -> float:
        return sum(flow.fps for flow in self.flows)


class SimulatedCluster:
    """Starts with the whole model on the head. A node that a plan gives no clocks is as found."""

    def __init__(self, scenario: Scenario, seed: int) -> None:
        self.scenario = scenario
        self.time_s = 0.0
        self._nodes = {
            setup.name: SimulatedNode(setup, scenario, f"{seed} {setup.name}")
            for setup in scenario.nodes
        }
        head = scenario.nodes[0]
        self._head = head.name
        self._profile = scenario.workload.profile_on(head.kind, np.random.default_rng(seed))
        self._costing = Costing(scenario.workload, head.name, scenario.overlap_ratio)
        self._home = Route.whole(head.name, self._profile.block_count)

        self._traffic = Traffic()
        self._unfinished: dict[str, float] = {}
        """Parts of frames, which are counted once they add up to one."""
        self._known_pairs = dict.fromkeys((head.name, peer.name) for peer in scenario.nodes[1:])
        self._plan = Plan((self._home,))
        self._pending: Plan | None = None
        self._nodes[head.name].build(self._prepare(self._plan))

    def observe(self) -> Observation:
        estimates = {name: node.estimated_bytes_per_s for name, node in self._nodes.items()}
        return Observation(
            time_s=self.time_s,
            head=self._head,
            goal=self.scenario.goal,
            profile=self._profile,
            nodes={name: node.view() for name, node in self._nodes.items()},
            links=self._links(estimates),
            plan=self._plan,
            traffic=self._traffic,
            pending=self._pending,
        )

    def coming_links(self, duration_s: float) -> tuple[Link, ...]:
        """The links' true mean rates from now on, which only a seer may know."""
        nodes = self._nodes.items()
        return self._links(
            {name: node.bytes_per_s(self.time_s, duration_s) for name, node in nodes}
        )

    def step(self, plan: Plan) -> Outcome:
        """Run one period. The old plan stays in force until the new one's sessions are built."""
        period_s = self.scenario.period_s
        offered_fps = self.scenario.offered_fps.at(self.time_s)
        end_s = self.time_s + period_s
        stretches = []
        building_s = self._prepare(plan)
        if building_s:
            stretches.append(self._run(min(building_s, period_s), offered_fps))
        self._pending = plan if building_s >= period_s else None
        if self._pending is None:
            self._adopt(plan)
            stretches.append(self._run(period_s - building_s, offered_fps))
        self.time_s = end_s

        self._traffic = self._count(stretches, offered_fps)
        # A result is too small to measure a link by.
        pairs = [(h.sender, h.receiver) for h in self._traffic.hops if h.receiver != self._head]
        self._known_pairs |= dict.fromkeys(pairs)
        carried = {receiver for _, receiver in pairs}
        for name, node in self._nodes.items():
            node.finish_period(end_s, period_s, carried_frames=name in carried)
        return self._outcome(stretches, offered_fps)

    def _links(self, bytes_per_s: dict[str, float]) -> tuple[Link, ...]:
        return tuple(
            Link(
                sender=sender,
                receiver=receiver,
                bandwidth_bytes_per_s=min(bytes_per_s[sender], bytes_per_s[receiver]),
                round_trip_ms=self._round_trip_ms(sender, receiver),
            )
            for sender, receiver in self._known_pairs
        )

    def _prepare(self, plan: Plan) -> float:
        return max([node.prepare(plan.spans_on(name)) for name, node in self._nodes.items()])

    def _adopt(self, plan: Plan) -> None:
        if plan.routes != self._plan.routes:
            for name, node in self._nodes.items():
                node.use(plan.spans_on(name))
        self._plan = plan

    def _run(self, duration_s: float, offered_fps: float) -> _Stretch:
        now_s, nodes = self.time_s, self._nodes
        busy = self._plan.nodes if offered_fps else ()
        for name, node in nodes.items():
            clocks = self._plan.clocks.get(name)
            request = None if clocks is None else ClockRequest(clocks=clocks, busy=name in busy)
            node.board.apply(now_s, request)

        paces = {name: node.pace(now_s, duration_s) for name, node in nodes.items()}
        rates = {name: node.bytes_per_s(now_s, duration_s) for name, node in nodes.items()}

        def path(sender: str, receiver: str) -> tuple[float, float]:
            return min(rates[sender], rates[receiver]), self._round_trip_ms(sender, receiver) / 1000

        costs = [self._costing.cost(route, paces, path) for route in self._usable_routes()]
        flows = solve(costs, offered_fps, self._head)
        self._heat(flows, duration_s)
        for node in nodes.values():
            node.build(duration_s)
        self.time_s += duration_s
        return _Stretch(duration_s, flows, sum(node.board.power_w for node in nodes.values()))

    def _round_trip_ms(self, sender: str, receiver: str) -> float:
        return max(self._nodes[name].setup.round_trip_ms for name in (sender, receiver))

    def _usable_routes(self) -> list[Route]:
        """Like the worker, go round a node that sheds work, and come home if nothing is left."""
        shedding = {n for n, node in self._nodes.items() if node.board.state.verdict.shedding}
        routes = [r for r in self._plan.routes if all(s.node not in shedding for s in r.stages)]
        if routes or not self._plan.routes or self._head in shedding:
            return routes
        return [self._home]

    def _heat(self, flows: Sequence[RouteFlow], duration_s: float) -> None:
        total_heat_w = sum(node.board.heat_w for node in self._nodes.values())
        for name, node in self._nodes.items():
            demand = sum(flow.fps * flow.cost.busy_s.get(name, 0.0) for flow in flows)
            fps = sum(flow.fps for flow in flows if name in flow.cost.busy_s)
            air_rise_c = self.scenario.enclosure_c_per_w * (total_heat_w - node.board.heat_w)
            node.run(self.time_s, duration_s, demand, fps, air_rise_c)

    def _whole_frames(self, counter: str, frames: float) -> int:
        whole, self._unfinished[counter] = divmod(self._unfinished.get(counter, 0.5) + frames, 1)
        return int(whole)

    def _count(self, stretches: Sequence[_Stretch], offered_fps: float) -> Traffic:
        period_s = self.scenario.period_s
        traffic = Traffic()
        for stretch in stretches:
            for index, flow in enumerate(stretch.flows):
                if frames := self._whole_frames(f"route {index}", flow.fps * stretch.duration_s):
                    traffic += _traffic_of(flow, frames)
        blocked_s = sum(s.duration_s for s in stretches if s.fps < offered_fps * (1 - 1e-6))
        offered_frames = traffic.delivered_frames
        if math.isfinite(offered_fps):
            offered_frames = self._whole_frames("offered", offered_fps * period_s)
        return replace(
            traffic, window_s=period_s, offered_frames=offered_frames, blocked_s=blocked_s
        )

    def _outcome(self, stretches: Sequence[_Stretch], offered_fps: float) -> Outcome:
        goal, period_s = self.scenario.goal, self.scenario.period_s
        delivered = [
            (flow.fps * stretch.duration_s, flow.latency_s)
            for stretch in stretches
            for flow in stretch.flows
        ]
        frames = sum(count for count, _ in delivered)
        latency_ms = 1000 * sum(n * s for n, s in delivered) / frames if frames else None
        wanted_fps = min(offered_fps, goal.target_fps or math.inf)
        checks = []
        if math.isfinite(wanted_fps):
            checks.append(frames >= (1 - TARGET_TOLERANCE) * wanted_fps * period_s)
        if goal.max_latency_ms is not None and wanted_fps:
            checks.append(latency_ms is not None and latency_ms <= goal.max_latency_ms)
        temperature_c = {name: node.board.temperature_c for name, node in self._nodes.items()}
        return Outcome(
            fps=frames / period_s,
            wanted_fps=wanted_fps,
            latency_ms=latency_ms,
            power_w=sum(stretch.power_w * stretch.duration_s for stretch in stretches) / period_s,
            target_met=all(checks) if checks else None,
            temperature_c=temperature_c,
            over_limit=max(temperature_c.values()) > self.scenario.temperature_limit_c,
        )


def _traffic_of(flow: RouteFlow, frames: int) -> Traffic:
    stages = zip(flow.cost.route.stages, flow.cost.stages_s, flow.demands, strict=True)
    paces = flow.cost.paces
    return Traffic(
        delivered_frames=frames,
        latency_s=frames * flow.latency_s,
        stages=tuple(
            StageSample(
                node=stage.node,
                start=stage.start,
                end=stage.end,
                frames=frames,
                compute_s=frames * lone_s / max(1.0, demand),
                wall_s=frames * lone_s * paces[stage.node].stretch(demand),
                slots=paces[stage.node].slots,
            )
            for stage, lone_s, demand in stages
        ),
        hops=tuple(
            HopSample(
                sender=hop.sender,
                receiver=hop.receiver,
                split=hop.split,
                codec=hop.codec,
                frames=frames,
                wire_bytes=frames * hop.wire_bytes,
                encode_s=frames * hop.encode_s,
                decode_s=frames * hop.decode_s,
            )
            for hop in flow.cost.hops
        ),
    )
