"""Runs consecutive blocks as one fused session of an engine, and keeps sessions for reuse."""

import contextlib
import ctypes
import mmap
import threading
from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from placerd.core.plan import Span
from placerd.pipeline.engines.interface import TITLES, EngineSession
from placerd.pipeline.engines.memory import RESERVE_BYTES, available_bytes
from placerd.pipeline.engines.onnx_runtime import OnnxRuntimeSession
from placerd.pipeline.engines.openvino import OpenVinoSession
from placerd.pipeline.engines.paired_session import PairedSession, affords_a_pair
from placerd.pipeline.engines.providers import CPU_ONLY
from placerd.pipeline.engines.run_size import RunSize
from placerd.pipeline.engines.run_watch import Run
from placerd.pipeline.model.errors import ModelError
from placerd.pipeline.model.graph import WEIGHT_COPIES, ModelGraph
from placerd.pipeline.protocol.codecs import Tensors
from placerd.pipeline.protocol.engine_setup import EngineSetup

# A build's peak is an estimate, and the first runs then take more.
BUILD_MARGIN_RATIO = 1.5
MAX_ARENA_OUTPUT_BYTES = 8 << 20
ONE_THREAD = EngineSetup()


class StageSession:
    """Blocks that are ready to run, by as many threads at once as `setup` has slots."""

    def __init__(
        self,
        graph: ModelGraph,
        span: Span,
        setup: EngineSetup = ONE_THREAD,
        *,
        providers: Sequence[str] = CPU_ONLY,
    ) -> None:
        graph.package.file.verify()
        model = graph.extract(span)
        self.span = span
        self.setup = setup
        self._label = f"blocks {span[0]}:{span[1]} of {graph.name}"
        self._inputs = [value.name for value in model.graph.input]
        self._made = [value.name for value in model.graph.output]
        self._crossing = graph.package.cuts[span[1]]
        self.held_bytes = graph.memory_bytes(span) // WEIGHT_COPIES
        """What dropping it frees, which is less than building it took."""
        self.run_size = RunSize(graph, span)
        try:
            self._session = self._open_for_slots(graph, providers)
        except Exception as error:
            title = TITLES[setup.engine]
            raise ModelError(f"{title} cannot load {self._label}: {error}") from error
        finally:
            graph.package.file.content.madvise(mmap.MADV_DONTNEED)
            return_free_memory()

    def run(self, tensors: Tensors, run: Run | None = None) -> Tensors:
        """From all that crosses the cut before these blocks to all that crosses the one after."""
        try:
            made = self._session.run({name: tensors[name] for name in self._inputs}, run)
            known = tensors | dict(zip(self._made, made, strict=True))
            return {name: known[name] for name in self._crossing}
        except KeyError as error:
            raise ModelError(f"{self._label} need the tensor {error}") from error
        except Exception as error:
            raise ModelError(f"{self._label} failed: {error}") from error

    def _open_for_slots(self, graph: ModelGraph, providers: Sequence[str]) -> EngineSession:
        setup = self.setup
        if not self._suits_a_pair(graph):
            return self._open(graph, setup, providers)
        self.held_bytes *= 2
        lone = replace(setup, parallel_frames=1, threads=setup.lone_threads)
        return PairedSession(
            lone=self._open(graph, lone, providers),
            side_by_side=self._open(graph, replace(setup, lone_threads=setup.threads), providers),
        )

    def _suits_a_pair(self, graph: ModelGraph) -> bool:
        setup = self.setup
        if setup.lone_threads == setup.threads:
            return False
        # What was checked under this setup must be what runs, however much memory is free now.
        if setup.engine == "openvino":
            return True
        # ONNX Runtime's slots share their threads, so they get a session apart only with one each.
        return setup.threads == 1 and affords_a_pair(graph, self.span, setup.parallel_frames)

    def _open(
        self, graph: ModelGraph, setup: EngineSetup, providers: Sequence[str]
    ) -> EngineSession:
        model = graph.extract(self.span)  # An engine may change it.
        if setup.engine == "openvino":
            return OpenVinoSession(model, graph.package, setup)
        # An arena never shrinks, so one large frame or a queue of results would swell it for good.
        may_swell = self.run_size.is_open or self.run_size.output_bytes > MAX_ARENA_OUTPUT_BYTES
        return OnnxRuntimeSession(
            model, graph.package, setup, providers=providers, use_arena=not may_swell
        )


