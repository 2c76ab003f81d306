"""A serving child's link to the control process."""

import asyncio
import ctypes
import itertools
import os
import threading
import time
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from placerd.core.problem import Problem
from placerd.daemon.serving.messages import PageView, ServerOrder, ServerProblems, WantView
from placerd.support.child import Channel, connect_to_parent, volunteer_for_oom_kill
from placerd.web.errors import NotNowError

Settings = TypeVar("Settings")

THREADS = 2
# Viewers share a view of the node for this long, so that many cost it no more than one.
VIEW_LIFETIME_S = 0.9
VIEW_TIMEOUT_S = 3.0
# From glibc's malloc.h.
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_ARENA_MAX = -1, -3, -8


class Parent:
    def __init__(self, channel: Channel) -> None:
        self.order = channel.receive(ServerOrder)
        self._channel = channel
        self._loop = asyncio.get_running_loop()
        self._problems: tuple[Problem, ...] | None = None
        self._viewed_s = -VIEW_LIFETIME_S
        self._viewing = asyncio.Lock()
        self._ordered = asyncio.Event()
        self._tickets = itertools.count(time.monotonic_ns())
        threading.Thread(target=self._listen, name="orders", daemon=True).start()

    def report(self, *problems: Problem) -> None:
        """Replace those that the node's status shows. The first call says that this child runs."""
        if problems != self._problems:
            self._problems = problems
            self._channel.send(ServerProblems(problems))

    async def view(self) -> PageView:
        try:
            async with asyncio.timeout(VIEW_TIMEOUT_S), self._viewing:
                if self._loop.time() - self._viewed_s >= VIEW_LIFETIME_S:
                    await self._ask_for_view()
        except TimeoutError:
            raise NotNowError("the daemon does not answer") from None
        assert self.order.view
        return self.order.view

    async def _ask_for_view(self) -> None:
        ticket = next(self._tickets)
        self._channel.send(WantView(ticket))
        while self.order.view is None or self.order.view.ticket != ticket:
            self._ordered.clear()
            await self._ordered.wait()
        self._viewed_s = self._loop.time()

    def _listen(self) -> None:
        for order in self._channel.messages(ServerOrder):
            self._loop.call_soon_threadsafe(self._take, order)
        os._exit(0)

    def _take(self, order: ServerOrder) -> None:
        self.order = order
        self._ordered.set()


def run_as_child(
    serve: Callable[[Settings, Parent], Coroutine[Any, Any, None]], settings_type: type[Settings]
) -> None:
    channel = connect_to_parent()
    volunteer_for_oom_kill()
    _return_large_blocks()
    settings = channel.receive(settings_type)

    async def start() -> None:
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(THREADS))
        await serve(settings, Parent(channel))

    asyncio.run(start())


def _return_large_blocks() -> None:
    """Left to itself, glibc keeps freed bodies of up to 32 MiB, and more for each thread."""
    limits = {M_MMAP_THRESHOLD: 2 << 20, M_TRIM_THRESHOLD: 8 << 20, M_ARENA_MAX: 1}
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        for option, value in limits.items():
            mallopt(option, value)
