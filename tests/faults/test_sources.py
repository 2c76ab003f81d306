"""Sources under stress, behind real daemons, a real broker, a slow link and a memory limit."""

import contextlib
import os
import re
import signal
import time

import psutil
import pytest

from tests.support.broker import Listener
from tests.support.cameras import (
    RtspCamera,
    camera_whose_video_stops,
    motion_jpeg_camera,
    snapshot_camera,
)
from tests.support.cgroups import MemoryCgroup
from tests.support.cluster import Cluster, problem_codes, usable_peers
from tests.support.shaped_link import ShapedLink
from tests.support.sources import BLUE, GREEN, RED, colour_model, paint
from tests.support.waiting import wait_for

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

TOPIC = "placerd/default/a/result"
TASKS = """
import os, time

def aborts(outputs, picture):
    return os.abort() if picture.name == "6.png" else 1

def hangs(outputs, picture):
    time.sleep(3600)

def fails(outputs, picture):
    raise ValueError("no such output")

def floats(outputs, picture):
    return [number / 7 for number in range(1000)]

def huge(outputs, picture):
    return "x" * 900_000
"""


@pytest.fixture
def head(tmp_path):
    """Starts the node `a` on a folder of pictures."""
    (tmp_path / "tasks.py").write_text(TASKS)
    pipeline = {"model": colour_model(tmp_path / "colours.onnx")}
    (tmp_path / "pictures").mkdir()

    def start(cluster, /, *, pictures=10, task=None, source=None, **options):
        for number in range(1, pictures + 1):
            paint(tmp_path / "pictures" / f"{number}.png", RED)
        source = {"uri": str(tmp_path / "pictures")} | (source or {})
        if task:
            source["task"] = f"{tmp_path}/tasks.py:{task}"
        return cluster.node("a", pipeline=pipeline, source=source, **options)

    return start


@contextlib.contextmanager
def slow_link():
    """Gives a cluster, a listener, and a link whose near end has 100 kB/s to the broker."""
    with ShapedLink() as link, Cluster(host=link.far.host, prefix=link.far.prefix) as cluster:
        link.limit(0.8)
        with link.far.entered():
            listener = Listener(cluster.broker)
        with listener:
            yield cluster, listener, link


def source_process(daemon):
    def find():
        for child in psutil.Process(daemon.process.pid).children():
            with contextlib.suppress(psutil.Error):
                if "placerd.pipeline.source.source" in child.cmdline():
                    return child
        return None

    return wait_for(find)


def source_problems(status):
    return " ".join(each["message"] for each in status["problems"] if each["code"] == "source")


def results(listener, count, **options):
    wait_for(lambda: len(listener.payloads(TOPIC)) >= count, what=f"{count} results", **options)
    return listener.documents(TOPIC)


def test_a_deadly_picture_is_passed_and_a_kill_publishes_nothing_again(cluster, head):
    with Listener(cluster.broker) as listener:
        daemon = head(cluster, task="aborts")
        daemon.wait_until(lambda status: "crashed in its task" in source_problems(status))
        results(listener, 10)
        daemon.wait_until(lambda status: not source_problems(status))
        source_process(daemon).kill()
        wait_for(lambda: daemon.log.count("the source has finished") == 2)
        published = [(each["frame"], each["result"]) for each in results(listener, 10)]
    assert published == [(frame, None if frame == 5 else 1) for frame in range(10)]


@pytest.mark.parametrize(("task", "cause"), [("hangs", "task hangs"), ("fails", "no such output")])
def test_a_task_that_gives_no_results_stays_a_problem(cluster, head, task, cause):
    with Listener(cluster.broker) as listener:
        source = {"loop": True, "max_fps": 1, "max_task_s": 3}
        daemon = head(cluster, task=task, source=source)
        daemon.wait_until(lambda status: cause in source_problems(status))
        count = len(listener.payloads(TOPIC)) + 3

        def has_gone_on():
            assert cause in source_problems(daemon.status())
            return len(listener.payloads(TOPIC)) >= count

        wait_for(has_gone_on)
        assert all(each["error"] for each in listener.documents(TOPIC))


def test_a_watch_reads_late_files_and_goes_on_after_the_daemon_is_killed(cluster, head, tmp_path):
    with Listener(cluster.broker) as listener:
        daemon = head(cluster, pictures=1, source={"watch": True})
        results(listener, 1)
        paint(tmp_path / "later" / "b.jpg", GREEN).rename(tmp_path / "pictures" / "b.jpg")
        journal = daemon.config["node"]["state_dir"] / "sources" / "default.watched"
        results(listener, 2)
        wait_for(lambda: journal.exists() and len(journal.read_bytes().split(b"\n", 1)[1]) == 18)
        daemon.stop(signal.SIGKILL)
        paint(tmp_path / "pictures" / "c.png", BLUE)
        daemon.start()
        published = [(each["name"], each["result"][0]["class"]) for each in results(listener, 3)]
        assert not source_problems(daemon.status())
    assert published == [("1.png", 0), ("b.jpg", 1), ("c.png", 2)]


