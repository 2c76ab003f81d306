"""The control process's view of a source: it keeps the source's process going, and hears it."""

import collections
import copy
import threading
import time

import msgspec
from msgspec.structs import replace

from placerd.core.problem import Problem
from placerd.daemon.children.source_activity import SourceActivity, SourceDeath
from placerd.daemon.children.source_health import SourceHealth, naming
from placerd.daemon.children.source_publisher import SourcePublisher
from placerd.daemon.children.watch_journal import WatchJournal, journal_path
from placerd.daemon.config.config import Config
from placerd.daemon.config.sources import NamedSource
from placerd.daemon.mqtt.broker import Broker
from placerd.pipeline.protocol.preview_messages import preview_socket
from placerd.pipeline.protocol.source_messages import (
    CameraSettings,
    SourceAlive,
    SourceDropped,
    SourceEvent,
    SourceFailed,
    SourceFinished,
    SourceForgot,
    SourceResult,
    SourceScene,
    SourceSettings,
    SourceStep,
    SourceStill,
)
from placerd.pipeline.protocol.source_progress import SourceProgress
from placerd.support.child import Child
from placerd.support.periodic import Periodic

TICK_S = 0.5
# A frame that may only have been under way when something else killed the source gets this many.
MAX_STRIKES = 3

_RETRY_FIX = "Check the source's keys in the config, and what they name. placerd keeps trying."
_COUNT_FIX = "Mend source.count."


