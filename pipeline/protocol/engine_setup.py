"""How a board runs a model: on which engine, and how many frames at once."""

from typing import Literal

from msgspec import Struct

EngineName = Literal["onnxruntime", "openvino"]
ComputePrecision = Literal["exact", "float16"]


class EngineSettings(Struct, frozen=True, kw_only=True):
    """What the config asks for. None is auto."""

    engine: EngineName | None = None
    compute_precision: ComputePrecision = "exact"
    parallel_frames: int | None = None
    threads: int | None = None
    providers: tuple[str, ...] = ("CPUExecutionProvider",)


class EngineSetup(Struct, frozen=True, kw_only=True):
    engine: EngineName = "onnxruntime"
    compute_precision: ComputePrecision = "exact"
    parallel_frames: int = 1
    """The number of slots. A slot computes one frame at a time."""
    threads: int = 1
    """For each frame, while every slot is busy."""
    lone_threads: int = 1
    """For a frame that has the board to itself."""

    @property
    def summary(self) -> str:
        """Such as `onnxruntime, 4 slots of 1 thread (4 for a lone frame)`."""
        precision = "" if self.compute_precision == "exact" else f" in {self.compute_precision}"
        slots, threads = _count(self.parallel_frames, "slot"), _count(self.threads, "thread")
        lone = (
            "" if self.lone_threads == self.threads else f" ({self.lone_threads} for a lone frame)"
        )
        return f"{self.engine}{precision}, {slots} of {threads}{lone}"


class RaceEntry(EngineSetup, frozen=True, kw_only=True):
    """How one setup did in a race. One that does not agree is not timed."""

    agrees: bool = True
    fps: float = 0.0
    """With every slot busy."""
    lone_ms: float = 0.0
    is_faster: bool = False
    """Than the race's first entry: clearly, or by doing without threads that gain little."""
    note: str | None = None
    """Why `engine: auto` will not use it, however fast it is."""

    @property
    def setup(self) -> EngineSetup:
        return EngineSetup(**{name: getattr(self, name) for name in EngineSetup.__struct_fields__})


class Race(Struct, frozen=True, kw_only=True):
    entries: tuple[RaceEntry, ...]
    """The usual setup first."""
    was_quiet: bool = True
    """False if other work held the cores, so that speeds were worked out from CPU time."""


class EngineReport(Struct, frozen=True, kw_only=True):
    """How a model came by its setup."""

    is_racing: bool = False
    """A race is under way, or waits for its turn."""
    race: Race | None = None
    notes: tuple[str, ...] = ()
    """Why there was no race, or why a stage is not on the chosen engine."""
    is_refused: bool = False
    """The config names an engine, and it cannot be used for all of the work."""


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"
