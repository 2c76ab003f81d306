"""What the control process and its worker say to each other.

Orders describe a wanted state, not a step towards it, so a restarted worker needs only the latest.
"""

from msgspec import Struct, field

from placerd.core.names import DEFAULT_NAME
from placerd.core.observation import Link, Traffic
from placerd.core.plan import Precision, Route, Span
from placerd.core.profile import ModelProfile
from placerd.pipeline.protocol.description import TaskSettings
from placerd.pipeline.protocol.engine_setup import (
    EngineName,
    EngineReport,
    EngineSettings,
    EngineSetup,
)
from placerd.support.addresses import Address


class RunSettings(EngineSettings, frozen=True, kw_only=True):
    """How this board runs a model."""

    session_cache_bytes: int = 512 << 20
    """For sessions that no plan uses any more."""
    max_run_s: float | None = None
    """None: far above the profiled time."""


class ModelSettings(RunSettings, frozen=True, kw_only=True):
    """One of the node's own models. When any of this changes, the worker loads the model anew."""

    path: str
    input_shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    task: TaskSettings = field(default_factory=TaskSettings)
    reloads: int = 0
    """How often the config has been reloaded. Each time, the files may have new contents."""


class Revision(Struct, frozen=True, kw_only=True):
    """What stands behind a model's name, until a reload swaps it. The files may change since."""

    id: str
    """A digest of the name, the settings and the files' contents."""
    settings: ModelSettings
    model_id: str
    labels: dict[int, str] | None = None
    """What the labels file held, if there is one and it could be read."""


class ModelRefused(Struct, frozen=True, tag=True):
    """An own model cannot be loaded. Frames get this error, unless it was to be swapped in."""

    name: str
    settings: ModelSettings
    error: str
    is_swap: bool = False


class WorkerSettings(RunSettings, frozen=True, kw_only=True):
    """Fixed for the life of a worker. Its `RunSettings` are for other heads' models."""

    node: str
    state_dir: str
    model_cache_bytes: int = 4 << 30
    report_period_s: float = 0.5

    client_fd: int | None = None
    """The local socket, already listening. Control owns it so that it outlives a worker."""
    revisions: dict[str, Revision] = field(default_factory=dict)
    """By name, what earlier workers had in service. This one starts with the same."""
    refusals: dict[str, ModelRefused] = field(default_factory=dict)
    """By name, settings that are not to be tried again."""
    untimeable: dict[str, str] = field(default_factory=dict)
    """By model id, why timing that model hung an earlier worker. It is not tried again."""
    untimeable_guests: dict[str, str] = field(default_factory=dict)
    """The same, where another head chose the inputs. An own model with that file is still tried."""
    engine_crashes: dict[str, str] = field(default_factory=dict)
    """By model id, how an engine may have killed an earlier worker. ONNX Runtime takes over."""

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
    revision: str = ""
    """Tells a head's models apart, also two that share a file. Empty from a head of 0.1.0."""


class ModelOrders(Struct, frozen=True, kw_only=True):
    """For one of the node's own models."""

    settings: ModelSettings
    revision: str | None = None
    """The only one that `routes`, `hold` and `prepare` hold for. None: whichever is in service."""
    routes: tuple[Route, ...] | None = None
    """For new frames. None: no plan yet, so run the model at home. Empty: none fits."""
    hold: bool = False
    """Start no frame: a node is dropping the stages of `routes` to make room for the next ones."""
    prepare: tuple[Span, ...] = ()
    """Stages to build ahead of a plan."""
    transfer_precision: Precision = "exact"
    keep_input_local: bool = False
    max_fps: float | None = None
    may_batch: bool = False
    """Under load, frames may wait a little to be handed over together."""
    waiting_places: int = 1
    """How many frames that have not started its clients may send between them."""


class Orders(Struct, frozen=True, kw_only=True):
    """The state that control wants its worker in."""

    models: dict[str, ModelOrders] = {}
    single_model: str | None = None
    """The one to offer to a peer of 0.1.0, which holds no more."""
    leased: tuple[str, ...] = ()
    """Peers that follow this head: keep a link to each, probe it, and send it the models."""
    services: tuple[Service, ...] = ()
    addresses: dict[str, Address] = {}
    """Of the leased peers, and of the other nodes that serve the same heads."""
    has_spare_time: bool = True
    """False: the own models need the whole board, so refuse other heads' frames."""
    reserved_bytes: int | None = None
    """Free memory that no stage of another head may take. None on a node without a model."""
    cluster_keys: tuple[bytes, ...] = ()
    """The current one first. With none, the key that the worker started with holds."""
    shedding: bool = False
    """Compute nothing here: the board is too hot."""
    allowed_cores: float | None = None
    """How many cores the worker may keep busy on average, if a power cap makes it rest."""
    clock_ratio: float = 1.0
    """The board's real clock, to note beside timings."""
    banned: dict[str, tuple[Span, ...]] = {}
    """By model id, stages not to build, because they killed earlier workers."""
    suspects: dict[str, tuple[Span, ...]] = {}
    """By model id, stages to build while no frame runs, so that a death has only one cause."""
    refused_guests: tuple[str, ...] = ()
    """The ids of other heads' models not to load, because that killed earlier workers."""


