"""The control process's view of its worker."""

import logging
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path

from msgspec.structs import replace

from placerd.core.plan import Span
from placerd.core.problem import Problem
from placerd.daemon.children.engine_crashes import EngineCrashes
from placerd.daemon.children.guest_crashes import GuestCrashes
from placerd.daemon.children.model_records import ModelRecord, Succession
from placerd.daemon.children.stage_crashes import StageCrashes
from placerd.daemon.children.worker_health import WorkerHealth
from placerd.pipeline.protocol.messages import (
    ModelInService,
    ModelRefused,
    Orders,
    Profiled,
    RunStuck,
    Survived,
    Trying,
    WorkerEvent,
    WorkerReport,
    WorkerSettings,
)
from placerd.support.child import Child

log = logging.getLogger(__name__)

FROZEN_AFTER_S = 3.0
# No step of loading a model keeps a worker from reporting for this long, even on a slow card.
HUNG_AFTER_S = 600.0
MAX_UNREAD_EVENTS = 4096

_News = WorkerEvent | int
"""An event, or the status with which the worker exited."""

_GUEST_FIX = "The head goes on without this node. Check its memory, its disk and its version."
_LINK_FIX = "Open the port of that node's cluster.listen, or set its cluster.advertise."


class WorkerHandle:
    """Collects events on the child's thread, for `poll` to digest on the agent's."""

    def __init__(self, settings: WorkerSettings, *, wake: Callable[[], None]) -> None:
        self.report = WorkerReport()
        """The latest; empty while there is no worker."""
        self.reported_s = time.monotonic()
        self.models: dict[str, ModelRecord] = {}
        """By name, for each model in the latest orders."""
        self.restarts = 0
        self._settings = settings
        self._succession = Succession()
        self._crashes = StageCrashes()
        self._engine_crashes = EngineCrashes()
        self._guest_crashes = GuestCrashes()
        self._health = WorkerHealth()
        self._stuck: str | None = None
        self._wake = wake
        self._events: deque[tuple[float, _News]] = deque(maxlen=MAX_UNREAD_EVENTS)
        self._gist: object = None
        self._backlogged: set[str] = set()
        self._activity: tuple[int, int] | None = None
        self._active_s = self.reported_s
        self._killed_pid: int | None = None
        self.child = Child(
            "placerd.pipeline.worker.worker",
            settings=settings,
            event_type=WorkerEvent,
            on_event=self._collect,
            on_exit=self._collect,
            pass_fds=[fd for fd in (settings.client_fd, settings.link_fd) if fd is not None],
        )

    @property
    def problems(self) -> list[Problem]:
        """Those of the own models are in their records."""
        errors = dict.fromkeys(
            f"Model {model.name} of {head}: {model.error}"
            for head, models in self.report.served.items()
            for model in models
            if model.error
        )
        problems = [Problem(code="model", message=error, fix=_GUEST_FIX) for error in errors]
        for peer, error in self.report.link_errors.items():
            message = f"No tensor link to {peer}: {error}"
            problems.append(Problem(code="no_link", message=message, fix=_LINK_FIX))
        now_s = time.monotonic()
        own_ids = {record.revision.model_id for record in self.models.values() if record.revision}
        banned = [
            span
            for model_id, spans in self.banned(now_s).items()
            for span in spans
            # Another head's model, or one that has been swapped out, does not stop a head.
            if model_id in own_ids or not self.models
        ]
        return problems + self._health.problems(now_s, banned=banned)

    @property
    def linked(self) -> set[str]:
        return {link.receiver for link in self.report.links}

    def head_heard_s(self, head: str) -> float | None:
        silent_s = self.report.head_silent_s.get(head)
        return None if silent_s is None else self.reported_s - silent_s

    def banned(self, now_s: float) -> dict[str, tuple[Span, ...]]:
        return self._crashes.banned(now_s)

    def order(self, orders: Orders) -> None:
        self.models = {name: self.models.get(name) or ModelRecord() for name in orders.models}
        for name, record in self.models.items():
            record.wanted = orders.models[name].settings
        if self._succession.note_names(orders.models):
            self.child.settings = self._succession.brief(self._settings)
        now_s = time.monotonic()
        suspects, refused = self._crashes.suspects(now_s), self._guest_crashes.refused(now_s)
        self.child.order(replace(orders, suspects=suspects, refused_guests=refused))

    def poll(self, now_s: float) -> list[WorkerReport]:
        """Catch up with the worker, and return its reports since the last call."""
        reports = []
        while self._events:
            time_s, event = self._events.popleft()
            self._digest(event, time_s)
            if isinstance(event, WorkerReport):
                reports.append(event)
        self._restart_if_frozen(now_s)
        return reports

    def _collect(self, event: _News) -> None:
        self._brief_successor(event)
        self._events.append((time.monotonic(), event))
        gist: object = event
        if isinstance(event, WorkerReport):
            own = [model.status for model in event.models.values()]
            gist = (own, event.served, {link.receiver for link in event.links})
            if self._has_new_backlog(event):
                self._wake()
        if gist != self._gist:
            self._gist = gist
            self._wake()

    def _has_new_backlog(self, report: WorkerReport) -> bool:
        before = self._backlogged
        self._backlogged = {n for n, model in report.models.items() if model.traffic.backlog_frames}
        return not self._backlogged <= before

    def _brief_successor(self, event: _News) -> None:
        """Not left to `poll`, which may come after the next worker has started."""
        if isinstance(event, RunStuck) and event.timed_model_id:
            old, hung = self._settings, {event.timed_model_id: event.reason}
            if event.is_guest:
                self._settings = replace(old, untimeable_guests=old.untimeable_guests | hung)
            else:
                self._settings = replace(old, untimeable=old.untimeable | hung)
        self._engine_crashes.note(event)
        self._settings = replace(self._settings, engine_crashes=self._engine_crashes.reasons)
        if refusal := self._succession.note(event):
            self._events.append((time.monotonic(), refusal))
        self.child.settings = self._succession.brief(self._settings)

    def _digest(self, event: _News, time_s: float) -> None:
        self._guest_crashes.note(event, time_s)
        match event:
            case WorkerReport():
                self.report, self.reported_s = event, time_s
                self._health.note_report(event, time_s)
                for name in self.models.keys() & event.models.keys():
                    self.models[name].health.note_report(event.models[name], time_s)
            case ModelInService() | ModelRefused() if event.name in self.models:
                self.models[event.name].note(event)
            case Profiled():
                for record in self.models.values():
                    record.note_profile(event)
            case Trying():
                self._crashes.note_trying(event)
            case Survived():
                self._crashes.note_survived(event)
            case RunStuck():
                self._stuck = event.reason
            case int():
                self.report, self.reported_s = WorkerReport(), time_s
                self.restarts += 1
                self._killed_pid = None
                self._crashes.note_death(time_s, explained=self._stuck is not None)
                self._health.note_death(event, time_s, reason=self._stuck)
                self._stuck = None

    def _restart_if_frozen(self, now_s: float) -> None:
        """A worker that is loading a model is silent too, but it uses the CPU or the disk."""
        pid = self.child.pid
        if pid is None or pid == self._killed_pid or now_s - self.reported_s < FROZEN_AFTER_S / 2:
            return
        activity = _activity(pid)
        if activity is None or activity != self._activity:
            self._activity, self._active_s = activity, now_s
        is_frozen = now_s - max(self._active_s, self.reported_s) > FROZEN_AFTER_S
        if is_frozen or now_s - self.reported_s > HUNG_AFTER_S:
            log.warning("the worker is frozen; killing it")
            self._killed_pid = pid
            self.child.kill()


def _activity(pid: int) -> tuple[int, int] | None:
    """A value that stands still only while the process does. None if it has an excuse."""
    # Not psutil, which the guard's thread points at the board's own /proc.
    try:
        state, *fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    except (OSError, ValueError):
        return None
    user_ticks, system_ticks = map(int, fields[10:12])
    return None if state == "D" else (pid, user_ticks + system_ticks)
