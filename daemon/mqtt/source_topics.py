"""The retained topics of one source: its availability, its motion and its counts."""

import re
from collections.abc import Mapping
from urllib.parse import quote

from placerd.daemon.config.config import Config
from placerd.daemon.mqtt.protocol import Topics

# A lone % stays as it is, since it cannot be taken for the start of a code.
_RESERVED = re.compile(r"[/+#]|%(?=[0-9A-Fa-f]{2})")


class SourceTopics:
    def __init__(self, config: Config, name: str) -> None:
        self._root = Topics(config.cluster.name).of(config.node.id, f"source/{name}")
        self.availability = f"{self._root}/availability"
        self.motion = f"{self._root}/motion"

    def count(self, label: str) -> str:
        level = _RESERVED.sub(lambda match: quote(match[0], safe=""), label)
        return f"{self._root}/count/{level}"

    def payloads(
        self, *, is_up: bool, motion: bool | None, counts: Mapping[str, int]
    ) -> dict[str, bytes]:
        """Availability is last, so that whoever sees `online` finds the others up to date."""
        payloads = {self.count(label): b"%d" % count for label, count in counts.items()}
        if motion is not None:
            payloads[self.motion] = b"ON" if motion else b"OFF"
        return payloads | {self.availability: b"online" if is_up else b"offline"}
