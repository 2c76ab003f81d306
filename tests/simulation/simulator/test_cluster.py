import statistics

import numpy as np
import pytest
from msgspec.structs import replace

from placerd.core.observation import Goal
from placerd.core.plan import Plan, Route, Stage
from placerd.simulation.boards import COOLINGS, DOMAIN, PI3, PI4_BOOSTED, PI5, Cooling
from placerd.simulation.simulator.cluster import SimulatedCluster
from placerd.simulation.traces import Trace
from placerd.simulation.world import FanFailure
from tests.support.scenarios import BLOCKS, pis

HOME = Route.whole("head", BLOCKS)
HALVES = Route.cut("head", "peer1", 2, BLOCKS)
AWAY = Route.whole("peer1", BLOCKS)
OVEN = Cooling(50, 10, 4, 40, 30)


def run(scenario, plan, steps=30):
    """The outcomes once the plan's sessions are built, and the cluster."""
    cluster = SimulatedCluster(scenario, seed=0)
    return [cluster.step(plan) for _ in range(steps + 2)][2:], cluster


def mean(field, scenario, plan):
    return statistics.fmean(getattr(outcome, field) for outcome in run(scenario, plan)[0])


def shared(*routes_and_shares):
    return Plan(tuple(replace(route, share=share) for route, share in routes_and_shares))


def home_at(mhz):
    return Plan((HOME,), {"head": {DOMAIN: mhz * 1000}})


@pytest.mark.parametrize(
    ("mbps", "route", "fps"), [(1000, HOME, 10), (1000, HALVES, 19.3), (4, HALVES, 4)]
)
def test_the_slowest_part_of_a_route_sets_its_rate(mbps, route, fps):
    assert mean("fps", pis(mbps=mbps), Plan((route,))) == pytest.approx(fps, rel=0.03)


def test_a_chain_over_three_peers_is_nearly_four_times_as_fast():
    nodes = ("head", "peer1", "peer2", "peer3")
    chain = Route(tuple(Stage(node, block, block + 1) for block, node in enumerate(nodes)))
    outcomes, cluster = run(pis(peers=3), Plan((chain,)))
    assert 33 < outcomes[-1].fps < 40
    assert ("peer1", "peer2") in {(k.sender, k.receiver) for k in cluster.observe().links}


def test_shares_are_followed_while_there_is_room():
    scenario = pis(offered_fps=Trace.constant(8))
    _, cluster = run(scenario, shared((HOME, 0.25), (AWAY, 0.75)))
    frames = {stage.node: stage.frames for stage in cluster.observe().traffic.stages}
    assert frames == {"head": 2, "peer1": 6}


@pytest.mark.parametrize("home_share", [0.1, 0.9])
def test_frames_spill_onto_the_route_that_has_room(home_share):
    plan = shared((HOME, home_share), (AWAY, 1 - home_share))
    assert mean("fps", pis(offered_fps=Trace.constant(18)), plan) == pytest.approx(18, rel=0.005)
    assert 19 < mean("fps", pis(), plan) < 20


def test_hops_from_the_head_share_its_interface():
    plan = shared((AWAY, 0.5), (Route.whole("peer2", BLOCKS), 0.5))
    assert mean("fps", pis(peers=2, mbps=5), plan) == pytest.approx(5, rel=0.01)


def test_sending_stalls_computing_where_they_do_not_overlap():
    assert mean("fps", pis(mbps=20, overlap_ratio=0.0), Plan((HALVES,))) == pytest.approx(10, 0.03)


def test_speed_falls_less_than_the_clock():
    assert 2.0 < mean("fps", pis(), home_at(1500)) / mean("fps", pis(), home_at(600)) < 2.4


def test_a_lower_voltage_saves_power_at_the_same_rate():
    scenario = pis(peers=0, head={"kind": PI5}, offered_fps=Trace.constant(15))
    slow, as_found, fast = (
        mean("power_w", scenario, plan) for plan in (home_at(1500), Plan((HOME,)), home_at(2400))
    )
    assert slow < as_found < fast


def test_other_programs_take_their_share():
    scenario = pis(head={"other_load_ratio": Trace.constant(0.4)})
    assert mean("fps", scenario, Plan((HOME,))) == pytest.approx(6, rel=0.03)


def test_a_new_cut_waits_for_its_sessions_and_an_old_one_does_not():
    cluster = SimulatedCluster(pis(period_s=0.1), seed=0)
    building = cluster.step(Plan((HALVES,)))
    assert building.fps < 8
    assert (cluster.observe().plan.routes, cluster.observe().pending.routes) == ((HOME,), (HALVES,))

    for _ in range(4):
        cluster.step(Plan((HALVES,)))
    assert cluster.observe().plan.routes == (HALVES,)
    assert cluster.observe().nodes["peer1"].ready_spans == ((2, BLOCKS),)

    cluster.step(Plan((HOME,)))
    assert cluster.observe().plan.routes == (HOME,)


