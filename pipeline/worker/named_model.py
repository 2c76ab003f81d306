"""What stands behind one model's name, and how a reload swaps it.

A swap loads a second tenant beside the first, tries it, and moves the name. The first then answers
the frames that it has, and is let go. So each frame is judged, prepared and run by one revision.
"""

import asyncio
import contextlib
import logging
from collections.abc import Callable
from pathlib import Path

from msgspec.structs import replace

from placerd.core.errors import PlacerdError
from placerd.pipeline.model.errors import ModelError
from placerd.pipeline.protocol.description import Description
from placerd.pipeline.protocol.messages import (
    ModelInService,
    ModelLoading,
    ModelOrders,
    ModelRefused,
    ModelReport,
    ModelSettings,
    Revision,
)
from placerd.pipeline.runtime.context import reason_for
from placerd.pipeline.runtime.tally import Tally
from placerd.pipeline.worker.backlog_notifier import BacklogNotifier
from placerd.pipeline.worker.revisions import decoding_fault, read_revision
from placerd.pipeline.worker.tenant import HeadParts, Tenant

log = logging.getLogger(__name__)

STILL_LOADING = "the model is still being loaded and timed"


class NamedModel:
    """It starts to load with its first orders. Until that has ended, frames wait."""

    def __init__(
        self,
        parts: HeadParts,
        name: str,
        *,
        on_change: Callable[[], None],
        on_described: Callable[[Description], None],
    ) -> None:
        self.name = name
        self.tenant: Tenant | None = None
        """The one in service."""
        self.retired: list[Tenant] = []
        self._parts = parts
        self._on_change = on_change
        self._on_described = on_described
        self._notifier = BacklogNotifier(self._backlog, parts.context.report_soon)
        self._tally = Tally(on_blocked=self._notifier.on_blocked)
        self._orders: ModelOrders | None = None
        self._tried: ModelSettings | None = None
        self._refusal: str | None = None
        self._loader: asyncio.Task[None] | None = None

    @property
    def tenants(self) -> list[Tenant]:
        return [*self.retired, self.tenant] if self.tenant else self.retired

    @property
    def is_gone(self) -> bool:
        """It has been removed, and has answered its last frame."""
        return self._orders is None and not self.retired

    def recipient(self) -> Tenant | None:
        """None while the model is being loaded. Raises PlacerdError if it cannot be."""
        if self.tenant is None and self._refusal:
            raise PlacerdError(self._refusal)
        return self.tenant

    def note_refused(self, reason: str) -> None:
        self._tally.offered_frames += 1
        self._tally.note_failed(reason)

    def resume(self, orders: ModelOrders) -> None:
        """For a worker's first orders: go on where the last worker was."""
        settings = self._parts.context.settings
        revision, refusal = settings.revisions.get(self.name), settings.refusals.get(self.name)
        self._orders, self._tried = orders, revision.settings if revision else None
        if refusal and refusal.settings == orders.settings:
            self._tried, self._refusal = refusal.settings, None if revision else refusal.error
        self._loader = asyncio.create_task(self._catch_up(revision))

    def follow_orders(self, orders: ModelOrders) -> None:
        self._orders = orders
        for tenant in self.tenants:
            tenant.follow_orders(orders)
        if orders.settings != self._tried and (self._loader is None or self._loader.done()):
            self._loader = asyncio.create_task(self._catch_up())

    def remove(self) -> None:
        if self._loader:
            self._loader.cancel()
        self._orders = self._tried = self._refusal = self._loader = None
        self._replace_tenant(None)

    def tick(self, now_s: float) -> None:
        for tenant in self.tenants:
            tenant.tick(now_s)
        self._drain()
        callers = {job.caller for tenant in self.tenants for job in tenant.dispatcher.waiting}
        if callers := callers.union(self._parts.listener.waiting_for(self.name)):
            reason = self._reason_for_delay()
            for caller in callers:
                caller.explain_delay(reason)

    def take_report(self) -> ModelReport:
        waiting = self._waiting_frames
        under_way = sum(tenant.dispatcher.frames_under_way for tenant in self.tenants)
        return replace(
            self._tally.take(self._notifier.count()),
            is_held=self._is_held and not under_way,
            status=self.tenant.status if self.tenant else None,
            delay=self._reason_for_delay() if waiting else None,
            queue_depths={"waiting": waiting, "under_way": under_way},
        )

    @property
    def _waiting_frames(self) -> int:
        let_in = sum(len(tenant.dispatcher.waiting) for tenant in self.tenants)
        return let_in + len(self._parts.listener.waiting_for(self.name))

    @property
    def _is_held(self) -> bool:
        return self.tenant is not None and self.tenant.dispatcher.rate_cap.is_holding

    def _backlog(self) -> int:
        """The frames that a better plan could start."""
        return 0 if self._is_held else self._waiting_frames

    async def _catch_up(self, earlier: Revision | None = None) -> None:
        if earlier:
            await self._attempt(earlier.settings, earlier)
        while self._orders and self._orders.settings != self._tried:
            self._tried = self._orders.settings
            await self._attempt(self._tried)

    async def _attempt(self, settings: ModelSettings, earlier: Revision | None = None) -> None:
        context, self._refusal = self._parts.context, None
        async with context.loading:
            try:
                tenant = await (self._load_again(earlier) if earlier else self._load(settings))
            except (PlacerdError, OSError, MemoryError) as error:
                self._refusal = reason_for(error)
                context.emit(ModelRefused(self.name, settings, self._refusal, bool(self.tenant)))
                context.free_memory_soon()
            else:
                context.emit(ModelInService(self.name, tenant.revision, tenant.profile))
                self._replace_tenant(tenant)
        self._on_change()

    async def _load_again(self, revision: Revision) -> Tenant:
        """Only a reload changes the model, whatever has become of its files."""
        context, path = self._parts.context, Path(revision.settings.path)
        await context.load(lambda: context.store.add(path, loaded_id=revision.model_id))
        return await self._open(revision)

    async def _load(self, settings: ModelSettings) -> Tenant:
        context, old = self._parts.context, self.tenant
        context.emit(ModelLoading(self.name, settings))
        revision = await context.load(lambda: read_revision(self.name, settings, context.store))
        if old and old.revision.id == revision.id:
            old.revision = revision
            return old
        return await self._open(revision)

    async def _open(self, revision: Revision) -> Tenant:
        """Loads it, and tries it first if another is in service."""
        tenant = await Tenant.load(self._parts, self.name, revision, self._tally)
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(tenant.close)
            with contextlib.suppress(PlacerdError):  # Whoever asks for the description is told.
                self._on_described(await tenant.describe())
            if self.tenant:
                await _check_results(self.tenant, tenant)
                await tenant.try_out()
                log.info("swapping the model %s for %s", self.name, revision.settings.path)
            cleanup.pop_all()
        return tenant

    def _replace_tenant(self, tenant: Tenant | None) -> None:
        old, self.tenant = self.tenant, tenant
        if old and old is not tenant:
            self.retired.append(old)
            old.retire()
            self._tally.forget_samples()
        if tenant and self._orders:
            tenant.follow_orders(self._orders)

    def _drain(self) -> None:
        for tenant in list(self.retired):
            dispatcher, is_hot = tenant.dispatcher, self._parts.context.orders.shedding
            # Its peers have let it go, so one that is too large for this board has no route left.
            while dispatcher.waiting and not is_hot and dispatcher.router.home_obstacle():
                job = dispatcher.waiting.popleft()
                if self.tenant:
                    self.tenant.dispatcher.waiting.append(job)
                else:
                    reason = f"the model {self.name!r} has been removed"
                    self._tally.note_failed(reason)
                    job.fail(reason)
            if tenant.is_drained:
                self.retired.remove(tenant)
                tenant.close()
                self._on_change()

    def _reason_for_delay(self) -> str:
        return self.tenants[-1].reason_for_delay() if self.tenants else STILL_LOADING


async def _check_results(old: Tenant, new: Tenant) -> None:
    """A model whose outputs cannot be decoded must not take over from one whose outputs can."""
    if (fault := await _decoding_fault(new)) and not await _decoding_fault(old):
        raise ModelError(f"pictures would get no results: {fault}")


async def _decoding_fault(tenant: Tenant) -> str | None:
    try:
        return await asyncio.to_thread(decoding_fault, await tenant.describe())
    except PlacerdError as error:
        return reason_for(error)
