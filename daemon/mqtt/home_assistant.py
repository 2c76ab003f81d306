"""Describes this node to Home Assistant's MQTT discovery."""

import hashlib
from importlib.metadata import version

import msgspec

from placerd.daemon.config.config import Config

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


def discovery_messages(config: Config) -> dict[str, bytes]:
    """Payloads to publish retained, by topic. An empty one removes an entity."""
    cluster, node = config.cluster.name, config.node.id
    topic = f"placerd/{cluster}/{node}"
    device_id = _device_id(cluster, node)
    shared = {
        "availability_topic": f"{topic}/availability",
        "state_topic": f"{topic}/state",
        "device": {
            "identifiers": [device_id],
            "name": f"placerd {node}",
            "sw_version": version("placerd"),
        },
    }
    messages = {}
    for (component, name), entity in _entities(config, topic).items():
        payload = entity and shared | {"unique_id": f"{device_id}_{name}"} | entity
        messages[f"{_DISCOVERY_PREFIX}/{component}/{device_id}/{name}/config"] = (
            msgspec.json.encode(payload) if payload else b""
        )
    return messages


def _device_id(cluster: str, node: str) -> str:
    """Ids may hold no dots. The digest keeps `a.b` and `a_b` apart once those are replaced."""
    digest = hashlib.sha256(f"{cluster}/{node}".encode()).hexdigest()[:8]
    return f"placerd_{node.replace('.', '_')}_{digest}"


def _entities(config: Config, topic: str) -> dict[tuple[str, str], dict[str, object] | None]:
    """By component and name; None for those that this node has no use for."""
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
            if config.pipeline.model
            else None
        ),
        ("sensor", "result"): _result(topic) if config.source.uri else None,
        # Home Assistant cannot sign a command.
        ("switch", "pause"): _pause(topic) if config.mqtt.commands == "open" else None,
    }


def _measurement(name: str, expression: str, unit: str, **extra: str) -> dict[str, object]:
    return {
        "name": name,
        "value_template": f"{{{{ {expression} }}}}",
        "unit_of_measurement": unit,
        "state_class": "measurement",
        "suggested_display_precision": 1,
        **extra,
    }


def _result(topic: str) -> dict[str, object]:
    return {
        "name": "Latest result",
        "state_topic": f"{topic}/result",
        "value_template": _RESULT_TEMPLATE,
    }


def _pause(topic: str) -> dict[str, object]:
    return {
        "name": "Pause",
        "command_topic": f"{topic}/command",
        "payload_on": "pause",
        "payload_off": "resume",
        "value_template": "{{ 'pause' if value_json.paused else 'resume' }}",
    }
