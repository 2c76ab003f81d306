"""What each part of a model costs to run and to send."""

from collections.abc import Iterable

from msgspec import Struct

from placerd.core.plan import Codec, Span


class Block(Struct, frozen=True, kw_only=True):
    """The part of a model between two neighbouring cuts."""

    time_ms: float
    """Its part of the whole model's time as one fused session, on the head."""
    output_bytes: int
    memory_bytes: int
    """Weights and working memory. A stage needs at most the sum over its blocks."""


class CodecCost(Struct, frozen=True, kw_only=True):
    """Sending one frame's tensors at one split, with one codec. Times are the head's."""

    wire_bytes: int
    encode_ms: float
    decode_ms: float


class ModelProfile(Struct, frozen=True, kw_only=True):
    """A model as the planner sees it."""

    model_id: str
    """The SHA-256 of its content."""
    name: str
    blocks: tuple[Block, ...]
    transfers: tuple[dict[Codec, CodecCost], ...]
    """By split, so one more than there are blocks: the inputs first, the results last."""
    clock_ratio: float = 1.0
    """The head's clock while it was timed."""
    note: str | None = None
    """Why the model cannot be cut, for example."""
    picture_size: tuple[int, int] | None = None
    """Width and height, if the model takes a picture."""
    first_split_past_inputs: int = 1
    """Before it, a skip connection or a later branch carries an input itself across the cut."""

    @property
    def block_count(self) -> int:
        return len(self.blocks)

    def time_ms(self, start: int, end: int) -> float:
        return sum(block.time_ms for block in self.blocks[start:end])

    def memory_bytes(self, start: int, end: int) -> int:
        return sum(block.memory_bytes for block in self.blocks[start:end])

    def stages_bytes(self, spans: Iterable[Span]) -> int:
        """Each stage has its own session, so blocks that two of them share count twice."""
        return sum(self.memory_bytes(*span) for span in spans)
