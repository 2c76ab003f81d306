"""How one board heats, learned while it runs.

The board approaches `rest + rise × heat` with one time constant, and the chip runs `jump × heat`
above it within seconds. Heat is the dynamic power as a share of that of all CPUs at the top clock.
"""

import math

import numpy as np

from placerd.core.cost.estimators import Kalman

# Until the board shows otherwise: a bare Pi 4 gains 25 °C with a time constant of 81 s, and a
# board in a closed case gains more.
PRIOR_RISE_C = 25.0
PRIOR_TIME_CONSTANT_S = 60.0
PRIOR_JUMP_C = 5.0
CHIP_TIME_CONSTANT_S = 3.0
# The state: the board's temperature, its resting one, log(rise), log(time constant), the jump.
PRIOR_DEVIATION = np.array([1.0, 8.0, 0.6, 1.2, 4.0])
DRIFT_PER_S = np.array([0.1, 0.5, 0.02, 0.02, 0.05]) ** 2
LOWEST = np.array([-100.0, -40.0, math.log(2.0), math.log(2.0), 0.0])
HIGHEST = np.array([200.0, 150.0, math.log(400.0), math.log(1000.0), 40.0])
SENSOR_DEVIATION_C = 0.5
# Errors that keep one sign mean that the cooling has changed, as when a fan stops.
SURPRISE_C = 0.5
SURPRISE_DRIFT_PER_S = np.array([0.5, 2.5, 0.1, 0.15, 0.0]) ** 2
# Just after such a change the estimate overshoots. While there is still room under the limit, the
# heat is therefore cut no further than to this share of what it lately was.
DEEPEST_CUT_RATIO = 0.8
# After a longer gap nobody knows what heat the board had meanwhile.
MAX_STEP_S = 15.0


class Heating:
    def __init__(self, time_s: float, temperature_c: float, heat: float) -> None:
        board_c = temperature_c - PRIOR_JUMP_C * heat
        rise, time_constant = math.log(PRIOR_RISE_C), math.log(PRIOR_TIME_CONSTANT_S)
        prior = np.array([board_c, board_c, rise, time_constant, PRIOR_JUMP_C])
        self._filter = Kalman(prior, PRIOR_DEVIATION)
        self._time_s = time_s
        self._chip_heat = heat
        self._bias_c = 0.0
        self._unpack()

    def observe(self, time_s: float, temperature_c: float, heat: float) -> None:
        """`heat` is what the board has had since the last reading."""
        elapsed_s, self._time_s = time_s - self._time_s, time_s
        if elapsed_s > MAX_STEP_S:
            self._chip_heat = heat
            self._filter.mean[0] = temperature_c - self._jump_c * heat
        elif elapsed_s > 0:
            self._advance(elapsed_s, heat)
            error_c = temperature_c - self._filter.mean[0] - self._jump_c * self._chip_heat
            self._bias_c += 0.3 * (error_c - self._bias_c)
            gradient = np.array([1.0, 0.0, 0.0, 0.0, self._chip_heat])
            self._filter.correct(error_c, gradient, SENSOR_DEVIATION_C**2)
            self._filter.mean = np.minimum(np.maximum(self._filter.mean, LOWEST), HIGHEST)
        self._unpack()

    def steady_c(self, heat: float) -> float:
        return self._rest_c + (self._rise_c + self._jump_c) * heat

    def allowed_heat(self, ceiling_c: float, horizon_s: float) -> float:
        """The heat that brings the chip to `ceiling_c` in `horizon_s`. It may be negative."""
        board = 1 - math.exp(-horizon_s / self._time_constant_s)
        chip = 1 - math.exp(-horizon_s / CHIP_TIME_CONSTANT_S)
        idle_c = self._board_c + board * (self._rest_c - self._board_c)
        idle_c += (1 - chip) * self._jump_c * self._chip_heat
        allowed = (ceiling_c - idle_c) / (board * self._rise_c + chip * self._jump_c)
        under_ceiling = self._board_c + self._jump_c * self._chip_heat < ceiling_c
        if under_ceiling and math.isfinite(horizon_s):
            return max(allowed, DEEPEST_CUT_RATIO * self._chip_heat)
        return allowed

    def _advance(self, elapsed_s: float, heat: float) -> None:
        self._chip_heat += (heat - self._chip_heat) * -math.expm1(-elapsed_s / CHIP_TIME_CONSTANT_S)
        steps = elapsed_s / self._time_constant_s
        kept = math.exp(-steps)
        rise_c = self._rise_c * heat
        gap_c = self._board_c - self._rest_c - rise_c
        gradient = np.array([kept, 1 - kept, (1 - kept) * rise_c, gap_c * kept * steps, 0.0])
        self._filter.move_first(self._rest_c + rise_c + gap_c * kept, gradient)
        drift = SURPRISE_DRIFT_PER_S if abs(self._bias_c) > SURPRISE_C else DRIFT_PER_S
        self._filter.drift(drift * elapsed_s)

    def _unpack(self) -> None:
        state: list[float] = self._filter.mean.tolist()
        self._board_c, self._rest_c, log_rise, log_time_constant, self._jump_c = state
        self._rise_c = math.exp(log_rise)
        self._time_constant_s = math.exp(log_time_constant)
