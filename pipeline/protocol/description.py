"""What a model takes and gives, and what the config says about reading its outputs."""

from typing import Literal

from msgspec import Struct

Triple = tuple[float, float, float]
Resize = Literal["stretch", "crop", "letterbox"]
OutputLayout = Literal["auto", "yolov8", "yolov5", "yolox", "end-to-end", "rt-detr", "deepstream"]
ScoreKind = Literal["auto", "logits", "probabilities"]


class Preprocessing(Struct, frozen=True, kw_only=True):
    """How a picture becomes the model's input. The size comes from the model."""

    resize: Resize = "stretch"
    mean: Triple = (0.485, 0.456, 0.406)
    std: Triple = (0.229, 0.224, 0.225)
    """Applied, like `mean`, to pixels scaled to 0..1."""
    channel_order: Literal["rgb", "bgr"] = "rgb"

    # A peer that runs 0.1.0 ignores the fields below.
    antialias: bool = True
    """False shrinks as OpenCV does: each pixel comes from the nearest four alone."""
    crop_margin: bool = True
    """False makes `crop` take the largest centre part that has the input's proportions."""
    centred: bool = True
    """False makes `letterbox` put the picture at the top left."""
    size_input: str | None = None
    """A second input, which is given the width and height of the first."""
    error: str | None = None
    """Why no picture can be prepared as the config asks. Tensors are still served."""

    @property
    def needs_new_peer(self) -> bool:
        """Whether a peer that runs 0.1.0 would prepare a picture differently."""
        return self != Preprocessing(
            resize=self.resize, mean=self.mean, std=self.std, channel_order=self.channel_order
        )


class TaskSettings(Struct, frozen=True, kw_only=True):
    """The config's keys on preparing pictures and reading outputs. None leaves it to the model."""

    task: str | None = None
    layout: OutputLayout = "auto"
    scores: ScoreKind = "auto"
    resize: Resize | None = None
    mean: Triple | None = None
    std: Triple | None = None
    channel_order: Literal["rgb", "bgr"] = "rgb"
    labels: str | None = None
    top_k: int = 5
    min_score: float = 0.25
    max_overlap: float = 0.45


class OutputFormat(Struct, frozen=True, kw_only=True):
    """What the config and the model say about its outputs. `auto` leaves it to shape and values."""

    layout: OutputLayout = "auto"
    scores: ScoreKind = "auto"
    ends_linear: bool = False
    """The last layer is no sigmoid or softmax, so scores that do not sum to 1 are logits."""
    from_ultralytics: bool = False
    class_count: int | None = None
    segments: bool = False
    oriented: bool = False
    keypoint_shape: tuple[int, int] | None = None
    """The number of keypoints, and of values for each."""


class TensorDescription(Struct, frozen=True):
    name: str
    dtype: str
    shape: tuple[int | None, ...] | None
    """None for a size, or for the whole shape, that the model leaves open."""


class Description(Struct, frozen=True, kw_only=True):
    """The answer to `Client.describe()`, and all that it takes to turn outputs into results."""

    name: str
    inputs: tuple[TensorDescription, ...]
    outputs: tuple[TensorDescription, ...]
    task: str
    labels: dict[int, str]
    picture_size: tuple[int, int] | None
    """Width and height of the input, if the model takes a picture."""
    preprocessing: Preprocessing
    output_format: OutputFormat
    settings: TaskSettings
    revision: str = ""
    """Changes when a reload swaps the model. Outputs carry the one that made them."""
