import pytest

from placerd.core.observation import Goal
from placerd.core.plan import Plan, Route
from placerd.core.planner import Planner
from placerd.simulation.boards import DOMAIN
from placerd.simulation.simulator.cluster import SimulatedCluster
from placerd.simulation.simulator.rehearsal import Rehearsals
from placerd.simulation.traces import Trace
from tests.support.scenarios import BLOCKS, pis

SLOW, FAST = (
    Plan((Route.whole("head", BLOCKS),), {"head": {DOMAIN: khz}}) for khz in (600_000, 1_500_000)
)


def rehearsed(fps, own_reward=None):
    """What the fast plan gains over the slow one, and the cluster afterwards."""
    scenario = pis(goal=Goal(objective="energy"), offered_fps=Trace.constant(fps))
    cluster, planner = SimulatedCluster(scenario, 0), Planner()
    planner.observe(cluster.observe())
    candidates = [planner.assess(plan) for plan in (SLOW, FAST)]
    slow, fast = Rehearsals(cluster, own_reward).worths(cluster.observe(), candidates, SLOW)
    return fast - slow, cluster


def test_a_high_clock_is_worth_its_watts_only_if_frames_would_be_lost():
    assert rehearsed(2)[0] < 0 < rehearsed(9)[0]


def test_a_users_reward_decides_instead():
    gain, _ = rehearsed(2, lambda observation: observation.plan.clocks["head"][DOMAIN] / 1e6)
    assert gain == pytest.approx(0.9)


@pytest.mark.parametrize("own_reward", [None, lambda _: 0.0])
def test_rehearsing_leaves_no_trace_in_the_cluster(own_reward):
    _, cluster = rehearsed(9, own_reward)
    untouched = SimulatedCluster(cluster.scenario, 0)
    for _ in range(3):
        assert cluster.step(FAST) == untouched.step(FAST)
        assert cluster.observe() == untouched.observe()
