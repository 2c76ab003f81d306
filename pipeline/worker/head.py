"""A worker as a head: holds the node's own models, and takes frames and questions for them."""

import asyncio
from collections.abc import Iterator

import msgspec
import numpy as np

from placerd.core.errors import PlacerdError
from placerd.core.names import pick_model
from placerd.core.observation import Link
from placerd.pipeline.link.link import PeerLink
from placerd.pipeline.protocol.client_messages import Describe, Question
from placerd.pipeline.protocol.description import Description
from placerd.pipeline.protocol.link_messages import Broken, Failed, Refused, Want, WorkResult
from placerd.pipeline.protocol.messages import ModelReport
from placerd.pipeline.protocol.wire_arrays import DESCRIPTION
from placerd.pipeline.runtime.context import WorkerContext, reason_for
from placerd.pipeline.worker.callers import ClientListener, Job
from placerd.pipeline.worker.dispatch import Dispatcher
from placerd.pipeline.worker.named_model import STILL_LOADING, NamedModel
from placerd.pipeline.worker.offers import Offers
from placerd.pipeline.worker.tenant import HeadParts, restart_to_store_again

# A client may ask about a revision some time after it gave its last result.
MAX_KEPT_DESCRIPTIONS = 64


class HeadWorker:
    def __init__(self, context: WorkerContext) -> None:
        self.listener = ClientListener(context, self)
        self._context = context
        self._parts = HeadParts(context, self.listener, Offers(on_damaged=restart_to_store_again))
        self._models: dict[str, NamedModel] = {}  # Also those that were removed, while they drain.
        self._has_had_orders = False
        self._descriptions: dict[str, bytes] = {}  # By revision, the latest last.
        self._describing: dict[Job, Describe] = {}
        self._describer: asyncio.Task[None] | None = None

    @property
    def peers_links(self) -> list[Link]:
        return self._parts.far_links.recent()

    def find(self, name: str | None) -> NamedModel:
        return self._models[pick_model(self._context.orders.models, name)]

    def follow_orders(self) -> None:
        orders = self._context.orders.models
        for name in self._models.keys() - orders.keys():
            self._models[name].remove()
        for name, model_orders in orders.items():
            if name not in self._models:
                self._models[name] = NamedModel(
                    self._parts, name, on_change=self._on_change, on_described=self._keep
                )
            if not self._has_had_orders:
                self._models[name].resume(model_orders)
            self._models[name].follow_orders(model_orders)
        self._has_had_orders = True
        self._tell_others()

    def take_reports(self) -> dict[str, ModelReport]:
        reports = {name: model.take_report() for name, model in self._models.items()}
        self._models = {name: model for name, model in self._models.items() if not model.is_gone}
        return reports

    def tick(self, now_s: float) -> None:
        self.listener.tick(now_s)
        for model in self._models.values():
            model.tick(now_s)
        for job in list(self._describing):
            if job.abandoned:
                del self._describing[job]
                job.drop()
            elif self._describer is None or self._describer.done():
                job.caller.explain_delay(STILL_LOADING)

    def pump(self) -> None:
        for dispatcher in self._dispatchers():
            dispatcher.pump()

    def on_link_changed(self, link: PeerLink) -> None:
        self._make_offers(link)
        for dispatcher in self._dispatchers():
            dispatcher.on_link_changed(link)

    def admits_result(self, link: PeerLink, result: WorkResult, body_bytes: int) -> bool:
        dispatcher = self._awaiting(result.ticket)
        return dispatcher is not None and dispatcher.admits_result(link, result, body_bytes)

    def on_payload(
        self,
        link: PeerLink,
        payload: WorkResult | Refused | Failed | Broken | Want,
        body: memoryview,
    ) -> None:
        if isinstance(payload, Want):
            frames = sum(dispatcher.frames_under_way for dispatcher in self._dispatchers())
            self._parts.offers.answer(link, payload, frames=frames + len(self._models))
        elif isinstance(payload, Broken):
            for dispatcher in self._dispatchers():
                dispatcher.on_hop_broken(link.peer, payload.node)
        elif awaiting := self._awaiting(payload.ticket):
            awaiting.on_answer(link, payload, body)

    def on_question(self, job: Job, question: Question) -> None:
        if not isinstance(question, Describe):
            _answer(job, msgspec.json.encode(list(self._context.orders.models)))
        elif question.revision in self._descriptions:
            _answer(job, self._descriptions[question.revision])
        else:
            self._describing[job] = question
            self._describe_soon()

    def _dispatchers(self) -> Iterator[Dispatcher]:
        return (tenant.dispatcher for model in self._models.values() for tenant in model.tenants)

    def _awaiting(self, ticket: int) -> Dispatcher | None:
        return next((each for each in self._dispatchers() if each.awaits(ticket)), None)

    def _on_change(self) -> None:
        """A model has come into service, has been refused, or has been let go."""
        self._tell_others()
        self._context.report_soon()
        if not self._context.loading.locked():
            tenants = (tenant for model in self._models.values() for tenant in model.tenants)
            earlier = self._context.settings.revisions
            # After a restart, those that have yet to be loaded again are still this node's own.
            awaited = (n for n, model in self._models.items() if n in earlier and not model.tenant)
            self._context.store.own_only(
                [*(t.revision.model_id for t in tenants), *(earlier[n].model_id for n in awaited)]
            )

    def _tell_others(self) -> None:
        for link in self._context.links.dialled.values():
            self._make_offers(link)
        self.listener.on_models_changed()
        self._describe_soon()

    def _make_offers(self, link: PeerLink) -> None:
        orders = self._context.orders
        if link.peer in orders.leased:
            offered = {name: m.tenant.offered for name, m in self._models.items() if m.tenant}
            single = offered.get(orders.single_model or "")
            self._parts.offers.make(link, list(offered.values()), single)

    def _keep(self, description: Description) -> None:
        self._descriptions.pop(description.revision, None)
        self._descriptions[description.revision] = msgspec.json.encode(description)
        tenants = (tenant for model in self._models.values() for tenant in model.tenants)
        in_use = {tenant.revision.id for tenant in tenants}
        former = [revision for revision in self._descriptions if revision not in in_use]
        for revision in former[:-MAX_KEPT_DESCRIPTIONS]:
            del self._descriptions[revision]

    def _describe_soon(self) -> None:
        if self._describing and (self._describer is None or self._describer.done()):
            self._describer = asyncio.create_task(self._describe_to_all())

    async def _describe_to_all(self) -> None:
        while job := next(filter(self._can_describe, self._describing), None):
            try:
                _answer(job, await self._describe(self._describing.pop(job)))
            except PlacerdError as error:
                job.fail(reason_for(error))

    def _can_describe(self, job: Job) -> bool:
        try:
            return self.find(self._describing[job].model).recipient() is not None
        except PlacerdError:
            return True

    async def _describe(self, question: Describe) -> bytes:
        tenant = self.find(question.model).recipient()
        assert tenant
        if question.revision not in (None, tenant.revision.id):
            raise PlacerdError("that revision of the model has been swapped out, and is forgotten")
        self._keep(await tenant.describe())
        return self._descriptions[tenant.revision.id]


def _answer(job: Job, content: bytes) -> None:
    job.start()
    job.succeed({DESCRIPTION: np.frombuffer(content, np.uint8)})
