"""Makes the worker rest between frames, where a power cap needs more than the lowest clock."""

import math
import threading
import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

# What may be saved up while idle, in seconds of the allowance.
MAX_SAVED_S = 0.1
# A longer rest would hardly lower a 10 s mean, and the frames would count as stalled.
MAX_REST_S = 8.0


class CpuAllowance:
    """Counts all of the process's CPU time, so frames also pay for loading and for the link."""

    def __init__(self) -> None:
        self.cores: float | None = None
        """How many cores the process may keep busy, on average. None: all."""
        self._changed = threading.Condition()
        self._running = 0
        self._debt_s = self._counted_s = self._used_s = self._ended_s = 0.0

    def limit(self, cores: float | None) -> None:
        with self._changed:
            self._count()
            self.cores = cores
            self._changed.notify_all()

    def run(self, work: Callable[[], T]) -> T:
        """Blocks a thread until its work may start. Work that has started is never held up."""
        with self._changed:
            while self.cores and (rest_s := self._rest_s(self.cores)) > 0:
                self._changed.wait(rest_s)
            self._running += 1
        started_s, used_s = time.monotonic(), time.process_time()
        try:
            return work()
        finally:
            # While a frame waited for a core, something else kept that core busy.
            waited_s = time.monotonic() - started_s - (time.process_time() - used_s)
            with self._changed:
                self._debt_s += max(0.0, waited_s)
                self._running -= 1
                self._ended_s = time.monotonic()
                self._changed.notify_all()

    def _rest_s(self, cores: float) -> float:
        # Frames that start together are paid for together, in one surge.
        if self._running >= math.ceil(cores):
            return MAX_REST_S
        self._count()
        return min(self._debt_s / cores, self._ended_s + MAX_REST_S - self._counted_s)

    def _count(self) -> None:
        now_s, used_s = time.monotonic(), time.process_time()
        cores = self.cores or 0.0
        debt_s = self._debt_s + used_s - self._used_s - cores * (now_s - self._counted_s)
        self._debt_s = min(max(debt_s, -MAX_SAVED_S * cores), MAX_REST_S * cores)
        self._counted_s, self._used_s = now_s, used_s
