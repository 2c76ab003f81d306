"""The headers of the messages that workers exchange on the tensor link."""

from typing import Annotated

from msgspec import Meta, Struct

from placerd.core.names import DEFAULT_NAME, NAME_PATTERN
from placerd.core.observation import HopSample, Link, StageSample
from placerd.core.plan import MAX_NODES, Stage
from placerd.pipeline.protocol.description import Preprocessing
from placerd.pipeline.protocol.engine_setup import ComputePrecision

NodeName = Annotated[str, Meta(pattern=NAME_PATTERN)]
Count = Annotated[int, Meta(ge=0, le=1 << 62)]
Seconds = Annotated[float, Meta(ge=0)]
Bandwidth = Annotated[float, Meta(gt=0)]
Stages = Annotated[tuple[Stage, ...], Meta(min_length=1, max_length=MAX_NODES)]

# The sender heeds every field of `Preprocessing`, and decodes pictures, as 0.2.0 does.
PICTURES_2 = "pictures-2"
# The sender holds every model that a head offers, and tells them apart by their `revision`.
SEVERAL_MODELS = "several-models"
FEATURES = (PICTURES_2, SEVERAL_MODELS)


class FrameTimings(Struct, frozen=True, omit_defaults=True):
    """What a frame has cost so far. It travels with the frame, so the head learns all of it."""

    stages: Annotated[tuple[StageSample, ...], Meta(max_length=MAX_NODES)] = ()
    hops: Annotated[tuple[HopSample, ...], Meta(max_length=MAX_NODES + 1)] = ()
    links: Annotated[tuple[Link, ...], Meta(max_length=MAX_NODES + 1)] = ()


class _LinkMessage(Struct, frozen=True, tag=str.lower, omit_defaults=True):
    pass


class Hello(_LinkMessage, frozen=True):
    """The first message from each end."""

    node: NodeName
    features: tuple[str, ...] = ()
    """What the sender can do that 0.1.0 cannot. Unknown ones are ignored."""


class Ping(_LinkMessage, frozen=True):
    sent_s: float
    """On the sender's own monotonic clock."""
    echo_s: float | None = None
    """The last `sent_s` that it received, plus the time for which it has held that."""
    deaf: bool = False
    """It has heard nothing for too long, so the link works in one direction at most."""
    busy: bool = False
    """It is loading something, and may fall silent without being dead."""
    bytes_per_s: Bandwidth | None = None
    """The capacity towards it, if recent traffic has shown that."""


class Probe(_LinkMessage, frozen=True):
    """The body is padding, to be timed."""


class Probed(_LinkMessage, frozen=True):
    bytes_per_s: Bandwidth | None
    """None: the padding arrived too fast to be timed."""


class Work(_LinkMessage, frozen=True):
    """A frame on its way. The body is the tensors that `stages[position]` needs."""

    ticket: Count
    head: NodeName
    model_id: str
    stages: Stages
    position: Annotated[int, Meta(ge=0, lt=MAX_NODES)]
    trail: FrameTimings
    revision: str = ""
    is_batched: bool = False
    """The head sends several frames at once, and their results may wait for each other."""


class WorkResult(_LinkMessage, frozen=True, tag="result"):
    """The body is the model's outputs."""

    ticket: Count
    trail: FrameTimings


class Refused(_LinkMessage, frozen=True):
    """This route cannot take frames just now."""

    ticket: Count
    reason: str


class Failed(_LinkMessage, frozen=True):
    """Computing this frame raised an error."""

    ticket: Count
    reason: str


class Broken(_LinkMessage, frozen=True):
    """Frames that the sender forwarded to `node` may be lost."""

    node: NodeName


class ModelOffer(_LinkMessage, frozen=True, tag="offer"):
    """One of the head's models, which the peer may ask for."""

    model_id: str
    size_bytes: Count
    input_shapes: dict[str, tuple[Count, ...]]
    preprocessing: Preprocessing
    revision: str = ""
    name: str = DEFAULT_NAME
    compute_precision: ComputePrecision = "exact"


class Want(_LinkMessage, frozen=True):
    """Asks for one chunk of an offered model."""

    offset: Count
    model_id: str = ""
    """Empty from a peer of 0.1.0, which means the last that it was offered."""


class Chunk(_LinkMessage, frozen=True):
    """The body is a piece of a model."""

    model_id: str
    offset: Count


Payload = Work | WorkResult | Refused | Failed | Broken | ModelOffer | Want | Chunk
LinkMessage = Hello | Ping | Probe | Probed | Payload
