"""Stopping in good order, whichever signal asks for it."""

import signal
from typing import Self


class Interruption:
    """While entered, SIGTERM and SIGHUP act like Ctrl-C."""

    def __init__(self) -> None:
        self.asked = False
        self._deferred = False

    def __enter__(self) -> Self:
        numbers = [signal.SIGINT, signal.SIGTERM]
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # As under nohup.
            numbers.append(signal.SIGHUP)
        self._before = {number: signal.signal(number, self._handle) for number in numbers}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._before.items():
            signal.signal(number, handler)

    def defer(self) -> None:
        """From now on the first signal only sets `asked`. A second one does not wait."""
        self._deferred = True

    def _handle(self, *_: object) -> None:
        patient, self.asked = self._deferred and not self.asked, True
        if not patient:
            raise KeyboardInterrupt
