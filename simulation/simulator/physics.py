"""One simulated board: its governor, firmware, power, heat and fan, under the real guard."""

import math
import random

from placerd.controllers.clocks.floor import Floor
from placerd.controllers.guard import Guard
from placerd.core.board import BoardState, Caps, ClockRequest, Reading, ThrottleReason
from placerd.core.cost.estimators import WeightedMean
from placerd.simulation.boards import DOMAIN, Cooling
from placerd.simulation.simulator import fan
from placerd.simulation.simulator.ondemand import Ondemand
from placerd.simulation.world import NodeSetup

# Raspberry Pi's firmware slows the cores progressively between these temperatures.
FIRMWARE_STARTS_C = 80.0
FIRMWARE_ENDS_C = 85.0
# Assumed: how long the firmware holds the lowest clock after the supply has sagged.
UNDER_VOLTAGE_S = 3.0

# The logs scatter by about 0.6 °C around their fitted curves, rounding included.
SENSOR_NOISE_C = 0.4
SENSOR_STEP_C = 0.487
SENSOR_LAG_S = 0.5
# Assumed.
METER_NOISE_RATIO = 0.02


def settle(value: float, target: float, elapsed_s: float, time_constant_s: float) -> float:
    return target + (value - target) * math.exp(-elapsed_s / time_constant_s)


