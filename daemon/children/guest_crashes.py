"""Keeps out another head's model whose loading kills the worker, and the own models with it."""

import logging
import math
from collections import Counter

from placerd.pipeline.protocol.messages import GuestLoading, WorkerEvent

log = logging.getLogger(__name__)

# One death during a load may have had another cause.
DEATHS_TO_REFUSE = 2
# The cause is often a shortage of memory, which may pass. Each further death doubles this.
FIRST_REFUSAL_S = 600.0


class GuestCrashes:
    def __init__(self) -> None:
        self._loading: str | None = None
        self._deaths: Counter[str] = Counter()
        self._refused_until_s: dict[str, float] = {}

    def note(self, event: WorkerEvent | int, now_s: float) -> None:
        """Call with each event, and with the status with which the worker exited."""
        if isinstance(event, GuestLoading):
            self._loading = event.model_id
        elif isinstance(event, int) and (model_id := self._loading):
            self._loading = None
            self._deaths[model_id] += 1
            if (doublings := self._deaths[model_id] - DEATHS_TO_REFUSE) >= 0:
                self._refused_until_s[model_id] = now_s + math.ldexp(FIRST_REFUSAL_S, doublings)
                log.warning("loading model %s keeps killing the worker", model_id[:12])

    def refused(self, now_s: float) -> tuple[str, ...]:
        """Model ids."""
        return tuple(each for each, until_s in self._refused_until_s.items() if now_s < until_s)
