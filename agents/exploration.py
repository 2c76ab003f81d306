"""Trying other candidates on a cluster that is doing real work, within a budget."""

import numpy as np

from placerd.agents.features import Situation

CHANCE = 0.15
# In shares of one period's reward: what a single try may be expected to lose, what all of them
# may lose for each period that passes, and how much of that can be saved up.
LARGEST_LOSS = 0.15
ALLOWANCE_PER_STEP = 0.003
LARGEST_SAVINGS = 1.0


class Explorer:
    def __init__(self, rng: np.random.Generator) -> None:
        self._rng = rng
        self._savings = LARGEST_SAVINGS

    def vary(self, action: int, situation: Situation) -> int:
        """Mostly `action`; now and then a candidate that is nearly as good and quick to undo."""
        self._savings = min(self._savings + ALLOWANCE_PER_STEP, LARGEST_SAVINGS)
        if self._savings < LARGEST_LOSS or self._rng.random() >= CHANCE or not _calm(situation):
            return action
        scores = [candidate.score / situation.reward_unit for candidate in situation.candidates]
        others = [
            other
            for other, score in enumerate(scores)
            if other != action
            and scores[action] - score <= LARGEST_LOSS
            and _ready(other, situation)
        ]
        if not others:
            return action
        tried = int(self._rng.choice(others))
        self._savings -= max(scores[action] - scores[tried], 0.0)
        return tried


def _calm(situation: Situation) -> bool:
    """Nothing is being built, and every guard is at rest on fresh news."""
    observation = situation.observation
    troubled = (node.stale or node.board.verdict.reason for node in observation.nodes.values())
    return observation.pending is None and not any(troubled)


def _ready(action: int, situation: Situation) -> bool:
    plan, nodes = situation.candidates[action].plan, situation.observation.nodes
    return all(
        span in nodes[name].ready_spans for name in plan.nodes for span in plan.spans_on(name)
    )
