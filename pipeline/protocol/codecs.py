"""Tensors as bytes, for the link between nodes.

An encoded frame is a version, the length of a MessagePack table, that table, and each tensor's
payload, aligned. It says how it was encoded, so the receiver needs no setting.

A lossy codec is a permission, not an order: a tensor that it would ruin travels more exactly.
"""

import math
import struct
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
from msgspec import Meta, Struct
from numpy.typing import NDArray

from placerd.core.errors import PlacerdError
from placerd.core.plan import Codec
from placerd.pipeline.protocol.codecs_lossless import Packing, compress, expand

Array = NDArray[Any]
Tensors = dict[str, Array]
Buffer = bytes | bytearray | memoryview

FORMAT_VERSION = 1
DTYPES = frozenset(
    ["bool", "float16", "float32", "float64"]
    + [f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)]
)

# NumPy works `dtype.name` out in Python each time, which shows in a small model's frame rate.
_DTYPE_NAMES = {np.dtype(name): name for name in DTYPES}
_PREFIX = struct.Struct("<II")
_ALIGNMENT = 16
_MAX_TABLE_BYTES = 1 << 20
# Smaller tensors are scales, boxes or sizes: rounding them saves nothing and can cost much.
_MIN_LOSSY_ELEMENTS = 256
# Rounding is for tensors whose peak float16 holds with room below it. This also spares attention
# masks, which mix 0 with -3e38.
_LOSSY_PEAKS = (2.0**-8, float(np.finfo(np.float16).max))
# A channel's offset and step take 8 bytes, so shorter channels share one pair.
_MIN_CHANNEL_ELEMENTS = 16

_Count = Annotated[int, Meta(ge=0, lt=2**48)]
_Form = Literal["exact", "float16", "int8"]


class CodecError(PlacerdError):
    """Tensors cannot be encoded, or bytes are not a valid frame."""


class _Entry(Struct, frozen=True, array_like=True):
    name: str
    dtype: str
    shape: Annotated[tuple[_Count, ...], Meta(max_length=32)]
    form: _Form
    packing: Packing
    payload_bytes: _Count

    @property
    def decoded_bytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize

    @property
    def uncompressed_bytes(self) -> int:
        if self.form == "int8":
            return 8 * _channel_layout(self.shape)[1] + math.prod(self.shape)
        return 2 * math.prod(self.shape) if self.form == "float16" else self.decoded_bytes


_tables = msgspec.msgpack.Decoder(list[_Entry])


def encode(tensors: Tensors, codec: Codec) -> list[memoryview]:
    """Flat byte buffers to send one after another. They may share memory with the tensors."""
    entries = []
    payloads = []
    for name, array in tensors.items():
        dtype = _DTYPE_NAMES.get(array.dtype) or array.dtype.name
        if dtype not in DTYPES:
            raise CodecError(f"tensor {name!r} has the type {array.dtype}, which cannot be sent")
        form = _safe_form(array, codec)
        packing: Packing = "plain"
        payload = _pack(array, form)
        if codec.endswith("zstd"):
            packing, payload = compress(payload, _float_bytes(dtype, form))
        entries.append(_Entry(name, dtype, array.shape, form, packing, len(payload)))
        payloads.append(payload)
    table = msgspec.msgpack.encode(entries)
    buffers = []
    for part in (memoryview(_PREFIX.pack(FORMAT_VERSION, len(table)) + table), *payloads):
        buffers += [part, memoryview(bytes(_aligned(len(part)) - len(part)))]
    return [buffer for buffer in buffers if len(buffer)]


def decode(buffer: Buffer, limit_bytes: int) -> Tensors:
    """The tensors, which may share memory with `buffer`, unless they exceed `limit_bytes`."""
    view = memoryview(buffer).cast("B")
    try:
        entries, offset = _read_table(view)
        _check_table(entries, len(view) - offset, limit_bytes)
        tensors = {}
        for entry in entries:
            tensors[entry.name] = _unpack(entry, view[offset : offset + entry.payload_bytes])
            offset += _aligned(entry.payload_bytes)
    except (struct.error, msgspec.DecodeError, ValueError) as error:
        raise CodecError(f"a frame is damaged: {error}") from error
    return tensors


def decoded_bytes(buffer: Buffer) -> int:
    """The size of the tensors, from the table alone. 0 for a frame that `decode` will refuse."""
    try:
        entries, _ = _read_table(memoryview(buffer).cast("B"))
    except (struct.error, msgspec.DecodeError, ValueError):
        return 0
    return sum(entry.decoded_bytes for entry in entries if entry.dtype in DTYPES)


