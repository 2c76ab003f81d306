"""Slows a process from outside, without root, by stopping it for part of each period."""

import contextlib
import threading
import time
from pathlib import Path
from typing import Self

import psutil

# Short against a frame, so that the process seems slow and not jerky.
PERIOD_S = 0.02
# A late wake-up is made up for in the next periods, but only this far.
MAX_DEBT_S = 0.1


class Brake:
    """Lets the attached process run for `speed_ratio` of the time. Leaving always releases it."""

    def __init__(self) -> None:
        self.speed_ratio = 1.0
        self.stopped_s = 0.0
        """For how long a process has been held, in total."""
        self._process: psutil.Process | None = None
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="brake", daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closing.set()
        self._thread.join()

    def attach(self, process: psutil.Process | None) -> None:
        self._process = process

    def _run(self) -> None:
        debt_s = 0.0
        while not self._closing.is_set():
            started_s, ratio, process = time.monotonic(), self.speed_ratio, self._process
            if ratio >= 1 or process is None:
                self._closing.wait(PERIOD_S)
                continue
            held_s = self._hold(process, (1 - ratio) * PERIOD_S + debt_s)
            self._closing.wait(ratio * PERIOD_S + max(0.0, -debt_s))
            debt_s += (1 - ratio) * (time.monotonic() - started_s) - held_s
            debt_s = max(-MAX_DEBT_S, min(debt_s, MAX_DEBT_S))

    def _hold(self, process: psutil.Process, duration_s: float) -> float:
        if duration_s <= 0:
            return 0.0
        started_s = time.monotonic()
        # psutil refuses to signal a stranger that has inherited a dead process's id.
        with contextlib.suppress(psutil.NoSuchProcess):
            try:
                process.suspend()
                self._closing.wait(duration_s)
            finally:
                process.resume()
        held_s = time.monotonic() - started_s
        self.stopped_s += held_s
        return held_s


class BusyClock:
    """For how long a process would have kept a CPU of its own busy."""

    def __init__(self, process: psutil.Process) -> None:
        self.process = process
        self._cpu_s = 0.0
        self._queued_s: dict[str, float] = {}
        self.lap_s()

    def lap_s(self) -> float:
        """Since the previous call; 0 once the process is gone."""
        try:
            times = self.process.cpu_times()
        except psutil.NoSuchProcess:
            return 0.0
        cpu_s, self._cpu_s = times.user + times.system - self._cpu_s, times.user + times.system
        # A busy host makes the process queue for a CPU, time in which its own board would work.
        # Threads queue side by side, so only the longest wait counts.
        before, self._queued_s = self._queued_s, _queued_s_by_thread(self.process.pid)
        waits_s = (now_s - before.get(thread, now_s) for thread, now_s in self._queued_s.items())
        return max(0.0, cpu_s + max(waits_s, default=0.0))


def _queued_s_by_thread(pid: int) -> dict[str, float]:
    queued_s = {}
    with contextlib.suppress(OSError):
        for task in Path(f"/proc/{pid}/task").iterdir():
            with contextlib.suppress(OSError):
                queued_s[task.name] = int((task / "schedstat").read_bytes().split()[1]) / 1e9
    return queued_s
