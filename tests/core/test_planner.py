import itertools
import random

import pytest
from msgspec.structs import replace

from placerd.core.board import Verdict
from placerd.core.errors import PlanError
from placerd.core.observation import Goal, Traffic
from placerd.core.plan import Pin, Plan, Route
from tests.support.observations import (
    MB,
    TOP_KHZ,
    VM,
    make_links,
    make_node,
    make_observation,
    make_profile,
)
from tests.support.planning import Periods, best_for, planner_for, stage_times, steady_load

HOME = (Route.whole("a", 4),)


def labels(plan):
    return {route.label for route in plan.routes}


def test_a_fast_link_nearly_doubles_the_rate():
    assert best_for(2).prediction.capacity_fps > 19


def test_a_hopeless_link_is_left_alone():
    assert best_for(2, mbps=0.05).plan.routes == HOME


def test_a_slow_link_carries_a_share_of_the_frames_compressed():
    best = best_for(2, mbps=4)
    remote = [route for route in best.plan.routes if len(route.stages) == 2]
    assert {route.stages[1].codec for route in remote} == {"zstd"}
    assert 0 < sum(route.share for route in remote) < 1
    assert best.prediction.capacity_fps > 11


def test_a_codec_is_used_only_when_it_is_worth_its_time():
    def codecs(mbps):
        plan = best_for(2, mbps=mbps, goal=Goal(transfer_precision="int8")).plan
        return {stage.codec for route in plan.routes for stage in route.stages}

    assert "int8_zstd" in codecs(3)
    assert not any("zstd" in codec for codec in codecs(10_000))


def test_hops_from_the_head_share_its_interface():
    to_both = tuple(replace(Route.whole(peer, 4), share=0.5) for peer in "bc")
    planner = planner_for(make_observation(3, mbps=5))
    one = planner.predict(Plan((Route.whole("b", 4),)))
    two = planner.predict(Plan(to_both))
    assert two.bottleneck == "link"
    assert two.capacity_fps == pytest.approx(one.capacity_fps)


def test_a_shedding_head_sends_everything_away_unless_inputs_must_stay():
    nodes = [make_node(verdict=Verdict(shedding=True)), make_node()]
    assert best_for(nodes).plan.nodes == {"b"}
    best = best_for(nodes, goal=Goal(keep_input_local=True))
    assert best.plan.routes == ()
    assert best.prediction.fps == 0


def test_eight_small_nodes_share_a_model_that_needs_them_all():
    profile = make_profile([10] * 8, [10_000] * 9, [100 * MB] * 8)
    best = best_for([make_node(memory_budget_bytes=150 * MB)] * 8, profile=profile)
    assert [len(route.stages) for route in best.plan.routes] == [8]


def test_nodes_without_cpufreq_or_a_sensor_still_get_work():
    best = best_for([make_node(spec=VM, temperature_c=None)] * 2)
    assert (best.plan.nodes, best.plan.clocks) == ({"a", "b"}, {})
    assert best.prediction.temperature_c == {}


def test_the_shortlist_offers_other_routes_and_other_clocks():
    periods = Periods()
    best = periods.run(3, mbps=10)
    plans = [candidate.plan for candidate in periods.planner.shortlist()]
    assert len({frozenset(labels(plan)) for plan in plans}) >= 3
    assert len({str(plan.clocks) for plan in plans if labels(plan) == labels(best.plan)}) >= 4


def test_the_plan_in_force_and_the_pending_one_are_always_listed():
    in_force, pending = (Plan((Route.cut("a", "b", split, 4),)) for split in (1, 3))
    shortlist = planner_for(make_observation(plan=in_force, pending=pending)).shortlist()
    listed = {candidate.origin: candidate.plan for candidate in shortlist}
    assert (listed["current"], listed["pending"]) == (in_force, pending)


def test_a_noisy_link_does_not_make_the_cut_flap():
    rng, periods = random.Random(0), Periods()
    for _ in range(120):
        periods.run(1, mbps=12 * rng.lognormvariate(0, 0.2))
    changes = sum(labels(a) != labels(b) for a, b in itertools.pairwise(periods.plans))
    assert changes <= 3


@pytest.mark.parametrize(
    ("objective", "jitter", "expected"),
    [("throughput", 0.5, True), ("throughput", 0.0, False), ("latency", 0.5, False)],
)
def test_over_an_unsteady_link_frames_have_a_route_at_home_to_spill_to(objective, jitter, expected):
    rng, periods = random.Random(0), Periods()
    nodes = [make_node(ready_spans=((0, 4),)), make_node(slowness=0.01)]
    # The inputs are dear to send, and after one block there is next to nothing.
    profile = make_profile(sizes=(9_000_000, 10_000, 10_000, 10_000, 4_000))
    for _ in range(20):
        best = periods.run(
            1,
            nodes,
            mbps=60 * rng.lognormvariate(0, jitter),
            profile=profile,
            goal=Goal(objective=objective),
        )
    at_home = sum(route.share for route in best.plan.routes if route.stages == HOME[0].stages)
    assert (at_home > 0) == expected
    assert at_home < 0.01


