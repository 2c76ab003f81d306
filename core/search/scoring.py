"""The reward that the cost model expects of a plan, in the units of `objectives.reward`."""

import math

from placerd.core.cost.cost import CostModel
from placerd.core.objectives import DEFAULT_WEIGHTS, idle_power_w, latency_excess, reference_ms
from placerd.core.prediction import Prediction
from placerd.core.tuning import Tuning

# Running without headroom risks a miss, which is a small part of what a sure one costs.
NO_HEADROOM_WEIGHT = 1.5
# Below any plan that delivers a frame.
NO_ROUTE_SCORE = -100.0
# Most of a board's draw is there whatever the plan, so gains in energy are smaller.
ENERGY_SWITCH_SCALE = 0.3
# While no frames come, every plan draws about the idle power. Being ready for the last load then
# counts for this much of serving it, which still ranks the plans in the same order.
PAUSED_WEIGHT = 0.015


class Scorer:
    def __init__(self, model: CostModel, tuning: Tuning) -> None:
        self._goal = model.observation.goal
        self._demand = model.demand
        self._headroom = tuning.headroom_for(self._goal)
        self._latency_margin = tuning.latency_margin
        self._unit_ms = reference_ms(model.observation.profile)
        self._unit_w = idle_power_w(model.observation)

    def reward(self, prediction: Prediction) -> float:
        if not prediction.capacity_fps:
            return NO_ROUTE_SCORE
        late = self._latency_miss(prediction.latency_ms)
        if self._goal.objective == "throughput":
            return self._speedup(prediction) - late
        missed = late + self._rate_miss(prediction)
        if self._goal.objective == "latency":
            return -math.log(prediction.latency_ms / self._unit_ms) - missed
        reward = -prediction.power_w / self._unit_w - missed
        if self._demand.paused and math.isfinite(self._demand.mean_fps):
            return PAUSED_WEIGHT * (reward + 1) - 1
        return reward

    def gain_unit(self, prediction: Prediction) -> float:
        """The change in reward that stands for a relative gain of 1."""
        if self._goal.objective == "throughput":
            return self._speedup(prediction)
        return ENERGY_SWITCH_SCALE if self._goal.objective == "energy" else 1.0

    def _speedup(self, prediction: Prediction) -> float:
        """Capacity counts even while it is not used: the aim is to be ready."""
        fps = prediction.capacity_fps
        if self._demand.one_at_a_time and prediction.latency_ms:
            fps = min(fps, 1000 / prediction.latency_ms)
        return fps * self._unit_ms / 1000

    def _latency_miss(self, latency_ms: float) -> float:
        excess = latency_excess(self._goal, latency_ms)
        tight = latency_excess(self._goal, latency_ms * self._latency_margin) - excess
        return DEFAULT_WEIGHTS.latency_miss * excess + NO_HEADROOM_WEIGHT * tight

    def _rate_miss(self, prediction: Prediction) -> float:
        if math.isinf(self._demand.required_fps):
            return DEFAULT_WEIGHTS.rate_miss / (1 + self._speedup(prediction))
        cover = prediction.capacity_fps / self._demand.required_fps
        tight = max(0.0, 1 + self._headroom - max(cover, 1.0))
        # However far off the target is, a tenth more frames must outweigh the power that it takes.
        missed = max(0.0, 1 - cover) if cover > 0.5 else 0.5 - math.log(2 * cover) / 2
        return DEFAULT_WEIGHTS.rate_miss * missed + NO_HEADROOM_WEIGHT * tight
