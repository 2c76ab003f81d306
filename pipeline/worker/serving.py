"""A worker as a peer: holds one head's model, and runs its stages of that head's frames."""

import asyncio
import logging
from functools import partial
from weakref import WeakKeyDictionary

from msgspec.structs import replace

from placerd.core.errors import PlacerdError
from placerd.pipeline.engines.setups import usual_setup
from placerd.pipeline.link.link import PeerLink
from placerd.pipeline.profiling import profiler
from placerd.pipeline.protocol.link_messages import (
    Broken,
    Chunk,
    Failed,
    ModelOffer,
    Refused,
    Want,
    Work,
    WorkResult,
)
from placerd.pipeline.protocol.messages import ModelStatus, Timing
from placerd.pipeline.runtime import frame_tensors
from placerd.pipeline.runtime.context import WorkerContext, reason_for
from placerd.pipeline.runtime.frame_tensors import Packed
from placerd.pipeline.runtime.loaded_model import LoadedModel, Step
from placerd.pipeline.runtime.memory_budget import MemoryBudget, NoRoomError
from placerd.pipeline.runtime.model_transfer import Download
from placerd.support.backoff import delays_s

log = logging.getLogger(__name__)

# A head's windows keep it far below this.
MAX_QUEUED_FRAMES = 64
# Each try may have the whole model sent again.
FIRST_LOAD_RETRY_S = 10.0
MAX_LOAD_RETRY_S = 600.0