def _aligned(size: int) -> int:
    return size + -size % _ALIGNMENT


def _float_bytes(dtype: str, form: _Form) -> int | None:
    """The size of an element as it travels, if it travels as a float."""
    if form == "int8" or not dtype.startswith("float"):
        return None
    return 2 if form == "float16" else np.dtype(dtype).itemsize


def _safe_form(array: Array, codec: Codec) -> _Form:
    if codec in ("raw", "zstd") or array.dtype.kind != "f" or array.size < _MIN_LOSSY_ELEMENTS:
        return "exact"
    peak = float(max(-array.min(), array.max()))
    all_finite = math.isfinite(peak)
    if not all_finite:
        peak = float(np.abs(array).max(where=np.isfinite(array), initial=0))
    if peak and not _LOSSY_PEAKS[0] <= peak <= _LOSSY_PEAKS[1]:
        return "exact"
    return "int8" if all_finite and codec.startswith("int8") else "float16"


def _pack(array: Array, form: _Form) -> memoryview:
    if form == "int8":
        array = _quantise(array)
    elif form == "float16":
        array = array.astype(np.float16)
    little_endian = np.ascontiguousarray(array, array.dtype.newbyteorder("<"))
    return little_endian.reshape(-1).view(np.uint8).data


def _channel_layout(shape: tuple[int, ...]) -> tuple[int, int, int]:
    """The shape as (before, channels, after): channels are last in sequences, else second."""
    size = math.prod(shape)
    axis = 2 if len(shape) == 3 else 1
    if len(shape) < 3 or not 0 < _MIN_CHANNEL_ELEMENTS * shape[axis] <= size:
        return (1, 1, size)
    return (math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :]))


def _quantise(array: Array) -> Array:
    """Each channel's lowest value, then each channel's step, then a byte for each element."""
    values = array.astype(np.float32, copy=False).reshape(_channel_layout(array.shape))
    low = values.min(axis=(0, 2), keepdims=True)
    step = np.maximum((values.max(axis=(0, 2), keepdims=True) - low) / 255, np.float32(1e-30))
    scaled = values - low
    scaled *= 1 / step
    scaled += 0.5
    scales = np.concatenate([low, step], axis=None).astype("<f4")
    return np.concatenate([scales.view(np.uint8), scaled.astype(np.uint8)], axis=None)


def _dequantise(payload: Buffer, shape: tuple[int, ...]) -> Array:
    layout = _channel_layout(shape)
    low, step = np.frombuffer(payload, "<f4", 2 * layout[1]).reshape(2, layout[1], 1)
    values = np.frombuffer(payload, np.uint8, offset=8 * layout[1]).reshape(layout)
    restored: Array = values.astype(np.float32)
    restored *= step
    restored += low
    return restored


def _read_table(view: memoryview) -> tuple[list[_Entry], int]:
    version, table_bytes = _PREFIX.unpack_from(view)
    if version != FORMAT_VERSION:
        raise CodecError(f"a frame has format {version}; this placerd reads {FORMAT_VERSION}")
    if table_bytes > _MAX_TABLE_BYTES:
        raise ValueError(f"its table takes {table_bytes} bytes")
    end = _PREFIX.size + table_bytes
    return _tables.decode(view[_PREFIX.size : end]), _aligned(end)


def _check_table(entries: list[_Entry], body_bytes: int, limit_bytes: int) -> None:
    for entry in entries:
        rounded = entry.form != "exact"
        if entry.dtype not in DTYPES or (rounded and not entry.dtype.startswith("float")):
            raise ValueError(f"a tensor has the type {entry.dtype!r}, in {entry.form} form")
    if sum(_aligned(entry.payload_bytes) for entry in entries) != body_bytes:
        raise ValueError("its length is not what its table says")
    needed_bytes = sum(entry.decoded_bytes for entry in entries)
    if needed_bytes > limit_bytes:
        raise CodecError(f"a frame's tensors take more than the limit of {limit_bytes} bytes")


def _unpack(entry: _Entry, payload: memoryview) -> Array:
    float_bytes = _float_bytes(entry.dtype, entry.form)
    payload = expand(entry.packing, payload, entry.uncompressed_bytes, float_bytes)
    if entry.form == "int8":
        array = _dequantise(payload, entry.shape)
    else:
        stored = np.dtype("float16" if entry.form == "float16" else entry.dtype)
        array = np.frombuffer(payload, stored.newbyteorder("<"))
    return array.astype(entry.dtype, copy=not array.flags.aligned).reshape(entry.shape)
