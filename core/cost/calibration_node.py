"""What measurements have taught the cost model about one node."""

import math

from placerd.core.cost.estimators import WeightedMean
from placerd.core.cost.thermal import Heating
from placerd.core.cost.timing import NodeTiming
from placerd.core.observation import NodeView

# Firmware throttling comes and goes between readings, so a cap is remembered for a moment.
FIRMWARE_CAP_MEMORY_S = 3.0
# A GPU makes a node's blocks faster, but its codecs still run on a CPU.
MIN_CODEC_SLOWNESS = 0.25


class NodeCalibration:
    """One node's speed, load and heating."""

    def __init__(self, view: NodeView) -> None:
        self.timing = NodeTiming(max(view.slowness, 1e-6))
        self.heating: Heating | None = None
        self.codec_slowness = WeightedMean(
            max(view.slowness, MIN_CODEC_SLOWNESS), prior_weight=0.01, memory=1.0
        )
        self.background_load = WeightedMean(0.0, prior_weight=0.1, memory=5.0)
        self.busy_load = WeightedMean(1.0, prior_weight=0.3, memory=5.0)
        """What a worker that never rests adds to the load: less than 1 if it leaves CPUs idle."""
        self.clock_ratio = view.board.working_clock_ratio
        self.clock_doubt = 0.0
        self.firmware_cap = 1.0
        self._capped_until_s = -math.inf

    def see_clock(self, time_s: float, view: NodeView) -> None:
        spec, reading = view.board.spec, view.board.reading
        ratio = view.board.working_clock_ratio
        self.clock_doubt = abs(math.log(ratio / self.clock_ratio)) / 2
        self.clock_ratio = ratio
        if reading.throttled and ratio < 0.98 * spec.clock_ratio(reading.limit_khz):
            self.firmware_cap, self._capped_until_s = ratio, time_s + FIRMWARE_CAP_MEMORY_S
        elif time_s > self._capped_until_s or ratio > self.firmware_cap:
            self.firmware_cap = 1.0

    def see_load(self, load_ratio: float, busy_ratio: float, window_s: float) -> None:
        """Share the board's load out between the worker and everything else."""
        # A full board hides how much more was wanted.
        idle_ratio = 0.0 if load_ratio > 0.98 else max(0.0, 1 - busy_ratio)
        others = max(0.0, load_ratio - self.busy_load.value * busy_ratio)
        self.background_load.add(others, window_s * idle_ratio**4)
        if busy_ratio > 0.1:
            own = (load_ratio - self.background_load.value) / busy_ratio
            self.busy_load.add(min(max(own, 0.02), 1.0), window_s * busy_ratio**2)

    def see_temperature(self, time_s: float, view: NodeView) -> None:
        reading = view.board.reading
        heat = reading.load_ratio * self.clock_ratio**view.board.spec.power.clock_exponent
        if reading.temperature_c is None:
            self.heating = None
        elif self.heating is None:
            self.heating = Heating(time_s, reading.temperature_c, heat)
        else:
            self.heating.observe(time_s, reading.temperature_c, heat)
