"""Several heads that lend each other their boards, in slices of a tenth of a second.

Planners hear of shares and clocks as in the daemon: late, smoothed and in steps. What a head really
gets is kept apart from that. In each slice a board's own model has the time that it needed in the
slice before, or all of it after a backlog, and guests have the rest, so no time is given twice.
"""

import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np
from msgspec.structs import replace

from placerd.core.backlog import BacklogAlarm, waiting_places
from placerd.core.observation import Link, NodeView, Observation, Traffic
from placerd.core.plan import WORKING_FOR_S, Plan, Route
from placerd.core.search.claims import ClaimMeter
from placerd.core.search.sharing import (
    Claim,
    asked_clocks,
    guest_shares,
    imposed_clocks,
    joint_claim,
    steadied,
)
from placerd.simulation.simulator.backlog import Backlog
from placerd.simulation.simulator.counting import FrameCounter
from placerd.simulation.simulator.flow import Costing, RouteFlow, solve
from placerd.simulation.simulator.node import MIN_SHARE, SimulatedNode
from placerd.simulation.simulator.outcome import Outcome, Stretch, outcome_of
from placerd.simulation.simulator.physics import SimulatedBoard
from placerd.simulation.world import Scenario

SLICE_S = 0.1
# As with the default `control.period_s`.
SLICES_PER_PERIOD = 10
SLICES_PER_REPORT = 5

Decide = Callable[[Observation], Plan]


class _Head:
    """One model, with its camera, its plan, and its stages on every board."""

    def __init__(self, scenario: Scenario, nodes: dict[str, SimulatedNode], seed: int) -> None:
        self.scenario = scenario
        self.name = scenario.nodes[0].name
        self.nodes = nodes
        self.profile = scenario.workload.profile_on(
            scenario.nodes[0].kind, np.random.default_rng(seed)
        )
        self.backlog = Backlog(scenario.source_count, waiting_places(scenario.goal, self.profile))
        self.stretches: list[Stretch] = []
        self.used = dict.fromkeys(nodes, 0.0)
        """By board, the part of its capacity that the latest slice took."""
        self._home = Route.whole(self.name, self.profile.block_count)
        self._costing = Costing(scenario.workload, self.name, scenario.overlap_ratio)
        self._counter, self._meter, self._alarm = (
            FrameCounter(),
            ClaimMeter(self.name),
            BacklogAlarm(),
        )
        self._traffic, self._counted = Traffic(), 0
        self._worked_s = -math.inf
        self.plan = Plan((self._home,))
        self._pending: Plan | None = None
        nodes[self.name].build(nodes[self.name].prepare(self.plan.spans_on(self.name)))

    def claim(self, name: str, now_s: float) -> Claim:
        idle_s, board = now_s - self._worked_s, self.nodes[name].board.state
        active = name in self.plan.nodes and idle_s < WORKING_FOR_S
        clocks = self.plan.clock_request(name, idle_s, self._pending)
        return self._meter.claim(name, board, clocks, self.scenario.goal.objective, active=active)

    def has_sudden_backlog(self, now_s: float) -> bool:
        return bool(self.backlog.waiting_frames) and self._alarm.rings(now_s)

    def report(self, now_s: float) -> None:
        if stretches := self.stretches[self._counted :]:
            traffic = self._counter.count(stretches, self.backlog.seen_frames)
            self._counted, self._traffic = len(self.stretches), self._traffic + traffic
            self._meter.observe(traffic, self.plan)
            if traffic.offered_frames or traffic.delivered_frames or traffic.blocked_s:
                self._worked_s = now_s

    def decide(self, now_s: float, views: dict[str, NodeView], decide: Decide) -> None:
        traffic, self._traffic = self._traffic, Traffic()
        observation = Observation(
            time_s=now_s,
            head=self.name,
            goal=self.scenario.goal,
            profile=self.profile,
            nodes=views,
            links=tuple(map(self._link_to, list(views)[1:])),
            plan=self.plan,
            traffic=traffic,
            pending=self._pending,
        )
        self._pending = decide(observation)

    def adopt_if_built(self) -> None:
        nodes = self.nodes.items()
        if (plan := self._pending) and not max(n.prepare(plan.spans_on(at)) for at, n in nodes):
            for name, node in nodes:
                node.use(plan.spans_on(name))
            self.plan, self._pending = plan, None

    def run(self, now_s: float, room: Mapping[str, float]) -> list[RouteFlow]:
        """One slice, with that much of each board's capacity."""
        offered_fps = self.scenario.offered_fps.mean(now_s, SLICE_S)
        wanted_fps = offered_fps + self.backlog.frames / SLICE_S
        flows = self._flows(now_s, room, wanted_fps) if wanted_fps else []
        waited_frames = self.backlog.waiting_frames
        growth_fps = offered_fps - sum(flow.fps for flow in flows)
        dropped_frames = self.backlog.grow(0.0 if math.isinf(offered_fps) else growth_fps * SLICE_S)
        self.used = dict.fromkeys(self.nodes, 0.0)
        for flow in flows:
            for name, busy_s in flow.cost.busy_s.items():
                self.used[name] += flow.fps * busy_s / flow.cost.paces[name].full_gain
        self.stretches.append(
            Stretch(
                duration_s=SLICE_S,
                offered_fps=offered_fps,
                flows=flows,
                power_w=self.nodes[self.name].board.power_w,
                waiting_frames=(waited_frames + self.backlog.waiting_frames) / 2,
                dropped_frames=dropped_frames,
            )
        )
        return flows

    def _flows(self, now_s: float, room: Mapping[str, float], wanted_fps: float) -> list[RouteFlow]:
        usable = {
            name
            for name, node in self.nodes.items()
            if room[name] > MIN_SHARE and not node.board.state.verdict.shedding
        }
        routes = [r for r in self.plan.routes if all(s.node in usable for s in r.stages)]
        paces = {
            name: replace(node.pace(now_s, SLICE_S), share=max(room[name], MIN_SHARE))
            for name, node in self.nodes.items()
        }

        def path(*ends: str) -> tuple[float, float]:
            rate = min(self.nodes[end].bytes_per_s(now_s, SLICE_S) for end in ends)
            return rate, max(self.nodes[end].setup.round_trip_ms for end in ends) / 1000

        if not routes and self.name in usable:
            routes = [self._home]
        return solve([self._costing.cost(r, paces, path) for r in routes], wanted_fps, self.name)

    def _link_to(self, peer: str) -> Link:
        ends = (self.nodes[self.name], self.nodes[peer])
        return Link(
            sender=self.name,
            receiver=peer,
            bandwidth_bytes_per_s=min(end.estimated_bytes_per_s for end in ends),
            round_trip_ms=max(end.setup.round_trip_ms for end in ends),
        )


