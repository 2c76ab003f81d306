"""Trying other candidates on a cluster that is doing real work, within a budget."""

import statistics
from collections import deque

import numpy as np

from placerd.agents.features import Situation
from placerd.core.board import Clocks

CHANCE = 0.05
# A try is kept up, because heat, queues and firmware all take seconds to answer.
TRY_STEPS = 7
# In shares of one period's reward: what a try may be predicted to lose in each period, what all
# tries together may really lose for each period that passes, and how much of that can be saved up.
MAX_LOSS = 0.12
ALLOWANCE_PER_STEP = 0.003
MAX_SAVINGS = 0.5


class Explorer:
    """A try is charged what it cost against the periods before it, and none starts in debt."""

    def __init__(self, rng: np.random.Generator) -> None:
        self._rng = rng
        self._savings = MAX_SAVINGS
        self._usual: deque[float] = deque(maxlen=TRY_STEPS)
        self._tried_steps = 0
        self._tried_clocks: dict[str, Clocks] = {}
        self._try_cost = 0.0

    def vary(self, action: int, situation: Situation) -> int:
        """Mostly `action`; now and then a candidate that is nearly as good and quick to undo."""
        earned = situation.reward + situation.readiness
        self._savings = min(self._savings + ALLOWANCE_PER_STEP, MAX_SAVINGS)
        if self._tried_steps:
            self._try_cost += (statistics.fmean(self._usual) - earned) / situation.reward_unit
            return self._go_on(action, situation)
        self._usual.append(earned)
        idle = not situation.observation.traffic.offered_frames
        if idle or self._savings <= 0 or self._rng.random() >= CHANCE:
            return action
        others = _worth_trying(action, situation)
        if not others:
            return action
        tried = int(self._rng.choice(others))
        self._tried_steps, self._tried_clocks = 1, situation.candidates[tried].plan.clocks
        return tried

    def end_try(self) -> None:
        self._savings -= self._try_cost
        self._tried_steps, self._try_cost = 0, 0.0

    def _go_on(self, action: int, situation: Situation) -> int:
        """Keep the plan that is being tried, or else at least its clocks."""
        alike = [
            other
            for other in _worth_trying(action, situation)
            if situation.candidates[other].plan.clocks == self._tried_clocks
        ]
        if alike and self._tried_steps < TRY_STEPS and self._try_cost < MAX_SAVINGS:
            self._tried_steps += 1
            return next((other for other in alike if other == situation.in_force), alike[0])
        self.end_try()
        return action


def _worth_trying(action: int, situation: Situation) -> list[int]:
    """None while stages are being built, a guard is at work, or a node's news is old."""
    nodes = situation.observation.nodes
    troubled = any(node.stale or node.board.verdict.reason for node in nodes.values())
    if troubled or situation.observation.pending:
        return []
    lowest_score = situation.candidates[action].score - MAX_LOSS * situation.reward_unit
    ready = situation.observation.ready_sessions
    return [
        other
        for other, candidate in enumerate(situation.candidates)
        if other != action and candidate.score >= lowest_score and candidate.plan.sessions <= ready
    ]
