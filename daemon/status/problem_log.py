"""Logs each problem once, not on every tick."""

import logging
import re
from collections.abc import Iterable

from placerd.core.problem import Problem

log = logging.getLogger(__name__)

# A problem that comes and goes is logged again only after it has stayed away this long.
QUIET_S = 300.0
# Free memory is never the same twice, which does not make the problem a new one.
_MEGABYTES = re.compile(r"\d+ MB")


class ProblemLog:
    def __init__(self) -> None:
        self._seen_s: dict[str, float] = {}

    def note(self, problems: Iterable[Problem], now_s: float) -> None:
        self._seen_s = {old: at_s for old, at_s in self._seen_s.items() if now_s - at_s < QUIET_S}
        for problem in problems:
            gist = _MEGABYTES.sub("", problem.message)
            if gist not in self._seen_s:
                log.warning("%s", problem)
            self._seen_s[gist] = now_s
