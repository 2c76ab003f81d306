"""The control process's view of the built-in source. It passes the results on to MQTT."""

import logging
import threading

import msgspec

from placerd.core.problem import Problem
from placerd.daemon.config.config import Config
from placerd.daemon.mqtt.broker import Broker
from placerd.daemon.mqtt.protocol import Topics
from placerd.pipeline.protocol.source_messages import (
    CameraSettings,
    SourceDropped,
    SourceEvent,
    SourceFailed,
    SourceResult,
    SourceSettings,
)
from placerd.support.child import Child

log = logging.getLogger(__name__)

BROKER_RETRY_S = 0.05
_WAITING = Problem(code="source", message="source.uri waits until the broker takes its results.")


class SourceHandle:
    def __init__(self, uri: str, config: Config, broker: Broker | None) -> None:
        self.problems: tuple[Problem, ...] = ()
        self.frame_counts = {"published": 0, "failed": 0, "dropped": 0, "lost": 0}
        """By outcome, since the daemon started."""
        self._broker = broker
        self._topic = Topics(config.cluster.name).of(config.node.id, "result")
        self._counting = threading.Lock()
        self._dropped = 0
        source = config.source
        settings = SourceSettings(
            uri=uri,
            socket_path=str(config.node.frame_socket),
            max_fps=source.max_fps,
            loop=source.loop,
            watch=source.watch,
            camera=msgspec.convert(source, CameraSettings, from_attributes=True),
        )
        self._read_once = not (source.loop or settings.is_live)
        if broker is None:
            log.warning("there is no mqtt.host, so the results of source.uri are not published")
        self.child = Child(
            "placerd.pipeline.source.source",
            settings=settings,
            event_type=SourceEvent,
            on_event=self._on_event,
        )

    @property
    def up(self) -> bool:
        """Whether frames that go in come out as good results."""
        return not self.problems

    def take_dropped(self) -> int:
        with self._counting:
            dropped, self._dropped = self._dropped, 0
        return dropped

    def _on_event(self, event: SourceEvent) -> None:
        match event:
            case SourceResult():
                if self._broker and not self._publish(self._broker, msgspec.json.encode(event)):
                    self.frame_counts["lost"] += 1
                else:
                    self.frame_counts["failed" if event.error else "published"] += 1
                self.problems = ()
            case SourceDropped():
                with self._counting:
                    self._dropped += event.frames
                self.frame_counts["dropped"] += event.frames
            case SourceFailed():
                self.problems = (Problem(code="source", message=event.error),)

    def _publish(self, broker: Broker, result: bytes) -> bool:
        """Files that are read only once must wait for the broker. The full channel stalls them."""
        while not broker.publish(self._topic, result):
            if not (self._read_once and self.child.rest(BROKER_RETRY_S)):
                return False
            self.problems = (_WAITING,)
        return True
