"""How soon a link that carries nothing is measured again. The worker and the simulator share it."""

import math

PROBE_PERIOD_S = 5.0
# Plans leave a link that has collapsed, but most of Wi-Fi's dropouts are over in a second or two.
COLLAPSE_RATIO = 0.4
RECHECK_PERIOD_S = 0.75
RECHECK_FOR_S = 4.0


class ProbeTimer:
    def __init__(self) -> None:
        self._before_bytes_per_s = 0.0
        self._collapsed_s = math.inf

    def wait_s(self, now_s: float, bytes_per_s: float, usual_s: float = PROBE_PERIOD_S) -> float:
        """Call it with each measurement."""
        if bytes_per_s < COLLAPSE_RATIO * self._before_bytes_per_s:
            self._collapsed_s = min(self._collapsed_s, now_s)
            if now_s - self._collapsed_s < RECHECK_FOR_S:
                return RECHECK_PERIOD_S
        self._before_bytes_per_s, self._collapsed_s = bytes_per_s, math.inf
        return usual_s
