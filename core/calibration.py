"""What measurements have taught the cost model about the nodes, the links and the wire."""

import math
from collections import defaultdict
from typing import get_args

import numpy as np

from placerd.core.estimators import WeightedMean
from placerd.core.objectives import blocked_ratio
from placerd.core.observation import HopSample, Link, NodeView, Observation, StageSample
from placerd.core.plan import Codec
from placerd.core.profile import ModelProfile
from placerd.core.thermal import Heating
from placerd.core.timing import BlockTimes, NodeTiming
from placerd.core.tuning import Tuning

CODECS: tuple[Codec, ...] = get_args(Codec)

# Firmware throttling comes and goes between readings, so a cap is remembered for a moment.
FIRMWARE_CAP_MEMORY_S = 3.0
# A GPU makes a node's blocks faster, but its codecs still run on a CPU.
LEAST_CODEC_SLOWNESS = 0.25
# A bandwidth this many times off its estimate is a new state of the link, not noise.
LINK_JUMP = math.log(3.0)
LINK_SPREAD_MEMORY_S = 20.0
SLOWEST_LINK_BYTES_PER_S = 100.0
# The worker receives, computes and sends on separate threads; little of it is serial.
PRIOR_SERIAL_RATIO = 0.05


class NodeCalibration:
    """One node's speed, load and heating."""

    def __init__(self, view: NodeView) -> None:
        self.timing = NodeTiming(max(view.slowness, 1e-6))
        self.heating: Heating | None = None
        self.codec_slowness = WeightedMean(
            max(view.slowness, LEAST_CODEC_SLOWNESS), prior_weight=0.01, memory=1.0
        )
        self.background_load = WeightedMean(0.0, prior_weight=0.1, memory=5.0)
        self.busy_load = WeightedMean(1.0, prior_weight=0.3, memory=5.0)
        """What a worker that never rests adds to the load: less than 1 if it leaves CPUs idle."""
        self.clock_ratio = view.board.spec.clock_ratio(view.board.reading.actual_khz)
        self.clock_doubt = 0.0
        self.firmware_cap = 1.0
        self._capped_until_s = -math.inf

    def see_clock(self, time_s: float, view: NodeView) -> None:
        spec, reading = view.board.spec, view.board.reading
        ratio = spec.clock_ratio(reading.actual_khz)
        self.clock_doubt = abs(math.log(ratio / self.clock_ratio)) / 2
        self.clock_ratio = ratio
        if reading.throttled and ratio < 0.98 * spec.clock_ratio(reading.limit_khz):
            self.firmware_cap, self._capped_until_s = ratio, time_s + FIRMWARE_CAP_MEMORY_S
        elif time_s > self._capped_until_s or ratio > self.firmware_cap:
            self.firmware_cap = 1.0

    def see_load(self, load_ratio: float, busy_ratio: float, window_s: float) -> None:
        """Share the board's load out between the worker and everything else."""
        # A full board hides how much more was wanted.
        idle_ratio = 0.0 if load_ratio > 0.98 else max(0.0, 1 - busy_ratio)
        others = max(0.0, load_ratio - self.busy_load.value * busy_ratio)
        self.background_load.add(others, window_s * idle_ratio**4)
        if busy_ratio > 0.1:
            own = (load_ratio - self.background_load.value) / busy_ratio
            self.busy_load.add(min(max(own, 0.02), 1.0), window_s * busy_ratio**2)

    def see_temperature(self, time_s: float, view: NodeView) -> None:
        reading = view.board.reading
        if reading.temperature_c is None:
            self.heating = None
        elif self.heating is None:
            self.heating = Heating(time_s, reading.temperature_c)
        else:
            heat = reading.load_ratio * self.clock_ratio**view.board.spec.power.clock_exponent
            self.heating.observe(time_s, reading.temperature_c, heat)


class LinkEstimate:
    """A smoothed bandwidth that still follows a collapse at once."""

    def __init__(self, link: Link) -> None:
        self._log_rate = _log_rate(link)
        self._variance = WeightedMean(0.01, prior_weight=2.0, memory=LINK_SPREAD_MEMORY_S)
        self.round_trip_s = link.round_trip_ms / 1000

    def add(self, link: Link, elapsed_s: float, memory_s: float) -> None:
        error = _log_rate(link) - self._log_rate
        gain = 1 - math.exp(-elapsed_s / memory_s)
        self._variance.add(min(error**2, LINK_JUMP**2 / 2), elapsed_s)
        self._log_rate += error if error < -LINK_JUMP else gain * error
        self.round_trip_s += gain * (link.round_trip_ms / 1000 - self.round_trip_s)

    def bytes_per_s(self, caution: float = 0.0) -> float:
        return math.exp(self._log_rate - caution * math.sqrt(self._variance.value))


