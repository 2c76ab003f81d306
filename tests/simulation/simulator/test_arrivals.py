"""One board that does 10 frames/s, and loads whose queues can be worked out by hand."""

import pytest

from placerd.core.observation import Goal
from placerd.core.plan import Plan, Route
from placerd.simulation.boards import DOMAIN
from placerd.simulation.simulator.cluster import REACTION_S, SimulatedCluster
from placerd.simulation.simulator.episode import run_episode, summarise
from placerd.simulation.traces import Trace
from tests.support.scenarios import BLOCKS, pis

HOME = Route.whole("head", BLOCKS)
AWAY = Route.whole("peer1", BLOCKS)
TOP = {name: {DOMAIN: 1_500_000} for name in ("head", "peer1")}
ALONE = Plan((HOME,), TOP)
WARM = Plan((Route(HOME.stages, 0.999), Route(AWAY.stages, 0.001)), TOP)


def burst(fps, seconds):
    return Trace((0.0, 3.0, 3.0 + seconds), (2.0, fps, 2.0))


def run(plan, load, **changes):
    cluster = SimulatedCluster(pis(offered_fps=load, **changes), seed=0)
    return list(run_episode(cluster, lambda _: plan, 12))


def dropped(steps):
    return sum(step.outcome.dropped_fps for step in steps)


@pytest.mark.parametrize(("sources", "kept"), [(1, 3), (4, 9)])
def test_a_burst_fills_the_queue_and_the_rest_is_dropped(sources, kept):
    steps = run(ALONE, burst(15, 4), source_count=sources)
    assert dropped(steps) == pytest.approx(20 - kept, abs=1)
    assert sum(step.outcome.fps for step in steps) + dropped(steps) == pytest.approx(76)


@pytest.mark.parametrize(("max_latency_ms", "kept"), [(None, 5.5), (5000, 3)])
def test_energy_lets_more_frames_wait_unless_their_latency_is_limited(max_latency_ms, kept):
    steps = run(ALONE, burst(15, 4), goal=Goal(objective="energy", max_latency_ms=max_latency_ms))
    assert dropped(steps) == pytest.approx(20 - kept, abs=1)


def test_frames_that_wait_are_delivered_in_the_next_period():
    steps = run(ALONE, burst(12, 1))
    assert steps[4].outcome.fps == pytest.approx(4, abs=0.4)
    assert (dropped(steps), summarise(steps).delivered_ratio) == (0, pytest.approx(1))


def test_latency_from_arrival_counts_the_wait_at_the_head():
    on_route, from_arrival = (
        summarise(run(ALONE, burst(15, 4), latency_from_arrival=each)) for each in (False, True)
    )
    # A frame computes for 100 ms, behind one on the route and two at the head.
    assert on_route.latency_p95_ms == from_arrival.latency_p95_ms == pytest.approx(400, rel=0.06)
    assert on_route.latency_ms < 200 < from_arrival.latency_ms


def test_a_warm_route_carries_nothing_until_a_burst_spills_onto_it():
    steps = run(WARM, burst(15, 4))
    assert dropped(steps) == 0
    assert steps[-1].outcome.latency_ms == pytest.approx(100, rel=0.1)


def test_a_sudden_backlog_calls_for_one_decision_at_once():
    seen = []
    cluster = SimulatedCluster(pis(offered_fps=burst(20, 4)), seed=0)
    steps = list(run_episode(cluster, lambda observation: seen.append(observation) or ALONE, 9))
    (sudden,) = (observation for observation in seen if observation.time_s % 1)
    assert sudden.time_s == pytest.approx(3.1 + REACTION_S, abs=0.02)
    assert sudden.traffic.backlog_frames == 1
    assert [step.duration_s for step in steps] == [1] * 9


def test_a_low_floor_saves_watts_between_short_frames():
    raised, low = (
        summarise(run(Plan((HOME,), TOP, low_floor), Trace.constant(0.3))).watts
        for low_floor in (False, True)
    )
    assert low < raised - 0.1


def test_other_models_take_their_share_and_hold_the_clock_up():
    slowest = Plan((HOME,), {"head": {DOMAIN: 600_000}})
    shared = {"share": Trace.constant(0.5), "others_clock_ratio": Trace.constant(1.0)}
    cluster = SimulatedCluster(pis(head=shared), seed=0)
    assert [cluster.step(slowest).fps for _ in range(3)][-1] == pytest.approx(5, rel=0.06)
    view = cluster.observe().nodes["head"]
    assert (view.share, view.others_clocks) == (0.5, TOP["head"])
