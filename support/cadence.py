"""Slower rhythms inside a loop whose ticks are quicker, or irregular."""

import math

# A tick that is meant to coincide with a beat may come this much before it.
_EARLY_S = 0.02


class Cadence:
    def __init__(self) -> None:
        self._beat_s = -math.inf

    def is_due(self, now_s: float, period_s: float) -> bool:
        """True once per period."""
        late_s = now_s - self._beat_s - period_s
        if late_s < -_EARLY_S:
            return False
        self._beat_s = self._beat_s + period_s if late_s < period_s else now_s
        return True
