"""Runs consecutive blocks as one fused ONNX Runtime session, and keeps sessions for reuse."""

import contextlib
import ctypes
import mmap
import threading
from collections.abc import Iterable, Sequence

import onnxruntime

from placerd.core.plan import Span
from placerd.pipeline.engines.memory import available_bytes
from placerd.pipeline.engines.providers import CPU_ONLY, open_session, usable_providers
from placerd.pipeline.engines.stages_int8 import flip, make_ends_unsigned
from placerd.pipeline.model.errors import ModelError
from placerd.pipeline.model.graph import WEIGHT_COPIES, ModelGraph
from placerd.pipeline.model.store_package import Package
from placerd.pipeline.protocol.codecs import Tensors


class StageSession:
    """Blocks that are ready to run. Any thread may run them."""

    def __init__(
        self,
        graph: ModelGraph,
        span: Span,
        *,
        threads: int = 1,
        providers: Sequence[str] = CPU_ONLY,
    ) -> None:
        graph.package.file.verify()
        model = graph.extract(span)
        self._flipped = make_ends_unsigned(model.graph, graph.package.model.graph)
        self.span = span
        self._label = f"blocks {span[0]}:{span[1]} of {graph.name}"
        self._inputs = [value.name for value in model.graph.input]
        self._made = [value.name for value in model.graph.output]
        self._crossing = graph.package.cuts[span[1]]
        self.held_bytes = graph.memory_bytes(span) // WEIGHT_COPIES
        """What dropping it frees, which is less than building it took."""
        try:
            self._session = open_session(
                model.SerializeToString(),
                _options(threads, graph.package),
                usable_providers(tuple(providers)),
            )
        except Exception as error:
            raise ModelError(f"ONNX Runtime cannot load {self._label}: {error}") from error
        finally:
            graph.package.file.content.madvise(mmap.MADV_DONTNEED)
            return_free_memory()

    def run(self, tensors: Tensors) -> Tensors:
        """From all that crosses the cut before these blocks to all that crosses the one after."""
        try:
            inputs = self._flip({name: tensors[name] for name in self._inputs})
            made = self._session.run(self._made, inputs)
            known = tensors | self._flip(dict(zip(self._made, made, strict=True)))
            return {name: known[name] for name in self._crossing}
        except KeyError as error:
            raise ModelError(f"{self._label} need the tensor {error}") from error
        except Exception as error:
            raise ModelError(f"{self._label} failed: {error}") from error

    def _flip(self, tensors: Tensors) -> Tensors:
        return {name: flip(a) if name in self._flipped else a for name, a in tensors.items()}


class StageCache:
    """The stages that plans use, and as many former ones as `spare_bytes` allows.

    Any thread may use it. A build holds up other builds, but not stages that are ready.
    """

    def __init__(
        self,
        graph: ModelGraph,
        *,
        threads: int = 1,
        providers: Sequence[str] = CPU_ONLY,
        spare_bytes: int = 0,
    ) -> None:
        self._graph = graph
        self._threads = threads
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
    def session_bytes(self) -> int:
        """An estimate of what the sessions hold."""
        with self._lock:
            return sum(stage.held_bytes for stage in self._stages.values())

    @property
    def droppable_bytes(self) -> int:
        """The part of `session_bytes` that no plan needs."""
        with self._lock:
            return sum(s.held_bytes for s in self._stages.values() if s.span not in self._kept)

    def get(self, span: Span) -> StageSession:
        """The stage, built now if need be."""
        if stage := self.if_ready(span):
            return stage
        with self._building:
            return self.if_ready(span) or self._build(span)

    def keep(self, spans: Iterable[Span]) -> None:
        """Say which stages must not be dropped from now on. This builds nothing."""
        self._kept = frozenset(spans)
        self._drop_spares(self._spare_bytes)

    def if_ready(self, span: Span) -> StageSession | None:
        with self._lock:
            if stage := self._stages.pop(span, None):
                self._stages[span] = stage
            return stage

    def _build(self, span: Span) -> StageSession:
        tight = self._graph.memory_bytes(span) > available_bytes()
        self._drop_spares(0 if tight else self._spare_bytes)
        stage = StageSession(self._graph, span, threads=self._threads, providers=self._providers)
        with self._lock:
            self._stages[span] = stage
        return stage

    def _drop_spares(self, limit_bytes: int) -> None:
        with self._lock:
            spares = [span for span in self._stages if span not in self._kept]
            dropped = []
            while sum(self._graph.memory_bytes(span) for span in spares) > limit_bytes:
                dropped.append(self._stages.pop(spares.pop(0)))
        if dropped:
            dropped.clear()
            return_free_memory()


def return_free_memory() -> None:
    """Building a session frees several copies of its weights, which glibc would hold on to."""
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)


def _options(threads: int, package: Package) -> onnxruntime.SessionOptions:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    # Threads that spin between frames heat the board and do nothing else.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    if package.file.is_at_path:
        # Mapping the weights from their file halves the memory that a build needs.
        key = "session.model_external_initializers_file_folder_path"
        options.add_session_config_entry(key, str(package.file.path.parent))
    else:
        options.add_external_initializers_from_files_in_memory(
            [package.file.path.name], [package.file.content], [len(package.file.content)]
        )
    return options
