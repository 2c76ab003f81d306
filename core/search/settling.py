"""Holds a plan while nothing changes, so that noise in the estimates does not move it."""

import math
from typing import NamedTuple

from placerd.core.cost.cost import CostModel
from placerd.core.plan import Plan
from placerd.core.prediction import Prediction

# After a change in the conditions, the estimates get this long to find their new values.
RETUNING_S = 20.0
# A small gain may then change the plan this often. At worst each such change has to be undone.
HOLD_S = 120.0
# A figure that has moved by this factor has changed.
NOTICEABLE = 1.3
# The part of the hold that is left once the forecast for the plan has changed.
LOOSENED = 0.25
# A backlog under a load that has stood for this long shows that the plan was cut too fine.
STEADY_AFTER_S = 5.0
SPARE_STEP_RATIO = 0.1
MAX_SPARE_RATIO = 0.4


class _Premises(NamedTuple):
    """What a plan was chosen for."""

    facts: object
    load_fps: float
    capacity_fps: float
    latency_ms: float
    """0 unless it is the objective, since near capacity it swings on its own."""


class Settling:
    def __init__(self) -> None:
        self.spare_ratio = 0.0
        """For `energy`: the capacity above this load that the boards have proved to need."""
        self._premises: _Premises | None = None
        self._plan: Plan | None = None
        self._retuned = False
        self._disturbed_s = self._replanned_s = -math.inf

    def firmness(self, model: CostModel, plan: Plan, expected: Prediction) -> float:
        """How firmly to hold `plan`, from 0 to 1. `expected` is the forecast for it."""
        now_s, demand = model.observation.time_s, model.demand
        if _was_cut_too_fine(model) and now_s - self._disturbed_s > STEADY_AFTER_S:
            self.spare_ratio = min(self.spare_ratio + SPARE_STEP_RATIO, MAX_SPARE_RATIO)
        if demand.is_surge:
            return 0.0  # The next window will show whether the load has moved.
        timed = model.observation.goal.objective == "latency"
        now = _Premises(
            _facts(model), demand.mean_fps, expected.capacity_fps, timed * expected.latency_ms
        )
        if plan != self._plan:
            self._plan, self._replanned_s = plan, now_s
            if before := self._premises:
                self._premises = now._replace(facts=before.facts, load_fps=before.load_fps)
        before = self._premises
        if before is None or before.facts != now.facts or _moved(before.load_fps, now.load_fps):
            self._premises, self._disturbed_s, self._retuned = now, now_s, False
            self.spare_ratio = 0.0
        if not self._retuned and now_s - self._disturbed_s >= RETUNING_S:
            # The estimates are far better now than just after the change.
            self._premises, self._retuned = now, True
        if not self._retuned or now_s - self._replanned_s >= HOLD_S or _follows_heat(model):
            return 0.0
        moved = before is not None and any(map(_moved, before[2:], now[2:]))
        return LOOSENED if moved and not demand.paused else 1.0


def _was_cut_too_fine(model: CostModel) -> bool:
    """With a target rate, frames may wait only because more than that are offered."""
    goal, traffic = model.observation.goal, model.observation.traffic
    return goal.objective == "energy" and goal.target_fps is None and bool(traffic.backlog_frames)


def _facts(model: CostModel) -> object:
    observation = model.observation
    nodes = [
        (name, view.board.verdict.shedding, round(view.share, 1), view.others_clocks)
        for name, view in observation.nodes.items()
    ]
    return observation.goal, observation.pin, nodes, model.demand.paused


def _moved(before: float, now: float) -> bool:
    return max(before, now) > NOTICEABLE * min(before, now)


def _follows_heat(model: CostModel) -> bool:
    """Where speed counts, a board near its limit needs its clock trimmed all the time."""
    if model.demand.paused or model.observation.goal.objective == "energy":
        return False
    fps = model.demand.offered_fps
    return any(
        node.capped or node.heat(node.levels[-1], min(1.0, fps * elapsed_s[-1])) > allowed
        for node, allowed, elapsed_s in zip(
            model.nodes, model.allowed_heat, model.elapsed_s, strict=True
        )
    )
