"""What the control process and its worker say to each other.

Orders describe a wanted state, not a step towards it, so a restarted worker needs only the latest.
"""

from msgspec import Struct, field

from placerd.core.observation import Link, Traffic
from placerd.core.plan import Precision, Route, Span
from placerd.core.profile import ModelProfile
from placerd.pipeline.protocol.description import TaskSettings
from placerd.pipeline.protocol.engine_setup import EngineSetup
from placerd.support.addresses import Address

# Upper bounds of the latency histogram; one more count follows for all that is slower.
LATENCY_BUCKETS_S = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0)


class WorkerSettings(Struct, frozen=True, kw_only=True):
    """Fixed for the life of a worker."""

    node: str
    state_dir: str
    threads: int | None = None
    """None, here and for `parallel_frames`: auto."""
    parallel_frames: int | None = None
    providers: tuple[str, ...] = ("CPUExecutionProvider",)
    model_cache_bytes: int = 4 << 30
    session_cache_bytes: int = 512 << 20
    """For sessions that no plan uses any more."""
    report_period_s: float = 0.5

    client_fd: int | None = None
    """The local socket, already listening. Control owns it so that it outlives a worker."""
    model_path: str | None = None
    model_id: str | None = None
    """What earlier workers loaded from `model_path`, which may have changed since."""
    input_shapes: dict[str, tuple[int, ...]] = {}
    task: TaskSettings = field(default_factory=TaskSettings)
    max_run_s: float | None = None
    """None: far above the profiled time."""
    untimeable: dict[str, str] = {}
    """By model id, why timing that model hung an earlier worker. It is not tried again."""

    link_fd: int | None = None
    """The tensor link's TCP socket, already listening. None without a cluster key."""
    cluster_name: str = "default"
    cluster_key: bytes | None = None


class Service(Struct, frozen=True, kw_only=True):
    """Work for another node's model."""

    head: str
    model_id: str
    spans: tuple[Span, ...]
    """Stages to keep ready. With none, only receive the model and time it."""


class Orders(Struct, frozen=True, kw_only=True):
    """The state that control wants its worker in."""

    routes: tuple[Route, ...] | None = None
    """For the own model's new frames. None: no plan yet, so run it at home. Empty: none fits."""
    hold: bool = False
    """Start no frame: a node is dropping the stages of `routes` to make room for the next ones."""
    prepare: tuple[Span, ...] = ()
    """Stages of the own model to build ahead of a plan."""
    leased: tuple[str, ...] = ()
    """Peers that follow this head: keep a link to each, probe it, and send it the model."""
    service: Service | None = None
    addresses: dict[str, Address] = {}
    """Of the leased peers, or of the other nodes that serve the same head."""
    transfer_precision: Precision = "exact"
    keep_input_local: bool = False
    shedding: bool = False
    """Compute nothing here: the board is too hot."""
    clock_ratio: float = 1.0
    """The board's real clock, to note beside timings."""
    banned: dict[str, tuple[Span, ...]] = {}
    """By model id, stages not to build, because they killed earlier workers."""
    suspects: dict[str, tuple[Span, ...]] = {}
    """By model id, stages to build while no frame runs, so that a death has only one cause."""


class Timing(Struct, frozen=True, kw_only=True):
    """A peer's trial of some blocks, to compare with the head's profile."""

    span: Span
    time_ms: float
    clock_ratio: float


class ModelStatus(Struct, frozen=True, kw_only=True):
    """How far a worker is with one model."""

    model_id: str
    loaded: bool = False
    ready_spans: tuple[Span, ...] = ()
    failed_spans: tuple[Span, ...] = ()
    session_bytes: int = 0
    setup: EngineSetup = field(default_factory=EngineSetup)
    allowance_bytes: int | None = None
    """What the worker may still take, if it has a limit other than the board's memory."""
    timing: Timing | None = None
    """Only for a served model."""
    error: str | None = None


class WorkerReport(Struct, frozen=True, kw_only=True, tag=True):
    """Sent each period, and at once when a stage or link changes. Counts are since the last."""

    own: ModelStatus | None = None
    served: ModelStatus | None = None
    head_silent_s: float | None = None
    """Since the served head was last heard on the tensor link."""
    links: tuple[Link, ...] = ()
    """Those that are alive and measured. A leased peer that is missing cannot be reached."""
    link_errors: dict[str, str] = {}
    """By peer, why it cannot be reached."""
    traffic: Traffic = field(default_factory=Traffic)
    failed_frames: int = 0
    served_frames: int = 0
    """Computed for another head."""
    served_failures: int = 0
    failure: str | None = None
    """Why the last of `failed_frames` and `served_failures` failed."""
    delay: str | None = None
    """Why the own model's frames are waiting, if any are."""
    refused_clients: int = 0
    rerun_frames: int = 0
    latency_counts: tuple[int, ...] = ()
    """Delivered frames in each of `LATENCY_BUCKETS_S`, not cumulative."""
    stage_frames: int = 0
    """Computed on this node, for any head."""
    stage_compute_s: float = 0.0
    queue_depths: dict[str, int] = {}


class Profiled(Struct, frozen=True, tag=True):
    """The own model's profile: once it is timed, and again when real frames correct it."""

    profile: ModelProfile


class Trying(Struct, frozen=True, tag=True):
    """Sent before a stage is built or first given a frame, so that a crash can be blamed on it."""

    model_id: str
    span: Span
    frame_crc: int | None = None
    """Tells one frame that is sent again and again from many. None for a build."""


class Survived(Struct, frozen=True, tag=True):
    """The build or the first frame is over."""

    trial: Trying
    succeeded: bool = True


class RunStuck(Struct, frozen=True, tag=True):
    """A run was told to end and did not, so the worker is about to exit."""

    reason: str
    timed_model_id: str | None = None
    """Set if the run was not a frame's, but part of timing this model."""


class ModelRefused(Struct, frozen=True, tag=True):
    """The own model cannot be used. The worker stays up and gives each frame this error."""

    error: str


WorkerEvent = WorkerReport | Profiled | Trying | Survived | RunStuck | ModelRefused
