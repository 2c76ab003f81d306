"""What clients want, judged over enough frames to tell and remembered while they are away."""

import math
from collections import defaultdict

from msgspec import Struct

from placerd.core.cost.estimators import WeightedMean
from placerd.core.cost.load_shape import LoadShape, counts_drops
from placerd.core.objectives import blocked_ratio
from placerd.core.observation import Goal, Traffic

# A window closes when it holds this many frames, so one frame more or less changes little.
WINDOW_FRAMES = 8
IDLE_AFTER_S = 10.0
MEMORY_FRAMES = 25.0
# A rate this many times off its estimate is a new load, not noise.
JUMP = 1.4
# So is a single window's count, once it is this many frames further off than that.
JUMP_FRAMES = 1.5
# The load has paused once this many frames have failed to come.
PAUSED_AFTER_FRAMES = 2.0
# A burst of unknown height is taken to be this many times what the plan can carry.
SURGE_RATIO = 3.0
# By Little's law, summed latency over time is the number of frames under way.
ONE_AT_A_TIME_BELOW = 1.02
ONE_AT_A_TIME_AFTER_S = 3.0
# Such a client offers whatever its route can carry. Headroom above that would only send some of
# its frames a slower way.
SELF_PACED_RATIO = 0.9


class Demand(Struct, frozen=True, kw_only=True):
    offered_fps: float
    """Infinite while clients take all that they can get, and before the first frame."""
    required_fps: float
    """The capacity that the goal calls for. Infinite when more is always better."""
    one_at_a_time: bool = False
    """Each frame is back before the next sets out, so only a shorter latency adds frames."""
    idle: bool = False
    """No frame has come for a while. The rates are those of the last that did."""
    paused: bool = False
    """The same, but from the moment that frames are overdue."""
    mean_fps: float = math.inf
    """The frames that are being handed in, whether or not more are wanted."""
    peak_fps: float = 0.0
    """The most that the goal has lately called for."""
    is_surge: bool = False
    """A backlog has just begun, and the rates are a guess at the burst that may be behind it."""


