"""Routes over real worker processes, while nothing fails."""

import io
import random

import numpy as np
import psutil
import pytest
from PIL import Image

from placerd.core.plan import Route, Stage
from placerd.pipeline import FrameError
from placerd.pipeline.protocol.messages import ModelInService, Profiled, Trying
from tests.support.load import Load
from tests.support.models import assert_same_outputs, random_frame, tiny_cnn, whole_model
from tests.support.waiting import wait_for
from tests.support.workers import follow, lease, prepare, workers

BLOCKS = 4
FRAMES = [random_frame(seed) for seed in range(23)]
THREE_NODES = Route((Stage("head", 0, 1), Stage("a", 1, 2, "zstd"), Stage("b", 2, BLOCKS)))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_cnn(tmp_path_factory.mktemp("model") / "tiny.onnx")


@pytest.fixture(scope="module")
def expected(model):
    return list(map(whole_model(model), FRAMES))


@pytest.fixture(scope="module")
def cluster(model):
    with workers() as start:
        head, peers = start("head", model=model), [start("a"), start("b")]
        lease(head, *peers)
        yield head, peers
        assert not any(rig.exits for rig in (head, *peers))


@pytest.fixture
def head(cluster):
    cluster[0].order(transfer_precision="exact", keep_input_local=False)
    return cluster[0]


@pytest.fixture
def peers(cluster):
    return cluster[1]


def run_one_by_one(head, expected, *, tolerance=1e-4):
    with head.client() as client:
        for frame, wanted in zip(FRAMES[:20], expected, strict=False):
            assert_same_outputs(client.infer(frame), wanted, tolerance=tolerance)
    head.settle()


@pytest.mark.parametrize("split", range(BLOCKS + 1))
def test_every_split_gives_the_whole_models_outputs(head, peers, expected, split):
    route = Route.cut("head", "a", split, BLOCKS)
    since = follow(head, peers, route)
    run_one_by_one(head, expected)
    ran = {Stage(stage.node, stage.start, stage.end) for stage in head.traffic(since).stages}
    assert ran == set(route.stages)


def test_the_head_learns_what_each_stage_and_hop_of_a_long_route_cost(head, peers, expected):
    since, peer_since = follow(head, peers, THREE_NODES), len(peers[1].events)
    run_one_by_one(head, expected)
    traffic = head.traffic(since)
    assert traffic.offered_frames == traffic.delivered_frames == 20
    assert [head.frames_on(node, since) for node in ("head", "a", "b")] == [20] * 3
    assert {(hop.sender, hop.receiver, hop.split, hop.codec) for hop in traffic.hops} == {
        ("head", "a", 1, "zstd"),
        ("a", "b", 2, "raw"),
        ("b", "head", BLOCKS, "raw"),
    }
    assert all(hop.wire_bytes and hop.encode_s and hop.decode_s for hop in traffic.hops)
    assert traffic.latency_s > sum(stage.compute_s for stage in traffic.stages) > 0
    assert sum(sum(report.latency_counts) for report in head.own_reports(since)) == 20
    wait_for(lambda: sum(report.stage_frames for report in peers[1].reports(peer_since)) == 20)
    assert Trying(head.profile.model_id, (2, BLOCKS)) in peers[1].events


def test_shares_are_followed_exactly_while_there_is_room(head, peers, expected):
    shares = {"head": 0.5, "a": 0.3, "b": 0.2}
    routes = [Route((Stage(node, 0, BLOCKS),), share) for node, share in shares.items()]
    since = follow(head, peers, *routes)
    run_one_by_one(head, expected)
    assert [head.frames_on(node, since) for node in shares] == pytest.approx([10, 6, 4], abs=1)


def test_a_lossy_codec_is_used_only_with_the_users_leave(head, peers, expected):
    since = follow(head, peers, Route.cut("head", "a", 1, BLOCKS, "int8"))
    run_one_by_one(head, expected)
    assert head.frames_on("a", since) == 0
    head.order(transfer_precision="int8")
    head.settle()
    run_one_by_one(head, expected, tolerance=0.05)
    assert head.frames_on("a", since) == 20


def test_inputs_stay_at_home_if_the_user_says_so_whatever_the_plan(head, peers, expected):
    head.order(keep_input_local=True)
    since = follow(head, peers, Route.whole("a", BLOCKS))
    run_one_by_one(head, expected)
    assert head.traffic(since).hops == ()


def test_a_picture_travels_as_it_came_and_a_broken_one_harms_nothing(head, peers):
    file = io.BytesIO()
    Image.new("RGB", (64, 48), "teal").save(file, "JPEG")
    picture = file.getvalue()
    with head.client() as client:
        follow(head, peers, Route.whole("head", BLOCKS))
        at_home = client.infer(picture)
        since = follow(head, peers, Route.whole("a", BLOCKS))
        first, broken, last = client.stream([picture, picture[:100], picture], return_errors=True)
    assert isinstance(broken, FrameError)
    assert_same_outputs(first, at_home)
    assert_same_outputs(last, at_home)
    head.settle()
    sent = [hop for hop in head.traffic(since).hops if hop.receiver == "a"]
    assert sum(hop.frames for hop in sent) == 2
    assert sum(hop.wire_bytes for hop in sent) < 2 * (len(picture) + 200)


def test_200_changes_of_plan_under_load_lose_repeat_and_reorder_nothing(head, peers, model):
    routes = [THREE_NODES, *(Route.cut("head", p, k, BLOCKS) for p in "ab" for k in range(5))]
    prepare(head, peers, routes)
    rng, since = random.Random(0), len(head.events)
    processes = [psutil.Process(rig.child.pid) for rig in (head, *peers)]

    def change_plans(count):
        for _ in range(count):
            chosen = rng.sample(routes, rng.choice([1, 1, 2]))
            head.order(routes=tuple(Route(route.stages, 1 / len(chosen)) for route in chosen))
            load.wait_for_more(3)
        return np.array([(p.memory_info().rss, p.num_fds()) for p in processes])

    with Load(head.socket_path, model) as load:
        halfway, at_the_end = change_plans(100), change_plans(100)
    assert (at_the_end - halfway <= [8 << 20, 2]).all()
    head.settle()
    assert len({(stage.node, stage.start, stage.end) for stage in head.traffic(since).stages}) >= 12
    assert head.traffic(since).delivered_frames == load.right


def test_the_profile_is_corrected_when_frames_turn_out_to_be_pictures(model):
    file = io.BytesIO()
    Image.new("RGB", (32, 32), "teal").save(file, "PNG")
    with workers() as start:
        head = start("head", model=model)
        with head.client() as client:
            client.infer(file.getvalue())
        wait_for(lambda: any(isinstance(event, Profiled) for event in head.events))
    profiles = (e.profile for e in head.events if isinstance(e, ModelInService | Profiled))
    made_up, real = (profile.transfers[0]["raw"] for profile in profiles)
    assert made_up.wire_bytes > 3 * 32 * 32 * 4
    assert 0 < real.wire_bytes - len(file.getvalue()) < 200
