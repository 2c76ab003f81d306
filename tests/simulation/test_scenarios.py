import math

import msgspec
import numpy as np
import pytest

from placerd.core.observation import Observation
from placerd.core.planner import Planner
from placerd.simulation.boards import COOLINGS
from placerd.simulation.held_out import CASES, evaluation_scenarios, unmodelled_scenarios
from placerd.simulation.scenarios import (
    TRAINING_COOLINGS,
    TRAINING_LINKS,
    TRAINING_MODELS,
    training_scenario,
)
from placerd.simulation.simulator.cluster import SimulatedCluster
from placerd.simulation.traces import Trace


def test_training_never_draws_a_held_out_model_cooling_or_link():
    scenarios = [*evaluation_scenarios("throughput", 0), *unmodelled_scenarios().values()]
    nodes = [node for scenario in scenarios for node in scenario.nodes]
    assert {s.workload.costs.name for s in scenarios}.isdisjoint(TRAINING_MODELS)
    assert {link for case in CASES for _, link in case.peers}.isdisjoint(TRAINING_LINKS)
    trained_idle_c = {COOLINGS[name].idle_c for name in TRAINING_COOLINGS}
    assert {node.cooling.idle_c for node in nodes}.isdisjoint(trained_idle_c)


def test_a_seed_fixes_the_scenarios():
    assert evaluation_scenarios("energy", 1) == evaluation_scenarios("energy", 1)
    assert evaluation_scenarios("energy", 1) != evaluation_scenarios("energy", 2)


def test_a_users_traces_replace_every_link():
    scenarios = evaluation_scenarios("latency", 0, traces=[Trace.evenly([3, 4, 5])])
    assert {mbps for s in scenarios for n in s.nodes[1:] for mbps in n.link_mbps.values} == {
        3,
        4,
        5,
    }


@pytest.mark.parametrize("node_count", [1, 2, 3, 8])
def test_any_training_scenario_gives_what_a_daemon_could_have_sent(node_count):
    rng = np.random.default_rng(node_count)
    for seed in range(6):
        cluster = SimulatedCluster(training_scenario(rng, node_count=node_count), seed)
        planner = Planner()
        for _ in range(8):
            planner.observe(cluster.observe())
            shortlist = planner.shortlist()
            outcome = cluster.step(shortlist[rng.integers(len(shortlist))].plan)
            assert 0 <= outcome.fps < math.inf
            assert outcome.power_w > node_count
        observation = cluster.observe()
        assert msgspec.convert(msgspec.to_builtins(observation), Observation) == observation
