"""Plans: where each block of a model runs, and how fast each board is clocked."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from placerd.core.board import ClockRequest, Clocks

MAX_NODES = 8
MAX_ROUTES = 16
# Clocks keep their raised floor through a gap between frames of up to this long.
WORKING_FOR_S = 3.0

Split = Annotated[int, Meta(ge=0, le=1_000_000)]
Span = tuple[Split, Split]
"""Blocks `start` up to, but not including, `end`."""

Codec = Literal["raw", "zstd", "float16", "float16_zstd", "int8", "int8_zstd"]
Precision = Literal["exact", "float16", "int8"]

Governor = Literal["held", "under-ceiling", "as-found"]
"""The kernel's governor is held at a plan's levels, is free under them, or has every level."""

CODECS_BY_PRECISION: dict[Precision, tuple[Codec, ...]] = {
    "exact": ("raw", "zstd"),
    "float16": ("raw", "zstd", "float16", "float16_zstd"),
    "int8": ("raw", "zstd", "float16", "float16_zstd", "int8", "int8_zstd"),
}


class Stage(Struct, frozen=True):
    """Consecutive blocks that run on one node, as one fused session."""

    node: str
    start: Split
    end: Split
    codec: Codec = "raw"
    """How this stage's inputs travel to it. Results always return losslessly."""

    @property
    def span(self) -> Span:
        return (self.start, self.end)


class Route(Struct, frozen=True):
    """One way through the whole model. Only its first stage may be on the head."""

    stages: Annotated[tuple[Stage, ...], Meta(min_length=1, max_length=MAX_NODES)]
    share: Annotated[float, Meta(gt=0, le=1)] = 1.0

    @classmethod
    def whole(cls, node: str, block_count: int) -> "Route":
        return cls((Stage(node, 0, block_count),))

    @classmethod
    def cut(
        cls, head: str, peer: str, split: int, block_count: int, codec: Codec = "raw"
    ) -> "Route":
        """The first `split` blocks on the head and the rest on the peer."""
        stages = (Stage(head, 0, split), Stage(peer, split, block_count, codec))
        return cls(tuple(stage for stage in stages if stage.start < stage.end))

    def split(self, head: str) -> int:
        """How many blocks run on the head."""
        return self.stages[0].end if self.stages[0].node == head else 0

    @property
    def label(self) -> str:
        return " > ".join(f"{stage.node}[{stage.start}:{stage.end}]" for stage in self.stages)


class Plan(Struct, frozen=True):
    """Routes whose shares add up to 1, and levels by node. No routes: the model fits nowhere."""

    routes: Annotated[tuple[Route, ...], Meta(max_length=MAX_ROUTES)]
    clocks: dict[str, Clocks] = {}
    low_floor: bool = False
    """The levels are only ceilings, under which the kernel's governor follows the load."""

    @property
    def nodes(self) -> frozenset[str]:
        """The nodes that run a stage."""
        return frozenset(stage.node for route in self.routes for stage in route.stages)

    @property
    def sessions(self) -> set[tuple[str, Span]]:
        """Each stage's node and blocks."""
        return {(stage.node, stage.span) for route in self.routes for stage in route.stages}

    def spans_on(self, node: str) -> tuple[Span, ...]:
        stages = (stage for route in self.routes for stage in route.stages)
        return tuple(sorted({stage.span for stage in stages if stage.node == node}))

    def clock_request(
        self, node: str, since_work_s: float, pending: "Plan | None" = None
    ) -> ClockRequest | None:
        """None leaves the node as found. `since_work_s` is the age of the head's latest frame.

        A pending plan's higher levels count already: a burst cannot wait for stages to be built.
        """
        if node not in self.clocks:
            return None
        coming = pending.clocks.get(node, {}) if pending else {}
        clocks = {name: max(khz, coming.get(name, 0)) for name, khz in self.clocks[node].items()}
        busy = not self.low_floor and since_work_s < WORKING_FOR_S and node in self.nodes
        return ClockRequest(clocks=clocks, busy=busy)

    def split(self, head: str) -> int | None:
        """The split of the route with the largest share."""
        if not self.routes:
            return None
        return max(self.routes, key=lambda route: route.share).split(head)


class Pin(Struct, frozen=True, kw_only=True):
    """The parts of a plan that an operator has fixed. The policy still chooses the rest."""

    split: Split | None = None
    routes: tuple[Route, ...] | None = None
    frequency_khz: int | None = None
    """For every domain of every node, rounded down to a level."""
    clocks: dict[str, Clocks] | None = None
    governor: Governor | None = None
