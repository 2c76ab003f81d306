"""Fair turns between the models on a board, counted in time and not in frames.

This is start-time fair queuing. Each model has an account of the time for which its jobs have held
a thread, and a free thread serves the account that has had the least. An account cannot save up
while it is idle, so a model that wakes gets the next turn, and then no more than its share.

A guest's account is served only while no other has a job waiting, and only in a free slot. So the
board's own frame waits for no more than the guest's job that is running.
"""

import math
import threading
import time
from collections import deque
from collections.abc import Callable
from queue import SimpleQueue
from typing import Generic, TypeVar

Job = TypeVar("Job")

# For this long after a job of the board's own, guests leave it the threads beyond the slots.
OWN_WORK_EXPECTED_S = 5.0
# The frames of several cameras may come together. A longer spell without a free slot is a backlog.
CROWDED_AFTER_S = 0.2


class Account:
    """One model's or one guest's use of one `FairQueue`."""

    def __init__(self, *, is_guest: bool = False) -> None:
        self.is_guest = is_guest
        self.slots = 1
        """How many of its jobs fill the board."""
        self.is_batched = False
        """Its jobs come in batches, and their outcomes may go back so."""
        self.used_s = 0.0
        self.last_job_s = 0.0


class FairQueue(Generic[Job]):
    """Any thread may put, and any number may serve. One account's jobs start in their order."""

    def __init__(self, clock: Callable[[], float] = time.perf_counter) -> None:
        self._clock = clock
        self._lock = threading.Lock()
        self._waiting: dict[Account, deque[Job]] = {}
        self._tokens: SimpleQueue[None] = SimpleQueue()  # One for each job, for threads to wait on.
        self._parked_tokens = 0  # Of guests' jobs that found no free slot.
        self._front_s = {False: 0.0, True: 0.0}  # By `is_guest`.
        self._running = self._own_jobs = 0
        self._latest_own = Account()
        self._own_ended_s = -math.inf
        self._own_full_s = math.inf  # Since when the board's own jobs have filled its slots.

    def put(self, job: Job, account: Account) -> None:
        with self._lock:
            if account not in self._waiting:
                account.used_s = max(account.used_s, self._front_s[account.is_guest])
                self._waiting[account] = deque()
            self._waiting[account].append(job)
            if not account.is_guest:
                self._own_jobs += 1
                self._latest_own = account
                if self._own_jobs >= account.slots and self._own_full_s == math.inf:
                    self._own_full_s = self._clock()
        self._tokens.put(None)

    def serve_next(self, serve: Callable[[Job, Account], None]) -> None:
        """Wait for a job, and call `serve` with the one whose turn it is, if that may start."""
        self._tokens.get()
        with self._lock:
            if not self._waiting:
                return  # It has been withdrawn.
            account = min(self._waiting, key=lambda account: (account.is_guest, account.used_s))
            if account.is_guest and not self._has_slot_for(account):
                self._parked_tokens += 1
                return
            job = self._waiting[account].popleft()
            if not self._waiting[account]:
                del self._waiting[account]
            self._running += 1
            self._front_s[account.is_guest] = max(self._front_s[account.is_guest], account.used_s)
            # Charged in advance, or a slow model would get every thread that comes free meanwhile.
            advance_s = account.last_job_s
            account.used_s += advance_s
        started_s = self._clock()
        serve(job, account)
        with self._lock:
            now_s = self._clock()
            account.last_job_s = now_s - started_s
            account.used_s += account.last_job_s - advance_s
            self._note_end(account, now_s)

    def waiting_jobs(self, account: Account) -> int:
        return len(self._waiting.get(account, ()))

    def crowds_out(self, guest: Account) -> bool:
        """Whether the board's own jobs have left no slot for longer than a guest should wait."""
        patience_s = CROWDED_AFTER_S + guest.last_job_s + self._latest_own.last_job_s
        return self._clock() - self._own_full_s > patience_s

    def withdraw(self, account: Account) -> list[Job]:
        """Take back a guest's jobs that have not started."""
        with self._lock:
            jobs = list(self._waiting.pop(account, ()))
            self._parked_tokens = min(self._parked_tokens, sum(map(len, self._waiting.values())))
            return jobs

    def _has_slot_for(self, guest: Account) -> bool:
        if not self._own_jobs and self._clock() - self._own_ended_s > OWN_WORK_EXPECTED_S:
            return True
        return self._running < min(guest.slots, self._latest_own.slots)

    def _note_end(self, account: Account, now_s: float) -> None:
        self._running -= 1
        if not account.is_guest:
            self._own_jobs -= 1
            self._own_ended_s = now_s
            if self._own_jobs < self._latest_own.slots:
                self._own_full_s = math.inf
        if self._parked_tokens:
            self._parked_tokens -= 1
            self._tokens.put(None)
