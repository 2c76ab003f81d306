"""One loaded model: builds the stages that are wanted, and runs frames through them."""

import asyncio
import contextlib
import logging
import threading
import zlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Protocol

import numpy as np
from msgspec.structs import replace

from placerd.core.errors import PlacerdError
from placerd.core.observation import StageSample
from placerd.core.plan import Span, Stage
from placerd.pipeline.engines.memory import allowance_bytes, available_bytes
from placerd.pipeline.engines.run_watch import Run, RunEndedError
from placerd.pipeline.engines.setups import core_count
from placerd.pipeline.engines.stages import BUILD_MARGIN_RATIO, StageCache, StageSession
from placerd.pipeline.model import picture_files, pictures
from placerd.pipeline.model.errors import ModelDamagedError, ModelError
from placerd.pipeline.model.graph import ModelGraph
from placerd.pipeline.protocol.codecs import Tensors
from placerd.pipeline.protocol.description import Preprocessing
from placerd.pipeline.protocol.engine_setup import EngineReport, EngineSetup
from placerd.pipeline.protocol.messages import ModelStatus, RunSettings, Survived, Trying
from placerd.pipeline.runtime.context import WorkerContext, reason_for
from placerd.pipeline.runtime.frame_tensors import FrameTensors
from placerd.pipeline.runtime.pool import Stopwatch
from placerd.pipeline.runtime.turns import Account

log = logging.getLogger(__name__)

# The memory that was lacking may have come free by then.
RETRY_FAILED_AFTER_S = 60.0
# A peer announces each change of its status at once, so the figure must not flicker.
ALLOWANCE_STEP_BYTES = 16 << 20
# A slow board's rate, from which to expect how long a picture takes.
DECODING_BYTES_PER_S = 50e6

Step = Callable[[FrameTensors], FrameTensors]

_NO_TRIAL = contextlib.nullcontext()


class SetupChooser(Protocol):
    """Says which setup each stage should be on. `worker.tuner.Tuner` explains the methods."""

    usual: EngineSetup

    @property
    def chosen(self) -> EngineSetup: ...
    def start(self, on_change: Callable[[], None]) -> None: ...
    def stop(self) -> None: ...
    def setup_for(self, span: Span, built: EngineSetup | None) -> EngineSetup | None: ...
    def reject(self, span: Span, setup: EngineSetup, reason: str) -> None: ...
    def report(self, spans: Sequence[Span]) -> EngineReport: ...
    def speedup(self, setup: EngineSetup) -> float: ...


