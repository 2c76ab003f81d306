"""Several frames at once: capacity is slots ÷ stage time, and a lone frame has every core."""

import pytest
from msgspec.structs import replace

from placerd.core.observation import StageSample
from placerd.core.plan import Plan, Route
from placerd.core.planner import Planner
from placerd.simulation.boards import PI5
from placerd.simulation.simulator.cluster import SimulatedCluster
from placerd.simulation.traces import Trace
from tests.support.observations import make_node
from tests.support.planning import FLAT_OUT, Periods, steady_load
from tests.support.scenarios import pis

HOME = Plan((Route.whole("a", 4),))
FOUR_SLOTS = [make_node(slots=4)]


def window(traffic, frames, stage_ms, at_once):
    wall_s = frames * stage_ms / 1000
    times = {"compute_s": wall_s / at_once, "wall_s": wall_s}
    sample = StageSample(node="a", start=0, end=4, frames=frames, slots=4, **times)
    return replace(traffic, offered_frames=frames, delivered_frames=frames, stages=(sample,))


def lone_frames(fps):
    return window(steady_load(fps, latency_s=0.1), fps, 100, at_once=1)


def taught(full_stage_ms):
    """A lone frame takes 100 ms."""
    periods = Periods()
    full = window(FLAT_OUT, round(4000 / full_stage_ms), full_stage_ms, at_once=4)
    for _ in range(4):
        periods.run(3, FOUR_SLOTS, plan=HOME, traffic=lone_frames(2))
        periods.run(3, FOUR_SLOTS, plan=HOME, traffic=full)
    return periods


@pytest.mark.parametrize("stage_ms", [200, 400, 500])
def test_capacity_is_slots_over_the_stage_time_and_a_lone_frame_keeps_its_own(stage_ms):
    periods = taught(stage_ms)
    periods.run(30, FOUR_SLOTS, plan=HOME, traffic=lone_frames(2))
    prediction = periods.planner.predict(HOME)
    assert prediction.capacity_fps == pytest.approx(4000 / stage_ms, rel=0.05)
    assert prediction.latency_ms == pytest.approx(100, rel=0.12)


def test_a_full_nodes_latency_is_the_stage_time_and_one_turn_of_waiting():
    assert taught(200).planner.predict(HOME).latency_ms == pytest.approx(200 + 50, rel=0.05)


def test_slots_are_expected_to_help_before_they_have_been_full():
    one, four = Periods(), Periods()
    one.run(10, [make_node()], plan=HOME, traffic=lone_frames(2))
    four.run(10, FOUR_SLOTS, plan=HOME, traffic=lone_frames(2))
    assert one.planner.predict(HOME).capacity_fps == pytest.approx(10, rel=0.02)
    assert 12 < four.planner.predict(HOME).capacity_fps < 15


def test_lone_frames_draw_power_for_as_long_as_they_take():
    periods, half_busy = taught(200), [make_node(slots=4, load_ratio=0.5)]
    periods.run(40, half_busy, plan=HOME, traffic=lone_frames(5))
    expected_w = half_busy[0].board.reading.power_w
    assert periods.planner.predict(HOME).power_w == pytest.approx(expected_w, rel=0.03)


@pytest.mark.parametrize(("wall_s", "slots", "frames"), [(0, 4, 1), (2.5, 4, 2.5), (9, 4, 4)])
def test_frames_at_once_are_read_from_a_samples_two_times(wall_s, slots, frames):
    times = {"compute_s": 1.0, "wall_s": wall_s}
    sample = StageSample(node="a", start=0, end=4, frames=9, slots=slots, **times)
    assert sample.parallel_frames == frames


@pytest.mark.parametrize("slot_exponent", [0.0, 0.4])
def test_a_simulated_boards_capacity_is_remembered_after_a_burst(slot_exponent):
    load = Trace((0.0, 8.0, 16.0), (10.0, 200.0, 10.0))
    scenario = pis(peers=0, head={"kind": PI5}, offered_fps=load)
    workload = replace(scenario.workload, slot_exponent=slot_exponent)
    cluster, planner = SimulatedCluster(replace(scenario, workload=workload), seed=0), Planner()
    plan = Plan((Route.whole("head", 4),), {"head": {"policy0": 2_400_000}})
    for _ in range(30):
        cluster.step(plan)
        planner.observe(cluster.observe())
    expected_fps = workload.capacity_fps(PI5)
    assert planner.predict(plan).capacity_fps == pytest.approx(expected_fps, rel=0.08)
