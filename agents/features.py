"""What the Q-network sees: a row of ratios for each candidate.

No feature has a unit or belongs to one block or one node, so one set of weights serves any model,
board and cluster. New features are appended, under a new `FEATURES_VERSION`, so that older
weights still find theirs in the same columns.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from placerd.agents.actions import actions, firmware_throttles
from placerd.agents.burst_features import (
    LoadContext,
    Readiness,
    load_context,
    readiness_of,
    score_weight,
)
from placerd.agents.history import History, RewardMeter, log_ratio
from placerd.agents.network import Floats
from placerd.core.board import BoardState
from placerd.core.objectives import blocked_ratio, reference_ms
from placerd.core.observation import Observation
from placerd.core.plan import Plan
from placerd.core.planner import Planner
from placerd.core.prediction import Candidate, Prediction

FEATURES_VERSION = 2
# Temperatures count in steps of this, and only within one step of the limit.
TEMPERATURE_UNIT_C = 15.0


class Merits(NamedTuple):
    """The cost model's verdict on a candidate, against its favourite."""

    shortfall: float
    """Of the score. The network adds this first column to its output."""
    gain_now: float
    gain_sustained: float
    switch_cost: float
    capacity: float
    latency: float
    power: float
    spare_capacity: float
    spare_latency: float
    link_bound: bool
    heat_bound: bool


class PlacementFeatures(NamedTuple):
    """Where a candidate sends the frames, and how those links have behaved."""

    in_force: bool
    same_routes: bool
    several_routes: bool
    remote_share: float
    link_above_usual: float
    link_last_change: float
    link_unsteadiness: float


class Clocking(NamedTuple):
    """What a candidate asks of the head, or on average of the peers. Zeros for an idle node."""

    clock_ratio: float = 0.0
    at_top: float = 0.0
    clock_change: float = 0.0
    above_guard: float = 0.0
    near_limit: float = 0.0
    heading_over_limit: float = 0.0
    just_throttled: float = 0.0


class Context(NamedTuple):
    """The same for every candidate."""

    for_latency: bool
    for_energy: bool
    blocked: float
    just_rerouted: float
    rate_surprise: float
    latency_surprise: float
    regret: float
    favourite_above_baseline: float
    baseline: float


_FIRST_PARTS = (Merits, PlacementFeatures, Clocking, Clocking, Context)
FEATURE_COUNTS = {
    version: sum(len(part._fields) for part in parts)
    for version, parts in ((1, _FIRST_PARTS), (2, (*_FIRST_PARTS, Readiness, LoadContext)))
}
FEATURE_COUNT = FEATURE_COUNTS[FEATURES_VERSION]


@dataclass(frozen=True, eq=False)
class Situation:
    """One decision, as the agent sees it."""

    observation: Observation
    candidates: tuple[Candidate, ...]
    rows: Floats
    in_force: int | None
    """The candidate that changes nothing."""
    baseline: float
    """The most reward that the cost model believes can be kept up."""
    reward: float
    """Of the period that has just ended, like `readiness`."""
    readiness: float
    """For throughput, the worth of the capacity that the clients left unused."""
    settled_bonus: float = 0.0
    """In Q-value, what a change has to gain because the plan in force has settled."""

    @property
    def reward_unit(self) -> float:
        return reward_unit(self.baseline)


class FeatureReader:
    """Reads one cluster's observations, in order."""

    def __init__(self) -> None:
        self._history = History()
        self._meter = RewardMeter()
        self._unthrottled_baseline = -math.inf

    def read(self, observation: Observation, planner: Planner) -> Situation:
        candidates = actions(observation, planner)
        plans = [candidate.plan for candidate in candidates]
        running = next((c.prediction for c in candidates if c.plan == observation.plan), None)
        baseline = self._baseline(observation, candidates)
        reward, readiness = self._meter.read(observation), _readiness(observation, running)
        regret = _bounded((baseline - reward - readiness) / reward_unit(baseline))
        self._history.add(observation, running, regret)

        describe = _Describer(observation, self._history, candidates[0], baseline)
        load = load_context(observation, planner)
        ready = readiness_of(candidates, observation, planner)
        rows = np.array(
            [(*describe(c), *r, *load) for c, r in zip(candidates, ready, strict=True)], np.float32
        )
        rows[:, 0] *= score_weight(observation, planner)
        incumbent = observation.pending or observation.plan
        in_force = plans.index(incumbent) if incumbent in plans else None
        bonus = planner.settled_bonus / reward_unit(baseline)
        return Situation(
            observation, candidates, rows, in_force, baseline, reward, readiness, bonus
        )

    def _baseline(self, observation: Observation, candidates: tuple[Candidate, ...]) -> float:
        """Throttling by firmware may be the agent's own doing, so it does not lower the bar."""
        baseline = max(candidate.reward_sustained for candidate in candidates)
        if not firmware_throttles(observation):
            self._unthrottled_baseline = baseline
        return max(baseline, self._unthrottled_baseline)


