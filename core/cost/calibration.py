"""What measurements have taught the cost model about the nodes, the links and the wire."""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from typing import get_args

import numpy as np

from placerd.core.cost.estimators import Floats, WeightedMean
from placerd.core.cost.thermal import Heating
from placerd.core.cost.timing import BlockTimes, NodeTiming
from placerd.core.objectives import blocked_ratio, reference_ms
from placerd.core.observation import HopSample, Link, NodeView, Observation, StageSample, Traffic
from placerd.core.plan import Codec
from placerd.core.profile import ModelProfile
from placerd.core.tuning import Tuning

# Next to nothing is expected of a raw hop, so its time says nothing about zstd's.
MIN_TELLING_CODEC_S = 2e-4
CODECS: tuple[Codec, ...] = get_args(Codec)

# A bandwidth this many times off its estimate is a new state of the link, not noise.
LINK_JUMP = math.log(2.0)
LINK_SPREAD_MEMORY_S = 20.0
SLOWEST_LINK_BYTES_PER_S = 100.0
FASTEST_LINK_BYTES_PER_S = 1e12
# Nothing times TLS and TCP, so their CPU time at each end is taken to be this share of what zstd
# needs for as many bytes. That scales with the board, and the learned overlap takes up the rest.
NETWORK_OVER_ZSTD = 0.4
# Handing a frame on takes about 0.4 ms at each end on x86, which is the time of this many bytes.
HANDLING_BYTES = 400_000
# Two stages took up to 3% longer than the whole model, since nothing is fused across a cut.
CUT_OVERHEAD_RATIO = 0.015
# Firmware throttling comes and goes between readings, so a cap is remembered for a moment.
FIRMWARE_CAP_MEMORY_S = 3.0
# A GPU makes a node's blocks faster, but its codecs still run on a CPU.
MIN_CODEC_SLOWNESS = 0.25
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


class NodeCalibration:
    """One node's speed, load and heating."""

    def __init__(self, view: NodeView) -> None:
        self.timing = NodeTiming(max(view.slowness, 1e-6), view.board.spec)
        self.heating: Heating | None = None
        self.codec_slowness = WeightedMean(
            max(view.slowness, MIN_CODEC_SLOWNESS), prior_weight=0.01, memory=1.0
        )
        self.background_load = WeightedMean(0.0, prior_weight=0.1, memory=5.0)
        self.busy_load = WeightedMean(1.0, prior_weight=0.3, memory=5.0)
        """What a worker that never rests adds to the load: less than 1 if it leaves CPUs idle."""
        self.clock_ratio = view.board.working_clock_ratio
        self._actual_ratio = self.clock_ratio
        self.clock_doubt = 0.0
        self.firmware_cap = 1.0
        self._capped_until_s = -math.inf

    def see_clock(self, time_s: float, view: NodeView) -> None:
        spec, reading = view.board.spec, view.board.reading
        ratio = view.board.working_clock_ratio
        # A clock that was seen resting may have been slow for this window's first frames, or all.
        actual_ratio = spec.clock_ratio(reading.actual_khz)
        lowest = min(self._actual_ratio, actual_ratio, ratio)
        self.clock_doubt = (
            max(abs(math.log(ratio / self.clock_ratio)), math.log(ratio / lowest)) / 2
        )
        self.clock_ratio, self._actual_ratio = ratio, actual_ratio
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
        heat = reading.load_ratio * self.clock_ratio**view.board.spec.power.clock_exponent
        if reading.temperature_c is None:
            self.heating = None
        elif self.heating is None:
            self.heating = Heating(time_s, reading.temperature_c, heat)
        else:
            self.heating.observe(time_s, reading.temperature_c, heat)


class LinkEstimate:
    """A smoothed bandwidth that still follows a collapse, and the recovery from one, at once."""

    def __init__(self, link: Link) -> None:
        self._log_rate = log_rate(link)
        self._variance = WeightedMean(0.01, prior_weight=2.0, memory=LINK_SPREAD_MEMORY_S)
        self.round_trip_s = link.round_trip_ms / 1000

    def add(self, link: Link, elapsed_s: float, memory_s: float) -> None:
        error = log_rate(link) - self._log_rate
        gain = 1 - math.exp(-elapsed_s / memory_s)
        self._variance.add(min(error**2, LINK_JUMP**2), elapsed_s)
        self._log_rate += error if abs(error) > LINK_JUMP else gain * error
        self.round_trip_s += gain * (link.round_trip_ms / 1000 - self.round_trip_s)

    @property
    def spread(self) -> float:
        """How far the log of the rate has lately been from the estimate."""
        return math.sqrt(self._variance.value)

    def bytes_per_s(self, caution: float = 0.0) -> float:
        return math.exp(self._log_rate - caution * self.spread)


