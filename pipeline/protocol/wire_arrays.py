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
    if len(layout) > MAX_ARRAYS:
        raise WireError(f"{len(layout)} arrays are over the limit of {MAX_ARRAYS}")
    tensors: Tensors = {}
    offset = 0
    for name, type_name, shape in layout:
        tensors[name] = _array_at(body[offset:], name, type_name, shape)
        offset += _padded(tensors[name].nbytes)
    if offset != len(body):
        raise WireError(f"the arrays need {offset} bytes, but the body has {len(body)}")
    return tensors


def _array_at(
    data: memoryview, name: str, type_name: str, shape: Sequence[int]
) -> np.ndarray[Any, Any]:
    if type_name not in _DTYPES:
        raise WireError(f"{name!r} has the unknown type {type_name!r}")
    if len(shape) > MAX_DIMENSIONS or any(size < 0 for size in shape):
        raise WireError(f"{name!r} has an impossible shape")
    try:
        return np.frombuffer(data, _DTYPES[type_name], math.prod(shape)).reshape(shape)
    except (ValueError, OverflowError):
        raise WireError(f"the body is too short for {name!r}") from None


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
