"""What a server finds wrong with its frames, which the worker cannot see."""

import asyncio
from collections import Counter

from placerd.core.errors import PlacerdError
from placerd.core.problem import Problem
from placerd.web.parent import Parent

FORGET_AFTER_S = 60.0
# Fewer in a row are the pictures' own fault.
MIN_DECODING_FAILURES = 3


class ProblemList:
    """A server's problems in the status, by kind. Each ends when it is mended, or goes stale."""

    def __init__(self, parent: Parent) -> None:
        self._parent = parent
        self._noted: dict[str, tuple[Problem, asyncio.TimerHandle]] = {}

    def note(self, kind: str, message: str, fix: str, *, code: str) -> None:
        if kind in self._noted:
            self._noted[kind][1].cancel()
        timer = asyncio.get_running_loop().call_later(FORGET_AFTER_S, self.end, kind)
        self._noted[kind] = (Problem(code=code, message=message, fix=fix), timer)
        self._report()

    def end(self, kind: str) -> None:
        if kind in self._noted:
            self._noted.pop(kind)[1].cancel()
            self._report()

    def _report(self) -> None:
        self._parent.report(*(problem for problem, _ in self._noted.values()))


class DecodingFailures:
    """Reports a model whose outputs never become results. The worker counts those as delivered."""

    def __init__(self, parent: Parent) -> None:
        self._problems = ProblemList(parent)
        self._in_a_row: Counter[str] = Counter()

    def note(self, model: str, error: PlacerdError | None) -> None:
        self._in_a_row[model] = self._in_a_row[model] + 1 if error else 0
        if error is None:
            self._problems.end(model)
        elif self._in_a_row[model] >= MIN_DECODING_FAILURES:
            reason = str(error).rstrip(".")
            message = f"Every picture sent over HTTP to the model {model} fails: {reason}."
            fix = "Check the model's task, layout and labels. Try `placerd infer`."
            self._problems.note(model, message, fix, code="server")
