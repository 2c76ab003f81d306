"""When frames that wait at the head call for a decision before the period is over."""

import math

# A client that sends all it can always has a frame waiting, which is no news.
CALM_S = 1.0


class BacklogAlarm:
    """The daemon and the simulator share it."""

    def __init__(self) -> None:
        self._waited_s = -math.inf

    def rings(self, now_s: float) -> bool:
        """Call it whenever frames are seen waiting. True if none had waited for a while."""
        waited_s, self._waited_s = self._waited_s, now_s
        return now_s - waited_s > CALM_S
