"""A frame's tensors, packed for a link and unpacked again, with the cost noted in its timings."""

import time
from typing import NamedTuple

from msgspec.structs import replace

from placerd.core.observation import HopSample
from placerd.core.plan import Codec
from placerd.pipeline.link.link import PeerLink
from placerd.pipeline.protocol import codecs, wire
from placerd.pipeline.protocol.codecs import Tensors
from placerd.pipeline.protocol.link_messages import FrameTimings
from placerd.pipeline.runtime.memory_budget import MemoryBudget

# Beside the tensors, a codec holds them rounded or reordered, and compressed.
CODEC_COPIES = 2


class FrameTensors(NamedTuple):
    tensors: Tensors
    timings: FrameTimings


class Packed(NamedTuple):
    buffers: list[memoryview]
    timings: FrameTimings

    def timings_over(self, link: PeerLink) -> FrameTimings:
        """The timings, with what is known about the link that the frame is about to cross."""
        path = link.measured
        return replace(self.timings, links=(*self.timings.links, path)) if path else self.timings


def pack(
    frame: FrameTensors,
    memory: MemoryBudget,
    *,
    sender: str,
    receiver: str,
    split: int,
    codec: Codec,
) -> Packed:
    copied_bytes = 0 if codec == "raw" else sum(array.nbytes for array in frame.tensors.values())
    with memory.working(CODEC_COPIES * copied_bytes):
        started_s = time.perf_counter()
        buffers = codecs.encode(frame.tensors, codec)
    hop = HopSample(
        sender=sender,
        receiver=receiver,
        split=split,
        codec=codec,
        frames=1,
        wire_bytes=wire.size_of(buffers),
        encode_s=time.perf_counter() - started_s,
        decode_s=0.0,
    )
    wire.check_size(hop.wire_bytes)
    return Packed(buffers, replace(frame.timings, hops=(*frame.timings.hops, hop)))


def unpacking_bytes(body: memoryview, codec: Codec) -> int:
    """The memory that `unpack` takes. A small body may stand for large tensors."""
    return 0 if codec == "raw" else (1 + CODEC_COPIES) * codecs.decoded_bytes(body)


def unpack(body: memoryview, timings: FrameTimings) -> FrameTensors:
    started_s = time.perf_counter()
    tensors = codecs.decode(body, wire.MAX_BODY_BYTES)
    arrived = [replace(hop, decode_s=time.perf_counter() - started_s) for hop in timings.hops[-1:]]
    return FrameTensors(tensors, replace(timings, hops=(*timings.hops[:-1], *arrived)))
