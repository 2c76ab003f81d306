"""Two sessions of the same blocks: one for a lone frame, and one for frames side by side.

An engine fixes a session's threads when it builds it. So a small model, whose weights cost little
to hold twice, gets a session that suits each case.
"""

import threading

from placerd.core.plan import Span
from placerd.pipeline.engines.interface import EngineSession
from placerd.pipeline.engines.memory import RESERVE_BYTES, available_bytes
from placerd.pipeline.engines.run_size import RunSize
from placerd.pipeline.engines.run_watch import Run
from placerd.pipeline.model.graph import ModelGraph
from placerd.pipeline.protocol.codecs import Array, Tensors

# YOLO's smallest models are within this.
MAX_MODEL_BYTES = 16 << 20
# No plan counts the second session, so a pair may take only this much of the free memory.
MEMORY_SHARE = 0.25


def affords_a_pair(graph: ModelGraph, span: Span, slots: int) -> bool:
    if len(graph.package.file.content) > MAX_MODEL_BYTES:
        return False
    runs_bytes = (slots + 1) * RunSize(graph, span).usual_peak_bytes
    pair_bytes = 2 * graph.memory_bytes(span) + runs_bytes
    return pair_bytes <= MEMORY_SHARE * (available_bytes() - RESERVE_BYTES)


class PairedSession:
    def __init__(self, *, lone: EngineSession, side_by_side: EngineSession) -> None:
        self._lone, self._side_by_side = lone, side_by_side
        self._frames = 0
        self._counting = threading.Lock()

    def run(self, inputs: Tensors, run: Run | None) -> list[Array]:
        with self._counting:
            session = self._side_by_side if self._frames else self._lone
            self._frames += 1
        try:
            return session.run(inputs, run)
        finally:
            with self._counting:
                self._frames -= 1
