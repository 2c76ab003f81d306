"""The threads on which frames are computed, and how the board's time is divided between them."""

import asyncio
import contextlib
import threading
import time
from collections import deque
from collections.abc import AsyncIterator, Callable
from typing import Any, Self, TypeVar

from placerd.pipeline.runtime.batching import BATCH_S
from placerd.pipeline.runtime.cpu_allowance import CpuAllowance
from placerd.pipeline.runtime.turns import Account, FairQueue

T = TypeVar("T")

_Job = tuple[Callable[[], Any], Callable[[Any], None]]


class ThreadPool:
    """Threads for the frames' path, where an executor's futures would show in the frame rate."""

    def __init__(self, name: str, allowance: CpuAllowance | None = None) -> None:
        self._name = name
        self._allowance = allowance or CpuAllowance()
        self._loop = asyncio.get_running_loop()
        self._jobs: FairQueue[_Job] = FairQueue()
        self._common = Account()
        self._then_by_thread: dict[int, Callable[[Any], None]] = {}
        self._size = self._unfinished = 0
        self._outcomes: deque[tuple[Callable[[Any], None], object]] = deque()
        self._batch_timer: asyncio.TimerHandle | None = None
        self._put_off: list[tuple[_Job, Account | None]] | None = None
        self._pausing, self._is_idle = asyncio.Lock(), asyncio.Event()
        self.grow_to(1)

    @property
    def is_idle(self) -> bool:
        return not self._unfinished

    def grow_to(self, size: int) -> None:
        while self._size < size:
            self._size += 1
            threading.Thread(target=self._serve, name=self._name, daemon=True).start()

    def run(
        self,
        work: Callable[[], T],
        then: Callable[[T | Exception], None],
        account: Account | None = None,
    ) -> None:
        """Run `work` on a thread, and `then` back on the loop, with its result or its error.

        Accounts that have work waiting get equal time on the threads, and guests' get what is left.
        """
        if self._put_off is not None:
            self._put_off.append(((work, then), account))
            return
        self._unfinished += 1
        self._jobs.put((work, then), account or self._common)
        if account and not self._batch_timer and self._can_hold_back(account):
            self._batch_timer = self._loop.call_later(BATCH_S, self._take_outcomes)

    def run_here(self, work: Callable[[], T], then: Callable[[T | Exception], None]) -> None:
        """As `run`, for work that takes less time than waking a thread would."""
        try:
            outcome: T | Exception = work()
        except Exception as error:
            outcome = error.with_traceback(None)
        self._loop.call_soon(then, outcome)

    def crowds_out(self, guest: Account) -> bool:
        return self._jobs.crowds_out(guest)

    def withdraw(self, guest: Account, error: Exception) -> None:
        """Answer a guest's work that has not started with `error`."""
        for _, then in self._jobs.withdraw(guest):
            self._finish(then, error)

    async def drained(self) -> None:
        """Wait for all that has been handed over so far."""
        async with self.paused():
            pass

    @contextlib.asynccontextmanager
    async def paused(self) -> AsyncIterator[None]:
        """Wait for all that has been handed over so far, and start nothing more in this block."""
        async with self._pausing:
            put_off = self._put_off = []
            try:
                self._is_idle.clear()
                if self._unfinished:
                    await self._is_idle.wait()
                yield
            finally:
                self._put_off = None
                for job, account in put_off:
                    self.run(*job, account)

    def give_up(self, thread_id: int, error: Exception) -> None:
        """If that thread is one of these, its work will never return: answer with `error`."""
        if then := self._then_by_thread.get(thread_id):
            then(error)

    def _serve(self) -> None:
        while True:
            self._jobs.serve_next(self._run_one)

    def _run_one(self, job: _Job, account: Account) -> None:
        work, then = job
        self._then_by_thread[threading.get_ident()] = then
        try:
            outcome = self._allowance.run(work) if self._allowance.cores else work()
        except Exception as error:
            # Its traceback and causes would keep the frame's arrays in memory.
            outcome = error.with_traceback(None)
            error.__cause__ = error.__context__ = None
        del self._then_by_thread[threading.get_ident()]
        self._outcomes.append((then, outcome))
        if not (self._batch_timer and self._can_hold_back(account)):
            self._loop.call_soon_threadsafe(self._take_outcomes)

    def _can_hold_back(self, account: Account) -> bool:
        """Whether its outcomes may wait for each other, since its threads will not run dry."""
        return account.is_batched and self._jobs.waiting_jobs(account) > account.slots

    def _take_outcomes(self) -> None:
        if self._batch_timer:
            self._batch_timer.cancel()
            self._batch_timer = None
        while self._outcomes:
            self._finish(*self._outcomes.popleft())

    def _finish(self, then: Callable[[object], None], outcome: object) -> None:
        self._unfinished -= 1
        if not self._unfinished:
            self._is_idle.set()
        then(outcome)


class SharedClock:
    """Runs at 1/n of real time while n frames are being worked on."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._frames = 0
        self._shared_s = self._real_s = 0.0

    def read(self, *, joining: int) -> tuple[float, float]:
        """This clock and the real one, as frames join or, if that is negative, leave."""
        with self._lock:
            now_s = time.perf_counter()
            if self._frames:
                self._shared_s += (now_s - self._real_s) / self._frames
            self._real_s = now_s
            self._frames += joining
            return self._shared_s, now_s


class Stopwatch:
    """Adds up the `with` blocks in which one frame is worked on."""

    def __init__(self, clock: SharedClock) -> None:
        self.wall_s = 0.0
        self.share_s = 0.0
        """The same time, with each moment divided between the frames that shared it."""
        self._clock = clock

    def __enter__(self) -> Self:
        self._started_s = self._clock.read(joining=1)
        return self

    def __exit__(self, *_: object) -> None:
        shared_s, real_s = self._clock.read(joining=-1)
        self.share_s += shared_s - self._started_s[0]
        self.wall_s += real_s - self._started_s[1]
