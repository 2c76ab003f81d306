"""The worker process: runs blocks and moves tensors, as its control process orders."""

import asyncio
import contextlib
import gc
import logging
import os
import threading
import time
from typing import Any, NoReturn

from msgspec.structs import replace

from placerd.core.observation import Link
from placerd.pipeline.engines.run_watch import Run, RunEndedError
from placerd.pipeline.link.link import PeerLink
from placerd.pipeline.link.peer_links import PeerLinks
from placerd.pipeline.protocol.link_messages import Chunk, ModelOffer, Payload, Work, WorkResult
from placerd.pipeline.protocol.messages import Orders, RunStuck, WorkerSettings
from placerd.pipeline.runtime.context import WorkerContext
from placerd.pipeline.worker.head import HeadWorker
from placerd.pipeline.worker.serving import PeerService
from placerd.support.child import Channel, connect_to_parent

log = logging.getLogger(__name__)

TICK_S = 0.25
# For a stuck frame's error to leave, before the worker exits.
LAST_WORDS_S = 0.5


class Worker:
    def __init__(self, settings: WorkerSettings, channel: Channel) -> None:
        self._settings = settings
        self._channel = channel
        self._loop = asyncio.get_running_loop()
        self._report_due, self._has_orders = asyncio.Event(), asyncio.Event()
        self._peer_links = PeerLinks(
            settings,
            on_change=self._on_link_changed,
            on_payload=self._on_payload,
            admits=self._admits,
        )
        self._context = WorkerContext(
            settings, self._peer_links, emit=channel.send, report_soon=self._report_due.set
        )
        # Until it is loaded again, the stored copy may be all that is left of a model in service.
        self._context.store.own_only([each.model_id for each in settings.revisions.values()])
        self._head = HeadWorker(self._context)
        self._service = PeerService(self._context)

    async def run(self) -> None:
        threading.Thread(target=self._take_orders, name="orders", daemon=True).start()
        await asyncio.gather(
            self._tick(), self._report(), self._peer_links.listen(), self._take_clients()
        )

    async def _take_clients(self) -> None:
        await self._has_orders.wait()  # They name the models.
        if self._settings.client_fd is not None:
            await self._head.listener.listen(self._settings.client_fd)

    def _take_orders(self) -> None:
        try:
            for orders in self._channel.messages(Orders):
                self._loop.call_soon_threadsafe(self._follow, orders)
        except Exception as error:
            _die(error)
        os._exit(0)

    def _follow(self, orders: Orders) -> None:
        self._context.orders = orders
        self._context.allowance.limit(orders.allowed_cores)
        if orders.cluster_keys:
            self._peer_links.use_keys(orders.cluster_keys)
        addresses = {n: at for n, at in orders.addresses.items() if n != self._settings.node}
        self._peer_links.connect(addresses, probed=orders.leased)
        self._head.follow_orders()
        self._service.follow_orders()
        self._has_orders.set()

    def _on_link_changed(self, link: PeerLink) -> None:
        if link.dialled:
            self._head.on_link_changed(link)
            self._service.on_link_changed(link)
            self._report_due.set()

    def _admits(self, link: PeerLink, frame: Work | WorkResult, body_bytes: int) -> bool:
        if isinstance(frame, Work):
            return self._service.admits_work(link, frame, body_bytes)
        return link.dialled and self._head.admits_result(link, frame, body_bytes)

    def _on_payload(self, link: PeerLink, payload: Payload, body: memoryview) -> None:
        match payload:
            case Work():
                self._service.on_work(link, payload, body)
            case ModelOffer():
                self._service.on_offer(link, payload)
            case Chunk():
                self._service.on_chunk(link, payload, body)
            case _ if link.dialled:
                self._head.on_payload(link, payload, body)

    async def _tick(self) -> None:
        while True:
            due_s = time.monotonic() + TICK_S
            await asyncio.sleep(TICK_S)
            now_s = time.monotonic()
            self._peer_links.tick(now_s, stall_s=now_s - due_s if now_s - due_s > TICK_S else 0.0)
            self._head.tick(now_s)
            self._service.tick()
            self._context.memory.tick(now_s)
            for watch in (*self._context.watches.values(), self._context.guest_timings):
                if stuck := watch.tick(now_s):
                    await self._exit_to_end(stuck)

    async def _exit_to_end(self, run: Run) -> NoReturn:
        """No thread can be killed. The run's frame fails; clients send the others again."""
        assert run.reason
        log.error("restarting the worker, because a run will not end: %s", run.reason)
        is_guest = run in self._context.guest_timings.runs
        self._channel.send(RunStuck(run.reason, None if run.is_frame else run.model_id, is_guest))
        for pool in (self._context.compute, self._context.coder):
            pool.give_up(run.thread_id, RunEndedError(run.reason))
        self._report_due.set()
        await asyncio.sleep(LAST_WORDS_S)
        os._exit(1)

    async def _report(self) -> None:
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(self._settings.report_period_s):
                    await self._report_due.wait()
            self._report_due.clear()
            report = replace(
                self._context.tally.take(),
                models=self._head.take_reports(),
                served=self._service.statuses,
                head_silent_s=self._service.head_silent_s,
                links=self._links(),
                link_errors=self._peer_links.link_errors(),
                serving_frames=self._service.queued_frames,
            )
            self._channel.send(report)

    def _links(self) -> tuple[Link, ...]:
        alive = {name: link for name, link in self._peer_links.dialled.items() if link.alive}
        ours = [path for link in alive.values() if (path := link.measured)]
        nodes = {self._settings.node, *alive}
        theirs = [path for path in self._head.peers_links if {path.sender, path.receiver} <= nodes]
        return (*ours, *theirs)


def _die(error: object) -> NoReturn:
    """A bug may have dropped a frame. After a restart, clients send theirs again."""
    cause = error if isinstance(error, BaseException) else None
    log.critical("the worker failed: %s", error, exc_info=cause)
    os._exit(1)


def _on_loop_error(_loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    _die(context.get("exception") or context["message"])


def _watched_task(loop: asyncio.AbstractEventLoop, work: Any, **options: Any) -> asyncio.Task[Any]:
    """A task whose failure is fatal at once, although nothing awaits it."""
    task = asyncio.Task(work, loop=loop, **options)
    task.add_done_callback(lambda done: done.cancelled() or done.result())
    return task


async def _serve(channel: Channel) -> None:
    loop = asyncio.get_running_loop()
    loop.set_exception_handler(_on_loop_error)
    loop.set_task_factory(_watched_task)
    try:
        worker = Worker(channel.receive(WorkerSettings), channel)
        gc.freeze()  # Or each full collection walks every imported module, while frames wait.
        await worker.run()
    except EOFError:
        return
    except Exception as error:
        _die(error)


if __name__ == "__main__":
    asyncio.run(_serve(connect_to_parent()))
