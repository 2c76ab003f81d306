"""200 HTTP callers at once, against a whole daemon under a real memory limit."""

import collections
import gzip
import select
import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pytest
from PIL import Image

from tests.support import models
from tests.support.cgroups import MemoryCgroup
from tests.support.cluster import Cluster
from tests.support.serving import (
    Http,
    address,
    form_request,
    reply_on,
    saved,
    server_process,
    tensor_request,
)
from tests.support.ultralytics_exports import exported

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

INFER, DETECT = "/v2/models/default/infer", "/v1/vision/detection"
MIX = {
    "tensors": 70,
    "jpeg": 50,
    "json": 10,
    "photograph": 10,
    "oversized": 10,
    "bomb": 10,
    "trickle": 15,
    "stall": 10,
    "deaf": 10,
    "vanish": 5,
}
MAX_TRIES = 300


class Callers:
    """Each method is a kind of caller. Those that behave try again after a 503, as it asks."""

    def __init__(self, http, model):
        self._http, self.refusals, self.finished = http, collections.Counter(), threading.Event()
        random = np.random.default_rng(0)
        frames = [{"images": random.random((1, 3, 320, 320), np.float32)} for _ in range(7)]
        self._expected = list(map(models.whole_model(model), frames))
        self._binary = list(map(tensor_request, frames))
        self._json = tensor_request(frames[0], binary=False)
        noise = Image.fromarray(random.integers(0, 256, (3000, 4000, 3), np.uint8))
        pictures = {"jpeg": noise.resize((1280, 720)), "photograph": noise}
        self._forms = {
            k: form_request(image=saved(p, "JPEG", quality=83)) for k, p in pictures.items()
        }
        self._found = {
            k: http.ask(DETECT, *form).json["predictions"] for k, form in self._forms.items()
        }
        assert self._found["jpeg"] != self._found["photograph"]
        self._bomb, self._large = gzip.compress(bytes(200 << 20), 1), bytes(40 << 20)

    def _insist(self, path, body, headers=None):
        for _ in range(MAX_TRIES):
            reply = self._http.ask(path, body, headers)
            if reply.status not in (408, 503):
                return reply
            self.refusals[reply.status, reply.error] += 1
            time.sleep(int(reply.headers["Retry-After"]) if reply.status == 503 else 1)
        raise AssertionError(f"never served: {reply.error}")

    def tensors(self, number):
        reply = self._insist(INFER, *self._binary[number % 7])
        models.assert_same_outputs(reply.outputs, self._expected[number % 7])

    def json(self, _):
        models.assert_same_outputs(self._insist(INFER, *self._json).outputs, self._expected[0])

    def jpeg(self, _, kind="jpeg"):
        assert self._insist(DETECT, *self._forms[kind]).json["predictions"] == self._found[kind]

    def photograph(self, number):
        self.jpeg(number, "photograph")

    def oversized(self, _):
        assert self._insist(INFER, self._large).status == 413

    def bomb(self, _):
        assert self._insist(INFER, self._bomb, {"Content-Encoding": "gzip"}).status == 413

    def trickle(self, _):
        with self._http.begin(INFER, 30 << 20) as connection:
            while not select.select([connection], [], [], 0.2)[0]:
                connection.send(b" ")
            assert reply_on(connection).status in (408, 503)

    def stall(self, _):
        with self._http.begin(INFER, 30 << 20) as connection:
            connection.sendall(memoryview(self._large)[: 20 << 20])
            assert reply_on(connection).status in (408, 503)

    def deaf(self, _):
        body, headers = self._binary[0]
        with self._http.begin(INFER, len(body), headers) as connection:
            connection.sendall(body)
            self.finished.wait()

    def vanish(self, _):
        body, headers = self._binary[0]
        with self._http.begin(INFER, len(body), headers) as connection:
            connection.sendall(body)


def test_two_hundred_callers_each_get_their_answer_or_a_clear_refusal():
    model = exported("yolo11n-ten")
    with MemoryCgroup(512) as group, Cluster() as cluster:
        listen = address()
        node = cluster.node(
            "small",
            prefix=group.prefix,
            pipeline={"model": model, "threads": "auto"},
            http={"listen": listen},
            frigate={"listen": address()},
        )
        callers, server = Callers(Http(listen).wait(), model), server_process(node)
        kinds = [kind for kind, count in MIX.items() for _ in range(count)]
        start = threading.Barrier(len(kinds))
        assert len(kinds) == 200

        def call(number, kind):
            start.wait()
            getattr(callers, kind)(number)

        with ThreadPoolExecutor(len(kinds)) as pool:
            calls = [(kind, pool.submit(call, n, kind)) for n, kind in enumerate(kinds)]
            wait([outcome for kind, outcome in calls if kind != "deaf"])
            callers.finished.set()
        print(f"peak {group.peak_bytes >> 20} MiB with cached files; refusals: {callers.refusals}")
        assert (group.oom_kills, node.metrics()[("placerd_worker_restarts_total",)]) == (0, 0)
        assert server.is_running(), node.log
        assert "Traceback" not in node.log
        for _, outcome in calls:
            outcome.result()
