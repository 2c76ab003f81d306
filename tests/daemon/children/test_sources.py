"""Several sources behind a real daemon and a real broker."""

import collections
import itertools
import json
import signal
from pathlib import Path

import numpy as np
import psutil
import pytest

from placerd.daemon.config.file import parse_config
from placerd.daemon.mqtt.home_assistant import discovery_messages
from tests.support.broker import Listener
from tests.support.cameras import HttpCamera, motion_jpeg_camera, picture, snapshot_camera
from tests.support.cluster import Cluster, problem_codes
from tests.support.models import Builder, floats
from tests.support.sources import BLUE, GREEN, RED, colour_model, paint, write_video
from tests.support.system import free_port
from tests.support.waiting import wait_for

ROOT = "placerd/default/a"


class Rig:
    def __init__(self, cluster, mqtt, folder):
        self.mqtt, self._cluster = mqtt, cluster
        (folder / "en.txt").write_text("red\ngreen\nblue\n")
        (folder / "de.txt").write_text("rot\ngrün\nblau\n")
        file = colour_model(folder / "colours.onnx")
        self.models = {
            name: {"file": file, "labels": folder / f"{name}.txt"} for name in ("en", "de")
        }

    def start(self, **sources):
        self.node = self._cluster.node(
            "a", models=self.models, sources=sources, mqtt={"home_assistant": True}
        )
        self.node.wait_until()
        return self.node

    def reload(self, **sources):
        self.node.config["sources"] = sources
        self.node.configure()
        return self.node.command("reload")

    def results(self, source, count=0):
        def found():
            return [r for r in self.mqtt.documents(f"{ROOT}/result") if r["source"] == source]

        wait_for(lambda: len(found()) >= count, what=f"{count} results of {source}")
        return found()

    def history(self, topic):
        payloads = self.mqtt.payloads(f"{ROOT}/source/{topic}")
        return [payload.decode() for payload, _ in itertools.groupby(payloads)]

    def wait_for(self, topic, value):
        wait_for(lambda: self.history(topic)[-1:] == [value], what=f"{topic} to be {value}")

    def discovered(self):
        latest = {message.topic: message.payload for message in list(self.mqtt.messages)}
        return [topic for topic, body in latest.items() if body and "homeassistant/" in topic]

    def processes(self):
        children = psutil.Process(self.node.process.pid).children()
        return {each.pid for each in children if "placerd.pipeline.source.source" in each.cmdline()}


@pytest.fixture
def rig(tmp_path):
    with Cluster() as cluster, Listener(cluster.broker) as mqtt:
        yield Rig(cluster, mqtt, tmp_path)


def labels(results):
    return {(result["model"], result["result"][0]["label"]) for result in results}


def test_sources_have_their_own_models_and_topics_and_follow_commands_and_reloads(rig, tmp_path):
    names = [paint(tmp_path / "drop" / f"{number}.png", GREEN).name for number in range(30)]
    shown = [picture(BLUE)]
    with HttpCamera("image/jpeg", lambda: shown) as camera:
        door = {"uri": f"http://127.0.0.1:{camera.port}/", "model": "en", "max_fps": 10}
        door |= {"motion": True, "motion_hold_s": 1, "count": ["green", "gren"]}
        drop = {"uri": tmp_path / "drop", "model": "de", "max_fps": 1, "top_k": 1}
        dead = {"uri": f"rtsp://127.0.0.1:{free_port()}/", "model": "en"}
        node = rig.start(door=door, drop=drop, dead=dead)

        rig.wait_for("door/count/green", "0")
        node.wait_until(lambda status: status["sources"]["door"]["frames"]["still"] > 2)
        shown[:] = [picture(GREEN)]
        rig.wait_for("door/count/green", "1")
        wait_for(lambda: rig.history("door/motion") == ["OFF", "ON", "OFF"])
        assert labels(rig.results("door")) == {("en", "blue"), ("en", "green")}
        assert (rig.history("door/availability")[-1], rig.history("door/count/gren")) == (
            "online",
            [""],
        )
        status = node.wait_until(lambda status: {"source", "count"} <= problem_codes(status))
        assert status["sources"]["door"]["counts"] == {"green": 1}
        assert "Source dead: cannot read" in status["sources"]["dead"]["error"]
        assert "sources.dead.uri" in str(status["problems"])
        assert rig.history("dead/availability") == ["offline"]

        rig.results("drop", 1)
        assert node.command("stop", source="drop") == {"stopped": ["drop"]}
        rig.wait_for("drop/availability", "offline")
        assert node.metrics()["placerd_source_stopped", ("source", "drop")] == 1
        with pytest.raises(AssertionError, match="one of: dead, door, drop"):
            node.command("stop", source="dor")

        running, entities = rig.processes(), len(rig.discovered())
        reply = rig.reload(door=door, drop=drop | {"max_fps": None})
        assert sorted(reply["applied"]) == ["sources.dead", "sources.drop"]
        rig.wait_for("dead/availability", "")
        wait_for(lambda: len(rig.discovered()) == entities - 3)
        assert len(rig.processes() & running) == len(rig.processes()) == 1
        assert rig.mqtt.command("a", "start")["result"] == {"stopped": []}
        results = rig.results("drop", 30)
        assert [(r["frame"], r["name"]) for r in results] == list(enumerate(names))
        assert (labels(results), len(results[0]["result"])) == ({("de", "grün")}, 1)
        node.wait_until(lambda status: status["ready"])

        node.stop(signal.SIGKILL)
        rig.wait_for("door/availability", "offline")


