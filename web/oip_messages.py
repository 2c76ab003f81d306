"""The bodies of the Open Inference Protocol: JSON, perhaps followed by tensors as binary data."""

import contextlib
import itertools
import json
import math
import operator
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
from msgspec import Meta, Raw, Struct, field

from placerd.pipeline.protocol.codecs import Array, Tensors
from placerd.pipeline.protocol.wire_arrays import MAX_ARRAYS, MAX_DIMENSIONS, PICTURE
from placerd.web.errors import RequestError, TooLargeError

DATATYPES = {
    "bool": "BOOL",
    **{f"float{bits}": f"FP{bits}" for bits in (16, 32, 64)},
    **{f"{s}int{bits}": f"{s.upper()}INT{bits}" for s in ("", "u") for bits in (8, 16, 32, 64)},
}
"""The protocol's name for each of NumPy's."""

MAX_TENSOR_BYTES = 32 << 20
# As Python objects, numbers take many times their text. So they are converted a piece at a time.
PIECE_BYTES = 128 << 10
PIECE_VALUES = 16 << 10

_DTYPES = {datatype: np.dtype(name).newbyteorder("<") for name, datatype in DATATYPES.items()}
_MAX_OBJECTS = 4 * MAX_ARRAYS
_MAX_SHAPE_BYTES = 2048
_Name = Annotated[str, Meta(max_length=256)]
_Size = Annotated[int, Meta(ge=0, le=1 << 31)]
_SHAPE_DECODER: msgspec.json.Decoder[tuple[int, ...]] = msgspec.json.Decoder(
    Annotated[tuple[_Size, ...], Meta(max_length=MAX_DIMENSIONS)]
)
# JSON has no words for these, but Python's and Triton's writers use them all the same.
_NOT_FINITE = re.compile(rb"(?<![^\[,\s])(NaN|-?Infinity)(?=[\],\s])")
_COMMA = re.compile(b",")
_Float = float | Literal["NaN", "Infinity", "-Infinity"]
_VALUE_DECODERS: dict[str, msgspec.json.Decoder[Any]] = {
    "b": msgspec.json.Decoder(list[bool]),
    "f": msgspec.json.Decoder(list[_Float]),
    **dict.fromkeys("iu", msgspec.json.Decoder(list[int])),
}


class _Parameters(Struct, frozen=True):
    binary_data_size: Annotated[int, Meta(ge=0)] | None = None
    binary_data: bool | None = None
    binary_data_output: bool = False
    classification: int = 0
    shared_memory_region: str | None = None


class _Input(Struct, frozen=True):
    name: _Name
    datatype: _Name
    shape: Raw
    data: Raw = Raw()
    parameters: _Parameters = field(default_factory=_Parameters)


class _Output(Struct, frozen=True):
    name: _Name
    parameters: _Parameters = field(default_factory=_Parameters)


class _Header(Struct, frozen=True):
    inputs: Annotated[list[_Input], Meta(max_length=MAX_ARRAYS)]
    outputs: Annotated[list[_Output], Meta(max_length=MAX_ARRAYS)] = []
    id: _Name | None = None
    parameters: _Parameters = field(default_factory=_Parameters)


@dataclass(frozen=True)
class Wanted:
    """What a request asks of its reply."""

    id: str | None
    outputs: dict[str, bool]
    """By name, whether as binary data. Empty for all of them."""
    binary: bool


def read_request(body: bytes | bytearray, json_bytes: int) -> tuple[Tensors, Wanted]:
    """Binary tensors are views of the body. Raises `RequestError` for anything amiss."""
    if json_bytes > len(body):
        raise RequestError("Inference-Header-Content-Length is more than the length of the body")
    header, binary = _read_header(body, json_bytes), memoryview(body)[json_bytes:]
    tensors: list[_Input | _Output] = [*header.inputs, *header.outputs]
    if any(t.parameters.classification or t.parameters.shared_memory_region for t in tensors):
        raise RequestError("Triton's extensions for classes and shared memory are not supported")
    inputs: Tensors = {}
    for tensor in header.inputs:
        if tensor.name in inputs or tensor.name == PICTURE:
            raise RequestError(f"the input {tensor.name!r} is given twice, or its name is reserved")
        room_bytes = MAX_TENSOR_BYTES - sum(array.nbytes for array in inputs.values())
        inputs[tensor.name] = _read_input(tensor, binary, room_bytes)
        binary = binary[tensor.parameters.binary_data_size or 0 :]
    if binary:
        raise RequestError(f"{len(binary)} bytes of binary data belong to no input")
    usually = header.parameters.binary_data_output
    outputs = {
        output.name: usually if (own := output.parameters.binary_data) is None else own
        for output in header.outputs
    }
    return inputs, Wanted(header.id, outputs, usually)


def write_reply(model: str, outputs: Tensors, wanted: Wanted) -> tuple[bytes, list[memoryview]]:
    """The JSON, and the binary data that follow it."""
    if unknown := wanted.outputs.keys() - outputs.keys():
        raise RequestError(f"there is no output {min(unknown)!r}, only {', '.join(outputs)}")
    described: list[dict[str, Any]] = []
    buffers = []
    for name, as_binary in (wanted.outputs or dict.fromkeys(outputs, wanted.binary)).items():
        array = outputs[name]
        entry = {"name": name, "datatype": DATATYPES[array.dtype.name], "shape": array.shape}
        if as_binary:
            described.append(entry | {"parameters": {"binary_data_size": array.nbytes}})
            buffers.append(array.reshape(-1).view(np.uint8).data)
        else:
            described.append(entry | {"data": Raw(b"[%b]" % b",".join(_as_text(array)))})
    reply = {"model_name": model, "model_version": "1", "outputs": described}
    return msgspec.json.encode(reply if wanted.id is None else reply | {"id": wanted.id}), buffers


