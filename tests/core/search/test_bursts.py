"""What the planner makes of a load that comes and goes, and of one that does not."""

import itertools
import random

import pytest
from msgspec.structs import replace

from placerd.core.cost.load_shape import counts_drops
from placerd.core.observation import Goal, Traffic
from placerd.core.plan import Plan, Route
from placerd.core.search.search import STANDBY_SHARE
from tests.support.observations import TOP_KHZ, make_node, make_observation
from tests.support.planning import Periods, planner_for, stage_times, steady_load

ENERGY = Goal(objective="energy")
HOME = Route.whole("a", 4)
SILENCE = Traffic(window_s=1.0)


def after_a_burst(goal):
    periods = Periods()
    periods.run(5, traffic=steady_load(16), goal=goal)
    periods.run(8, traffic=steady_load(2, latency_s=0.1), goal=goal)
    return periods


def changes(plans):
    return sum(before != after for before, after in itertools.pairwise(plans))


@pytest.mark.parametrize("objective", ["throughput", "latency", "energy"])
def test_between_bursts_a_plan_with_a_warm_route_is_on_offer(objective):
    shortlist = after_a_burst(Goal(objective=objective)).planner.shortlist()
    warm = [each for each in shortlist if each.plan.routes[-1].share == STANDBY_SHARE]
    ready = max(warm, key=lambda each: each.burst_fps)
    assert ready.prediction.capacity_fps < 11 < 18 < ready.burst_fps
    assert ready.plan.clocks["b"] == {"policy0": TOP_KHZ}
    assert ready.plan.low_floor == (objective == "energy")
    assert ready.score > shortlist[0].score - 0.2


def test_a_sudden_backlog_is_planned_for_at_the_last_peak():
    sudden = Traffic(window_s=0.3, offered_frames=3, delivered_frames=1, backlog_frames=1)
    best = after_a_burst(ENERGY).run(1, traffic=sudden, goal=ENERGY)
    assert 14 < best.prediction.capacity_fps < 19


def test_a_client_that_was_held_back_at_its_last_peak_gets_more_at_the_next():
    periods = Periods()
    periods.run(3, traffic=steady_load(2, latency_s=0.1), goal=ENERGY)
    periods.run(1, traffic=replace(steady_load(11), blocked_s=0.9), goal=ENERGY)
    periods.run(8, traffic=steady_load(2, latency_s=0.1), goal=ENERGY)
    sudden = Traffic(window_s=0.3, offered_frames=3, delivered_frames=1, backlog_frames=1)
    assert periods.run(1, traffic=sudden, goal=ENERGY).prediction.capacity_fps > 17


def test_frames_that_wait_for_the_clocks_are_not_taken_for_dropped_ones():
    filling = Traffic(window_s=1.0, offered_frames=30, delivered_frames=20, backlog_frames=10)
    assert not counts_drops(filling)
    assert counts_drops(replace(filling, backlog_frames=1))


def test_the_peak_outlasts_an_idle_hour():
    periods = after_a_burst(ENERGY)
    periods.run(1, traffic=Traffic(window_s=3600.0), goal=ENERGY)
    assert periods.planner.demand.peak_fps > 14


@pytest.mark.parametrize("objective", ["latency", "energy"])
@pytest.mark.parametrize("idle", [True, False], ids=["idle", "steady"])
def test_noise_changes_a_settled_plan_at_most_once_a_minute(objective, idle):
    rng, periods = random.Random(0), Periods()
    for second in range(85):
        frames = rng.choice((7, 8, 8, 9))
        khz = periods.plans[-1].clocks["a"]["policy0"] if second else TOP_KHZ
        frame_ms = 100 * TOP_KHZ / khz * rng.lognormvariate(0, 0.06)
        timed = stage_times(("a", 0, 4, frame_ms), frames=frames)
        traffic = replace(steady_load(frames), stages=timed.stages)
        node = make_node(khz=khz, temperature_c=rng.gauss(73 if idle else 50, 0.6))
        periods.run(
            1,
            [node, make_node()],
            mbps=500 * rng.lognormvariate(0, 0.3),
            traffic=SILENCE if idle and second > 2 else traffic,
            goal=Goal(objective=objective),
        )
    assert changes(periods.plans[25:]) <= 1


