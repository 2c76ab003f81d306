"""Says whether a source's frames come out as good results, and if not, why."""

import math
import re
from typing import Literal, NamedTuple

from msgspec.structs import replace

from placerd.core.names import DEFAULT_NAME
from placerd.core.problem import Problem
from placerd.daemon.config.sources import OWN_KEYS

Trouble = Literal["failure", "death", "delay", "errors", "loss", "no_broker", "slow_broker"]

# Fewer bad frames in a row than this are the pictures' own fault, if good ones came before.
MIN_ERRORS = 5
MIN_ERRORS_FROM_START = 3
# A trouble shows once it has lasted this long.
SHOW_AFTER_S: dict[Trouble, float] = {"errors": 2.0, "no_broker": 2.0, "slow_broker": 5.0}
# It goes on showing for a while after its end, and for longer if it has come back before.
LINGER_S = 5.0
LINGER_AGAIN_S = 60.0
FORGET_AFTER_S = 120.0
MAX_QUOTED_CHARACTERS = 400

_OWN_KEY = re.compile(rf"(?<![\w/])source\.({'|'.join(OWN_KEYS)})\b")


class _Occurrence(NamedTuple):
    problem: Problem
    shown_from_s: float
    linger_s: float
    ended_s: float = math.inf


class SourceHealth:
    def __init__(self) -> None:
        self.had_good_result = False
        self.has_begun = False
        """It has given a result, or has found that there is nothing to read."""
        self._occurrences: dict[Trouble, _Occurrence] = {}
        self._errors = 0
        self._first_error = ""

    def problems(self, now_s: float) -> dict[Trouble, Problem]:
        return {
            trouble: last.problem
            for trouble, last in self._occurrences.items()
            if last.shown_from_s <= now_s < last.ended_s + last.linger_s
        }

    def note(self, trouble: Trouble, problem: Problem | None, now_s: float) -> None:
        """Say how one kind of trouble stands now. None ends it."""
        last = self._occurrences.get(trouble)
        if problem is None:
            if last and now_s < last.shown_from_s:
                del self._occurrences[trouble]
            elif last and last.ended_s == math.inf:
                self._occurrences[trouble] = last._replace(ended_s=now_s)
        elif last is None or now_s - last.ended_s > FORGET_AFTER_S:
            self._occurrences[trouble] = _Occurrence(
                problem, now_s + SHOW_AFTER_S.get(trouble, 0), LINGER_S
            )
        elif now_s >= last.ended_s + last.linger_s:
            self._occurrences[trouble] = _Occurrence(problem, now_s, LINGER_AGAIN_S)
        else:
            self._occurrences[trouble] = last._replace(problem=problem, ended_s=math.inf)

    def note_result(self, error: str | None, now_s: float) -> None:
        self.has_begun = True
        self.note("failure", None, now_s)
        if error is None:
            self.had_good_result, self._errors = True, 0
            self.note("errors", None, now_s)
            self.note("death", None, now_s)
            return
        if not self._errors:
            self._first_error = error[:MAX_QUOTED_CHARACTERS].rstrip(".")
        self._errors += 1
        if self._errors >= (MIN_ERRORS if self.had_good_result else MIN_ERRORS_FROM_START):
            self.note("errors", self._errors_problem(), now_s)

    def note_idle(self, now_s: float) -> None:
        """A watched folder has nothing new."""
        self.has_begun = True
        self.note("failure", None, now_s)
        if self.had_good_result or not self._errors:
            self.note("death", None, now_s)

    def note_finished(self, now_s: float) -> None:
        """Files that have been read to their end are a problem only if every one failed."""
        self.has_begun = True
        self.note("failure", None, now_s)
        self.note("death", None, now_s)
        all_failed = self._errors and not self.had_good_result
        self.note("errors", self._errors_problem() if all_failed else None, now_s)

    def _errors_problem(self) -> Problem:
        return Problem(
            code="source",
            message=f"Every frame of the source fails: {self._first_error}.",
            fix="Check the pictures, and that source.task suits the model. Try `placerd infer`.",
        )


def naming(name: str, problem: Problem) -> Problem:
    """A problem that speaks of `source`, in the words of that entry of `sources`."""
    if name == DEFAULT_NAME:
        return problem

    def renamed(text: str) -> str:
        return _OWN_KEY.sub(lambda match: f"sources.{name}.{match[1]}", text)

    message = f"Source {name}: {renamed(problem.message)}"
    return replace(problem, message=message, fix=problem.fix and renamed(problem.fix))
