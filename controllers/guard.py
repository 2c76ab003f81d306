"""The thermal guard, which has the last word on a board's clock. Pure, so simulations run it too.

A sensor lags and a tick comes only so often, so for a few seconds the guard is blind to whatever it
allows. It therefore allows the highest clock that would be safe for that long even if every CPU
became busy now: the heat that the board has lately been carrying, plus as much more as the
headroom can absorb. That is a PI controller whose integral follows the clock that was really in
force, so no plan can wind it up by idling first.

"Heat" here is dynamic power, as a share of that of all CPUs at the top level.
"""

import bisect
import math
from collections import deque

from placerd.core.board import BoardSpec, Reading, Verdict

SENSOR_LAG_S = 2.0
# The guard aims this far under the limit, which leaves room for the sensor's noise.
MARGIN_C = 0.5
# A level is regained only with this much to spare, and no sooner than this after the last change.
HYSTERESIS_C = 0.4
RISE_DWELL_S = 2.0
# How fast a board is taken to heat from idle to full load, until it is seen to do worse. A bare
# Pi 4 averages 0.3 °C/s (25 °C with a time constant of 81 s), but a die outruns its board at first.
ASSUMED_HEATING_C_PER_S = 3.0
HEATING_MEMORY_S = 3600.0
# A sudden load may take this much of the 2 °C that the guard promises never to pass.
LOAD_ALLOWANCE_C = 1.5
# From the limit to this far above it, the ceiling falls all the way.
LOWEST_LEVEL_AT_C = 3.0
SUSTAINED_S = 10.0
SMOOTHING_S = 0.7
TREND_S = 4.0

NO_TEMPERATURE_AFTER_S = 2.0
SHED_AFTER_S = 3.0
SHED_ABOVE_C = 1.0
RESUME_BELOW_C = 2.0


class ThermalGuard:
    """Turns readings into verdicts. Call `review` once a tick, at any period."""

    def __init__(self, spec: BoardSpec, *, has_sensor: bool = False) -> None:
        """Without `has_sensor`, the guard stands aside until it sees a first temperature."""
        self._spec = spec
        self._exponent = max(1.0, spec.power.clock_exponent)
        self._ratios = _distinct_ratios(spec)
        self._heats = [self._heat(spec.clock_ratio(spec.clocks_at(r))) for r in self._ratios]
        self._level = len(self._ratios) - 1
        self._changed_s = -math.inf
        self._has_sensor = has_sensor
        self._history: _History | None = None
        self._too_hot_since_s: float | None = None
        self._shedding = False

    def review(self, now_s: float, reading: Reading, limit_c: float) -> Verdict:
        if reading.temperature_c is None:
            return self._review_blind(now_s)
        self._has_sensor = True
        if self._history is None:
            self._history = _History(
                now_s, reading.temperature_c, reading.load_ratio, self._heats[0]
            )
        in_force = self._heat(self._spec.clock_ratio(reading.limit_khz))
        heat = min(in_force, self._heats[self._level])
        self._history.add(now_s, reading.temperature_c, reading.load_ratio, heat)
        self._choose_level(now_s, self._history, limit_c)
        self._choose_shedding(now_s, self._history, limit_c)
        return self._verdict()

    def _review_blind(self, now_s: float) -> Verdict:
        if not self._has_sensor:
            return Verdict()
        if self._history and now_s - self._history.now_s < NO_TEMPERATURE_AFTER_S:
            return self._verdict()
        # Work is taken again, since nothing could ever tell the guard that the board had cooled.
        self._history, self._too_hot_since_s, self._shedding = None, None, False
        self._level = 0
        return Verdict(ceiling_ratio=self._ratios[0], reason="no_temperature")

    def _choose_level(self, now_s: float, history: "_History", limit_c: float) -> None:
        level = self._level_within(history.affordable_heat(limit_c))
        if level > self._level:
            if now_s - self._changed_s < RISE_DWELL_S:
                return
            with_spare = self._level_within(history.affordable_heat(limit_c - HYSTERESIS_C))
            level = max(self._level, with_spare)
        if level != self._level:
            self._level, self._changed_s = level, now_s

    def _choose_shedding(self, now_s: float, history: "_History", limit_c: float) -> None:
        if self._shedding:
            self._shedding = history.temperature_c > limit_c - RESUME_BELOW_C
        elif self._level > 0 or history.expected_c < limit_c + SHED_ABOVE_C:
            self._too_hot_since_s = None
        elif self._too_hot_since_s is None:
            self._too_hot_since_s = now_s
        elif now_s - self._too_hot_since_s >= SHED_AFTER_S:
            self._too_hot_since_s, self._shedding = None, True
        if self._shedding:
            self._level = 0

    def _verdict(self) -> Verdict:
        ratio = self._ratios[self._level]
        reason = "heat" if ratio < 1 or self._shedding else None
        return Verdict(ceiling_ratio=ratio, shedding=self._shedding, reason=reason)

    def _level_within(self, heat: float) -> int:
        return max(0, bisect.bisect_right(self._heats, heat) - 1)

    def _heat(self, clock_ratio: float) -> float:
        return float(clock_ratio**self._exponent)


