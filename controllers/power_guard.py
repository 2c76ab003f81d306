"""Holds a board's mean power under a cap.

The guard keeps an account of energy. Drawing less than the cap earns credit, up to a small
limit, and drawing more spends it. At each tick it allows only what the account could pay for if
every CPU became busy now. So in any stretch of time the board uses at most the cap's energy plus
that limit, while a load that leaves CPUs idle still gets a high clock.

Where even the lowest level would draw too much, the worker must also rest between frames.
"""

import math

from placerd.controllers.power_estimate import PowerEstimate
from placerd.core.board import BoardSpec, Reading, Verdict
from placerd.core.problem import Problem

# The promise: as a mean over any 10 s, at most 5% above the cap. The credit may take 3% of that.
# The rest, and the 1% by which the aim lies under the cap, is for errors in the estimate.
WINDOW_S = 10.0
MAX_CREDIT_RATIO = 0.03
AIM_RATIO = 0.99
# What other programs use is made up for, but only this much, or frames would pay for it for long.
MAX_DEBT_RATIO = 0.1
# Frames keep coming out, however slowly, while the board can idle under the cap.
MIN_WORK_RATIO = 0.015
# A cap below idle power ends the resting, so a meter's noise must never make it seem so.
METER_MARGIN_RATIO = 0.05
# A level is regained only with this much to spare, and no sooner than this after the last change.
HYSTERESIS_RATIO = 0.01
RISE_DWELL_S = 2.0
MIN_TICK_S = 1.0
# Short, so that the worker gives way to another program before the credit is spent.
OTHERS_MEMORY_S = 1.0
# The governor keeps the clock up for seconds after work. A higher clock then costs an idle Pi 4
# this share of what it costs a busy one, which the power model leaves out.
IDLE_SHARE = 0.4
# Where placerd cannot set the clock, the governor is taken to have a Pi 4's range.
UNKNOWN_RESTING_HEAT = 0.3


