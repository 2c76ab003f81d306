"""The pipeline as a user meets it: behind real daemons and a real broker."""

import itertools
import signal

import pytest
from PIL import Image

from placerd.core.backlog import MAX_WAITING_FRAMES
from placerd.daemon.planning.views import MEMORY_RESERVE_BYTES
from placerd.pipeline import Client, FrameError
from placerd.pipeline.client_session import Session
from placerd.pipeline.model.store import ModelStore
from tests.support.boards import put
from tests.support.broker import Listener
from tests.support.cluster import Cluster, problem_codes
from tests.support.load import Load
from tests.support.models import (
    assert_same_outputs,
    random_frame,
    tiny_cnn,
    tiny_residual,
    whole_model,
)
from tests.support.waiting import wait_for

OTHER_MEMINFO_FIELDS = ("MemTotal", "MemFree", "Buffers", "Cached", "Shmem", "Active", "Inactive")


def leave_room(node, room_bytes):
    free_kb = int(MEMORY_RESERVE_BYTES + room_bytes) // 1024
    lines = [f"{field}: 4000000 kB\n" for field in OTHER_MEMINFO_FIELDS]
    put(node.root, "proc/meminfo", "".join([*lines, f"MemAvailable: {free_kb} kB\n"]))
    node.wait_until(lambda status: status["memory_available_bytes"] == 1024 * free_kb)


def ready_spans(head):
    return {name: view["ready_spans"] for name, view in head.command("observe")["nodes"].items()}


def test_a_model_too_big_for_one_node_runs_across_two_and_can_be_split_anew(tmp_path):
    model = tiny_cnn(tmp_path / "wide.onnx", size=8, channels=256, layers=9)
    store = ModelStore(tmp_path / "store", 1 << 30)
    layer_bytes = store.open(store.add(model)).memory_bytes((1, 2))
    frames = [{"input": random_frame(seed)["input"][..., :8, :8]} for seed in range(7)]
    expected = list(map(whole_model(model), frames))
    with Cluster() as cluster:
        # Without spare sessions, a node's room is what is free plus the stage that it runs.
        head = cluster.node("a", pipeline={"model": model, "session_cache_mb": 0})
        leave_room(head, 5.5 * layer_bytes)
        head.wait_until(lambda status: status["plan"] and not status["plan"]["routes"])
        with Client(head.socket) as client:
            with pytest.raises(FrameError, match="fits on no node"):
                client.infer(frames[0])
            peer = cluster.node("b", pipeline={"session_cache_mb": 0})
            leave_room(peer, 5.5 * layer_bytes)
            head.wait_until(lambda status: status["plan"]["routes"])
            head.command("pin", split=5)
            head.wait_until(lambda _: ready_spans(head) == {"a": [[0, 5]], "b": [[5, 10]]})
            pids = [node.status()["worker_pid"] for node in (head, peer)]
            for node in (head, peer):
                leave_room(node, 4 * layer_bytes)

            answers = zip(client.stream(itertools.cycle(frames)), itertools.cycle(expected))
            for split in (6, 4, 5):
                head.command("pin", split=split)

                def has_moved(split=split):
                    for outputs, wanted in itertools.islice(answers, 10):
                        assert_same_outputs(outputs, wanted)
                    # Until the head hears of the new stages, it takes their memory to be gone.
                    is_known = ready_spans(head) == {"a": [[0, split]], "b": [[split, 10]]}
                    return is_known and head.status()["plan"]["split"] == split

                wait_for(has_moved, what=f"split {split}")
        assert [node.status()["worker_pid"] for node in (head, peer)] == pids


