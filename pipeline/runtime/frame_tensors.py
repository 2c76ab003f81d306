"""A frame's tensors, packed for a link and unpacked again, with the cost noted on its trail."""

import time
from typing import NamedTuple

from msgspec.structs import replace

from placerd.core.observation import HopSample
from placerd.core.plan import Codec
from placerd.pipeline.link.link import PeerLink
from placerd.pipeline.protocol import codecs, wire
from placerd.pipeline.protocol.codecs import Tensors
from placerd.pipeline.protocol.link_messages import Trail


class Cargo(NamedTuple):
    tensors: Tensors
    trail: Trail


class Packed(NamedTuple):
    buffers: list[memoryview]
    trail: Trail

    def trail_over(self, link: PeerLink) -> Trail:
        """The trail, with what is known about the link that the frame is about to cross."""
        path = link.measured
        return replace(self.trail, links=(*self.trail.links, path)) if path else self.trail


def pack(cargo: Cargo, *, sender: str, receiver: str, split: int, codec: Codec) -> Packed:
    started_s = time.perf_counter()
    buffers = codecs.encode(cargo.tensors, codec)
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
    return Packed(buffers, replace(cargo.trail, hops=(*cargo.trail.hops, hop)))


def unpack(body: memoryview, trail: Trail) -> Cargo:
    started_s = time.perf_counter()
    tensors = codecs.decode(body, wire.MAX_BODY_BYTES)
    arrived = [replace(hop, decode_s=time.perf_counter() - started_s) for hop in trail.hops[-1:]]
    return Cargo(tensors, replace(trail, hops=(*trail.hops[:-1], *arrived)))
