"""How busy the CPUs are and how much memory is free."""

import contextlib
import math
from collections.abc import Iterator
from pathlib import Path

import psutil

from placerd.support import sysfs

# The kernel counts CPU time in hundredths of a second, so a shorter look would be mostly noise.
_MIN_INTERVAL_S = 0.25
_UNREADABLE = (OSError, ValueError, LookupError, TypeError)


class Usage:
    """From `<root>/proc` where that has the files, otherwise from this machine's."""

    def __init__(self, root: Path) -> None:
        self.load_ratio = 0.0
        self.memory_available_bytes = 0
        self._proc = root / "proc"
        self._updated_s = -math.inf
        self._cpu_s: tuple[float, float] | None = None

    def update(self, now_s: float) -> None:
        """Keeps the last figures if there are no new ones."""
        if now_s - self._updated_s < _MIN_INTERVAL_S:
            return
        self._updated_s = now_s
        with contextlib.suppress(*_UNREADABLE), self._psutil_reading("stat"):
            self._update_load()
        with contextlib.suppress(*_UNREADABLE), self._psutil_reading("meminfo"):
            self.memory_available_bytes = max(0, psutil.virtual_memory().available)

    def _update_load(self) -> None:
        times = psutil.cpu_times()
        # Time that a hypervisor stole, like time spent waiting, heats nothing here.
        busy_s = times.user + times.nice + times.system + times.irq + times.softirq
        total_s = busy_s + times.idle + times.iowait + getattr(times, "steal", 0.0)
        last, self._cpu_s = self._cpu_s, (busy_s, total_s)
        if last and total_s > last[1]:
            self.load_ratio = min(1.0, max(0.0, (busy_s - last[0]) / (total_s - last[1])))

    @contextlib.contextmanager
    def _psutil_reading(self, name: str) -> Iterator[None]:
        """psutil's only way to be pointed elsewhere is a global, so it is put back at once."""
        usual = psutil.PROCFS_PATH
        if sysfs.read_text(self._proc / name):
            psutil.PROCFS_PATH = str(self._proc)
        try:
            yield
        finally:
            psutil.PROCFS_PATH = usual
