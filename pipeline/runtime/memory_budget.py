"""Shares out the memory that a worker has left for frames.

The *room* is what the board and its control groups would leave free if no frame were held. Frames
that wait or are under way may fill a quarter of it, and results that are not yet sent another
quarter. The rest is for *work*: decoding, running and packing a frame, and building a stage.
"""

import contextlib
import gc
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Protocol
from weakref import WeakSet

from placerd.core.errors import PlacerdError
from placerd.pipeline.engines.memory import RESERVE_BYTES, available_bytes
from placerd.pipeline.engines.stages import StageCache, return_free_memory

QUEUE_SHARE = 0.25
# This much always fits in the reserve, so ordinary frames are served however tight memory is.
SMALL_BYTES = RESERVE_BYTES // 4
MEASURE_PERIOD_S = 1.0

_ALWAYS_FITS = contextlib.nullcontext()


class NoRoomError(PlacerdError):
    """A frame needs more memory than the node has free."""

    def __init__(self, node: str, *, needed_bytes: int, free_bytes: int, held_bytes: int) -> None:
        super().__init__(
            f"the frame needs about {needed_bytes / 1e6:.0f} MB of memory, and {node} has "
            f"{max(0, free_bytes) / 1e6:.0f} MB free for it. Send a smaller one, or give placerd "
            "more memory"
        )
        self.missing_bytes = needed_bytes - free_bytes
        self.held_bytes = held_bytes
        """What all frames held at the time."""


class Builder(Protocol):
    @property
    def unbuilt_bytes(self) -> int:
        """What the stages that it is about to build will take. It still shows as free."""


class MemoryBudget:
    """Frames are counted on the event loop; any thread may do work."""

    def __init__(self, node: str) -> None:
        self.held_bytes = 0
        """The frames that have been let in, and are not yet answered."""
        self.arriving_bytes = 0
        """The part of that which is still being received, and so may not show as used yet."""
        self.caches: WeakSet[StageCache] = WeakSet()
        self.builders: WeakSet[Builder] = WeakSet()
        self._node = node
        self._working_bytes = 0
        self._work_ended = threading.Condition()
        self._room_bytes = 0
        self._stale_s = self._trim_s = 0.0

    @property
    def room_bytes(self) -> int:
        if time.monotonic() > self._stale_s:
            self._measure_free()
        return self._room_bytes

    @property
    def queue_limit_bytes(self) -> int:
        """For the frames that are held, and separately for the results that are not yet sent."""
        return max(SMALL_BYTES, int(QUEUE_SHARE * self.room_bytes))

    @property
    def ample_bytes(self) -> int:
        """Work of this size fits so easily that a rough upper bound on it will do."""
        return max(SMALL_BYTES, (self._room_bytes - self.held_bytes) // 8)

    def is_over_limit(self, queued_bytes: float) -> bool:
        return queued_bytes > SMALL_BYTES and queued_bytes > self.queue_limit_bytes

    def admits(self, body_bytes: int, *, run_bytes: int = 0) -> bool:
        """Whether a frame may be received now. Raises NoRoomError if waiting would not help.

        `run_bytes` is what running it here is known to take. A frame that is larger than the
        limit on the queue gets in when it is alone.
        """
        held_bytes, needed_bytes = self.held_bytes + body_bytes, body_bytes + run_bytes
        if max(held_bytes, run_bytes) <= SMALL_BYTES:
            return True
        room_bytes = self.room_bytes
        if held_bytes <= self.queue_limit_bytes and (
            held_bytes + run_bytes + self._working_bytes <= room_bytes
        ):
            return True
        if self.held_bytes or self._working_bytes:
            # The measured room is too low by at most what is being worked on.
            most_bytes = room_bytes + self._working_bytes + self._spare_bytes
            if needed_bytes > 2 * max(most_bytes, SMALL_BYTES):
                raise self._no_room(needed_bytes, room_bytes)
            return False
        self.require(needed_bytes)
        return True

    def working(self, size_bytes: int, *, insist: bool = False) -> AbstractContextManager[None]:
        """Set memory aside for a `with` block, waiting for other threads' work if need be.

        Raises NoRoomError if it does not fit even then, unless `insist`. Do not nest these blocks.
        """
        return _ALWAYS_FITS if size_bytes <= SMALL_BYTES else self._set_aside(size_bytes, insist)

    @contextlib.contextmanager
    def _set_aside(self, size_bytes: int, insist: bool) -> Iterator[None]:
        with self._work_ended:
            self._work_ended.wait_for(
                lambda: not self._working_bytes or self._fits(self._working_bytes + size_bytes)
            )
            self._working_bytes += size_bytes
            is_alone = self._working_bytes == size_bytes
        try:
            if is_alone and not insist:
                self.require(size_bytes)
            yield
        finally:
            if not self._is_ample(size_bytes):
                # Otherwise glibc keeps it for this thread, and it would count as used.
                return_free_memory()
                self._stale_s = 0.0
            with self._work_ended:
                self._working_bytes -= size_bytes
                self._work_ended.notify_all()

    def require(self, size_bytes: int) -> None:
        """Free what can be freed until this much fits, or raise NoRoomError."""
        if size_bytes <= SMALL_BYTES or self._fits(size_bytes):
            return
        gc.collect()
        return_free_memory()
        free_bytes = self._measure_free()
        if free_bytes < size_bytes <= free_bytes + self._spare_bytes:
            for cache in list(self.caches):
                cache.trim(wanted_bytes=size_bytes)
            free_bytes = self._measure_free()
        if size_bytes > free_bytes:
            raise self._no_room(size_bytes, free_bytes)

    def tick(self, now_s: float) -> None:
        """Let spare stages go as memory gets short, whoever is taking it."""
        if now_s > self._trim_s:
            self._trim_s = now_s + MEASURE_PERIOD_S
            for cache in list(self.caches):
                cache.trim()

    @property
    def _spare_bytes(self) -> int:
        return sum(cache.droppable_bytes for cache in list(self.caches))

    def _is_ample(self, size_bytes: int) -> bool:
        """Whether it fits with so much to spare that a figure a second old will do."""
        return 2 * size_bytes <= self.room_bytes - self.held_bytes

    def _fits(self, size_bytes: int) -> bool:
        return self._is_ample(size_bytes) or size_bytes <= self._measure_free()

    def _no_room(self, needed_bytes: int, free_bytes: int) -> NoRoomError:
        return NoRoomError(
            self._node, needed_bytes=needed_bytes, free_bytes=free_bytes, held_bytes=self.held_bytes
        )

    def _measure_free(self) -> int:
        left_bytes = available_bytes()
        free_bytes = max(left_bytes - RESERVE_BYTES, left_bytes // 2) - self.arriving_bytes
        self._room_bytes = free_bytes + self.held_bytes
        self._stale_s = time.monotonic() + MEASURE_PERIOD_S
        return free_bytes
