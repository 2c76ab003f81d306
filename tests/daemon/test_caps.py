"""Caps, arrivals and `placerd record`, on one real daemon."""

import itertools
import json
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from placerd.pipeline import Client
from placerd.simulation.loads import read_load
from tests.support.boards import limits_khz
from tests.support.cameras import motion_jpeg_camera
from tests.support.cluster import Cluster, problem_codes
from tests.support.models import random_frame, tiny_cnn
from tests.support.system import PLACERD
from tests.support.waiting import wait_for

MAX_FPS = 10


@pytest.fixture(scope="module")
def node():
    with Cluster() as cluster:
        model = cluster.folder / "tiny.onnx"
        tiny_cnn(model)
        models = {"slow": {"file": model, "max_fps": MAX_FPS}, "free": {"file": model}}
        node = cluster.node("a", models=models, hardware={"max_power_w": 9})
        node.wait_until(lambda status: status["ready"])
        yield node


def placerd(node, *arguments, check=True):
    command = [*PLACERD, arguments[0], "-c", node.config_path, *arguments[1:]]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode == 0) == check, done.stderr
    return done


def send(node, model, frames):
    with Client(node.socket, model=model) as client:
        return len(list(client.stream(itertools.repeat(random_frame(0), frames))))


def frames_of(status, model):
    return status["models"][model]["frames"]


def test_max_fps_holds_for_all_of_a_models_clients_and_counts_in_its_latency(node):
    node.command("set", objective="energy")
    started_s = time.monotonic()
    with ThreadPoolExecutor() as pool:
        assert sum(pool.map(lambda _: send(node, "slow", 4), range(4))) == 16
    assert time.monotonic() - started_s >= 15 / MAX_FPS - 0.02

    status = node.wait_until(lambda status: frames_of(status, "slow")["delivered"] == 16)
    frames = frames_of(status, "slow")
    assert frames["offered"] == 16
    # Most frames waited for those of the three other clients.
    assert frames["latency_p95_ms"] >= frames["arrival_latency_ms"] >= frames["latency_ms"] + 100
    assert status["models"]["free"]["max_fps"] is None
    metrics, model = node.metrics(), ("model", "slow")
    assert metrics["placerd_model_latency_seconds_count", model] == 16
    assert metrics["placerd_model_latency_seconds_sum", model] >= 1.6
    node.command("unset")


def test_a_frame_that_the_cap_holds_is_no_backlog_and_starts_when_the_cap_is_lifted(node):
    node.command("set", max_fps=0.001, model="free")
    with ThreadPoolExecutor() as pool:
        sent = pool.submit(send, node, "free", 2)
        status = node.wait_until(lambda status: frames_of(status, "free")["offered"] == 2)
        later_s = frames_of(status, "free")["counted_s"] + 0.5
        status = node.wait_until(lambda status: frames_of(status, "free")["counted_s"] > later_s)
        assert frames_of(status, "free")["delivered"] <= 1
        assert node.command("observe", model="free")["traffic"]["backlog_frames"] == 0
        assert frames_of(node.status(), "free")["backlog"] == 0
        node.command("unset", key="max_fps", model="free")
        assert sent.result() == 2


def test_record_saves_every_frame_that_was_offered(node, tmp_path):
    def send_until_done():
        while not recording.done():
            send(node, "slow", 1)

    with ThreadPoolExecutor() as pool:
        arguments = ("record", "--model", "slow", "--seconds", "2", "-o", tmp_path, "--json")
        recording = pool.submit(placerd, node, *arguments)
        send_until_done()
    saved, load = json.loads(recording.result().stdout), read_load(tmp_path / "load.csv")
    assert 0 < saved["frames"] <= MAX_FPS * saved["seconds"] + 2
    assert saved["seconds"] * load.mean(0, saved["seconds"]) == pytest.approx(saved["frames"], 0.1)
    assert "no link to replay" in recording.result().stderr


def test_caps_from_set_reach_the_board_and_a_persisted_one_outlasts_a_restart(node):
    node.command("set", max_frequency_mhz=1050)
    wait_for(lambda: limits_khz(node.root)["policy0"][1] <= 1_000_000)
    assert node.wait_until(lambda status: status["capped_by"])["capped_by"] == ["frequency"]
    refused = placerd(node, "ctl", "set", "max_power_w=10", check=False)
    assert "above the config's 9 W" in refused.stderr

    node.command("set", max_power_w=2.9, persist=True)
    node.stop()
    status = node.start().wait_until(lambda status: status["ready"] and status["duty_ratio"] < 1)
    assert status["overrides"] == status["persisted"] == {"max_power_w": 2.9}
    assert (status["max_power_w"], status["capped_by"]) == (2.9, ["power"])
    assert limits_khz(node.root) == {"policy0": (600_000, 600_000)}
    assert send(node, "free", 3) == 3

    node.command("set", max_power_w=1)
    node.wait_until(lambda status: "power_cap_below_idle" in problem_codes(status))
    placerd(node, "ctl", "unset", "max_power_w")
    status = node.wait_until(lambda status: not (status["problems"] or status["capped_by"]))
    assert (status["max_power_w"], status["persisted"]) == (9, {})


@pytest.mark.slow
def test_a_camera_drops_what_max_fps_holds_back_and_no_target_is_missed():
    with Cluster() as cluster, motion_jpeg_camera("red", gap_s=0.02) as camera:
        pipeline = {"model": tiny_cnn(cluster.folder / "tiny.onnx"), "max_fps": 2}
        source = {"uri": f"http://127.0.0.1:{camera.port}/"}
        node = cluster.node("a", pipeline=pipeline, source=source, control={"objective": "energy"})
        frames = node.wait_until(lambda status: status["frames"]["delivered"] >= 4)["frames"]
        assert frames["delivered"] <= 2 * frames["counted_s"] + 1
        assert frames["offered"] > frames["dropped"] > 0
        node.wait_until(lambda status: status["target_met"] and status["ready"])
        assert node.command("observe")["traffic"]["offered_frames"] <= 2


@pytest.mark.slow
def test_a_source_that_waits_long_for_max_fps_stays_up():
    with Cluster() as cluster, motion_jpeg_camera("red", gap_s=0.5) as camera:
        pipeline = {"model": tiny_cnn(cluster.folder / "tiny.onnx"), "max_fps": 1 / 25}
        source = {"uri": f"http://127.0.0.1:{camera.port}/"}
        node = cluster.node("a", pipeline=pipeline, source=source)

        def has_two_results(status):
            assert "source" not in problem_codes(status)
            return status["frames"]["delivered"] >= 2

        node.wait_until(lambda status: status["frames"]["delivered"])
        assert node.wait_until(has_two_results, timeout_s=90)["sources"]["default"]["up"]
