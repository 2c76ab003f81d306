"""What measurements have taught the cost model about the nodes, the links and the wire."""

import math

from placerd.core.cost.calibration_flow import FlowCalibration, ResourceUse
from placerd.core.cost.calibration_node import NodeCalibration
from placerd.core.cost.calibration_wire import CODECS, LinkEstimate, Transfers, log_rate
from placerd.core.cost.timing import BlockTimes
from placerd.core.observation import HopSample, Link, Observation, StageSample
from placerd.core.profile import ModelProfile
from placerd.core.tuning import Tuning

# Next to nothing is expected of a raw hop, so its time says nothing about zstd's.
MIN_TELLING_CODEC_S = 2e-4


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
        if previous and previous.plan.nodes == observation.plan.nodes <= fresh:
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
        network_s = hop.wire_bytes * self.transfers.network_s_per_byte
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
