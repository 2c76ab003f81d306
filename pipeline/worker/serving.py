"""A worker as a peer: holds other heads' models, and runs its stages of their frames."""

import asyncio
from collections import defaultdict
from functools import partial
from weakref import WeakKeyDictionary

from msgspec.structs import replace

from placerd.core.errors import PlacerdError
from placerd.pipeline.link.link import PeerLink
from placerd.pipeline.protocol.link_messages import (
    Broken,
    Chunk,
    Failed,
    ModelOffer,
    Refused,
    Work,
    WorkResult,
)
from placerd.pipeline.protocol.messages import ModelStatus, Service
from placerd.pipeline.runtime import frame_tensors
from placerd.pipeline.runtime.context import WorkerContext, reason_for
from placerd.pipeline.runtime.frame_tensors import Packed
from placerd.pipeline.runtime.loaded_model import LoadedModel, Step
from placerd.pipeline.runtime.memory_budget import MemoryBudget, NoRoomError
from placerd.pipeline.runtime.turns import Account
from placerd.pipeline.worker.guest import Guest

# A head's windows keep it far below this.
MAX_QUEUED_FRAMES = 64
# A head never withdraws an offer, so those that swaps have outdated are forgotten in the end.
MAX_UNUSED_OFFERS = 128


class _TakenBackError(PlacerdError):
    """A frame was waiting for time that the node's own models now need."""


class PeerService:
    def __init__(self, context: WorkerContext) -> None:
        self.queued_frames = 0
        self._context = context
        self._offers: WeakKeyDictionary[PeerLink, dict[str, ModelOffer]] = WeakKeyDictionary()
        self._guests: dict[tuple[str, str], Guest] = {}  # By head and revision.
        self._accounts: dict[str, Account] = {}  # By head, so that heads get equal turns.
        # Models of one head come one at a time, which keeps the requests to it few.
        self._downloading: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    @property
    def statuses(self) -> dict[str, tuple[ModelStatus, ...]]:
        """By head, one for each service that control has ordered."""
        statuses: dict[str, tuple[ModelStatus, ...]] = {}
        for service in self._context.orders.services:
            guest = self._guests.get((service.head, service.revision))
            status = guest.status if guest else ModelStatus(model_id=service.model_id)
            status = replace(status, revision=service.revision)
            statuses[service.head] = (*statuses.get(service.head, ()), status)
        return statuses

    @property
    def head_silent_s(self) -> dict[str, float]:
        return {head: link.silent_s for head, link in self._head_links.items()}

    @property
    def _head_links(self) -> dict[str, PeerLink]:
        heads = {service.head for service in self._context.orders.services}
        return {head: link for head, link in self._context.links.accepted.items() if head in heads}

    def follow_orders(self) -> None:
        """Hold each model that both control and its head name."""
        self._keep_accounts({service.head for service in self._context.orders.services})
        before, self._guests = self._guests, {}
        for service in self._context.orders.services:
            key = (service.head, service.revision)
            guest = before.get(key)
            offer = self._offer_for(service) or (guest.offer if guest else None)
            if offer and offer.model_id == service.model_id:
                if guest is None or guest.offer != offer:
                    downloading = self._downloading[service.head]
                    guest = Guest(self._context, service.head, offer, downloading=downloading)
                guest.want(service.spans)
                self._guests[key] = guest
        if gone := [guest for key, guest in before.items() if self._guests.get(key) is not guest]:
            for guest in gone:
                guest.close()
            self._context.free_memory_soon()

    def tick(self) -> None:
        """Hand back frames that would go on waiting, since their heads' clients wait for them."""
        for account in self._accounts.values():
            if reason := self._lack_of_time(account):
                self._context.compute.withdraw(account, _TakenBackError(reason))
        for guest in self._guests.values():
            guest.retry_denied()

    def on_link_changed(self, link: PeerLink) -> None:
        if link.dialled and not link.responsive:
            for head in self._head_links.values():
                head.send(Broken(link.peer))

    def on_offer(self, link: PeerLink, offer: ModelOffer) -> None:
        offers = self._offers.setdefault(link, {})
        offers.pop(offer.revision, None)
        offers[offer.revision] = offer
        unused = [revision for revision in offers if (link.peer, revision) not in self._guests]
        for revision in unused[:-MAX_UNUSED_OFFERS]:
            del offers[revision]
        self.follow_orders()
        if (guest := self._guests.get((link.peer, offer.revision))) and guest.download:
            guest.download.resume()

    def on_chunk(self, link: PeerLink, chunk: Chunk, body: memoryview) -> None:
        for guest in self._guests.values():
            if guest.download and link is guest.head_link:
                guest.download.take(chunk, body)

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
        model, head = self._model_for(work), self._context.links.accepted[work.head]
        assert model
        self.queued_frames += 1
        memory = self._context.memory
        memory.held_bytes += len(body)
        step = model.reserve(work.stages[work.position])
        compute = partial(_compute, step, memory, head, work, body)
        then = partial(self._pass_on, head, work, len(body))
        account = self._accounts[work.head]
        account.slots, account.is_batched = model.setup.parallel_frames, work.is_batched
        self._context.compute.run(compute, then, account)

    def _keep_accounts(self, heads: set[str]) -> None:
        for head in self._accounts.keys() - heads:
            reason = f"{self._context.settings.node} does not serve {head}"
            self._context.compute.withdraw(self._accounts.pop(head), _TakenBackError(reason))
        for head in heads - self._accounts.keys():
            self._accounts[head] = Account(is_guest=True)

    def _offer_for(self, service: Service) -> ModelOffer | None:
        link = self._context.links.accepted.get(service.head)
        return self._offers.get(link, {}).get(service.revision) if link else None

    def _model_for(self, work: Work) -> LoadedModel | None:
        guest = self._guests.get((work.head, work.revision))
        guests = [guest] if guest else []
        if not work.revision and work.position:
            # A peer of 0.1.0 has left the revision out. Past the first stage, only weights count.
            guests = [guest for (head, _), guest in self._guests.items() if head == work.head]
        models = [g.model for g in guests if g.model and g.offer.model_id == work.model_id]
        span = work.stages[work.position].span
        return max(models, key=lambda model: model.is_ready(span), default=None)

    def _refuse(self, work: Work, reason: str) -> None:
        if head := self._context.links.accepted.get(work.head):
            head.send(Refused(work.ticket, reason))

    def _fail(self, work: Work, error: Exception) -> None:
        self._context.tally.note_served_failure(reason_for(error))
        if head := self._context.links.accepted.get(work.head):
            head.send(Failed(work.ticket, reason_for(error)))

    def _reason_to_refuse(self, link: PeerLink, work: Work) -> str | None:
        orders, node = self._context.orders, self._context.settings.node
        if work.head not in self._head_links:
            return f"{node} does not serve {work.head}"
        path = [work.head, *(stage.node for stage in work.stages)]
        if path[work.position : work.position + 2] != [link.peer, node]:
            return f"the route does not lead from {link.peer} to {node}"
        if orders.shedding:
            return f"{node} is too hot"
        if (model := self._model_for(work)) is None:
            return f"{node} has not loaded the model"
        if not model.is_ready(work.stages[work.position].span):
            return f"{node} has not built its stage"
        return self._lack_of_time(self._accounts[work.head])

    def _lack_of_time(self, guest: Account) -> str | None:
        if self._context.orders.has_spare_time and not self._context.compute.crowds_out(guest):
            return None
        return f"{self._context.settings.node} needs its time for its own frames"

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
        if isinstance(outcome, _TakenBackError):
            self._refuse(work, str(outcome))
            return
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