class PowerGuard:
    def __init__(self, spec: BoardSpec, now_s: float) -> None:
        self.problem: Problem | None = None
        self._spec = spec
        self._estimate = PowerEstimate(spec.power)
        self._ratios = spec.ceiling_ratios
        self._heats = [self._heat(spec.clock_ratio(spec.clocks_at(r))) for r in self._ratios]
        self._level = len(self._ratios) - 1
        self._changed_s = -math.inf
        self._now_s = self._solvent_s = now_s
        self._tick_s = MIN_TICK_S
        self._credit_j = 0.0
        self._duty_ratio = 1.0
        self._others_ratio = 0.0
        """By how much the load has lately exceeded the worker's share."""
        self._idles_above_cap = self._is_out_of_reach = self._is_metered = False

    def review(self, now_s: float, reading: Reading, cap_w: float) -> Verdict:
        self._account(now_s, reading, cap_w)
        estimate = self._estimate
        doubt_w = 0.0 if self._is_out_of_reach else 2 * estimate.idle_doubt_w
        self._idles_above_cap = estimate.idle_w - doubt_w > cap_w
        margin_w = METER_MARGIN_RATIO * cap_w if self._is_metered and doubt_w else 0.0
        self._is_out_of_reach = estimate.idle_w - doubt_w - margin_w > cap_w
        self.problem = self._find_problem(reading, cap_w)
        if self._is_out_of_reach:
            self._level = 0
            return self._verdict(duty_ratio=1.0, lasting_heat=self._heats[0])

        aim_w, spare_w = AIM_RATIO * cap_w, self._credit_j / self._tick_s
        self._choose_level(aim_w, spare_w, reading.load_ratio)
        # Credit is kept for what cannot be put off. Debt is paid by halves, because the worker
        # hears of its share a moment late.
        duty_ratio = self._duty_within(aim_w + min(0.0, spare_w) / 2)
        if duty_ratio < 1:
            duty_ratio -= max(0.0, self._others_ratio)
        least_heat = MIN_WORK_RATIO * cap_w / estimate.dynamic_w
        return self._verdict(
            duty_ratio=1.0
            if self._level
            else min(1.0, max(least_heat / self._heats[0], duty_ratio)),
            lasting_heat=max(least_heat, self._duty_within(aim_w) * self._heats[0]),
        )

    def _account(self, now_s: float, reading: Reading, cap_w: float) -> None:
        elapsed_s, self._now_s = max(0.0, now_s - self._now_s), now_s
        # The longest recent gap, since extra ticks say nothing about when the next one will come.
        self._tick_s = max(MIN_TICK_S, elapsed_s, self._tick_s * math.exp(-elapsed_s / WINDOW_S))
        # Frames run at the ceiling, wherever a reading may catch the governor.
        clocks_khz = reading.actual_khz if reading.throttled else reading.limit_khz
        full_heat = self._heat(min(1.0, self._spec.clock_ratio(clocks_khz)))
        self._estimate.learn(now_s, reading, full_heat)
        self._is_metered = reading.power_source == "measured"
        drawn_w = self._power_w(full_heat, reading.load_ratio)
        others_ratio = reading.load_ratio - self._duty_ratio if self._duty_ratio < 1 else 0.0
        kept = math.exp(-elapsed_s / OTHERS_MEMORY_S)
        self._others_ratio = kept * self._others_ratio + (1 - kept) * others_ratio
        credit_j = self._credit_j + (AIM_RATIO * cap_w - drawn_w) * elapsed_s
        window_j = cap_w * WINDOW_S
        self._credit_j = min(max(credit_j, -MAX_DEBT_RATIO * window_j), MAX_CREDIT_RATIO * window_j)
        if credit_j >= self._credit_j or reading.power_w <= (1 + MAX_CREDIT_RATIO) * cap_w:
            self._solvent_s = now_s

    def _choose_level(self, aim_w: float, spare_w: float, load_ratio: float) -> None:
        level = self._level_within(aim_w, spare_w, load_ratio)
        if level > self._level:
            if self._now_s - self._changed_s < RISE_DWELL_S:
                return
            with_spare = self._level_within((1 - HYSTERESIS_RATIO) * aim_w, spare_w, load_ratio)
            level = max(self._level, with_spare)
        if level != self._level:
            self._level, self._changed_s = level, self._now_s

    def _level_within(self, aim_w: float, spare_w: float, load_ratio: float) -> int:
        """One that can be paid for under full load for a tick, and under this load for ever."""
        affordable = (
            level
            for level, heat in enumerate(self._heats)
            if self._power_w(heat, 1) <= aim_w + spare_w
            and self._power_w(heat, load_ratio) <= aim_w
        )
        return max(affordable, default=0)

    def _power_w(self, full_heat: float, load_ratio: float) -> float:
        """At a level that makes `full_heat` under full load."""
        idle_heat = self._idle_heat(full_heat)
        return self._estimate.power_w(load_ratio * full_heat + (1 - load_ratio) * idle_heat)

    def _idle_heat(self, full_heat: float) -> float:
        resting_heat = self._heats[0] if self._spec.domains else UNKNOWN_RESTING_HEAT
        return 0.0 if self._is_metered else IDLE_SHARE * (full_heat - resting_heat)

    def _duty_within(self, power_w: float) -> float:
        """The share of the time that work at the lowest level may take. It may exceed 1."""
        idle_heat = self._idle_heat(self._heats[0])
        return (self._estimate.heat_at(power_w) - idle_heat) / (self._heats[0] - idle_heat)

    def _verdict(self, *, duty_ratio: float, lasting_heat: float) -> Verdict:
        ratio, self._duty_ratio = self._ratios[self._level], duty_ratio
        return Verdict(
            ceiling_ratio=ratio,
            capped_by=("power",) if min(ratio, duty_ratio) < 1 else (),
            duty_ratio=max(0.001, round(duty_ratio, 3)),
            power_ratio=min(1.0, lasting_heat),
        )

    def _find_problem(self, reading: Reading, cap_w: float) -> Problem | None:
        """The messages hold no figure that changes, so that each is logged once."""
        if self._idles_above_cap:
            return Problem(
                code="power_cap_below_idle",
                message=f"max_power_w is {cap_w:g} W, but this board draws more than that when "
                f"idle ({reading.power_source}). It runs at its lowest level, over the cap.",
                fix="Raise max_power_w above the power that `placerd status` shows when idle.",
            )
        if self._now_s - self._solvent_s >= WINDOW_S:
            return Problem(
                code="power_cap_exceeded",
                message=f"The board draws more than max_power_w, {cap_w:g} W "
                f"({reading.power_source}), although its clock is at its lowest and frames wait.",
                fix="Other programs or devices take the power. Stop them, or raise max_power_w.",
            )
        return None

    def _heat(self, clock_ratio: float) -> float:
        return float(clock_ratio**self._spec.power.clock_exponent)