def test_a_tenfold_fall_in_bandwidth_is_answered_at_once_and_undone_when_it_ends():
    periods = Periods()
    periods.run(20, mbps=60)
    fallen = periods.run(1, mbps=6)
    assert fallen.prediction.fps > 0.97 * best_for(mbps=6).prediction.fps
    periods.run(10, mbps=6)
    assert periods.run(5, mbps=60).prediction.fps > 0.95 * best_for(mbps=60).prediction.fps


def test_an_idle_head_stays_ready_and_builds_nothing():
    rng, periods = random.Random(0), Periods()
    ready = periods.run(15, mbps=30, traffic=Traffic(window_s=1.0)).plan
    assert ready.nodes == {"a", "b"}
    for _ in range(60):
        best = periods.run(1, mbps=30 * rng.lognormvariate(0, 0.4), traffic=Traffic(window_s=1.0))
        assert labels(best.plan) <= labels(ready)


@pytest.mark.parametrize("objective", ["throughput", "latency"])
def test_a_client_that_waits_for_each_result_is_not_sent_the_slow_way(objective):
    waiting = replace(steady_load(10, latency_s=0.1), stages=stage_times(("a", 0, 4, 100)).stages)
    best = Periods().run(8, mbps=20, traffic=waiting, goal=Goal(objective=objective))
    assert best.plan.routes == HOME


def test_latency_goes_to_a_much_faster_peer():
    nodes = [make_node(), make_node(slowness=0.05)]
    best = Periods().run(3, nodes, traffic=steady_load(2), goal=Goal(objective="latency"))
    assert best.plan.nodes == {"b"}
    assert best.prediction.latency_ms < 20


def test_energy_lowers_the_clock_as_far_as_the_targets_allow():
    def best(**targets):
        goal = Goal(objective="energy", **targets)
        return Periods().run(6, 1, traffic=steady_load(6, latency_s=0.15), goal=goal)

    relaxed, hurried = best(target_fps=6), best(target_fps=6, max_latency_ms=150)
    assert 6 < relaxed.prediction.capacity_fps < 7.2
    assert hurried.prediction.latency_ms <= 150 < relaxed.prediction.latency_ms
    assert hurried.prediction.power_w > relaxed.prediction.power_w


@pytest.mark.parametrize("objective", ["latency", "energy"])
def test_an_impossible_target_is_approached_as_closely_as_possible(objective):
    best = Periods().run(3, goal=Goal(objective=objective, target_fps=100))
    assert best.prediction.capacity_fps > 19


def test_a_board_at_its_limit_is_slowed_and_given_less():
    periods = Periods()
    for temperature_c in range(60, 77):
        hot = make_node(temperature_c=temperature_c, load_ratio=1.0)
        best = periods.run(1, [make_node(), hot])
    assert best.plan.clocks["b"]["policy0"] < best.plan.clocks["a"]["policy0"] == TOP_KHZ


def test_a_pinned_split_leaves_codec_and_clocks_to_the_planner():
    shortlist = planner_for(make_observation(mbps=5, pin=Pin(split=1))).shortlist()
    assert {candidate.plan.split("a") for candidate in shortlist} == {1}
    assert shortlist[0].plan.routes[0].stages[1].codec == "zstd"
    assert len({str(candidate.plan.clocks) for candidate in shortlist}) > 1


def test_foresight_plans_for_the_link_to_come():
    planner = planner_for(make_observation(mbps=1000))
    planner.foresee(links=make_links("ab", 0.05))
    assert planner.shortlist()[0].plan.routes == HOME


def test_a_plan_on_an_unknown_node_cannot_be_predicted():
    with pytest.raises(PlanError, match="no node 'z'"):
        planner_for(make_observation()).predict(Plan((Route.whole("z", 4),)))


def test_inputs_that_must_stay_do_not_cross_a_later_cut_either():
    nodes, goal = [make_node(), make_node(slowness=0.01)], Goal(keep_input_local=True)
    plain = make_profile([10] * 4, [10_000] * 5)
    for profile, split in ((plain, 1), (replace(plain, first_split_past_inputs=3), 3)):
        shortlist = planner_for(make_observation(nodes, goal=goal, profile=profile)).shortlist()
        assert min(route.split("a") for each in shortlist for route in each.plan.routes) == split
