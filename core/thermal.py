"""How one board heats, learned while it runs.

The temperature approaches `rest + rise × heat` with one time constant, where heat is the dynamic
power as a share of that of all CPUs at the top clock.
"""

import math

import numpy as np

from placerd.core.estimators import Kalman

# Until the board shows otherwise: a bare Pi 4 gains 25 °C with a time constant of 81 s, a board in
# a case gains more, and a die moves faster than its board.
PRIOR_RISE_C = 30.0
PRIOR_TIME_CONSTANT_S = 40.0
# The state is the temperature, the resting temperature, log(rise) and log(time constant).
PRIOR_DEVIATION = np.array([1.0, 10.0, 0.6, 1.2])
DRIFT_PER_S = np.array([0.1, 0.5, 0.02, 0.02]) ** 2
LOWEST = np.array([-100.0, -40.0, math.log(2.0), math.log(2.0)])
HIGHEST = np.array([200.0, 150.0, math.log(400.0), math.log(1000.0)])
SENSOR_DEVIATION_C = 0.5
# Errors that keep one sign mean that the cooling has changed, as when a fan stops.
SURPRISE_C = 0.5
SURPRISE_DRIFT_PER_S = np.array([0.3, 4.0, 0.1, 0.0]) ** 2
# After a longer gap nobody knows what heat the board had meanwhile.
LONGEST_STEP_S = 15.0
_TEMPERATURE = np.array([1.0, 0.0, 0.0, 0.0])


class Heating:
    def __init__(self, time_s: float, temperature_c: float) -> None:
        prior = [
            temperature_c,
            temperature_c,
            math.log(PRIOR_RISE_C),
            math.log(PRIOR_TIME_CONSTANT_S),
        ]
        self._filter = Kalman(np.array(prior), PRIOR_DEVIATION)
        self._time_s = time_s
        self._bias_c = 0.0
        self._publish()

    def observe(self, time_s: float, temperature_c: float, heat: float) -> None:
        """`heat` is what the board has had since the last reading."""
        elapsed_s, self._time_s = time_s - self._time_s, time_s
        if 0 < elapsed_s <= LONGEST_STEP_S:
            self._advance(elapsed_s, heat)
            error_c = temperature_c - self._filter.mean[0]
            self._bias_c += 0.3 * (error_c - self._bias_c)
            self._filter.correct(error_c, _TEMPERATURE, SENSOR_DEVIATION_C**2)
            self._filter.mean = np.minimum(np.maximum(self._filter.mean, LOWEST), HIGHEST)
        else:
            self._filter.mean[0] = temperature_c
        self._publish()

    def steady_c(self, heat: float) -> float:
        return self.rest_c + self.rise_c * heat

    def allowed_heat(self, ceiling_c: float, horizon_s: float) -> float:
        """The heat that brings the board to `ceiling_c` in `horizon_s`. It may be negative."""
        approach = 1 - math.exp(-horizon_s / self.time_constant_s)
        steady_c = self.temperature_c + (ceiling_c - self.temperature_c) / approach
        return (steady_c - self.rest_c) / self.rise_c

    def _advance(self, elapsed_s: float, heat: float) -> None:
        steps = elapsed_s / self.time_constant_s
        kept = math.exp(-steps)
        gap_c = self.temperature_c - self.steady_c(heat)
        gradient = [kept, 1 - kept, (1 - kept) * self.rise_c * heat, gap_c * kept * steps]
        self._filter.move_first(self.steady_c(heat) + gap_c * kept, np.array(gradient))
        drift = SURPRISE_DRIFT_PER_S if abs(self._bias_c) > SURPRISE_C else DRIFT_PER_S
        self._filter.drift(drift * elapsed_s)

    def _publish(self) -> None:
        temperature_c, rest_c, log_rise, log_time_constant = self._filter.mean.tolist()
        self.temperature_c: float = temperature_c
        self.rest_c: float = rest_c
        self.rise_c = math.exp(log_rise)
        self.time_constant_s = math.exp(log_time_constant)
