"""Two heads with different models, and a peer that has none."""

import secrets

import pytest

from tests.support.cluster import Cluster, problem_codes, usable_peers
from tests.support.load import Load
from tests.support.models import tiny_cnn
from tests.support.waiting import wait_for


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Slow enough for a client to overload a node."""
    folder = tmp_path_factory.mktemp("models")
    return [tiny_cnn(folder / f"{seed}.onnx", seed=seed, channels=96) for seed in (1, 2)]


@pytest.fixture(scope="module")
def heads(models):
    with Cluster() as cluster:
        a, b = (cluster.node(n, pipeline={"model": m}) for n, m in zip("ab", models, strict=True))
        a.wait_for_peers("b")
        b.wait_for_peers("a")
        yield a, b


def guests(status):
    return {guest["head"]: guest for guest in status["guests"]}


def wait_for_work_on(node):
    """Wait until a node has computed more frames than it has delivered of its own."""

    def lent(status):
        return status["frames"]["computed_here"] - status["frames"]["delivered"]

    before = lent(node.status())
    node.wait_until(lambda status: lent(status) > before + 10)


def test_a_busy_head_lends_its_spare_time_and_takes_it_back(heads, models):
    a, b = heads
    with Load(a.socket, models[0]) as heavy:
        with Load(b.socket, models[1], frames_per_s=10):
            wait_for_work_on(b)
            status = b.wait_until(lambda status: guests(status)["a"]["demand_ratio"] > 0)
            assert status["serving"] == "a"
            a.wait_until(lambda status: guests(status)["b"]["share_ratio"] == 0)
            b.wait_until(lambda status: guests(status["peers"][0])["b"]["share_ratio"] == 0)
            b.wait_until(lambda status: guests(status)["a"]["share_ratio"] > 0.5)
            wait_for(lambda: b.command("observe")["nodes"]["a"]["share"] == 0)
        heavy.slow_down_to(10)
        with Load(b.socket, models[1]):
            wait_for_work_on(a)


def test_the_key_is_rotated_node_by_node_while_frames_cross_the_link(heads, models):
    a, b = heads
    old_key, new_key = a.config["cluster"]["key_file"], a.folder / "new.key"
    new_key.write_text(secrets.token_hex(32))
    pids = [node.status()["worker_pid"] for node in heads]
    a.pin_split(0)
    with Load(a.socket, models[0], frames_per_s=40):
        for previous in (old_key, None):
            for node in heads:
                node.configure(cluster={"key_file": new_key, "previous_key_file": previous})
                assert node.command("reload")["needs_restart"] == []
                wait_for_work_on(b)
                assert not any("wrong_key" in problem_codes(each.status()) for each in heads)
    assert [node.status()["worker_pid"] for node in heads] == pids
    assert "no longer serving" not in a.log + b.log

    b.configure(cluster={"key_file": old_key})
    b.command("reload")
    a.wait_until(lambda status: "wrong_key" in problem_codes(status) and not usable_peers(status))
    b.configure(cluster={"key_file": new_key})
    b.command("reload")
    a.command("unpin")
    a.wait_for_peers("b")


@pytest.mark.slow
def test_a_peer_works_for_two_heads_at_once_at_the_higher_of_their_clocks(cluster, models):
    peer = cluster.node("p")
    a, b = (
        cluster.node(name, pipeline={"model": model}, cluster={"peers": ["p"]})
        for name, model in zip("ab", models, strict=True)
    )
    for head, mhz in ((a, 800), (b, 1200)):
        head.wait_for_peers("p")
        head.command("pin", split=0, frequency_mhz=mhz)

    def wait_for_clock(mhz):
        peer.wait_until(lambda status: status["frequency_domains"][0]["limit_mhz"] == mhz)

    with Load(a.socket, models[0], frames_per_s=20):
        wait_for_clock(800)
        with Load(b.socket, models[1], frames_per_s=20):
            wait_for_clock(1200)
            peer.wait_until(lambda status: all(g["demand_ratio"] for g in status["guests"]))
            assert set(guests(peer.status())) == {"a", "b"}
            wait_for(lambda: a.command("observe")["nodes"]["p"]["others_clocks"])
            peer.command("set", max_frequency_mhz=1000)
            wait_for_clock(1000)
        wait_for_clock(800)
