"""Turns decisions and their outcomes into transitions, and keeps out those that would mislead."""

from typing import NamedTuple

from placerd.agents.features import Situation
from placerd.agents.replay import Transition
from placerd.core.objectives import blocked_ratio
from placerd.core.observation import Observation
from placerd.core.prediction import Candidate

# One outage must not outweigh a thousand ordinary periods.
LARGEST_REWARD = 3.0
# A worker reports at its own pace, so its window never matches a control period exactly.
WINDOW_MISMATCH = 2.0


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
    shaped = following.reward + following.readiness - choice.candidate.switch_cost
    relative = (shaped - following.baseline) / following.reward_unit
    bounded = min(max(relative, -LARGEST_REWARD), LARGEST_REWARD)
    return Transition(choice.situation.rows, choice.action, bounded, following.rows)


def _is_outcome_of(choice: Choice, after: Observation) -> bool:
    before, traffic = choice.situation.observation, after.traffic
    elapsed_s = after.time_s - before.time_s
    nodes = (*before.nodes.values(), *after.nodes.values())
    return (
        choice.candidate.plan in (after.plan, after.pending)
        and _task(before) == _task(after)
        and not any(node.stale for node in nodes)
        and elapsed_s / WINDOW_MISMATCH < traffic.window_s < elapsed_s * WINDOW_MISMATCH
        and bool(traffic.offered_frames or traffic.delivered_frames or blocked_ratio(traffic))
    )


def _task(observation: Observation) -> object:
    return observation.goal, observation.pin, observation.profile.model_id, observation.nodes.keys()