def _read_header(body: bytes | bytearray, json_bytes: int) -> _Header:
    if body.count(b"{", 0, json_bytes) > _MAX_OBJECTS:
        raise RequestError(
            "the JSON has too many objects; "
            "if binary data follow it, set Inference-Header-Content-Length"
        )
    text: Any = memoryview(body)[:json_bytes]
    if body.find(b"NaN", 0, json_bytes) >= 0 or body.find(b"Infinity", 0, json_bytes) >= 0:
        text = b"".join(_NOT_FINITE.sub(rb'"\1"', piece) for piece in _pieces(text, keep=True))
    with _reading("the request"):
        return msgspec.json.decode(text, type=_Header)


@contextlib.contextmanager
def _reading(what: str) -> Iterator[None]:
    try:
        yield
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise RequestError(f"cannot read {what}: {error}") from None


def _read_input(tensor: _Input, binary: memoryview, room_bytes: int) -> Array:
    name, binary_bytes = f"the input {tensor.name!r}", tensor.parameters.binary_data_size
    if (dtype := _DTYPES.get(tensor.datatype)) is None:
        raise RequestError(f"{name} is {tensor.datatype}; use one of {', '.join(_DTYPES)}")
    with _reading(f"the shape of {name}"):
        shape = _SHAPE_DECODER.decode(memoryview(tensor.shape)[:_MAX_SHAPE_BYTES])
    count = math.prod(shape)
    if (binary_bytes is None) == (not tensor.data):
        raise RequestError(f"{name} needs either `data` or `parameters.binary_data_size`")
    if binary_bytes is None:
        _check_nesting(name, tensor.data, shape)
    elif not count * dtype.itemsize == binary_bytes <= len(binary):
        raise RequestError(
            f"{name} needs {count * dtype.itemsize} bytes for its shape, but its "
            f"binary_data_size is {binary_bytes}, and {len(binary)} are left in the body"
        )
    if math.prod(filter(None, shape)) * dtype.itemsize > room_bytes:
        raise TooLargeError(f"the inputs are over the limit of {MAX_TENSOR_BYTES >> 20} MiB")
    if binary_bytes is None:
        return _read_values(name, tensor.data, np.empty(count, dtype)).reshape(shape)
    return np.frombuffer(binary, dtype, count).reshape(shape)


def _check_nesting(name: str, data: Raw, shape: tuple[int, ...]) -> None:
    """Data are one flat list, or are nested as the shape says."""
    counts = [(p.count(b"["), p.count(b","), p.count(b"{")) for p in _pieces(data, keep=True)]
    lists, commas, objects = map(sum, zip(*counts, strict=True))
    nested_lists = 1 + sum(itertools.accumulate(shape[:-1], operator.mul))
    if objects or lists not in (1, nested_lists):
        raise RequestError(f"the data of {name} are no list of shape {list(shape)}, flat or nested")
    if math.prod(shape) > commas + 1:
        raise RequestError(f"{name} has too few values for its shape {list(shape)}")


def _read_values(name: str, data: Raw, array: Array) -> Array:
    decoder, filled = _VALUE_DECODERS[array.dtype.kind], 0
    for piece in _pieces(data):
        flat = b"[%b]" % piece.translate(None, b"[]")
        with _reading(f"the data of {name}"):
            values = decoder.decode(flat)
        if filled + len(values) > len(array):
            raise RequestError(f"{name} has too many values for its shape")
        if values and array.dtype.kind in "iu":
            limits = np.iinfo(array.dtype)
            if not limits.min <= min(values) <= max(values) <= limits.max:
                raise RequestError(f"{name} has a value that does not fit its datatype")
        try:
            with np.errstate(over="raise"):
                array[filled : filled + len(values)] = np.array(values, array.dtype)
        except FloatingPointError:
            raise RequestError(f"{name} has a value that does not fit its datatype") from None
        filled += len(values)
    if filled < len(array):
        raise RequestError(f"{name} has too few values for its shape")
    return array


def _pieces(text: Raw | memoryview, *, keep: bool = False) -> Iterator[bytes]:
    """Cut at commas. Those commas are left out, unless `keep`."""
    view, start = memoryview(text), 0
    while comma := _COMMA.search(view, start + PIECE_BYTES):
        yield bytes(view[start : comma.end() if keep else comma.start()])
        start = comma.end()
    yield bytes(view[start:])


def _as_text(array: Array) -> Iterator[bytes]:
    flat = array.reshape(-1)
    for start in range(0, len(flat), PIECE_VALUES):
        piece = flat[start : start + PIECE_VALUES]
        # msgspec would write null for an infinity, which clients read as NaN or as 0.
        is_finite = np.isfinite(piece).all()
        values = piece.tolist()
        yield (msgspec.json.encode(values) if is_finite else json.dumps(values).encode())[1:-1]
