"""A board under the guard, with physics that share nothing with the guard's own reckoning.

A die sits on a heat sink. Power is frequency times voltage squared plus a leakage that grows with
temperature, and the sensor is late, noisy and coarse.
"""

import math
import random
from collections import deque
from dataclasses import dataclass, replace

from placerd.controllers.guard import ThermalGuard
from placerd.controllers.sensors.meters import model_for
from placerd.core.board import BoardSpec, FrequencyDomain, Reading

LIMIT_C = 75.0


def _domain(name, cpu_count, levels_mhz):
    levels_khz = tuple(round(mhz * 1000) for mhz in levels_mhz)
    return FrequencyDomain(name=name, frequencies_khz=levels_khz, cpu_count=cpu_count)


def _spec(model, *domains):
    return BoardSpec(model=model, domains=domains, power=model_for(model))


_RK_MHZ = (408, 600, 816, 1008, 1200, 1416, 1608, 1800)
SPECS = {
    "pi3": _spec("Raspberry Pi 3", _domain("policy0", 4, range(600, 1401, 100))),
    "pi4": _spec("Raspberry Pi 4", _domain("policy0", 4, range(600, 1501, 100))),
    "pi5": _spec("Raspberry Pi 5", _domain("policy0", 4, range(1500, 2401, 100))),
    "rk3588": _spec(
        "ROCK 5B",
        _domain("policy0", 4, _RK_MHZ),
        _domain("policy4", 4, (*_RK_MHZ, 2016, 2208, 2400)),
    ),
    "x86": _spec("unknown", _domain("policy0", 4, range(700, 3401, 100))),
}
# The voltage at the lowest level, as a share of that at the top.
_LOW_VOLTAGE = {"pi3": 0.9, "pi4": 1.0, "pi5": 0.86, "rk3588": 0.7, "x86": 0.7}


@dataclass(frozen=True)
class Physics:
    board: str = "pi4"
    idle_c: float = 50.0
    sink_rise_c: float = 36.0
    """From idle to all CPUs at the top level, like `die_rise_c`."""
    sink_time_s: float = 80.0
    die_rise_c: float = 4.0
    die_time_s: float = 2.0
    leakage_per_c: float = 0.002
    lag_s: float = 0.0
    noise_c: float = 0.2
    resolution_c: float = 0.5

    @property
    def spec(self):
        return SPECS[self.board]

    def power(self, clocks, load_ratio, die_c):
        """1 is all CPUs at the top level and at the limit."""
        dynamic = 0.0
        for domain in self.spec.domains:
            low, top, khz = (
                domain.frequencies_khz[0],
                domain.frequencies_khz[-1],
                clocks[domain.name],
            )
            voltage = 1 - (1 - _LOW_VOLTAGE[self.board]) * (top - khz) / (top - low)
            dynamic += khz / top * voltage**2 / len(self.spec.domains)
        return dynamic * load_ratio * (1 + self.leakage_per_c * (die_c - LIMIT_C))

    def settles_at_c(self, clocks, load_ratio=1.0):
        """Exact for a board that settles at the limit, which is all that is asked of it."""
        rise_c = self.sink_rise_c + self.die_rise_c
        return self.idle_c + rise_c * self.power(clocks, load_ratio, LIMIT_C)

    def sustainable_ratio(self, load_ratio=1.0):
        """The highest fixed level that stays under the limit."""
        settings = [self.spec.clocks_at(percent / 100) for percent in range(101)]
        cool = [clocks for clocks in settings if self.settles_at_c(clocks, load_ratio) <= LIMIT_C]
        return max(map(self.spec.clock_ratio, cool))

    def surge_c(self, seconds=3.0):
        """How far it heats in `seconds`, from idle to all CPUs at the top level."""
        die_c = self.die_rise_c * -math.expm1(-seconds / self.die_time_s)
        return die_c + self.sink_rise_c * -math.expm1(-seconds / self.sink_time_s)


def random_physics(rng, *, surge_c=(0, 9)):
    """A board whose top level is too hot and whose lowest is not, sometimes only just."""
    while True:
        physics = Physics(
            board=rng.choice(sorted(SPECS)),
            idle_c=0.0,
            sink_rise_c=rng.uniform(15, 60),
            sink_time_s=math.exp(rng.uniform(math.log(5), math.log(400))),
            die_rise_c=rng.uniform(0, 12),
            die_time_s=rng.uniform(0.3, 5),
            leakage_per_c=rng.uniform(0, 0.005),
            lag_s=rng.choice([0, 2, 2, rng.uniform(0, 2)]),
            noise_c=rng.uniform(0, 0.4),
            resolution_c=rng.choice([0.001, 0.5, 1.0]),
        )
        if surge_c[0] <= physics.surge_c() <= surge_c[1]:
            break
    low_c, top_c = (physics.settles_at_c(physics.spec.clocks_at(ratio)) for ratio in (0, 1))
    at_limit_c = low_c + (top_c - low_c) * rng.choice([0.001, rng.random(), rng.random()])
    return replace(physics, idle_c=LIMIT_C - at_limit_c)


