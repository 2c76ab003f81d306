"""The links that start at a peer, as frames that crossed them have told the head."""

import time

from placerd.core.observation import Link
from placerd.pipeline.protocol.link_messages import FrameTimings

FORGET_AFTER_S = 60.0


class FarLinks:
    def __init__(self) -> None:
        self._seen: dict[tuple[str, str], tuple[float, Link]] = {}

    def note(self, timings: FrameTimings, *, head: str) -> None:
        for link in timings.links:
            if link.sender != head:
                self._seen[link.sender, link.receiver] = (time.monotonic(), link)

    def recent(self) -> list[Link]:
        since_s = time.monotonic() - FORGET_AFTER_S
        self._seen = {pair: seen for pair, seen in self._seen.items() if seen[0] > since_s}
        return [link for _, link in self._seen.values()]