def test_a_start_clears_what_sources_and_labels_that_are_gone_left_on_the_broker(rig, tmp_path):
    def announced(**sources):
        config = {"node": {"id": "a"}, "models": rig.models, "sources": sources}
        text = json.dumps(config, default=str)
        messages = discovery_messages(parse_config(text, tmp_path / "config.yaml"))
        return {topic: payload for topic, payload in messages.items() if payload}

    def retained():
        latest = {message.topic: message.payload for message in list(rig.mqtt.messages)}
        return {topic: body for topic, body in latest.items() if body and "/source/" in topic}

    door = {"uri": paint(tmp_path / "a.png", RED), "model": "en", "count": ["green", "grün"]}
    before = door | {"motion": True, "count": ["green", "grün", "n/a %41"]}
    left = {"placerd/default/b/source/yard/motion": b"ON"} | announced(door=before, yard=before)
    for name in ("door", "yard"):
        root = f"{ROOT}/source/{name}"
        left |= {f"{root}/availability": b"offline", f"{root}/motion": b"ON"}
        left |= {f"{root}/count/{label}": b"1" for label in ("green", "grün", "n%2Fa %2541")}
    for topic, payload in left.items():
        rig.mqtt.publish(topic, payload, retain=True)

    rig.start(door=door)
    expected = {
        "placerd/default/b/source/yard/motion": b"ON",
        f"{ROOT}/source/door/availability": b"online",
        f"{ROOT}/source/door/count/green": b"0",
    }
    wait_for(lambda: retained() == expected)
    wait_for(lambda: set(rig.discovered()) == set(announced(door=door)))
    news = [(message.topic.split("/")[-1], message.payload) for message in list(rig.mqtt.messages)]
    online = len(news) - news[::-1].index(("availability", b"online"))
    assert ("green", b"0") in news[:online]


@pytest.mark.slow
def test_a_reload_adds_a_source_and_gives_one_another_address_and_model(rig, tmp_path):
    node = rig.start()
    node.wait_until(lambda status: status["ready"])
    with snapshot_camera(RED) as red, snapshot_camera(BLUE) as blue:
        keys = {"uri": f"http://127.0.0.1:{red.port}/", "model": "en", "count": ["red"]}
        rig.reload(cam=keys)
        rig.wait_for("cam/count/red", "1")
        rig.reload(cam={"uri": f"http://127.0.0.1:{blue.port}/", "model": "de", "count": ["blau"]})
        rig.wait_for("cam/count/blau", "1")
        rig.wait_for("cam/availability", "online")
        assert node.stop() == 0
    results = rig.results("cam")
    assert labels(results) == {("en", "red"), ("de", "blau")}
    assert [each["frame"] for each in results] == sorted({each["frame"] for each in results})
    assert rig.history("cam/count/red") == ["1", ""]
    rig.wait_for("cam/availability", "offline")


