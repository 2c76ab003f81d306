"""The document that `placerd status --json` prints and the `state` topic carries."""

from typing import Any, Literal

from msgspec import Struct

from placerd.core.board import Cap, Fan, ThrottleReason
from placerd.core.names import DEFAULT_NAME
from placerd.core.observation import Objective
from placerd.core.plan import Route
from placerd.core.prediction import Prediction
from placerd.core.problem import Problem
from placerd.pipeline.protocol.engine_setup import EngineSetup, RaceEntry

STATUS_VERSION = 1

Role = Literal["head", "peer", "governor"]


class DomainStatus(Struct, frozen=True, kw_only=True):
    name: str
    actual_mhz: float | None
    limit_mhz: float | None
    min_mhz: float
    max_mhz: float


class GuestStatus(Struct, frozen=True, kw_only=True):
    """A head that a node works for."""

    head: str
    demand_ratio: float
    """The part of the node's time that the head wants."""
    share_ratio: float
    """The part that it may have."""


class BoardStatus(Struct, frozen=True, kw_only=True):
    node: str
    board: str
    temperature_c: float | None
    temperature_limit_c: float
    frequency_domains: tuple[DomainStatus, ...]
    throttled: tuple[ThrottleReason, ...]
    guard: Literal["heat", "no_temperature"] | None
    """Why the guard holds the clock down, if it does."""
    shedding: bool
    load_ratio: float
    memory_available_bytes: int
    power_w: float
    power_source: Literal["measured", "estimated"]
    serving: str | None
    """The first of `guests`, which has the one that wants the most first."""
    max_power_w: float | None = None
    max_frequency_mhz: float | None = None
    capped_by: tuple[Cap, ...] = ()
    """The caps that hold the board back now."""
    duty_ratio: float = 1.0
    """The share of the CPUs' time that `max_power_w` leaves the worker."""
    fans: tuple[Fan, ...] = ()
    guests: tuple[GuestStatus, ...] = ()


class PeerStatus(BoardStatus, frozen=True, kw_only=True):
    usable: bool
    """This head may route frames to it now."""
    bandwidth_mbps: float | None
    round_trip_ms: float | None


class PlanStatus(Struct, frozen=True, kw_only=True):
    split: int | None
    """Of the route with the largest share."""
    routes: tuple[Route, ...]
    clocks_mhz: dict[str, dict[str, float]]
    """As asked for, by node and domain. A guard may allow less."""
    predicted: Prediction | None


class ModelSummary(Struct, frozen=True, kw_only=True):
    name: str
    id: str | None
    """None, like `blocks`, until the model is profiled."""
    blocks: int | None


class FrameStatus(Struct, frozen=True, kw_only=True):
    fps: float = 0.0
    """Over the last few seconds, like `latency_ms`."""
    latency_ms: float | None = None
    delivered: int = 0
    failed: int = 0
    dropped: int = 0
    """By a live source that was faster than the pipeline."""
    rerun: int = 0
    computed_here: int = 0
    offered: int = 0
    """Handed in by clients, or dropped by a live source."""
    backlog: int = 0
    """Waiting for room on a route now."""
    arrival_latency_ms: float | None = None
    """Like `latency_ms`, but from a frame's arrival, as is its 95th percentile."""
    latency_p95_ms: float | None = None
    counted_s: float = 0.0
    """The time that the counts cover."""
    blocked_s: float = 0.0
    """The part of it in which a frame waited for room."""


class EngineStatus(EngineSetup, frozen=True, kw_only=True):
    """The setup that a model is running on, and how it was chosen."""

    is_racing: bool
    race: tuple[RaceEntry, ...]
    """Empty if there has been none."""
    notes: tuple[str, ...]
    """Why there was no race, or why a stage is not on the chosen setup."""