class Timing(Struct, frozen=True, kw_only=True):
    """A peer's trial of some blocks, to compare with the head's profile."""

    span: Span
    time_ms: float
    clock_ratio: float


class ModelStatus(Struct, frozen=True, kw_only=True):
    """How far a worker is with one model."""

    model_id: str
    revision: str = ""
    name: str = DEFAULT_NAME
    """On its head."""
    loaded: bool = False
    ready_spans: tuple[Span, ...] = ()
    failed_spans: tuple[Span, ...] = ()
    session_bytes: int = 0
    setup: EngineSetup = field(default_factory=EngineSetup)
    """That of the first stage in use."""
    speedup: float = 1.0
    """Of a lone frame on `setup`, over the setup on which the model was timed."""
    engine: EngineReport = field(default_factory=EngineReport)
    allowance_bytes: int | None = None
    """What the worker may still take, if it has a limit other than the board's memory."""
    timing: Timing | None = None
    """Only for a served model."""
    error: str | None = None


class ModelReport(Struct, frozen=True, kw_only=True):
    """What became of the frames of one of the node's own models."""

    status: ModelStatus | None = None
    """None until it is in service."""
    traffic: Traffic = field(default_factory=Traffic)
    failed_frames: int = 0
    failure: str | None = None
    """Why the last of them failed."""
    delay: str | None = None
    """Why frames are waiting, if any are."""
    is_held: bool = False
    """No frame is under way, and `max_fps` lets none start yet."""
    rerun_frames: int = 0
    latency_counts: tuple[int, ...] = ()
    """Delivered frames in each of `LATENCY_BUCKETS_S`, not cumulative."""
    queue_depths: dict[str, int] = {}


class WorkerReport(Struct, frozen=True, kw_only=True, tag=True):
    """Sent each period, and at once when a stage or link changes. Counts are since the last."""

    models: dict[str, ModelReport] = {}
    """By name. One that was removed stays until its last frame is answered."""
    served: dict[str, tuple[ModelStatus, ...]] = {}
    """By head."""
    head_silent_s: dict[str, float] = {}
    """Since each served head was last heard on the tensor link."""
    links: tuple[Link, ...] = ()
    """Those that are alive and measured. A leased peer that is missing cannot be reached."""
    link_errors: dict[str, str] = {}
    """By peer, why it cannot be reached."""
    served_frames: int = 0
    """Computed for another head."""
    served_failures: int = 0
    served_failure: str | None = None
    """Why the last of them failed."""
    serving_frames: int = 0
    """Other heads' frames that are here now."""
    refused_clients: int = 0
    stage_frames: int = 0
    """Computed on this node, for any head."""
    stage_compute_s: float = 0.0


class ModelLoading(Struct, frozen=True, tag=True):
    """Sent before an own model's file is read, so that a crash can be blamed on it."""

    name: str
    settings: ModelSettings


class GuestLoading(Struct, frozen=True, tag=True):
    """Sent before another head's model is opened and timed, and with None when that is over."""

    model_id: str | None


class ModelInService(Struct, frozen=True, tag=True):
    """From now on, this revision takes the frames for this name."""

    name: str
    revision: Revision
    profile: ModelProfile


class Profiled(Struct, frozen=True, tag=True):
    """Real frames have corrected a revision's profile."""

    revision: str
    profile: ModelProfile


class Trying(Struct, frozen=True, tag=True):
    """Sent before a stage is built or first given a frame, so that a crash can be blamed on it."""

    model_id: str
    span: Span
    frame_crc: int | None = None
    """Tells one frame that is sent again and again from many. None for a build."""
    engine: EngineName = "onnxruntime"


class Survived(Struct, frozen=True, tag=True):
    """The build or the first frame is over."""

    trial: Trying
    succeeded: bool = True


class RunStuck(Struct, frozen=True, tag=True):
    """A run was told to end and did not, so the worker is about to exit."""

    reason: str
    timed_model_id: str | None = None
    """Set if the run was not a frame's, but part of timing this model."""
    is_guest: bool = False
    """It was timed for another head."""


ModelEvent = ModelLoading | ModelInService | ModelRefused | Profiled
WorkerEvent = WorkerReport | ModelEvent | GuestLoading | Trying | Survived | RunStuck