def test_a_settled_plan_still_follows_a_real_change_at_once():
    periods = Periods()
    periods.run(30, 1, traffic=steady_load(9), goal=ENERGY)
    assert periods.planner.settled_bonus
    assert periods.run(1, 1, traffic=steady_load(3), goal=ENERGY).prediction.capacity_fps < 5


def settled_for_energy(goal=ENERGY):
    periods = Periods()
    periods.run(3, 1, traffic=steady_load(9), goal=goal)
    periods.run(30, 1, traffic=steady_load(5), goal=goal)
    return periods


@pytest.mark.parametrize(("backlog_frames", "stays"), [(0, True), (1, False)])
def test_a_settled_plan_that_keeps_up_outlasts_a_gloomy_forecast(backlog_frames, stays):
    periods = settled_for_energy()
    plan = periods.plans[-1]
    khz = plan.clocks["a"]["policy0"]
    slow = stage_times(("a", 0, 4, 230), frames=5).stages
    traffic = replace(steady_load(5), stages=slow, backlog_frames=backlog_frames)
    periods.run(4, [make_node(khz=khz)], traffic=traffic, goal=ENERGY)
    assert (periods.plans[-1] == plan) == stays


def test_a_backlog_that_no_burst_follows_leaves_the_plan_settled():
    periods = settled_for_energy()
    periods.run(1, 1, traffic=replace(steady_load(5), backlog_frames=1), goal=ENERGY)
    assert periods.planner.demand.required_fps > 7
    periods.run(1, 1, traffic=steady_load(5), goal=ENERGY)
    assert periods.planner.settled_bonus


@pytest.mark.parametrize(("target_fps", "grows"), [(None, True), (5, False)])
def test_backlogs_under_a_steady_load_buy_spare_capacity_until_the_load_moves(target_fps, grows):
    def capacity_fps(fps):
        return periods.run(125, 1, traffic=steady_load(fps), goal=goal).prediction.capacity_fps

    goal = replace(ENERGY, target_fps=target_fps)
    periods = settled_for_energy(goal)
    before_fps = capacity_fps(5)
    periods.run(3, 1, traffic=replace(steady_load(5), backlog_frames=1), goal=goal)
    assert (capacity_fps(5) > 1.2 * before_fps) == grows
    capacity_fps(8)
    assert capacity_fps(5) == pytest.approx(before_fps)


def test_a_share_of_a_board_gives_that_share_of_its_rate():
    def capacity_fps(share):
        planner = planner_for(make_observation([make_node(share=share)]))
        return planner.predict(Plan((HOME,))).capacity_fps

    assert capacity_fps(0.4) == pytest.approx(0.4 * capacity_fps(1.0))
    assert 0 < capacity_fps(0.0) < 0.1


def test_a_peer_gets_frames_in_proportion_to_its_share():
    def capacity_fps(share):
        planner = planner_for(make_observation([make_node(), make_node(share=share)]))
        return planner.shortlist()[0].prediction.capacity_fps

    assert (capacity_fps(0.5), capacity_fps(0.0)) == pytest.approx((15, 10), rel=0.05)


def test_a_model_asks_only_for_the_clock_that_it_needs_and_counts_on_the_others():
    held_up = make_node(others_clocks={"policy0": TOP_KHZ})
    best = Periods().run(5, [held_up], traffic=steady_load(8), goal=ENERGY)
    assert best.plan.clocks == {"a": {"policy0": 600_000}}
    assert best.prediction.capacity_fps == pytest.approx(10)