@pytest.mark.slow
def test_a_camera_that_hangs_floods_or_crashes_holds_up_no_other(rig):
    with (
        motion_jpeg_camera(RED, gap_s=0) as flood,
        motion_jpeg_camera(RED, start_s=3600) as silent,
        motion_jpeg_camera(GREEN, gap_s=0.1) as good,
    ):
        cameras = {"flood": flood, "silent": silent, "good": good}
        sources = {
            name: {"uri": f"http://127.0.0.1:{camera.port}/", "model": "en"}
            for name, camera in cameras.items()
        }
        rig.start(good=sources["good"])
        rig.results("good", 1)
        spared = rig.processes()
        rig.reload(**sources)
        for _ in range(2):
            rig.results("flood", len(rig.results("flood")) + 200)
            for pid in rig.processes() - spared:
                psutil.Process(pid).send_signal(signal.SIGSEGV)
        rig.results("good", len(rig.results("good")) + 10)
        frames = rig.node.status()["sources"]["good"]["frames"]
    assert rig.history("good/availability") == ["offline", "online"]
    assert frames["failed"] == frames["lost"] == 0
    assert frames["dropped"] <= 0.1 * frames["published"]


@pytest.mark.slow
def test_sources_that_share_a_model_take_turns(rig, tmp_path):
    paint(tmp_path / "pictures" / "a.png", RED)
    rig.models["en"] |= {"max_fps": 30}
    sources = {
        "pictures": {"uri": tmp_path / "pictures", "loop": True},
        "video": {"uri": write_video(tmp_path / "a.mp4", [GREEN] * 50), "loop": True},
    }
    with motion_jpeg_camera(BLUE, gap_s=0.01) as camera:
        sources["camera"] = {"uri": f"http://127.0.0.1:{camera.port}/"}
        rig.start(**{name: keys | {"model": "en"} for name, keys in sources.items()})
        for name in sources:
            rig.results(name, 5)
        start = len(rig.mqtt.payloads(f"{ROOT}/result"))
        wait_for(lambda: len(rig.mqtt.payloads(f"{ROOT}/result")) >= start + 150)
    turns = rig.mqtt.documents(f"{ROOT}/result")[start : start + 150]
    shares = collections.Counter(result["source"] for result in turns)
    assert min(shares[name] for name in sources) >= 45


@pytest.mark.slow
def test_still_files_of_a_watch_are_not_read_again_after_a_restart(rig, tmp_path):
    for number in range(8):
        paint(tmp_path / "drop" / f"{number}.png", RED)
    node = rig.start(drop={"uri": tmp_path / "drop", "model": "en", "watch": True, "motion": True})

    def done(status):
        return sum(status["sources"]["drop"]["frames"].values())

    assert node.wait_until(lambda s: done(s) == 8)["sources"]["drop"]["frames"]["still"] == 7
    node.stop()
    assert Path(node.config["node"]["state_dir"], "sources", "drop.watched").exists()
    paint(tmp_path / "drop" / "9.png", GREEN)
    node.start()
    assert [each["name"] for each in rig.results("drop", 2)] == ["0.png", "9.png"]
    assert done(node.wait_until(done)) == 1


@pytest.mark.slow
def test_a_video_is_never_answered_from_a_picture_shrunk_for_the_model_before(rig, tmp_path):
    def brightest_model(side):
        b = Builder()
        b.Flatten(b.GlobalMaxPool("input"), name="output")
        path = tmp_path / f"{side}.onnx"
        b.save(path, [floats("input", [1, 3, side, side])], [floats("output", [1, 3])])
        return {"file": path, "mean": [0, 0, 0], "std": [1, 1, 1], "scores": "probabilities"}

    # The small model's picture has the speck averaged away, and the large one's has it in full.
    speck = np.full((64, 64, 3), (60, 0, 0), np.uint8)
    speck[32:40, 32:40] = (0, 0, 200)
    video = write_video(tmp_path / "a.mp4", [speck] * 25, size=(64, 64))
    rig.models = {"m": brightest_model(2) | {"labels": tmp_path / "en.txt"}}
    node = rig.start(video={"uri": video, "loop": True, "max_fps": 50})
    rig.results("video", 5)
    node.configure(models={"m": brightest_model(64) | {"labels": tmp_path / "de.txt"}})
    node.command("reload")
    wait_for(lambda: ("m", "blau") in labels(rig.results("video")))
    results = rig.results("video")
    assert labels(results) == {("m", "red"), ("m", "blau")}
    assert [each["frame"] for each in results] == list(range(len(results)))
