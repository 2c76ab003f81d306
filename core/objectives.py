"""What counts as doing well. Everything here is computed from what a daemon can measure."""

import math
from collections.abc import Callable

from msgspec import Struct
from msgspec.structs import astuple

from placerd.core.errors import PlacerdError
from placerd.core.observation import Goal, Observation, Traffic
from placerd.core.profile import ModelProfile

# Frames wait for a moment now and then even when there is room to spare.
BLOCKED_ABOVE_RATIO = 0.05
# A rate this close to its target has met it.
RATE_TOLERANCE = 0.02


RewardFunction = Callable[[Observation], float]
"""How well the window that ended with the observation went. More is better."""


class RewardWeights(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A miss outweighs what it could save, so an impossible target is still approached."""

    objective: float = 1.0
    rate_miss: float = 10.0
    """For delivering none of the target rate."""
    latency_miss: float = 5.0
    """For a latency endlessly above its limit."""
    heat: float = 0.1
    """For each degree above a node's limit."""

    def __post_init__(self) -> None:
        if not all(map(math.isfinite, astuple(self))):
            raise PlacerdError(f"reward weights must be finite numbers, not {self}")


DEFAULT_WEIGHTS = RewardWeights()


class RewardTerms(Struct, frozen=True, kw_only=True):
    """The weighted parts of a reward. All but `objective` are zero or negative."""

    objective: float
    rate_miss: float
    latency_miss: float
    heat: float

    @property
    def total(self) -> float:
        return self.objective + self.rate_miss + self.latency_miss + self.heat


def reference_ms(profile: ModelProfile) -> float:
    """The whole model on the head at its top clock: the unit that makes rewards comparable."""
    return max(profile.time_ms(0, profile.block_count) * profile.clock_ratio, 1e-3)


def idle_power_w(observation: Observation) -> float:
    """The unit of power in rewards."""
    return max(sum(node.board.spec.power.idle_w for node in observation.nodes.values()), 1.0)


def blocked_ratio(traffic: Traffic) -> float:
    """The share of the window in which clients were held back, or 0 if it was only a moment."""
    ratio = traffic.blocked_s / traffic.window_s if traffic.window_s else 0.0
    return min(ratio, 1.0) if ratio > BLOCKED_ABOVE_RATIO else 0.0


def demand_fps(goal: Goal, traffic: Traffic) -> float:
    """The rate to deliver: the target, or else the load offered.

    A blocked client would have offered more than it could. Nobody knows how much, so the guess is
    up to twice what it got.
    """
    if goal.target_fps is not None:
        return goal.target_fps
    if not traffic.window_s:
        return 0.0
    offered_fps = traffic.offered_frames / traffic.window_s
    blocked = blocked_ratio(traffic)
    return max(offered_fps, traffic.fps * (1 + blocked)) if blocked else offered_fps


def rate_shortfall(goal: Goal, traffic: Traffic) -> float:
    """The share of the frames that were due and not delivered, from 0 to 1."""
    due_frames = demand_fps(goal, traffic) * traffic.window_s
    blocked = blocked_ratio(traffic)
    if not blocked:
        # Frames that nobody offered are not missed, and one may be on its way.
        due_frames = min(due_frames, traffic.offered_frames - 1)
    return max(0.0, 1 - traffic.delivered_frames / due_frames) if due_frames > 0 else blocked


def latency_excess(goal: Goal, latency_ms: float | None) -> float:
    """The share of the latency that lies above its limit, from 0 to 1."""
    if goal.max_latency_ms is None or not latency_ms:
        return 0.0
    return max(0.0, 1 - goal.max_latency_ms / latency_ms)


def target_met(goal: Goal, traffic: Traffic) -> bool | None:
    """None when there is no target, or no frame to judge by."""
    has_rate_target = goal.target_fps is not None or goal.objective != "throughput"
    if not has_rate_target and goal.max_latency_ms is None:
        return None
    if not (traffic.offered_frames or traffic.delivered_frames or blocked_ratio(traffic)):
        return None
    if has_rate_target and rate_shortfall(goal, traffic) > RATE_TOLERANCE:
        return False
    return not latency_excess(goal, traffic.latency_ms)


def reward_terms(observation: Observation, weights: RewardWeights = DEFAULT_WEIGHTS) -> RewardTerms:
    """How the window that ended with `observation` went."""
    goal, traffic = observation.goal, observation.traffic
    boards = [node.board for node in observation.nodes.values()]
    unit_ms = reference_ms(observation.profile)
    speedup = traffic.fps * unit_ms / 1000
    if goal.objective == "throughput":
        objective = speedup
    elif goal.objective == "latency":
        objective = -math.log((traffic.arrival_latency_ms or unit_ms) / unit_ms)
    else:
        objective = -sum(board.reading.power_w for board in boards) / idle_power_w(observation)
    degrees_over = sum(
        max(0.0, board.reading.temperature_c - board.temperature_limit_c)
        for board in boards
        if board.reading.temperature_c is not None
    )
    return RewardTerms(
        objective=weights.objective * objective,
        rate_miss=-weights.rate_miss * _rate_miss(goal, traffic, speedup),
        latency_miss=-weights.latency_miss * latency_excess(goal, traffic.latency_ms),
        heat=-weights.heat * degrees_over,
    )


def reward(observation: Observation, weights: RewardWeights = DEFAULT_WEIGHTS) -> float:
    return reward_terms(observation, weights).total


def _rate_miss(goal: Goal, traffic: Traffic, speedup: float) -> float:
    if goal.objective == "throughput":
        return 0.0
    if goal.target_fps is not None:
        return rate_shortfall(goal, traffic)
    # A client that is always blocked misses by the same share at any rate. Faster must still pay.
    due_frames = traffic.offered_frames - max(1, traffic.backlog_frames)
    dropped = 1 - traffic.delivered_frames / due_frames if due_frames > 0 else 0.0
    return max(0.0, dropped, blocked_ratio(traffic) / (1 + speedup))
