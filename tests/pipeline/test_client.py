import contextlib
import io
import itertools
import json
import multiprocessing
import queue
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from PIL import Image

from placerd.pipeline import Client, FrameError, FrameTimeoutError, UnavailableError
from placerd.pipeline.client_session import GIVE_UP_AFTER_DEATHS
from placerd.pipeline.protocol import wire
from placerd.pipeline.protocol.description import Preprocessing
from placerd.pipeline.protocol.messages import ModelRefused
from placerd.pipeline.worker.callers import MAX_CALLERS
from tests.support.hostile import RawClient
from tests.support.load import Load
from tests.support.models import assert_same_outputs, random_frame, tiny_cnn, whole_model
from tests.support.waiting import wait_for
from tests.support.workers import workers

FRAMES = [random_frame(seed) for seed in range(23)]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_cnn(tmp_path_factory.mktemp("model") / "tiny.onnx")


@pytest.fixture(scope="module")
def expected(model):
    return list(map(whole_model(model), FRAMES))


@pytest.fixture(scope="module")
def node(model):
    with workers() as start:
        yield start("solo", model=model)


@pytest.fixture
def client(node):
    with node.client() as client:
        yield client


def assert_all_same(results, expected):
    for outputs, wanted in zip(results, expected, strict=True):
        assert_same_outputs(outputs, wanted)


def test_importing_the_client_needs_only_numpy_and_the_standard_library():
    code = (
        "import sys, numpy; before = set(sys.modules); from placerd.pipeline import Client;"
        "print(*{m.partition('.')[0] for m in set(sys.modules) - before} - sys.stdlib_module_names)"
    )
    output = subprocess.run([sys.executable, "-Pc", code], capture_output=True, check=True).stdout
    assert output.split() == [b"placerd"]


def test_infer_and_stream_give_the_whole_models_outputs(client, expected):
    assert_same_outputs(client.infer(FRAMES[0]), expected[0])
    assert_all_same(client.stream(FRAMES), expected)
    assert list(client.stream([])) == []


def test_threads_can_share_a_client(client, expected):
    with ThreadPoolExecutor(8) as pool:
        streams = [pool.submit(list, client.stream(FRAMES)) for _ in range(3)]
        assert_all_same(pool.map(client.infer, FRAMES), expected)
    for stream in streams:
        assert_all_same(stream.result(), expected)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_forked_processes_that_share_a_client_each_get_their_own_results(node, expected):
    def ask(index):
        for _ in range(20):
            assert_same_outputs(client.infer(FRAMES[index]), expected[index])

    with node.client(timeout_s=10) as client:
        fork = multiprocessing.get_context("fork").Process
        children = [fork(target=ask, args=(index,), daemon=True) for index in range(3)]
        for child in children:
            child.start()
        ask(3)
        for child in children:
            child.join()
        assert [child.exitcode for child in children] == [0, 0, 0]
        ask(4)


def test_a_picture_may_be_a_file_or_its_pixels(client, model, node):
    pixels = np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8)
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG")
    scaled = (pixels / 255 - Preprocessing().mean) / Preprocessing().std
    wanted = whole_model(model)({"input": scaled.transpose(2, 0, 1)[None].astype(np.float32)})
    assert_all_same(client.stream([pixels, file.getvalue()]), [wanted] * 2)


@pytest.mark.parametrize(
    ("frame", "complaint"),
    [
        ({"image": FRAMES[0]["input"]}, "expected 'input'.*but got 'image'"),
        ({"input": np.zeros((1, 3, 8, 8), np.float32)}, r"expected .*32.*but got .*8"),
        ({"input": np.zeros((1, 3, 32, 32))}, "expected .*float32.*but got .*float64"),
        ({}, "but got nothing"),
        ({"input": [1, 2]}, "must be a NumPy array, not a list"),
        ({"input": np.array(["text"])}, "has the type <U4"),
        ({"input": np.broadcast_to(np.float32(0), (1 << 30,))}, "over the limit"),
        ({"\ud800": FRAMES[0]["input"]}, "name"),
        ({"x" * 300_000: FRAMES[0]["input"]}, "name"),
        (FRAMES[0]["input"], "dict of arrays by input name.*got a float32 array"),
        ("cat.jpg", "got a str"),
        (b"not a picture", "JPEG"),
        (b"", "JPEG"),
    ],
)
def test_a_wrong_frame_is_refused_with_what_was_expected(client, expected, frame, complaint):
    with pytest.raises(FrameError, match=complaint):
        client.infer(frame)
    assert_same_outputs(client.infer(FRAMES[1]), expected[1])


def test_a_bad_frame_in_a_stream_loses_none_of_the_others(client, expected):
    frames = [FRAMES[0], b"bad", FRAMES[1], None, FRAMES[2]]
    answers = list(client.stream(frames, return_errors=True))
    assert [type(answer) for answer in answers[1::2]] == [FrameError, FrameError]
    assert_all_same(answers[::2], expected[:3])

    results = client.stream(frames[:3])
    assert_same_outputs(next(results), expected[0])
    with pytest.raises(FrameError):
        next(results)
    assert_all_same(results, expected[1:2])


def test_a_result_does_not_wait_for_the_next_frame_of_a_live_source(client, expected):
    camera = queue.SimpleQueue()
    results = client.stream(iter(camera.get, None))
    for frame, wanted in zip(FRAMES[:3], expected, strict=False):
        camera.put(frame)
        assert_same_outputs(next(results), wanted)
    camera.put(None)
    assert list(results) == []


def test_a_source_may_reuse_its_buffer(client, expected):
    def camera():
        buffer = np.empty_like(FRAMES[0]["input"])
        for frame in FRAMES:
            buffer[:] = frame["input"]
            yield {"input": buffer}

    assert_all_same(client.stream(camera()), expected)


