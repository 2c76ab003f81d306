"""The control process's view of the built-in source. It passes the results on to MQTT."""

import logging
import threading

import msgspec

from placerd.core.problem import Problem
from placerd.core.profile import ModelProfile
from placerd.daemon.config.config import Config, SourceConfig
from placerd.daemon.mqtt.broker import Broker
from placerd.daemon.mqtt.protocol import Topics
from placerd.pipeline.protocol import source_messages
from placerd.pipeline.protocol.messages import Preprocessing
from placerd.pipeline.protocol.source_messages import (
    SourceDropped,
    SourceEvent,
    SourceFailed,
    SourceOrders,
    SourceResult,
    SourceSettings,
)
from placerd.support.child import Child

log = logging.getLogger(__name__)

BROKER_RETRY_S = 0.05
_WAITING = Problem(code="source", message="source.uri waits until the broker takes its results.")


def preprocessing_for(source: SourceConfig) -> Preprocessing:
    return source_messages.preprocessing_for(
        source.task,
        resize=source.resize,
        mean=source.mean,
        std=source.std,
        channel_order=source.channel_order,
    )


class SourceHandle:
    def __init__(self, uri: str, config: Config, broker: Broker | None) -> None:
        self.problems: tuple[Problem, ...] = ()
        self._broker = broker
        self._topic = Topics(config.cluster.name).of(config.node.id, "result")
        self._counting = threading.Lock()
        self._dropped = 0
        source = config.source
        settings = SourceSettings(
            uri=uri,
            socket_path=str(config.node.frame_socket),
            task=source.task,
            max_fps=source.max_fps,
            loop=source.loop,
            labels=str(source.labels) if source.labels else None,
            top_k=source.top_k,
            min_score=source.min_score,
            max_overlap=source.max_overlap,
            preprocessing=preprocessing_for(source),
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

    def feed(self, profile: ModelProfile) -> None:
        """Let the source begin, now that the model's input is known."""
        self.child.order(SourceOrders(picture_size=profile.picture_size))

    def take_dropped(self) -> int:
        with self._counting:
            dropped, self._dropped = self._dropped, 0
        return dropped

    def _on_event(self, event: SourceEvent) -> None:
        match event:
            case SourceResult():
                if self._broker:
                    self._publish(self._broker, msgspec.json.encode(event))
                self.problems = ()
            case SourceDropped():
                with self._counting:
                    self._dropped += event.frames
            case SourceFailed():
                self.problems = (Problem(code="source", message=event.error),)

    def _publish(self, broker: Broker, result: bytes) -> None:
        """Files that are read only once must wait for the broker. The full channel stalls them."""
        while not broker.publish(self._topic, result):
            if not (self._read_once and self.child.rest(BROKER_RETRY_S)):
                return
            self.problems = (_WAITING,)
