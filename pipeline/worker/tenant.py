"""One revision of one of the node's own models, from its loading until its last frame."""

import asyncio
import logging
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import numpy as np
from msgspec.structs import replace

from placerd.core.profile import ModelProfile
from placerd.pipeline.describe import preprocessing_for
from placerd.pipeline.model.errors import ModelError
from placerd.pipeline.model.graph import ModelGraph
from placerd.pipeline.profiling import profiler
from placerd.pipeline.profiling.inputs import made_up_inputs
from placerd.pipeline.protocol.description import Description
from placerd.pipeline.protocol.link_messages import FrameTimings, ModelOffer
from placerd.pipeline.protocol.messages import ModelOrders, ModelStatus, Revision
from placerd.pipeline.runtime.context import WorkerContext, reason_for
from placerd.pipeline.runtime.frame_tensors import FrameTensors
from placerd.pipeline.runtime.loaded_model import LoadedModel
from placerd.pipeline.runtime.tally import Tally
from placerd.pipeline.worker.callers import ClientListener, Job
from placerd.pipeline.worker.dispatch import Dispatcher
from placerd.pipeline.worker.far_links import FarLinks
from placerd.pipeline.worker.offers import Offered, Offers
from placerd.pipeline.worker.reprofile import Reprofiler
from placerd.pipeline.worker.revisions import describe_revision
from placerd.pipeline.worker.screen import FrameScreen
from placerd.pipeline.worker.tuner import Tuner

log = logging.getLogger(__name__)

LOOK_AT_BUILD_EVERY_S = 0.02


@dataclass(frozen=True)
class HeadParts:
    """What all the models of a head share."""

    context: WorkerContext
    listener: ClientListener
    offers: Offers
    far_links: FarLinks = field(default_factory=FarLinks)