def test_an_error_in_the_source_comes_after_the_results_before_it(client, expected):
    def camera():
        yield from FRAMES[:3]
        raise KeyError("unplugged")

    results = client.stream(camera())
    assert_all_same(itertools.islice(results, 3), expected[:3])
    with pytest.raises(KeyError, match="unplugged"):
        next(results)


def test_an_endless_source_is_read_only_as_fast_as_results_are_taken(client, node):
    taken = itertools.count()
    results = client.stream(FRAMES[0] for _ in taken)
    next(results)
    node.settle()
    assert next(taken) < 12


def test_an_abandoned_stream_leaves_no_thread(client):
    client.infer(FRAMES[0])
    before = set(threading.enumerate())
    for _ in client.stream(itertools.repeat(FRAMES[0])):
        break
    wait_for(lambda: set(threading.enumerate()) <= before)


@pytest.mark.parametrize(("order", "why"), [("shedding", "solo is too hot"), ("hold", ".*memory")])
def test_a_timeout_says_why_and_its_late_result_answers_no_other_frame(node, expected, order, why):
    wait_for(lambda: node.own.status)
    with node.client(timeout_s=2) as client:
        node.order(**{order: True})
        node.settle()
        try:
            with pytest.raises(FrameTimeoutError, match=f"within 2 s: {why}"):
                client.infer(FRAMES[0])
        finally:
            node.order(**{order: False})
        assert_same_outputs(client.infer(FRAMES[1]), expected[1])


def test_frames_get_an_error_while_no_route_fits(node, client):
    node.order(routes=())
    node.settle()
    try:
        with pytest.raises(FrameError, match="fits on no node"):
            client.infer(FRAMES[0])
    finally:
        node.order(routes=None)
        node.settle()


def test_closing_ends_calls_on_other_threads(node):
    with ThreadPoolExecutor(1) as pool, node.frozen():
        with node.client() as client:
            call = pool.submit(client.infer, FRAMES[0])
            wait_for(call.running)
        with pytest.raises(UnavailableError, match="closed"):
            call.result()


def test_frames_are_sent_again_when_the_worker_dies(node, model):
    with Load(node.socket_path, model) as load:
        load.wait_for_more()
        node.child.kill()
        wait_for(lambda: node.exits)
        load.wait_for_more()


def test_a_frame_that_keeps_killing_the_worker_is_given_up(tmp_path):
    def start_and_die(listener):
        for _ in range(GIVE_UP_AFTER_DEATHS):
            with listener.accept()[0] as connection:
                frame_id = json.loads(wire.Inbox().read(connection).header)["id"]
                outbox = wire.Outbox()
                outbox.put(json.dumps({"type": "started", "id": frame_id}).encode())
                outbox.write(connection)

    path = str(tmp_path / "s")
    with socket.create_server(path, family=socket.AF_UNIX) as listener, Client(path) as client:
        threading.Thread(target=start_and_die, args=(listener,), daemon=True).start()
        with pytest.raises(FrameError, match="died 5 times"):
            client.infer(FRAMES[0])


def test_a_missing_daemon_is_named_at_once(tmp_path):
    with pytest.raises(UnavailableError, match=r"No such file.*placerd run"):
        Client(tmp_path / "absent.sock")


def test_a_client_of_another_version_is_told_so(node):
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(node.socket_path)
        connection.sendall(wire.PREFIX.pack(wire.MAGIC, 2, 2, 0))
        assert b"protocol version 2" in wire.Inbox().read(connection).header


def test_a_client_that_is_dropped_hangs_up(node):
    before = psutil.Process().num_fds()
    for _ in range(MAX_CALLERS + 2):
        node.client().infer(FRAMES[0])
    wait_for(lambda: psutil.Process().num_fds() <= before)


def test_a_single_call_takes_no_thread(node, expected):
    before = set(threading.enumerate())
    with node.client() as client:
        assert_same_outputs(client.infer(FRAMES[0]), expected[0])
        assert set(threading.enumerate()) <= before


def test_idle_connections_give_way_and_their_clients_come_back(node, expected):
    with contextlib.ExitStack() as stack:
        clients = [stack.enter_context(node.client()) for _ in range(MAX_CALLERS + 10)]
        since = node.settle()
        for client in clients:
            assert_same_outputs(client.infer(FRAMES[0]), expected[0])
        node.settle()
    assert not any(report.refused_clients for report in node.reports(since))


def test_a_client_is_turned_away_only_while_every_connection_is_busy(node, expected):
    node.order(hold=True)
    since = node.settle()
    with contextlib.ExitStack() as stack:
        stack.callback(node.order, hold=False)
        for _ in range(MAX_CALLERS):
            stack.enter_context(RawClient(node.socket_path)).submit(FRAMES[0])
        wait_for(lambda: node.own.queue_depths["waiting"] == MAX_CALLERS)
        assert "making room" in node.own.delay
        with node.client() as client, pytest.raises(UnavailableError, match="128 connections"):
            client.infer(FRAMES[0])
    node.settle()
    assert sum(report.refused_clients for report in node.reports(since)) == 1
    with node.client() as client:
        assert_same_outputs(client.infer(FRAMES[0]), expected[0])


def test_a_node_without_a_usable_model_says_so_to_each_frame(tmp_path):
    (tmp_path / "notes.onnx").write_text("not a model")
    with workers() as start:
        bare, broken = start("bare"), start("broken", model=tmp_path / "notes.onnx")
        for node, complaint in ((bare, "has no model"), (broken, r"notes\.onnx")):
            with node.client() as client, pytest.raises(FrameError, match=complaint):
                client.infer(FRAMES[0])
        wait_for(lambda: any(isinstance(event, ModelRefused) for event in broken.events))
        assert not broken.exits
