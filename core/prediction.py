"""What the cost model expects of a plan."""

from typing import Literal

from msgspec import Struct

from placerd.core.plan import Plan

Bottleneck = Literal["compute", "link", "heat", "memory", "demand"]


class Prediction(Struct, frozen=True, kw_only=True):
    fps: float
    """Delivered: the lesser of `capacity_fps` and the demand."""
    capacity_fps: float
    latency_ms: float
    power_w: float
    """Of every node together; always an estimate."""
    temperature_c: dict[str, float]
    """Where each node with a sensor is heading."""
    bottleneck: Bottleneck


class Candidate(Struct, frozen=True, kw_only=True):
    """A plan on the shortlist."""

    plan: Plan
    prediction: Prediction
    score: float
    """The reward per step that the cost model expects, net of the cost of switching."""
    origin: str
    """The search that proposed it, such as `current`."""
    switch_cost: float = 0.0
    reward_now: float = 0.0
    """Expected for the next period, before the cost of switching."""
    reward_sustained: float = 0.0
    """Expected once the temperatures have settled, before the cost of switching."""
    burst_fps: float = 0.0
    """What the routes carry when frames spill past their shares. At least `capacity_fps`."""
