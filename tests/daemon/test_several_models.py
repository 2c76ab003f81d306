"""A head with several models and a peer. The tests share them, and each leaves them as found."""

import os
import shutil
import signal
from types import SimpleNamespace

import numpy as np
import onnx
import pytest

from placerd.daemon.commands.control_socket import request
from placerd.pipeline import Client, FrameError
from placerd.pipeline.results import ResultReader
from tests.support.boards import limits_khz
from tests.support.cluster import Cluster, problem_codes
from tests.support.load import Load
from tests.support.models import assert_same_outputs, random_frame, tiny_cnn, whole_model
from tests.support.swapping import SwapLoad, reload_and_wait
from tests.support.waiting import wait_for

PICTURE = np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8)
PLAIN = {"mean": [0, 0, 0], "std": [1, 1, 1]}
RATE = 40


@pytest.fixture(scope="module")
def rig():
    with Cluster() as cluster:
        folder = cluster.folder
        files = [tiny_cnn(folder / f"{seed}.onnx", seed=seed, layers=1) for seed in range(3)]
        birds, labels = shutil.copy(files[1], folder / "birds.onnx"), folder / "birds.txt"
        labels.write_text("\n".join(f"bird {n}" for n in range(10)))
        models = {
            "birds": {"file": birds, "labels": labels, "objective": "energy"},
            "people": {"file": files[0], "target_fps": 1, **PLAIN},
        }
        head = cluster.node("a", models=models, control={"policy": "planner"})
        peer = cluster.node("b")
        head.wait_until(lambda status: status["ready"])
        yield SimpleNamespace(head=head, peer=peer, files=files, birds=birds, labels=labels)


@pytest.fixture
def head(rig):
    models = dict(rig.head.config["models"])
    contents = {path: path.read_bytes() for path in (rig.birds, rig.labels)}
    yield rig.head
    rig.head.command("unpin")
    rig.head.config["models"] = models
    rig.head.configure()
    for path, content in contents.items():
        path.write_bytes(content)
    reload_and_wait(rig.head, "birds")


def state(head, name):
    return head.status()["models"][name]


def pin_to_peer(head, name, split=0):
    pin = {"command": "pin", "model": name, "split": split}
    wait_for(lambda: request(head.control_socket, pin)["ok"], period_s=0.1)
    head.wait_until(lambda s: (s["models"][name]["plan"] or {}).get("split") == split)


def infer(head, name, frame):
    with Client(head.socket, model=name) as client:
        return client.infer(frame)


def best_label(reader, outputs):
    return reader.read(outputs, name=None, size=(32, 32))[0]["label"]


def test_a_client_gets_the_model_that_it_names_and_each_is_counted(rig):
    head, frame = rig.head, random_frame()
    before = head.status()
    for name, file in (("people", rig.files[0]), ("people", rig.files[0]), ("birds", rig.files[1])):
        assert_same_outputs(infer(head, name, frame), whole_model(file)(frame))
    status = head.wait_until(
        lambda s: s["frames"]["delivered"] == before["frames"]["delivered"] + 3
    )
    counts = [s["models"]["people"]["frames"]["delivered"] for s in (before, status)]
    assert counts[1] - counts[0] == 2
    series = ("placerd_model_frames_total", ("model", "people"), ("outcome", "delivered"))
    assert head.metrics()[series] == counts[1]
    assert [(m["objective"], m["target_fps"]) for m in status["models"].values()] == [
        ("energy", None),
        ("throughput", 1),
    ]
    assert (status["model"]["name"], status["objective"]) == ("birds", "energy")


@pytest.mark.parametrize(("name", "said"), [(None, "several models"), ("cats", "no model 'cats'")])
def test_a_missing_or_wrong_name_is_refused_with_the_choices(rig, name, said):
    complaint = f"{said}; set `model` to one of: birds, people"
    with Client(rig.head.socket, model=name) as client:
        assert client.models() == ["birds", "people"]
        for ask in (client.describe, lambda: client.infer(random_frame())):
            with pytest.raises(FrameError, match=complaint):
                ask()
    reply = request(rig.head.control_socket, {"command": "pin", "split": 1, "model": name})
    assert complaint in reply["error"]


