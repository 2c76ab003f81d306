"""What a worker's parts share: settings, threads, the store, and the line to control."""

import asyncio
import contextlib
import threading
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from queue import SimpleQueue
from typing import Any, TypeVar

from placerd.pipeline.engines.run_watch import RunWatch
from placerd.pipeline.link.peer_links import PeerLinks
from placerd.pipeline.model.errors import ModelError
from placerd.pipeline.model.store import ModelStore
from placerd.pipeline.protocol.messages import Orders, WorkerEvent, WorkerSettings
from placerd.pipeline.runtime.memory_budget import MemoryBudget
from placerd.pipeline.runtime.tally import Tally

T = TypeVar("T")


class Runner:
    """A thread for the frames' path, where an executor's futures would show in the frame rate."""

    def __init__(self, name: str) -> None:
        self._loop = asyncio.get_running_loop()
        self._jobs: SimpleQueue[tuple[Callable[[], Any], Callable[[Any], None]]] = SimpleQueue()
        self._then: Callable[[Any], None] | None = None
        self._thread = threading.Thread(target=self._serve, name=name, daemon=True)
        self._thread.start()

    def run(self, work: Callable[[], T], then: Callable[[T | Exception], None]) -> None:
        """Run `work` on the thread, and `then` back on the loop, with its result or its error."""
        self._jobs.put((work, then))

    async def drained(self) -> None:
        """Wait for all that has been handed over so far."""
        async with self.paused():
            pass

    @contextlib.asynccontextmanager
    async def paused(self) -> AsyncIterator[None]:
        """Wait for all that has been handed over so far, and start nothing more in this block."""
        reached, resumed = asyncio.Event(), threading.Event()
        self.run(lambda: None, lambda _: reached.set())
        self.run(resumed.wait, lambda _: None)
        try:
            await reached.wait()
            yield
        finally:
            resumed.set()

    def give_up(self, thread_id: int, error: Exception) -> None:
        """If that thread is this one, its work will never return: answer for it with `error`."""
        if thread_id == self._thread.ident and (then := self._then):
            then(error)

    def _serve(self) -> None:
        while True:
            self._run_one(*self._jobs.get())

    def _run_one(self, work: Callable[[], object], then: Callable[[object], None]) -> None:
        self._then = then
        try:
            outcome = work()
        except Exception as error:
            # Its traceback and causes would keep the frame's arrays in memory.
            outcome = error.with_traceback(None)
            error.__cause__ = error.__context__ = None
        self._then = None
        self._loop.call_soon_threadsafe(then, outcome)


class WorkerContext:
    """All state lives on the event loop. Threads only turn arguments into a result."""

    def __init__(
        self,
        settings: WorkerSettings,
        links: PeerLinks,
        *,
        emit: Callable[[WorkerEvent], None],
        report_soon: Callable[[], None],
    ) -> None:
        self.settings = settings
        self.links = links
        self.emit = emit
        self.report_soon = report_soon
        self.orders = Orders()
        self.tally = Tally()
        self.memory = MemoryBudget(settings.node)
        self.watch = RunWatch(settings.max_run_s)
        self.store = ModelStore(Path(settings.state_dir) / "models", settings.model_cache_bytes)
        # One frame at a time: ONNX Runtime spreads each over all the cores that it was given.
        self.compute = Runner("compute")
        # Frames that leave whole are encoded here, so as not to queue behind those that stay.
        self.coder = Runner("coder")
        self._loader = ThreadPoolExecutor(1, "loader")
        self._loads = 0

    def check_timeable(self, model_id: str) -> None:
        """Raise ModelError for a model whose timing hung an earlier worker."""
        if reason := self.settings.untimeable.get(model_id):
            raise ModelError(f"cannot time the model: {reason}")

    async def load(self, work: Callable[[], T]) -> T:
        """Run something that may hold Python's lock for long, having warned the other nodes."""
        self._loads += 1
        self.links.set_busy(True)
        try:
            return await asyncio.get_running_loop().run_in_executor(self._loader, work)
        finally:
            self._loads -= 1
            self.links.set_busy(self._loads > 0)


def reason_for(error: Exception) -> str:
    """Short enough for any header."""
    return (str(error) or type(error).__name__)[:2000]