def _log_rate(link: Link) -> float:
    return math.log(max(SLOWEST_LINK_BYTES_PER_S, link.bandwidth_bytes_per_s))


class Transfers:
    """Wire sizes and codec times, by split and codec. Times are the head's at its top clock."""

    def __init__(self, profile: ModelProfile) -> None:
        costs = [
            [by_codec.get(codec, by_codec["raw"]) for codec in CODECS]
            for by_codec in profile.transfers
        ]
        table = np.array(
            [[(cost.wire_bytes, cost.encode_ms, cost.decode_ms) for cost in row] for row in costs]
        )
        self.wire_bytes = table[..., 0].copy()
        self.encode_s = table[..., 1] * profile.clock_ratio / 1000
        self.decode_s = table[..., 2] * profile.clock_ratio / 1000
        self._sizes: dict[tuple[int, int], WeightedMean] = {}

    def learn_size(self, hop: HopSample) -> None:
        key = (hop.split, CODECS.index(hop.codec))
        if key not in self._sizes:
            self._sizes[key] = WeightedMean(self.wire_bytes[key], prior_weight=0.2, memory=30.0)
        self._sizes[key].add(hop.wire_bytes / hop.frames, hop.frames)
        self.wire_bytes[key] = self._sizes[key].value


class Calibration:
    """All that has been learned for one model. A stale node's samples teach nothing."""

    def __init__(self, profile: ModelProfile, tuning: Tuning) -> None:
        self.nodes: dict[str, NodeCalibration] = {}
        self.links: dict[tuple[str, str], LinkEstimate] = {}
        self.serial_ratio = WeightedMean(PRIOR_SERIAL_RATIO, prior_weight=2.0, memory=20.0)
        """0 if compute and transfer overlap perfectly, 1 if each waits for the other."""
        self.latency_factor = WeightedMean(1.0, prior_weight=5.0, memory=50.0)
        """Measured latency over the sum of its parts; queues are the difference."""
        self._tuning = tuning
        self._previous: Observation | None = None
        self._adopt(profile)

    def observe(self, observation: Observation) -> None:
        previous, self._previous = self._previous, observation
        elapsed_s = max(0.0, observation.time_s - previous.time_s) if previous else 0.0
        if observation.profile is not self.profile and observation.profile != self.profile:
            self._adopt(observation.profile)
        self._see_links(observation, elapsed_s)
        self._see_clocks(observation, elapsed_s)
        fresh = {name for name, view in observation.nodes.items() if not view.stale}
        busy_s, sending_s = self._see_traffic(observation, fresh)
        window_s = observation.traffic.window_s
        for name in fresh:
            node, view = self.nodes[name], observation.nodes[name]
            node.see_temperature(observation.time_s, view)
            if window_s:
                busy_ratio = min(1.0, busy_s[name] / window_s)
                node.see_load(view.board.reading.load_ratio, busy_ratio, window_s)
        if previous and previous.plan.nodes == observation.plan.nodes <= fresh:
            self._learn_overlap(observation, busy_s, sending_s)
            self._learn_latency(observation, busy_s, sending_s)

    def _adopt(self, profile: ModelProfile) -> None:
        self.profile = profile
        self.blocks = BlockTimes(profile)
        self.transfers = Transfers(profile)

    def _see_links(self, observation: Observation, elapsed_s: float) -> None:
        known, self.links = self.links, {}
        for link in observation.links:
            pair = (link.sender, link.receiver)
            estimate = self.links[pair] = known.get(pair) or LinkEstimate(link)
            receiver = observation.nodes.get(link.receiver)
            if receiver and not receiver.stale:
                estimate.add(link, elapsed_s, self._tuning.link_memory_s)

    def _see_clocks(self, observation: Observation, elapsed_s: float) -> None:
        self.nodes = {
            name: self.nodes.get(name) or NodeCalibration(view)
            for name, view in observation.nodes.items()
        }
        used = observation.plan.nodes
        for name, view in observation.nodes.items():
            self.nodes[name].timing.wait(elapsed_s, max(view.slowness, 1e-6), used=name in used)
            if not view.stale:
                self.nodes[name].see_clock(observation.time_s, view)

    def _see_traffic(
        self, observation: Observation, fresh: set[str]
    ) -> tuple[dict[str, float], dict[str, float]]:
        """Learn from each sample, and return each node's seconds of computing and of sending."""
        busy_s: dict[str, float] = defaultdict(float)
        sending_s: dict[str, float] = defaultdict(float)
        block_count = self.profile.block_count
        for stage in observation.traffic.stages:
            usable = stage.frames > 0 and stage.compute_s > 0 and stage.node in fresh
            if usable and 0 <= stage.start < stage.end <= block_count:
                self._learn_stage(stage)
                busy_s[stage.node] += stage.compute_s
        rates = {(k.sender, k.receiver): math.exp(_log_rate(k)) for k in observation.links}
        for hop in observation.traffic.hops:
            usable = hop.frames > 0 and hop.sender in fresh and hop.receiver in fresh
            if usable and 0 <= hop.split <= block_count:
                self._learn_hop(hop)
                busy_s[hop.sender] += hop.encode_s
                busy_s[hop.receiver] += hop.decode_s
                rate = rates.get((hop.sender, hop.receiver), math.inf)
                sending_s[hop.sender] += hop.wire_bytes / rate
        return busy_s, sending_s

    def _learn_stage(self, stage: StageSample) -> None:
        node = self.nodes[stage.node]
        node.timing.learn(
            self.blocks.elapsed_s[stage.end] - self.blocks.elapsed_s[stage.start],
            stage.compute_s / stage.frames,
            frames=stage.frames,
            log_slowdown=self.blocks.log_clock_ratio - math.log(node.clock_ratio),
            clock_doubt=node.clock_doubt,
        )

    def _learn_hop(self, hop: HopSample) -> None:
        self.transfers.learn_size(hop)
        key = (hop.split, CODECS.index(hop.codec))
        ends = (
            (self.nodes[hop.sender], hop.encode_s, self.transfers.encode_s[key]),
            (self.nodes[hop.receiver], hop.decode_s, self.transfers.decode_s[key]),
        )
        for node, measured_s, frame_s in ends:
            expected_s = float(frame_s) * hop.frames / node.clock_ratio**node.timing.exponent
            # Next to nothing was expected of a raw hop, so its ratio says nothing of zstd's.
            if frame_s > 2e-4 and measured_s > 0:
                node.codec_slowness.add(measured_s / expected_s, expected_s)

    def _learn_overlap(
        self, observation: Observation, busy_s: dict[str, float], sending_s: dict[str, float]
    ) -> None:
        """Flat out, the busiest node fills the window: `longer + serial × shorter = window`."""
        traffic = observation.traffic
        if blocked_ratio(traffic) < 0.8 or traffic.delivered_frames < 3 or not sending_s:
            return
        pairs = [sorted((busy_s[name], sending_s[name])) for name in observation.plan.nodes]
        serial = self.serial_ratio.value
        shorter_s, longer_s = max(pairs, key=lambda pair: pair[1] + serial * pair[0])
        if shorter_s > 0.1 * traffic.window_s:
            # Not clipped to 0..1 at once: noise on both sides must be able to cancel.
            seen = min(max((traffic.window_s - longer_s) / shorter_s, -0.5), 1.5)
            self.serial_ratio.add(seen, shorter_s**2 / traffic.window_s)

    def _learn_latency(
        self, observation: Observation, busy_s: dict[str, float], sending_s: dict[str, float]
    ) -> None:
        traffic = observation.traffic
        if blocked_ratio(traffic) or not traffic.delivered_frames:
            return
        flight_s = sum(
            hop.frames * link.round_trip_s / 2
            for hop in traffic.hops
            if (
                link := self.links.get((hop.sender, hop.receiver))
                or self.links.get((hop.receiver, hop.sender))
            )
        )
        parts_s = sum(busy_s.values()) + sum(sending_s.values()) + flight_s
        if parts_s > 0:
            factor = min(max(traffic.latency_s / parts_s, 0.5), 2.0)
            self.latency_factor.add(factor, min(traffic.delivered_frames, 10))
