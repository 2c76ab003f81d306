"""Linux's ondemand governor, with the settings of Raspberry Pi OS.

The rule is that of the kernel's cpufreq_ondemand.c, and the three settings are those of
raspberrypi-sys-mods. A sample that finds the board busy sends the clock to its ceiling, and puts
the next sample off for five seconds. Any other sets a level in proportion to the load.
"""

from collections.abc import Sequence

SAMPLE_S = 0.1
UP_THRESHOLD_RATIO = 0.5
SAMPLING_DOWN_FACTOR = 50
# Work that starts in the first half of a sample is seen at its end, and later work a sample on.
MEAN_RAMP_S = SAMPLE_S
MIN_NOTICED_S = UP_THRESHOLD_RATIO * SAMPLE_S
_ROUNDING_S = 1e-9


class Ondemand:
    def __init__(self, levels_khz: Sequence[int]) -> None:
        self._levels_khz = levels_khz
        self.is_raised = False
        self.resting_khz = levels_khz[0]
        """The level that it asks for while it is not raised."""
        self._sample_s = self._left_s = SAMPLE_S
        self._busy_s = 0.0

    def raised_ratio(self, work_s: float) -> float:
        """The share of so much unbroken work, starting now, that would run at the ceiling."""
        if self.is_raised:
            return 1.0
        return 1 - MEAN_RAMP_S / work_s if work_s > MEAN_RAMP_S else 0.0

    def run(self, elapsed_s: float, load_ratio: float, unbroken_s: float) -> float:
        """Let time pass, and return the share of it for which the clock was at its ceiling.

        The work comes in pieces of `unbroken_s`. A long one fills a sample, however low the mean.
        """
        raised_s, to_run_s = 0.0, elapsed_s
        has_long_piece = min(unbroken_s, load_ratio * elapsed_s) > MIN_NOTICED_S
        while to_run_s > _ROUNDING_S:
            step_s = min(to_run_s, self._left_s)
            to_run_s -= step_s
            self._left_s -= step_s
            self._busy_s += step_s * load_ratio
            if self.is_raised:
                raised_s += step_s
            elif has_long_piece:
                self._busy_s = self._sample_s
            if self._left_s <= _ROUNDING_S:
                self._sample(self._busy_s / self._sample_s)
        return raised_s / elapsed_s if raised_s else 0.0

    def _sample(self, load_ratio: float) -> None:
        self.is_raised = load_ratio > UP_THRESHOLD_RATIO
        if not self.is_raised:
            # A Pi's levels are evenly spaced.
            self.resting_khz = self._levels_khz[round(load_ratio * (len(self._levels_khz) - 1))]
        self._sample_s = self._left_s = SAMPLE_S * (SAMPLING_DOWN_FACTOR if self.is_raised else 1)
        self._busy_s = 0.0
