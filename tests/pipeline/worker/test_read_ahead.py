import time

import pytest

from placerd.pipeline.protocol.messages import ModelOrders, ModelSettings
from placerd.pipeline.worker.read_ahead import ReadAhead


@pytest.fixture
def clock(monkeypatch):
    now_s = [0.0]
    monkeypatch.setattr(time, "monotonic", lambda: now_s[0])
    return now_s


def orders(**fields):
    return ModelOrders(settings=ModelSettings(path="model.onnx"), **fields)


@pytest.mark.usefixtures("clock")
def test_a_client_loses_its_batches_when_another_wants_its_turn():
    ahead, batching = ReadAhead(), orders(may_batch=True)
    assert [ahead.on_start(batching, callers=1) for _ in range(40)][-1] == 8
    assert ahead.on_start(batching, callers=2) == 1


def test_callers_share_the_places_that_wait_for_the_clocks():
    thrifty = orders(waiting_places=12)
    assert [ReadAhead().on_start(thrifty, callers) for callers in (1, 3, 20)] == [12, 4, 1]


def test_a_lasting_overload_keeps_no_deep_queue_until_it_is_over(clock):
    ahead, thrifty, granted = ReadAhead(), orders(waiting_places=12), []
    for second in range(7):
        clock[0] = second
        ahead.note_backlog()
        granted.append(ahead.on_start(thrifty, callers=1))
    assert granted == [12, 12, 12, 12, 1, 1, 1]
    clock[0] += 2
    assert ahead.on_start(thrifty, callers=1) == 12
