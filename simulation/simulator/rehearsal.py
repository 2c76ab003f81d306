"""Tries each candidate for one period, on a copy of the cluster, to teach the DQN which was best.

Every copy meets the same load, links and noise, so the differences are the candidates' own.
"""

import copy
import math
import random
from collections import deque
from collections.abc import Sequence
from typing import Any

from msgspec import Struct

from placerd.core.cost.estimators import WeightedMean
from placerd.core.objectives import (
    DEFAULT_WEIGHTS,
    RewardFunction,
    idle_power_w,
    latency_excess,
    reference_ms,
)
from placerd.core.observation import Observation
from placerd.core.plan import Plan
from placerd.core.prediction import Candidate
from placerd.core.tuning import DEFAULT_TUNING
from placerd.simulation.simulator.cluster import Outcome, SimulatedCluster

# To lose 1% of a run's frames is as bad as this many percent more watts, latency or idle capacity.
LOST_FRAME_WEIGHTS = {"energy": 4.0, "latency": 10.0, "throughput": 10.0}
# A frame that still waits when the period ends counts as this part of a lost one.
WAITING_FRAME_RATIO = 0.3
# A switch is paid for once, and what it gains in this period it mostly gains in the next few too.
SWITCH_COST_RATIO = 0.25
# The mean of a load that is nearly always idle would make its every burst an outlier.
MIN_MEAN_OVER_PEAK = 0.2

_FROZEN = frozenset((float, int, bool, str, tuple, type(None)))


class Rehearsals:
    """A period's worth is its part in the whole run's result, so its frames set its weight."""

    def __init__(self, cluster: SimulatedCluster, own_reward: RewardFunction | None) -> None:
        self._cluster = cluster
        self._own_reward = own_reward
        scenario = cluster.scenario
        self._goal, load = scenario.goal, scenario.offered_fps
        self._saturating = math.isinf(max(load.values))
        mean_fps = max(load.mean(0.0, scenario.duration_s), MIN_MEAN_OVER_PEAK * max(load.values))
        self._usual_fps = min(mean_fps, self._goal.target_fps or math.inf) or 1.0
        self._usual_latency_ms = WeightedMean(0.0, prior_weight=0.0, memory=60 * self._usual_fps)

    def worths(
        self, observation: Observation, candidates: Sequence[Candidate], fallback: Plan
    ) -> list[float]:
        """Net of the cost of switching. Only the differences between them mean anything."""
        observed = self._own_reward is not None
        twins: list[SimulatedCluster] = [_copied(self._cluster, deep=observed) for _ in candidates]
        runs = [
            (candidate, twin, twin.rehearse(candidate.plan, fallback, observed=observed))
            for candidate, twin in zip(candidates, twins, strict=True)
        ]
        if own_reward := self._own_reward:
            return [own_reward(twin.observe()) - each.switch_cost for each, twin, _ in runs]
        for _, _, outcome in runs:
            self._usual_latency_ms.add(outcome.arrival_latency_ms or 0.0, outcome.fps / len(runs))
        return [
            self._worth(observation, candidate, outcome, twin.backlog.frames)
            for candidate, twin, outcome in runs
        ]

    def _worth(
        self, observation: Observation, candidate: Candidate, outcome: Outcome, backlog: float
    ) -> float:
        objective = self._goal.objective
        if objective == "throughput" and self._saturating:
            # One period cannot show what heat will cost, so only the cost model's error is added.
            speedup = outcome.fps * reference_ms(observation.profile) / 1000
            return candidate.score + speedup - candidate.reward_now
        lost = LOST_FRAME_WEIGHTS[objective] * self._lost_fps(outcome, backlog) / self._usual_fps
        if objective == "throughput":
            return candidate.score - lost
        weight = min(outcome.fps, self._goal.target_fps or math.inf) / self._usual_fps
        late = DEFAULT_WEIGHTS.latency_miss * latency_excess(self._goal, outcome.latency_ms)
        if objective == "energy":
            cost = outcome.power_w / idle_power_w(observation)
        else:
            cost = weight * self._latency_above_usual(outcome)
        switch_cost = SWITCH_COST_RATIO * candidate.switch_cost
        return -cost - lost - weight * late - self._heat(outcome) - switch_cost

    def _lost_fps(self, outcome: Outcome, backlog_frames: float) -> float:
        if self._goal.target_fps and outcome.wanted_fps > (1 - 1e-9) * self._goal.target_fps:
            return max(0.0, outcome.wanted_fps - outcome.fps)
        period_s = self._cluster.scenario.period_s
        return outcome.dropped_fps + WAITING_FRAME_RATIO * backlog_frames / period_s

    def _latency_above_usual(self, outcome: Outcome) -> float:
        latency_ms = outcome.arrival_latency_ms
        return latency_ms / self._usual_latency_ms.value - 1 if latency_ms else 0.0

    def _heat(self, outcome: Outcome) -> float:
        aim_c = self._cluster.scenario.temperature_limit_c - DEFAULT_TUNING.margin_c
        degrees_over = sum(max(0.0, each - aim_c) for each in outcome.temperature_c.values())
        return DEFAULT_WEIGHTS.heat * degrees_over


def _copied(value: Any, *, deep: bool) -> Any:
    """Like `copy.deepcopy`, but it shares the frozen values, which makes it ten times as quick.

    Only measuring draws random numbers, so the generators are copied only if `deep`.
    """
    kind = type(value)
    if kind is dict:
        twin = value.copy()
        for key, each in value.items():
            if type(each) not in _FROZEN and not isinstance(each, Struct):
                twin[key] = _copied(each, deep=deep)
        return twin
    if kind in (list, set, deque):
        return value.copy()
    if kind is random.Random:
        return copy.copy(value) if deep else value
    if not kind.__module__.startswith("placerd."):
        return value
    twin = object.__new__(kind)
    twin.__dict__ = _copied(vars(value), deep=deep)
    return twin
