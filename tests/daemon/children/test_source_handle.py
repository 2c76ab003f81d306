"""A real source process between a real worker and a real broker."""

import contextlib
import os
import signal
from pathlib import Path

import pytest

from placerd.daemon.children.source_handle import SourceHandle
from placerd.daemon.config.config import Config, MqttConfig, NodeConfig, SourceConfig
from placerd.daemon.config.sources import NamedSource
from placerd.daemon.mqtt.broker import Broker
from placerd.pipeline.protocol.description import TaskSettings
from tests.support.broker import Listener, Mosquitto
from tests.support.sources import BLUE, GREEN, RED, colour_model, paint, write_video
from tests.support.system import free_port
from tests.support.waiting import wait_for
from tests.support.workers import workers

# Blue crashes the task. It also plants crashes in the readers of pictures and of video.
TASK = """
import itertools, os, time
from placerd.pipeline.source import folder, video

read, video_frames = folder.Folder.read, video.video_frames
folder.Folder.read = lambda self, name: os.abort() if b"deadly" in name else read(self, name)

def crashing(uri, *, may_decode):
    packets = itertools.count()
    def decode():
        is_deadly = next(packets) == 4 and "deadly" in os.path.basename(uri)
        return may_decode() and (os.abort() if is_deadly else True)
    return video_frames(uri, may_decode=decode)

video.video_frames = crashing

def colour(outputs, picture):
    number = int(outputs["output"].argmax())
    if number == 2:
        os.abort()
    if picture.name == "hang.png":
        time.sleep(3600)
    return number
"""


@pytest.fixture(scope="module")
def worker(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    (folder / "task.py").write_text(TASK)
    task = TaskSettings(task=f"{folder}/task.py:colour")
    with workers() as start:
        rig = start("placerd", model=colour_model(folder / "colours.onnx"), task=task)
        wait_for(lambda: rig.profile)
        yield rig


class Rig:
    def __init__(self, worker, mosquitto, listener, state_dir):
        runtime_dir = Path(worker.socket_path).parent
        self._node = NodeConfig(id="a", runtime_dir=runtime_dir, state_dir=state_dir)
        self._mqtt = MqttConfig(host=mosquitto.host, port=mosquitto.port)
        self._listener = listener

    @contextlib.contextmanager
    def source(self, uri, **keys):
        source = SourceConfig(uri=str(uri), **keys)
        config = Config(node=self._node, mqtt=self._mqtt, source=source)
        named = NamedSource(name="default", uri=str(uri), model="default", keys=source)
        handle = SourceHandle(named, config, Broker(config, client_id="a"))
        handle.open()
        try:
            yield handle
        finally:
            handle.close()

    def results(self, count=0):
        topic = "placerd/default/a/result"
        wait_for(lambda: len(self._listener.payloads(topic)) >= count, what=f"{count} results")
        return self._listener.documents(topic)


@pytest.fixture
def rig(worker, tmp_path_factory):
    folder = tmp_path_factory.mktemp("node")
    with Mosquitto(folder) as mosquitto, Listener(mosquitto) as listener:
        yield Rig(worker, mosquitto, listener, folder)


def column(results, key):
    return [result[key] for result in results]


def test_a_folder_resumes_after_kills_of_the_source_and_the_worker(rig, worker, tmp_path):
    names = [paint(tmp_path / f"{number}.png", RED).name for number in range(40)]
    with rig.source(tmp_path, max_fps=40) as handle:
        for count, child in [(5, handle.child), (15, worker.child), (25, handle.child)]:
            rig.results(count)
            child.kill()
        rig.results(40)
        pid = handle.child.pid
        handle.child.kill()
        wait_for(lambda: handle.child.pid not in (pid, None) and handle.problems)
        wait_for(lambda: handle.up)
    results = rig.results()
    assert (column(results, "frame"), column(results, "name")) == (list(range(40)), names)
    assert {outcome: n for outcome, n in handle.frame_counts.items() if n} == {"published": 40}


def test_deadly_pictures_get_errors_and_their_neighbours_results(rig, tmp_path):
    colours = {"1": RED, "2": BLUE, "3": GREEN, "4 deadly": RED, "5": RED, "hang": RED, "z": GREEN}
    for name, colour in colours.items():
        paint(tmp_path / f"{name}.png", colour)
    with rig.source(tmp_path, max_task_s=2) as handle:
        wait_for(lambda: "crashed" in str(handle.problems))
        assert not handle.up
        wait_for(lambda: "task hangs" in str(handle.problems))
        results = rig.results(7)
    assert column(results, "frame") == list(range(7))
    assert column(results, "result") == [0, None, 1, None, 0, None, 1]
    assert "crashed in the task" in results[1]["error"]
    assert "crashed while reading" in results[3]["error"]
    assert "over 2 s" in results[5]["error"]


def test_a_video_goes_on_past_a_deadly_frame_and_a_deadly_packet(rig, tmp_path):
    colours = [RED, GREEN, BLUE, RED, RED, GREEN, RED, GREEN]
    with rig.source(write_video(tmp_path / "deadly.avi", colours, codec="mjpeg")):
        results = rig.results(8)
    assert column(results, "frame") == list(range(8))
    assert column(results, "result") == [0, 1, None, 0, None, 1, 0, 1]
    assert results[-1]["position_s"] == pytest.approx(7 / 25)


def test_a_watch_goes_on_after_a_crash_and_after_a_restart(rig, tmp_path):
    paint(tmp_path / "b.png", RED)
    with rig.source(tmp_path, watch=True) as handle:
        rig.results(1)
        os.kill(handle.child.pid, signal.SIGKILL)
        paint(tmp_path / "a.png", GREEN)
        rig.results(2)
    paint(tmp_path / "c.png", RED)
    with rig.source(tmp_path, watch=True) as handle:
        results = rig.results(3)
        assert handle.up
    assert column(results, "name") == ["b.png", "a.png", "c.png"]
    assert column(results, "frame") == [0, 1, 0]


def test_a_camera_that_refuses_is_a_problem_with_a_fix(rig):
    with rig.source(f"rtsp://127.0.0.1:{free_port()}/") as handle:
        (problem,) = wait_for(lambda: handle.problems)
    assert (problem.code, handle.up) == ("source", False)
    assert "refused" in problem.message
    assert problem.fix


@pytest.mark.slow
def test_a_camera_whose_read_blocks_past_every_timeout_is_a_problem_and_is_let_go(rig, tmp_path):
    os.mkfifo(tmp_path / "camera")
    with rig.source(f"cache:file://{tmp_path}/camera", first_frame_timeout_s=0.1) as handle:
        pid = wait_for(lambda: handle.child.pid)
        wait_for(lambda: "camera hangs" in str(handle.problems))
        assert handle.child.pid != pid
