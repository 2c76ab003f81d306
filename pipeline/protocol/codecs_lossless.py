"""Lossless compression of a tensor's bytes.

Most of a float's bits are noise, on which zstd wastes its time. What can be saved in an activation
lies in its zeros and its exponents, so `sparse` packing gives zstd only those: a bitmap of the
elements that are not zero, and their top bytes. Their other bytes follow as they are.
"""

import struct
import threading
from typing import Any, Literal

import numpy as np
import zstandard
from numpy.typing import NDArray

Packing = Literal["plain", "zstd", "sparse"]

_SAMPLE_ELEMENTS = 2048
# The lengths of the compressed bitmap and of the compressed top bytes.
_SPARSE_PREFIX = struct.Struct("<II")


class _Zstandard(threading.local):
    """Contexts are costly to make and cannot be shared between threads."""

    def __init__(self) -> None:
        self.compressor = zstandard.ZstdCompressor(level=1)
        self.decompressor = zstandard.ZstdDecompressor()


_zstd = _Zstandard()


def compress(plain: memoryview, float_bytes: int | None) -> tuple[Packing, memoryview]:
    """Never longer than `plain`. `float_bytes` is the size of an element, if they are floats."""
    packing: Packing
    words = np.frombuffer(plain, f"<u{float_bytes or 1}")
    if float_bytes and not _repeats(words):
        packing, packed = "sparse", _pack_sparse(words)
    else:
        packing, packed = "zstd", _zstd.compressor.compress(plain)
    return (packing, memoryview(packed)) if len(packed) < len(plain) else ("plain", plain)


def expand(packing: Packing, payload: memoryview, size: int, float_bytes: int | None) -> memoryview:
    """Exactly `size` bytes, or a ValueError. What is allocated depends on `size` alone."""
    if packing == "sparse":
        if not float_bytes:
            raise ValueError("only floats can be sparse")
        return _expand_sparse(payload, size // float_bytes, float_bytes)
    if packing == "zstd":
        return memoryview(_decompress(payload, size))
    _check_length(len(payload), size)
    return payload


def _repeats(words: NDArray[Any]) -> bool:
    """Normalised pixels and dequantised values take few distinct values, which zstd finds."""
    sample = words[len(words) // 2 :][:_SAMPLE_ELEMENTS]
    sample = np.sort(sample[sample != 0])
    return bool(np.count_nonzero(sample[1:] == sample[:-1]) > len(sample) / 2)


def _pack_sparse(words: NDArray[Any]) -> bytes:
    present = words != 0
    # Several times faster than `words[present]`.
    values = words.take(np.flatnonzero(present))
    planes = np.ascontiguousarray(values.view(np.uint8).reshape(-1, words.itemsize).T)
    bitmap = _zstd.compressor.compress(np.packbits(present).data)
    top = _zstd.compressor.compress(planes[-1].data)
    rest = planes[:-1].reshape(-1).data
    return b"".join([_SPARSE_PREFIX.pack(len(bitmap), len(top)), bitmap, top, rest])


def _expand_sparse(payload: memoryview, count: int, float_bytes: int) -> memoryview:
    bitmap_bytes, top_bytes = _SPARSE_PREFIX.unpack_from(payload)
    top_start = _SPARSE_PREFIX.size + bitmap_bytes
    rest_start = top_start + top_bytes
    bitmap = _decompress(payload[_SPARSE_PREFIX.size : top_start], (count + 7) // 8)
    present = np.unpackbits(np.frombuffer(bitmap, np.uint8), count=count).view(bool)
    positions = np.flatnonzero(present)
    top = np.frombuffer(_decompress(payload[top_start:rest_start], len(positions)), np.uint8)
    rest = np.frombuffer(payload[rest_start:], np.uint8).reshape(float_bytes - 1, len(positions))
    words = np.zeros(count, f"<u{float_bytes}")
    words[positions] = np.stack([*rest, top], axis=1).view(words.dtype).reshape(-1)
    return words.view(np.uint8).data


def _decompress(payload: memoryview, size: int) -> bytes:
    try:
        # The decompressor allocates whatever the payload's own header asks for.
        _check_length(zstandard.frame_content_size(payload), size)
        return _zstd.decompressor.decompress(payload)
    except zstandard.ZstdError as error:
        raise ValueError(str(error)) from error


def _check_length(found: int, wanted: int) -> None:
    if found != wanted:
        raise ValueError("a tensor's length does not suit its shape")
