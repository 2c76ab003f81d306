"""Finds the stages that keep killing the worker, and tells them from frames that do.

A stage is on trial while it is built, and while it runs its first frame. A death during a trial is
a strike. One frame makes one strike however often it is sent again, and a stage that has ever run
a frame is not blamed for later ones.
"""

import logging
from collections.abc import Hashable

from placerd.core.plan import Span
from placerd.pipeline.protocol.messages import Survived, Trying

log = logging.getLogger(__name__)

STRIKES = 3
# Deaths that lie further apart than this have nothing to do with each other.
STRIKE_LIFE_S = 3600.0
# The cause is often a shortage of memory, which may pass.
BAN_S = 600.0

_Stage = tuple[str, Span]


class StageCrashes:
    def __init__(self) -> None:
        self._trials: set[Trying] = set()
        self._proven: set[_Stage] = set()
        # When each strike fell, by stage and by its trial: a frame's, or one of the builds.
        self._strikes: dict[_Stage, dict[Hashable, float]] = {}

    def note_trying(self, trial: Trying) -> None:
        if trial.frame_crc is None or (trial.model_id, trial.span) not in self._proven:
            self._trials.add(trial)

    def note_survived(self, event: Survived) -> None:
        trial, stage = event.trial, (event.trial.model_id, event.trial.span)
        self._trials.discard(trial)
        if not event.succeeded:
            return
        strikes = self._strikes.pop(stage, {})
        if trial.frame_crc is None:
            self._strikes[stage] = {k: at_s for k, at_s in strikes.items() if isinstance(k, Trying)}
        else:
            self._proven.add(stage)

    def note_death(self, now_s: float, *, explained: bool = False) -> None:
        """`explained`: the worker said why it would exit, so no stage is to blame."""
        trials, self._trials = self._trials, set()
        builds = {trial for trial in trials if trial.frame_crc is None}
        for trial in () if explained else builds or trials:
            stage = (trial.model_id, trial.span)
            earlier = self._strikes.get(stage, {}).items()
            strikes = {key: at_s for key, at_s in earlier if now_s - at_s < STRIKE_LIFE_S}
            strikes[object() if builds else trial] = now_s
            self._strikes[stage] = strikes
            if len(strikes) >= STRIKES:
                log.warning("blocks %d:%d keep killing the worker; avoiding them here", *trial.span)

    def suspects(self, now_s: float) -> dict[str, tuple[Span, ...]]:
        """By model id, the stages with a strike, which may have been the doing of a frame."""
        return self._struck(1, since_s=now_s - STRIKE_LIFE_S)

    def banned(self, now_s: float) -> dict[str, tuple[Span, ...]]:
        """By model id."""
        return self._struck(STRIKES, since_s=now_s - BAN_S)

    def _struck(self, count: int, *, since_s: float) -> dict[str, tuple[Span, ...]]:
        spans: dict[str, tuple[Span, ...]] = {}
        for (model_id, span), strikes in self._strikes.items():
            if len(strikes) >= count and max(strikes.values()) > since_s:
                spans[model_id] = (*spans.get(model_id, ()), span)
        return spans