def test_a_higher_clock_does_not_wait_for_the_new_sessions():
    def building_fps(mhz):
        _, cluster = run(pis(period_s=0.1), home_at(600), steps=3)
        return cluster.step(replace(home_at(mhz), routes=(HALVES,))).fps

    assert building_fps(1500) > 1.5 * building_fps(600)


def test_a_link_in_use_is_measured_sooner_than_an_idle_one():
    scenario = pis(mbps=Trace((0.0, 11.0), (100.0, 5.0)))
    used, idle = (
        run(scenario, Plan((route,)), steps=12)[1].observe().links[0].bandwidth_bytes_per_s
        for route in (HALVES, HOME)
    )
    assert 5 < used / 125_000 < 15
    assert idle / 125_000 > 60


def test_a_camera_that_outruns_the_cluster_misses_its_target():
    outcomes, cluster = run(pis(offered_fps=Trace.constant(15)), Plan((HOME,)))
    traffic = cluster.observe().traffic
    assert (traffic.offered_frames, traffic.blocked_s) == (15, 1)
    assert not any(outcome.target_met for outcome in outcomes)


@pytest.mark.parametrize(("max_latency_ms", "met"), [(150, True), (90, False)])
def test_a_latency_limit_is_part_of_the_target(max_latency_ms, met):
    scenario = pis(goal=Goal(max_latency_ms=max_latency_ms), offered_fps=Trace.constant(2))
    assert {outcome.target_met for outcome in run(scenario, Plan((HOME,)))[0]} == {met}


def test_the_guard_holds_the_limit_after_a_fan_fails():
    outcomes, _ = run(pis(head={"fan_failure": FanFailure(OVEN, 30)}), home_at(1500), steps=300)
    assert outcomes[20].temperature_c["head"] < 40
    assert 70 < max(outcome.temperature_c["head"] for outcome in outcomes) < 77
    assert outcomes[-1].fps < 0.8 * outcomes[20].fps


def test_the_firmware_throttles_a_board_that_nothing_guards():
    scenario = pis(head={"cooling": OVEN, "has_sensor": False})
    outcomes, cluster = run(scenario, home_at(1500), steps=200)
    reading = cluster.observe().nodes["head"].board.reading
    assert 80 < outcomes[-1].temperature_c["head"] < 85
    assert reading.throttled == ("frequency_capped",)
    assert reading.actual_khz[DOMAIN] < reading.limit_khz[DOMAIN]


def test_a_pi_3_drops_to_its_soft_limit():
    _, cluster = run(pis(head={"kind": PI3, "cooling": COOLINGS["rpi3b-naked"]}), Plan((HOME,)))
    assert cluster.observe().nodes["head"].board.reading.throttled == ("soft_temperature_limit",)


def test_a_board_without_cpufreq_sheds_work_to_cool_down():
    outcomes, _ = run(pis(head={"cooling": OVEN, "has_cpufreq": False}), Plan((HOME,)), steps=60)
    assert {round(outcome.fps, -1) for outcome in outcomes} == {0, 10}


def test_a_weak_supply_makes_the_top_level_the_slower_one():
    scenario = pis(head={"kind": PI4_BOOSTED, "supply_w": 5.5})
    assert mean("fps", scenario, home_at(1700)) > 1.5 * mean("fps", scenario, home_at(1800))


def test_boards_in_one_enclosure_warm_each_other():
    apart, together = (
        run(pis(enclosure_c_per_w=coupling), Plan((HOME,)), steps=400)[0][-1].temperature_c["peer1"]
        for coupling in (0, 3)
    )
    assert together - apart == pytest.approx(3 * (4.8 - 2.82), rel=0.05)


def test_a_seed_gives_the_same_luck_whatever_went_before():
    def speeds(first_plan):
        cluster = SimulatedCluster(pis(), seed=3)
        plans = [first_plan] * 10 + [Plan((HOME,))] * 10
        return [cluster.step(plan).fps for plan in plans][-5:]

    assert speeds(Plan((HALVES,))) == speeds(home_at(600))
    assert np.std(speeds(home_at(600))) > 0


def test_the_profile_that_a_policy_sees_is_only_near_the_truth():
    blocks = SimulatedCluster(pis(), seed=0).observe().profile.blocks
    assert len({block.time_ms for block in blocks}) == BLOCKS
    assert sum(block.time_ms for block in blocks) == pytest.approx(100, rel=0.15)
