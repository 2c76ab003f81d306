from statistics import fmean

import pytest
from msgspec.structs import replace

from placerd.core.plan import Plan, Route
from placerd.simulation.evaluation.lending import apart, camera_boards, deciding_with, lending
from placerd.simulation.simulator.cluster import SimulatedCluster
from placerd.simulation.simulator.lending import SLICE_S, LendingCluster
from placerd.simulation.traces import Trace


def pair(*ratios, objective="throughput"):
    """Each board is offered its ratios of what it does alone, for 15 s each."""
    boards = camera_boards(objective, 0)[:2]
    scenarios = [
        replace(b, offered_fps=Trace.evenly(r, 15).scaled(b.workload.capacity_fps(b.nodes[0].kind)))
        for b, r in zip(boards, ratios, strict=True)
    ]
    policies = {board.name: deciding_with("planner", 0) for board in boards}
    return LendingCluster(scenarios, 0), policies, scenarios


def delivered(outcomes):
    return [outcome.fps / outcome.wanted_fps for outcome in outcomes.values()]


def test_a_board_that_stays_apart_does_as_in_the_simulator_of_one_head():
    board = camera_boards("throughput", 0)[0]
    home = Plan((Route.whole(board.name, board.workload.costs.block_count),))
    alone = SimulatedCluster(replace(board, period_s=SLICE_S), 0)
    outcomes = [alone.step(home) for _ in range(600)]
    (sliced,) = apart([board], 0, 60)
    assert sliced.dropped_fps == pytest.approx(fmean(o.dropped_fps for o in outcomes), rel=0.05)
    assert sliced.power_w == pytest.approx(fmean(o.power_w for o in outcomes), rel=0.02)


def test_the_help_follows_the_load_and_no_time_is_given_twice():
    cluster, policies, _ = pair((1.4, 0.2), (0.2, 1.4))
    for _ in range(2):
        cluster.run(policies, 5)
        assert min(delivered(cluster.run(policies, 10))) > 0.98
    assert cluster.most_used == pytest.approx(1, abs=0.01)


def test_two_overloaded_heads_keep_their_own_boards():
    cluster, policies, scenarios = pair((1.5,), (1.5,))
    cluster.run(policies, 5)
    together = cluster.run(policies, 10).values()
    for outcome, alone in zip(together, apart(scenarios, 0, 15), strict=True):
        assert outcome.fps == pytest.approx(alone.fps, rel=0.04)


def test_the_clocks_come_down_after_a_burst():
    cluster, policies, _ = pair((1.4, *[0.1] * 9), (0.1,), objective="energy")
    cluster.run(policies, 12)
    raised = [board.clock_ratio for board in cluster.boards.values()]
    cluster.run(policies, 60)
    assert max(board.clock_ratio for board in cluster.boards.values()) <= min(raised)


@pytest.mark.slow
def test_four_bursty_cameras_drop_under_half_as_many_frames_as_apart():
    boards = camera_boards("throughput", 0)
    runs = lending(boards, 0, 120, "dqn"), apart(boards, 0, 120)
    together, alone = (sum(outcome.dropped_fps for outcome in run) for run in runs)
    assert together < alone / 2
