"""The control process's view of a source: it keeps the source going, and publishes its results."""

import collections
import copy
import functools
import logging
import threading
import time
from urllib.parse import quote

import msgspec

from placerd.core.problem import Problem
from placerd.daemon.children.source_activity import SourceActivity, SourceDeath
from placerd.daemon.children.source_health import SourceHealth
from placerd.daemon.children.watch_journal import WatchJournal
from placerd.daemon.config.config import Config
from placerd.daemon.mqtt.broker import Broker
from placerd.daemon.mqtt.protocol import Topics
from placerd.daemon.mqtt.result_queue import ResultQueue
from placerd.pipeline.protocol.source_messages import (
    CameraSettings,
    SourceAlive,
    SourceDropped,
    SourceEvent,
    SourceFailed,
    SourceFinished,
    SourceForgot,
    SourceResult,
    SourceSettings,
    SourceStep,
)
from placerd.pipeline.protocol.source_progress import SourceProgress
from placerd.support.child import Child
from placerd.support.periodic import Periodic

log = logging.getLogger(__name__)

TICK_S = 0.5
# Results that wait longer than this have a slow broker, or one that is as good as away.
SLOW_BROKER_S = 0.5
STUCK_BROKER_S = 60.0
# A frame that may only have been under way when something else killed the source gets this many.
MAX_STRIKES = 3

_RETRY_FIX = "Check the config's source section, and what it names. placerd keeps trying."
_LINK_FIX = "Lower source.max_fps, make the results smaller, or mend the link to the broker."
_NO_BROKER = Problem(
    code="source",
    message="source.uri waits until the broker takes its results.",
    fix="Check that the broker runs, and that it takes one more connection from this node.",
)
_SLOW_BROKER = Problem(
    code="source", message="The source waits for a slow broker to take its results.", fix=_LINK_FIX
)
_LOSS = Problem(
    code="source",
    message="Results of the source are lost: the broker is away, too slow, or refuses their size.",
    fix=_LINK_FIX,
)


