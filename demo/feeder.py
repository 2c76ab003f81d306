"""Feeds a node with frames, as a camera would, and checks every result."""

import contextlib
import itertools
import math
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from msgspec import Struct

from placerd.core.errors import PlacerdError
from placerd.pipeline import Client
from placerd.pipeline.protocol.wire_arrays import Tensors

# Stages fuse their operators differently from the whole model, which moves the last digits.
TOLERANCE_RATIO = 1e-4
DRAIN_TIMEOUT_S = 30.0
IDLE_POLL_S = 0.05


class Sample(Struct, frozen=True):
    """A frame, and what the whole model makes of it."""

    inputs: Tensors
    expected: Tensors

    def matches(self, outputs: Tensors) -> bool:
        return outputs.keys() == self.expected.keys() and all(
            _close(outputs[name], expected) for name, expected in self.expected.items()
        )


def _close(actual: np.ndarray, expected: np.ndarray) -> bool:
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return False
    if expected.dtype.kind != "f":
        return np.array_equal(actual, expected)
    size = float(np.abs(expected[np.isfinite(expected)]).max(initial=0))
    return np.allclose(actual, expected, rtol=0, atol=TOLERANCE_RATIO * size, equal_nan=True)


class Feeder:
    """Sends the samples round and round, at `fps`, or if that is infinite as fast as it can."""

    def __init__(self, samples: Sequence[Sample], fps: float = math.inf) -> None:
        self.fps = fps
        self.dropped = 0
        """Frames that were still unsent when the next was due."""
        self._due_s = 0.0
        self.sent = 0
        self.delivered = 0
        self.wrong = 0
        self.error: str | None = None
        """Why the first frame that failed did so."""
        self._samples = samples
        self._finishing = False

    @contextlib.contextmanager
    def feeding(self, frame_socket: Path) -> Iterator[None]:
        """Leaving without an error waits for the frames in flight, so that the counts are final."""
        with Client(frame_socket) as client:
            thread = threading.Thread(target=self._check, args=(client,), daemon=True)
            thread.start()
            yield
            self._finishing = True
            thread.join(DRAIN_TIMEOUT_S)

    def _frames(self) -> Iterator[Tensors]:
        for sample in itertools.cycle(self._samples):
            self._wait_for_a_frame()
            if self._finishing:
                return
            self.sent += 1
            yield sample.inputs

    def _wait_for_a_frame(self) -> None:
        while not (fps := self.fps) and not self._finishing:
            time.sleep(IDLE_POLL_S)
        if not 0 < fps < math.inf:
            self._due_s = 0.0
            return
        now_s = time.monotonic()
        due_s = self._due_s or now_s
        missed = max(0, int((now_s - due_s) * fps))
        self.dropped += missed
        self._due_s = due_s + (missed + 1) / fps
        time.sleep(max(0.0, due_s - now_s))

    def _check(self, client: Client) -> None:
        answers = client.stream(self._frames(), return_errors=True)
        try:
            for sample, answer in zip(itertools.cycle(self._samples), answers, strict=False):
                if isinstance(answer, Exception):
                    self.error = self.error or str(answer)
                else:
                    self.delivered += 1
                    self.wrong += not sample.matches(answer)
        except PlacerdError as error:
            self.error = self.error or str(error)