class StageCache:
    """The stages that plans use, and as many former ones as `spare_bytes` and memory allow.

    Any thread may use it. A build holds up other builds, but not stages that are ready.
    """

    def __init__(
        self,
        graph: ModelGraph,
        setup: EngineSetup = ONE_THREAD,
        *,
        providers: Sequence[str] = CPU_ONLY,
        spare_bytes: int = 0,
    ) -> None:
        self._graph = graph
        self._setup = setup
        self._providers = providers
        self._spare_bytes = spare_bytes
        self._stages: dict[Span, StageSession] = {}  # The least recently used first.
        self._kept: frozenset[Span] = frozenset()
        self._lock = threading.Lock()
        self._building = threading.Lock()

    @property
    def ready_spans(self) -> tuple[Span, ...]:
        with self._lock:
            return tuple(sorted(self._stages))

    @property
    def setups(self) -> dict[Span, EngineSetup]:
        with self._lock:
            return {span: stage.setup for span, stage in self._stages.items()}

    @property
    def session_bytes(self) -> int:
        """An estimate of what the sessions hold."""
        with self._lock:
            return sum(stage.held_bytes for stage in self._stages.values())

    @property
    def droppable_bytes(self) -> int:
        """The part of `session_bytes` that no plan needs."""
        with self._lock:
            return sum(s.held_bytes for s in self._stages.values() if s.span not in self._kept)

    def get(self, span: Span, setup: EngineSetup | None = None) -> StageSession:
        """The stage, built now if it is missing, or if it must have this setup and has another.

        Frames that hold the session which is replaced finish on that.
        """
        if (stage := self.if_ready(span)) and setup in (None, stage.setup):
            return stage
        with self._building:
            if (stage := self.if_ready(span)) and setup in (None, stage.setup):
                return stage
            return self._build(span, setup or self._setup)

    def keep(self, spans: Iterable[Span]) -> None:
        """Say which stages must not be dropped from now on. This builds nothing."""
        self._kept = frozenset(spans)
        self.trim()

    def is_tight(self, span: Span) -> bool:
        """Whether building this stage may cost spare ones that `spare_bytes` would allow."""
        return self._spare_limit_bytes(self._build_bytes(span)) < self._spares_bytes()

    def trim(self, *, wanted_bytes: int = 0) -> None:
        """Drop spare stages, the least recently used first, until they are within their limit.

        That is `spare_bytes`, or the memory that stays free once `wanted_bytes` are taken.
        """
        while (size_bytes := self._spares_bytes()) and size_bytes > min(
            self._spare_bytes, self._spare_limit_bytes(wanted_bytes)
        ):
            with self._lock:
                oldest = [span for span in self._stages if span not in self._kept][:1]
                dropped = [self._stages.pop(span) for span in oldest]
            dropped.clear()  # Outside the lock, because it takes a while.
            return_free_memory()

    def if_ready(self, span: Span) -> StageSession | None:
        with self._lock:
            if stage := self._stages.pop(span, None):
                self._stages[span] = stage
            return stage

    def _build(self, span: Span, setup: EngineSetup) -> StageSession:
        self.trim(wanted_bytes=self._build_bytes(span))
        stage = StageSession(self._graph, span, setup, providers=self._providers)
        with self._lock:
            former, self._stages[span] = self._stages.get(span), stage
        if former:
            del former  # Outside the lock, because it takes a while.
            return_free_memory()
        return stage

    def _build_bytes(self, span: Span) -> int:
        return int(BUILD_MARGIN_RATIO * self._graph.memory_bytes(span))

    def _spares_bytes(self) -> int:
        with self._lock:
            spares = [span for span in self._stages if span not in self._kept]
        return sum(map(self._graph.memory_bytes, spares))

    def _spare_limit_bytes(self, wanted_bytes: int) -> int:
        return available_bytes() - RESERVE_BYTES - wanted_bytes


def return_free_memory() -> None:
    """Building a session frees several copies of its weights, which glibc would hold on to."""
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)
