"""What a head knows when it decides. The daemon and the simulator both produce these."""

from typing import Literal

from msgspec import Struct, field
from msgspec.structs import replace

from placerd.core.board import BoardState, Clocks
from placerd.core.latencies import Latencies, percentile
from placerd.core.plan import Codec, Pin, Plan, Precision, Span
from placerd.core.profile import ModelProfile

Objective = Literal["throughput", "latency", "energy"]


class Goal(Struct, frozen=True, kw_only=True):
    """What the user wants, and what they allow."""

    objective: Objective = "throughput"
    target_fps: float | None = None
    """None: the load that clients offer."""
    max_latency_ms: float | None = None
    transfer_precision: Precision = "exact"
    keep_input_local: bool = False

    @property
    def lets_frames_wait(self) -> bool:
        """Whether watts count, and a frame's latency does not."""
        return self.objective == "energy" and self.max_latency_ms is None


class NodeView(Struct, frozen=True, kw_only=True):
    """A node that can take work now: the head, or a leased peer that has the model."""

    board: BoardState
    memory_budget_bytes: int
    """For this model's stages: free memory, plus what their sessions hold already."""
    slowness: float = 1.0
    """A first guess at its time for a block at its top clock, over the head's at its own."""
    slots: int = 1
    """How many frames it computes at once."""
    ready_spans: tuple[Span, ...] = ()
    """Stages with a session, which cost nothing to switch to."""
    banned_spans: tuple[Span, ...] = ()
    """Stages that failed to load there, or that keep killing its worker."""
    stale: bool = False
    """`board` is old news."""
    share: float = 1.0
    """The part of the board's time that this model may use. Other models have the rest."""
    others_clocks: Clocks | None = None
    """The levels that other models on the board ask for. A plan cannot set lower ones."""


class Link(Struct, frozen=True, kw_only=True):
    """The path from one node to another, as its receiver last saw it."""

    sender: str
    receiver: str
    bandwidth_bytes_per_s: float
    round_trip_ms: float


class StageSample(Struct, frozen=True, kw_only=True):
    """Totals for the frames that went through one stage."""

    node: str
    start: int
    end: int
    frames: int
    compute_s: float
    """Wall time, so a slow clock and other programs both show.

    A moment in which several frames were computed is divided between them. So a node's totals add
    up to the time for which it was busy, and `frames / compute_s` is its capacity.
    """
    wall_s: float = 0.0
    """The same time, not divided. A node that computes one frame at a time may leave it out."""
    slots: int = 1

    @property
    def parallel_frames(self) -> float:
        """How many frames were being computed at once, on average."""
        return min(max(1.0, self.wall_s / self.compute_s), max(1, self.slots))


class HopSample(Struct, frozen=True, kw_only=True):
    """Totals for the frames that crossed one link at one split."""

    sender: str
    receiver: str
    split: int
    codec: Codec
    frames: int
    wire_bytes: int
    encode_s: float
    decode_s: float


class Traffic(Struct, frozen=True, kw_only=True):
    """The head's frames during one window. Totals, so that windows can be added."""

    window_s: float = 0.0
    offered_frames: int = 0
    """Handed in by clients, or dropped by a live source that could not hand them in."""
    delivered_frames: int = 0
    blocked_s: float = 0.0
    """Time during which a frame waited for room, so that more was wanted than was offered."""
    latency_s: float = 0.0
    """From setting out on a route to the result, summed over the delivered frames."""
    stages: tuple[StageSample, ...] = ()
    hops: tuple[HopSample, ...] = ()
    waiting_s: float = 0.0
    """From arriving to setting out on a route, summed over the delivered frames."""
    backlog_frames: int = 0
    """Waiting at the head for room on a route when the window ended."""
    held_s: float = 0.0
    """The part of `waiting_s` that `max_fps` asked for."""
    latencies: Latencies = ()
    """Of the delivered frames, from arrival to result. Only a daemon fills it in."""

    @property
    def fps(self) -> float:
        return self.delivered_frames / self.window_s if self.window_s else 0.0

    @property
    def latency_ms(self) -> float | None:
        return 1000 * self.latency_s / self.delivered_frames if self.delivered_frames else None

    @property
    def arrival_latency_ms(self) -> float | None:
        """The mean time from a frame's arrival to its result."""
        total_s = self.waiting_s + self.latency_s
        return 1000 * total_s / self.delivered_frames if self.delivered_frames else None

    @property
    def latency_p95_ms(self) -> float | None:
        """The 95th percentile of `latencies`, rounded up by at most 2%."""
        latency_s = percentile(self.latencies, 0.95)
        return latency_s and 1000 * latency_s

    def within(self, max_fps: float | None) -> "Traffic":
        """As if clients had kept to the cap themselves, since no plan can change what it costs."""
        if max_fps is None:
            return self
        allowed_frames = max(self.delivered_frames, int(max_fps * self.window_s))
        return replace(
            self,
            offered_frames=min(self.offered_frames, allowed_frames),
            waiting_s=max(0.0, self.waiting_s - self.held_s),
            held_s=0.0,
        )

    def __add__(self, later: "Traffic") -> "Traffic":
        return Traffic(
            window_s=self.window_s + later.window_s,
            offered_frames=self.offered_frames + later.offered_frames,
            delivered_frames=self.delivered_frames + later.delivered_frames,
            blocked_s=self.blocked_s + later.blocked_s,
            latency_s=self.latency_s + later.latency_s,
            stages=self.stages + later.stages,
            hops=self.hops + later.hops,
            waiting_s=self.waiting_s + later.waiting_s,
            backlog_frames=later.backlog_frames if later.window_s else self.backlog_frames,
            held_s=self.held_s + later.held_s,
            latencies=self.latencies + later.latencies,
        )


class Observation(Struct, frozen=True, kw_only=True):
    """Everything that a policy may use."""

    time_s: float
    """Monotonic, from any origin."""
    head: str
    goal: Goal
    profile: ModelProfile
    nodes: dict[str, NodeView]
    """The head first."""
    links: tuple[Link, ...]
    """From the head to each peer, and any other pair that has carried frames."""
    plan: Plan
    """In force now. It may name a node that has just left."""
    traffic: Traffic
    """Since the previous observation. It may be empty, and may repeat a stage or hop."""
    pending: Plan | None = None
    """Chosen, but its stages are still being prepared."""
    pin: Pin = field(default_factory=Pin)

    @property
    def ready_sessions(self) -> set[tuple[str, Span]]:
        """The stages that are built, in the form of `Plan.sessions`."""
        return {(name, span) for name, view in self.nodes.items() for span in view.ready_spans}

    @property
    def least_split(self) -> int:
        """How many blocks the head must run itself."""
        return self.profile.first_split_past_inputs if self.goal.keep_input_local else 0
