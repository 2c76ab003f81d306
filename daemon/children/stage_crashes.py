"""Finds the stages that keep killing the worker."""

import logging
from typing import NamedTuple

from placerd.core.plan import Span
from placerd.pipeline.protocol.messages import Trying, WorkerReport

log = logging.getLogger(__name__)

STRIKES = 3
# Deaths that lie further apart than this have nothing to do with each other.
STRIKE_LIFE_S = 3600.0
# A stage that is built is no longer a suspect once the worker has lived this long past trying it.
PROBATION_S = 2.0
# The cause is often a shortage of memory, which may pass.
BAN_S = 600.0


class _Strikes(NamedTuple):
    deaths: int
    latest_s: float


class StageCrashes:
    def __init__(self) -> None:
        self._suspect: Trying | None = None
        self._suspected_s = 0.0
        self._built: set[Trying] = set()
        self._strikes: dict[Trying, _Strikes] = {}

    def note_trying(self, stage: Trying, now_s: float) -> None:
        """A build under way stays the suspect while other stages get their first frames."""
        is_building = self._suspect is not None and self._suspect not in self._built
        if not (is_building and stage in self._built):
            self._suspect, self._suspected_s = stage, now_s

    def note_report(self, report: WorkerReport, now_s: float) -> None:
        self._built = {
            Trying(model.model_id, span)
            for model in filter(None, (report.own, report.served))
            for span in model.ready_spans + model.failed_spans
        }
        if self._suspect not in self._built or now_s - self._suspected_s <= PROBATION_S:
            return
        if report.stage_frames:
            self._strikes.pop(self._suspect, None)
        # Frames that are taken but not finished may yet be the worker's end.
        if report.stage_frames or not any(report.queue_depths.values()):
            self._suspect = None

    def note_death(self, now_s: float) -> None:
        stage, self._suspect, self._built = self._suspect, None, set()
        if stage is None:
            return
        self._strikes = {
            old: strikes
            for old, strikes in self._strikes.items()
            if now_s - strikes.latest_s < STRIKE_LIFE_S
        }
        deaths = 1 + (self._strikes[stage].deaths if stage in self._strikes else 0)
        self._strikes[stage] = _Strikes(deaths, now_s)
        if deaths >= STRIKES:
            log.warning("blocks %d:%d keep killing the worker; avoiding them here", *stage.span)

    def banned(self, now_s: float) -> dict[str, tuple[Span, ...]]:
        """By model id."""
        spans: dict[str, tuple[Span, ...]] = {}
        for stage, strikes in self._strikes.items():
            if strikes.deaths >= STRIKES and now_s - strikes.latest_s < BAN_S:
                spans[stage.model_id] = (*spans.get(stage.model_id, ()), stage.span)
        return spans
