import json
import os
import secrets
import shutil
import signal
from pathlib import Path

import onnx
import pytest

from tests.support.broker import Listener
from tests.support.cluster import Cluster, problem_codes
from tests.support.load import Load
from tests.support.system import placerd
from tests.support.waiting import wait_for


@pytest.fixture
def cluster_on_ipv6():
    with Cluster(host="::1") as cluster:
        yield cluster


def test_strangers_twins_and_other_versions_are_named(cluster):
    other_key = cluster.folder / "other.key"
    other_key.write_text(secrets.token_hex(32))
    node = cluster.node("a")
    cluster.node("a")
    cluster.node("stranger", cluster={"key_file": other_key})
    node.wait_until(lambda status: {"wrong_key", "duplicate_id"} <= problem_codes(status))
    with Listener(cluster.broker) as mqtt:
        mqtt.publish("placerd/default/newer/announce", {"version": 99})
        status = node.wait_until(lambda status: "wrong_protocol" in problem_codes(status))
    assert not status["peers"]
    for words in ("stranger has another cluster key", "call themselves a", "newer speaks protocol"):
        assert node.log.count(words) == 1


def test_a_head_uses_only_its_allowed_peers_and_sees_them_leave(cluster, model):
    head = cluster.node("a", pipeline={"model": model}, cluster={"peers": ["b"]})
    allowed, other = cluster.node("b"), cluster.node("c")
    head.wait_until(lambda status: len(status["peers"]) == 2)
    head.wait_for_peers("b")
    assert (allowed.status()["serving"], other.status()["serving"]) == ("a", None)
    allowed.stop()
    head.wait_until(lambda status: [peer["node"] for peer in status["peers"]] == ["c"])


def test_a_head_that_does_not_lend_serves_only_until_it_has_frames_of_its_own(cluster, model):
    sections = {"pipeline": {"model": model}, "cluster": {"lend": False}}
    first, second = (cluster.node(name, **sections) for name in "ab")
    for head in (first, second):
        head.wait_until(lambda status: status["plan"] and status["peers"])
    with Load(first.socket, model, frames_per_s=100):
        first.wait_for_peers("b")
        first.pin_split(1)
        with Load(second.socket, model, frames_per_s=100) as load:
            second.wait_until(lambda status: status["serving"] is None)
            first.wait_for_peers()
            load.wait_for_more()


def test_a_cluster_runs_on_ipv6(cluster_on_ipv6, model):
    listen = {"listen": "[::1]:0"}
    head = cluster_on_ipv6.node("a", pipeline={"model": model}, cluster=listen)
    peer = cluster_on_ipv6.node("b", cluster=listen)
    head.wait_for_peers("b")
    head.pin_split(1)
    with Load(head.socket, model):
        peer.wait_until(lambda status: status["frames"]["computed_here"])


def test_a_retained_command_does_not_run_at_the_next_start(cluster):
    with Listener(cluster.broker) as mqtt:
        mqtt.publish("placerd/default/a/command", "pause", retain=True)
        node = cluster.node("a")
        wait_for(lambda: "ignoring a retained command" in node.log)
    assert not node.status()["paused"]


def test_signed_mode_obeys_ctl_and_not_mosquitto_pub(cluster):
    node = cluster.node("a", mqtt={"commands": "signed"})
    node.wait_until(lambda status: status["broker_connected"])
    with Listener(cluster.broker) as mqtt:
        assert "signed" in mqtt.command("a", "pause")["error"]
    assert not node.status()["paused"]
    reply = placerd("ctl", "-c", node.config_path, "--node", "a", "--json", "pause")
    assert json.loads(reply.stdout)["result"]["paused"]


def test_a_head_that_has_lost_its_model_leaves_the_peers_to_others(cluster, model):
    own_model = shutil.copy(model, cluster.folder)
    head, peer = cluster.node("a", pipeline={"model": own_model}), cluster.node("b")
    worker_pid = head.wait_for_peers("b")["worker_pid"]
    Path(own_model).unlink()
    shutil.rmtree(head.config["node"]["state_dir"] / "models")
    os.kill(worker_pid, signal.SIGKILL)
    peer.wait_until(lambda status: status["serving"] is None)
    with Listener(cluster.broker) as mqtt:
        heard = wait_for(lambda: mqtt.documents("placerd/default/a/announce"))
    assert heard[0]["body"]["appetite"] == "none"


@pytest.mark.slow
def test_a_head_hands_over_a_peer_that_cannot_take_its_model(cluster, model):
    """The other head is idle and holds no fewer, so nothing else would move the peer."""
    large = cluster.folder / "large.onnx"
    padded = onnx.load(model)
    padded.doc_string = "x" * (2 << 20)
    onnx.save(padded, large)
    peer = cluster.node("p", pipeline={"model_cache_mb": 1}, cluster={"lend": False})
    cluster.node("large", pipeline={"model": large}, cluster={"peers": ["p"]})
    peer.wait_until(lambda status: "model" in problem_codes(status))
    cluster.node("small", pipeline={"model": model}, cluster={"peers": ["p"]}).wait_for_peers("p")