class Tenant:
    """Make one with `load`."""

    def __init__(
        self,
        parts: HeadParts,
        name: str,
        revision: Revision,
        tally: Tally,
        *,
        graph: ModelGraph,
        tuner: Tuner,
        profile: ModelProfile,
        screen: FrameScreen,
    ) -> None:
        self.revision = revision
        self.profile = profile
        self.screen = screen
        self._parts = parts
        self._tally = tally
        context, settings = parts.context, revision.settings
        preprocessing = preprocessing_for(graph, settings.task)
        file = graph.package.file
        self.offered = Offered(
            ModelOffer(
                graph.model_id,
                len(file.content),
                graph.input_shapes,
                preprocessing,
                revision.id,
                name,
                settings.compute_precision,
            ),
            file,
        )
        self.model = LoadedModel(
            graph,
            preprocessing,
            context,
            settings=settings,
            tuner=tuner,
            usual_s=profile.time_ms(0, profile.block_count) / 1000,
            on_change=lambda: self.dispatcher.pump(),
            on_damaged=restart_to_store_again,
        )
        self._reprofiler = Reprofiler(
            context, self.model, profile, preprocessing, revision=revision.id
        )
        self.dispatcher: Dispatcher = Dispatcher(
            context,
            self.model,
            profile,
            name=name,
            revision=revision.id,
            orders=ModelOrders(settings=settings),
            tally=tally,
            listener=parts.listener,
            offers=parts.offers,
            on_delivered=self._on_delivered,
        )

    @classmethod
    async def load(cls, parts: HeadParts, name: str, revision: Revision, tally: Tally) -> Self:
        """Open and time a model that is in the store."""
        context, settings, model_id = parts.context, revision.settings, revision.model_id
        graph = await context.load(lambda: context.store.open(model_id, settings.input_shapes))
        context.check_timeable(model_id)
        tuner = await context.load(lambda: Tuner(context, graph, settings))
        watch = context.watch(settings)
        profile = await context.load_alone(
            lambda: profiler.profile_model(
                graph,
                threads=tuner.usual.lone_threads,
                providers=settings.providers,
                cache_dir=Path(context.settings.state_dir) / "profiles",
                clock_ratio=context.orders.clock_ratio,
                watch=watch,
            )
        )
        screen = await context.load(lambda: FrameScreen(context, graph))
        return cls(
            parts, name, revision, tally, graph=graph, tuner=tuner, profile=profile, screen=screen
        )

    @property
    def status(self) -> ModelStatus:
        return replace(self.model.status, revision=self.revision.id, name=self.offered.offer.name)

    @property
    def is_drained(self) -> bool:
        has_frames = self.dispatcher.waiting or self.dispatcher.frames_under_way
        return not (has_frames or self._parts.listener.is_receiving_for(self))

    async def describe(self) -> Description:
        return await asyncio.to_thread(describe_revision, self.revision, self.model.graph)

    async def try_out(self) -> None:
        """Build the whole model here and run a made-up frame, or raise a `PlacerdError`.

        It can then take frames at once, while its peers are still fetching it.
        """
        context, router = self._parts.context, self.dispatcher.router
        inputs = await context.load(lambda: made_up_inputs(self.model.graph))
        while not router.home_lanes():
            if not context.orders.shedding and (obstacle := router.home_obstacle()):
                raise ModelError(f"it cannot run beside the model in service: {obstacle}")
            await asyncio.sleep(LOOK_AT_BUILD_EVERY_S)
        step = self.model.reserve(router.home.stages[0])
        done: asyncio.Queue[FrameTensors | Exception] = asyncio.Queue()
        frame = FrameTensors(inputs, FrameTimings())
        context.compute.run(lambda: step(frame), done.put_nowait, self.model.account)
        if isinstance(outcome := await done.get(), Exception):
            raise ModelError(f"it failed on a made-up frame: {reason_for(outcome)}")
        floats = [a for a in outcome.tensors.values() if a.dtype.kind == "f" and a.size]
        if floats and all(np.isnan(array).all() for array in floats):
            raise ModelError("it gave nothing but NaN for a made-up frame")

    def take(self, job: Job) -> None:
        self._tally.offered_frames += 1
        self.dispatcher.waiting.append(job)
        self.dispatcher.pump()

    def follow_orders(self, orders: ModelOrders) -> None:
        """Without a plan of its own, a revision runs whole at home."""
        if self.dispatcher.is_retired or orders.revision not in (None, self.revision.id):
            orders = replace(orders, routes=None, hold=False, prepare=())
        self.dispatcher.router.follow_orders(orders)
        self.dispatcher.pump()

    def retire(self) -> None:
        """It gets no more frames, and answers those that it has."""
        self.dispatcher.is_retired = True
        self.follow_orders(self.dispatcher.router.orders)

    def close(self) -> None:
        self.model.close()
        self._parts.listener.paused_by.discard(self.dispatcher)
        self._parts.context.free_memory_soon()

    def tick(self, now_s: float) -> None:
        waiting = self.dispatcher.waiting
        for job in [job for job in waiting if job.abandoned]:
            waiting.remove(job)
            job.drop()
        self.dispatcher.tick(now_s)

    def reason_for_delay(self) -> str:
        router = self.dispatcher.router
        if self.dispatcher.rate_cap.is_holding:
            return f"max_fps lets only {router.orders.max_fps:g} frames start each second"
        if router.orders.hold:
            return "a node is making room in its memory for the next plan"
        if not self._parts.listener.has_room_for_results():
            return "clients are not taking their results"
        if not router.open_lanes():
            return router.home_obstacle() or "the model's session is still being built"
        if self._parts.context.allowance.cores:
            return "the worker rests between frames, to keep to max_power_w"
        is_let_in = bool(self.dispatcher.waiting)
        return "every route is full" if is_let_in else "earlier frames fill the memory"

    def _on_delivered(self, job: Job, timings: FrameTimings) -> None:
        self._parts.far_links.note(timings, head=self._parts.context.settings.node)
        if not self.dispatcher.is_retired:
            self._reprofiler.consider(job.inputs)


def restart_to_store_again() -> None:
    """The next worker replaces a damaged copy, and clients send it their frames again."""
    log.error("restarting the worker, to store its model again")
    os._exit(1)
