"""`agent.learn`: the DQN goes on learning on the head, in a process of its own."""

import contextlib
import importlib.util
import logging
import math
import os
import queue
import secrets
import signal
import threading
import zlib
from pathlib import Path

import numpy as np
import psutil

from placerd.agents.checkpoint import (
    Checkpoint,
    read_checkpoint,
    read_or_shipped,
    write_checkpoint,
)
from placerd.agents.online.online import OnlinePolicy
from placerd.agents.training.lessons import Lesson, ProposedWeights
from placerd.core.board import BoardState
from placerd.core.errors import PlacerdError
from placerd.core.observation import Observation
from placerd.core.plan import Plan
from placerd.core.planner import Planner
from placerd.core.problem import Problem
from placerd.support.child import Child

log = logging.getLogger(__name__)

CHECKPOINT_NAME = "dqn.safetensors"
# SD cards wear out. Weights that are saved already are not written again.
SAVE_INTERVAL_S = 3600.0
# A head that works flat out stays just under its limit, and must still learn. There the learner
# gets this much of one core: a twentieth of a Pi's heat, which the guard makes room for.
WARM_WITHIN_C = 3.0
WARM_CPU_RATIO = 0.2

NO_TORCH = Problem(
    code="no_torch",
    message="agent.learn is on, but PyTorch is not installed, so the weights stay as they are.",
    fix="Install placerd with the extra 'torch'.",
)


class LearnerProcess:
    """A `lessons.Learner`. It starts with the first lesson: an idle head never loads PyTorch."""

    def __init__(self) -> None:
        self.problem: Problem | None = None
        self._proposals: queue.SimpleQueue[ProposedWeights] = queue.SimpleQueue()
        self._started = False
        self._paused_pid: int | None = None
        self._paced_s = self._used_s = self._overdrawn_s = 0.0
        self._child = Child(
            "placerd.daemon.children.learner_main",
            settings=secrets.randbits(32),
            event_type=ProposedWeights,
            on_event=self._proposals.put,
            on_exit=self._note_exit,
        )

    def begin(self, lesson: Lesson) -> None:
        # A restarted learner repeats its last lesson, and that answer is no longer wanted.
        while self.collect():
            pass
        self._child.order(lesson)
        if not self._started:
            self._started = True
            self._child.start()

    def collect(self) -> ProposedWeights | None:
        if self._proposals.empty():
            return None
        self.problem = None
        return self._proposals.get()

    def pace(self, now_s: float, cpu_ratio: float) -> None:
        """Hold it to that much of one core on average, by the CPU time that it really got."""
        elapsed_s, self._paced_s = now_s - self._paced_s, now_s
        if (pid := self._child.pid) is None:
            return
        with contextlib.suppress(psutil.Error, ProcessLookupError):
            times = psutil.Process(pid).cpu_times()
            before_s, self._used_s = self._used_s, times.user + times.system
            overdrawn_s = self._overdrawn_s + self._used_s - before_s - cpu_ratio * elapsed_s
            self._overdrawn_s = max(0.0, overdrawn_s) if cpu_ratio < 1 else 0.0
            self._set_paused(pid, paused=not cpu_ratio or self._overdrawn_s > 0)

    def close(self) -> None:
        self._child.stop()

    def _set_paused(self, pid: int, *, paused: bool) -> None:
        """By signal, which also stops it in the middle of an import or an update."""
        if paused != (pid == self._paused_pid):
            os.kill(pid, signal.SIGSTOP if paused else signal.SIGCONT)
            self._paused_pid = pid if paused else None

    def _note_exit(self, status: int) -> None:
        self.problem = Problem(
            code="learner_failed",
            message="The learner process ended and is being restarted; decisions go on as before.",
            fix="If this lasts, see the log for why: it needs about 300 MB of memory.",
        )


class LearningPolicy:
    """Resumes from what it saved in `state_dir`, or else starts from `checkpoint`."""

    def __init__(self, checkpoint: Path | None, state_dir: Path) -> None:
        start, problems = read_or_shipped(checkpoint)
        named = None if problems else checkpoint
        self._path = state_dir / CHECKPOINT_NAME
        if named:
            # Each starting point has its own file, so that naming a new one takes effect.
            self._path = self._path.with_stem(f"dqn-{zlib.crc32(named.read_bytes()):08x}")
        self._saved, own_problems = _resume(self._path, start)
        self._start_problems = problems + own_problems
        self._saved_s = -math.inf
        self._saving = threading.Lock()
        self._save_problem: Problem | None = None
        self._learner = LearnerProcess()
        has_torch = importlib.util.find_spec("torch") is not None
        self._start_problems += () if has_torch else (NO_TORCH,)
        learner = self._learner if has_torch else None
        # What was learned from an earlier release's weights has to stand up to this release's.
        outdated = not named and self._saved.origin_crc32 != start.origin_crc32
        challenger = start if outdated else None
        self._policy = OnlinePolicy(self._saved, learner, np.random.default_rng(), challenger)

    @property
    def loss(self) -> float | None:
        return self._policy.loss

    @property
    def problems(self) -> tuple[Problem, ...]:
        return self._start_problems + tuple(
            filter(None, (self._learner.problem, self._save_problem))
        )

    def decide(self, observation: Observation, planner: Planner) -> Plan:
        plan = self._policy.decide(observation, planner)
        if self._unsaved and observation.time_s - self._saved_s >= SAVE_INTERVAL_S:
            self._saved_s = observation.time_s
            self._try_to_save()
        return plan

    def pace(self, observation: Observation) -> None:
        board = observation.nodes[observation.head].board
        self._learner.pace(observation.time_s, _learner_cpu_ratio(board))

    def save(self) -> Path:
        with self._saving:
            proven = self._policy.proven
            try:
                write_checkpoint(proven, self._path)
            except OSError as error:
                raise PlacerdError(f"cannot write {self._path}: {error.strerror}") from error
            self._saved, self._save_problem = proven, None
        return self._path

    def close(self) -> None:
        # A mere copy of the starting weights would hide those of the next release.
        if self._unsaved:
            self._try_to_save()
        self._learner.close()

    @property
    def _unsaved(self) -> bool:
        return self._policy.proven is not self._saved

    def _try_to_save(self) -> None:
        try:
            self.save()
        except PlacerdError as error:
            log.warning("%s", error)
            message = f"What was learned is not saved: {error}."
            fix = "Free some space for node.state_dir."
            self._save_problem = Problem(code="checkpoint_not_saved", message=message, fix=fix)


def _learner_cpu_ratio(board: BoardState) -> float:
    temperature_c, verdict = board.reading.temperature_c, board.verdict
    headroom_c = math.inf if temperature_c is None else board.temperature_limit_c - temperature_c
    if verdict.shedding or headroom_c < 0 or verdict.duty_ratio < 1:
        return 0.0
    is_held_back = verdict.reason or "power" in verdict.capped_by
    return WARM_CPU_RATIO if is_held_back or headroom_c < WARM_WITHIN_C else 1.0


def _resume(own: Path, start: Checkpoint) -> tuple[Checkpoint, tuple[Problem, ...]]:
    """Only placerd's own file is ever set aside. One that the user named stays where it is."""
    try:
        return read_checkpoint(own) if own.exists() else start, ()
    except (PlacerdError, OSError) as error:
        message = f"Learning starts afresh: {error}."
        with contextlib.suppress(OSError):
            message += f" It is now {own.replace(own.with_suffix('.damaged'))}."
        fix = "Nothing need be done, unless it happens again: then check the SD card."
        return start, (Problem(code="bad_checkpoint", message=message, fix=fix),)
