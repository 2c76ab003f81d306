"""Learning in service, on a simulated board whose supply sags at the top clock."""

import numpy as np
import pytest
from msgspec.structs import replace

from placerd.agents.checkpoint import SHIPPED_WEIGHTS, Checkpoint, encode, read_checkpoint
from placerd.agents.classic import PlannerPolicy
from placerd.agents.features import Clocking, Merits, PlacementFeatures
from placerd.agents.online.online import MIN_WAIT_STEPS, OnlinePolicy
from placerd.agents.online.trial import MIN_ROUNDS, TURN_STEPS
from placerd.agents.training.lessons import ProposedWeights
from placerd.core.planner import Planner
from placerd.simulation.held_out import unmodelled_scenarios
from placerd.simulation.models import measured_workload
from placerd.simulation.simulator.cluster import SimulatedCluster
from placerd.simulation.simulator.episode import run_episode, summarise

HEAD_AT_TOP = (
    len(Merits._fields) + len(PlacementFeatures._fields) + Clocking._fields.index("at_top")
)
MIN_TRIAL_STEPS = 2 * TURN_STEPS * MIN_ROUNDS


class Service:
    def __init__(self, *, sagging):
        scenario = unmodelled_scenarios()["under-voltage"]
        head = scenario.nodes[0] if sagging else replace(scenario.nodes[0], supply_w=100)
        scenario = replace(scenario, nodes=(head,), workload=measured_workload("mobilenet_v2"))
        self._cluster, self._planner = SimulatedCluster(scenario, 0), Planner()

    def fps(self, policy, steps):
        def decide(observation):
            self._planner.observe(observation)
            return policy.decide(observation, self._planner)

        return summarise(list(run_episode(self._cluster, decide, steps))).fps


class Stubborn:
    """A learner whose every proposal shuns the top clock."""

    def __init__(self):
        proposal = Checkpoint.untrained(np.random.default_rng(0))
        weights = proposal.network.weights
        for array in weights.values():
            array[:] = 0
        weights["first.weight"][0, HEAD_AT_TOP] = weights["second.weight"][0, 0] = 1
        weights["head.weight"][1, 0] = -10
        self.proposal = encode(proposal)
        self.lessons = []

    def begin(self, lesson):
        self.lessons.append(lesson)

    def collect(self):
        return ProposedWeights(checkpoint=self.proposal, loss=0.5)


@pytest.fixture
def untrained():
    return Checkpoint.untrained(np.random.default_rng(0))


@pytest.mark.torch
def test_it_learns_what_the_cost_model_does_not_describe():
    from placerd.agents.training.trainer import LessonTaker

    rng = np.random.default_rng(0)
    policy = OnlinePolicy(read_checkpoint(SHIPPED_WEIGHTS), LessonTaker(rng), rng)
    service = Service(sagging=True)

    service.fps(policy, 600)

    assert service.fps(policy, 200) > 1.05 * Service(sagging=True).fps(PlannerPolicy(), 200)


def test_weights_that_do_worse_never_take_over(untrained):
    learner = Stubborn()
    policy = OnlinePolicy(untrained, learner, np.random.default_rng(0))

    Service(sagging=False).fps(policy, 3 * MIN_WAIT_STEPS)

    assert policy.champion is untrained
    assert [lesson.checkpoint for lesson in learner.lessons] == [encode(untrained)] * 2


def test_weights_that_won_by_passing_luck_are_rolled_back(untrained):
    learner = Stubborn()
    policy = OnlinePolicy(untrained, learner, np.random.default_rng(0))
    sagging = Service(sagging=True)
    for _ in range(3 * MIN_WAIT_STEPS):
        if policy.champion is untrained:
            sagging.fps(policy, 1)
    assert encode(policy.champion) == learner.proposal
    assert policy.proven is untrained

    Service(sagging=False).fps(policy, 2 * MIN_TRIAL_STEPS)

    assert policy.champion is untrained
