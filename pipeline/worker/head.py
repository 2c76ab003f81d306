"""A worker as a head: loads its own model, and takes frames for it."""

import asyncio
import logging
import os
import time
from collections import deque
from pathlib import Path
from weakref import WeakSet

import msgspec
import numpy as np

from placerd.core.errors import PlacerdError
from placerd.core.observation import Link
from placerd.pipeline.describe import describe, preprocessing_for
from placerd.pipeline.engines.setups import usual_setup
from placerd.pipeline.link.link import PeerLink
from placerd.pipeline.profiling import profiler
from placerd.pipeline.protocol.link_messages import (
    Broken,
    Failed,
    FrameTimings,
    ModelOffer,
    Refused,
    Want,
    WorkResult,
)
from placerd.pipeline.protocol.messages import ModelRefused, ModelStatus, Profiled
from placerd.pipeline.protocol.wire_arrays import DESCRIPTION, Layout
from placerd.pipeline.runtime.context import WorkerContext, reason_for
from placerd.pipeline.runtime.loaded_model import LoadedModel
from placerd.pipeline.runtime.model_transfer import Uploads
from placerd.pipeline.worker.callers import ClientListener, Job
from placerd.pipeline.worker.dispatch import Dispatcher
from placerd.pipeline.worker.reprofile import Reprofiler
from placerd.pipeline.worker.screen import FrameScreen

log = logging.getLogger(__name__)

NO_MODEL = "this node has no model; set pipeline.model in its config"
FORGET_LINKS_AFTER_S = 60.0


