"""A head in this process, told that little memory is free. tests/faults has real limits."""

import asyncio
import contextlib
import socket
import tempfile
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from msgspec.structs import replace

from placerd.pipeline import Client, FrameError
from placerd.pipeline.engines.memory import RESERVE_BYTES
from placerd.pipeline.link.peer_links import PeerLinks
from placerd.pipeline.model.picture_files import decoding_bytes
from placerd.pipeline.protocol.messages import (
    ModelOrders,
    ModelReport,
    ModelSettings,
    Orders,
    WorkerSettings,
)
from placerd.pipeline.runtime import memory_budget
from placerd.pipeline.runtime.context import WorkerContext
from placerd.pipeline.worker import callers
from placerd.pipeline.worker.head import HeadWorker
from tests.support import hostile, models
from tests.support.hostile import RawClient
from tests.support.waiting import wait_for

MIB = 1 << 20
ROOM_BYTES = 64 * MIB


class SmallHead:
    def __init__(self, folder, model):
        self.path = f"{folder}/s"
        self.most_held_bytes = self.most_unsent_bytes = 0
        self.running = True
        self.report = ModelReport()
        self._orders = ModelOrders(settings=ModelSettings(path=str(model), threads=1))
        self._settings = WorkerSettings(node="small", state_dir=folder)
        self._listener = socket.create_server(self.path, family=socket.AF_UNIX, backlog=256)

    def available_bytes(self):
        memory = self.context.memory
        used_bytes = memory.held_bytes - memory.arriving_bytes + self.unsent_bytes
        return RESERVE_BYTES + ROOM_BYTES - used_bytes

    def hold(self, hold):
        self._orders = replace(self._orders, hold=hold)
        wait_for(lambda: self.context.orders.models["default"].hold == hold)

    @property
    def waiting_frames(self):
        return self.report.queue_depths["waiting"]

    async def serve(self):
        links = PeerLinks(self._settings, on_change=print, on_payload=print)
        self.unsent_bytes = 0
        self.context = WorkerContext(
            self._settings, links, emit=lambda _event: None, report_soon=lambda: None
        )
        head = HeadWorker(self.context)
        listening = asyncio.create_task(head.listener.listen(self._listener.detach()))
        while self.running:
            if self.context.orders != (orders := Orders(models={"default": self._orders})):
                self.context.orders = orders
                head.follow_orders()
            self.report = head.take_reports()["default"]
            head.tick(time.monotonic())
            self.unsent_bytes = head.listener.unsent_bytes
            self.most_held_bytes = max(self.most_held_bytes, self.context.memory.held_bytes)
            self.most_unsent_bytes = max(self.most_unsent_bytes, self.unsent_bytes)
            await asyncio.sleep(0.005)
        listening.cancel()


@pytest.fixture
def start(monkeypatch):
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as cleanup:

        def start(model):
            node = SmallHead(folder, model)
            monkeypatch.setattr(memory_budget, "available_bytes", node.available_bytes)
            thread = threading.Thread(target=asyncio.run, args=(node.serve(),), daemon=True)
            thread.start()
            cleanup.callback(thread.join)
            cleanup.callback(setattr, node, "running", False)
            wait_for(lambda: node.report.status and node.report.status.ready_spans)
            cleanup.callback(wait_for, lambda: not node.context.memory.held_bytes)
            return node

        yield start


@pytest.fixture
def cnn(start, tmp_path):
    return start(models.tiny_cnn(tmp_path / "tiny.onnx"))


@pytest.fixture
def doubler(start, tmp_path):
    return start(models.uncuttable(tmp_path / "doubler.onnx"))


