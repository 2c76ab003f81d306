"""The headers of the messages that workers exchange on the tensor link."""

from typing import Annotated

from msgspec import Meta, Struct

from placerd.core.names import NAME_PATTERN
from placerd.core.observation import HopSample, Link, StageSample
from placerd.core.plan import MAX_NODES, Stage
from placerd.pipeline.protocol.messages import Preprocessing

NodeName = Annotated[str, Meta(pattern=NAME_PATTERN)]
Count = Annotated[int, Meta(ge=0, le=1 << 62)]
Seconds = Annotated[float, Meta(ge=0)]
Bandwidth = Annotated[float, Meta(gt=0)]
Stages = Annotated[tuple[Stage, ...], Meta(min_length=1, max_length=MAX_NODES)]


class Trail(Struct, frozen=True, omit_defaults=True):
    """What a frame has cost so far. It travels with the frame, so the head learns all of it."""

    stages: Annotated[tuple[StageSample, ...], Meta(max_length=MAX_NODES)] = ()
    hops: Annotated[tuple[HopSample, ...], Meta(max_length=MAX_NODES + 1)] = ()
    links: Annotated[tuple[Link, ...], Meta(max_length=MAX_NODES + 1)] = ()


class _Message(Struct, frozen=True, tag=str.lower, omit_defaults=True):
    pass


class Hello(_Message, frozen=True):
    """The first message from each end."""

    node: NodeName


class Ping(_Message, frozen=True):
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


class Probe(_Message, frozen=True):
    """The body is padding, to be timed."""


class Probed(_Message, frozen=True):
    bytes_per_s: Bandwidth | None
    """None: the padding arrived too fast to be timed."""


class Work(_Message, frozen=True):
    """A frame on its way. The body is the tensors that `stages[position]` needs."""

    ticket: Count
    head: NodeName
    model_id: str
    stages: Stages
    position: Annotated[int, Meta(ge=0, lt=MAX_NODES)]
    trail: Trail


class Result(_Message, frozen=True):
    """The body is the model's outputs."""

    ticket: Count
    trail: Trail


class Refused(_Message, frozen=True):
    """This route cannot take frames just now."""

    ticket: Count
    reason: str


class Failed(_Message, frozen=True):
    """Computing this frame raised an error."""

    ticket: Count
    reason: str


class Broken(_Message, frozen=True):
    """Frames that the sender forwarded to `node` may be lost."""

    node: NodeName


class Offer(_Message, frozen=True):
    """The head's model, which the peer may ask for."""

    model_id: str
    size_bytes: Count
    input_shapes: dict[str, tuple[Count, ...]]
    preprocessing: Preprocessing


class Want(_Message, frozen=True):
    """Asks for one chunk of the offered model."""

    offset: Count


class Chunk(_Message, frozen=True):
    """The body is a piece of a model."""

    model_id: str
    offset: Count


Payload = Work | Result | Refused | Failed | Broken | Offer | Want | Chunk
LinkMessage = Hello | Ping | Probe | Probed | Payload