class PeerService:
    def __init__(self, context: WorkerContext) -> None:
        self.queued_frames = 0
        self._context = context
        self._offers: WeakKeyDictionary[PeerLink, ModelOffer] = WeakKeyDictionary()
        self._offer: ModelOffer | None = None
        self._loading: asyncio.Task[None] | None = None
        self._download: Download | None = None
        self._model: LoadedModel | None = None
        self._timing: Timing | None = None
        self._error: str | None = None

    @property
    def status(self) -> ModelStatus | None:
        service = self._context.orders.service
        if service is None:
            return None
        if self._model is None:
            return ModelStatus(model_id=service.model_id, error=self._error)
        return replace(self._model.status, timing=self._timing)

    @property
    def head_link(self) -> PeerLink | None:
        service = self._context.orders.service
        return self._context.links.accepted.get(service.head) if service else None

    def follow_orders(self) -> None:
        """Hold the model that both control and the head name, if there is one."""
        service, link = self._context.orders.service, self.head_link
        offer = self._offers.get(link, self._offer) if link else self._offer
        if not (service and offer and offer.model_id == service.model_id):
            offer = None
        if offer != self._offer:
            self._switch_to(offer)
        if service and self._model:
            self._model.want(service.spans)

    def on_link_changed(self, link: PeerLink) -> None:
        if link.dialled and not link.responsive and self.head_link:
            self.head_link.send(Broken(link.peer))

    def on_offer(self, link: PeerLink, offer: ModelOffer) -> None:
        self._offers[link] = offer
        self.follow_orders()
        if self._download and link is self.head_link:
            self._download.resume()

    def on_chunk(self, link: PeerLink, chunk: Chunk, body: memoryview) -> None:
        if self._download and link is self.head_link:
            self._download.take(chunk, body)

    def admits_work(self, link: PeerLink, work: Work, body_bytes: int) -> bool:
        """Whether to receive a frame's body. If not, its head has been told why."""
        try:
            reason = self._reason_to_refuse(link, work) or self._lack_of_room(work, body_bytes)
        except NoRoomError as error:
            self._fail(work, error)
            return False
        if reason:
            self._refuse(work, reason)
        return not reason

    def on_work(self, link: PeerLink, work: Work, body: memoryview) -> None:
        # Orders may have changed while the body arrived.
        if reason := self._reason_to_refuse(link, work):
            self._refuse(work, reason)
            return
        model, head = self._model, self.head_link
        assert model
        assert head
        self.queued_frames += 1
        memory = self._context.memory
        memory.held_bytes += len(body)
        step = model.reserve(work.stages[work.position])
        compute = partial(_compute, step, memory, head, work, body)
        self._context.compute.run(compute, partial(self._pass_on, head, work, len(body)))

    def _refuse(self, work: Work, reason: str) -> None:
        if head := self._context.links.accepted.get(work.head):
            head.send(Refused(work.ticket, reason))

    def _fail(self, work: Work, error: Exception) -> None:
        self._context.tally.note_failed(reason_for(error), served=True)
        if head := self._context.links.accepted.get(work.head):
            head.send(Failed(work.ticket, reason_for(error)))

    def _reason_to_refuse(self, link: PeerLink, work: Work) -> str | None:
        orders, node = self._context.orders, self._context.settings.node
        service = orders.service
        if not service or service.head != work.head or not self.head_link:
            return f"{node} does not serve {work.head}"
        path = [work.head, *(stage.node for stage in work.stages)]
        if path[work.position : work.position + 2] != [link.peer, node]:
            return f"the route does not lead from {link.peer} to {node}"
        if orders.shedding:
            return f"{node} is too hot"
        if not self._model or self._model.graph.model_id != work.model_id:
            return f"{node} has not loaded the model"
        if not self._model.is_ready(work.stages[work.position].span):
            return f"{node} has not built its stage"
        return None

    def _lack_of_room(self, work: Work, body_bytes: int) -> str | None:
        """Why the frame does not fit just now. Raises NoRoomError if it never will."""
        links, memory, node = self._context.links, self._context.memory, self._context.settings.node
        head = links.accepted[work.head]
        unsent_bytes = sum(link.unsent_bytes for link in (head, *links.dialled.values()))
        if memory.is_over_limit(unsent_bytes):
            return f"{node} has too many results waiting"
        is_full = self.queued_frames + head.unsent_messages >= MAX_QUEUED_FRAMES
        if is_full or not memory.admits(body_bytes):
            return f"{node} has too many frames waiting"
        return None

    def _pass_on(
        self, head: PeerLink, work: Work, size_bytes: int, outcome: Packed | Exception
    ) -> None:
        self.queued_frames -= 1
        self._context.memory.held_bytes -= size_bytes
        if isinstance(outcome, Exception):
            if head.is_open:
                self._fail(work, outcome)
            return
        self._context.tally.served_frames += 1
        self._context.tally.note_computed(outcome.timings)
        position = work.position + 1
        if position == len(work.stages):
            head.send(WorkResult(work.ticket, outcome.timings_over(head)), outcome.buffers)
            return
        successor = work.stages[position].node
        link = self._context.links.dialled.get(successor)
        if link and link.responsive and link.unsent_messages < MAX_QUEUED_FRAMES:
            link.send(
                replace(work, position=position, trail=outcome.timings_over(link)), outcome.buffers
            )
        else:
            head.send(
                Refused(work.ticket, f"{self._context.settings.node} cannot reach {successor}")
            )

    def _switch_to(self, offer: ModelOffer | None) -> None:
        if self._loading:
            self._loading.cancel()
        if self._model:
            self._model.want(())
        self._offer = offer
        self._model = self._timing = self._error = self._download = None
        self._loading = asyncio.create_task(self._load_until_done(offer)) if offer else None
        self._context.report_soon()

    async def _load_until_done(self, offer: ModelOffer) -> None:
        for delay_s in delays_s(FIRST_LOAD_RETRY_S, MAX_LOAD_RETRY_S):
            try:
                await self._load(offer)
            except (PlacerdError, OSError, MemoryError) as error:
                if self._error != reason_for(error):
                    log.warning("cannot load the head's model: %s", reason_for(error))
                self._error, self._download = reason_for(error), None
            self._context.report_soon()
            if self._model:
                return
            await asyncio.sleep(delay_s)

    async def _load(self, offer: ModelOffer) -> None:
        context, settings = self._context, self._context.settings
        if not await asyncio.to_thread(context.store.has, offer.model_id):
            log.info("receiving model %s (%.1f MB)", offer.model_id[:12], offer.size_bytes / 1e6)
            self._download = Download(offer, self._ask_head)
            await self._download.into(context.store)
            self._download = None
        graph = await context.load(lambda: context.store.open(offer.model_id, offer.input_shapes))
        context.check_timeable(offer.model_id)
        setup = await context.load(lambda: usual_setup(settings, graph))
        span, time_ms = await context.load(
            lambda: profiler.time_sample(
                graph, threads=setup.lone_threads, providers=settings.providers, watch=context.watch
            )
        )
        self._timing = Timing(span=span, time_ms=time_ms, clock_ratio=context.orders.clock_ratio)
        work = [estimate.work for estimate in graph.estimates]
        self._model = LoadedModel(
            graph,
            offer.preprocessing,
            context,
            setup=setup,
            usual_s=time_ms / 1000 * sum(work) / sum(work[slice(*span)]),
            on_damaged=lambda: self._switch_to(self._offer),
        )
        self.follow_orders()

    def _ask_head(self, want: Want) -> None:
        if link := self.head_link:
            link.send(want)


def _compute(
    step: Step, memory: MemoryBudget, head: PeerLink, work: Work, body: memoryview
) -> Packed:
    if not head.is_open:
        raise PlacerdError("the head has gone")
    stage, *later = work.stages[work.position :]
    with memory.working(frame_tensors.unpacking_bytes(body, stage.codec)):
        inputs = frame_tensors.unpack(body, work.trail)
    outputs = step(inputs)
    receiver, codec = (later[0].node, later[0].codec) if later else (work.head, "raw")
    return frame_tensors.pack(
        outputs, memory, sender=stage.node, receiver=receiver, split=stage.end, codec=codec
    )