def test_a_slow_broker_holds_files_up_but_no_heartbeat_or_command(head):
    with slow_link() as (cluster, listener, link):
        cluster.node("b", prefix=link.far.prefix, cluster={"listen": f"{link.far.host}:0"})
        daemon = head(
            cluster,
            task="floats",
            source={"loop": True},
            prefix=link.near.prefix,
            cluster={"listen": f"{link.near.host}:0"},
        )
        daemon.wait_for_peers("b")
        daemon.wait_until(lambda status: "slow broker" in source_problems(status))
        count = len(listener.payloads(TOPIC)) + 150
        while len(listener.payloads(TOPIC)) < count:
            assert listener.command("a", "status")["ok"]
            status = daemon.status()
            assert usable_peers(status) == {"b"}
            assert "no_broker" not in problem_codes(status)
            time.sleep(1)
        published = results(listener, count)
        assert [each["frame"] for each in published] == list(range(len(published)))
        assert status["frames"]["delivered"] < len(published) + 50


def test_files_that_are_read_once_all_get_through_a_slow_broker(head):
    with slow_link() as (cluster, listener, link):
        head(cluster, pictures=400, task="floats", prefix=link.near.prefix)
        published = results(listener, 400, timeout_s=180)
        assert listener.payloads("placerd/default/a/availability") == [b"online"]
    assert [each["frame"] for each in published] == list(range(400))


def test_a_cameras_results_stay_fresh_behind_a_slow_broker_and_each_loss_is_counted(head):
    with slow_link() as (cluster, listener, link), contextlib.ExitStack() as stack:
        with link.near.entered():
            camera = stack.enter_context(motion_jpeg_camera(RED, gap_s=0.02))
        source = {"uri": f"http://127.0.0.1:{camera.port}/"}
        daemon = head(cluster, pictures=0, task="floats", source=source, prefix=link.near.prefix)
        daemon.wait_until(
            lambda status: "Results of the source are lost" in source_problems(status)
        )
        latest = results(listener, 150)[-1]
        # In order, the 150th would have been taken 15 s ago.
        assert time.time() - latest["time"] < 8
        assert listener.command("a", "stop")["ok"]

        def is_accounted_for(status):
            frames, heard = status["sources"]["default"]["frames"], listener.documents(TOPIC)
            missing = heard[-1]["frame"] + 1 - len(heard)
            return (
                frames["published"] == len(heard)
                and frames["lost"] <= missing <= frames["lost"] + frames["dropped"]
            )

        daemon.wait_until(is_accounted_for)


def test_each_kind_of_camera_gives_results_or_a_problem_at_its_real_pace(cluster, tmp_path):
    cameras = {
        "snapshot": snapshot_camera(GREEN),
        "udp": RtspCamera(GREEN, tcp_refusal=461),
        "password": RtspCamera(GREEN, login="admin:Wal#nut"),
        "esp32": motion_jpeg_camera(GREEN, boundary_first=False, chunked=True),
        "slow rtsp": RtspCamera(GREEN, start_s=20),
        "slow http": motion_jpeg_camera(GREEN, start_s=20),
        "only sound": camera_whose_video_stops(),
    }
    with contextlib.ExitStack() as stack, Listener(cluster.broker) as listener:
        sources = {}
        for name, camera in cameras.items():
            scheme = "rtsp" if isinstance(stack.enter_context(camera), RtspCamera) else "http"
            login = f"{camera.login}@" if camera.login else ""
            sources[name] = {"uri": f"{scheme}://{login}127.0.0.1:{camera.port}/a", "max_fps": 2}
        cameras["only sound"].gap_s = 0.15
        pipeline = {"model": colour_model(tmp_path / "colours.onnx")}
        daemon = cluster.node("a", pipeline=pipeline, sources=sources)
        daemon.wait_until(lambda status: "fell silent" in source_problems(status))
        wait_for(lambda: {each["source"] for each in listener.documents(TOPIC)} == set(cameras))
        log = daemon.log  # Before the cameras are closed, which it will rightly report.
    found = {(each["source"], each["result"][0]["class"]) for each in listener.documents(TOPIC)}
    assert {source for source, number in found if number != 1} == {"only sound"}
    assert not re.search("Source (slow|snapshot|esp32)|Wal#nut", log)


def test_huge_results_on_a_slow_link_do_not_fill_a_small_node(head):
    with MemoryCgroup(320) as small, slow_link() as (cluster, listener, link):
        prefix = (*small.prefix, *link.near.prefix)
        daemon = head(cluster, task="huge", source={"loop": True}, prefix=prefix)
        published = results(listener, 4, timeout_s=180)
        assert listener.command("a", "status")["ok"]
        assert [each["frame"] for each in published[:4]] == [0, 1, 2, 3]
        assert listener.payloads("placerd/default/a/availability") == [b"online"]
        assert (small.oom_kills, daemon.process.poll()) == (0, None)


@pytest.mark.parametrize("watch", [False, True])
def test_a_folder_of_100_000_pictures_costs_a_few_megabytes(head, tmp_path, watch):
    def peak_bytes(count):
        with Cluster() as cluster, Listener(cluster.broker) as listener:
            daemon = head(cluster, pictures=1, source={"watch": watch, "max_fps": 50})
            results(listener, count, timeout_s=180)
            with open(f"/proc/{source_process(daemon).pid}/status") as status:  # noqa: PTH123
                return 1024 * next(int(line.split()[1]) for line in status if "VmHWM" in line)

    one_bytes = peak_bytes(1)
    for number in range(100_000):
        if number % 10_000 == 0:  # A file can have only so many links.
            picture = paint(tmp_path / f"{number}.png", RED)
        os.link(picture, tmp_path / "pictures" / f"{number * 7**40 % 16**31:031x}.png")
    assert peak_bytes(20) - one_bytes < 10 << 20
