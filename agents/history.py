"""What the last minute or so has shown, for the features that one observation cannot give."""

import math

from msgspec.structs import replace

from placerd.core.cost.estimators import WeightedMean
from placerd.core.objectives import reward
from placerd.core.observation import Observation
from placerd.core.prediction import Prediction

LINK_MEMORY_S = 30.0
SURPRISE_MEMORY_FRAMES = 30.0
REGRET_MEMORY_S = 8.0
SETTLING_S = 15.0
THROTTLING_MEMORY_S = 60.0


def log_ratio(value: float | None, reference: float | None) -> float:
    """Within ±2, and 0 where there is nothing to compare."""
    if not value or not reference:
        return 0.0
    return min(max(math.log(value / reference), -2.0), 2.0)


class RewardMeter:
    """The reward of each window in turn.

    A window's reward forgives one frame, which may still be on its way. That frame is carried into
    the next window here, or at a few frames a window a steady shortfall would never show.
    """

    def __init__(self) -> None:
        self._owed_frames = 0

    def read(self, observation: Observation) -> float:
        traffic = observation.traffic
        due_frames = traffic.offered_frames + self._owed_frames
        self._owed_frames = int(due_frames > traffic.delivered_frames)
        return reward(replace(observation, traffic=replace(traffic, offered_frames=due_frames)))


class LinkHistory:
    """In logarithms, because a link's rate varies by factors."""

    def __init__(self, bytes_per_s: float) -> None:
        self._usual = WeightedMean(_log(bytes_per_s), prior_weight=1, memory=LINK_MEMORY_S)
        self._jumps = WeightedMean(0.0, prior_weight=1, memory=LINK_MEMORY_S)
        self._latest = self._usual.value
        self.last_change = 0.0

    def add(self, bytes_per_s: float, window_s: float) -> None:
        self.last_change = _log(bytes_per_s) - self._latest
        self._latest += self.last_change
        self._usual.add(self._latest, window_s)
        self._jumps.add(abs(self.last_change), window_s)

    @property
    def above_usual(self) -> float:
        return self._latest - self._usual.value

    @property
    def unsteadiness(self) -> float:
        return self._jumps.value


class History:
    def __init__(self) -> None:
        self.links: dict[str, LinkHistory] = {}
        """From the head, by peer."""
        self.rate_surprise = WeightedMean(0.0, prior_weight=1, memory=SURPRISE_MEMORY_FRAMES)
        self.latency_surprise = WeightedMean(0.0, prior_weight=1, memory=SURPRISE_MEMORY_FRAMES)
        """Measured against predicted, each window counting by its frames."""
        self.regret = WeightedMean(0.0, prior_weight=1, memory=REGRET_MEMORY_S)
        """How far the reward has lately fallen short of the baseline."""
        self._now_s = 0.0
        self._routes: object = None
        self._rerouted_s = -math.inf
        self._throttled_s: dict[str, float] = {}

    def add(self, observation: Observation, expected: Prediction | None, regret: float) -> None:
        """`expected` is the cost model's view of the plan that carried the traffic."""
        self._now_s = observation.time_s
        self._add_links(observation)
        routes = {route.stages for route in (observation.pending or observation.plan).routes}
        if routes != self._routes:
            self._routes, self._rerouted_s = routes, self._now_s
        self._throttled_s = {
            name: self._now_s if node.board.reading.throttled else self._last_throttled_s(name)
            for name, node in observation.nodes.items()
        }
        traffic = observation.traffic
        if traffic.offered_frames:
            self.regret.add(regret, traffic.window_s)
        if expected:
            frames = traffic.delivered_frames
            self.rate_surprise.add(log_ratio(traffic.fps, expected.fps), frames)
            self.latency_surprise.add(log_ratio(traffic.latency_ms, expected.latency_ms), frames)

    @property
    def just_rerouted(self) -> float:
        """1 at first, and fading."""
        return math.exp((self._rerouted_s - self._now_s) / SETTLING_S)

    def just_throttled(self, node: str) -> float:
        """1 while the firmware holds the node's clock down, and fading afterwards."""
        return math.exp((self._last_throttled_s(node) - self._now_s) / THROTTLING_MEMORY_S)

    def _last_throttled_s(self, node: str) -> float:
        return self._throttled_s.get(node, -math.inf)

    def _add_links(self, observation: Observation) -> None:
        known, self.links = self.links, {}
        for link in observation.links:
            if link.sender == observation.head:
                history = known.get(link.receiver) or LinkHistory(link.bandwidth_bytes_per_s)
                history.add(link.bandwidth_bytes_per_s, observation.traffic.window_s)
                self.links[link.receiver] = history


def _log(bytes_per_s: float) -> float:
    return math.log(max(bytes_per_s, 1.0))
