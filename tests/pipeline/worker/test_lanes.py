from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from placerd.core.observation import HopSample, Link, StageSample
from placerd.core.plan import Route
from placerd.pipeline.protocol.link_messages import FrameTimings
from placerd.pipeline.worker.lanes import Lane, choose


def lane(split, *, peer="peer", share=1.0):
    made = Lane(Route.cut("head", peer, split, 4).stages, "head")
    made.share = share
    return made


def fill(full):
    full.frames = 100


@given(st.lists(st.floats(0.01, 1), min_size=1, max_size=8))
def test_shares_are_followed_to_the_frame_while_there_is_room(shares):
    lanes = [lane(0, peer=f"peer{index}", share=share) for index, share in enumerate(shares)]
    counts = Counter(choose(lanes, is_home_full=False) for _ in range(500))
    for each in lanes:
        assert counts[each] == pytest.approx(500 * each.share / sum(shares), abs=2)


def test_frames_spill_to_the_route_with_room_and_wait_when_none_has():
    away, home = lane(0, share=0.9), lane(4, share=0.1)
    fill(away)
    assert {choose([away, home], is_home_full=False) for _ in range(10)} == {home}
    assert choose([away, home], is_home_full=True) is None
    away.frames = 0
    assert choose([away, home], is_home_full=True) is away


def test_frames_do_not_spill_onto_the_peer_that_is_full():
    cut, whole, elsewhere = lane(2, share=0.8), lane(0, share=0.1), lane(0, peer="b", share=0.1)
    fill(cut)
    assert choose([cut, whole], is_home_full=False) is None
    assert choose([cut, whole, elsewhere], is_home_full=False) is elsewhere


def test_whole_frames_do_not_take_the_link_from_cut_ones_that_wait_for_the_head():
    cut, whole = lane(2, share=0.9), lane(0, share=0.1)
    assert choose([cut, whole], is_home_full=True) is None
    assert Counter(choose([cut, whole], is_home_full=False) for _ in range(100)) == {
        cut: 90,
        whole: 10,
    }


def test_a_route_that_was_full_for_long_gets_no_burst_afterwards():
    away, home = lane(0, share=0.5), lane(4, share=0.5)
    fill(away)
    for _ in range(1000):
        choose([away, home], is_home_full=False)
    away.frames = 0
    assert [choose([away, home], is_home_full=False) for _ in range(20)].count(away) <= 13


def taught(learning, head_ms, link_ms, peer_ms, round_trip_ms=1):
    def hop(sender, receiver, size):
        costs = {"frames": 1, "wire_bytes": size, "encode_s": 0, "decode_s": 0}
        return HopSample(sender=sender, receiver=receiver, split=2, codec="raw", **costs)

    path = {"bandwidth_bytes_per_s": 1000, "round_trip_ms": round_trip_ms}
    timings = FrameTimings(
        stages=tuple(
            StageSample(node=node, start=0, end=2, frames=1, compute_s=time_ms / 1000)
            for node, time_ms in (("head", head_ms), ("peer", peer_ms))
        ),
        hops=(hop("head", "peer", link_ms), hop("peer", "head", 0)),
        links=(Link(sender="head", receiver="peer", **path),),
    )
    for _ in range(30):
        learning.learn(timings, wait_s=0)
    return learning


@pytest.mark.parametrize(
    ("times_ms", "window"),
    [((25, 1, 25), 3), ((25, 25, 25), 4), ((2, 500, 25), 2), ((10, 1, 10, 30), 6)],
)
def test_the_window_just_keeps_the_slowest_part_busy(times_ms, window):
    assert taught(lane(2), *times_ms).window() == window


def test_the_window_covers_the_wait_behind_another_routes_frame_on_the_same_peer():
    cut = taught(lane(2), 25, 1, 25)
    assert cut.window([cut, taught(lane(0), 0, 50, 50)]) == 5
    assert cut.window([cut, taught(lane(0, peer="other"), 0, 50, 50)]) == 3


def test_only_quicker_frames_pass_those_that_wait_for_the_head():
    cut = taught(lane(2, share=0.9), 100, 10, 5)
    quick, slow = (taught(lane(0, share=0.1), 0, link_ms, 10) for link_ms in (50, 500))
    assert choose([cut, slow], is_home_full=True) is None
    assert choose([cut, quick], is_home_full=True) is quick


@pytest.mark.parametrize("room_every", [2, 3, 4, 10])
def test_routes_to_one_peer_keep_their_proportions_however_many_frames_stay_at_home(room_every):
    cut, whole, home = lanes = [lane(2, share=0.3), lane(0, share=0.2), lane(4, share=0.5)]
    counts = Counter()
    for turn in range(3000):
        cut.frames = whole.frames = 100 if turn % room_every else 0
        counts[choose(lanes, is_home_full=False)] += 1
    assert counts[home] >= 1500
    assert counts[cut] / counts[whole] == pytest.approx(1.5, rel=0.05)
