"""Limits on the requests under way, and on the memory that their bodies and replies hold.

A request is charged for the bytes that have arrived, not for those that it announces. When a limit
is reached, callers that have all but stopped sending or reading lose their place first.
"""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Iterator

from placerd.web.errors import NotNowError, TooSlowError

MAX_REQUESTS = 128
MAX_TRANSFER_S = 30.0
# A caller is slow if it has taken longer than this to move its latest step.
SLOW_AFTER_S = 1.0
STEP_BYTES = 64 << 10


class Budget:
    def __init__(self, limit_bytes: int) -> None:
        self._limit_bytes = limit_bytes
        self._shares: set[Share] = set()

    @contextlib.contextmanager
    def admit(self) -> Iterator["Share"]:
        """A place for one request."""
        if len(self._shares) >= MAX_REQUESTS and not self._end_slowest():
            raise NotNowError(f"{MAX_REQUESTS} requests are under way, which is the limit")
        share = Share(self)
        self._shares.add(share)
        try:
            yield share
        finally:
            self._shares.discard(share)

    def make_room(self, share: "Share", size_bytes: int) -> bool:
        """Whether the share may hold this much. One that is alone always may."""
        while others_bytes := sum(each.held_bytes for each in self._shares if each is not share):
            if others_bytes + size_bytes <= self._limit_bytes:
                break
            if not self._end_slowest():
                return False
        return True

    def _end_slowest(self) -> bool:
        slowest = max(self._shares, key=lambda share: share.stalled_s)
        if slowest.stalled_s < SLOW_AFTER_S:
            return False
        slowest.end_transfer()
        self._shares.remove(slowest)
        return True


class Share:
    """One request's part of the budget."""

    def __init__(self, budget: Budget) -> None:
        self.held_bytes = 0
        self._budget = budget
        self._transfer: asyncio.Timeout | None = None
        self._moved_bytes = 0
        self._stepped_s = 0.0

    @property
    def stalled_s(self) -> float:
        return time.monotonic() - self._stepped_s if self._transfer else 0.0

    def grow(self, size_bytes: int) -> None:
        if not self._budget.make_room(self, self.held_bytes + size_bytes):
            raise NotNowError("other requests hold all the memory that is set aside for them")
        self.held_bytes += size_bytes

    def hold_reply(self, size_bytes: int) -> None:
        """In place of the body. A reply has been paid for, so it is never refused."""
        self._budget.make_room(self, size_bytes)
        self.held_bytes = size_bytes

    @contextlib.asynccontextmanager
    async def transferring(self) -> AsyncIterator[None]:
        """For the time in which the request waits for its caller."""
        self._stepped_s = time.monotonic()
        try:
            async with asyncio.timeout(MAX_TRANSFER_S) as self._transfer:
                yield
        except TimeoutError:
            raise TooSlowError(
                f"the body came too slowly: it may take {MAX_TRANSFER_S:g} s, and on a busy node "
                f"must come at {STEP_BYTES >> 10} KiB/s or more"
            ) from None
        finally:
            self._transfer = None

    def note_moved(self, size_bytes: int) -> None:
        self._moved_bytes += size_bytes
        if self._moved_bytes >= STEP_BYTES:
            self._moved_bytes, self._stepped_s = 0, time.monotonic()

    def end_transfer(self) -> None:
        if self._transfer and not self._transfer.expired():
            self._transfer.reschedule(0)
