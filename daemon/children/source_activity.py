"""What a source process is doing, by the steps that it announces, and what killed it."""

import signal
from typing import NamedTuple

from placerd.core.problem import Problem
from placerd.pipeline.protocol.source_messages import SourceStep

# A process that says nothing for this long, or reads one frame for this long, is ended.
MAX_SILENCE_S = 30.0
MAX_READ_S = 30.0
# These are shown as problems, but ending the process would not help.
MAX_MODEL_WAIT_S = 20.0
MAX_LIST_S = 120.0
# With a slow or capped model, a frame may wait for this many turns, as other sources take theirs.
MAX_MODEL_WAIT_TURNS = 20
# A task shows as a problem once it has used this much of its limit.
SLOW_TASK_RATIO = 1 / 3

_TASK_FIX = "Mend source.task. If it needs that long, raise source.max_task_s."
_MODEL_FIX = "See the other problems in `placerd status`, and the log."
_SHARE_FIX = "If it is on a network share, check the share."


class _Begun(NamedTuple):
    step: SourceStep
    at_s: float


class SourceDeath(NamedTuple):
    problem: Problem
    suspect: SourceStep | None
    """The step that was under way, if it is known which."""
    error: str
    """For the suspect's frame."""
    certain: bool
    """False if the process may have been killed for some other reason."""


class SourceActivity:
    """Covers the life of one process."""

    def __init__(self, max_task_s: float, now_s: float) -> None:
        self.pending = 0
        """Frames that have gone to the model and have no result yet."""
        self._max_task_s = max_task_s
        self._reader: _Begun | None = None
        self._task: _Begun | None = None
        self._heard_s = self._answered_s = now_s
        self._turn_s = 0.0
        self._hang: SourceDeath | None = None

    @property
    def task_mark(self) -> bytes:
        return self._task.step.mark if self._task else b""

    def note_event(self, now_s: float) -> None:
        self._heard_s = now_s

    def note_step(self, step: SourceStep, now_s: float) -> None:
        if step.kind == "task":
            self._task = _Begun(step, now_s)
            return
        self._reader = _Begun(step, now_s)
        if step.kind == "model":
            self._answered_s = self._answered_s if self.pending else now_s
            self.pending += 1

    def note_turn(self, turn_s: float, now_s: float) -> None:
        """Say how much time the model needs for each frame, or its `max_fps` puts between two."""
        if turn_s < self._turn_s:
            self._answered_s = now_s  # The wait so far was in order.
        self._turn_s = turn_s

    def note_still(self) -> None:
        self._reader = None

    def note_camera_hang(self) -> None:
        problem = _problem("Reading the camera hangs.", "Check its power and its connection.")
        self._hang = self._hang or SourceDeath(problem, None, "", certain=False)

    def note_result(self, now_s: float) -> None:
        self._task, self._answered_s = None, now_s
        self.pending -= 1

    def note_stop(self) -> None:
        """The source has finished, or has given up for now."""
        self._reader, self._task, self.pending = None, None, 0

    def delay(self, now_s: float) -> Problem | None:
        """What is taking too long."""
        if self._task:
            if now_s - self._task.at_s <= SLOW_TASK_RATIO * self._max_task_s:
                return None
            return _problem("The source's task hangs on a frame.", _TASK_FIX)
        patience_s = max(MAX_MODEL_WAIT_S, MAX_MODEL_WAIT_TURNS * self._turn_s)
        if self.pending and now_s - self._answered_s > patience_s:
            return _problem("The source's frames get no answer from the model.", _MODEL_FIX)
        if self._reader_s("start", now_s) > MAX_MODEL_WAIT_S:
            return _problem("The source is waiting for the model or its task to load.", _MODEL_FIX)
        if self._reader_s("list", now_s) > MAX_LIST_S:
            return _problem("The folder source.uri takes minutes to list.", _SHARE_FIX)
        return None

    def must_end(self, now_s: float) -> bool:
        self._hang = self._hang or self._find_hang(now_s)
        return self._hang is not None

    def death(self, status: int) -> SourceDeath:
        """Explain the process's end, from its exit status."""
        if self._hang:
            return self._hang
        how = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        killed = -status in (signal.SIGKILL, signal.SIGTERM)
        begun = self._task or self._reader
        step = begun.step if begun and begun.step.kind in ("read", "task") else None
        if killed:
            message = f"The source's process was killed ({how})."
            fix = "If memory ran out, `dmesg` says so: check source.task and source.labels."
        elif self._task:
            message, fix = f"The source crashed in its task ({how}).", "Mend source.task."
        else:
            message, fix = f"The source crashed ({how}).", "The log may say where."
        where = "in the task for" if self._task else "while reading"
        error = f"the source crashed {where} this frame ({how})"
        certain = step is not None and step.alone and not killed
        return SourceDeath(_problem(message, fix), step, error, certain)

    def _find_hang(self, now_s: float) -> SourceDeath | None:
        if self._task:
            if now_s - self._task.at_s <= self._max_task_s:
                return None
            error = f"the task took over {self._max_task_s:g} s for this frame, and was ended"
            problem = _problem("The source's task hangs on a frame.", _TASK_FIX)
            return SourceDeath(problem, self._task.step, error, certain=True)
        if self._reader and self._reader_s("read", now_s) > MAX_READ_S:
            error = f"reading this frame took over {MAX_READ_S:g} s, and was ended"
            problem = _problem("Reading a frame of source.uri hangs.", _SHARE_FIX)
            return SourceDeath(problem, self._reader.step, error, self._reader.step.alone)
        if now_s - self._heard_s > MAX_SILENCE_S:
            problem = _problem("The source's process stopped answering.", "The log may say why.")
            return SourceDeath(problem, None, "", certain=False)
        return None

    def _reader_s(self, kind: str, now_s: float) -> float:
        """How long a step of that kind has been under way."""
        return now_s - self._reader.at_s if self._reader and self._reader.step.kind == kind else 0


def _problem(message: str, fix: str) -> Problem:
    return Problem(code="source", message=message, fix=fix)
