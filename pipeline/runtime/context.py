"""What a worker's parts share: settings, threads, the store, and the line to control."""

import asyncio
import gc
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from placerd.pipeline.engines.run_watch import RunWatch
from placerd.pipeline.engines.stages import return_free_memory
from placerd.pipeline.link.peer_links import PeerLinks
from placerd.pipeline.model.errors import ModelError
from placerd.pipeline.model.store import ModelStore
from placerd.pipeline.protocol.messages import Orders, RunSettings, WorkerEvent, WorkerSettings
from placerd.pipeline.runtime.cpu_allowance import CpuAllowance
from placerd.pipeline.runtime.memory_budget import MemoryBudget
from placerd.pipeline.runtime.pool import SharedClock, ThreadPool
from placerd.pipeline.runtime.tally import BoardTally
from placerd.pipeline.runtime.trial_turns import TrialTurns

T = TypeVar("T")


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
        self.tally = BoardTally()
        self.memory = MemoryBudget(settings.node)
        self.watches: dict[float | None, RunWatch] = {}
        self.guest_timings = RunWatch(settings.max_run_s)
        self.store = ModelStore(Path(settings.state_dir) / "models", settings.model_cache_bytes)
        self.trials = TrialTurns()
        self.clock = SharedClock()
        self.allowance = CpuAllowance()
        self.compute = ThreadPool("compute", self.allowance)
        # Frames that leave whole are encoded here, so as not to queue behind those that stay.
        self.coder = ThreadPool("coder", self.allowance)
        self.loading = asyncio.Lock()
        """Models load one at a time: each sees the memory left, and a crash has one cause."""
        self._loader = ThreadPoolExecutor(1, "loader")
        self._loads = 0

    def watch(self, settings: RunSettings) -> RunWatch:
        """What ends a model's runs at its own limit."""
        return self.watches.setdefault(settings.max_run_s, RunWatch(settings.max_run_s))

    def check_timeable(self, model_id: str, *, is_guest: bool = False) -> None:
        """Raise ModelError for a model whose timing hung an earlier worker."""
        guests = self.settings.untimeable_guests if is_guest else {}
        if reason := self.settings.untimeable.get(model_id) or guests.get(model_id):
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

    async def load_alone(self, work: Callable[[], T]) -> T:
        """Like `load`, for a timing, which no race may disturb."""
        with self.trials.timing():
            return await self.load(work)

    def free_memory_soon(self) -> None:
        """A model has been let go. Its parts refer to each other, so only a collection frees it."""

        def free() -> None:
            gc.collect()
            return_free_memory()

        # Behind any build that the model had begun, and off the loop: ending a session takes time.
        asyncio.get_running_loop().call_soon(self._loader.submit, free)


def reason_for(error: Exception) -> str:
    """Short enough for any header."""
    return (str(error) or type(error).__name__)[:2000]