def test_set_changes_one_model_or_all(rig):
    def limits():
        return [model["max_latency_ms"] for model in rig.head.status()["models"].values()]

    rig.head.command("set", model="people", max_latency_ms=9000)
    assert limits() == [None, 9000]
    rig.head.command("set", max_latency_ms=8000)
    assert limits() == [8000, 8000]
    rig.head.command("set", max_latency_ms=None)


def test_the_clock_is_the_highest_that_a_working_model_asks_for(rig, head):
    def clock_is(khz):
        wait_for(lambda: limits_khz(head.root)["policy0"][1] == khz, what=f"{khz} kHz")

    for name, mhz in (("birds", 700), ("people", 1200)):
        head.command("pin", model=name, frequency_mhz=mhz, split=2)
    with Load(head.socket, rig.files[1], name="birds", frames_per_s=5):
        clock_is(700_000)
        with Load(head.socket, rig.files[0], name="people", frames_per_s=5):
            clock_is(1_200_000)


def test_one_peer_prepares_pictures_for_two_models_that_share_a_file(rig, head):
    head.configure(models={"twin": {"file": rig.files[0], **PLAIN, "std": [0.25] * 3}})
    head.command("reload")
    for name in ("people", "twin"):
        pin_to_peer(head, name)
    plain = (PICTURE / np.float32(255)).transpose(2, 0, 1)[None]
    for name, scale in (("people", 1), ("twin", 4)):
        before = rig.peer.status()["frames"]["computed_here"]

        def has_computed(status, name=name, scale=scale, before=before):
            expected = whole_model(rig.files[0])({"input": scale * plain})
            assert_same_outputs(infer(head, name, PICTURE), expected)
            return status["frames"]["computed_here"] > before

        rig.peer.wait_until(has_computed)

    delivered = head.status()["frames"]["delivered"]
    del head.config["models"]["twin"]
    head.configure()
    assert head.command("reload")["applied"] == ["models.twin"]
    wait_for(lambda: Client(head.socket).models() == ["birds", "people"])
    status = head.status()
    assert status["frames"]["delivered"] >= delivered
    assert "twin" not in {*status["models"], *status["overrides"]["models"]}


def test_new_contents_are_swapped_in_under_load_with_every_frame_answered(rig, head):
    pin_to_peer(head, "birds", split=1)
    swaps = state(head, "birds")["swaps"]
    with (
        SwapLoad(head.socket, rig.files, name="birds", frames_per_s=RATE) as load,
        Load(head.socket, rig.files[0], name="people", frames_per_s=RATE),
    ):
        load.wait_for_more(5)
        assert reload_and_wait(head, "birds")["swaps"] == swaps
        shutil.copy(rig.files[2], rig.birds)
        assert reload_and_wait(head, "birds")["swaps"] == swaps + 1
        pin_to_peer(head, "birds", split=1)
        load.wait_for_more(10)
    assert load.answered_by == [1, 2]


def test_outputs_are_read_with_the_labels_of_the_model_that_made_them(rig, head):
    with Client(head.socket, model="birds") as client:
        reader, early = ResultReader(client), client.infer(PICTURE)
        tiny_cnn(rig.birds, size=48, layers=1, classes=3)
        rig.labels.write_text("bat 0\nbat 1\nbat 2")
        assert best_label(ResultReader(client), early).startswith("bird")
        reload_and_wait(head, "birds")
        assert best_label(reader, client.infer(PICTURE)).startswith("bat")
        assert reader.input_size == (48, 48)
        assert best_label(reader, early).startswith("bird")


def with_nan_weights(path):
    model = onnx.load(path)
    bias = model.graph.initializer[-1]
    bias.raw_data = np.full(bias.dims, np.nan, np.float32).tobytes()
    onnx.save(model, path)


