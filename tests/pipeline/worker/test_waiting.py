"""Frames that wait in a real worker: for a route, or for the rest that a power cap asks for."""

import itertools
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from placerd.core.plan import Route
from tests.support.models import random_frame, tiny_cnn
from tests.support.waiting import wait_for
from tests.support.workers import workers

BLOCKS = 4


@pytest.fixture(scope="module")
def head(tmp_path_factory):
    """It reports only when it has news."""
    model = tiny_cnn(tmp_path_factory.mktemp("model") / "tiny.onnx")
    with workers() as start:
        head = start("head", model=model, report_period_s=3600, engine="onnxruntime")
        head.order(routes=(Route.whole("head", BLOCKS),))
        wait_for(lambda: head.own.status and head.own.status.ready_spans)
        yield head


def test_a_sudden_backlog_is_reported_at_once(head):
    def backlog_is_reported():
        # A frame may come before the order.
        if not sent or sent[-1].done():
            sent.append(pool.submit(client.infer, random_frame(0)))
        return any(report.traffic.backlog_frames == 1 for report in head.own_reports(since))

    with ThreadPoolExecutor() as pool, head.client() as client:
        sent, since = [], len(head.events)
        head.order(hold=True)
        try:
            wait_for(backlog_is_reported, timeout_s=20)
        finally:
            head.order(hold=False)
        assert sent[-1].result()


def test_a_worker_rests_to_stay_within_its_cores(head):
    head.order(allowed_cores=0.03)
    worker = psutil.Process(head.child.pid)
    started_s, used_s = time.monotonic(), sum(worker.cpu_times()[:2])
    with head.client() as client:
        for _ in client.stream(itertools.repeat(random_frame(0))):
            if sum(worker.cpu_times()[:2]) - used_s > 0.1:
                break
    # Some frames may start before the order has arrived.
    assert time.monotonic() - started_s > 0.05 / 0.03
    head.order(allowed_cores=None)