class SourceHandle:
    """Anyone may set `source` and `stopped`. They take effect at `update`.

    That, like `open`, `close` and `remove`, can take seconds, and is for one thread at a time.
    """

    def __init__(self, source: NamedSource, config: Config, broker: Broker | None) -> None:
        self.source = source
        self.stopped = False
        self.turn_s = 0.0
        """The time from one of its model's frames to the next, at best. Anyone may set it."""
        self.child: Child | None = None
        self.scene = SourceScene()
        self._config = config
        self._settings = _settings_for(source, config)
        self._publisher = SourcePublisher(self._settings, config, broker)
        self.frame_counts = self._publisher.frame_counts
        self._taken_dropped = 0

        # Guards what follows, which the child's thread and the timer share.
        self._lock = threading.RLock()
        self._running = source
        self._progress = SourceProgress()
        self._journal: WatchJournal | None = None
        self._health = SourceHealth()
        self._strikes: collections.Counter[bytes] = collections.Counter()
        # Steps are timed by ticks in which the source could be heard. So it is not blamed for
        # time in which it waited for the broker, or in which this process stood still.
        self._listened_s = 0.0
        self._is_held_up = False
        self._activity = SourceActivity(source.keys.max_task_s, self._listened_s)
        self._timer = Periodic("source", TICK_S, self._tick)

    def open(self) -> None:
        self._begin_anew()
        self.update()
        self._timer.start()
        self._publisher.start()

    def update(self) -> None:
        """Have a process with the wanted keys, or none. Files go on where the last one stopped."""
        source, stopped = self.source, self.stopped
        if stopped or source != self._running:
            self._end_process()
        if source != self._running:
            self._adopt(source)
        if not (stopped or self.child):
            self._start_process()
        self._show()

    def close(self, *, clear_topics: bool = False) -> None:
        self._timer.stop()
        self._end_process()
        self._show()
        self._publisher.stop(clear_topics=clear_topics)
        if self._journal:
            self._journal.flush()

    def remove(self) -> None:
        self.close(clear_topics=True)

    @property
    def problems(self) -> tuple[Problem, ...]:
        """Each names this source, unless it is the config's `source`."""
        with self._lock:
            problems = list(dict.fromkeys(self._health.problems(time.monotonic()).values()))
        if fault := self.scene.count_fault:
            problems.append(Problem(code="count", message=f"No count: {fault}.", fix=_COUNT_FIX))
        return tuple(naming(self.source.name, problem) for problem in problems)

    @property
    def up(self) -> bool:
        """Whether frames that go in come out as good results, if only slowly."""
        with self._lock:
            troubles = self._health.problems(time.monotonic()).keys()
            return self._health.has_begun and troubles <= {"slow_broker"}

    def take_dropped(self) -> int:
        """The frames that a live source has dropped since the last call."""
        before, self._taken_dropped = self._taken_dropped, self.frame_counts["dropped"]
        return self._taken_dropped - before

    def _adopt(self, source: NamedSource) -> None:
        with self._lock:
            old, new = self._settings, _settings_for(source, self._config)
            self._running, self._settings = source, new
            self._publisher.configure(new)
            counts = {label: n for label, n in self.scene.counts.items() if label in new.count}
            self.scene = SourceScene(counts=counts)
        if (old.uri, old.loop, old.watch) != (new.uri, new.loop, new.watch):
            self._begin_anew()

    def _begin_anew(self) -> None:
        """Read from the start, except for the files that a watch has already had results for."""
        settings, journal = self._settings, None
        progress = SourceProgress(next_frame=self._progress.next_frame)
        if self._journal:
            self._journal.flush()
        if settings.is_watched:
            journal = WatchJournal(journal_path(self._config.node.state_dir, settings.name))
            progress.watched += journal.load()
        with self._lock:
            self._progress, self._journal = progress, journal
            self._strikes.clear()

    def _start_process(self) -> None:
        with self._lock:
            self._activity = SourceActivity(self._running.keys.max_task_s, self._listened_s)
            child = self.child = Child(
                "placerd.pipeline.source.source",
                settings=self._settings,
                event_type=SourceEvent,
                on_event=self._on_event,
                on_exit=self._on_exit,
            )
            child.order(copy.deepcopy(self._progress))
        child.start()

    def _end_process(self) -> None:
        if self.child:
            self.child.stop()
        with self._lock:
            self._count_abandoned("dropped")
            self.child, self._health = None, SourceHealth()
            self._forget_motion()

    def _forget_motion(self) -> None:
        self.scene = SourceScene(self.scene.motion and False, self.scene.counts)

    def _show(self) -> None:
        with self._lock:
            self._publisher.show(self.scene, is_up=self.up)

    def _on_event(self, event: SourceEvent) -> None:
        if isinstance(event, SourceResult):
            self._wait_for_broker()
        with self._lock:
            had_begun = self._health.has_begun
            self._hear(event, time.monotonic())
            if isinstance(event, SourceScene) or self._health.has_begun != had_begun:
                self._show()

    def _hear(self, event: SourceEvent, now_s: float) -> None:
        activity, health = self._activity, self._health
        activity.note_event(self._listened_s)
        match event:
            case SourceStep():
                self._note_step(event, now_s)
            case SourceResult():
                self._publish(event, activity.task_mark, now_s)
                activity.note_result(self._listened_s)
            case SourceAlive(camera_hangs=True):
                activity.note_camera_hang()
            case SourceDropped():
                self._publisher.count("dropped", event.frames)
            case SourceStill():
                self._note_still(event.mark)
            case SourceScene():
                # A new process has no counts until its first result, and the old ones stand.
                is_new = not (event.counts or event.count_fault)
                self.scene = replace(event, counts=self.scene.counts) if is_new else event
            case SourceFailed():
                self._count_abandoned("failed")
                message = f"{event.error.rstrip('.')}."
                problem = Problem(code="source", message=message, fix=event.fix or _RETRY_FIX)
                health.note("failure", problem, now_s)
            case SourceForgot() if self._journal:
                self._progress.forget(event.marks)
                self._journal.remove(event.marks)
            case SourceFinished():
                self._progress.finished = True
                activity.note_stop()
                health.note_finished(now_s)

    def _wait_for_broker(self) -> None:
        """Hold files up: once the channel is full, the source stalls. Not one that is stopping."""
        child = self.child
        while child and child.rest(0) and not self._publisher.wait_for_room(TICK_S / 2):
            self._is_held_up = True
        self._is_held_up = False

    def _publish(self, result: SourceResult, mark: bytes, now_s: float) -> None:
        self._progress.note_result(result.frame, mark, watched=self._settings.is_watched)
        self._strikes.pop(mark, None)
        self._health.note_result(result.error, now_s)
        if self.child and result.error is None:
            self.child.note_healthy()
        journal = self._journal
        self._publisher.publish(result, lambda: journal.add(mark) if journal else None)

    def _note_step(self, step: SourceStep, now_s: float) -> None:
        self._activity.note_step(step, self._listened_s)
        if step.kind == "idle":
            self._health.note_idle(now_s)

    def _note_still(self, mark: bytes) -> None:
        self._activity.note_still()
        self._publisher.count("still")
        if mark:
            self._progress.note_done(mark, watched=self._settings.is_watched)
            if self._journal:
                self._journal.add(mark)

    def _count_abandoned(self, outcome: str) -> None:
        """Files that were with the model are read again, but a live source's frames are gone."""
        if self._settings.is_live:
            self._publisher.count(outcome, self._activity.pending)
        self._activity.note_stop()

    def _on_exit(self, status: int) -> None:
        now_s = time.monotonic()
        with self._lock:
            death = self._activity.death(status)
            self._health.note("death", death.problem, now_s)
            self._blame(death, now_s)
            self._count_abandoned("failed")
            self._forget_motion()
            self._activity = SourceActivity(self._running.keys.max_task_s, self._listened_s)
            self._progress.crashed = True
            if self.child:
                self.child.order(copy.deepcopy(self._progress))

    def _blame(self, death: SourceDeath, now_s: float) -> None:
        step = death.suspect
        if step is None:
            return
        if self._settings.is_live:
            if step.kind == "task":
                result = SourceResult(
                    source=self._settings.name,
                    model=self._settings.model,
                    frame=self._progress.next_frame,
                    time=time.time(),
                    error=death.error,
                )
                self._publish(result, b"", now_s)
                self._activity.note_result(self._listened_s)
            return
        self._strikes[step.mark] += step.alone
        if death.certain or self._strikes[step.mark] >= MAX_STRIKES:
            self._progress.deadly[step.mark] = death.error

    def _tick(self, now_s: float) -> None:
        with self._lock:
            if self.child and self.child.pid and not self._is_held_up:
                self._listened_s += TICK_S
            self._activity.note_turn(self.turn_s, self._listened_s)
            self._health.note("delay", self._activity.delay(self._listened_s), now_s)
            if self.child and self._activity.must_end(self._listened_s):
                self.child.kill()
            for trouble, problem in self._publisher.check().items():
                self._health.note(trouble, problem, now_s)
            self._show()
        if self._journal:
            self._journal.flush()


def _settings_for(source: NamedSource, config: Config) -> SourceSettings:
    keys, preview = source.keys, preview_socket(config.node.runtime_dir, source.name)
    return SourceSettings(
        uri=source.uri,
        socket_path=str(config.node.frame_socket),
        name=source.name,
        model=source.model,
        preview_socket=str(preview) if config.http.listen else None,
        max_fps=keys.max_fps,
        loop=keys.loop,
        watch=keys.watch,
        motion=keys.motion,
        motion_hold_s=keys.motion_hold_s,
        count=keys.count,
        limits=source.limits,
        camera=msgspec.convert(keys, CameraSettings, from_attributes=True),
    )
