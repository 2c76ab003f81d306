"""The cost model corrects itself: seen through what it predicts afterwards."""

import math
import random

import pytest
from msgspec.structs import replace

from placerd.core.board import Verdict
from placerd.core.cost.thermal import Heating
from placerd.core.observation import HopSample, Traffic
from placerd.core.plan import Plan, Route
from tests.support.observations import PI, make_node, make_observation, make_profile
from tests.support.planning import Periods, planner_for, stage_times

HOME = Plan((Route.whole("a", 4),))
AWAY = Plan((Route.whole("b", 4),))
CUT = Plan((Route.cut("a", "b", 2, 4, "zstd"),))


def at_khz(plan, khz):
    return replace(plan, clocks={"a": {"policy0": khz}})


def with_hop(traffic, *, wire_bytes, encode_ms=1.6):
    frames = traffic.stages[0].frames
    hop = HopSample(
        sender="a",
        receiver="b",
        split=2,
        codec="zstd",
        frames=frames,
        wire_bytes=frames * wire_bytes,
        encode_s=frames * encode_ms / 1000,
        decode_s=frames * 0.0008,
    )
    return replace(traffic, hops=(hop,))


def fps(periods, plan):
    return periods.planner.predict(plan).capacity_fps


def test_a_node_that_slows_down_is_believed_within_two_periods():
    periods = Periods()
    periods.run(20, plan=HOME, traffic=stage_times(("a", 0, 4, 100)))
    periods.run(2, plan=HOME, traffic=stage_times(("a", 0, 4, 200)))
    assert fps(periods, HOME) == pytest.approx(5, rel=0.05)


def test_each_stage_keeps_its_own_correction():
    periods = Periods()
    periods.run(30, plan=HOME, traffic=stage_times(("a", 0, 2, 65), ("a", 0, 4, 100)))
    assert fps(periods, HOME) == pytest.approx(10, rel=0.03)
    assert fps(periods, CUT) == pytest.approx(1000 / 68, rel=0.04)


def test_the_speed_up_with_the_clock_is_learned_and_carries_to_other_levels():
    periods = Periods()
    for khz in (1_500_000, 900_000) * 8:
        traffic = stage_times(("a", 0, 4, 100 * (1_500_000 / khz) ** 0.6))
        periods.run(3, [make_node(khz=khz)], plan=HOME, traffic=traffic)
    assert fps(periods, at_khz(HOME, 600_000)) == pytest.approx(10 * 0.4**0.6, rel=0.04)


def test_a_governor_that_rests_between_frames_does_not_make_the_node_look_fast():
    periods, resting = Periods(), make_node(khz=600_000, limit_khz=1_500_000)
    periods.run(10, [resting], plan=HOME, traffic=stage_times(("a", 0, 4, 100)))
    assert fps(periods, HOME) == pytest.approx(10, rel=0.03)


def test_one_frame_counts_for_less_than_many():
    def after(frames):
        periods = Periods()
        periods.run(20, plan=HOME, traffic=stage_times(("a", 0, 4, 100)))
        periods.run(1, plan=HOME, traffic=stage_times(("a", 0, 4, 112), frames=frames))
        return fps(periods, HOME)

    assert after(50) < after(1) - 0.4


def test_empty_windows_and_stale_nodes_teach_nothing():
    untaught = planner_for(make_observation()).predict(AWAY).capacity_fps
    periods = Periods()
    periods.run(5, plan=AWAY, traffic=Traffic())
    periods.run(5, plan=AWAY, traffic=stage_times(("b", 0, 4, 900), frames=0))
    stale = [make_node(), make_node(stale=True, temperature_c=99.0)]
    periods.run(5, stale, mbps=1, plan=AWAY, traffic=stage_times(("b", 0, 4, 900)))
    assert fps(periods, AWAY) == pytest.approx(untaught)


def test_a_peer_that_was_dropped_for_being_slow_is_tried_again():
    periods = Periods()
    periods.run(5, plan=AWAY, traffic=stage_times(("b", 0, 4, 20_000)))
    assert periods.run(1).plan.nodes == {"a"}
    assert periods.run(60).plan.nodes == {"a", "b"}


def test_wire_sizes_are_learned():
    periods = Periods()
    traffic = with_hop(stage_times(("a", 0, 2, 50), frames=2), wire_bytes=50_000)
    periods.run(5, mbps=0.8, plan=CUT, traffic=replace(traffic, blocked_s=0.0))
    assert fps(periods, CUT) == pytest.approx(100_000 / 54_000, rel=0.03)


