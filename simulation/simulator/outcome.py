"""What really happened in a simulated cluster."""

import math
from collections.abc import Sequence

from msgspec import Struct

from placerd.simulation.simulator.flow import RouteFlow
from placerd.simulation.world import Scenario

# A rate this close to the target counts as meeting it.
TARGET_TOLERANCE = 0.02


class Stretch(Struct, frozen=True, kw_only=True):
    """A part of a period with one plan and one load, in which the backlog changes evenly."""

    duration_s: float
    offered_fps: float
    flows: list[RouteFlow]
    power_w: float
    waiting_frames: float
    """On average."""
    dropped_frames: float

    @property
    def fps(self) -> float:
        return sum(flow.fps for flow in self.flows)

    @property
    def wait_s(self) -> float:
        """A delivered frame's time before it set out, by Little's law."""
        return self.waiting_frames / self.fps if self.waiting_frames and self.flows else 0.0


class Outcome(Struct, frozen=True, kw_only=True):
    """What really happened in one period. No policy may see it."""

    fps: float
    wanted_fps: float
    """The lesser of the target and the load offered; infinite for a client that never rests."""
    latency_ms: float | None
    """The mean. None if no frame was delivered."""
    power_w: float
    target_met: bool | None
    """None without a target."""
    temperature_c: dict[str, float]
    over_limit: bool
    latencies: tuple[tuple[float, float], ...] = ()
    """Numbers of frames, each with their milliseconds from arrival to result."""
    dropped_fps: float = 0.0

    @property
    def arrival_latency_ms(self) -> float | None:
        return _mean_ms(self.latencies)


def outcome_of(
    stretches: Sequence[Stretch], scenario: Scenario, temperature_c: dict[str, float]
) -> Outcome:
    goal = scenario.goal
    duration_s = frames = wanted_frames = energy_j = dropped_frames = 0.0
    on_route, from_arrival = [], []
    for stretch in stretches:
        seconds, wait_s = stretch.duration_s, stretch.wait_s
        duration_s += seconds
        wanted_frames += min(stretch.offered_fps, goal.target_fps or math.inf) * seconds
        energy_j += stretch.power_w * seconds
        dropped_frames += stretch.dropped_frames
        for flow in stretch.flows:
            frames += flow.fps * seconds
            on_route.append((flow.fps * seconds, 1000 * flow.latency_s))
            from_arrival.append((flow.fps * seconds, 1000 * (wait_s + flow.latency_s)))
    latency_ms = _mean_ms(from_arrival if scenario.latency_from_arrival else on_route)
    checks = []
    if math.isfinite(wanted_frames):
        checks.append(frames >= (1 - TARGET_TOLERANCE) * wanted_frames)
    if goal.max_latency_ms is not None and wanted_frames:
        checks.append(latency_ms is not None and latency_ms <= goal.max_latency_ms)
    return Outcome(
        fps=frames / duration_s,
        wanted_fps=wanted_frames / duration_s,
        latency_ms=latency_ms,
        power_w=energy_j / duration_s,
        target_met=all(checks) if checks else None,
        temperature_c=temperature_c,
        over_limit=max(temperature_c.values()) > scenario.temperature_limit_c,
        latencies=tuple(from_arrival),
        dropped_fps=dropped_frames / duration_s,
    )


def _mean_ms(latencies: Sequence[tuple[float, float]]) -> float | None:
    frames = sum(count for count, _ in latencies)
    return sum(count * ms for count, ms in latencies) / frames if frames else None
