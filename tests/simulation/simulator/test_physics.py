"""One simulated node: its slots, its governor and its fan."""

import pytest
from msgspec.structs import replace

from placerd.core.board import ClockRequest
from placerd.simulation.boards import DOMAIN, PI4, PI5, PI5_FAN, PI5_HEAT_SINK
from placerd.simulation.simulator.fan import next_step
from placerd.simulation.simulator.node import SimulatedNode
from placerd.simulation.simulator.ondemand import Ondemand
from placerd.simulation.simulator.pace import Pace
from placerd.simulation.world import FanFailure
from tests.support.scenarios import pis

LEVELS_KHZ = PI4.levels_khz


def node_of(**setup):
    scenario = pis(peers=0, head={"has_sensor": False} | setup)
    return SimulatedNode(scenario.nodes[0], scenario, "seed")


def frames_in_a_second(node, request, step_s):
    """Of the 100 ms model, with one always waiting."""
    frames = 0.0
    for step in range(round(1 / step_s)):
        node.board.apply(step * step_s, request)
        pace = node.pace(step * step_s, step_s)
        fps = 10 * pace.inference * pace.full_gain
        node.run(step * step_s, step_s, pace.full_gain, fps, 0.0)
        frames += fps * step_s
    return frames


def temperatures_c(node, demand, seconds):
    for now_s in range(seconds):
        node.board.apply(now_s, None)
        node.run(now_s, 1.0, demand, 30 * demand, 0.0)
        yield node.board.temperature_c


def test_frames_overlap_only_once_lone_ones_would_not_keep_up():
    pace = Pace(1.0, 1.0, slots=4, full_gain=1.44)
    demands = (0.3, 1.0, 1.2, 1.44)
    assert [pace.parallel_frames(demand) for demand in demands] == pytest.approx([1, 1, 2, 4])
    assert [pace.stretch(demand) for demand in demands] == pytest.approx([1, 1, 2 / 1.2, 4 / 1.44])


def test_a_pi_has_a_slot_for_each_core():
    node = node_of(kind=PI4)
    assert node.view(0.0).slots == 4
    floor_raised = ClockRequest(clocks={}, busy=True)
    assert frames_in_a_second(node, floor_raised, 1.0) == pytest.approx(13.2, rel=0.01)


@pytest.mark.parametrize("step_s", [0.02, 0.1, 0.25, 1.0])
def test_a_burst_over_a_low_floor_loses_a_tenth_of_a_second_whatever_the_step(step_s):
    lost_frames = 10 - frames_in_a_second(node_of(), None, step_s)
    assert lost_frames == pytest.approx(1 - 0.4**0.85, rel=0.3)


def test_ondemand_stays_up_for_five_seconds_after_a_burst():
    governor = Ondemand(LEVELS_KHZ)
    assert governor.run(1.0, 1.0, 0.0) == pytest.approx(0.9)
    assert governor.run(10.0, 0.0, 0.0) == pytest.approx(0.41)
    assert governor.resting_khz == 600_000


def test_short_frames_stay_on_a_low_level_and_a_long_one_raises_it():
    governor = Ondemand(LEVELS_KHZ)
    assert (governor.run(3.0, 1 / 3, 0.02), governor.resting_khz) == (0, 900_000)
    assert governor.run(1.0, 1 / 3, 0.2) == pytest.approx(0.9)


def test_an_idle_board_pays_for_the_governors_hold():
    node = node_of(kind=PI5)
    frames_in_a_second(node, None, 1.0)
    watts = [node.board.power_w for _ in temperatures_c(node, 0.0, 8)]
    assert (watts[2], watts[-1]) == pytest.approx((PI5.idle_w, PI5.rest_w))


def test_a_pi_5_at_its_lowest_clock_keeps_most_of_its_speed_and_two_thirds_of_its_draw():
    slow, fast = node_of(kind=replace(PI5, slots=1)), node_of(kind=replace(PI5, slots=1))
    slow_frames = frames_in_a_second(slow, ClockRequest(clocks={DOMAIN: 1_500_000}, busy=True), 1)
    fast_frames = frames_in_a_second(fast, ClockRequest(clocks={}, busy=True), 1)
    assert slow_frames / fast_frames == pytest.approx(0.625**0.52, rel=0.02)
    assert slow.board.power_w / fast.board.power_w == pytest.approx(0.68, abs=0.02)


def test_the_fan_steps_up_at_its_thresholds_and_down_five_degrees_lower():
    steps = [0]
    for temperature_c in (49, 50, 46, 44, 61, 68, 75, 71, 69, 56, 54):
        steps.append(next_step(steps[-1], temperature_c))
    assert steps[1:] == [0, 1, 1, 0, 2, 3, 4, 4, 3, 2, 1]


def test_a_pi_5s_fan_rests_at_idle_and_holds_full_load_until_it_fails():
    idle = node_of(kind=PI5, cooling=PI5_FAN)
    assert max(temperatures_c(idle, 0.0, 300)) < 50
    assert idle.board.fan_step == 0

    failing = node_of(kind=PI5, cooling=PI5_FAN, fan_failure=FanFailure(PI5_HEAT_SINK, 900))
    log_c = list(temperatures_c(failing, 1.0, 1800))
    assert 60 < max(log_c[:900]) < 65
    assert log_c[-1] > 80


def test_a_board_that_starts_warm_has_its_fan_running():
    board = node_of(kind=PI5, cooling=PI5_FAN, warmth_ratio=1.0).board
    assert board.fan_step == 2
    assert 50 < board.temperature_c < 60
