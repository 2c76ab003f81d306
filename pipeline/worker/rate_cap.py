"""Holds one model's frames to its `max_fps`."""

import asyncio
import math
from collections.abc import Callable

# Timers fire late. Making up for this much keeps the mean at a high rate.
CATCH_UP_S = 0.02


class RateCap:
    """Calls `on_due` when a frame that it has held back may start."""

    def __init__(self, max_fps: Callable[[], float | None], *, on_due: Callable[[], None]) -> None:
        self._max_fps = max_fps
        self._on_due = on_due
        self._loop = asyncio.get_running_loop()
        self._last_s = -math.inf
        """When the latest frame was due."""
        self._timer: asyncio.TimerHandle | None = None

    @property
    def due_s(self) -> float:
        """The earliest start of the next frame, on the monotonic clock."""
        max_fps = self._max_fps()
        return self._last_s + 1 / max_fps if max_fps else -math.inf

    @property
    def is_holding(self) -> bool:
        return self._loop.time() < self.due_s

    def holds_back(self) -> bool:
        """Whether a frame that wants to start now has to wait for `on_due`."""
        if not self.is_holding:
            return False
        if self._timer is None or self._timer.when() != self.due_s:
            if self._timer:
                self._timer.cancel()
            self._timer = self._loop.call_at(self.due_s, self._ring)
        return True

    def note_start(self, now_s: float, arrived_s: float) -> float:
        """Returns for how long the frame has waited, if the cap was what it waited for."""
        due_s = self.due_s
        self._last_s = max(due_s, now_s - CATCH_UP_S)
        return now_s - arrived_s if arrived_s < due_s == self._last_s else 0.0

    def _ring(self) -> None:
        self._timer = None
        self._on_due()
