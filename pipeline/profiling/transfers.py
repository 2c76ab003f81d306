"""Measures what it costs to send one frame's tensors, with each codec."""

import time

from placerd.core.plan import CODECS_BY_PRECISION, Codec
from placerd.core.profile import CodecCost
from placerd.pipeline.protocol import codecs
from placerd.pipeline.protocol.codecs import Tensors

ALL_CODECS = CODECS_BY_PRECISION["int8"]

Transfer = dict[Codec, CodecCost]


class CodecMeter:
    """Times codecs by CPU time, and stretches that by how much longer they took on the wall."""

    def __init__(self) -> None:
        self._costs: list[Transfer] = []
        self._cpu_s = self._wall_s = 1e-9

    def measure(self, tensors: Tensors) -> None:
        wall_s, cpu_s = time.perf_counter(), time.thread_time()
        self._costs.append({codec: _codec_cost(tensors, codec) for codec in ALL_CODECS})
        self._wall_s += time.perf_counter() - wall_s
        self._cpu_s += time.thread_time() - cpu_s

    def transfers(self) -> tuple[Transfer, ...]:
        stretch = self._wall_s / self._cpu_s
        return tuple(
            {codec: _scaled(cost, stretch, cost.wire_bytes) for codec, cost in costs.items()}
            for costs in self._costs
        )


def _codec_cost(tensors: Tensors, codec: Codec) -> CodecCost:
    started_s = time.thread_time()
    buffers = codecs.encode(tensors, codec)
    encode_s = time.thread_time() - started_s
    wire = b"".join(buffers)
    started_s = time.thread_time()
    codecs.decode(wire, total_bytes(tensors))
    decode_s = time.thread_time() - started_s
    return CodecCost(wire_bytes=len(wire), encode_ms=1000 * encode_s, decode_ms=1000 * decode_s)


def resized(costs: Transfer, tensors: Tensors) -> Transfer:
    wire_bytes = {codec: sum(map(len, codecs.encode(tensors, codec))) for codec in costs}
    growth = wire_bytes["raw"] / costs["raw"].wire_bytes
    return {codec: _scaled(cost, growth, wire_bytes[codec]) for codec, cost in costs.items()}


def _scaled(cost: CodecCost, factor: float, wire_bytes: int) -> CodecCost:
    return CodecCost(
        wire_bytes=wire_bytes, encode_ms=factor * cost.encode_ms, decode_ms=factor * cost.decode_ms
    )


def total_bytes(tensors: Tensors) -> int:
    return sum(array.nbytes for array in tensors.values())
