"""Keeps slow sensors, such as a process or an I²C chip, off the thread that guards the board."""

import threading
import time
from collections.abc import Callable
from typing import Generic, Self, TypeVar

_Value = TypeVar("_Value")
_STALE_AFTER_PERIODS = 3
# A read that is stuck in the kernel cannot be killed, and the guard must start all the same.
FIRST_READ_S = 3.0


class Poller(Generic[_Value]):
    """Calls `read` from a thread of its own every `period_s`. Entry waits a while for the first."""

    def __init__(self, name: str, period_s: float, read: Callable[[], _Value | None]) -> None:
        self._period_s = period_s
        self._read = read
        self._sample: tuple[float, _Value | None] = (0.0, None)
        self._has_read = threading.Event()
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)

    @property
    def latest(self) -> _Value | None:
        """None if the last read failed, or if the one in progress is stuck."""
        read_s, value = self._sample
        return value if time.monotonic() - read_s < _STALE_AFTER_PERIODS * self._period_s else None

    def __enter__(self) -> Self:
        self._thread.start()
        self._has_read.wait(FIRST_READ_S)
        return self

    def __exit__(self, *_: object) -> None:
        self._stopping.set()
        self._thread.join(self._period_s)

    def _run(self) -> None:
        self._poll()
        self._has_read.set()
        while not self._stopping.wait(self._period_s):
            self._poll()

    def _poll(self) -> None:
        value = self._read()
        self._sample = (time.monotonic(), value)
