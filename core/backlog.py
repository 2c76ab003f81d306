"""Frames that wait at the head: how many may, and when they call for an early decision."""

import math

from placerd.core.objectives import reference_ms
from placerd.core.observation import Goal
from placerd.core.profile import ModelProfile

# A client that sends all it can always has a frame waiting, which is no news.
CALM_S = 1.0
# From the start of a burst until raised clocks have taken effect on every node.
WAKING_S = 0.3
MAX_WAITING_FRAMES = 16


def waiting_places(goal: Goal, profile: ModelProfile) -> int:
    """How many frames the head takes in beyond those under way, and at least one for each source.

    For `energy` a burst finds the clocks low. Its first frames wait for them, and are not dropped.
    """
    if not goal.lets_frames_wait:
        return 1
    return min(math.ceil(1000 * WAKING_S / reference_ms(profile)), MAX_WAITING_FRAMES)


class BacklogAlarm:
    """The daemon and the simulator share it."""

    def __init__(self) -> None:
        self._waited_s = -math.inf

    def rings(self, now_s: float) -> bool:
        """Call it whenever frames are seen waiting. True if none had waited for a while."""
        waited_s, self._waited_s = self._waited_s, now_s
        return now_s - waited_s > CALM_S
