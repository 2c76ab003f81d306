"""The choice of engine in real workers. On x86 the engines are level, so each side is forced."""

import itertools
import json

import numpy as np
import psutil
import pytest

from placerd.core.plan import Route
from placerd.pipeline import FrameError
from placerd.pipeline.protocol.messages import ModelOrders, ModelSettings, Trying
from tests.support import engines, models
from tests.support.models import assert_same_outputs, random_frame
from tests.support.waiting import wait_for
from tests.support.workers import follow, lease, workers


@pytest.fixture
def start():
    with workers() as start:
        yield start


@pytest.fixture
def path(tmp_path):
    return models.tiny_cnn(tmp_path / "cnn.onnx")


def assert_right_answers(head, path, count=4):
    whole, frames = models.whole_model(path), [random_frame(seed) for seed in range(count)]
    with head.client() as client:
        for frame, result in zip(frames, client.stream(frames), strict=True):
            assert_same_outputs(result, whole(frame))


def own_status(rig, condition=lambda status: status.ready_spans):
    return wait_for(lambda: (status := rig.own.status) and condition(status) and status)


def engines_given_frames(rig, since=0):
    trials = (event for event in rig.events[since:] if isinstance(event, Trying))
    return {trial.engine for trial in trials if trial.frame_crc is not None}


def has_loaded_openvino(rig):
    return any("libopenvino" in each.path for each in psutil.Process(rig.child.pid).memory_maps())


def test_frames_flow_through_the_race_and_move_to_its_winner_once_for_all(
    start, path, tmp_path, monkeypatch
):
    engines.slow_down_onnx_runtime(monkeypatch, tmp_path)
    head, whole = start("head", model=path, threads=None), models.whole_model(path)
    with head.client() as client:
        for seed in itertools.count():
            assert_same_outputs(client.infer(random_frame(seed)), whole(random_frame(seed)))
            if "openvino" in engines_given_frames(head):
                break
            head.settle()
    assert engines_given_frames(head) == {"onnxruntime", "openvino"}
    won = own_status(head, lambda status: status.setup.engine == "openvino")
    assert won.speedup > 1
    assert head.exits == []
    (stored,) = (head.state_dir / "engines").iterdir()
    assert json.loads(stored.read_text())["version"] == 1

    head.child.kill()
    wait_for(lambda: head.exits)
    since = len(head.events)
    assert_right_answers(head, path)
    assert engines_given_frames(head, since) == {"openvino"}
    assert {r.status.engine for r in head.own_reports(since) if r.status} == {won.engine}


def trials_of(rig):
    return psutil.Process(rig.child.pid).children()


@pytest.mark.slow
def test_a_race_that_hangs_holds_up_no_frame_and_ends_when_the_board_is_too_hot(
    start, path, tmp_path, monkeypatch
):
    engines.alter_openvino(monkeypatch, tmp_path, "time.sleep(1000)")
    head = start("head", model=path, threads=None)
    own_status(head, lambda status: status.engine.is_racing and trials_of(head))
    assert_right_answers(head, path)
    head.order(shedding=True)
    status = own_status(head, lambda status: not status.engine.is_racing)
    assert "limit of heat or power" in status.engine.notes[0]
    assert trials_of(head) == []
    assert not (head.state_dir / "engines").exists()


@pytest.mark.slow
def test_two_models_race_one_after_the_other(start, path, tmp_path):
    head = start("head", model=path, threads=None)
    other = ModelSettings(path=str(models.tiny_cnn(tmp_path / "other.onnx", seed=1)))
    head.order(models=head.orders.models | {"other": ModelOrders(settings=other)})

    def both_have_raced():
        assert not head.child.pid or len(trials_of(head)) <= 1
        statuses = [model.status for model in head.report.models.values()]
        return sum(bool(status and status.engine.race) for status in statuses) == 2

    wait_for(both_have_raced)


def test_a_number_of_threads_means_onnx_runtime_and_no_race(start, path):
    head = start("head", model=path, threads=1)
    assert_right_answers(head, path)
    status = own_status(head)
    assert (status.setup.engine, status.setup.parallel_frames) == ("onnxruntime", 1)
    assert (status.engine.is_racing, status.engine.race) == (False, None)
    assert not has_loaded_openvino(head)


def test_neighbours_use_their_own_engines_and_only_a_stage_that_fails_falls_back(start, tmp_path):
    path = engines.partly_for_onnx_runtime(tmp_path / "model.onnx")
    head = start("head", model=path, engine="openvino", compute_precision="exact")
    peer = start("peer", engine="openvino", compute_precision="float16")
    lease(head, peer)
    end = head.profile.block_count
    since = follow(head, [peer], Route.cut("head", "peer", 1, end))
    own_status(head, lambda status: status.setup.engine == "openvino")
    wait_for(lambda: peer.served.engine.notes)
    assert_right_answers(head, path)
    assert wait_for(lambda: head.frames_on("peer", since))
    assert engines_given_frames(head, since) == {"openvino"}
    assert engines_given_frames(peer) == {"onnxruntime"}
    assert peer.served.engine.is_refused
    assert peer.served.engine.notes[0].startswith(f"blocks 1:{end} fell back: OpenVINO cannot load")
    # The head did not ask for half precision, so the peer has not even tried it.
    (stored,) = (peer.state_dir / "engines").iterdir()
    assert "float16" not in stored.read_text()


@pytest.mark.parametrize(
    "change", [engines.SCALE, pytest.param(engines.CRASH, marks=pytest.mark.slow)]
)
def test_a_named_engine_that_fails_its_check_gets_no_frame(
    start, path, tmp_path, monkeypatch, change
):
    engines.alter_openvino(monkeypatch, tmp_path, change)
    head = start("head", model=path, engine="openvino")
    status = own_status(head, lambda status: status.ready_spans and status.engine.is_refused)
    assert_right_answers(head, path)
    assert (status.setup.engine, head.exits) == ("onnxruntime", [])
    assert not has_loaded_openvino(head)


def test_a_frame_that_only_openvino_fails_on_is_run_again(start, path, tmp_path, monkeypatch):
    engines.alter_openvino(monkeypatch, tmp_path, "assert in_trial, 'no kernel for that'")
    head = start("head", model=path, engine="openvino")
    own_status(head, lambda status: status.ready_spans and status.setup.engine == "openvino")
    assert_right_answers(head, path)
    status = own_status(head, lambda status: status.setup.engine == "onnxruntime")
    assert "no kernel for that" in wait_for(lambda: head.own.status.engine.notes)[0]
    assert (status.ready_spans, head.exits) == (((0, 4),), [])


@pytest.mark.slow
def test_a_frame_that_no_engine_takes_does_not_cost_the_model_its_engine(start, tmp_path):
    b = models.Builder()
    b.Reshape(b.Neg("input"), b.constant([-1, 2], "int64"), name="output")
    path = b.save(tmp_path / "m.onnx", [models.floats("input", ["n"])], [models.floats("output")])
    head = start("head", model=path, engine="openvino", input_shapes={"input": (4,)})
    own_status(head, lambda status: status.ready_spans and status.setup.engine == "openvino")
    with head.client() as client, pytest.raises(FrameError, match="cannot be reshaped"):
        client.infer({"input": np.ones(3, np.float32)})
    head.settle()
    assert own_status(head, lambda status: status.setup.engine == "openvino").engine.notes == ()
