"""How a pipeline's parts add up: how far they overlap, and how long frames queue for them."""

from collections import defaultdict
from dataclasses import dataclass, field

from placerd.core.cost.estimators import WeightedMean
from placerd.core.objectives import blocked_ratio
from placerd.core.observation import Traffic

# The worker receives, computes and sends on separate threads; little of it is serial.
PRIOR_SERIAL_RATIO = 0.05
# 1 for frames that come at random, 0 for a metronome or a client that waits for each result.
PRIOR_BURSTINESS = 0.15
# Above this, a window's count of frames says too little about how full a queue was.
FULLEST_RATIO = 0.9
# A window that was slower still has had a stall or a fading link, which says nothing of the next.
MAX_FACTOR = 1.3


@dataclass(slots=True)
class ResourceUse:
    """Where the time of one window's frames went."""

    busy_s: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    sending_s: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    flight_s: float = 0.0


def queue_ratio(busy_ratio: float, burstiness: float) -> float:
    """Time spent waiting for a CPU or a link, over the time spent on it.

    That of an M/D/1 queue, scaled, and at most 1 because the worker's queues are short.
    """
    if busy_ratio >= 1:
        return 1.0
    return min(1.0, burstiness * busy_ratio / (2 - 2 * busy_ratio))


class FlowCalibration:
    def __init__(self) -> None:
        self._serial = WeightedMean(PRIOR_SERIAL_RATIO, prior_weight=2.0, memory=20.0)
        self._burstiness = WeightedMean(PRIOR_BURSTINESS, prior_weight=10.0, memory=200.0)
        self._latency_factor = WeightedMean(1.0, prior_weight=5.0, memory=50.0)

    @property
    def serial_ratio(self) -> float:
        """0 if computing and sending overlap perfectly, 1 if each waits for the other."""
        return min(max(self._serial.value, 0.0), 1.0)

    @property
    def burstiness(self) -> float:
        return max(self._burstiness.value, 0.0)

    @property
    def latency_factor(self) -> float:
        """Latency on an empty route, over the sum of the parts that are timed."""
        return max(self._latency_factor.value, 1.0)

    def learn(self, traffic: Traffic, usage: ResourceUse) -> None:
        if not (traffic.delivered_frames and traffic.window_s and usage.busy_s):
            return
        blocked = blocked_ratio(traffic)
        if blocked > 0.8 and traffic.delivered_frames >= 3:
            self._learn_overlap(traffic.window_s, usage)
        elif not blocked and traffic.offered_frames <= traffic.delivered_frames + 1:
            self._learn_latency(traffic, usage)

    def _learn_overlap(self, window_s: float, usage: ResourceUse) -> None:
        """Flat out, the busiest node fills the window: `longer + serial × shorter = window`."""
        pairs = [sorted((busy_s, usage.sending_s[node])) for node, busy_s in usage.busy_s.items()]
        shorter_s, longer_s = max(pairs, key=lambda pair: pair[1] + self.serial_ratio * pair[0])
        if shorter_s > 0.1 * window_s:
            # Not clipped to 0..1 at once: noise on both sides must be able to cancel.
            seen = min(max((window_s - longer_s) / shorter_s, -0.5), 1.5)
            self._serial.add(seen, shorter_s**2 / window_s)

    def _learn_latency(self, traffic: Traffic, usage: ResourceUse) -> None:
        """Quiet windows show the factor, and busy ones how much queues add to that."""
        parts_s = [*usage.busy_s.values(), *usage.sending_s.values()]
        total_s = sum(parts_s) + usage.flight_s
        fills = [min(part_s / traffic.window_s, FULLEST_RATIO) for part_s in parts_s]
        queueing = sum(s * f / (2 - 2 * f) for s, f in zip(parts_s, fills, strict=True)) / total_s
        ratio = min(traffic.latency_s / total_s, 2.0)
        frames = min(traffic.delivered_frames, 10)
        if queueing < 0.5:
            self._latency_factor.add(min(ratio - self.burstiness * queueing, MAX_FACTOR), frames)
        else:
            self._burstiness.add(min((ratio - self.latency_factor) / queueing, 1.0), frames)
