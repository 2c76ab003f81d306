"""Corrects a profile's sizes when real frames turn out unlike the made-up one that it timed."""

import asyncio
import logging
import statistics
import time
from collections import deque

from placerd.core.errors import PlacerdError
from placerd.core.plan import Codec
from placerd.core.profile import ModelProfile
from placerd.pipeline.engines.run_size import RunSize
from placerd.pipeline.profiling import profiler
from placerd.pipeline.protocol import codecs, wire
from placerd.pipeline.protocol.codecs import Tensors
from placerd.pipeline.protocol.description import Preprocessing
from placerd.pipeline.protocol.messages import Profiled
from placerd.pipeline.runtime.context import WorkerContext
from placerd.pipeline.runtime.frame_tensors import CODEC_COPIES
from placerd.pipeline.runtime.loaded_model import LoadedModel
from placerd.pipeline.runtime.memory_budget import NoRoomError

log = logging.getLogger(__name__)

RECENT_FRAMES = 15
TOLERATED_RATIO = 1.3
CHECK_PERIOD_S = 5.0
# Measuring builds a session for every block, which takes CPU from the frames.
REST_AFTER_MEASURING_S = 60.0

_TELLING_CODECS: tuple[Codec, ...] = ("raw", "zstd")


class Reprofiler:
    def __init__(
        self,
        context: WorkerContext,
        model: LoadedModel,
        profile: ModelProfile,
        preprocessing: Preprocessing,
        *,
        revision: str,
    ) -> None:
        self._revision = revision
        self._preprocessing = preprocessing
        self._context = context
        self._model = model
        self._graph = model.graph
        self._profile = profile
        self._sizes: deque[int] = deque(maxlen=RECENT_FRAMES)
        self._due_s = 0.0
        self._check: asyncio.Task[None] | None = None

    def consider(self, frame: Tensors) -> None:
        """Call with each frame that went through. Only one of typical size is ever measured."""
        self._sizes.append(sum(array.nbytes for array in frame.values()))
        if self._check or time.monotonic() < self._due_s or self._context.orders.shedding:
            return
        if self._sizes[-1] == statistics.median_low(self._sizes):
            self._check = asyncio.create_task(self._correct(frame))

    async def _correct(self, frame: Tensors) -> None:
        rest_s = CHECK_PERIOD_S
        try:
            if await asyncio.to_thread(self._differs, frame):
                rest_s = REST_AFTER_MEASURING_S
                self._profile = await self._context.load(lambda: self._measure(frame))
                self._context.emit(Profiled(self._revision, self._profile))
        except NoRoomError:
            log.debug("too little memory to measure the model with a real frame")
        except (PlacerdError, MemoryError) as error:
            log.warning("cannot measure the model with a real frame: %s", error)
        self._check, self._due_s = None, time.monotonic() + rest_s

    def _differs(self, frame: Tensors) -> bool:
        costs = self._profile.transfers[0]
        ratios = (
            wire.size_of(codecs.encode(frame, codec)) / costs[codec].wire_bytes
            for codec in _TELLING_CODECS
        )
        frame_bytes = sum(array.nbytes for array in frame.values())
        with self._context.memory.working(CODEC_COPIES * frame_bytes):
            return any(max(ratio, 1 / ratio) > TOLERATED_RATIO for ratio in ratios)

    def _measure(self, frame: Tensors) -> ModelProfile:
        settings, graph = self._model.settings, self._graph
        with self._context.memory.working(self._measuring_bytes(frame)):
            return profiler.remeasure_transfers(
                self._profile,
                graph,
                frame,
                preprocessing=self._preprocessing,
                threads=self._model.setup.lone_threads,
                providers=settings.providers,
            )

    def _measuring_bytes(self, frame: Tensors) -> int:
        """One block's session is built at a time, and its results are put through every codec."""
        shapes = {name: array.shape for name, array in frame.items()}
        whole = RunSize(self._graph, (0, self._graph.block_count))
        tensor_bytes = whole.extra_bytes(shapes, ample_bytes=0)
        tensor_bytes += sum(array.nbytes for array in frame.values())
        block_bytes = max(estimate.memory_bytes for estimate in self._graph.estimates)
        return self._model.decoding_bytes(frame) + (1 + CODEC_COPIES) * tensor_bytes + block_bytes