class ModelState(Struct, frozen=True, kw_only=True):
    """One of a head's own models."""

    name: str
    """Of its file, without the suffix."""
    file: str
    """The one in service, which is not the config's while a swap is under way or was refused."""
    id: str | None
    """None, like `revision` and `blocks`, until the model is in service."""
    revision: str | None
    blocks: int | None
    ready: bool
    swapping: bool
    """A reload's file is being read, loaded or tried, while this one goes on answering."""
    swaps: int
    """Since the daemon started."""
    error: str | None
    """Why the config's file is not in service."""
    policy: str
    objective: Objective
    target_fps: float | None
    max_latency_ms: float | None
    target_met: bool | None
    overrides: dict[str, Any]
    frames: FrameStatus
    plan: PlanStatus | None
    pending_plan: PlanStatus | None
    runners_up: tuple[PlanStatus, ...]
    problems: tuple[Problem, ...]
    engine: EngineStatus | None = None
    max_fps: float | None = None


class SourceStatus(Struct, frozen=True, kw_only=True):
    up: bool
    """Whether its frames come out as good results."""
    frames: dict[str, int]
    """Since the start, by outcome: `published`, `failed`, `dropped`, `lost` or `still`."""
    model: str = DEFAULT_NAME
    stopped: bool = False
    motion: bool | None = None
    """None unless the source checks for it."""
    counts: dict[str, int] = {}
    error: str | None = None
    """The message of its first problem."""


class Status(BoardStatus, frozen=True, kw_only=True):
    version: int = STATUS_VERSION
    cluster: str
    role: Role
    software: str
    policy: str
    """The one that is deciding: `planner` while the configured one is failing."""
    objective: Objective
    target_fps: float | None
    max_latency_ms: float | None
    target_met: bool | None
    """None without a target."""
    paused: bool
    dry_run: bool
    overrides: dict[str, Any]
    """What `set` and `pin` have changed."""
    broker_connected: bool | None
    """None without a broker in the config."""
    worker_pid: int | None
    model: ModelSummary | None
    frames: FrameStatus
    peers: tuple[PeerStatus, ...]
    plan: PlanStatus | None
    """In force; None except on a head."""
    pending_plan: PlanStatus | None
    """Chosen, and waiting for its stages to be built."""
    runners_up: tuple[PlanStatus, ...]
    problems: tuple[Problem, ...]
    # A node of an older release leaves out the fields from here on.
    ready: bool | None = None
    """Whether it can give good results now."""
    models: dict[str, ModelState] = {}
    """The fields above describe `default`, or the first; their counts are sums over all."""
    sources: dict[str, SourceStatus] = {}
    served_engines: dict[str, EngineStatus] = {}
    """Of the models that it runs for other heads."""

    @property
    def engines(self) -> dict[str, EngineStatus]:
        own = {name: model.engine for name, model in self.models.items() if model.engine}
        return own | self.served_engines

    max_fps: float | None = None
    persisted: dict[str, Any] = {}
    """The overrides that outlast a restart."""


class Totals(Struct, kw_only=True):
    """What `/metrics` shows beyond the status: counts since the start, and a few gauges."""

    energy_j: dict[str, float] = {}
    """By `measured` or `estimated`."""
    latency_counts: tuple[int, ...] = ()
    """Per bucket of `LATENCY_BUCKETS_S`, not cumulative."""
    latency_s: float = 0.0
    model_latencies: dict[str, tuple[tuple[int, ...], float]] = {}
    """By model, the same two from each frame's arrival."""
    stage_compute_s: float = 0.0
    queue_depths: dict[str, int] = {}
    decisions: int = 0
    decision_s: float = 0.0
    resplits: int = 0
    guard_interventions: int = 0
    target_missed_s: float = 0.0
    tick_overruns: dict[str, int] = {}
    """By loop: `guard` or `agent`."""
    tick_age_s: dict[str, float] = {}
    """Since each loop last finished a tick."""
    worker_restarts: int = 0
    reward: float | None = None
    loss: float | None = None
