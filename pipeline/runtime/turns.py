"""Fair turns between the models on a board, counted in time and not in frames.

This is start-time fair queuing. Each model has an account of the time for which its jobs have held
a thread, and a free thread serves the account that has had the least. An account cannot save up
while it is idle, so a model that wakes gets the next turn, and then no more than its share.
"""

import threading
import time
from collections import deque
from collections.abc import Callable
from queue import SimpleQueue
from typing import Generic, TypeVar

Job = TypeVar("Job")


class Account:
    """One model's use of one `FairQueue`."""

    def __init__(self) -> None:
        self.used_s = 0.0
        self.last_job_s = 0.0


class FairQueue(Generic[Job]):
    """Any thread may put, and any number may serve. One account's jobs start in their order."""

    def __init__(self, clock: Callable[[], float] = time.perf_counter) -> None:
        self._clock = clock
        self._lock = threading.Lock()
        self._waiting: dict[Account, deque[Job]] = {}
        self._tokens: SimpleQueue[None] = SimpleQueue()  # One for each job, for threads to wait on.
        self._front_s = 0.0

    def put(self, job: Job, account: Account) -> None:
        with self._lock:
            if account not in self._waiting:
                account.used_s = max(account.used_s, self._front_s)
                self._waiting[account] = deque()
            self._waiting[account].append(job)
        self._tokens.put(None)

    def serve_next(self, serve: Callable[[Job], None]) -> None:
        """Wait for a job, and call `serve` with the one whose turn it is."""
        self._tokens.get()
        with self._lock:
            account = min(self._waiting, key=lambda account: account.used_s)
            job = self._waiting[account].popleft()
            if not self._waiting[account]:
                del self._waiting[account]
            self._front_s = max(self._front_s, account.used_s)
            # Charged in advance, or a slow model would get every thread that comes free meanwhile.
            advance_s = account.last_job_s
            account.used_s += advance_s
        started_s = self._clock()
        serve(job)
        with self._lock:
            account.last_job_s = self._clock() - started_s
            account.used_s += account.last_job_s - advance_s
