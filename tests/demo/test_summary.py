import pytest

from placerd.demo.feeder import Feeder
from placerd.demo.record import SecondCamera
from placerd.demo.summary import summarise
from tests.demo.moments import BLOCKS, moment, record_of


def summary_of(*moments, sent=10, delivered=10, wrong=0, completed=True):
    feeder = Feeder([])
    feeder.sent, feeder.delivered, feeder.wrong = sent, delivered, wrong
    return summarise(record_of(*moments), [feeder], [], completed=completed)


def test_it_lists_what_the_agent_asked_for_overall_and_by_chapter():
    summary = summary_of(moment(0), moment(10), moment(20, split=9, peer_mhz=900))
    assert (summary.splits_used, summary.frequencies_mhz_used) == ([5, 9], [900, 1500])
    assert [(c.fps, c.link_mbps, c.splits_used) for c in summary.chapters] == [
        (30, 100, [5]),
        (30, 4, [9]),
    ]
    assert (summary.policy, summary.failure) == ("dqn", None)


@pytest.mark.parametrize(
    "forced",
    [
        {"peer": {"usable": False}},
        {"peer": {"shedding": True}},
        {"shedding": True},
        {"paused": True},
        {"overrides": {"pin": {"split": 9}}},
    ],
    ids=str,
)
def test_a_plan_that_was_forced_on_the_agent_is_not_counted(forced):
    summary = summary_of(moment(0), moment(1, split=9, peer_mhz=900, **forced))
    assert (summary.splits_used, summary.frequencies_mhz_used) == ([5], [1500])


def test_a_clock_counts_only_if_it_was_asked_for_under_the_guards_ceiling():
    at_ceiling = moment(1, peer_mhz=900, ceiling_mhz={"peer": 900})
    ceiling_lifted = moment(2, peer_mhz=900)
    under_ceiling = moment(3, peer_mhz=700, ceiling_mhz={"peer": 800})
    summary = summary_of(moment(0), at_ceiling, ceiling_lifted, under_ceiling)
    assert summary.frequencies_mhz_used == [700, 1500]


def test_the_clock_of_a_node_without_work_is_not_counted():
    assert summary_of(moment(0, split=BLOCKS, peer_mhz=600)).frequencies_mhz_used == [1500]


def test_the_second_cameras_burst_is_summed_up():
    counts = [(10, 5, 0.2), (95, 5, 0.4)]
    seen = [SecondCamera(delivered=n, dropped=lost, helped_ratio=r) for n, lost, r in counts]
    burst = summary_of(moment(0), moment(80, second=seen[0]), moment(85, second=seen[1])).burst
    assert (burst.offered_fps, burst.delivered_ratio, burst.helped_ratio) == (26, 0.95, 0.3)
    assert summary_of(moment(0)).burst is None


def test_a_fallback_is_not_passed_off_as_the_dqn():
    assert summary_of(moment(0), moment(1, policy="planner"), moment(2)).policy == "planner"


@pytest.mark.parametrize(
    ("counts", "failure"),
    [
        ({"sent": 12}, "2 frames were lost"),
        ({"wrong": 3}, "3 were wrong"),
        ({"sent": 0, "delivered": 0}, "no frame"),
        ({"completed": False}, "interrupted"),
    ],
)
def test_each_way_to_fail_is_named(counts, failure):
    assert failure in summary_of(moment(0), **counts).failure
