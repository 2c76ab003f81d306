"""Doing things at a steady rate: on a thread of their own, or inside a quicker loop."""

import logging
import math
import threading
import time
from collections.abc import Callable

log = logging.getLogger(__name__)

_STOP_TIMEOUT_S = 5.0
# A tick that is meant to coincide with a beat may come this much before it.
_EARLY_S = 0.02


class Periodic:
    """Calls `tick(now_s)` at once and then every `period_s`, on the monotonic clock.

    Ticks keep to a grid, so they do not drift. Those that a stall has passed over are counted in
    `overruns` and never made up for. A tick that raises is logged, and the next one runs.
    """

    def __init__(self, name: str, period_s: float, tick: Callable[[float], None]) -> None:
        self.name = name
        self.overruns = 0
        self.last_tick_s = time.monotonic()
        """When a tick last returned. Until the first one does, when the thread was started."""
        self._period_s = period_s
        self._tick = tick
        self._failure: str | None = None
        self._changed = threading.Condition()
        self._woken = self._stopping = False
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)

    @property
    def period_s(self) -> float:
        return self._period_s

    @period_s.setter
    def period_s(self, period_s: float) -> None:
        with self._changed:
            self._period_s = period_s
            self._changed.notify()

    def start(self) -> None:
        self.last_tick_s = time.monotonic()
        self._thread.start()

    def wake(self) -> None:
        """Ask for one extra tick now. The regular ones keep their times."""
        with self._changed:
            self._woken = True
            self._changed.notify()

    def stop(self) -> None:
        """Wait for the tick in progress, unless it is stuck, and start no other."""
        with self._changed:
            self._stopping = True
            self._changed.notify()
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join(_STOP_TIMEOUT_S)
            if self._thread.is_alive():
                log.warning("the %s loop is stuck; stopping without it", self.name)

    def _run(self) -> None:
        slot_s = time.monotonic()
        self._tick_once(slot_s)
        while True:
            slot_s = self._skip_missed(slot_s)
            period_s = self._period_s
            if not self._sleep(slot_s):
                return
            now_s = time.monotonic()
            if self._period_s != period_s:
                slot_s = now_s  # A new grid: its slots before now were never due.
            elif now_s >= slot_s + period_s:
                slot_s += period_s
            self._tick_once(now_s)

    def _skip_missed(self, slot_s: float) -> float:
        """Move from the last slot that was served to the last one that has begun."""
        period_s = self._period_s
        missed = max(0, math.floor((time.monotonic() - slot_s) / period_s))
        self.overruns += missed
        return slot_s + missed * period_s

    def _sleep(self, slot_s: float) -> bool:
        """Wait for the slot after `slot_s`, or for `wake`. False once it is time to stop."""
        with self._changed:
            while not (self._woken or self._stopping):
                remaining_s = slot_s + self._period_s - time.monotonic()
                if remaining_s <= 0:
                    break
                self._changed.wait(remaining_s)
            self._woken = False
            return not self._stopping

    def _tick_once(self, now_s: float) -> None:
        try:
            self._tick(now_s)
        except Exception as error:
            if repr(error) != self._failure:
                log.exception("a tick of the %s loop failed", self.name)
            self._failure = repr(error)
        else:
            self._failure = None
            self.last_tick_s = time.monotonic()


class Cadence:
    """A slower rhythm inside a loop whose ticks are quicker, or irregular."""

    def __init__(self) -> None:
        self._beat_s = -math.inf

    def is_due(self, now_s: float, period_s: float) -> bool:
        """True once per period."""
        late_s = now_s - self._beat_s - period_s
        if late_s < -_EARLY_S:
            return False
        self._beat_s = self._beat_s + period_s if late_s < period_s else now_s
        return True
