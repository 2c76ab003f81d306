"""The guard, which has the last word on a board's clock. Pure, so simulations run it."""

import bisect
import math

from msgspec.structs import replace

from placerd.controllers.headroom import Headroom
from placerd.controllers.power_guard import PowerGuard
from placerd.core.board import NO_CAPS, BoardSpec, Caps, Reading, Verdict
from placerd.core.problem import Problem

# A level is regained only with this much to spare, and no sooner than this after the last change.
HYSTERESIS_C = 0.4
RISE_DWELL_S = 2.0
NO_TEMPERATURE_AFTER_S = 2.0
SHED_AFTER_S = 3.0
SHED_ABOVE_C = 0.5
RESUME_BELOW_C = 2.0


class Guard:
    """Holds the temperature limit and the caps. Call `review` once a tick, at any period."""

    def __init__(self, spec: BoardSpec, *, has_sensor: bool = False) -> None:
        self._spec = spec
        self._thermal = ThermalGuard(spec, has_sensor=has_sensor)
        self._power: PowerGuard | None = None

    def review(
        self, now_s: float, reading: Reading, limit_c: float, caps: Caps = NO_CAPS
    ) -> Verdict:
        verdict = self._thermal.review(now_s, reading, limit_c)
        if caps.max_power_w is None:
            self._power = None
        else:
            self._power = self._power or PowerGuard(self._spec, now_s)
            within_cap = self._power.review(now_s, reading, caps.max_power_w)
            verdict = replace(
                within_cap,
                ceiling_ratio=min(verdict.ceiling_ratio, within_cap.ceiling_ratio),
                shedding=verdict.shedding,
                reason=verdict.reason,
            )
        return self._under(caps.max_frequency_khz, verdict) if caps.max_frequency_khz else verdict

    @property
    def problems(self) -> list[Problem]:
        power = self._power  # Another thread may be in `review`.
        return [power.problem] if power and power.problem else []

    def _under(self, max_khz: float, verdict: Verdict) -> Verdict:
        tops_khz = [domain.frequencies_khz[-1] for domain in self._spec.domains]
        if max_khz >= max(tops_khz, default=0):
            return verdict
        return replace(
            verdict,
            ceiling_ratio=min(verdict.ceiling_ratio, max_khz / min(tops_khz)),
            max_frequency_khz=max_khz,
            capped_by=(*verdict.capped_by, "frequency"),
        )


class ThermalGuard:
    """Lowers the clock, and at last sheds work, to hold the temperature limit."""

    def __init__(self, spec: BoardSpec, *, has_sensor: bool = False) -> None:
        """Without `has_sensor`, the guard stands aside until it sees a first temperature."""
        self._spec = spec
        self._exponent = max(1.0, spec.power.clock_exponent)
        self._ratios = spec.ceiling_ratios
        self._heats = [self._heat(spec.clock_ratio(spec.clocks_at(r))) for r in self._ratios]
        self._level = len(self._ratios) - 1
        self._changed_s = -math.inf
        self._has_sensor = has_sensor
        self._headroom: Headroom | None = None
        self._too_hot_since_s: float | None = None
        self._shedding = False

    def review(self, now_s: float, reading: Reading, limit_c: float) -> Verdict:
        if reading.temperature_c is None:
            return self._review_blind(now_s)
        self._has_sensor = True
        if self._headroom is None:
            self._headroom = Headroom(now_s, reading.temperature_c, lowest_heat=self._heats[0])
        # A weak supply holds the clock down and lets go unannounced, so its limit proves nothing.
        held = "under_voltage" in reading.throttled
        clocks_khz = reading.actual_khz if held else reading.limit_khz
        in_force = self._heat(self._spec.clock_ratio(clocks_khz))
        heat = min(in_force, self._heats[self._level])
        self._headroom.add(now_s, reading.temperature_c, reading.load_ratio, heat)
        self._choose_level(now_s, self._headroom, limit_c)
        self._choose_shedding(now_s, self._headroom, limit_c)
        return self._verdict()

    def _review_blind(self, now_s: float) -> Verdict:
        if not self._has_sensor:
            return Verdict()
        if self._headroom and now_s - self._headroom.now_s < NO_TEMPERATURE_AFTER_S:
            return self._verdict()
        # Work is taken again, since nothing could ever tell the guard that the board had cooled.
        self._headroom, self._too_hot_since_s, self._shedding = None, None, False
        self._level = 0
        return Verdict(ceiling_ratio=self._ratios[0], reason="no_temperature")

    def _choose_level(self, now_s: float, headroom: Headroom, limit_c: float) -> None:
        level = self._level_within(headroom.affordable_heat(limit_c))
        if level > self._level:
            if now_s - self._changed_s < RISE_DWELL_S:
                return
            with_spare = self._level_within(headroom.affordable_heat(limit_c - HYSTERESIS_C))
            level = max(self._level, with_spare)
        if level != self._level:
            self._level, self._changed_s = level, now_s

    def _choose_shedding(self, now_s: float, headroom: Headroom, limit_c: float) -> None:
        # A board that is hot but already cooling will get there without help.
        too_hot = min(headroom.temperature_c, headroom.expected_c) > limit_c + SHED_ABOVE_C
        if self._shedding:
            self._shedding = headroom.temperature_c > limit_c - RESUME_BELOW_C
        elif self._level > 0 or not too_hot:
            self._too_hot_since_s = None
        elif self._too_hot_since_s is None:
            self._too_hot_since_s = now_s
        elif now_s - self._too_hot_since_s >= SHED_AFTER_S:
            self._too_hot_since_s, self._shedding = None, True
        if self._shedding:
            self._level = 0

    def _verdict(self) -> Verdict:
        ratio = self._ratios[self._level]
        if ratio == 1 and not self._shedding:
            return Verdict()
        return Verdict(ceiling_ratio=ratio, shedding=self._shedding, reason="heat")

    def _level_within(self, heat: float) -> int:
        return max(0, bisect.bisect_right(self._heats, heat) - 1)

    def _heat(self, clock_ratio: float) -> float:
        return float(clock_ratio**self._exponent)
