"""Arrays on the local socket: described in a message's header, laid out in its body."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from placerd.pipeline.protocol.wire import Buffer, WireError, check_size

Tensors = dict[str, np.ndarray[Any, Any]]
Layout = Sequence[tuple[str, str, Sequence[int]]]
"""The name, type and shape of each array, in the body's order."""

PICTURE = "__picture__"
DESCRIPTION = "__description__"
ALIGNMENT_BYTES = 16
# Together these keep any layout within the limit on a header.
MAX_ARRAYS = 512
MAX_NAME_BYTES = 256
MAX_DIMENSIONS = 32
# NumPy refuses even an empty array whose other sizes, in bytes, multiply to more than 2**63.
_MAX_EMPTY_ELEMENTS = 1 << 59

_DTYPES = {
    name: np.dtype(name).newbyteorder("<")
    for name in (
        *("bool", "float16", "float32", "float64"),
        *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
    )
}
_NAMES = {(dtype.kind, dtype.itemsize): name for name, dtype in _DTYPES.items()}


def pack(tensors: Mapping[str, Any]) -> tuple[Layout, list[Buffer]]:
    """Describe arrays, and list the buffers that hold them. Contiguous ones are not copied."""
    if len(tensors) > MAX_ARRAYS:
        raise WireError(f"{len(tensors)} arrays are over the limit of {MAX_ARRAYS}")
    layout = [(name, _type_name(name, array), array.shape) for name, array in tensors.items()]
    check_size(sum(_padded(array.nbytes) for array in tensors.values()))
    buffers: list[Buffer] = []
    for name, type_name, _ in layout:
        array = np.ascontiguousarray(tensors[name], _DTYPES[type_name])
        buffers += [array, bytes(_padded(array.nbytes) - array.nbytes)]
    return layout, buffers


def unpack(layout: Layout, body: memoryview) -> Tensors:
    """The arrays in a body, as views of it."""
    check_layout(layout, len(body))
    return views(layout, body)


def check_layout(layout: Layout, body_bytes: int) -> None:
    """Raise WireError unless these arrays make up a body of this size."""
    if len(layout) > MAX_ARRAYS:
        raise WireError(f"{len(layout)} arrays are over the limit of {MAX_ARRAYS}")
    offset = 0
    for name, type_name, shape in layout:
        if type_name not in _DTYPES:
            raise WireError(f"{name!r} has the unknown type {type_name!r}")
        if len(shape) > MAX_DIMENSIONS or min(shape, default=0) < 0:
            raise WireError(f"{name!r} has an impossible shape")
        size_bytes = math.prod(shape) * _DTYPES[type_name].itemsize
        if offset + size_bytes > body_bytes:
            raise WireError(f"the body is too short for {name!r}")
        if not size_bytes and math.prod(filter(None, shape)) > _MAX_EMPTY_ELEMENTS:
            raise WireError(f"{name!r} has an impossible shape")
        offset += _padded(size_bytes)
    if offset != body_bytes:
        raise WireError(f"the arrays need {offset} bytes, but the body has {body_bytes}")


def views(layout: Layout, body: memoryview) -> Tensors:
    """As `unpack`, for a layout that has been checked."""
    tensors: Tensors = {}
    offset = 0
    for name, type_name, shape in layout:
        flat = np.frombuffer(body[offset:], _DTYPES[type_name], math.prod(shape))
        tensors[name] = flat.reshape(shape)
        offset += _padded(flat.nbytes)
    return tensors


def stand_ins(layout: Layout) -> Tensors:
    """Arrays of a checked layout's types and shapes, which take no memory."""
    return {
        name: np.broadcast_to(np.zeros((), _DTYPES[type_name]), shape)
        for name, type_name, shape in layout
    }


def _type_name(name: object, array: object) -> str:
    if not isinstance(name, str) or len(name.encode(errors="ignore")) > MAX_NAME_BYTES:
        raise WireError(f"an array's name must be a string of at most {MAX_NAME_BYTES} bytes")
    if name.encode(errors="ignore").decode() != name:
        raise WireError(f"the name {name!a} is not valid text")
    if not isinstance(array, np.ndarray | np.generic):
        raise WireError(f"{name!r} must be a NumPy array, not a {type(array).__name__}")
    type_name = _NAMES.get((array.dtype.kind, array.dtype.itemsize))
    if type_name is None:
        raise WireError(f"{name!r} has the type {array.dtype}; use one of {', '.join(_DTYPES)}")
    return type_name


def _padded(size: int) -> int:
    return size + -size % ALIGNMENT_BYTES