class DemandTracker:
    def __init__(self) -> None:
        self.shape = LoadShape()
        self._offered: WeightedMean | None = None
        self._open_frames = 0
        self._open_s = 0.0
        self._wanted_fps: float | None = None
        """Set while clients are blocked."""
        self._wanted_is_known = False
        self._before_surge: WeightedMean | None = None
        """Set while `_offered` is only a guess at a burst."""
        self._one_at_a_time_s = 0.0
        self._idle_s = 0.0

    def observe(self, traffic: Traffic) -> None:
        earlier_fps = self.shape.latest.value
        self.shape.observe(traffic)
        blocked = blocked_ratio(traffic)
        surge_fps = self._surge_fps(traffic, earlier_fps)
        if traffic.window_s:
            self._take_back_a_false_alarm(traffic)
        self._count(traffic)
        if not (blocked or traffic.delivered_frames or traffic.offered_frames):
            self._idle_s += traffic.window_s
            return
        self._idle_s = 0.0
        self._wanted_fps = self._guess_wanted_fps(traffic, blocked) if blocked else None
        self._wanted_is_known = counts_drops(traffic)
        if surge_fps:
            self._wanted_fps, self._wanted_is_known = surge_fps, True
            self._before_surge = self._offered
            self._start_over(surge_fps, traffic.window_s)
        # One frame's latency may belong to the window before.
        under_way_s = traffic.latency_s - (traffic.latency_ms or 0.0) / 1000
        if self._wanted_fps or under_way_s > ONE_AT_A_TIME_BELOW * traffic.window_s:
            self._one_at_a_time_s = 0.0
        else:
            self._one_at_a_time_s += traffic.window_s

    def demand(self, goal: Goal) -> Demand:
        seen_fps = self._offered.value if self._offered else self._first_guess_fps()
        offered_fps = self._wanted_fps or seen_fps
        if self._wanted_fps and not self._wanted_is_known:
            offered_fps = math.inf
        one_at_a_time = self._one_at_a_time_s >= ONE_AT_A_TIME_AFTER_S
        if goal.objective == "throughput":
            required_fps = math.inf
        elif goal.objective == "latency" and one_at_a_time:
            required_fps = goal.target_fps or SELF_PACED_RATIO * seen_fps
        else:
            required_fps = goal.target_fps or self._wanted_fps or seen_fps
        return Demand(
            offered_fps=offered_fps,
            required_fps=required_fps,
            one_at_a_time=one_at_a_time,
            idle=self._idle_s > IDLE_AFTER_S,
            paused=bool(self._idle_s) and self._idle_s * seen_fps >= PAUSED_AFTER_FRAMES,
            mean_fps=seen_fps,
            peak_fps=goal.target_fps or self.shape.peak_fps,
            is_surge=self._before_surge is not None,
        )

    def _surge_fps(self, traffic: Traffic, earlier_fps: float) -> float | None:
        """The rate to expect, if a backlog has just begun because the load has risen.

        The burst began part of the way through the window, so the window's own rate is too low.
        """
        if not (self.shape.surged and self._offered):
            return None
        usual_fps, peak_fps = min(self._offered.value, earlier_fps), self.shape.wanted_peak_fps
        if traffic.offered_frames < JUMP * usual_fps * traffic.window_s + JUMP_FRAMES:
            return peak_fps if peak_fps > JUMP * usual_fps else None
        capacity_fps = _capacity_fps(traffic)
        return peak_fps if peak_fps > JUMP * capacity_fps else SURGE_RATIO * capacity_fps

    def _take_back_a_false_alarm(self, traffic: Traffic) -> None:
        before, self._before_surge = self._before_surge, None
        if before and not (traffic.backlog_frames or _has_jumped(traffic, before.value)):
            self._offered = before

    def _first_guess_fps(self) -> float:
        """Until a window has closed, one more frame may be just about to come."""
        if not (self._open_frames and self._open_s):
            return math.inf
        return (self._open_frames + 1) / self._open_s

    def _guess_wanted_fps(self, traffic: Traffic, blocked: float) -> float:
        if self._offered is None:
            return math.inf
        if counts_drops(traffic):
            return max(self._offered.value, traffic.offered_frames / traffic.window_s)
        return max(self._offered.value, traffic.fps) * (1 + blocked)

    def _count(self, traffic: Traffic) -> None:
        if not (self._offered or self._open_frames or traffic.offered_frames):
            return
        if self._offered and _has_jumped(traffic, self._offered.value):
            self._start_over(traffic.offered_frames / traffic.window_s, traffic.window_s)
            return
        self._open_frames += traffic.offered_frames
        self._open_s += traffic.window_s
        if self._open_frames < WINDOW_FRAMES and self._open_s < IDLE_AFTER_S:
            return
        frames, window_s = self._open_frames, self._open_s
        self._open_frames, self._open_s = 0, 0.0
        if not frames or not window_s:
            return
        fps = frames / window_s
        if self._offered is None or not 1 / JUMP < fps / self._offered.value < JUMP:
            self._start_over(fps, window_s)
        else:
            self._offered.add(fps, window_s)

    def _start_over(self, fps: float, window_s: float) -> None:
        memory_s = max(MEMORY_FRAMES / fps, 2 * window_s)
        self._offered = WeightedMean(fps, prior_weight=window_s, memory=memory_s)
        self._open_frames, self._open_s = 0, 0.0


def _has_jumped(traffic: Traffic, usual_fps: float) -> bool:
    frames, expected = traffic.offered_frames, usual_fps * traffic.window_s
    if not (frames and traffic.window_s):
        return False
    return max(frames, expected) > JUMP * min(frames, expected) + JUMP_FRAMES


def _capacity_fps(traffic: Traffic) -> float:
    """The rate at which the window's busiest node would be full. 0 if nothing was delivered."""
    busy_s: defaultdict[str, float] = defaultdict(float)
    for stage in traffic.stages:
        busy_s[stage.node] += stage.compute_s
    most_s = max(busy_s.values(), default=0.0)
    return traffic.delivered_frames / most_s if most_s else 0.0