class HeadWorker:
    """Until the model is loaded and timed, frames wait."""

    def __init__(self, context: WorkerContext) -> None:
        self.listener = ClientListener(
            context, on_job=self._on_job, on_describe=self._on_describe, on_room=self._pump
        )
        self._context = context
        self._waiting: deque[Job] = deque()
        self._describing: deque[Job] = deque()
        self._describer: asyncio.Task[None] | None = None
        self._refusal = None if context.settings.model_path else NO_MODEL
        self._model: LoadedModel | None = None
        self._dispatcher: Dispatcher | None = None
        self._reprofiler: Reprofiler | None = None
        self._offer: ModelOffer | None = None
        self._uploads: Uploads | None = None
        self._offered: WeakSet[PeerLink] = WeakSet()
        self._links_seen: dict[tuple[str, str], tuple[float, Link]] = {}
        if self._refusal:
            self.listener.open(self._refuse)

    @property
    def status(self) -> ModelStatus | None:
        return self._model.status if self._model else None

    @property
    def queue_depths(self) -> dict[str, int]:
        under_way = self._dispatcher.frames_under_way if self._dispatcher else 0
        return {"waiting": len(self._waiting) + len(self.listener.queue), "under_way": under_way}

    @property
    def delay(self) -> str | None:
        """Why frames are waiting, if any are."""
        return self._reason_for_delay() if self._waiting or self.listener.queue else None

    @property
    def peers_links(self) -> list[Link]:
        """The links that start at a peer, as frames that crossed them have told."""
        since_s = time.monotonic() - FORGET_LINKS_AFTER_S
        self._links_seen = {k: seen for k, seen in self._links_seen.items() if seen[0] > since_s}
        return [link for _, link in self._links_seen.values()]

    async def load(self, path: Path) -> None:
        try:
            await self._load(path)
        except (PlacerdError, OSError, MemoryError) as error:
            self._refusal = reason_for(error)
            self._context.emit(ModelRefused(self._refusal))
            self.listener.open(self._refuse)
        self._describe_soon()

    def follow_orders(self) -> None:
        for link in self._context.links.dialled.values():
            self._make_offer(link)
        if self._dispatcher:
            self._dispatcher.router.follow_orders()
        self._pump()

    def tick(self, now_s: float) -> None:
        for jobs in (self._waiting, self._describing):
            for job in [job for job in jobs if job.abandoned]:
                jobs.remove(job)
                job.drop()
        self.listener.tick(now_s)
        if self._dispatcher:
            self._dispatcher.tick(now_s)
        if self._waiting or self.listener.queue or (self._describing and not self._model):
            reason = self._reason_for_delay()
            callers = {job.caller for job in (*self._waiting, *self._describing)}
            for caller in callers.union(self.listener.queue):
                caller.explain_delay(reason)

    def on_link_changed(self, link: PeerLink) -> None:
        self._make_offer(link)
        if self._dispatcher:
            self._dispatcher.on_link_changed(link)

    def admits_result(self, link: PeerLink, result: WorkResult, body_bytes: int) -> bool:
        return bool(self._dispatcher and self._dispatcher.admits_result(link, result, body_bytes))

    def on_payload(
        self,
        link: PeerLink,
        payload: WorkResult | Refused | Failed | Broken | Want,
        body: memoryview,
    ) -> None:
        if isinstance(payload, Want):
            if self._uploads and link in self._offered:
                self._uploads.answer(link, payload)
        elif self._dispatcher and isinstance(payload, Broken):
            self._dispatcher.on_hop_broken(link.peer, payload.node)
        elif self._dispatcher and not isinstance(payload, Broken):
            self._dispatcher.on_answer(link, payload, body)

    async def _load(self, path: Path) -> None:
        context, settings = self._context, self._context.settings
        model_id = await context.load(lambda: context.store.add(path, loaded_id=settings.model_id))
        graph = await context.load(lambda: context.store.open(model_id, settings.input_shapes))
        context.check_timeable(model_id)
        setup = await context.load(lambda: usual_setup(settings, graph))
        profile = await context.load(
            lambda: profiler.profile_model(
                graph,
                threads=setup.lone_threads,
                providers=settings.providers,
                cache_dir=Path(settings.state_dir) / "profiles",
                clock_ratio=context.orders.clock_ratio,
                watch=context.watch,
            )
        )
        screen = await context.load(lambda: FrameScreen(context, graph))
        size_bytes = len(graph.package.file.content)
        context.emit(Profiled(profile))
        preprocessing = preprocessing_for(graph, settings.task)
        self._offer = ModelOffer(model_id, size_bytes, graph.input_shapes, preprocessing)
        self._uploads = Uploads(graph.package.file, on_damaged=_restart_to_store_again)
        self._model = LoadedModel(
            graph,
            preprocessing,
            context,
            setup=setup,
            usual_s=profile.time_ms(0, profile.block_count) / 1000,
            on_change=self._pump,
            on_damaged=_restart_to_store_again,
        )
        self._reprofiler = Reprofiler(context, self._model, profile, preprocessing)
        self._dispatcher = Dispatcher(
            context,
            self._model,
            profile,
            listener=self.listener,
            waiting=self._waiting,
            on_delivered=self._on_delivered,
        )
        self.follow_orders()
        self.listener.open(screen)
        context.report_soon()

    def _make_offer(self, link: PeerLink) -> None:
        if self._offer and link.peer in self._context.orders.leased and link not in self._offered:
            self._offered.add(link)
            link.send(self._offer)

    def _on_job(self, job: Job) -> None:
        self._context.tally.offered_frames += 1
        self._waiting.append(job)
        self._pump()

    def _on_describe(self, job: Job) -> None:
        self._describing.append(job)
        self._describe_soon()

    def _describe_soon(self) -> None:
        if (self._model or self._refusal) and (self._describer is None or self._describer.done()):
            self._describer = asyncio.create_task(self._describe_to_all())

    async def _describe_to_all(self) -> None:
        while self._describing:
            job = self._describing.popleft()
            try:
                if self._model is None:
                    raise PlacerdError(self._refusal)
                graph, task = self._model.graph, self._context.settings.task
                content = msgspec.json.encode(await asyncio.to_thread(describe, graph, task))
            except PlacerdError as error:
                job.fail(reason_for(error))
            else:
                job.start()
                job.succeed({DESCRIPTION: np.frombuffer(content, np.uint8)})

    def _on_delivered(self, job: Job, timings: FrameTimings) -> None:
        for link in timings.links:
            if link.sender != self._context.settings.node:
                self._links_seen[link.sender, link.receiver] = (time.monotonic(), link)
        if self._reprofiler:
            self._reprofiler.consider(job.inputs)

    def _pump(self) -> None:
        if self._dispatcher:
            self._dispatcher.pump()

    def _refuse(self, _layout: Layout) -> int:
        raise PlacerdError(self._refusal)

    def _reason_for_delay(self) -> str:
        if not self._dispatcher:
            return "the model is still being loaded and timed"
        if self._context.orders.hold:
            return "a node is making room in its memory for the next plan"
        if not self.listener.has_room_for_results():
            return "clients are not taking their results"
        router = self._dispatcher.router
        if router.open_lanes():
            return "every route is full" if self._waiting else "earlier frames fill the memory"
        return router.home_obstacle() or "the model's session is still being built"


def _restart_to_store_again() -> None:
    """The next worker replaces a damaged copy, and clients send it their frames again."""
    log.error("restarting the worker, to store its model again")
    os._exit(1)
