"""How many frames that have not started a model's client may have with the worker."""

import math
import time

from placerd.core.backlog import CALM_S
from placerd.pipeline.protocol.messages import ModelOrders
from placerd.pipeline.runtime.batching import BatchSize

# A backlog that lasts longer is an overload, in which a deep queue would only make results older.
BURST_ONSET_S = 3.0


class ReadAhead:
    def __init__(self) -> None:
        self._batch = BatchSize()
        self._backlog_began_s = self._backlog_seen_s = -math.inf

    def note_backlog(self) -> None:
        now_s = time.monotonic()
        if now_s - self._backlog_seen_s > CALM_S:
            self._backlog_began_s = now_s
        self._backlog_seen_s = now_s

    def on_start(self, orders: ModelOrders, callers: int) -> int:
        """For each of the callers that have frames. They all get the same, so they take turns."""
        self._batch.note_start(may_batch=orders.may_batch and callers == 1)
        now_s = time.monotonic()
        is_overloaded = (
            now_s - self._backlog_seen_s <= CALM_S and now_s - self._backlog_began_s > BURST_ONSET_S
        )
        return max(self._batch.frames, 1 if is_overloaded else orders.waiting_places // callers)
