"""A client that keeps a head busy, and checks every answer."""

import itertools
import threading
import time

from placerd.pipeline import Client, FrameError
from tests.support.models import assert_same_outputs, random_frame, whole_model
from tests.support.waiting import wait_for

# Far more than can be in flight, so that a lost or repeated answer shifts the rest out of step.
DISTINCT_FRAMES = 101


class Load:
    """Streams frames while its `with` block runs, and at the end asserts one right answer each."""

    def __init__(self, socket, model, *, frames_per_s=None, name=None):
        self._name = name
        self.sent = self.right = self.wrong = 0
        self.errors = []
        self.longest_wait_s = 0
        self._socket = socket
        self._period_s = 1 / frames_per_s if frames_per_s else 0
        self._answered_s = time.monotonic()
        self._frames = [random_frame(seed) for seed in range(DISTINCT_FRAMES)]
        self._expected = list(map(whole_model(model), self._frames))
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)

    def __enter__(self):
        self._answered_s = time.monotonic()
        self._thread.start()
        return self

    def __exit__(self, failure, *_):
        self.stop()
        if not failure:
            assert (self.right, self.wrong, self.errors) == (self.sent, 0, [])

    def stop(self):
        self._stopping.set()
        self._thread.join(90)

    def slow_down_to(self, frames_per_s):
        """Leave the cores to other tests, once the pipeline need no longer be full."""
        self._period_s = 1 / frames_per_s

    def wait_for_more(self, frames=20):
        wanted = self.right + frames
        wait_for(lambda: self.right >= wanted or self.errors, what="more results")
        assert not self.errors

    def _offer(self):
        due_s = 0
        for frame in itertools.cycle(self._frames):
            due_s = max(due_s + self._period_s, time.monotonic() - 0.05)
            if self._stopping.wait(due_s - time.monotonic()):
                return
            self.sent += 1
            yield frame

    def _run(self):
        try:
            with Client(self._socket, model=self._name) as client:
                answers = client.stream(self._offer(), return_errors=True)
                for answer, expected in zip(answers, itertools.cycle(self._expected)):
                    self._check(answer, expected)
        except Exception as error:
            self.errors.append(error)

    def _compare(self, answer, expected):
        assert_same_outputs(answer, expected)

    def _check(self, answer, expected):
        self.longest_wait_s = max(self.longest_wait_s, time.monotonic() - self._answered_s)
        self._answered_s = time.monotonic()
        if isinstance(answer, FrameError):
            self.errors.append(answer)
            return
        try:
            self._compare(answer, expected)
        except AssertionError:
            self.wrong += 1
        else:
            self.right += 1