class LendingCluster:
    """Each scenario is one board, with its own model, goal and load."""

    def __init__(self, scenarios: Sequence[Scenario], seed: int) -> None:
        self._slices = 0
        self._owners = {
            each.nodes[0].name: SimulatedNode(each.nodes[0], each, f"{seed} {each.nodes[0].name}")
            for each in scenarios
        }
        self.boards: dict[str, SimulatedBoard] = {
            name: node.board for name, node in self._owners.items()
        }
        self._heads = [self._head_of(scenario, seed) for scenario in scenarios]
        self._shares: dict[str, dict[str, float]] = {name: {} for name in self.boards}
        """By board and guest, as announced."""
        self.most_used = 0.0
        """The most of a board's capacity that the stages of one slice have taken."""

    @property
    def time_s(self) -> float:
        return self._slices * SLICE_S

    @property
    def plans(self) -> dict[str, Plan]:
        return {head.name: head.plan for head in self._heads}

    def run(self, policies: Mapping[str, Decide], duration_s: float) -> dict[str, Outcome]:
        """Go on for that long, with a policy for each head. Each one's power is its own board's."""
        count = round(duration_s / SLICE_S)
        for _ in range(count):
            self._decide(policies)
            self._run_slice()
        temperature_c = {name: board.temperature_c for name, board in self.boards.items()}
        return {
            head.name: outcome_of(head.stretches[-count:], head.scenario, temperature_c)
            for head in self._heads
        }

    def _head_of(self, scenario: Scenario, seed: int) -> _Head:
        name = scenario.nodes[0].name
        peers = {
            peer: SimulatedNode(owner.setup, scenario, f"{seed} {name} {peer}", board=owner.board)
            for peer, owner in self._owners.items()
            if peer != name
        }
        return _Head(scenario, {name: self._owners[name], **peers}, seed)

    def _claims(self, board: str) -> dict[str, Claim]:
        return {head.name: head.claim(board, self.time_s) for head in self._heads}

    def _decide(self, policies: Mapping[str, Decide]) -> None:
        """Daemons start at different moments, so their periods are out of step."""
        for number, head in enumerate(self._heads):
            phase = self._slices - number * SLICES_PER_PERIOD // len(self._heads)
            is_due = head.has_sudden_backlog(self.time_s) or phase % SLICES_PER_PERIOD == 0
            if is_due or phase % SLICES_PER_REPORT == 0:
                head.report(self.time_s)
                self._announce()
            if is_due:
                views = {name: self._view(head, name) for name in head.nodes}
                head.decide(self.time_s, views, policies[head.name])
            head.adopt_if_built()

    def _announce(self) -> None:
        for name, before in self._shares.items():
            demands = {head: claim.demand for head, claim in self._claims(name).items()}
            self._shares[name] = steadied(before, guest_shares([demands.pop(name)], demands))

    def _view(self, head: _Head, name: str) -> NodeView:
        others = self._claims(name)
        own, spec = others.pop(head.name), self.boards[name].spec
        return replace(
            head.nodes[name].view(self.time_s),
            share=self._shares[name].get(head.name, 1.0),
            others_clocks=imposed_clocks(own, [asked_clocks(others.values())], spec),
        )

    def _run_slice(self) -> None:
        now_s = self.time_s
        for name, board in self.boards.items():
            board.apply(now_s, joint_claim(self._claims(name).values(), board.spec).clocks)
        flows = self._divide_and_run()
        for name, board in self.boards.items():
            loads = [
                head.nodes[name].note_flows(now_s, SLICE_S, flows[head.name])
                for head in self._heads
            ]
            load_ratios, unbroken_s = zip(*loads, strict=True)
            background = board.setup.other_load_ratio.at(now_s)
            load_ratio = background + sum(ratio - background for ratio in load_ratios)
            board.run(now_s, SLICE_S, min(1.0, load_ratio), 0.0, max(unbroken_s))
        self._slices += 1
        if self._slices % SLICES_PER_PERIOD == 0:
            self._finish_period()

    def _finish_period(self) -> None:
        """Each board's guard has its say before its guests hear of it."""
        period_s = SLICES_PER_PERIOD * SLICE_S
        for owner in self._owners.values():
            owner.finish_period(self.time_s, period_s, carried_frames=False)
        for head in self._heads:
            for name, node in list(head.nodes.items())[1:]:
                node.finish_period(self.time_s, period_s, carried_frames=bool(head.used[name]))

    def _divide_and_run(self) -> dict[str, list[RouteFlow]]:
        kept = {h.name: 1.0 if h.backlog.frames else min(1.0, h.used[h.name]) for h in self._heads}
        free = {name: 1 - ratio for name, ratio in kept.items()}
        fair = {name: self._fair_shares(name, kept[name]) for name in self.boards}
        flows, first = {}, self._slices % len(self._heads)
        for head in self._heads[first:] + self._heads[:first]:
            free[head.name] += kept[head.name]
            room = {name: min(left, fair[name].get(head.name, 1.0)) for name, left in free.items()}
            flows[head.name] = head.run(self.time_s, room)
            for name, used in head.used.items():
                free[name] -= used
        self.most_used = max(self.most_used, 1 - min(free.values()))
        return flows

    def _fair_shares(self, board: str, own: float) -> dict[str, float]:
        """What the worker's turns give. A guest whose announced share is 0 is refused."""
        guests = (head for head in self._heads if head.name != board)
        demands = {
            head.name: 1.0 if head.backlog.frames and board in head.plan.nodes else head.used[board]
            for head in guests
        }
        shares = guest_shares([own], demands)
        return {h: share if self._shares[board].get(h) else 0.0 for h, share in shares.items()}