class SourceHandle:
    """Its state belongs to one source, which `name` tells from the node's others."""

    def __init__(
        self, uri: str, config: Config, broker: Broker | None, *, name: str = "default"
    ) -> None:
        source = config.source
        settings = self._settings = SourceSettings(
            uri=uri,
            socket_path=str(config.node.frame_socket),
            max_fps=source.max_fps,
            loop=source.loop,
            watch=source.watch,
            camera=msgspec.convert(source, CameraSettings, from_attributes=True),
        )
        self.frame_counts = {"published": 0, "failed": 0, "dropped": 0, "lost": 0}
        """By outcome, since the daemon started. Each frame is counted once."""
        self._counting = threading.Lock()
        self._taken_dropped = self._noted_lost = 0

        self._read_once = not (settings.loop or settings.is_live)
        self._results = None
        if broker:
            topic = Topics(config.cluster.name).of(config.node.id, "result")
            self._results = ResultQueue(broker, topic, name=name, reliable=self._read_once)
        else:
            log.warning("there is no mqtt.host, so the results of source.uri are not published")

        self._progress = SourceProgress()
        self._journal = None
        if settings.is_watched:
            file_name = f"{quote(name, safe='')}.watched"
            self._journal = WatchJournal(config.node.state_dir / "sources" / file_name)
            self._progress.watched += self._journal.load()

        # Guards what follows, which the child's thread and the timer share.
        self._lock = threading.Lock()
        self._health = SourceHealth()
        self._strikes: collections.Counter[bytes] = collections.Counter()
        self._max_task_s = source.max_task_s
        # Steps are timed by ticks in which the source could be heard. So it is not blamed for
        # time in which it waited for the broker, or in which this process stood still.
        self._listened_s = 0.0
        self._is_held_up = False
        self._activity = SourceActivity(self._max_task_s, self._listened_s)
        self._timer = Periodic("source", TICK_S, self._tick)
        self.child = Child(
            "placerd.pipeline.source.source",
            settings=settings,
            event_type=SourceEvent,
            on_event=self._on_event,
            on_exit=self._on_exit,
        )
        self.child.order(copy.deepcopy(self._progress))

    def start(self) -> None:
        if self._results:
            self._results.start()
        self.child.start()
        self._timer.start()

    def stop(self) -> None:
        self._timer.stop()
        self.child.stop()
        if self._results:
            self._results.stop()
        if self._journal:
            self._journal.flush()

    @property
    def problems(self) -> tuple[Problem, ...]:
        with self._lock:
            return tuple(dict.fromkeys(self._health.problems(time.monotonic()).values()))

    @property
    def up(self) -> bool:
        """Whether frames that go in come out as good results, if only slowly."""
        return set(self.problems) <= {_SLOW_BROKER}

    def take_dropped(self) -> int:
        """The frames that a live source has dropped since the last call."""
        before, self._taken_dropped = self._taken_dropped, self.frame_counts["dropped"]
        return self._taken_dropped - before

    def _count(self, outcome: str, frames: int = 1) -> None:
        with self._counting:
            self.frame_counts[outcome] += frames

    def _on_event(self, event: SourceEvent) -> None:
        if isinstance(event, SourceResult) and not self._wait_for_broker():
            return
        with self._lock:
            self._hear(event, time.monotonic())

    def _hear(self, event: SourceEvent, now_s: float) -> None:
        activity, health = self._activity, self._health
        activity.note_event(self._listened_s)
        match event:
            case SourceStep():
                activity.note_step(event, self._listened_s)
                if event.kind == "idle":
                    health.note_idle(now_s)
            case SourceResult():
                self._publish(event, activity.task_mark, now_s)
                activity.note_result(self._listened_s)
            case SourceAlive(camera_hangs=True):
                activity.note_camera_hang()
            case SourceDropped():
                self._count("dropped", event.frames)
            case SourceFailed():
                self._count_abandoned()
                problem = Problem(code="source", message=event.error, fix=event.fix or _RETRY_FIX)
                health.note("failure", problem, now_s)
            case SourceForgot() if self._journal:
                self._progress.forget(event.marks)
                self._journal.remove(event.marks)
            case SourceFinished():
                self._progress.finished = True
                activity.note_stop()
                health.note_finished(now_s)

    def _wait_for_broker(self) -> bool:
        """Hold files up: once the channel is full, the source stalls. False if it is stopping."""
        if self._results is None or self._settings.is_live:
            return True
        try:
            while not self._results.wait_for_room(TICK_S / 2):
                self._is_held_up = True
                if not self.child.rest(0):
                    return False
        finally:
            self._is_held_up = False
        return True

    def _publish(self, result: SourceResult, mark: bytes, now_s: float) -> None:
        self._progress.note_result(result.frame, mark, watched=self._settings.is_watched)
        self._strikes.pop(mark, None)
        self._health.note_result(result.error, now_s)
        if result.error is None:
            self.child.note_healthy()
        on_done = functools.partial(self._on_done, "failed" if result.error else "published", mark)
        if self._results is None:
            on_done(True)
            return
        self._results.put(msgspec.json.encode(result), on_done)
        self._drop_stale(self._results)

    def _drop_stale(self, results: ResultQueue) -> None:
        if self._settings.is_live or (self._settings.loop and not results.connected):
            results.drop_stale()

    def _on_done(self, outcome: str, mark: bytes, delivered: bool) -> None:
        self._count(outcome if delivered else "lost")
        if delivered and self._journal:
            self._journal.add(mark)

    def _count_abandoned(self) -> None:
        """Files that were with the model are read again, but a live source's frames are gone."""
        if self._settings.is_live:
            self._count("failed", self._activity.pending)
        self._activity.note_stop()

    def _on_exit(self, status: int) -> None:
        now_s = time.monotonic()
        with self._lock:
            death = self._activity.death(status)
            self._health.note("death", death.problem, now_s)
            self._blame(death, now_s)
            self._count_abandoned()
            self._activity = SourceActivity(self._max_task_s, self._listened_s)
            self._progress.crashed = True
            self.child.order(copy.deepcopy(self._progress))

    def _blame(self, death: SourceDeath, now_s: float) -> None:
        step = death.suspect
        if step is None:
            return
        if self._settings.is_live:
            if step.kind == "task":
                frame = self._progress.next_frame
                self._publish(
                    SourceResult(frame=frame, time=time.time(), error=death.error), b"", now_s
                )
                self._activity.note_result(self._listened_s)
            return
        self._strikes[step.mark] += step.alone
        if death.certain or self._strikes[step.mark] >= MAX_STRIKES:
            self._progress.deadly[step.mark] = death.error

    def _tick(self, now_s: float) -> None:
        with self._lock:
            if self.child.pid and not self._is_held_up:
                self._listened_s += TICK_S
            self._health.note("delay", self._activity.delay(self._listened_s), now_s)
            if self._activity.must_end(self._listened_s):
                self.child.kill()
            if self._results:
                self._check_broker(self._results, now_s)
        if self._journal:
            self._journal.flush()

    def _check_broker(self, results: ResultQueue, now_s: float) -> None:
        self._drop_stale(results)
        lost_before, self._noted_lost = self._noted_lost, self.frame_counts["lost"]
        self._health.note("loss", _LOSS if self._noted_lost > lost_before else None, now_s)
        is_waiting = results.delay_s > SLOW_BROKER_S and not self._settings.is_live
        is_away = not results.connected or results.delay_s > STUCK_BROKER_S
        self._health.note("no_broker", _NO_BROKER if is_waiting and is_away else None, now_s)
        self._health.note(
            "slow_broker", _SLOW_BROKER if is_waiting and not is_away else None, now_s
        )
