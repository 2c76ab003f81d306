"""The headers of the messages on the local socket. `Client` handles them as plain JSON."""

from typing import Annotated

from msgspec import Meta, Struct

from placerd.pipeline.protocol.wire_arrays import Layout


class _ClientMessage(Struct, frozen=True, tag=str.lower):
    pass


class FrameHeader(_ClientMessage, frozen=True, tag="frame"):
    id: Annotated[int, Meta(ge=0, le=1 << 62)]
    arrays: tuple[tuple[str, str, tuple[int, ...]], ...]


class NamedFrame(FrameHeader, frozen=True, tag="named_frame"):
    """A type of its own, so that a worker of 0.1.0 refuses it and does not ignore the name."""

    model: str


class Describe(_ClientMessage, frozen=True):
    """Asks what a model takes and gives. It is answered like a frame, with JSON in an array."""

    id: Annotated[int, Meta(ge=0, le=1 << 62)]
    model: str | None = None
    revision: str | None = None
    """One that may have been swapped out since. None is the one in service."""


class ListModels(_ClientMessage, frozen=True, tag="models"):
    """Asks for the models' names. It is answered like `Describe`."""

    id: Annotated[int, Meta(ge=0, le=1 << 62)]


class Started(_ClientMessage, frozen=True, omit_defaults=True):
    id: int
    ahead: int = 1
    """How many frames that have not started the client may now have with the worker."""


class FrameResult(_ClientMessage, frozen=True, tag="result"):
    id: int
    arrays: Layout
    revision: str | None = None


class Error(_ClientMessage, frozen=True):
    id: int
    reason: str


class Delayed(_ClientMessage, frozen=True):
    """Why frames are waiting, for the client to name if one times out."""

    reason: str


class Goodbye(_ClientMessage, frozen=True):
    reason: str


Question = Describe | ListModels
Request = FrameHeader | NamedFrame | Question