def vector(size_mib, value=1):
    return {"input": np.full(size_mib * MIB // 4, value, np.float32)}


def infer(node, frame):
    with Client(node.path) as client:
        return client.infer(frame)


@pytest.mark.parametrize(
    ("layout", "complaint"),
    [
        ([["input", "float32", [1, 3, 1000, 1000]]], "expected 'input'"),
        ([["__picture__", "float32", [1000, 1000, 3]]], "expected a picture file"),
        ([["__picture__", "uint8", [96_000_000]]], "needs about 96 MB .* small has 67 MB free"),
    ],
)
def test_a_frame_is_refused_from_its_header_and_its_body_is_never_held(cnn, layout, complaint):
    size_bytes = np.dtype(layout[0][1]).itemsize * int(np.prod(layout[0][2]))
    piece = bytes(size_bytes // 100)
    with RawClient(cnn.path) as client:
        client.announce(layout, size_bytes)
        with pytest.raises(FrameError, match=complaint):
            raise FrameError(client.next_header("error")["reason"])
        tracemalloc.start()
        try:
            for _ in range(100):
                client.sendall(piece)
            client.submit(models.random_frame())
            assert client.next_header("result", "error")["type"] == "result"
            assert tracemalloc.get_traced_memory()[1] < size_bytes / 4
        finally:
            tracemalloc.stop()


def test_a_frame_that_fits_but_whose_run_would_not_is_refused_from_its_header(doubler):
    with RawClient(doubler.path) as client:
        client.announce([["input", "float32", [10 * MIB]]], 40 * MIB)
        assert "needs about 105 MB" in client.next_header("error")["reason"]
    assert infer(doubler, vector(20))["output"][-1] == 2


def test_a_small_file_that_is_too_large_once_decoded_gets_an_error(cnn):
    with pytest.raises(FrameError, match=r"needs about .* small has"):
        infer(cnn, hostile.flat_png(4000, 4000, "RGB"))
    assert infer(cnn, hostile.flat_png(1000, 1000, "RGB"))


def test_waiting_frames_keep_to_their_budget_and_are_all_served(doubler):
    doubler.hold(True)
    with ThreadPoolExecutor(12) as pool:
        calls = [pool.submit(infer, doubler, vector(4, value)) for value in range(12)]
        wait_for(lambda: doubler.waiting_frames == 12)
        doubler.hold(False)
    assert [call.result()["output"][-1] for call in calls] == list(range(0, 24, 2))
    assert 8 * MIB <= doubler.most_held_bytes <= ROOM_BYTES / 4


@pytest.mark.parametrize(
    ("arrivals", "turns"),
    [("aaa", "aaa"), ("aaaab", "abaaa"), ("aaaabbcb", "abcababa"), ("abbba", "abbab")],
)
def test_models_take_turns_among_the_frames_that_wait_for_memory(arrivals, turns):
    queued = []
    for model in arrivals:
        queued.insert(callers.place_in_turn(queued, model), model)
    assert "".join(queued) == turns


def test_a_picture_that_fits_only_alone_is_served_once_the_others_have_gone(cnn):
    picture = hostile.flat_png(2700, 2700, "RGB")
    needed_bytes = decoding_bytes(np.frombuffer(picture, np.uint8), at_least=(32, 32))
    assert ROOM_BYTES - 12 * MIB < needed_bytes < ROOM_BYTES
    cnn.hold(True)
    with ThreadPoolExecutor(5) as pool:
        calls = []
        for frame in (picture, *[np.zeros((1024, 1024, 3), np.uint8)] * 4):
            calls.append(pool.submit(infer, cnn, frame))
            wait_for(lambda: cnn.waiting_frames == len(calls))
        cnn.hold(False)
    assert all(call.result() for call in calls)
    assert infer(cnn, models.random_frame())


def test_a_client_that_stops_within_a_frame_does_not_keep_others_out(doubler, monkeypatch):
    monkeypatch.setattr(callers, "MAX_STALL_S", 0.5)
    with RawClient(doubler.path) as stalled:
        stalled.announce([["input", "float32", [5 * MIB]]], 20 * MIB)
        wait_for(lambda: doubler.context.memory.held_bytes)
        assert infer(doubler, vector(1))
        assert stalled.recv(1) == b""


def test_clients_that_do_not_take_their_results_are_bounded_and_keep_nobody_out(
    start, tmp_path, monkeypatch
):
    monkeypatch.setattr(callers, "MAX_STALL_S", 0.5)
    node = start(hostile.amplifying(tmp_path / "wide.onnx", output_mib=4))
    with contextlib.ExitStack() as stack:
        for _ in range(10):
            deaf = stack.enter_context(RawClient(node.path))
            for _ in range(3):
                deaf.submit(hostile.one_float(0))
        assert infer(node, hostile.one_float(7))["output"][-1] == 7
    assert 8 * MIB < node.most_unsent_bytes < ROOM_BYTES / 4 + 3 * 4 * MIB
