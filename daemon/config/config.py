"""The keys of config.yaml, with their types, ranges and defaults."""

import socket
from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

from placerd.core.observation import Objective
from placerd.core.plan import Precision
from placerd.pipeline.protocol.description import OutputLayout, Resize, ScoreKind
from placerd.pipeline.protocol.engine_setup import ComputePrecision

DEFAULT_CONFIG_PATH = Path("/etc/placerd/config.yaml")

Positive = Annotated[float, Meta(gt=0, le=1e9)]
Size = Annotated[int, Meta(ge=1)]
Entries = dict[str, dict[str, Any]]
"""By name, the keys that each entry of a section such as `models` sets for itself."""


class Section(Struct, frozen=True, forbid_unknown_fields=True):
    pass


class NodeConfig(Section, frozen=True):
    id: str = field(default_factory=socket.gethostname)
    state_dir: Path = Path("/var/lib/placerd")
    runtime_dir: Path = Path("/run/placerd")
    log_level: Literal["debug", "info", "warning", "error"] = "info"

    @property
    def frame_socket(self) -> Path:
        return self.runtime_dir / "placerd.sock"

    @property
    def control_socket(self) -> Path:
        return self.runtime_dir / "control.sock"


class HardwareConfig(Section, frozen=True):
    root: Path = Path("/")
    temperature_sensors: tuple[str, ...] | None = None
    min_frequency_mhz: Positive | None = None
    max_frequency_mhz: Positive | None = None
    max_power_w: Positive | None = None
    vcgencmd: str | None = "vcgencmd"


class ControlConfig(Section, frozen=True):
    period_s: Annotated[float, Meta(ge=0.01, le=10)] = 1.0
    policy: str = "dqn"
    objective: Objective = "throughput"
    temperature_limit_c: Annotated[float, Meta(ge=30, le=110)] = 75.0


class AgentConfig(Section, frozen=True):
    learn: bool = False
    checkpoint: Path | None = None


class PipelineConfig(Section, frozen=True):
    model: Path | None = None
    engine: Literal["auto", "onnxruntime", "openvino"] = "auto"
    compute_precision: ComputePrecision = "exact"
    threads: Annotated[int, Meta(ge=1, le=1024)] | Literal["auto"] = "auto"
    parallel_frames: Annotated[int, Meta(ge=1, le=32)] | Literal["auto"] = "auto"
    target_fps: Positive | None = None
    max_fps: Positive | None = None
    max_latency_ms: Positive | None = None
    transfer_precision: Precision = "exact"
    keep_input_local: bool = False
    input_shapes: dict[str, tuple[Size, ...]] = field(default_factory=dict)
    providers: Annotated[tuple[str, ...], Meta(min_length=1)] = ("CPUExecutionProvider",)
    model_cache_mb: Size = 4096
    session_cache_mb: Annotated[int, Meta(ge=0)] = 512
    max_run_s: Positive | Literal["auto"] = "auto"


class SourceConfig(Section, frozen=True):
    uri: str | None = None
    model: str | None = None
    max_fps: Positive | None = None
    task: str | None = None
    loop: bool = False
    resize: Resize | None = None
    """None, here and for `task`, `mean` and `std`: what the model's metadata or task implies."""
    mean: tuple[float, float, float] | None = None
    std: tuple[Positive, Positive, Positive] | None = None
    channel_order: Literal["rgb", "bgr"] = "rgb"
    labels: Path | None = None
    top_k: Size = 5
    min_score: Annotated[float, Meta(ge=0, le=1)] = 0.25
    max_overlap: Annotated[float, Meta(ge=0, le=1)] = 0.45
    layout: OutputLayout = "auto"
    scores: ScoreKind = "auto"
    watch: bool = False
    motion: bool = False
    motion_hold_s: Annotated[float, Meta(ge=1, le=3600)] = 30.0
    count: tuple[str, ...] = ()
    max_task_s: Positive = 30.0
    camera_format: str | None = None
    camera_size: str | None = None
    first_frame_timeout_s: Annotated[float, Meta(gt=0, le=3600)] = 30.0


class ClusterConfig(Section, frozen=True):
    name: str = "default"
    key_file: Path | None = None
    previous_key_file: Path | None = None
    listen: str = "0.0.0.0:10848"
    advertise: str | None = None
    peers: tuple[str, ...] | None = None
    lend: bool = True


class MqttConfig(Section, frozen=True):
    host: str | None = None
    port: Annotated[int, Meta(ge=1, le=65535)] = 1883
    username: str | None = None
    password_file: Path | None = None
    tls: bool = False
    ca_file: Path | None = None
    commands: Literal["open", "signed", "off"] = "open"
    home_assistant: bool = False


class MetricsConfig(Section, frozen=True):
    listen: str | None = "0.0.0.0:10847"


class HttpConfig(Section, frozen=True):
    listen: str | None = None
    token_file: Path | None = None
    open: bool = False


class FrigateConfig(Section, frozen=True):
    listen: str | None = None
    model: str | None = None
    open: bool = False
    timeout_ms: Annotated[float, Meta(ge=10, le=60_000)] = 200.0


class Config(Section, frozen=True):
    node: NodeConfig = field(default_factory=NodeConfig)
    hardware: HardwareConfig = field(default_factory=HardwareConfig)
    control: ControlConfig = field(default_factory=ControlConfig)
    agent: AgentConfig = field(default_factory=AgentConfig)
    pipeline: PipelineConfig = field(default_factory=PipelineConfig)
    models: Entries = field(default_factory=dict)
    """As written. `models_of` completes them."""
    source: SourceConfig = field(default_factory=SourceConfig)
    sources: Entries = field(default_factory=dict)
    """As written. `sources_of` completes them."""
    cluster: ClusterConfig = field(default_factory=ClusterConfig)
    mqtt: MqttConfig = field(default_factory=MqttConfig)
    metrics: MetricsConfig = field(default_factory=MetricsConfig)
    http: HttpConfig = field(default_factory=HttpConfig)
    frigate: FrigateConfig = field(default_factory=FrigateConfig)
