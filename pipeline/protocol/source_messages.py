"""What the control process and the built-in source say to each other."""

from typing import Any, Literal

from msgspec import Struct, field

from placerd.pipeline.protocol.messages import Preprocessing

RESULT_VERSION = 1

Triple = tuple[float, float, float]


def is_camera(uri: str) -> bool:
    return uri.removeprefix("file://").startswith(("/dev/video", "/dev/v4l/"))


class SourceSettings(Struct, frozen=True, kw_only=True):
    """Fixed for the life of a source process. Most are the keys of the config's `source`."""

    uri: str
    socket_path: str
    task: str = "classify"
    max_fps: float | None = None
    loop: bool = False
    labels: str | None = None
    top_k: int = 5
    min_score: float = 0.25
    max_overlap: float = 0.45
    preprocessing: Preprocessing = field(default_factory=Preprocessing)
    """As the worker has it, so that boxes can be mapped back onto the picture."""

    @property
    def is_live(self) -> bool:
        return is_camera(self.uri) or ("://" in self.uri and not self.uri.startswith("file://"))


class SourceOrders(Struct, frozen=True, kw_only=True):
    """The source waits for this, which control can send once it has the model's profile."""

    picture_size: tuple[int, int] | None
    """`ModelProfile.picture_size`."""


class SourceResult(Struct, frozen=True, kw_only=True, tag="result"):
    """One frame's outcome. Its fields, as JSON, are the payload of the `result` topic."""

    version: int = RESULT_VERSION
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


class SourceFailed(Struct, frozen=True, tag=True):
    """The source has no frames to give, and is trying again. The next result ends the trouble."""

    error: str


SourceEvent = SourceResult | SourceDropped | SourceFailed


def preprocessing_for(
    task: str,
    *,
    resize: Literal["stretch", "crop", "letterbox"] | None = None,
    mean: Triple | None = None,
    std: Triple | None = None,
    channel_order: Literal["rgb", "bgr"] = "rgb",
) -> Preprocessing:
    """The config's settings, completed with what the task's models usually expect."""
    usual = Preprocessing()
    if task == "yolo":
        usual = Preprocessing(resize="letterbox", mean=(0, 0, 0), std=(1, 1, 1))
    return Preprocessing(
        resize=resize or usual.resize,
        mean=mean or usual.mean,
        std=std or usual.std,
        channel_order=channel_order,
    )