def test_a_folder_of_odd_pictures_gives_one_result_each_on_the_result_topic(tmp_path):
    folder, labels = tmp_path / "pictures", tmp_path / "labels.txt"
    folder.mkdir()
    labels.write_text("\r\n".join(f"Käfer {number}" for number in range(10)), "utf-16")
    shapes = {
        "1 dot.png": ("RGB", (1, 1)),
        "2 thread.png": ("LA", (1, 5000)),
        "3 strip.JPG": ("CMYK", (5000, 1)),
        "4 deep.png": ("I;16", (40, 30)),
        "5 float.tif": ("F", (40, 30)),
        "6 é #+.gif": ("P", (40, 30)),
    }
    for name, (mode, size) in shapes.items():
        Image.new(mode, size).save(folder / name)
    damaged = {"7 empty.jpg": b"", "10 cut.jpg": (folder / "3 strip.JPG").read_bytes()[:-200]}
    for name, content in damaged.items():
        (folder / name).write_bytes(content)

    with Cluster() as cluster, Listener(cluster.broker) as mqtt:
        pipeline = {"model": tiny_cnn(tmp_path / "tiny.onnx")}
        source = {"uri": str(folder), "labels": labels, "resize": "letterbox"}
        cluster.node("a", pipeline=pipeline, source=source)
        topic = "placerd/default/a/result"
        wait_for(lambda: len(mqtt.documents(topic)) >= len(shapes | damaged), what="the results")
        results = {result["name"]: result for result in mqtt.documents(topic)}

    assert list(results) == [*shapes, *damaged]
    assert all(results[name]["result"][0]["label"].startswith("Käfer") for name in shapes)
    assert all("picture" in results[name]["error"] for name in damaged)


def test_a_folder_waits_for_a_broker_that_is_late(tmp_path):
    for number in range(30):
        Image.new("RGB", (8, 8)).save(tmp_path / f"{number}.png")
    with Cluster() as cluster:
        cluster.broker.stop()
        pipeline = {"model": tiny_cnn(tmp_path / "tiny.onnx")}
        head = cluster.node("a", pipeline=pipeline, source={"uri": str(tmp_path)})
        head.wait_until(lambda status: "source" in problem_codes(status))
        head.process.send_signal(signal.SIGSTOP)  # So that the listener is there first.
        cluster.broker.start()
        with Listener(cluster.broker) as mqtt:
            head.process.send_signal(signal.SIGCONT)
            topic = "placerd/default/a/result"
            wait_for(lambda: len(mqtt.documents(topic)) >= 30, what="the results")
            assert [result["frame"] for result in mqtt.documents(topic)] == list(range(30))


def test_an_input_that_must_stay_is_not_sent_along_a_skip_connection(tmp_path):
    pipeline = {"model": tiny_residual(tmp_path / "residual.onnx"), "keep_input_local": True}
    with Cluster() as cluster:
        head = cluster.node("a", pipeline=pipeline)
        cluster.node("b")
        head.wait_for_peers("b")
        with pytest.raises(AssertionError, match="the first split that does not is 3"):
            head.command("pin", split=2)
        head.pin_split(3)


def test_how_far_a_flood_may_run_ahead_follows_the_objective(tmp_path, monkeypatch):
    def note_room(session):
        ahead.append(session._frames_ahead)
        return wait_for_room(session)

    ahead, wait_for_room = [1], Session.wait_for_room
    monkeypatch.setattr(Session, "wait_for_room", note_room)
    model = tiny_cnn(tmp_path / "tiny.onnx")
    with Cluster() as cluster:
        head = cluster.node("a", pipeline={"model": model})
        cluster.node("b")
        head.wait_for_peers("b")
        head.pin_split(2)
        with Load(head.socket, model):
            wait_for(lambda: sum(frames > 1 for frames in ahead) > 200)
            head.command("set", objective="latency")
            wait_for(lambda: ahead[-200:] == [1] * 200)
        head.command("set", objective="energy")
        with Load(head.socket, model, frames_per_s=5):
            wait_for(lambda: ahead[-1] == MAX_WAITING_FRAMES)
            head.command("set", max_fps=100)
            wait_for(lambda: ahead[-1] == 1)
