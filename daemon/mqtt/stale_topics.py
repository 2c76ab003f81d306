"""Clears the retained topics of sources, motion checks and labels that the config no longer has.

A reload clears them as it goes. This finds those that were removed while the daemon was stopped or
the broker away, since the broker replays all that it retains to each new connection.
"""

from collections.abc import Callable
from urllib.parse import unquote

from placerd.daemon.config.config import Config
from placerd.daemon.config.sources import sources_of
from placerd.daemon.mqtt.broker import Broker, MqttMessage
from placerd.daemon.mqtt.home_assistant import stale_discovery_topics
from placerd.daemon.mqtt.protocol import Topics
from placerd.daemon.mqtt.source_topics import SourceTopics


def clear_stale_topics(broker: Broker, current_config: Callable[[], Config]) -> None:
    """Call before connecting."""
    at_start = current_config()
    root = Topics(at_start.cluster.name).of(at_start.node.id, "source/")

    def check(message: MqttMessage) -> None:
        if not message.replayed:
            return
        config = current_config()
        name, _, leaf = message.topic.removeprefix(root).partition("/")
        if message.topic in _topics_in_use(config, name):
            return
        if config.mqtt.home_assistant:
            label = unquote(leaf.removeprefix("count/")) if leaf.startswith("count/") else None
            for topic in stale_discovery_topics(config, name, label):
                broker.clear(topic)
        broker.clear(message.topic)

    for leaf in ("availability", "motion", "count/+"):
        broker.subscribe(f"{root}+/{leaf}", check)


def _topics_in_use(config: Config, name: str) -> set[str]:
    if (source := sources_of(config).get(name)) is None:
        return set()
    topics = SourceTopics(config, name)
    motion = [topics.motion] if source.keys.motion else []
    return {topics.availability, *motion, *map(topics.count, source.keys.count)}
