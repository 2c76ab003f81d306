"""The Gymnasium environment and `evaluate --live` on two real daemons."""

import json
import subprocess
import threading

import numpy as np
import pytest

from placerd.core.errors import PlacerdError
from placerd.pipeline import Client
from placerd.simulation.joint_env import JointEnv
from placerd.simulation.simulator.live import LiveCluster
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
        done = threading.Event()

        def camera():
            with Client(head.socket) as client:
                while not done.wait(0.05):
                    client.infer(random_frame(0))

        thread = threading.Thread(target=camera)
        thread.start()
        yield head
        done.set()
        thread.join()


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


def test_evaluate_runs_policies_on_a_running_cluster(head, tmp_path):
    arguments = ("--live", "-c", head.config_path, "--seconds", "2", "-o", tmp_path, "--json")
    done = subprocess.run([*PLACERD, "evaluate", *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert report["source"] == "live"
    assert [result["policy"] for result in report["results"]] == ["dqn", "planner", "local"]
    assert any(result["fps"] for result in report["results"])
    assert not head.status()["overrides"]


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
