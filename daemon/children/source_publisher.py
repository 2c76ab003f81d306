"""Publishes what one source finds, and counts what became of its frames."""

import logging
import threading
from collections.abc import Callable

import msgspec

from placerd.core.problem import Problem
from placerd.daemon.children.source_health import Trouble
from placerd.daemon.config.config import Config
from placerd.daemon.mqtt.broker import Broker
from placerd.daemon.mqtt.protocol import Topics
from placerd.daemon.mqtt.result_queue import ResultQueue
from placerd.daemon.mqtt.source_topics import SourceTopics
from placerd.pipeline.protocol.source_messages import SourceResult, SourceScene, SourceSettings

log = logging.getLogger(__name__)

OUTCOMES = ("published", "failed", "dropped", "lost", "still")
# Results that wait longer than this have a slow broker, or one that is as good as away.
SLOW_BROKER_S = 0.5
STUCK_BROKER_S = 60.0

_LINK_FIX = "Lower source.max_fps, make the results smaller, or mend the link to the broker."
_NO_BROKER = Problem(
    code="source",
    message="source.uri waits until the broker takes its results.",
    fix="Check that the broker runs, and that it takes one more connection for each source.",
)
_SLOW_BROKER = Problem(
    code="source", message="The source waits for a slow broker to take its results.", fix=_LINK_FIX
)
_LOSS = Problem(
    code="source",
    message="Results of the source are lost: the broker is away, too slow, or refuses their size.",
    fix=_LINK_FIX,
)


class SourcePublisher:
    """Without a broker, it only counts."""

    def __init__(self, settings: SourceSettings, config: Config, broker: Broker | None) -> None:
        self.frame_counts = dict.fromkeys(OUTCOMES, 0)
        """By outcome. Each frame is counted once."""
        self._counting = threading.Lock()
        self._noted_lost = 0
        name = settings.name
        self._topics = SourceTopics(config, name)
        self._queue = None
        if broker:
            topic = Topics(config.cluster.name).of(config.node.id, "result")
            will_topic = self._topics.availability
            self._queue = ResultQueue(broker, topic, name=name, will_topic=will_topic)
        else:
            log.warning("there is no mqtt.host, so the source %s publishes nothing", name)
        self.configure(settings)

    def configure(self, settings: SourceSettings) -> None:
        self._settings = settings
        if self._queue:
            self._queue.reliable = not (settings.loop or settings.is_live)

    def start(self) -> None:
        if self._queue:
            self._queue.start()

    def stop(self, *, clear_topics: bool) -> None:
        if self._queue:
            if clear_topics:
                self._queue.retain({})
            self._queue.stop()

    def count(self, outcome: str, frames: int = 1) -> None:
        with self._counting:
            self.frame_counts[outcome] += frames

    def wait_for_room(self, timeout_s: float) -> bool:
        """A live source never waits."""
        return not self._queue or self._settings.is_live or self._queue.wait_for_room(timeout_s)

    def publish(self, result: SourceResult, on_delivered: Callable[[], None]) -> None:
        """`on_delivered` is called on any thread, and must be quick."""
        outcome = "failed" if result.error else "published"

        def on_done(delivered: bool) -> None:
            self.count(outcome if delivered else "lost")
            if delivered:
                on_delivered()

        if self._queue:
            self._queue.put(msgspec.json.encode(result), on_done)
            self._drop_stale(self._queue)
        else:
            on_done(True)

    def show(self, scene: SourceScene, *, is_up: bool) -> None:
        if self._queue:
            payloads = self._topics.payloads(is_up=is_up, motion=scene.motion, counts=scene.counts)
            if is_up and scene.count_fault:
                # An earlier run, with another model, may have left a count for a missing label.
                cleared = dict.fromkeys(map(self._topics.count, self._settings.count), b"")
                payloads = cleared | payloads
            self._queue.retain(payloads)

    def check(self) -> dict[Trouble, Problem | None]:
        """How the broker has fared since the last call. Call regularly."""
        if not (queue := self._queue):
            return {}
        self._drop_stale(queue)
        lost_before, self._noted_lost = self._noted_lost, self.frame_counts["lost"]
        is_waiting = queue.delay_s > SLOW_BROKER_S and not self._settings.is_live
        is_away = not queue.connected or queue.delay_s > STUCK_BROKER_S
        return {
            "loss": _LOSS if self._noted_lost > lost_before else None,
            "no_broker": _NO_BROKER if is_waiting and is_away else None,
            "slow_broker": _SLOW_BROKER if is_waiting and not is_away else None,
        }

    def _drop_stale(self, queue: ResultQueue) -> None:
        if self._settings.is_live or (self._settings.loop and not queue.connected):
            queue.drop_stale()
