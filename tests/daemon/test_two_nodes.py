"""A head and a peer that stay up for the whole module, against Mosquitto."""

import json
import re

import psutil
import pytest

from placerd.pipeline import Client
from tests.support.boards import limits_khz
from tests.support.broker import Listener
from tests.support.cluster import Cluster
from tests.support.load import Load
from tests.support.models import assert_same_outputs, random_frame, whole_model
from tests.support.system import placerd
from tests.support.waiting import wait_for

AS_FOUND = {"policy0": (600_000, 1_500_000)}


@pytest.fixture(scope="module")
def running(model):
    with Cluster() as cluster, Listener(cluster.broker) as mqtt:
        head, peer = cluster.node("a", pipeline={"model": model}), cluster.node("b")
        head.wait_for_peers("b")
        yield head, peer, mqtt


@pytest.fixture
def pair(running):
    yield running
    for node in running[:2]:
        node.command("unpin")
        node.command("resume")


def ceiling_mhz(node):
    return limits_khz(node.root)["policy0"][1] / 1000


def test_every_split_gives_the_whole_models_outputs(pair, model):
    head, peer, _ = pair
    blocks = head.status()["model"]["blocks"]
    with Client(head.socket) as client:
        for split in range(blocks + 1):
            head.pin_split(split)
            before = peer.status()["frames"]["computed_here"]
            frame = random_frame(split)
            assert_same_outputs(client.infer(frame), whole_model(model)(frame))
            if split < blocks:
                peer.wait_until(lambda s, before=before: s["frames"]["computed_here"] > before)


def test_the_split_moves_under_load_without_losing_a_frame(pair, model):
    head, _, _ = pair
    with Load(head.socket, model) as load:
        for split in (1, 3, 0, 4, 2):
            head.pin_split(split)
            load.wait_for_more()


def test_a_pin_over_mqtt_sets_both_boards_clocks_and_pause_puts_them_back(pair):
    head, peer, mqtt = pair
    assert mqtt.command("a", "pin", split=2, frequency_mhz=1250)["ok"]
    wait_for(lambda: (ceiling_mhz(head), ceiling_mhz(peer)) == (1200, 1200))
    assert head.status()["overrides"] == {"pin": {"split": 2, "frequency_mhz": 1250}}

    assert mqtt.command("a", "pause")["result"]["paused"]
    wait_for(lambda: limits_khz(head.root) == limits_khz(peer.root) == AS_FOUND)
    assert head.status()["plan"]["split"] == 2

    mqtt.command("a", "resume")
    wait_for(lambda: (ceiling_mhz(head), ceiling_mhz(peer)) == (1200, 1200))


def test_a_full_pin_names_routes_and_each_nodes_clock(pair, model):
    head, peer, mqtt = pair
    routes = [
        {"share": 0.25, "stages": [{"node": "a", "start": 0, "end": 4}]},
        {"share": 0.75, "stages": [{"node": "b", "start": 0, "end": 4, "codec": "zstd"}]},
    ]
    clocks = {"a": {"policy0": 900}, "b": {"policy0": 1100}}
    assert mqtt.command("a", "pin", routes=routes, clocks_mhz=clocks)["ok"]
    with Load(head.socket, model) as load:
        # The floor rises too, now that the plan keeps them busy.
        wait_for(lambda: limits_khz(peer.root) == {"policy0": (1_100_000, 1_100_000)})
        wait_for(lambda: limits_khz(head.root) == {"policy0": (900_000, 900_000)})
        load.wait_for_more()
    assert [route["share"] for route in head.status()["plan"]["routes"]] == [0.25, 0.75]


def test_a_pin_with_a_time_limit_ends_by_itself(pair):
    head, _, _ = pair
    assert head.command("pin", split=1, duration_s=0.5)["overrides"]["pin"]["split"] == 1
    head.wait_until(lambda status: not status["overrides"])


@pytest.mark.parametrize(
    ("node", "fields", "cause"),
    [
        ("a", {"command": "pin", "split": 99}, "from 0 to 4"),
        ("a", {"command": "pin"}, "pin needs"),
        ("b", {"command": "pin", "split": 1}, "b has no model"),
        ("a", {"command": "set", "temperature_limit_c": 80}, "above the config's 75"),
        ("a", {"command": "set", "policy": "mine.py:Policy"}, "must be one of"),
        ("a", {"command": "save_checkpoint"}, "agent.learn"),
    ],
)
def test_an_impossible_command_is_refused_and_changes_nothing(pair, node, fields, cause):
    head, peer, mqtt = pair
    assert cause in mqtt.command(node, **fields)["error"]
    assert head.status()["overrides"] == peer.status()["overrides"] == {}


def test_a_bare_word_to_all_reaches_every_node(pair):
    head, peer, mqtt = pair
    mqtt.publish("placerd/default/all/command", "pause")
    for node in (head, peer):
        node.wait_until(lambda status: status["paused"])


def test_the_state_topic_is_the_status(pair):
    head, _, mqtt = pair
    state = wait_for(lambda: mqtt.documents("placerd/default/a/state"))[-1]
    status = json.loads(placerd("status", "-c", head.config_path, "--json").stdout)
    assert state.keys() == status.keys()
    assert (status["version"], status["node"], status["policy"]) == (1, "a", "dqn")
    assert [peer["node"] for peer in status["peers"]] == ["b"]
    assert mqtt.payloads("placerd/default/a/availability")[-1] == b"online"


def test_ctl_reaches_this_node_another_and_all(pair):
    head, peer, _ = pair

    def ctl(*arguments):
        return placerd("ctl", "-c", head.config_path, "--json", *arguments)

    assert json.loads(ctl("pin", "split=1").stdout)["result"]["overrides"] == {"pin": {"split": 1}}
    assert ctl("--node", "b", "pin", "frequency_mhz=800").returncode == 0
    wait_for(lambda: ceiling_mhz(peer) == 800)
    assert json.loads(ctl("--node", "all", "status").stdout).keys() == {"a", "b"}
    refused = ctl("pin", "split=nine")
    assert (refused.returncode, json.loads(refused.stdout)["ok"]) == (1, False)


def test_metrics_follow_the_frames(pair):
    head, peer, _ = pair
    head.pin_split(2)
    computed = ("placerd_stage_frames_total",)
    before = peer.metrics()[computed]
    with Client(head.socket) as client:
        client.infer(random_frame())
    wait_for(lambda: peer.metrics()[computed] > before)
    metrics = head.metrics()
    assert (metrics["placerd_split_block",], metrics["placerd_peers",]) == (2, 1)
    assert metrics["placerd_link_bandwidth_bytes_per_second", ("peer", "b")] > 0


def test_the_control_process_loads_no_inference_library(pair):
    for node in pair[:2]:
        libraries = psutil.Process(node.process.pid).memory_maps()
        assert any("numpy" in library.path for library in libraries)
        assert not [each.path for each in libraries if re.search("torch|onnx", each.path)]
