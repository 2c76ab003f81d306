"""How much heat a board can take on without passing its limit.

A sensor lags and a tick comes only so often, so for a few seconds the guard is blind to whatever it
allows. It may therefore allow what would be safe for that long even if every CPU became busy now:
the heat that the board has lately been carrying, plus as much more as the headroom can absorb.
That is a PI controller whose integral follows the clock that was really in force, so no plan can
wind it up by idling first.

"Heat" is dynamic power, as a share of that of all CPUs at the top level.
"""

import math
from collections import deque
from typing import NamedTuple

SENSOR_LAG_S = 2.0
# The aim is this far under the limit, which leaves room for the sensor's noise.
MARGIN_C = 0.5
# A sudden load may use this much of the 2 °C that the guard promises not to pass.
LOAD_ALLOWANCE_C = 1.0
# From the limit to this far above it, the ceiling falls all the way.
NO_HEAT_ABOVE_C = 2.0

# How fast a board is taken to heat from idle to full load, until it is seen to do worse. A bare
# Pi 4 starts at 0.3 °C/s (25 °C with a time constant of 81 s), but a die outruns its board.
ASSUMED_HEATING_C_PER_S = 3.0
# A jump beyond this is more likely the sensor's than the die's.
MAX_HEATING_C_PER_S = 7.0
# A smaller step in heat says more about noise than about the board.
TELLING_STEP = 0.3

# Time constants of the averages.
SMOOTHING_S = 0.7
TREND_S = 4.0
SUSTAINED_S = 10.0
HEATING_MEMORY_S = 3600.0

_SAMPLE_INTERVAL_S = 0.45


class _HeatSample(NamedTuple):
    at_s: float
    temperature_c: float
    step: float
    """By how much the heat exceeded its recent average."""


class Headroom:
    def __init__(self, now_s: float, temperature_c: float, *, lowest_heat: float) -> None:
        self.now_s = now_s
        self.temperature_c = self._trailing_c = temperature_c
        self._lowest_heat = lowest_heat
        # Nothing is known of the past, so only the lowest level counts as proven.
        self._allowed_heat = self._used_heat = lowest_heat
        self._load_ratio = 0.0
        self._period_s = 1.0
        self._heating_c_per_s = 0.0
        self._samples = deque([_HeatSample(now_s, temperature_c, 0.0)])

    def add(self, now_s: float, temperature_c: float, load_ratio: float, heat: float) -> None:
        """`heat` is what the clock since the last reading would make under full load."""
        elapsed_s, self.now_s = max(0.0, now_s - self.now_s), now_s

        def follow(average: float, value: float, time_constant_s: float) -> float:
            return value + (average - value) * math.exp(-elapsed_s / time_constant_s)

        self._load_ratio = load_ratio
        step = heat * load_ratio - self._used_heat
        # The longest recent gap, since extra ticks say nothing about when the next one will come.
        self._period_s = max(elapsed_s, follow(self._period_s, elapsed_s, SUSTAINED_S))
        self.temperature_c = follow(self.temperature_c, temperature_c, SMOOTHING_S)
        self._trailing_c = follow(self._trailing_c, self.temperature_c, TREND_S)
        self._allowed_heat = follow(self._allowed_heat, heat, SUSTAINED_S)
        self._used_heat = follow(self._used_heat, heat * load_ratio, SUSTAINED_S)
        self._heating_c_per_s = follow(self._heating_c_per_s, 0.0, HEATING_MEMORY_S)
        if now_s - self._samples[-1].at_s >= _SAMPLE_INTERVAL_S:
            self._learn_heating(_HeatSample(now_s, self.temperature_c, step))

    @property
    def expected_c(self) -> float:
        """The temperature when the next decision takes effect, if the trend holds."""
        trend_c_per_s = (self.temperature_c - self._trailing_c) / TREND_S
        return self.temperature_c + trend_c_per_s * self._blind_s

    def affordable_heat(self, limit_c: float) -> float:
        # What a step from idle to full heat would add before the guard could answer it.
        surge_c = max(ASSUMED_HEATING_C_PER_S, self._heating_c_per_s) * self._blind_s
        # No ceiling can prevent the lowest level's heat, so nothing is set aside for that.
        unused_heat = self._allowed_heat - max(self._used_heat, self._lowest_heat)
        reserve_c = max(0.0, surge_c * unused_heat - LOAD_ALLOWANCE_C)
        expected_c = max(self.temperature_c, self.expected_c)
        headroom_c = limit_c - MARGIN_C - reserve_c - expected_c
        # Only half of the headroom is spent at once, which keeps a lagging loop from ringing.
        heat = self._allowed_heat + headroom_c / (2 * surge_c)
        if self._load_ratio > 0:
            # Load shows at once and its heat only later, so a jump in load is answered first.
            spare_heat = max(0.0, limit_c - expected_c) / surge_c
            heat = min(heat, (self._used_heat + spare_heat) / self._load_ratio)
        return heat * min(1.0, max(0.0, 1 - (expected_c - limit_c) / NO_HEAT_ABOVE_C))

    @property
    def _blind_s(self) -> float:
        return SENSOR_LAG_S + self._period_s

    def _learn_heating(self, sample: _HeatSample) -> None:
        """Scale the latest rise up from the step that caused it to a whole one."""
        samples = self._samples
        samples.append(sample)
        while samples[1].at_s <= sample.at_s - self._blind_s - SENSOR_LAG_S:
            samples.popleft()
        step = max(past.step for past in samples)
        if step >= TELLING_STEP:
            start = min(samples, key=lambda past: abs(sample.at_s - self._blind_s - past.at_s))
            seen_c_per_s = (sample.temperature_c - start.temperature_c) / self._blind_s / step
            self._heating_c_per_s = min(
                MAX_HEATING_C_PER_S, max(self._heating_c_per_s, seen_c_per_s)
            )
