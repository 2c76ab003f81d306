"""The default policy: a trained Q-network picks from the planner's shortlist. It needs no torch."""

from pathlib import Path

import numpy as np

from placerd.agents.checkpoint import SHIPPED_WEIGHTS, Checkpoint, read_checkpoint, read_or_shipped
from placerd.agents.features import FeatureReader, Situation
from placerd.agents.network import QNetwork
from placerd.core.observation import Observation
from placerd.core.plan import Plan
from placerd.core.planner import Planner
from placerd.core.problem import Problem

# The Q-values are about this uncertain. Without a margin, the agent would flap between near ties.
DEPARTURE_MARGIN = 0.02
# Most of a board's draw is there whatever the plan, so gains in energy are smaller.
ENERGY_MARGIN = 0.005


def best_action(network: QNetwork, situation: Situation) -> int:
    """The highest Q-value. A new plan other than the cost model's favourite must win clearly."""
    for_energy = situation.observation.goal.objective == "energy"
    margin = ENERGY_MARGIN if for_energy else DEPARTURE_MARGIN
    margins = np.full(len(situation.candidates), margin)
    margins[0] = 0
    if situation.in_force is not None:
        margins[situation.in_force] = -situation.settled_bonus
    if situation.observation.traffic.backlog_frames:
        margins[_need_other_stages(situation)] = np.inf
    return int(np.argmax(network.q_values(situation.rows) - margins))


def _need_other_stages(situation: Situation) -> list[bool]:
    """Which candidates have a stage that is neither built, being built, nor the favourite's.

    Training takes stages as built, so the network cannot know what that costs frames that wait.
    """
    observation, plans = situation.observation, [each.plan for each in situation.candidates]
    incumbent = observation.pending or observation.plan
    usable = observation.ready_sessions | incumbent.sessions | plans[0].sessions
    return [not plan.sessions <= usable for plan in plans]


class DqnPolicy:
    """It remembers the recent past, so each cluster needs its own.

    With `strict=False`, a checkpoint that cannot be used is a problem to report, not an error, and
    the shipped weights stand in.
    """

    def __init__(self, checkpoint: Path | None = None, *, strict: bool = True) -> None:
        self.problems: tuple[Problem, ...] = ()
        if strict:
            loaded = read_checkpoint(checkpoint or SHIPPED_WEIGHTS)
        else:
            loaded, self.problems = read_or_shipped(checkpoint)
        self._network = loaded.network
        self._reader = FeatureReader()

    def decide(self, observation: Observation, planner: Planner) -> Plan:
        situation = self._reader.read(observation, planner)
        return situation.candidates[best_action(self._network, situation)].plan


class UntrainedPolicy(DqnPolicy):
    """The DQN before it has learned any correction to the cost model."""

    def __init__(self, seed: int = 0) -> None:
        super().__init__()
        self._network = Checkpoint.untrained(np.random.default_rng(seed)).network
