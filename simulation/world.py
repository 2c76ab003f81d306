"""A scenario: the boards, links, model and load of one simulated run."""

import math

from msgspec import Struct

from placerd.core.observation import Goal
from placerd.simulation.boards import BoardKind, Cooling
from placerd.simulation.models import Workload
from placerd.simulation.traces import Trace

NOTHING = Trace.constant(0.0)
EVERYTHING = Trace.constant(1.0)
SATURATING = Trace.constant(math.inf)


class FanFailure(Struct, frozen=True):
    cooling: Cooling
    """While the fan stands still."""
    start_s: float
    end_s: float = math.inf


class NodeSetup(Struct, frozen=True, kw_only=True):
    name: str
    kind: BoardKind
    cooling: Cooling
    ambient_rise_c: Trace = NOTHING
    """Above the room in which the cooling was measured."""
    warmth_ratio: float = 0.0
    """The load that the board had settled under before the run."""
    fan_failure: FanFailure | None = None
    other_load_ratio: Trace = NOTHING
    """The share of the CPUs that other programs take."""
    supply_w: float = math.inf
    """A draw above this makes the voltage sag, and the firmware drop to the lowest clock."""
    has_cpufreq: bool = True
    has_sensor: bool = True
    link_mbps: Trace = SATURATING
    """To the head. Two peers talk at the slower of their two rates."""
    round_trip_ms: float = 0.0
    max_power_w: float | None = None
    share: Trace = EVERYTHING
    """The part of the board's time that other models leave to this one."""
    others_clock_ratio: Trace = NOTHING
    """The clock that those models ask for, as a share of the top one."""


class Scenario(Struct, frozen=True, kw_only=True):
    name: str
    goal: Goal
    workload: Workload
    nodes: tuple[NodeSetup, ...]
    """The head first."""
    offered_fps: Trace = SATURATING
    """A camera's rate; infinite for a client that always has another frame."""
    temperature_limit_c: float = 75.0
    overlap_ratio: float = 0.9
    """How much of the shorter of computing and sending hides behind the longer."""
    enclosure_c_per_w: float = 0.0
    """How far each watt of the other boards' work warms a board's air."""
    period_s: float = 1.0
    duration_s: float = 240.0
    """A cluster can be stepped for longer: its traces repeat."""
    source_count: int = 1
    """The cameras that `offered_fps` comes from. Each can keep two frames waiting."""
    latency_from_arrival: bool = False
    """Whether the mean latency counts the wait at the head, as the 95th percentile always does."""

    @property
    def steps(self) -> int:
        return round(self.duration_s / self.period_s)