def test_codec_times_are_learned():
    periods = Periods()
    traffic = with_hop(stage_times(("a", 0, 2, 50)), wire_bytes=110_000, encode_ms=16)
    periods.run(10, plan=CUT, traffic=traffic)
    assert fps(periods, CUT) < 1000 / 66


def test_a_pipeline_that_does_not_overlap_is_predicted_as_such():
    # 50 ms of computing and 50 ms of sending, and only 10 frames a second.
    traffic = with_hop(stage_times(("a", 0, 2, 48), ("b", 2, 4, 30)), wire_bytes=110_000)
    periods = Periods()
    periods.run(1, mbps=17.6, plan=CUT)
    assert fps(periods, CUT) > 17
    periods.run(80, mbps=17.6, plan=CUT, traffic=traffic)
    assert fps(periods, CUT) == pytest.approx(10, rel=0.08)


@pytest.mark.parametrize(
    "node",
    [
        make_node(khz=600_000, limit_khz=1_500_000, throttled=("under_voltage",)),
        make_node(khz=600_000, verdict=Verdict(ceiling_ratio=0.4, reason="heat")),
    ],
    ids=["firmware", "guard"],
)
def test_a_clock_that_is_held_down_is_not_counted_on(node):
    planner = planner_for(make_observation([node]))
    asking_for_top = planner.predict(at_khz(HOME, 1_500_000))
    assert asking_for_top.capacity_fps == planner.predict(at_khz(HOME, 600_000)).capacity_fps < 5
    assert asking_for_top.bottleneck == "heat"


@pytest.mark.parametrize("time_constant_s", [7, 80])
def test_heating_is_learned_and_relearned_when_the_fan_stops(time_constant_s):
    rng, temperature_c, time_s = random.Random(0), 45.0, 0
    heating = Heating(0, temperature_c, 0.0)
    for rise_c in (18, 45):
        for heat in (1.0, 0.3, 1.0):
            for _ in range(20 + time_constant_s):
                steady_c, time_s = 45 + rise_c * heat, time_s + 1
                temperature_c += (steady_c - temperature_c) * -math.expm1(-1 / time_constant_s)
                heating.observe(time_s, rng.gauss(temperature_c, 0.4), heat)
        assert heating.steady_c(1.0) == pytest.approx(45 + rise_c, abs=4)


def pi5_at(khz):
    domain = replace(PI.domains[0], frequencies_khz=(1_500_000, 2_400_000))
    spec = replace(PI, model="Raspberry Pi 5 Model B Rev 1.0", domains=(domain,))
    return [make_node(spec=spec, khz=khz)]


def test_a_pi_5_is_expected_to_lose_less_speed_with_its_clock():
    periods = Periods()
    periods.run(3, pi5_at(2_400_000), plan=HOME, traffic=stage_times(("a", 0, 4, 100)))
    assert fps(periods, at_khz(HOME, 1_500_000)) == pytest.approx(10 * 0.625**0.52, rel=0.02)


def test_a_pi_5_on_one_thread_is_found_to_follow_its_clock_after_all():
    periods = Periods()
    for khz in (1_500_000, 2_400_000) * 4:
        traffic = stage_times(("a", 0, 4, 100 * (2_400_000 / khz) ** 0.9))
        periods.run(3, pi5_at(khz), plan=HOME, traffic=traffic)
    assert fps(periods, at_khz(HOME, 1_500_000)) == pytest.approx(10 * 0.625**0.9, rel=0.04)


def test_a_link_that_is_back_from_a_dropout_is_believed_at_once():
    periods = Periods()
    periods.run(3, mbps=40)
    before_fps = fps(periods, AWAY)
    periods.run(1, mbps=1)
    periods.run(1, mbps=40)
    assert fps(periods, AWAY) == pytest.approx(before_fps, rel=0.05)


def test_even_a_tiny_tensor_takes_time_to_hand_on():
    profile = make_profile(times_ms=(2.0,) * 4, sizes=(600_000, 1000, 1000, 1000, 1000))
    planner = planner_for(make_observation(profile=profile))
    cut_fps = planner.predict(Plan((Route.cut("a", "b", 2, 4),))).capacity_fps
    assert cut_fps < 1.6 * planner.predict(HOME).capacity_fps
