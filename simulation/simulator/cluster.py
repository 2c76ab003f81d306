"""A simulated cluster: plans go in; what a daemon would measure, and the truth, come out."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from placerd.core.backlog import BacklogAlarm, waiting_places
from placerd.core.observation import Link, Observation, Traffic
from placerd.core.plan import Plan, Route
from placerd.simulation.simulator.backlog import Backlog
from placerd.simulation.simulator.counting import FrameCounter
from placerd.simulation.simulator.flow import Costing, RouteCost, RouteFlow, solve
from placerd.simulation.simulator.node import SimulatedNode
from placerd.simulation.simulator.ondemand import SAMPLE_S
from placerd.simulation.simulator.outcome import Outcome, Stretch, outcome_of
from placerd.simulation.world import Scenario

__all__ = ["Outcome", "SimulatedCluster"]

# Assumed: from a frame starting to wait until a new plan is in force on every node.
REACTION_S = 0.1
# When the load leaps, the governor needs this long to follow, in steps as short as its samples.
RAMP_S = 2 * SAMPLE_S
_ROUNDING_S = 1e-10
# Keeps a time that rounding left just short of a change in the load from missing that change.
_NUDGE_S = 1e-7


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

        self.backlog = Backlog(scenario.source_count, waiting_places(scenario.goal, self._profile))
        self._alarm = BacklogAlarm()
        self._counter = FrameCounter()
        self._traffic = Traffic()
        self._worked_s = self._leapt_s = -math.inf
        self._offered_fps = 0.0
        self._period_end_s = scenario.period_s
        self._receivers: set[str] = set()
        """The peers that frames have reached in this period."""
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
            nodes={name: node.view(self.time_s) for name, node in self._nodes.items()},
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

    def step(self, plan: Plan, on_backlog: Callable[[Observation], Plan] | None = None) -> Outcome:
        """Run one period. The old plan stays in force until the new one's sessions are built.

        As in the daemon, a sudden backlog calls for another plan, which `on_backlog` may give.
        """
        stretches, end_s = [], self._period_end_s
        while True:
            stretches += (latest := self._run_until(end_s, plan, heed_alarm=bool(on_backlog)))
            self._report(latest)
            if self._period_end_s != end_s or on_backlog is None:
                return self._outcome(stretches)
            plan = on_backlog(self.observe())

    def advance(self, plan: Plan) -> Outcome:
        """Run until the next decision is due: at the period's end, or on a sudden backlog."""
        stretches = self._run_until(self._period_end_s, plan, heed_alarm=True)
        self._report(stretches)
        return self._outcome(stretches)

    def rehearse(self, plan: Plan, fallback: Plan, *, observed: bool) -> Outcome:
        """For a copy of the cluster: a whole period from now, with the plan built already.

        A sudden backlog brings in `fallback`. Unless `observed`, nothing is measured or counted.
        """
        if building_s := self._prepare(plan):
            for node in self._nodes.values():
                node.build(building_s)
        end_s = self._period_end_s = self.time_s + self.scenario.period_s
        stretches = self._run_until(end_s, plan, heed_alarm=plan != fallback)
        stretches += self._run_until(end_s, fallback, heed_alarm=False)
        if observed:
            self._report(stretches)
        return self._outcome(stretches)

    def _run_until(self, end_s: float, plan: Plan, *, heed_alarm: bool) -> list[Stretch]:
        if self.time_s > end_s - _ROUNDING_S:
            return []
        built_s = self.time_s + self._prepare(plan)
        self._pending = plan
        stretches = []
        while self.time_s < end_s - _ROUNDING_S:
            if self._pending and self.time_s > built_s - _ROUNDING_S:
                self._adopt(plan)
            started_s = self.time_s
            left_s = (min(end_s, built_s) if self._pending else end_s) - started_s
            stretches.append(stretch := self._run(left_s))
            if stretch.waiting_frames:
                if self._alarm.rings(started_s) and heed_alarm:
                    end_s = min(end_s, max(self.time_s, started_s + REACTION_S))
                self._alarm.rings(self.time_s)
        self.time_s = end_s
        return stretches

    def _report(self, stretches: Sequence[Stretch]) -> None:
        traffic = self._traffic = self._counter.count(stretches, self.backlog.seen_frames)
        if traffic.offered_frames or traffic.delivered_frames or traffic.blocked_s:
            self._worked_s = self.time_s
        # A result is too small to measure a link by.
        pairs = [(hop.sender, hop.receiver) for hop in traffic.hops if hop.receiver != self._head]
        self._known_pairs |= dict.fromkeys(pairs)
        self._receivers.update(receiver for _, receiver in pairs)
        if self.time_s >= self._period_end_s:
            period_s = self.scenario.period_s
            for name, node in self._nodes.items():
                node.finish_period(self.time_s, period_s, carried_frames=name in self._receivers)
            self._period_end_s += period_s
            self._receivers.clear()

    def _outcome(self, stretches: Sequence[Stretch]) -> Outcome:
        temperature_c = {name: node.board.temperature_c for name, node in self._nodes.items()}
        return outcome_of(stretches, self.scenario, temperature_c)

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
        self._plan, self._pending = plan, None

    def _run(self, longest_s: float) -> Stretch:
        """Go on for that long, or until the load or the state of the backlog changes."""
        now_s, nodes, backlog = self.time_s, self._nodes, self.backlog
        held_s, offered_fps = next(self.scenario.offered_fps.pieces(now_s + _NUDGE_S, math.inf))
        duration_s = min(longest_s, held_s + _NUDGE_S)
        if offered_fps > 2 * self._offered_fps:
            self._leapt_s = now_s
        self._offered_fps = offered_fps
        if now_s - self._leapt_s < RAMP_S - _NUDGE_S:
            duration_s = min(duration_s, SAMPLE_S)
        idle_s = now_s - self._worked_s
        for name, node in nodes.items():
            node.set_clock(now_s, self._plan.clock_request(name, idle_s, self._pending))

        flows = []
        if offered_fps or backlog.frames:
            wanted_fps = math.inf if backlog.frames else offered_fps
            flows = solve(self._costs(duration_s), wanted_fps, self._head)
        growth_fps = offered_fps - sum(flow.fps for flow in flows)
        # A client that never rests waits for room, so it loses nothing and builds no backlog.
        if math.isinf(offered_fps) or abs(growth_fps) <= 1e-6 * offered_fps:
            growth_fps = 0.0
        duration_s = min(duration_s, backlog.unchanged_for_s(growth_fps))
        if growth_fps > 0 and backlog.is_about_to_wait:
            duration_s = min(duration_s, REACTION_S)
        waited_frames = backlog.waiting_frames
        dropped_frames = backlog.grow(growth_fps * duration_s)

        self._heat(flows, duration_s)
        for node in nodes.values():
            node.build(duration_s)
        self.time_s += duration_s
        return Stretch(
            duration_s=duration_s,
            offered_fps=offered_fps,
            flows=flows,
            power_w=sum(node.board.power_w for node in nodes.values()),
            waiting_frames=(waited_frames + backlog.waiting_frames) / 2,
            dropped_frames=dropped_frames,
        )

    def _costs(self, duration_s: float) -> list[RouteCost]:
        now_s, nodes = self.time_s, self._nodes
        paces = {name: node.pace(now_s, duration_s) for name, node in nodes.items()}
        rates = {name: node.bytes_per_s(now_s, duration_s) for name, node in nodes.items()}

        def path(sender: str, receiver: str) -> tuple[float, float]:
            return min(rates[sender], rates[receiver]), self._round_trip_ms(sender, receiver) / 1000

        return [self._costing.cost(route, paces, path) for route in self._usable_routes()]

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
