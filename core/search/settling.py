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


class _Premises(NamedTuple):
    """What a plan was chosen for."""

    facts: object
    load_fps: float
    capacity_fps: float
    latency_ms: float
    """0 unless it is the objective, since near capacity it swings on its own."""


class Settling:
    def __init__(self) -> None:
        self._premises: _Premises | None = None
        self._plan: Plan | None = None
        self._retuned = False
        self._disturbed_s = self._replanned_s = -math.inf

    def holds(self, model: CostModel, plan: Plan, expected: Prediction) -> bool:
        """Whether only a large gain should replace `plan`, of which `expected` is the forecast."""
        now_s, demand = model.observation.time_s, model.demand
        timed = model.observation.goal.objective == "latency"
        now = _Premises(
            _facts(model), demand.mean_fps, expected.capacity_fps, timed * expected.latency_ms
        )
        if plan != self._plan:
            self._plan, self._replanned_s = plan, now_s
            if before := self._premises:
                self._premises = now._replace(facts=before.facts, load_fps=before.load_fps)
        if self._premises is None or _differ(self._premises, now, idle=demand.paused):
            self._premises, self._disturbed_s, self._retuned = now, now_s, False
        if not self._retuned and now_s - self._disturbed_s >= RETUNING_S:
            # The estimates are far better now than just after the change.
            self._premises, self._retuned = now, True
        return self._retuned and now_s - self._replanned_s < HOLD_S and not _follows_heat(model)


def _facts(model: CostModel) -> object:
    observation = model.observation
    nodes = [
        (name, view.board.verdict.shedding, round(view.share, 1), view.others_clocks)
        for name, view in observation.nodes.items()
    ]
    return observation.goal, observation.pin, nodes, model.demand.paused


def _differ(before: _Premises, now: _Premises, *, idle: bool) -> bool:
    """Without frames there are no measurements, so only the facts can change."""
    if before.facts != now.facts:
        return True
    figures = zip(before[1:], now[1:], strict=True)
    return not idle and any(max(pair) > NOTICEABLE * min(pair) for pair in figures)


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