def log_rate(link: Link) -> float:
    return math.log(
        min(max(SLOWEST_LINK_BYTES_PER_S, link.bandwidth_bytes_per_s), FASTEST_LINK_BYTES_PER_S)
    )


class Transfers:
    """Wire sizes and codec times, by split and codec. Times are the head's at its top clock."""

    def __init__(self, profile: ModelProfile) -> None:
        costs = [
            [by_codec.get(codec, by_codec["raw"]) for codec in CODECS]
            for by_codec in profile.transfers
        ]
        table = np.array(
            [[(cost.wire_bytes, cost.encode_ms, cost.decode_ms) for cost in row] for row in costs],
            dtype=np.float64,
        )
        self.wire_bytes = table[..., 0].copy()
        self.encode_s = table[..., 1] * profile.clock_ratio / 1000
        self.decode_s = table[..., 2] * profile.clock_ratio / 1000
        raw, zstd = CODECS.index("raw"), CODECS.index("zstd")
        zstd_s_per_byte = self.encode_s[:, zstd].sum() / max(self.wire_bytes[:, raw].sum(), 1.0)
        self.network_s_per_byte = NETWORK_OVER_ZSTD * float(zstd_s_per_byte)
        self._cut_s = np.zeros((len(costs), 1))
        self._cut_s[1:-1] = CUT_OVERHEAD_RATIO / 2 * reference_ms(profile) / 1000
        self._sizes: dict[tuple[int, int], WeightedMean] = {}

    def cpu_s(self) -> tuple[Floats, Floats]:
        """All that a hop asks of its sender's CPU, and of its receiver's."""
        each_end_s = (self.wire_bytes + HANDLING_BYTES) * self.network_s_per_byte + self._cut_s
        return self.encode_s + each_end_s, self.decode_s + each_end_s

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
        self.flow = FlowCalibration()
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
        usage = self._see_traffic(observation, fresh)
        window_s = observation.traffic.window_s
        for name in fresh:
            node, view = self.nodes[name], observation.nodes[name]
            node.see_temperature(observation.time_s, view)
            if window_s:
                busy_ratio = min(1.0, usage.busy_s.get(name, 0.0) / window_s)
                node.see_load(view.board.reading.load_ratio, busy_ratio, window_s)
        # On a shared board, other models' frames would pass for overheads.
        alone = {name for name in fresh if observation.nodes[name].share == 1}
        if previous and previous.plan.nodes == observation.plan.nodes <= alone:
            self.flow.learn(observation.traffic, usage)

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

    def _see_traffic(self, observation: Observation, fresh: set[str]) -> ResourceUse:
        usage = ResourceUse()
        block_count = self.profile.block_count
        for stage in observation.traffic.stages:
            usable = stage.frames > 0 and stage.compute_s > 0 and stage.node in fresh
            if usable and 0 <= stage.start < stage.end <= block_count:
                self._learn_stage(stage)
                usage.busy_s[stage.node] += stage.compute_s
        links = {(link.receiver, link.sender): link for link in observation.links}
        links |= {(link.sender, link.receiver): link for link in observation.links}
        for hop in observation.traffic.hops:
            usable = hop.frames > 0 and hop.sender in fresh and hop.receiver in fresh
            if usable and 0 <= hop.split <= block_count:
                self._learn_hop(hop)
                self._count_hop(hop, links.get((hop.sender, hop.receiver)), usage)
        return usage

    def _count_hop(self, hop: HopSample, link: Link | None, usage: ResourceUse) -> None:
        handled_bytes = hop.wire_bytes + hop.frames * HANDLING_BYTES
        network_s = handled_bytes * self.transfers.network_s_per_byte
        for name, codec_s in ((hop.sender, hop.encode_s), (hop.receiver, hop.decode_s)):
            usage.busy_s[name] += codec_s + network_s * self.nodes[name].codec_slowness.value
        if link:
            usage.sending_s[hop.sender] += hop.wire_bytes / math.exp(log_rate(link))
            usage.flight_s += hop.frames * link.round_trip_ms / 2000

    def _learn_stage(self, stage: StageSample) -> None:
        node = self.nodes[stage.node]
        node.timing.learn(
            self.blocks.elapsed_s[stage.end] - self.blocks.elapsed_s[stage.start],
            stage.compute_s / stage.frames,
            frames=stage.frames,
            parallel_frames=stage.parallel_frames,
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
            if frame_s > MIN_TELLING_CODEC_S and measured_s > 0:
                node.codec_slowness.add(measured_s / expected_s, expected_s)
