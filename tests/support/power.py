"""A board under a power cap, whose draw shares nothing with the guard's own reckoning."""

import math
import random
from dataclasses import dataclass

import numpy as np

from placerd.controllers.guard import Guard
from placerd.core.board import Caps, Reading
from tests.support.thermal import LIMIT_C, SPECS, Physics

WINDOW_S = 10


@dataclass(frozen=True)
class Draw:
    """A board with a meter, which draws other than its model says."""

    board: str = "pi5"
    idle_ratio: float = 1.0
    dynamic_ratio: float = 1.0
    meter_noise_ratio: float = 0.0

    @property
    def spec(self):
        return SPECS[self.board]

    def power_w(self, clock_ratio, load_ratio):
        model = self.spec.power
        share = Physics(self.board).power(self.spec.clocks_at(clock_ratio), load_ratio, LIMIT_C)
        dynamic_w = self.dynamic_ratio * (model.busy_w - model.idle_w)
        return self.idle_ratio * model.idle_w + share * dynamic_w


def random_draw(rng):
    return Draw(
        board=rng.choice(["pi3", "pi4", "pi5"]),
        idle_ratio=rng.uniform(0.6, 1.5),
        dynamic_ratio=rng.uniform(0.7, 1.3),
        meter_noise_ratio=rng.uniform(0, 0.02),
    )


class PowerBench:
    """Runs the guard once a second against `draw`. The worker rests as the guard says."""

    def __init__(self, draw, cap_w, *, seed=0):
        self.draw = draw
        self.cap_w = cap_w
        self.guard = Guard(draw.spec)
        self.now_s = 0.0
        self.verdict = None
        self._rng = random.Random(seed)
        self._ceiling_ratio, self._load_ratio = 1.0, 0.0

    def run(self, seconds, *, load=lambda bench: 1.0, others_ratio=0.0):
        """Returns each second's true power and verdict."""
        ticks = []
        for _ in range(seconds):
            caps = Caps(max_power_w=self.cap_w)
            self.verdict = self.guard.review(self.now_s, self._reading(), LIMIT_C, caps)
            self._ceiling_ratio = self.verdict.ceiling_ratio
            own_ratio = min(load(self), self.verdict.duty_ratio)
            self._load_ratio = others_ratio + (1 - others_ratio) * own_ratio
            ticks.append((self.draw.power_w(self._ceiling_ratio, self._load_ratio), self.verdict))
            self.now_s += 1
        return ticks

    def _reading(self):
        clocks = self.draw.spec.clocks_at(self._ceiling_ratio)
        error = self._rng.gauss(1, self.draw.meter_noise_ratio)
        return Reading(
            temperature_c=None,
            actual_khz=clocks,
            limit_khz=clocks,
            load_ratio=self._load_ratio,
            memory_available_bytes=0,
            power_w=error * self.draw.power_w(self._ceiling_ratio, self._load_ratio),
            power_source="measured",
        )


def random_load(rng):
    """A share of full load, as a function of the bench."""
    low, span_s = rng.choice([0, 0, rng.random()]), math.exp(rng.uniform(0, math.log(40)))
    draws = [rng.random() for _ in range(97)]
    return rng.choice(
        [
            lambda bench: 1.0,
            lambda bench: 1.0 if bench.now_s // span_s % 2 else low,
            lambda bench: draws[int(bench.now_s // span_s) % len(draws)],
        ]
    )


def highest_mean_w(stretches):
    """Over any 10 s of these lengths and powers. Such a window has a change at one end."""
    lengths_s, powers_w = np.array([(0.0, 0.0), *stretches]).T
    times_s, energies_j = np.cumsum(lengths_s), np.cumsum(lengths_s * powers_w)
    starts_s = np.clip([*times_s, *(times_s - WINDOW_S)], 0, times_s[-1] - WINDOW_S)
    before_j, after_j = np.interp([starts_s, starts_s + WINDOW_S], times_s, energies_j)
    return (after_j - before_j).max() / WINDOW_S
