import statistics

import pytest

from placerd.agents.history import RewardMeter
from placerd.simulation.held_out import evaluation_scenarios
from placerd.simulation.simulator.cluster import SimulatedCluster
from placerd.simulation.training import exact_reward


@pytest.mark.parametrize("objective", ["throughput", "latency", "energy"])
def test_training_aims_at_the_reward_that_a_daemon_measures(objective):
    cluster, meter = SimulatedCluster(evaluation_scenarios(objective, 0)[0], 0), RewardMeter()
    exact, measured = [], []
    for _ in range(100):
        outcome = cluster.step(cluster.observe().plan)
        exact.append(exact_reward(cluster.observe(), outcome))
        measured.append(meter.read(cluster.observe()))

    assert statistics.fmean(exact) == pytest.approx(statistics.fmean(measured), rel=0.15, abs=0.02)
