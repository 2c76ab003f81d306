"""Which route the next frame takes."""

import math
from collections import defaultdict
from collections.abc import Sequence

from placerd.core.plan import Span, Stage
from placerd.pipeline.protocol.link_messages import FrameTimings
from placerd.pipeline.runtime.batching import BatchSize

# A frame in each slot and this many behind them keep the head's cores busy; more would only wait.
QUEUED_HOME_FRAMES = 1
# A route that could not take its share is owed about this many frames later.
MAX_CREDIT_FRAMES = 2.0
# Beyond the frames that a route needs to keep its slowest part busy, for jitter.
SPARE_FRAMES = 0.5
SMOOTHING = 0.2


class Lane:
    """A route as the head drives it."""

    def __init__(self, stages: tuple[Stage, ...], head: str) -> None:
        self.stages = stages
        self.home_span: Span | None = stages[0].span if stages[0].node == head else None
        self.peers = tuple(stage.node for stage in stages if stage.node != head)
        self.share = 1.0
        self.credit = 0.0
        self.frames = 0
        self.batch = BatchSize()
        self.resting_until_s = 0.0
        self.retired_s: float | None = None
        """When the plan moved away from it."""
        self.progress_s = 0.0
        self._overlap = float(len(stages))
        self._slowest_s = 0.0
        self._slots = len(stages)

    def shares_peer(self, other: "Lane") -> bool:
        return not set(self.peers).isdisjoint(other.peers)

    def may_pass(self, other: "Lane") -> bool:
        """Slower frames would take a link and a CPU from those that the plan wants there."""
        return not self.shares_peer(other) or 0 < self._slowest_s <= other._slowest_s

    def window(self, lanes: Sequence["Lane"] = ()) -> int:
        """How many frames may be under way, while any of `lanes` has one in their way."""
        rivals = (lane for lane in lanes if lane is not self and self.shares_peer(lane))
        held_up_s = max((lane._slowest_s for lane in rivals), default=0.0)
        behind = held_up_s / self._slowest_s if self._slowest_s else 0.0
        needed = math.ceil(self._overlap + behind + SPARE_FRAMES)
        # Each node on the way may be gathering a batch.
        gathering = len(self.stages) * (self.batch.frames - 1)
        return min(needed, self._slots + len(self.stages) + 3) + gathering

    def learn(self, timings: FrameTimings, *, wait_s: float) -> None:
        """Little's law: a frame's time on an empty route, over the time of the slowest part.

        `wait_s` is how long the frame queued on the head, perhaps behind other routes' frames.
        """
        busy_s: defaultdict[object, float] = defaultdict(float)
        links = {(link.sender, link.receiver): link for link in timings.links}
        for stage in timings.stages:
            busy_s[stage.node] += stage.compute_s
        # Under load a frame shares each node with those in its other slots, and stays longer.
        sharing_s = sum(stage.compute_s * (stage.slots - 1) for stage in timings.stages)
        for hop in timings.hops:
            busy_s[hop.sender] += hop.encode_s
            busy_s[hop.receiver] += hop.decode_s
            link = links.get((hop.sender, hop.receiver))
            if link and link.bandwidth_bytes_per_s > 0:
                busy_s[link] += hop.wire_bytes / link.bandwidth_bytes_per_s
        round_trip_s = max((link.round_trip_ms / 1000 for link in timings.links), default=0.0)
        flight_s = len(timings.hops) * round_trip_s / 2
        transit_s = wait_s + flight_s + sharing_s + sum(busy_s.values())
        self._slots = sum(stage.slots for stage in timings.stages)
        slowest_s = max([*busy_s.values(), 1e-6])
        overlap = transit_s / slowest_s
        self._slowest_s += SMOOTHING * (slowest_s - self._slowest_s)
        self._overlap += SMOOTHING * (min(max(1.0, overlap), 100.0) - self._overlap)


def home_places(slots: int, batch_frames: int) -> int:
    """How many frames the head's threads may have at once, running or waiting."""
    return slots + (QUEUED_HOME_FRAMES if batch_frames == 1 else slots + batch_frames - 1)


def choose(lanes: Sequence[Lane], *, is_home_full: bool) -> Lane | None:
    """The lane whose turn it is, or else the next one that has room and may pass."""
    total = sum(lane.share for lane in lanes)
    passed: list[Lane] = []
    for lane in sorted(lanes, key=lambda lane: -lane.credit - lane.share / total):
        full_here = lane.home_span and is_home_full
        full = full_here or (lane.peers and lane.frames >= lane.window(lanes))
        if not full and all(map(lane.may_pass, passed)):
            _settle(lanes, lane, total)
            return lane
        passed.append(lane)
    return None


def _settle(lanes: Sequence[Lane], chosen: Lane, total_share: float) -> None:
    owed_most = [lane for lane in lanes if lane.credit >= MAX_CREDIT_FRAMES]
    for lane in lanes:
        # Lanes to one peer stop earning together, which keeps their proportions.
        if not any(lane is owed or lane.shares_peer(owed) for owed in owed_most):
            lane.credit += lane.share / total_share
    chosen.credit = max(chosen.credit - 1, -MAX_CREDIT_FRAMES)
