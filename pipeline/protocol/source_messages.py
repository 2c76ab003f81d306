"""What the control process and the built-in source say to each other."""

from typing import Any, Literal

from msgspec import Struct, field

from placerd.core.names import DEFAULT_NAME

RESULT_VERSION = 1


def is_camera(uri: str) -> bool:
    return uri.removeprefix("file://").startswith(("/dev/video", "/dev/v4l/"))


class CameraSettings(Struct, frozen=True, kw_only=True):
    """The config's keys on opening a camera or a stream."""

    camera_format: str | None = None
    camera_size: str | None = None
    first_frame_timeout_s: float = 30.0


class SourceSettings(Struct, frozen=True, kw_only=True):
    """Fixed for the life of a source process. Most are the keys of the config's `source`."""

    uri: str
    socket_path: str
    name: str = DEFAULT_NAME
    model: str = DEFAULT_NAME
    preview_socket: str | None = None
    max_fps: float | None = None
    loop: bool = False
    watch: bool = False
    motion: bool = False
    motion_hold_s: float = 30.0
    count: tuple[str, ...] = ()
    limits: dict[str, Any] = {}
    """Keys on which findings to report, such as `min_score`, that differ from the model's."""
    camera: CameraSettings = field(default_factory=CameraSettings)

    @property
    def is_live(self) -> bool:
        return is_camera(self.uri) or ("://" in self.uri and not self.uri.startswith("file://"))

    @property
    def is_watched(self) -> bool:
        return self.watch and not self.is_live


class SourceResult(Struct, frozen=True, kw_only=True, tag="result"):
    """One frame's outcome. Its fields, as JSON, are the payload of the `result` topic."""

    version: int = RESULT_VERSION
    source: str = DEFAULT_NAME
    model: str = DEFAULT_NAME
    frame: int
    """Counts from 0, and skips the frames that were dropped."""
    name: str | None = None
    """The picture's path inside the folder."""
    time: float
    """When the frame was read, in seconds since 1970."""
    position_s: float | None = None
    """In a video."""
    result: Any = None
    error: str | None = None
    """Why this frame has no result."""


class SourceDropped(Struct, frozen=True, tag=True):
    """Frames of a live source that the pipeline was too slow for, since the last such event."""

    frames: int


class SourceStill(Struct, frozen=True, tag=True):
    """A frame was skipped, because nothing in it had moved."""

    mark: bytes = b""
    """Empty unless a new process may go on from here."""


class SourceScene(Struct, frozen=True, tag=True):
    """What is in view. It is sent whenever it changes."""

    motion: bool | None = None
    """None without `motion`."""
    counts: dict[str, int] = {}
    count_fault: str | None = None
    """Why some of the labels in `count` cannot be counted."""


class SourceFailed(Struct, frozen=True, tag=True):
    """The source has no frames to give, and is trying again. The next result ends the trouble."""

    error: str
    fix: str | None = None


StepKind = Literal["start", "open", "list", "read", "model", "task", "idle"]


class SourceStep(Struct, frozen=True, tag=True, omit_defaults=True):
    """What the source is about to do, so that a crash or a hang can be traced to its frame.

    After `start` (loading the task) and `open`, each frame goes through `read`, `model` and `task`.
    `list` is a look through a folder, and `idle` says that a watched one holds nothing new.
    Results come in order, each straight after its `task`; other steps overlap with them.
    """

    kind: StepKind
    mark: bytes = b""
    """Names the frame, or a video's packet, in a way that a new process also understands."""
    alone: bool = False
    """No other frame is under way."""


class SourceForgot(Struct, frozen=True, tag=True):
    """Files that have left a watched folder, or have been overwritten."""

    marks: bytes


class SourceFinished(Struct, frozen=True, tag=True):
    """Every frame has had its result."""


class SourceAlive(Struct, frozen=True, tag=True):
    """Sent every second, whatever else the source does."""

    camera_hangs: bool = False


SourceEvent = (
    SourceResult
    | SourceDropped
    | SourceStill
    | SourceScene
    | SourceFailed
    | SourceStep
    | SourceForgot
    | SourceFinished
    | SourceAlive
)
