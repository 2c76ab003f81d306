"""Finds the stages that keep killing the worker."""

import logging
from collections import Counter

from placerd.core.plan import Span
from placerd.pipeline.messages import Trying

log = logging.getLogger(__name__)

STRIKES = 3
# A stage is cleared once the worker has lived this long past trying it, and is computing.
PROBATION_S = 2.0
# The cause is often a shortage of memory, which may pass.
BAN_S = 600.0


class Blame:
    def __init__(self) -> None:
        self._suspect: Trying | None = None
        self._suspected_s = 0.0
        self._strikes: Counter[Trying] = Counter()
        self._banned_until_s: dict[Trying, float] = {}

    def note_trying(self, stage: Trying, now_s: float) -> None:
        self._suspect, self._suspected_s = stage, now_s

    def note_computing(self, now_s: float) -> None:
        if self._suspect and now_s - self._suspected_s > PROBATION_S:
            self._strikes.pop(self._suspect, None)
            self._suspect = None

    def note_death(self, now_s: float) -> None:
        stage, self._suspect = self._suspect, None
        if stage is None:
            return
        self._strikes[stage] += 1
        if self._strikes[stage] >= STRIKES:
            log.warning("blocks %d:%d keep killing the worker; avoiding them here", *stage.span)
            self._banned_until_s[stage] = now_s + BAN_S

    def banned(self, now_s: float) -> dict[str, tuple[Span, ...]]:
        """By model id."""
        spans: dict[str, tuple[Span, ...]] = {}
        for stage, until_s in self._banned_until_s.items():
            if now_s < until_s:
                spans[stage.model_id] = (*spans.get(stage.model_id, ()), stage.span)
        return spans