def _readiness(observation: Observation, running: Prediction | None) -> float:
    if running is None or observation.goal.objective != "throughput":
        return 0.0
    return (running.capacity_fps - running.fps) * reference_ms(observation.profile) / 1000


def reward_unit(baseline: float) -> float:
    """A cluster ten times as fast as its head must not teach ten times as loudly."""
    return max(1.0, abs(baseline))


class _Describer:
    def __init__(
        self, observation: Observation, history: History, favourite: Candidate, baseline: float
    ) -> None:
        self._observation = observation
        self._history = history
        self._favourite = favourite
        self._unit = reward_unit(baseline)
        self._incumbent = observation.pending or observation.plan
        self._incumbent_routes = {route.stages for route in self._incumbent.routes}
        self._context = Context(
            for_latency=observation.goal.objective == "latency",
            for_energy=observation.goal.objective == "energy",
            blocked=blocked_ratio(observation.traffic),
            just_rerouted=history.just_rerouted,
            rate_surprise=history.rate_surprise.value,
            latency_surprise=history.latency_surprise.value,
            regret=history.regret.value,
            favourite_above_baseline=_bounded((favourite.score - baseline) / self._unit),
            baseline=_bounded(baseline / 5),
        )

    def __call__(self, candidate: Candidate) -> tuple[float, ...]:
        head, busy = self._observation.head, candidate.plan.nodes
        on_head = self._clocking(candidate, head) if head in busy else Clocking()
        peers = [self._clocking(candidate, name) for name in sorted(busy) if name != head]
        on_peers = [sum(column) / len(peers) for column in zip(*peers, strict=True)] or Clocking()
        placement = self._placement(candidate.plan)
        return (*self._merits(candidate), *placement, *on_head, *on_peers, *self._context)

    def _merits(self, candidate: Candidate) -> Merits:
        favourite, unit = self._favourite, self._unit
        expected, best = candidate.prediction, favourite.prediction
        return Merits(
            shortfall=min(max((candidate.score - favourite.score) / unit, -5.0), 0.0),
            gain_now=_bounded((candidate.reward_now - favourite.reward_now) / unit),
            gain_sustained=_bounded(
                (candidate.reward_sustained - favourite.reward_sustained) / unit
            ),
            switch_cost=10 * candidate.switch_cost / unit,
            capacity=log_ratio(expected.capacity_fps, best.capacity_fps),
            latency=log_ratio(expected.latency_ms, best.latency_ms),
            power=10 * log_ratio(expected.power_w, best.power_w),
            spare_capacity=min(log_ratio(expected.capacity_fps, expected.fps), 0.5),
            spare_latency=log_ratio(self._observation.goal.max_latency_ms, expected.latency_ms),
            link_bound=expected.bottleneck == "link",
            heat_bound=expected.bottleneck == "heat",
        )

    def _placement(self, plan: Plan) -> PlacementFeatures:
        links = [
            (route.share, self._history.links[route.stages[-1].node])
            for route in plan.routes
            if route.stages[-1].node in self._history.links
        ]
        return PlacementFeatures(
            in_force=plan == self._incumbent,
            same_routes={route.stages for route in plan.routes} == self._incumbent_routes,
            several_routes=len(plan.routes) > 1,
            remote_share=sum(share for share, _ in links),
            link_above_usual=sum(share * link.above_usual for share, link in links),
            link_last_change=sum(share * link.last_change for share, link in links),
            link_unsteadiness=sum(share * link.unsteadiness for share, link in links),
        )

    def _clocking(self, candidate: Candidate, node: str) -> Clocking:
        board = self._observation.nodes[node].board
        clock_ratio = board.spec.clock_ratio(candidate.plan.clocks.get(node, {}))
        return Clocking(
            clock_ratio=clock_ratio,
            at_top=clock_ratio == 1,
            clock_change=clock_ratio - board.spec.clock_ratio(self._incumbent.clocks.get(node, {})),
            above_guard=max(0.0, clock_ratio - board.verdict.ceiling_ratio),
            near_limit=1 + _over_limit(board, board.reading.temperature_c),
            heading_over_limit=_over_limit(board, candidate.prediction.temperature_c.get(node)),
            just_throttled=self._history.just_throttled(node),
        )


def _over_limit(board: BoardState, temperature_c: float | None) -> float:
    if temperature_c is None:
        return -1.0
    return _bounded((temperature_c - board.temperature_limit_c) / TEMPERATURE_UNIT_C)


def _bounded(value: float) -> float:
    return min(max(value, -1.0), 1.0)
