"""The Gymnasium environment, `evaluate --live` and `record` on two real daemons."""

import json
import subprocess
import threading

import numpy as np
import pytest

from placerd.core.errors import PlacerdError
from placerd.core.plan import Plan, Route
from placerd.pipeline import Client
from placerd.simulation.joint_env import JointEnv
from placerd.simulation.loads import read_load
from placerd.simulation.simulator.live import LiveCluster
from placerd.simulation.traces import read_traces
from tests.support.boards import limits_khz
from tests.support.cluster import Cluster
from tests.support.models import random_frame, tiny_cnn
from tests.support.system import PLACERD
from tests.support.waiting import wait_for


@pytest.fixture(scope="module")
def head():
    with Cluster() as cluster:
        model = cluster.folder / "tiny.onnx"
        tiny_cnn(model)
        head = cluster.node("a", pipeline={"model": model}, control={"policy": "planner"})
        cluster.node("b")
        head.wait_for_peers("b")
        yield head


@pytest.fixture
def camera(head):
    done = threading.Event()

    def send():
        with Client(head.socket) as client:
            while not done.wait(0.05):
                client.infer(random_frame(0))

    thread = threading.Thread(target=send)
    thread.start()
    yield
    done.set()
    thread.join()


def placerd(head, *arguments):
    command = [*PLACERD, *arguments, "-c", head.config_path, "--json"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.usefixtures("camera")
def test_the_environment_drives_a_running_cluster_and_hands_it_back(head):
    with JointEnv(control_socket=head.control_socket) as env:
        env.reset()
        all_away_and_slowest = np.zeros(5, dtype=int)

        def delivers_from_the_peer():
            features, *_, info = env.step(all_away_and_slowest)
            assert features in env.observation_space
            return info["fps"] and head.status()["plan"]["split"] == 0

        wait_for(delivers_from_the_peer, timeout_s=60)
        wait_for(lambda: limits_khz(head.root) == {"policy0": (600_000, 600_000)})
    assert not head.status()["overrides"]


def test_a_plan_without_clocks_leaves_every_board_as_found(head):
    with LiveCluster(head.control_socket, period_s=0.25) as cluster:
        home = (Route.whole("a", cluster.observe().profile.block_count),)
        cluster.step(Plan(home, {"a": {"policy0": 700_000}}))
        wait_for(lambda: limits_khz(head.root)["policy0"][1] == 700_000)
        cluster.step(Plan(home))
        wait_for(lambda: limits_khz(head.root) == {"policy0": (600_000, 1_500_000)})
        assert head.status()["plan"]["clocks_mhz"] == {}


@pytest.mark.slow
@pytest.mark.usefixtures("camera")
def test_evaluate_runs_policies_on_a_running_clusters_own_frames(head, tmp_path):
    report = placerd(head, "evaluate", "--live", "--seconds", "2", "-o", tmp_path)
    policies = [result["policy"] for result in report["results"]]
    assert (report["source"], policies) == ("live", ["dqn", "planner", "local", "as-found"])
    assert all(result["fps"] and result["latency_p95_ms"] for result in report["results"])
    assert not head.status()["overrides"]


def test_evaluate_offers_each_policy_the_same_frames_and_says_what_they_show(head, tmp_path):
    (tmp_path / "load.csv").write_text("time_s,fps\n0,0\n0.5,10\n")
    policies = ("--policy", "planner", "--policy", "deal", "--policy", "as-found")
    options = ("--live", "--load", tmp_path / "load.csv", "--seconds", "1", "-o", tmp_path)
    report = placerd(head, "evaluate", *options, *policies)
    for result in report["results"]:
        assert result["fps"] / result["delivered_ratio"] == pytest.approx(5)
        assert result["latency_p95_ms"] >= result["latency_ms"] > 0
    assert "placerd (planner) delivered" in report["summary"]
    assert (tmp_path / "report.md").read_text().split("\n\n")[1] == report["summary"]
    assert not head.status()["overrides"]


@pytest.mark.usefixtures("camera")
def test_what_is_recorded_can_be_replayed(head, tmp_path):
    placerd(head, "record", "--seconds", "1", "-o", tmp_path)
    [(name, link)] = read_traces(tmp_path / "traces.csv").items()
    assert name == "a to b"
    assert min(link.values) > 0
    assert 0 < max(read_load(tmp_path / "load.csv").values) <= 25


def test_an_operators_pin_is_left_alone(head):
    head.command("pin", split=1)
    try:
        with pytest.raises(PlacerdError, match="pinned"):
            LiveCluster(head.control_socket)
    finally:
        head.command("unpin")


def test_a_missing_daemon_is_named(tmp_path):
    with pytest.raises(PlacerdError, match="cannot reach placerd"):
        LiveCluster(tmp_path / "none")
