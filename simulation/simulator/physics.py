"""One simulated board: its clock, firmware, power and heat, with the real guard on top."""

import math
import random

from placerd.controllers.clocks.floor import Floor
from placerd.controllers.guard import ThermalGuard
from placerd.core.board import BoardState, ClockRequest, Reading, ThrottleReason
from placerd.simulation.boards import DOMAIN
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


def settle(value: float, target: float, elapsed_s: float, time_constant_s: float) -> float:
    return target + (value - target) * math.exp(-elapsed_s / time_constant_s)


class SimulatedBoard:
    def __init__(self, setup: NodeSetup, limit_c: float, noise: random.Random) -> None:
        self.setup = setup
        self.spec = setup.kind.spec(has_cpufreq=setup.has_cpufreq)
        self._limit_c = limit_c
        self._noise = noise
        self._guard = ThermalGuard(self.spec)
        self._floor = Floor(lambda: "ondemand")
        self._levels_khz = setup.kind.levels_khz
        self._switching = {khz: setup.kind.switching_ratio(khz) for khz in self._levels_khz}
        self._rest_w = setup.kind.rest_w

        self._ceiling_khz = self._clock_khz = self._levels_khz[-1]
        self._idle_khz = self._levels_khz[0]
        self._throttled: tuple[ThrottleReason, ...] = ()
        self._sagging_until_s = 0.0
        self._load_ratio = 0.0
        self.power_w = self._rest_w

        cooling = setup.cooling
        air_c = cooling.idle_c + setup.ambient_rise_c.at(0)
        # Whatever ran before was held under the same limit, with room for the chip's own rise.
        warmest_c = max(air_c, limit_c - cooling.chip_rise_c)
        self._case_c = min(air_c + setup.warmth_ratio * cooling.case_rise_c, warmest_c)
        self._chip_rise_c = 0.0
        self._sensor_c = self._case_c
        self.state = self._sense(0.0)

    @property
    def temperature_c(self) -> float:
        return self._case_c + self._chip_rise_c

    @property
    def clock_ratio(self) -> float:
        """The real clock while there is work."""
        return self._clock_khz / self._levels_khz[-1]

    @property
    def heat_w(self) -> float:
        return self.power_w - self._rest_w

    def apply(self, now_s: float, request: ClockRequest | None) -> None:
        """Set the clock. Without a request, ondemand works at the top and idles at the bottom."""
        top_khz = self._levels_khz[-1]
        allowed_khz = self.spec.clocks_at(self.state.verdict.ceiling_ratio).get(DOMAIN, top_khz)
        if request is None or not self.spec.domains:
            self._ceiling_khz, request = allowed_khz, None
        else:
            wanted_khz = self.spec.domains[0].level_at_most(request.clocks.get(DOMAIN, top_khz))
            self._ceiling_khz = min(wanted_khz, allowed_khz)
        floor_raised = self._floor.is_raised(
            now_s, request, capped=allowed_khz < top_khz, throttled=bool(self._throttled)
        )
        firmware_khz, self._throttled = self._firmware_cap(now_s)
        self._clock_khz = min(self._ceiling_khz, firmware_khz)
        self._idle_khz = self._clock_khz if floor_raised else self._levels_khz[0]

    def run(self, now_s: float, elapsed_s: float, load_ratio: float, air_rise_c: float) -> None:
        """Draw power and warm up, with `load_ratio` of the CPUs busy."""
        setup = self.setup
        self._load_ratio = load_ratio
        self.power_w = self._draw_w(load_ratio, self._clock_khz, self._idle_khz)
        if self.power_w > setup.supply_w:
            self._sagging_until_s = now_s + elapsed_s + UNDER_VOLTAGE_S

        failure = setup.fan_failure
        cooling = setup.cooling
        if failure and failure.start_s <= now_s < failure.end_s:
            cooling = failure.cooling
        heat_ratio = self.heat_w / (setup.kind.busy_w - self._rest_w)
        air_c = cooling.idle_c + setup.ambient_rise_c.at(now_s) + air_rise_c
        case_c = air_c + heat_ratio * cooling.case_rise_c
        self._case_c = settle(self._case_c, case_c, elapsed_s, cooling.case_time_s)
        chip_rise_c = heat_ratio * cooling.chip_rise_c
        self._chip_rise_c = settle(self._chip_rise_c, chip_rise_c, elapsed_s, cooling.chip_time_s)
        self._sensor_c = settle(self._sensor_c, self.temperature_c, elapsed_s, SENSOR_LAG_S)

    def review(self, now_s: float) -> None:
        """Read the sensors and let the guard judge them."""
        self.state = self._sense(now_s)

    def _draw_w(self, load_ratio: float, busy_khz: int, idle_khz: int) -> float:
        kind = self.setup.kind
        busy_w = (kind.busy_w - kind.base_w) * self._switching[busy_khz]
        idle_w = (kind.idle_w - kind.base_w) * self._switching[idle_khz]
        return kind.base_w + load_ratio * busy_w + (1 - load_ratio) * idle_w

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
        load_ratio = min(1.0, max(0.0, self._noise.gauss(self._load_ratio, 0.01)))
        has_clock = bool(self.spec.domains)
        reading = Reading(
            temperature_c=shown_c if self.setup.has_sensor else None,
            actual_khz={DOMAIN: self._clock_khz} if has_clock else {},
            limit_khz={DOMAIN: self._ceiling_khz} if has_clock else {},
            throttled=self._throttled,
            load_ratio=load_ratio,
            memory_available_bytes=self.setup.kind.memory_bytes,
            power_w=self.spec.power.power_w(self.clock_ratio if has_clock else 1.0, load_ratio),
            power_source="estimated",
        )
        verdict = self._guard.review(now_s, reading, self._limit_c)
        return BoardState(
            spec=self.spec, reading=reading, verdict=verdict, temperature_limit_c=self._limit_c
        )
