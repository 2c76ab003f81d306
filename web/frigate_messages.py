"""The messages of Frigate's `zmq` detector: a JSON header, and for a frame its raw pixels."""

import math
import struct
from collections.abc import Sequence
from typing import Annotated

import msgspec
import numpy as np
from msgspec import Meta, Struct

from placerd.core.errors import PlacerdError
from placerd.pipeline.model.picture_geometry import Size
from placerd.pipeline.protocol.codecs import Array
from placerd.web.picture_reader import DetectedObject

MAX_HEADER_BYTES = 4096
MAX_DETECTIONS = 20

_ROW = struct.Struct("<6f")
NO_DETECTIONS = bytes(MAX_DETECTIONS * _ROW.size)
# Whatever model Frigate names. Told otherwise, it would upload one, or detect nothing for good.
MODEL_READY = msgspec.json.encode({"model_available": True, "model_loaded": True})
UPLOAD_REFUSED = msgspec.json.encode(
    {"model_saved": False, "model_loaded": False, "error": "placerd takes no models from clients"}
)


class MisfitError(PlacerdError):
    """A message is not a frame that can be read as a picture."""


class Header(Struct, frozen=True):
    model_request: bool = False
    model_data: bool = False
    shape: Annotated[tuple[Annotated[int, Meta(ge=1, le=1 << 16)], ...], Meta(max_length=8)] = ()
    dtype: Annotated[str, Meta(max_length=16)] = ""


def read_header(data: bytes | memoryview) -> Header:
    if len(data) > MAX_HEADER_BYTES:
        raise MisfitError(f"a message whose header is over {MAX_HEADER_BYTES} bytes")
    try:
        return msgspec.json.decode(data, type=Header)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise MisfitError("a message whose header is not that of a zmq detector") from error


def read_pixels(header: Header, body: bytes | memoryview) -> Array:
    """Height × width × RGB. Floats are refused, since nothing says whether white is 1 or 255."""
    shape = header.shape
    if header.dtype != "uint8":
        raise MisfitError(f"frames of type {header.dtype!r}, not uint8")
    if len(shape) == 4 and shape[1] == 3 != shape[3]:
        raise MisfitError(f"frames of shape {list(shape)}, with their channels first (nchw)")
    if len(shape) != 4 or (shape[0], shape[3]) != (1, 3):
        raise MisfitError(f"frames of shape {list(shape)}, not [1, height, width, 3]")
    if len(body) != math.prod(shape):
        raise MisfitError(f"frames of shape {list(shape)} with another number of bytes")
    return np.frombuffer(body, np.uint8).reshape(shape[1:])


def write_detections(objects: Sequence[DetectedObject], size: Size) -> bytes:
    """Rows of class, score, top, left, bottom and right, in shares of the frame's size."""
    (width, height), rows = size, []
    for found in objects[:MAX_DETECTIONS]:
        left, top, right, bottom = found.box
        box = (top / height, left / width, bottom / height, right / width)
        rows.append(_ROW.pack(found.number, found.score, *(min(max(x, 0), 1) for x in box)))
    return b"".join(rows).ljust(len(NO_DETECTIONS), b"\0")