class LoadedModel:
    """`usual_s` is the time of one frame through the whole model on this board."""

    def __init__(
        self,
        graph: ModelGraph,
        preprocessing: Preprocessing,
        context: WorkerContext,
        *,
        tuner: SetupChooser,
        settings: RunSettings | None = None,
        usual_s: float = 0.0,
        on_change: Callable[[], None] = lambda: None,
        on_damaged: Callable[[], None] = lambda: None,
    ) -> None:
        is_guest = settings is None
        settings = self.settings = settings or context.settings
        self.graph = graph
        self.account = Account()
        """For its turns on the compute threads."""
        self._watch = context.watch(settings)
        self._tuner = tuner
        self.setup = tuner.chosen
        self.account.slots = self.setup.parallel_frames
        self._slots = threading.Semaphore(self.setup.parallel_frames)
        # One more thread decodes and packs frames while every slot is busy, if there is a core for
        # it. It also starts the board's own frame while guests hold every slot.
        is_useful = is_guest or tuner.usual.parallel_frames < core_count()
        has_spare_thread = settings.threads is None and core_count() > 1 and is_useful
        context.compute.grow_to(tuner.usual.parallel_frames + has_spare_thread)
        self._preprocessing = preprocessing
        self._picture = pictures.picture_input(graph)
        self._usual_s = usual_s
        self._context = context
        self._on_change = on_change
        self._on_damaged = on_damaged
        self._loop = asyncio.get_running_loop()
        self._damage: str | None = None
        self._cache = StageCache(
            graph,
            tuner.usual,
            providers=settings.providers,
            spare_bytes=settings.session_cache_bytes,
        )
        context.memory.caches.add(self._cache)
        self._wanted: Sequence[Span] = ()
        self._making_room = False
        self._failed: dict[Span, str] = {}
        self._tried: set[tuple[Span, EngineSetup]] = set()
        self._builder: asyncio.Task[None] | None = None
        context.memory.builders.add(self)
        tuner.start(self._on_tuned)

    @property
    def status(self) -> ModelStatus:
        allowance = allowance_bytes()
        return ModelStatus(
            model_id=self.graph.model_id,
            loaded=True,
            ready_spans=self._cache.ready_spans,
            failed_spans=tuple(self._failed),
            session_bytes=self._cache.session_bytes,
            setup=self.setup,
            speedup=self._tuner.speedup(self.setup),
            engine=self._tuner.report(self._wanted),
            allowance_bytes=allowance and allowance - allowance % ALLOWANCE_STEP_BYTES,
        )

    @property
    def room_bytes(self) -> int:
        """For one more stage, beside those that this model and the board's others want."""
        memory = self._context.memory
        droppable_bytes = sum(cache.droppable_bytes for cache in memory.caches)
        promised_bytes = sum(other.unbuilt_bytes for other in memory.builders if other is not self)
        return available_bytes() + droppable_bytes - promised_bytes

    @property
    def unbuilt_bytes(self) -> int:
        missing = set(self._wanted) - set(self._cache.ready_spans)
        return sum(self.graph.memory_bytes(span) for span in missing if not self.obstacle(span))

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
        self._follow_sessions()
        if self._cache.ready_spans != before:
            self._context.report_soon()
        if self._next_to_build() and (self._builder is None or self._builder.done()):
            self._builder = asyncio.create_task(self._build_wanted())

    def close(self) -> None:
        self._tuner.stop()
        self.want(())

    def reserve(self, stage: Stage) -> Step:
        """One frame's run of a ready stage, for a compute thread.

        It holds on to the session, which a new plan may drop while the frame is queued.
        """
        return partial(self._run, self._cache.if_ready(stage.span), stage)

    def decoding_bytes(self, tensors: Tensors) -> int:
        """The memory that it takes to turn a picture into the model's input; 0 for other frames."""
        if self._picture is None or not pictures.is_picture(tensors):
            return 0
        return picture_files.decoding_bytes(tensors[pictures.PICTURE], at_least=self._picture.size)

    def prepare_for_old_peer(self, frame: FrameTensors) -> FrameTensors:
        """For a thread. Makes the input here of a picture that 0.1.0 would prepare differently."""
        if self._picture is None or not pictures.is_picture(frame.tensors):
            return frame
        decoding_bytes, picture = (
            self.decoding_bytes(frame.tensors),
            frame.tensors[pictures.PICTURE],
        )
        if pictures.suits_old_peer(picture, self._picture, self._preprocessing):
            return frame
        with self._context.memory.working(decoding_bytes):
            return FrameTensors(self._prepare(frame.tensors, decoding_bytes), frame.timings)

    def _prepare(self, picture: Tensors, decoding_bytes: int) -> Tensors:
        with self._watched(decoding_bytes / DECODING_BYTES_PER_S):
            return pictures.preprocess(picture, self.graph, self._preprocessing)

    def _run(self, session: StageSession | None, stage: Stage, frame: FrameTensors) -> FrameTensors:
        session, usual = session or self._cache.get(stage.span), self._tuner.usual
        try:
            return self._run_on(session, stage, frame)
        except (RunEndedError, ModelDamagedError):
            raise
        except ModelError as error:
            if session.setup.engine == usual.engine:
                raise
            reason = reason_for(error)
        try:
            outputs = self._run_on(self._build_now(stage.span, usual), stage, frame)
            # Only now is it clear that the engine was at fault, and not the frame.
            self._loop.call_soon_threadsafe(self._tuner.reject, stage.span, session.setup, reason)
            return outputs
        finally:
            self._loop.call_soon_threadsafe(self._on_tuned)

    def _run_on(self, session: StageSession, stage: Stage, frame: FrameTensors) -> FrameTensors:
        memory, built = self._context.memory, (stage.span, session.setup)
        shapes = {name: array.shape for name, array in frame.tensors.items()}
        decoding_bytes = self.decoding_bytes(frame.tensors)
        run_bytes = session.run_size.extra_bytes(shapes, ample_bytes=memory.ample_bytes)
        is_first = built not in self._tried
        with (
            memory.working(max(decoding_bytes, run_bytes)),
            self._on_trial(*built, _crc(frame.tensors)) if is_first else _NO_TRIAL,
        ):
            self._tried.add(built)
            inputs, stopwatch = frame.tensors, Stopwatch(self._context.clock)
            if pictures.is_picture(inputs):
                with stopwatch:
                    inputs = self._prepare(inputs, decoding_bytes)
            # Some models' time grows with the square of their input, but only in part.
            usual_s = self._usual_s * session.run_size.growth(shapes) ** 1.5
            with self._slots, stopwatch, self._watched(usual_s) as run:
                try:
                    tensors = session.run(inputs, run)
                finally:
                    self._verify_weights()
        sample = StageSample(
            node=stage.node,
            start=stage.start,
            end=stage.end,
            frames=1,
            compute_s=stopwatch.share_s,
            wall_s=stopwatch.wall_s,
            slots=self.setup.parallel_frames,
        )
        return FrameTensors(tensors, replace(frame.timings, stages=(*frame.timings.stages, sample)))

    def _watched(self, usual_s: float) -> Run:
        return Run(self._watch, usual_s=usual_s, model_id=self.graph.model_id)

    @contextlib.contextmanager
    def _on_trial(
        self, span: Span, setup: EngineSetup, frame_crc: int | None = None
    ) -> Iterator[None]:
        """Lets control blame a crash on a new stage."""
        trial = Trying(self.graph.model_id, span, frame_crc, setup.engine)
        self._context.emit(trial)
        succeeded = False
        try:
            yield
            succeeded = True
        finally:
            self._context.emit(Survived(trial, succeeded))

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

    def _on_tuned(self) -> None:
        self.want(self._wanted)
        self._context.report_soon()

    def _follow_sessions(self) -> None:
        """The first stage that is wanted decides how many frames are computed at once."""
        built = self._cache.setups
        first = next((built[span] for span in self._wanted if span in built), None)
        if first or not self._wanted:
            before, self.setup = self.setup, first or self._tuner.chosen
            if self.setup.parallel_frames != before.parallel_frames:
                self.account.slots = self.setup.parallel_frames
                self._slots = threading.Semaphore(self.setup.parallel_frames)

    def _next_to_build(self) -> tuple[Span, EngineSetup] | None:
        """A stage that is missing, or else one that should move to another setup."""
        built = self._cache.setups
        for span in sorted(self._wanted, key=built.__contains__):
            setup = None if self.obstacle(span) else self._tuner.setup_for(span, built.get(span))
            if setup and setup != built.get(span):
                return span, setup
        return None

    async def _build_wanted(self) -> None:
        while build := self._next_to_build():
            await self._build(*build)
            self._follow_sessions()
            self._context.report_soon()
            self._on_change()

    async def _build(self, span: Span, setup: EngineSetup) -> None:
        context = self._context
        if self._cache.is_tight(span):
            # The cache is about to drop spare stages. Let their frames finish.
            self._making_room = True
            await context.compute.drained()
        is_suspect = span in context.orders.suspects.get(self.graph.model_id, ())
        self._tried.discard((span, setup))
        try:
            async with context.compute.paused() if is_suspect else contextlib.nullcontext():
                await context.load(lambda: self._build_now(span, setup))
        except ModelDamagedError as error:
            self._note_damage(error)
        except (PlacerdError, MemoryError) as error:
            if setup != self._tuner.usual:
                self._tuner.reject(span, setup, reason_for(error))
            else:
                log.warning("%s", reason_for(error))
                self._failed[span] = reason_for(error)
                self._loop.call_later(RETRY_FAILED_AFTER_S, self._forgive, span)
        self._making_room = False

    def _build_now(self, span: Span, setup: EngineSetup) -> StageSession:
        """For a thread. Whether the stage fits on its usual setup is for the planner to say."""
        memory, is_usual = self._context.memory, setup == self._tuner.usual
        size_bytes = int(self.graph.memory_bytes(span) * (1 if is_usual else BUILD_MARGIN_RATIO))
        for cache in list(memory.caches):  # Other models' spare stages give way too.
            cache.trim(wanted_bytes=size_bytes)
        with memory.working(size_bytes, insist=is_usual), self._on_trial(span, setup):
            return self._cache.get(span, setup)

    def _forgive(self, span: Span) -> None:
        del self._failed[span]
        self.want(self._wanted)


def _crc(tensors: Tensors) -> int:
    return sum(zlib.crc32(np.ascontiguousarray(array).data) for array in tensors.values())
