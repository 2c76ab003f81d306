"""Describes this node and its sources to Home Assistant's MQTT discovery."""

import hashlib
import json
import re
from importlib.metadata import version

import msgspec

from placerd.core.names import DEFAULT_NAME
from placerd.daemon.config.config import Config, SourceConfig
from placerd.daemon.config.models import models_of
from placerd.daemon.config.sources import NamedSource, sources_of
from placerd.daemon.mqtt.broker import Broker
from placerd.daemon.mqtt.source_topics import SourceTopics

_DISCOVERY_PREFIX = "homeassistant"

# The built-in tasks list their findings best first; a user's own may return anything. Home
# Assistant refuses a state of over 255 characters.
_RESULT_TEMPLATE = (
    "{% set result = value_json.result %}"
    "{% if result == [] %}nothing"
    "{% elif result is sequence and result[0] is mapping and 'label' in result[0] %}"
    "{{ (result[0].label | string)[:255] }}"
    "{% else %}{{ (result | string)[:255] }}{% endif %}"
)

_Entities = dict[tuple[str, str], dict[str, object] | None]
"""By component and name; None for those that there is no use for."""


class Discovery:
    """Keeps the broker's announcements in step with the config."""

    def __init__(self, broker: Broker) -> None:
        self._broker = broker
        self._topics: set[str] = set()

    def announce(self, config: Config) -> None:
        messages = discovery_messages(config)
        for topic, payload in (dict.fromkeys(self._topics, b"") | messages).items():
            self._broker.keep(topic, payload)
        self._topics = set(messages)


def discovery_messages(config: Config) -> dict[str, bytes]:
    """Payloads to publish retained, by topic. An empty one removes an entity."""
    cluster, node = config.cluster.name, config.node.id
    topic, node_id = f"placerd/{cluster}/{node}", _device_id(cluster, node)
    shared: dict[str, object] = {
        "availability_topic": f"{topic}/availability",
        "state_topic": f"{topic}/state",
        "device": {
            "identifiers": [node_id],
            "name": f"placerd {node}",
            "sw_version": version("placerd"),
        },
    }
    messages = _messages(node_id, shared, _entities(config, topic))
    for name, source in sources_of(config).items():
        source_id = _source_id(node_id, name)
        device = {
            "identifiers": [source_id],
            "name": f"placerd {node} source" if name == DEFAULT_NAME else name,
            "via_device": node_id,
        }
        entities = _source_entities(config, source, topic)
        messages |= _messages(source_id, {"device": device}, entities)
    return messages


def stale_discovery_topics(config: Config, name: str, label: str | None) -> set[str]:
    """Those that a source which counted `label` had, and that this config has no use for."""
    keys = SourceConfig(count=(label,) if label else ())
    entities = _source_entities(config, NamedSource(name=name, uri="", model="", keys=keys), "")
    source_id = _source_id(_device_id(config.cluster.name, config.node.id), name)
    return _messages(source_id, {}, entities).keys() - discovery_messages(config).keys()


def _messages(device_id: str, shared: dict[str, object], entities: _Entities) -> dict[str, bytes]:
    messages = {}
    for (component, name), entity in entities.items():
        payload = entity and shared | {"unique_id": f"{device_id}_{name}"} | entity
        messages[f"{_DISCOVERY_PREFIX}/{component}/{device_id}/{name}/config"] = (
            msgspec.json.encode(payload) if payload else b""
        )
    return messages


def _plain_id(text: str) -> str:
    """Ids hold only ASCII letters, digits and underscores. The digest keeps them apart."""
    digest = hashlib.sha256(text.encode()).hexdigest()[:8]
    return f"{re.sub('[^A-Za-z0-9]+', '_', text)[:32]}_{digest}"


def _source_id(node_id: str, name: str) -> str:
    return f"{node_id}_{_plain_id(name)}"


def _device_id(cluster: str, node: str) -> str:
    """Ids may hold no dots. The digest keeps `a.b` and `a_b` apart once those are replaced."""
    digest = hashlib.sha256(f"{cluster}/{node}".encode()).hexdigest()[:8]
    return f"placerd_{node.replace('.', '_')}_{digest}"


