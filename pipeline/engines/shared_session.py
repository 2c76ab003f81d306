"""One ONNX Runtime session for several frames at once, so that its weights are held once.

A session of T threads has a pool of T − 1, which help whoever calls it. If more threads called it,
they would compete with those helpers for the cores. So further frames are given to the helpers
themselves, through `run_async`. A lone frame then has every core, and T frames have one each.
"""

import threading
from queue import SimpleQueue
from typing import Any

import onnxruntime

from placerd.pipeline.protocol.codecs import Array, Tensors


class SharedSession:
    def __init__(
        self, session: onnxruntime.InferenceSession, *, threads: int, parallel_frames: int
    ) -> None:
        self._session = session
        self._has_helpers = threads > 1 and parallel_frames > 1
        self._callers = threading.Semaphore(max(1, parallel_frames - (threads - 1)))

    def run(
        self, names: list[str], inputs: Tensors, options: onnxruntime.RunOptions | None
    ) -> list[Array]:
        """For up to `parallel_frames` threads at once."""
        if not self._has_helpers:
            return self._run_here(names, inputs, options)
        if self._callers.acquire(blocking=False):
            try:
                return self._run_here(names, inputs, options)
            finally:
                self._callers.release()
        # The callback must not be Python code. Within that, the helper could lose the GIL to a
        # thread that drops the session, and dropping it waits for the helper.
        outputs: SimpleQueue[Any] = SimpleQueue()
        self._session.run_async(names, inputs, outputs.put, None, options)
        # `put` keeps only the outputs, and a failed run has none. A second run raises its error.
        return outputs.get() or self._run_here(names, inputs, options)

    def _run_here(
        self, names: list[str], inputs: Tensors, options: onnxruntime.RunOptions | None
    ) -> list[Array]:
        outputs: list[Array] = self._session.run(names, inputs, options)
        return outputs