class SimulatedBoard:
    def __init__(self, setup: NodeSetup, limit_c: float, noise: random.Random) -> None:
        self.setup = setup
        self.spec = setup.kind.spec(has_cpufreq=setup.has_cpufreq)
        self._limit_c = limit_c
        self._noise = noise
        self._guard = Guard(self.spec)
        self._caps = Caps(max_power_w=setup.max_power_w)
        self._floor = Floor(lambda: "ondemand")
        self._levels_khz = setup.kind.levels_khz
        self._idle_w = {khz: setup.kind.idle_at_w(khz) for khz in self._levels_khz}
        self._busy_w = {khz: setup.kind.busy_at_w(khz) for khz in self._levels_khz}
        self._rest_w = setup.kind.rest_w

        self._ceiling_khz = self._clock_khz = self._levels_khz[-1]
        self._governor = Ondemand(self._levels_khz)
        self._floor_raised = False
        self._throttled: tuple[ThrottleReason, ...] = ()
        self._sagging_until_s = 0.0
        self._forget_means()
        self.power_w = self._rest_w

        cooling = setup.cooling
        air_c = cooling.idle_c + setup.ambient_rise_c.at(0)
        # Whatever ran before was held under the same limit, with room for the chip's own rise.
        warmest_c = max(air_c, limit_c - cooling.chip_rise_c)
        self._case_c = min(air_c + setup.warmth_ratio * cooling.case_rise_c, warmest_c)
        self.fan_step = 0
        if cooling.fan_gain:
            self._start_fan(air_c + setup.warmth_ratio * cooling.case_rise_c)
        self._chip_rise_c = 0.0
        self._sensor_c = self._case_c
        self.state = self._sense(0.0)

    @property
    def temperature_c(self) -> float:
        return self._case_c + self._chip_rise_c

    @property
    def clock_ratio(self) -> float:
        """The real clock once the governor has risen."""
        return self._clock_khz / self._levels_khz[-1]

    @property
    def heat_w(self) -> float:
        return self.power_w - self._rest_w

    def speed_ratio(self, exponent: float, work_s: float) -> float:
        """The mean speed of so much unbroken work, starting now, over that at the top clock."""
        raised: float = self.clock_ratio**exponent
        resting: float = (self._resting_khz / self._levels_khz[-1]) ** exponent
        return resting + (raised - resting) * self._governor.raised_ratio(work_s)

    def apply(self, now_s: float, request: ClockRequest | None) -> None:
        """Set the clock's limits. Without a request, ondemand has every level to itself."""
        top_khz = self._levels_khz[-1]
        allowed_khz = self.spec.clocks_at(self.state.verdict.ceiling_ratio).get(DOMAIN, top_khz)
        if request is None or not self.spec.domains:
            self._ceiling_khz, request = allowed_khz, None
        else:
            wanted_khz = self.spec.domains[0].level_at_most(request.clocks.get(DOMAIN, top_khz))
            self._ceiling_khz = min(wanted_khz, allowed_khz)
        self._floor_raised = self._floor.is_raised(
            now_s,
            request,
            capped=allowed_khz < top_khz,
            throttled=bool(self._throttled),
            saving_power=self.state.verdict.power_ratio < 1,
        )
        firmware_khz, self._throttled = self._firmware_cap(now_s)
        self._clock_khz = min(self._ceiling_khz, firmware_khz)

    def run(
        self,
        now_s: float,
        elapsed_s: float,
        load_ratio: float,
        air_rise_c: float,
        unbroken_s: float = 0.0,
    ) -> None:
        """Draw power and warm up, with `load_ratio` of the CPUs busy, `unbroken_s` at a time."""
        setup = self.setup
        self._mean_load_ratio.add(load_ratio, elapsed_s)
        raised_ratio = self._governor.run(elapsed_s, load_ratio, unbroken_s)
        resting_w = self._draw_w(load_ratio, self._resting_khz)
        raised_w = self._draw_w(load_ratio, self._clock_khz)
        self.power_w = resting_w + (raised_w - resting_w) * raised_ratio
        self._mean_power_w.add(self.power_w, elapsed_s)
        if self.power_w > setup.supply_w:
            self._sagging_until_s = now_s + elapsed_s + UNDER_VOLTAGE_S

        failure = setup.fan_failure
        cooling = setup.cooling
        if failure and failure.start_s <= now_s < failure.end_s:
            cooling = failure.cooling
        heat_ratio = self.heat_w / (setup.kind.busy_w - self._rest_w)
        air_c = cooling.idle_c + setup.ambient_rise_c.at(now_s) + air_rise_c
        case_c, case_time_s = air_c + heat_ratio * cooling.case_rise_c, cooling.case_time_s
        if cooling.fan_gain:
            self.fan_step = fan.next_step(self.fan_step, self._sensor_c)
            case_c -= self._fan_relief_c(cooling, self.power_w)
            case_time_s /= self._fan_conductance(cooling)
        self._case_c = settle(self._case_c, case_c, elapsed_s, case_time_s)
        chip_rise_c = heat_ratio * cooling.chip_rise_c
        self._chip_rise_c = settle(self._chip_rise_c, chip_rise_c, elapsed_s, cooling.chip_time_s)
        self._sensor_c = settle(self._sensor_c, self.temperature_c, elapsed_s, SENSOR_LAG_S)

    def review(self, now_s: float) -> None:
        """Read the sensors and let the guard judge them."""
        self.state = self._sense(now_s)
        self._forget_means()

    def _forget_means(self) -> None:
        """A reading gives the load and the power as means since the previous one."""
        self._mean_load_ratio = WeightedMean(0.0, prior_weight=0.0, memory=math.inf)
        self._mean_power_w = WeightedMean(self._rest_w, prior_weight=0.0, memory=math.inf)

    @property
    def _resting_khz(self) -> int:
        """The real clock until the governor rises."""
        if self._floor_raised:
            return self._clock_khz
        return min(self._clock_khz, self._governor.resting_khz)

    def _draw_w(self, load_ratio: float, level_khz: int) -> float:
        return load_ratio * self._busy_w[level_khz] + (1 - load_ratio) * self._idle_w[level_khz]

    def _fan_conductance(self, cooling: Cooling) -> float:
        return 1 + cooling.fan_gain * fan.DUTY_RATIOS[self.fan_step]

    def _fan_relief_c(self, cooling: Cooling, power_w: float) -> float:
        """How much lower the case settles for its fan, which removes the idle heat too."""
        still_rise_c = cooling.case_rise_c * power_w / (self.setup.kind.busy_w - self._rest_w)
        return still_rise_c * (1 - 1 / self._fan_conductance(cooling))

    def _start_fan(self, still_c: float) -> None:
        """Find the step that the earlier load led to. Without the fan the case had `still_c`."""
        setup = self.setup
        power_w = self._rest_w + setup.warmth_ratio * (setup.kind.busy_w - self._rest_w)
        chip_rise_c = setup.warmth_ratio * setup.cooling.chip_rise_c
        while fan.next_step(self.fan_step, self._case_c + chip_rise_c) > self.fan_step:
            self.fan_step += 1
            cooled_c = still_c - self._fan_relief_c(setup.cooling, power_w)
            self._case_c = min(self._case_c, cooled_c)

    def _firmware_cap(self, now_s: float) -> tuple[int, tuple[ThrottleReason, ...]]:
        if now_s < self._sagging_until_s:
            return self._levels_khz[0], ("under_voltage", "throttled")
        if self.temperature_c > FIRMWARE_STARTS_C:
            left = (FIRMWARE_ENDS_C - self.temperature_c) / (FIRMWARE_ENDS_C - FIRMWARE_STARTS_C)
            level = max(0, int(left * (len(self._levels_khz) - 1)))
            return self._levels_khz[level], ("frequency_capped",)
        soft_limit = self.setup.kind.soft_limit
        if soft_limit and self.temperature_c >= soft_limit[0]:
            return soft_limit[1], ("soft_temperature_limit",)
        return self._levels_khz[-1], ()

    def _sense(self, now_s: float) -> BoardState:
        noisy_c = self._noise.gauss(self._sensor_c, SENSOR_NOISE_C)
        shown_c = round(noisy_c / SENSOR_STEP_C) * SENSOR_STEP_C
        load_ratio = min(1.0, max(0.0, self._noise.gauss(self._mean_load_ratio.value, 0.01)))
        has_clock = bool(self.spec.domains)
        actual_khz = self._clock_khz if self._governor.is_raised else self._resting_khz
        has_meter = self.setup.kind.has_meter
        if has_meter:
            power_w = self._mean_power_w.value * self._noise.gauss(1, METER_NOISE_RATIO)
        else:
            power_w = self.spec.power.power_w(self.clock_ratio if has_clock else 1.0, load_ratio)
        reading = Reading(
            temperature_c=shown_c if self.setup.has_sensor else None,
            actual_khz={DOMAIN: actual_khz} if has_clock else {},
            limit_khz={DOMAIN: self._ceiling_khz} if has_clock else {},
            throttled=self._throttled,
            load_ratio=load_ratio,
            memory_available_bytes=self.setup.kind.memory_bytes,
            power_w=power_w,
            power_source="measured" if has_meter else "estimated",
        )
        verdict = self._guard.review(now_s, reading, self._limit_c, self._caps)
        return BoardState(
            spec=self.spec,
            reading=reading,
            verdict=verdict,
            temperature_limit_c=self._limit_c,
            caps=self._caps,
        )