@pytest.mark.parametrize(
    ("spoil", "said"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:900]), "cannot use the model"),
        (lambda path: tiny_cnn(path, layers=1, classes=20), "labels"),
        (with_nan_weights, "NaN"),
        (lambda path: path.unlink(), "birds.onnx"),
        (lambda path: path.with_suffix(".txt").unlink(), "birds.txt"),
    ],
    ids=["cut short", "other classes", "NaN", "missing", "missing labels"],
)
def test_a_bad_file_leaves_the_old_model_in_service_and_says_why(rig, head, spoil, said):
    spoil(rig.birds)
    refused = reload_and_wait(head, "birds")
    assert said in refused["error"]
    status = head.status()
    assert status["ready"]
    assert "swap_refused" in problem_codes(status)
    assert head.metrics()["placerd_model_swap_refused", ("model", "birds")] == 1
    frame = random_frame()
    assert_same_outputs(infer(head, "birds", frame), whole_model(rig.files[1])(frame))


def test_a_new_worker_goes_on_with_the_model_and_labels_that_were_in_service(rig, head):
    rig.birds.write_text("not a model")
    reload_and_wait(head, "birds")
    shutil.copy(rig.files[2], rig.birds)
    rig.labels.write_text("\n".join("abcdefghij"))
    os.kill(head.status()["worker_pid"], signal.SIGKILL)
    frame = random_frame()
    with Client(head.socket, model="birds") as client:
        assert_same_outputs(client.infer(frame), whole_model(rig.files[1])(frame))
        assert client.describe()["labels"][0] == "bird 0"
    assert state(head, "birds")["error"]


def test_a_broken_model_harms_no_other_and_a_reload_mends_it(rig, head):
    file = rig.birds.with_name("broken.onnx")
    file.write_text("not a model")
    head.configure(models={"broken": {"file": file}})
    with Load(head.socket, rig.files[0], name="people", frames_per_s=RATE) as load:
        head.command("reload")
        status = head.wait_until(lambda status: status["models"]["broken"]["error"])
        assert [model["ready"] for model in status["models"].values()] == [True, False, True]
        assert status["models"]["broken"]["problems"][0]["message"].startswith("Model broken: ")
        with pytest.raises(FrameError, match="cannot use the model"):
            infer(head, "broken", random_frame())
        load.wait_for_more(5)
        shutil.copy(rig.files[2], file)
        head.command("reload")
        head.wait_until(lambda status: status["ready"])


def test_a_daemon_starts_without_some_models_files_and_a_reload_brings_them_in(rig, cluster):
    file, labels = cluster.folder / "late.onnx", cluster.folder / "late.txt"
    os.mkfifo(file)  # To open it would hold up the models after it for ever.
    models = {
        "late": {"file": file},
        "nameless": {"file": rig.files[1], "labels": labels},
        "people": {"file": rig.files[0]},
    }
    head, frame = cluster.node("c", models=models), random_frame()
    status = head.wait_until(lambda status: status["models"]["people"]["ready"])
    for name, path in (("late", file), ("nameless", labels)):
        assert not status["models"][name]["ready"]
        assert str(path) in status["models"][name]["problems"][0]["message"]
    assert_same_outputs(infer(head, "people", frame), whole_model(rig.files[0])(frame))

    file.unlink()
    shutil.copy(rig.files[2], file)
    shutil.copy(rig.labels, labels)
    head.command("reload")
    head.wait_until(lambda status: status["ready"])
    assert_same_outputs(infer(head, "late", frame), whole_model(rig.files[2])(frame))


def test_a_reload_gives_a_peer_its_first_model(rig):
    rig.peer.configure(pipeline={"model": rig.files[2]})
    assert rig.peer.command("reload") == {"applied": ["pipeline.model"], "needs_restart": []}
    frame = random_frame()
    assert_same_outputs(infer(rig.peer, None, frame), whole_model(rig.files[2])(frame))
    assert rig.peer.status()["role"] == "head"
