"""The messages of Frigate's `zmq` detector: a JSON header, and for a frame its raw pixels."""

import math
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import msgspec
import numpy as np
from msgspec import Meta, Struct

from placerd.core.errors import PlacerdError
from placerd.pipeline.model.picture_geometry import Size
from placerd.pipeline.protocol.codecs import Array

MAX_HEADER_BYTES = 4096
MAX_DETECTIONS = 20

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


def write_detections(objects: Sequence[Mapping[str, Any]] = (), size: Size = (1, 1)) -> bytes:
    """Rows of class, score, top, left, bottom and right, in shares of the frame's size."""
    rows = np.zeros((MAX_DETECTIONS, 6), "<f4")
    for row, found in zip(rows, objects, strict=False):
        left, top, right, bottom = np.divide(found["box"], size * 2).clip(0, 1)
        row[:] = found["class"], found["score"], top, left, bottom, right
    return rows.tobytes()
