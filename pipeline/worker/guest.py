"""One model of another head on this board: fetched, timed, and kept ready."""

import asyncio
import logging
from collections.abc import Sequence

from msgspec.structs import replace

from placerd.core.errors import PlacerdError
from placerd.core.plan import Span
from placerd.pipeline.engines.memory import available_bytes
from placerd.pipeline.link.link import PeerLink
from placerd.pipeline.model.errors import ModelError
from placerd.pipeline.profiling import profiler
from placerd.pipeline.protocol.link_messages import ModelOffer, Want
from placerd.pipeline.protocol.messages import GuestLoading, ModelStatus, Timing
from placerd.pipeline.runtime.context import WorkerContext, reason_for
from placerd.pipeline.runtime.loaded_model import LoadedModel
from placerd.pipeline.runtime.model_transfer import Download
from placerd.pipeline.worker.tuner import Tuner
from placerd.support.backoff import delays_s

log = logging.getLogger(__name__)

# Each try may have the whole model sent again.
FIRST_LOAD_RETRY_S = 10.0
MAX_LOAD_RETRY_S = 600.0


class Guest:
    """It starts to load when it is made, and holds `downloading` while the model is sent."""

    def __init__(
        self, context: WorkerContext, head: str, offer: ModelOffer, *, downloading: asyncio.Lock
    ) -> None:
        self.offer = offer
        self.download: Download | None = None
        self.model: LoadedModel | None = None
        self._context = context
        self._head = head
        self._downloading = downloading
        self._spans: Sequence[Span] = ()
        self._admitted: Sequence[Span] = ()
        self._denied: tuple[Span, ...] = ()
        self._timing: Timing | None = None
        self._error: str | None = None
        self._loading = asyncio.create_task(self._load_until_done())
        context.report_soon()

    @property
    def status(self) -> ModelStatus:
        if self.model is None:
            return ModelStatus(
                model_id=self.offer.model_id, name=self.offer.name, error=self._error
            )
        status = self.model.status
        failed = status.failed_spans + self._denied
        return replace(status, name=self.offer.name, timing=self._timing, failed_spans=failed)

    @property
    def head_link(self) -> PeerLink | None:
        return self._context.links.accepted.get(self._head)

    def want(self, spans: Sequence[Span]) -> None:
        self._spans = spans
        if self.model:
            admitted = self._within_memory(self.model, spans)
            self._denied = tuple(span for span in spans if span not in admitted)
            self._admitted = admitted
            self.model.want(admitted)

    def retry_denied(self) -> None:
        if self._denied:
            self.want(self._spans)

    def close(self) -> None:
        self._loading.cancel()
        if self.model:
            self.model.close()
        self.model = self.download = None
        self._context.report_soon()

    def _within_memory(self, model: LoadedModel, spans: Sequence[Span]) -> Sequence[Span]:
        """Leave out new stages that would take the memory kept for the node's own models."""
        reserved_bytes = self._context.orders.reserved_bytes
        new = [span for span in spans if span not in self._admitted and not model.is_ready(span)]
        if reserved_bytes is None or not new:
            return spans
        model.want([span for span in spans if span not in new])  # The others' memory comes free.
        room_bytes, denied = model.room_bytes - reserved_bytes, []
        for span in new:
            if (size_bytes := model.graph.memory_bytes(span)) > room_bytes:
                denied.append(span)
            else:
                room_bytes -= size_bytes
        return [span for span in spans if span not in denied]

    def _timing_limit_bytes(self) -> int:
        """At least 1, since the profiler takes 0 for no limit."""
        spare_bytes = available_bytes() - (self._context.orders.reserved_bytes or 0)
        return max(1, int(profiler.MEMORY_SHARE * spare_bytes))

    def _fetch_again(self) -> None:
        if self.model:
            self.close()
            self._loading = asyncio.create_task(self._load_until_done())

    async def _load_until_done(self) -> None:
        for delay_s in delays_s(FIRST_LOAD_RETRY_S, MAX_LOAD_RETRY_S):
            try:
                await self._load()
            except (PlacerdError, OSError, MemoryError) as error:
                if self._error != reason_for(error):
                    log.warning("cannot load a model of %s: %s", self._head, reason_for(error))
                self._error, self.download = reason_for(error), None
            self._context.report_soon()
            if self.model:
                return
            await asyncio.sleep(delay_s)

    async def _load(self) -> None:
        context = self._context
        await self._fetch()
        async with context.loading:
            if self.offer.model_id in context.orders.refused_guests:
                raise ModelError("loading it keeps ending the worker, so it is left out for now")
            context.emit(GuestLoading(self.offer.model_id))
            try:
                await self._open()
            finally:
                context.emit(GuestLoading(None))

    async def _open(self) -> None:
        context, settings, offer = self._context, self._context.settings, self.offer
        graph = await context.load(lambda: context.store.open(offer.model_id, offer.input_shapes))
        context.check_timeable(offer.model_id, is_guest=True)
        if offer.compute_precision == "exact":  # These are the head's results.
            settings = replace(settings, compute_precision="exact")
        tuner = await context.load(lambda: Tuner(context, graph, settings))
        span, time_ms = await context.load_alone(
            lambda: profiler.time_sample(
                graph,
                threads=tuner.usual.lone_threads,
                providers=settings.providers,
                memory_limit_bytes=self._timing_limit_bytes(),
                watch=context.guest_timings,
            )
        )
        self._timing = Timing(span=span, time_ms=time_ms, clock_ratio=context.orders.clock_ratio)
        work = [estimate.work for estimate in graph.estimates]
        self._error = None
        self.model = LoadedModel(
            graph,
            offer.preprocessing,
            context,
            tuner=tuner,
            usual_s=time_ms / 1000 * sum(work) / sum(work[slice(*span)]),
            on_damaged=self._fetch_again,
        )
        self._admitted = ()
        self.want(self._spans)

    async def _fetch(self) -> None:
        store, offer = self._context.store, self.offer
        async with self._downloading:
            if await asyncio.to_thread(store.has, offer.model_id):
                return
            log.info("receiving model %s (%.1f MB)", offer.model_id[:12], offer.size_bytes / 1e6)
            self.download = Download(offer, self._ask_head)
            await self.download.into(store)
            self.download = None

    def _ask_head(self, want: Want) -> None:
        if link := self.head_link:
            link.send(want)
