"""Turns decisions and their outcomes into transitions, and keeps out those that would mislead."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from placerd.agents.features import Situation
from placerd.agents.network import Floats
from placerd.agents.training.replay import Transition
from placerd.core.objectives import blocked_ratio
from placerd.core.observation import Observation
from placerd.core.prediction import Candidate

# One outage must not outweigh a thousand ordinary periods.
MAX_REWARD = 3.0
# The planner asks a switch to gain its cost in every period. The agent pays once, for this many.
SWITCH_PAYBACK_STEPS = 5
# A worker reports at its own pace, so its window never matches a control period exactly.
WINDOW_MISMATCH = 2.0
# Twice the longest control period. After such a gap, the daemon was paused or stalled.
MAX_STEP_S = 20.0


class Choice(NamedTuple):
    situation: Situation
    action: int

    @property
    def candidate(self) -> Candidate:
        return self.situation.candidates[self.action]


def transition(choice: Choice, following: Situation) -> Transition | None:
    """What the choice teaches, or None if what followed cannot be put down to it.

    The reward is taken relative to the baseline as it stands afterwards. That is what could have
    been had in the conditions that came about, so the luck of the link and the load cancels out.
    """
    if not _is_outcome_of(choice, following.observation):
        return None
    switch_cost = SWITCH_PAYBACK_STEPS * choice.candidate.switch_cost
    shaped = following.reward + following.readiness - switch_cost
    relative = (shaped - following.baseline) / following.reward_unit
    bounded = min(max(relative, -MAX_REWARD), MAX_REWARD)
    return Transition(choice.situation.rows, choice.action, bounded, following.rows)


def gains_of(worths: Sequence[float], situation: Situation) -> Floats:
    """What candidates that were all tried gained over the first, in the units of a transition."""
    gains = (np.array(worths) - worths[0]) / situation.reward_unit
    bounded: Floats = np.clip(gains, -MAX_REWARD, MAX_REWARD).astype(np.float32)
    return bounded


def _is_outcome_of(choice: Choice, after: Observation) -> bool:
    before, traffic = choice.situation.observation, after.traffic
    elapsed_s = after.time_s - before.time_s
    nodes = (*before.nodes.values(), *after.nodes.values())
    return (
        choice.candidate.plan in (after.plan, after.pending)
        and _task(before) == _task(after)
        and elapsed_s <= MAX_STEP_S
        and not any(node.stale for node in nodes)
        and elapsed_s / WINDOW_MISMATCH < traffic.window_s < elapsed_s * WINDOW_MISMATCH
        and bool(traffic.offered_frames or traffic.delivered_frames or blocked_ratio(traffic))
    )


def _task(observation: Observation) -> object:
    nodes = observation.nodes.items()
    unsensed = {name: node.board.reading.temperature_c is None for name, node in nodes}
    return observation.goal, observation.pin, observation.profile.model_id, unsensed
