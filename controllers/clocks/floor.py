"""Whether a board's floor is raised to its level. Pure, so simulations run it.

A raised floor spares each frame the governor's ramp, but heats the board between frames. That heat
is the first to give up when the guard has to take levels away.
"""

import math
from collections.abc import Callable

from placerd.core.board import ClockRequest

# Under any other governor, a low floor may slow the work itself.
LOAD_FOLLOWING_GOVERNORS = ("ondemand", "schedutil")
# About a board's time constant. Raising the floor sooner would only bring the guard back.
REST_S = 120.0


class Floor:
    def __init__(self, governor: Callable[[], str | None]) -> None:
        self._governor = governor
        self._capped_s = -math.inf

    def is_raised(
        self,
        now_s: float,
        request: ClockRequest | None,
        *,
        capped: bool,
        throttled: bool,
        saving_power: bool = False,
    ) -> bool:
        """`capped` below its top level by the guard, and `throttled` by the firmware.

        `saving_power`: the board is under a power cap that full load would pass.
        """
        if capped:
            self._capped_s = now_s
        if request is None or not request.busy:
            return False
        # Over a low floor, the firmware's cap could not be told from the governor's doing.
        if not saving_power and (throttled or now_s - self._capped_s >= REST_S):
            return True
        return self._governor() not in LOAD_FOLLOWING_GOVERNORS
