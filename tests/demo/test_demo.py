"""`placerd demo`, as a visitor runs it."""

import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import tempfile
from pathlib import Path

import psutil
import pytest

from tests.support import models, resnet
from tests.support.marks import slow
from tests.support.serving import Http
from tests.support.system import PLACERD, free_port, placerd
from tests.support.waiting import wait_for


class Demo:
    """A demo whose story has begun."""

    def __init__(self, process, scratch):
        self.process, self.scratch = process, scratch
        self.preamble = ""
        while "frames/s" not in self.preamble:
            line = process.stderr.readline()
            assert line, self.preamble
            self.preamble += line
        self.descendants = psutil.Process(process.pid).children(recursive=True)
        self.daemons = [child for child in self.descendants if "run" in child.cmdline()]
        assert len(self.daemons) == 2
        assert len(self.descendants) >= 4

    def finish(self):
        self.stdout, self.stderr = self.process.stdout.read(), self.process.stderr.read()
        return self.process.wait()

    def survivors(self):
        return [child for child in self.descendants if is_alive(child)]


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


@contextlib.contextmanager
def start_demo(*arguments, environment=None):
    with (
        tempfile.TemporaryDirectory() as scratch,
        subprocess.Popen(
            [*PLACERD, "demo", "--json", *map(str, arguments)],
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            env=os.environ | {"TMPDIR": scratch} | (environment or {}),
        ) as process,
    ):
        try:
            yield Demo(process, Path(scratch))
        finally:
            process.kill()


@pytest.fixture
def tiny_model(tmp_path):
    models.tiny_cnn(tmp_path / "tiny.onnx", size=64)
    return tmp_path / "tiny.onnx"


@pytest.mark.slow
@pytest.mark.timeout(400)
def test_the_dqn_moves_the_cut_and_the_clock_and_no_frame_suffers():
    resnet.pretrained_resnet18()
    with start_demo("--seconds", 60) as demo:
        page = Http(re.search(r"The live page: http://(\S+)/", demo.preamble)[1]).wait("/")

        def sees_the_coffee():
            seen = page.ask("/page/state").json["pictures"].get("camera")
            return seen and (seen["name"], seen["result"][0]["label"]) == ("coffee.jpg", "espresso")

        wait_for(sees_the_coffee, period_s=0.5)
        assert demo.finish() == 0, demo.stderr
        assert demo.survivors() == []
        assert list(demo.scratch.glob("placerd-*")) == []
    summary = json.loads(demo.stdout)
    assert summary["policy"] == "dqn"
    assert len(summary["splits_used"]) >= 2, demo.stderr
    assert len(summary["frequencies_mhz_used"]) >= 2, demo.stderr
    assert (summary["lost"], summary["wrong"]) == (0, 0)
    assert summary["frames"] > 50
    assert summary["burst"]["helped_ratio"] > 0.1, demo.stderr
    assert "seeded" not in demo.preamble


@pytest.mark.timeout(400)
def test_a_short_story_plays_to_its_end_and_leaves_nothing_behind():
    resnet.pretrained_resnet18()
    with start_demo("--seconds", 2) as demo:
        assert "The live page: http://127.0.0.1:" in demo.preamble
        assert demo.finish() == 0, demo.stderr
        assert demo.survivors() == []
        assert list(demo.scratch.glob("placerd-*")) == []
    summary = json.loads(demo.stdout)
    assert (summary["completed"], summary["policy"]) == (True, "dqn")
    assert (summary["lost"], summary["wrong"]) == (0, 0)
    assert summary["frames"] > 0
    assert "seeded" not in demo.preamble


@pytest.mark.slow
def test_offline_it_runs_on_seeded_weights_and_ctrl_c_still_gives_a_summary(tmp_path):
    offline = {"HF_HOME": str(tmp_path), "HF_ENDPOINT": f"http://127.0.0.1:{free_port()}"}
    with start_demo("--seconds", 30, environment=offline) as demo:
        demo.process.send_signal(signal.SIGINT)
        assert demo.finish() == 1
        assert demo.survivors() == []
    summary = json.loads(demo.stdout)
    assert (summary["completed"], summary["lost"], summary["wrong"]) == (False, 0, 0)
    assert summary["frames"] > 0
    assert "Using seeded weights" in demo.preamble


@pytest.mark.parametrize("number", [*slow(signal.SIGTERM), signal.SIGKILL], ids=lambda n: n.name)
def test_no_process_outlives_it_not_even_a_stopped_one(tiny_model, number):
    with start_demo("--seconds", 30, "--model", tiny_model) as demo:
        if number == signal.SIGKILL:
            for process in demo.descendants:
                process.suspend()
        demo.process.send_signal(number)
        assert demo.finish() != 0
        wait_for(lambda: not demo.survivors(), what="the daemons and workers to end")
    assert "Traceback" not in demo.stderr


@pytest.mark.slow
def test_a_daemon_that_dies_ends_the_demo_with_its_name(tiny_model):
    with start_demo("--seconds", 30, "--model", tiny_model) as demo:
        [peer] = [daemon for daemon in demo.daemons if "/peer/" in daemon.cmdline()[-1]]
        peer.kill()
        assert demo.finish() == 1
        wait_for(lambda: not demo.survivors(), what="the daemons and workers to end")
    assert "placerd: the peer exited" in demo.stderr


def test_a_metrics_port_in_use_is_named(tiny_model):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        done = placerd("demo", "--model", tiny_model, "--metrics-port", port)
    assert done.returncode == 1
    assert str(port) in done.stderr
    assert "Traceback" not in done.stderr