def _entities(config: Config, topic: str) -> _Entities:
    clocks = "value_json.frequency_domains | map(attribute='actual_mhz') | select"
    return {
        ("sensor", "temperature"): _measurement(
            "Temperature", "value_json.temperature_c", "°C", device_class="temperature"
        ),
        ("sensor", "clock"): _measurement(
            "Clock", f"{clocks} | max | default(none)", "MHz", device_class="frequency"
        ),
        ("sensor", "fps"): (
            _measurement("Frame rate", "value_json.frames.fps", "frames/s")
            if models_of(config)
            else None
        ),
        ("sensor", "result"): (
            _result(topic, DEFAULT_NAME) if DEFAULT_NAME in sources_of(config) else None
        ),
        # Home Assistant cannot sign a command.
        ("switch", "pause"): _pause(topic) if config.mqtt.commands == "open" else None,
    }


def _source_entities(config: Config, source: NamedSource, node_topic: str) -> _Entities:
    topics, node_online = SourceTopics(config, source.name), f"{node_topic}/availability"
    with_node: dict[str, object] = {"availability_topic": node_online}
    with_source: dict[str, object] = {
        "availability": [{"topic": node_online}, {"topic": topics.availability}],
        "availability_mode": "all",
    }
    working = {
        "name": "Working",
        "device_class": "connectivity",
        "state_topic": topics.availability,
        "payload_on": "online",
        "payload_off": "offline",
    }
    motion = {"name": "Motion", "device_class": "motion", "state_topic": topics.motion}
    entities: _Entities = {
        ("binary_sensor", "working"): with_node | working,
        ("binary_sensor", "motion"): with_source | motion if source.keys.motion else None,
        ("switch", "running"): (
            with_node | _running(node_topic, source.name)
            if config.mqtt.commands == "open"
            else None
        ),
    }
    # That of `default` has been an entity of the node since 0.1.0.
    if source.name != DEFAULT_NAME:
        entities["sensor", "result"] = with_source | _result(node_topic, source.name)
    for label in source.keys.count:
        name, counted = label[0].upper() + label[1:], {"state_topic": topics.count(label)}
        number = {"name": f"{name} count", "state_class": "measurement"}
        presence = {
            "name": name,
            "device_class": "occupancy",
            "value_template": "{{ 'ON' if value | int(0) > 0 else 'OFF' }}",
        }
        entities["sensor", f"count_{_plain_id(label)}"] = with_source | counted | number
        entities["binary_sensor", f"seen_{_plain_id(label)}"] = with_source | counted | presence
    return entities


def _measurement(name: str, expression: str, unit: str, **extra: str) -> dict[str, object]:
    return {
        "name": name,
        "value_template": f"{{{{ {expression} }}}}",
        "unit_of_measurement": unit,
        "state_class": "measurement",
        "suggested_display_precision": 1,
        **extra,
    }


def _result(topic: str, source: str) -> dict[str, object]:
    """All sources share the topic, so another's result leaves the state as it is."""
    other = f"{{% if value_json.source != {_literal(source)} %}}{{{{ this.state }}}}"
    return {
        "name": "Latest result",
        "state_topic": f"{topic}/result",
        "value_template": other + "{% else %}" + _RESULT_TEMPLATE + "{% endif %}",
    }


def _pause(topic: str) -> dict[str, object]:
    return {
        "name": "Pause",
        "command_topic": f"{topic}/command",
        "payload_on": "pause",
        "payload_off": "resume",
        "value_template": "{{ 'pause' if value_json.paused else 'resume' }}",
    }


def _running(topic: str, source: str) -> dict[str, object]:
    stopped = f"value_json.sources.get({_literal(source)}, {{}}).stopped"
    return {
        "name": "Running",
        "state_topic": f"{topic}/state",
        "value_template": f"{{{{ 'OFF' if {stopped} else 'ON' }}}}",
        "state_on": "ON",
        "state_off": "OFF",
        "command_topic": f"{topic}/command",
        "payload_on": json.dumps({"command": "start", "source": source}),
        "payload_off": json.dumps({"command": "stop", "source": source}),
    }


def _literal(text: str) -> str:
    """As a string in a template, where nothing in it is run."""
    return json.dumps(text, ensure_ascii=False)
