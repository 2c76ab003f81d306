"""One loaded model: builds the stages that are wanted, and runs frames through them."""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence
from functools import partial

from msgspec.structs import replace

from placerd.core.errors import PlacerdError
from placerd.core.observation import StageSample
from placerd.core.plan import Span, Stage
from placerd.pipeline.engines.memory import allowance_bytes, available_bytes
from placerd.pipeline.engines.stages import StageCache, StageSession
from placerd.pipeline.model import pictures
from placerd.pipeline.model.errors import ModelDamagedError
from placerd.pipeline.model.graph import ModelGraph
from placerd.pipeline.protocol.description import Preprocessing
from placerd.pipeline.protocol.messages import ModelStatus, Trying
from placerd.pipeline.runtime.context import WorkerContext, reason_for
from placerd.pipeline.runtime.frame_tensors import FrameTensors

log = logging.getLogger(__name__)

# The memory that was lacking may have come free by then.
RETRY_FAILED_AFTER_S = 60.0
# A peer announces each change of its status at once, so the figure must not flicker.
ALLOWANCE_STEP_BYTES = 16 << 20

Step = Callable[[FrameTensors], FrameTensors]


class LoadedModel:
    def __init__(
        self,
        graph: ModelGraph,
        preprocessing: Preprocessing,
        context: WorkerContext,
        *,
        on_change: Callable[[], None] = lambda: None,
        on_damaged: Callable[[], None] = lambda: None,
    ) -> None:
        self.graph = graph
        self._preprocessing = preprocessing
        self._context = context
        self._on_change = on_change
        self._on_damaged = on_damaged
        self._loop = asyncio.get_running_loop()
        self._damage: str | None = None
        self._cache = StageCache(
            graph,
            threads=context.settings.threads,
            providers=context.settings.providers,
            spare_bytes=context.settings.session_cache_bytes,
        )
        self._wanted: Sequence[Span] = ()
        self._making_room = False
        self._failed: dict[Span, str] = {}
        self._tried: set[Span] = set()
        self._builder: asyncio.Task[None] | None = None

    @property
    def status(self) -> ModelStatus:
        allowance = allowance_bytes()
        return ModelStatus(
            model_id=self.graph.model_id,
            loaded=True,
            ready_spans=self._cache.ready_spans,
            failed_spans=tuple(self._failed),
            session_bytes=self._cache.session_bytes,
            allowance_bytes=allowance and allowance - allowance % ALLOWANCE_STEP_BYTES,
        )

    @property
    def room_bytes(self) -> int:
        """For one more stage, beside those that are wanted."""
        return available_bytes() + self._cache.droppable_bytes

    def is_ready(self, span: Span) -> bool:
        if self._making_room and span not in self._wanted:
            return False
        return span in self._cache.ready_spans and not self._is_banned(span)

    def obstacle(self, span: Span) -> str | None:
        """Why a stage will not be built."""
        if self._is_banned(span):
            return f"blocks {span[0]}:{span[1]} keep killing the worker"
        return self._failed.get(span) or self._damage

    def want(self, spans: Sequence[Span]) -> None:
        """Keep these stages ready, building the missing ones in this order."""
        self._wanted = spans
        before = self._cache.ready_spans
        self._cache.keep(self._wanted)
        if self._cache.ready_spans != before:
            self._context.report_soon()
        if self._next_to_build() and (self._builder is None or self._builder.done()):
            self._builder = asyncio.create_task(self._build_wanted())

    def reserve(self, stage: Stage) -> Step:
        """One frame's run of a ready stage, for the compute thread.

        It holds on to the session, which a new plan may drop while the frame is queued.
        """
        if stage.span not in self._tried:
            # So that control can blame a crash on a new stage.
            self._tried.add(stage.span)
            self._context.emit(Trying(self.graph.model_id, stage.span))
        return partial(self._run, self._cache.if_ready(stage.span), stage)

    def _run(self, session: StageSession | None, stage: Stage, frame: FrameTensors) -> FrameTensors:
        session = session or self._cache.get(stage.span)
        started_s = time.perf_counter()
        inputs = pictures.preprocess(frame.tensors, self.graph, self._preprocessing)
        try:
            tensors = session.run(inputs)
        finally:
            self._verify_weights()
        sample = StageSample(
            node=stage.node,
            start=stage.start,
            end=stage.end,
            frames=1,
            compute_s=time.perf_counter() - started_s,
        )
        return FrameTensors(tensors, replace(frame.timings, stages=(*frame.timings.stages, sample)))

    def _verify_weights(self) -> None:
        """A session reads some of its weights straight from the file, each time that it runs."""
        try:
            self.graph.package.file.verify_unchanged()
        except ModelDamagedError as error:
            self._loop.call_soon_threadsafe(self._note_damage, error)
            raise

    def _note_damage(self, error: ModelDamagedError) -> None:
        if self._damage is None:
            log.warning("%s", reason_for(error))
            self._damage = reason_for(error)  # No stage is built from this copy again.
            self._on_damaged()

    def _is_banned(self, span: Span) -> bool:
        return span in self._context.orders.banned.get(self.graph.model_id, ())

    def _next_to_build(self) -> Span | None:
        missing = (span for span in self._wanted if span not in self._cache.ready_spans)
        return next((span for span in missing if not self.obstacle(span)), None)

    async def _build_wanted(self) -> None:
        while span := self._next_to_build():
            await self._build(span)
            self._context.report_soon()
            self._on_change()

    async def _build(self, span: Span) -> None:
        if self.graph.memory_bytes(span) > available_bytes():
            # The cache is about to drop every other stage that it may. Let their frames finish.
            self._making_room = True
            await self._context.compute.drained()
        self._context.emit(Trying(self.graph.model_id, span))
        self._tried.discard(span)
        try:
            await self._context.load(lambda: self._cache.get(span))
        except ModelDamagedError as error:
            self._note_damage(error)
        except (PlacerdError, MemoryError) as error:
            log.warning("%s", reason_for(error))
            self._failed[span] = reason_for(error)
            self._loop.call_later(RETRY_FAILED_AFTER_S, self._forgive, span)
        self._making_room = False

    def _forgive(self, span: Span) -> None:
        del self._failed[span]
        self.want(self._wanted)
