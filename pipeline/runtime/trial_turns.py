"""Keeps a board's races and checks from disturbing each other, and the timing of a model."""

import asyncio
import contextlib
import threading
from collections.abc import Iterator


class TrialTurns:
    def __init__(self) -> None:
        self.racing = asyncio.Lock()
        self.checking = asyncio.Lock()
        """Apart from `racing`, since a plan may be waiting for a check."""
        self.stop_race = threading.Event()
        """Set by whoever needs the board. Each race has a new one."""
        self._timings = 0

    @property
    def is_timing(self) -> bool:
        return self._timings > 0

    @contextlib.contextmanager
    def timing(self) -> Iterator[None]:
        """A profile is kept for good, so a race gives way to it, and starts again afterwards."""
        self._timings += 1
        self.stop_race.set()
        try:
            yield
        finally:
            self._timings -= 1