class _History:
    """What the readings so far say about where the temperature is going."""

    def __init__(self, now_s: float, temperature_c: float, load_ratio: float, heat: float) -> None:
        self.now_s = now_s
        self.temperature_c = self._trailing_c = temperature_c
        self._period_s = 1.0
        self._allowed_heat = heat
        self._used_heat = heat * load_ratio
        self._heating_c_per_s = 0.0
        self._recent = deque([(now_s, temperature_c)])

    def add(self, now_s: float, temperature_c: float, load_ratio: float, heat: float) -> None:
        """`heat` is what the clock since the last reading would make under full load."""
        elapsed_s, self.now_s = max(0.0, now_s - self.now_s), now_s

        def follow(average: float, value: float, time_constant_s: float) -> float:
            return value + (average - value) * math.exp(-elapsed_s / time_constant_s)

        self._period_s = max(elapsed_s, follow(self._period_s, elapsed_s, SUSTAINED_S))
        self.temperature_c = follow(self.temperature_c, temperature_c, SMOOTHING_S)
        self._trailing_c = follow(self._trailing_c, self.temperature_c, TREND_S)
        self._allowed_heat = follow(self._allowed_heat, heat, SUSTAINED_S)
        self._used_heat = follow(self._used_heat, heat * load_ratio, SUSTAINED_S)
        remembered = follow(self._heating_c_per_s, 0.0, HEATING_MEMORY_S)
        self._heating_c_per_s = max(remembered, self._recent_rise_c_per_s())

    @property
    def expected_c(self) -> float:
        """The temperature when the next decision takes effect, if the trend holds."""
        trend_c_per_s = (self.temperature_c - self._trailing_c) / TREND_S
        return self.temperature_c + trend_c_per_s * self._blind_s

    def affordable_heat(self, limit_c: float) -> float:
        # What a step from idle to full heat would add before the guard could answer it.
        surge_c = max(ASSUMED_HEATING_C_PER_S, self._heating_c_per_s) * self._blind_s
        reserve_c = max(0.0, surge_c * (self._allowed_heat - self._used_heat) - LOAD_ALLOWANCE_C)
        expected_c = max(self.temperature_c, self.expected_c)
        headroom_c = limit_c - MARGIN_C - reserve_c - expected_c
        # Only half of the headroom is spent at once, which keeps a lagging loop from ringing.
        heat = self._allowed_heat + headroom_c / (2 * surge_c)
        return heat * min(1.0, max(0.0, 1 - (expected_c - limit_c) / LOWEST_LEVEL_AT_C))

    @property
    def _blind_s(self) -> float:
        return SENSOR_LAG_S + self._period_s

    def _recent_rise_c_per_s(self) -> float:
        self._recent.append((self.now_s, self.temperature_c))
        while len(self._recent) > 2 and self._recent[1][0] <= self.now_s - self._blind_s:
            self._recent.popleft()
        then_s, then_c = self._recent[0]
        return (self.temperature_c - then_c) / max(self._blind_s, self.now_s - then_s)


def _distinct_ratios(spec: BoardSpec) -> list[float]:
    """Every ceiling at which some domain changes its level, lowest first."""
    ratios = {
        level_khz / domain.frequencies_khz[-1]
        for domain in spec.domains
        for level_khz in domain.frequencies_khz
    }
    return sorted(ratios | {1.0})
