"""Turns the simulator's flows into the whole frames that a worker would count."""

import math
from collections.abc import Sequence

from msgspec.structs import replace

from placerd.core.observation import HopSample, StageSample, Traffic
from placerd.simulation.simulator.flow import RouteFlow
from placerd.simulation.simulator.outcome import Stretch


class FrameCounter:
    def __init__(self) -> None:
        self._unfinished: dict[str, float] = {}
        """Parts of frames, which are counted once they add up to one."""

    def count(self, stretches: Sequence[Stretch], backlog_frames: int) -> Traffic:
        traffic = Traffic()
        for stretch in stretches:
            for index, flow in enumerate(stretch.flows):
                if frames := self._whole(f"route {index}", flow.fps * stretch.duration_s):
                    traffic += _traffic_of(flow, frames, stretch.wait_s)
        offered = sum(stretch.offered_fps * stretch.duration_s for stretch in stretches)
        endless = math.isinf(offered)
        return replace(
            traffic,
            window_s=sum(stretch.duration_s for stretch in stretches),
            offered_frames=traffic.delivered_frames if endless else self._whole("offered", offered),
            blocked_s=sum(
                s.duration_s for s in stretches if s.waiting_frames or math.isinf(s.offered_fps)
            ),
            backlog_frames=1 if math.isinf(stretches[-1].offered_fps) else backlog_frames,
        )

    def _whole(self, counter: str, frames: float) -> int:
        whole, self._unfinished[counter] = divmod(self._unfinished.get(counter, 0.5) + frames, 1)
        return int(whole)


def _traffic_of(flow: RouteFlow, frames: int, wait_s: float) -> Traffic:
    stages = zip(flow.cost.route.stages, flow.cost.stages_s, flow.demands, strict=True)
    paces = flow.cost.paces
    return Traffic(
        delivered_frames=frames,
        latency_s=frames * flow.latency_s,
        waiting_s=frames * wait_s,
        stages=tuple(
            StageSample(
                node=stage.node,
                start=stage.start,
                end=stage.end,
                frames=frames,
                compute_s=frames * lone_s / max(1.0, demand),
                wall_s=frames * lone_s * paces[stage.node].stretch(demand),
                slots=paces[stage.node].slots,
            )
            for stage, lone_s, demand in stages
        ),
        hops=tuple(
            HopSample(
                sender=hop.sender,
                receiver=hop.receiver,
                split=hop.split,
                codec=hop.codec,
                frames=frames,
                wire_bytes=frames * hop.wire_bytes,
                encode_s=frames * hop.encode_s,
                decode_s=frames * hop.decode_s,
            )
            for hop in flow.cost.hops
        ),
    )
