"""Tells control at once when frames begin to queue, so that it need not wait for its period."""

import asyncio
import math
from collections.abc import Callable

# Frames wait for a moment now and then even when there is room to spare.
CONFIRM_AFTER_S = 0.02
# A backlog is sudden if there has been none for this long.
QUIET_S = 1.0


class BacklogNotifier:
    def __init__(self, backlog: Callable[[], int], report_soon: Callable[[], None]) -> None:
        self._backlog = backlog
        self._report_soon = report_soon
        self._loop = asyncio.get_running_loop()
        self._seen_s = -math.inf
        self._is_confirming = False

    def on_blocked(self) -> None:
        """A frame has found no room, and none was waiting before it."""
        if not self._is_confirming and self._loop.time() - self._seen_s >= QUIET_S:
            self._is_confirming = True
            self._loop.call_later(CONFIRM_AFTER_S, self._confirm)

    def count(self) -> int:
        """The frames that wait for room now."""
        if frames := self._backlog():
            self._seen_s = self._loop.time()
        return frames

    def _confirm(self) -> None:
        self._is_confirming = False
        if self.count():
            self._report_soon()