class Bench:
    """Runs the guard against `physics`, which may be swapped between runs."""

    def __init__(self, physics, *, start_c, period_s=1.0, seed=0):
        self.physics = physics
        self.now_s = 0.0
        self.sink_c, self.die_above_c = start_c, 0.0
        self.clocks = physics.spec.clocks_at(1)
        self.verdict = None
        self._period_s = period_s
        self._guard = ThermalGuard(physics.spec)
        self._rng = random.Random(seed)
        self._load_ratio = 0.0
        self._past = deque([(0.0, start_c)])

    @property
    def die_c(self):
        return self.sink_c + self.die_above_c

    def run(self, seconds, *, load=lambda bench: 1.0, plan=lambda bench: 1.0):
        """Returns each tick's highest true temperature, clock ratio and verdict."""
        ticks = []
        spec = self.physics.spec
        for _ in range(round(seconds / self._period_s)):
            self.verdict = self._guard.review(self.now_s, self._reading(), LIMIT_C)
            self.clocks = spec.clocks_at(min(plan(self), self.verdict.ceiling_ratio))
            self._load_ratio = load(self)
            ticks.append((self._advance(), spec.clock_ratio(self.clocks), self.verdict))
        return ticks

    def _advance(self):
        physics, peak_c = self.physics, -math.inf
        steps = math.ceil(self._period_s / 0.25)
        step_s = self._period_s / steps
        for _ in range(steps):
            power = physics.power(self.clocks, self._load_ratio, self.die_c)
            sink_gap_c = physics.idle_c + physics.sink_rise_c * power - self.sink_c
            self.sink_c -= sink_gap_c * math.expm1(-step_s / physics.sink_time_s)
            die_gap_c = physics.die_rise_c * power - self.die_above_c
            self.die_above_c -= die_gap_c * math.expm1(-step_s / physics.die_time_s)
            self.now_s += step_s
            self._past.append((self.now_s, self.die_c))
            peak_c = max(peak_c, self.die_c)
        return peak_c

    def _reading(self):
        physics = self.physics
        while len(self._past) > 1 and self._past[1][0] <= self.now_s - physics.lag_s + 1e-9:
            self._past.popleft()
        sensed_c = self._past[0][1] + self._rng.gauss(0, physics.noise_c)
        return Reading(
            temperature_c=round(sensed_c / physics.resolution_c) * physics.resolution_c,
            actual_khz=self.clocks,
            limit_khz=self.clocks,
            load_ratio=self._load_ratio,
            memory_available_bytes=0,
            power_w=0.0,
            power_source="estimated",
        )


def random_schedule(rng):
    """A share of full load, or of the top clock, as a function of the bench. Most are hostile."""
    low, span_s = rng.choice([0, 0, rng.random()]), math.exp(rng.uniform(0, math.log(200)))
    ambush_c = LIMIT_C - rng.uniform(0, 8)
    draws = [rng.random() for _ in range(97)]
    return rng.choice(
        [
            lambda bench: 1.0,
            lambda bench: 1.0 if bench.now_s // span_s % 2 else low,
            lambda bench: 1.0 if bench.now_s > 200 else draws[0],
            lambda bench: draws[int(bench.now_s // span_s) % len(draws)],
            # It sees the true temperature, and strikes when the board is already hot.
            lambda bench: 1.0 if bench.die_c > ambush_c else 0.3 + 0.6 * draws[1],
        ]
    )


def hostile_run(seed, *, surge_c=(0, 9), seconds=300):
    """The highest temperature reached on a random board, from a random start under the limit."""
    rng = random.Random(seed)
    physics = random_physics(rng, surge_c=surge_c)
    # From any hotter start, the die's own jump at the lowest level would pass the limit.
    lowest_power = physics.power(physics.spec.clocks_at(0), 1.0, LIMIT_C)
    hottest_c = LIMIT_C - 0.1 - physics.die_rise_c * lowest_power
    start_c = rng.choice([hottest_c, physics.idle_c, rng.uniform(physics.idle_c, hottest_c)])
    bench = Bench(physics, start_c=min(start_c, hottest_c), seed=seed)
    load, plan = random_schedule(rng), random_schedule(rng)
    return max(peak_c for peak_c, _, _ in bench.run(seconds, load=load, plan=plan))


def ambush(seed, *, surge_c=(7, 9), warned=False):
    """The highest temperature when a part load that has settled at the limit becomes a full one.

    A guard that is `warned` has seen the board heat up from cold.
    """
    rng = random.Random(seed)
    physics = random_physics(rng, surge_c=surge_c)
    bench = Bench(physics, start_c=physics.idle_c, seed=seed)
    if warned:
        bench.run(10, load=lambda bench: 0.0)
        bench.run(20)
    part_load = rng.uniform(0.1, 0.8)
    bench.physics = replace(physics, sink_time_s=min(20, physics.sink_time_s))
    bench.run(120, load=lambda bench: part_load)
    bench.physics = physics
    return max(peak_c for peak_c, _, _ in bench.run(30))
