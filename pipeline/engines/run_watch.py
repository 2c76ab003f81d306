"""Ends runs that go on for too long, or that keep taking memory.

A run only signs in and out. The clocks are read by `RunWatch.tick`, so that a frame costs no
system call.
"""

import threading
import time
from collections.abc import Callable
from typing import Self

from placerd.pipeline.engines.memory import RESERVE_BYTES, available_bytes
from placerd.pipeline.model.errors import ModelError

# `max_run_s: auto` counts time in which the worker had a CPU, as it may not on a busy board.
# A Pi's lowest clock is a quarter of its highest, which leaves a margin of over ten.
AUTO_CPU_RATIO = 50
MIN_AUTO_CPU_S = 10.0
# A run that waits for an accelerator uses no CPU time, so it also ends after this many times that.
AUTO_WALL_RATIO = 4
# An engine can be interrupted only between operators.
STUCK_AFTER_S = 3.0
# A longer gap between ticks means that the whole process stood still, which is not the run's doing.
MAX_TICK_S = 1.0
# A run's memory is watched once it has taken this many times its usual time.
OVERDUE_RATIO = 3


class RunEndedError(ModelError):
    """A run was ended before it had a result."""


class Run:
    """One use of a model on the calling thread, as a `with` block. Give it to the engine."""

    def __init__(
        self, watch: "RunWatch", *, usual_s: float, model_id: str, is_frame: bool = True
    ) -> None:
        self.model_id = model_id
        self.is_frame = is_frame
        self.thread_id = threading.get_ident()
        self.reason: str | None = None
        """Why it was told to end."""
        self._watch = watch
        self._interrupt: Callable[[], None] | None = None
        self._interrupting = threading.Lock()
        self._usual_s = usual_s
        self._wall_s = self._cpu_s = self._ended_at_s = 0.0
        self._was_seen = False
        self._first_available_bytes: int | None = None

    def __enter__(self) -> Self:
        self._watch.runs.add(self)
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        self._watch.runs.discard(self)
        if failure and self.reason:
            raise RunEndedError(self.reason) from None

    @property
    def is_stuck(self) -> bool:
        """It was told to end, and has not."""
        return bool(self.reason) and self._wall_s - self._ended_at_s > STUCK_AFTER_S

    def interrupt_with(self, interrupt: Callable[[], None] | None) -> None:
        """For the engine, to say how another thread can end its work."""
        with self._interrupting:
            self._interrupt = interrupt

    def check(self, elapsed_s: float, cpu_s: float, max_run_s: float | None) -> None:
        """Note that time has passed, and end the run if it is over a limit."""
        if not self._was_seen:
            self._was_seen = True
            return
        self._wall_s += elapsed_s
        self._cpu_s += cpu_s
        if not self.reason:
            self.reason, self._ended_at_s = self._reason_to_end(max_run_s), self._wall_s
        # Again at each tick, in case the engine had not begun.
        with self._interrupting:
            if self.reason and self._interrupt:
                self._interrupt()

    def _reason_to_end(self, max_run_s: float | None) -> str | None:
        if self._is_too_long(max_run_s):
            limit = "auto" if max_run_s is None else f"{max_run_s:g}"
            return (
                f"the run was ended after {self._wall_s:.1f} s, by pipeline.max_run_s: {limit}. "
                "If the model really takes so long, raise that"
            )
        if self._wall_s > OVERDUE_RATIO * self._usual_s and self._is_using_up_memory():
            return "the run was ended because it was using up the node's memory"
        return None

    def _is_too_long(self, max_run_s: float | None) -> bool:
        auto_s = max(MIN_AUTO_CPU_S, AUTO_CPU_RATIO * self._usual_s)
        past_auto = self._cpu_s > auto_s or self._wall_s > AUTO_WALL_RATIO * auto_s
        if max_run_s is None:
            return past_auto
        # A tight limit on frames must not cost the node its model, over one slow first run.
        return self._wall_s > max_run_s and (self.is_frame or past_auto)

    def _is_using_up_memory(self) -> bool:
        left_bytes = available_bytes()
        self._first_available_bytes = self._first_available_bytes or left_bytes
        return left_bytes < min(2 * RESERVE_BYTES, self._first_available_bytes // 2)


class RunWatch:
    """The runs in progress. `max_run_s=None` is auto."""

    def __init__(self, max_run_s: float | None = None) -> None:
        self.runs: set[Run] = set()
        self._max_run_s = max_run_s
        self._ticked_s, self._cpu_s = time.monotonic(), time.process_time()

    def tick(self, now_s: float) -> Run | None:
        """Call several times a second. Returns a run that only the process's exit will end."""
        elapsed_s, self._ticked_s = min(now_s - self._ticked_s, MAX_TICK_S), now_s
        cpu_before_s, self._cpu_s = self._cpu_s, time.process_time()
        runs = self.runs.copy()
        for run in runs:
            run.check(elapsed_s, min(elapsed_s, self._cpu_s - cpu_before_s), self._max_run_s)
        return next((run for run in runs if run.is_stuck), None)
