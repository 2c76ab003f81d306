"""What a board draws at any clock and load: its power model, corrected by its meter.

A meter gives a snapshot every few seconds, which catches a frame or misses it. The load is a true
mean. So the meter corrects the model, and the model says how much energy was used.
"""

import math

import numpy as np

from placerd.core.board import PowerModel, Reading
from placerd.core.cost.estimators import Kalman

# How far a board may be from its model: idle, as cameras and disks add to it, and above idle.
PRIOR_DEVIATION_RATIO = np.array([0.4, 0.4])
# How fast that may change, as when another model starts or a fan speeds up.
DRIFT_RATIO_PER_ROOT_S = np.array([0.01, 0.05])
METER_NOISE_RATIO = 0.02
# A meter that repeats itself for less than this may just not have been read again.
SLOWEST_METER_PERIOD_S = 5.0
MIN_DYNAMIC_RATIO = 0.2
# Snapshots of a part load teach slowly, so a board with a meter starts from the safe side.
FIRST_DYNAMIC_RATIO = 1.3


class PowerEstimate:
    """Its `heat` is power above idle, as a share of that of all CPUs at the top level."""

    def __init__(self, model: PowerModel) -> None:
        self._prior_w = np.array([model.idle_w, max(model.busy_w - model.idle_w, 0.01)])
        self._filter = Kalman(self._prior_w, PRIOR_DEVIATION_RATIO * self._prior_w)
        self._learned_s = -math.inf
        self._learned_w: float | None = None
        self.idle_w, self.dynamic_w = map(float, self._prior_w)
        self.idle_doubt_w = 0.0
        """The standard deviation of `idle_w`. Without a meter nothing could correct it, so 0."""

    def power_w(self, heat: float) -> float:
        return self.idle_w + self.dynamic_w * heat

    def heat_at(self, power_w: float) -> float:
        return (power_w - self.idle_w) / self.dynamic_w

    def learn(self, now_s: float, reading: Reading, full_heat: float) -> None:
        """`full_heat` is what the clock since the last reading would make under full load."""
        elapsed_s, load_ratio = now_s - self._learned_s, reading.load_ratio
        is_news = reading.power_w != self._learned_w or elapsed_s >= SLOWEST_METER_PERIOD_S
        if reading.power_source != "measured" or not is_news:
            return
        if self._learned_w is None:
            self._filter.mean[1] = self.dynamic_w = FIRST_DYNAMIC_RATIO * self.dynamic_w
        self._learned_s, self._learned_w = now_s, reading.power_w
        self._filter.drift((DRIFT_RATIO_PER_ROOT_S * self._prior_w) ** 2 * elapsed_s)
        heat = full_heat * load_ratio
        snapshot_variance = (self.dynamic_w * full_heat) ** 2 * load_ratio * (1 - load_ratio)
        self._filter.correct(
            reading.power_w - self.power_w(heat),
            np.array([1.0, heat]),
            snapshot_variance + (METER_NOISE_RATIO * reading.power_w) ** 2,
        )
        self._filter.mean = np.maximum(self._filter.mean, [0, MIN_DYNAMIC_RATIO] * self._prior_w)
        self.idle_w, self.dynamic_w = map(float, self._filter.mean)
        self.idle_doubt_w = self._filter.deviation(0)
