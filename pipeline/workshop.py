"""What a worker's parts share: settings, threads, the store, and the line to control."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from placerd.pipeline.messages import Orders, WorkerEvent, WorkerSettings
from placerd.pipeline.network import Network
from placerd.pipeline.store import ModelStore
from placerd.pipeline.tally import Tally

T = TypeVar("T")


class Workshop:
    """All state lives on the event loop. Threads only turn arguments into a result."""

    def __init__(
        self,
        settings: WorkerSettings,
        network: Network,
        *,
        emit: Callable[[WorkerEvent], None],
        report_soon: Callable[[], None],
    ) -> None:
        self.settings = settings
        self.network = network
        self.emit = emit
        self.report_soon = report_soon
        self.orders = Orders()
        self.tally = Tally()
        self.store = ModelStore(Path(settings.state_dir) / "models", settings.model_cache_bytes)
        # One frame at a time: ONNX Runtime spreads each over all the cores that it was given.
        self.compute = ThreadPoolExecutor(1, "compute")
        # Frames that leave whole are encoded here, so as not to queue behind those that stay.
        self.coder = ThreadPoolExecutor(1, "coder")
        self._loader = ThreadPoolExecutor(1, "loader")
        self._loads = 0

    async def load(self, work: Callable[[], T]) -> T:
        """Run something that may hold Python's lock for long, having warned the other nodes."""
        self._loads += 1
        self.network.set_busy(True)
        try:
            return await asyncio.get_running_loop().run_in_executor(self._loader, work)
        finally:
            self._loads -= 1
            self.network.set_busy(self._loads > 0)


def run_then(
    executor: ThreadPoolExecutor, work: Callable[[], T], then: Callable[[T | Exception], None]
) -> None:
    """Run `work` on a thread, and `then` back on the loop, with its result or its error."""
    loop = asyncio.get_running_loop()

    def run() -> None:
        try:
            outcome: T | Exception = work()
        except Exception as error:
            outcome = error
        loop.call_soon_threadsafe(then, outcome)

    executor.submit(run)


def reason_for(error: Exception) -> str:
    """Short enough for any header."""
    return (str(error) or type(error).__name__)[:2000]
